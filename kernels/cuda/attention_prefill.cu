// Attention for a long run of one sequence's rows. A block takes 64 (row, query head) pairs of one
// key head, 16 to a warp, and streams the keys and values past them through shared memory.
#include "attention.cuh"

namespace {

constexpr int threads = prefill_tile_pairs / 16 * 32;

// A head of 512 is summed in two halves by two blocks, to fit in registers.
template <int size, int tile_keys>
struct tiling {
    static constexpr int value_size = size < 256 ? size : 256;
    // Rows are padded by 16 bytes, which spreads eight of them over all the banks.
    static constexpr int key_row = size * 2 + 16;
    static constexpr int value_row = value_size * 2 + 16;
    static constexpr int query_bytes = prefill_tile_pairs * key_row;
    static constexpr int stage_bytes = tile_keys * (key_row + value_row);
    static constexpr int shared_bytes = query_bytes + 2 * stage_bytes;
};

template <int size, int tile_keys>
__global__
__launch_bounds__(threads) void prefill_kernel(const __grid_constant__ attention_arguments a) {
    using layout = tiling<size, tile_keys>;
    constexpr int value_size = layout::value_size;
    extern __shared__ __align__(128) char shared[];
    let_next_kernel_start();
    wait_for_earlier_kernels();

    int32_t kv_heads = a.heads / a.group_heads;
    int32_t kv_head = blockIdx.x % kv_heads;
    prefill_item item = a.work.prefill_items[blockIdx.x / kv_heads];
    int32_t first_element = blockIdx.y * value_size;
    int32_t pairs = item.row_count * a.group_heads;
    auto pair_at = [&](int index) { return min(item.first_pair + index, pairs - 1); };
    auto position_of = [&](int index) {
        return item.first_position + pair_at(index) / a.group_heads;
    };
    auto start_in_row = [&](int32_t pair) {
        return (kv_head * a.group_heads + pair % a.group_heads) * a.head_size;
    };
    int32_t begin = frk_first_visible(a.window, position_of(0));
    int32_t end = position_of(prefill_tile_pairs - 1) + 1;

    // Eight lanes fetch a key. Those past the end repeat the last, so nothing else is read.
    uint32_t base = shared_address(shared);
    const char *head = a.keys.first_head + kv_head * a.keys.head_bytes;
    auto fetch = [&](int32_t tile, int stage) {
        uint32_t keys = base + layout::query_bytes + stage * layout::stage_bytes;
        uint32_t values = keys + tile_keys * layout::key_row;
#pragma unroll
        for (int sweep = 0; sweep < tile_keys; sweep += threads / 8) {
            int key = sweep + threadIdx.x / 8;
            const char *stored = head + a.keys.offset(item.table_start, min(tile + key, end - 1));
#pragma unroll
            for (int first = 0; first < size; first += 64) {
                int element = first + threadIdx.x % 8 * 8;
                int last = a.head_size - 8;
                copy_async(keys + key * layout::key_row + element * 2,
                           stored + min(element, last) * 2, element <= last);
                if (first < value_size) {
                    copy_async(values + key * layout::value_row + element * 2,
                               stored + a.to_values + min(first_element + element, last) * 2,
                               first_element + element <= last);
                }
            }
        }
        commit_copies();
    };
    fetch(begin, 0);
    for (int i = threadIdx.x; i < prefill_tile_pairs * size / 8; i += threads) {
        int index = i / (size / 8);
        int element = i % (size / 8) * 8;
        int32_t pair = pair_at(index);
        *reinterpret_cast<uint4 *>(shared + index * layout::key_row + element * 2) =
            element < a.head_size
                ? load_query_chunk(a.queries, item.first_row + pair / a.group_heads,
                                   start_in_row(pair) + element)
                : uint4{};
    }

    int lane = threadIdx.x % 32;
    int first_index = threadIdx.x / 32 * 16;
    int32_t positions[2] = {position_of(first_index + lane / 4),
                            position_of(first_index + lane / 4 + 8)};
    // Tiles that lie within this range need no mask for any of the warp's pairs.
    int32_t seen_from = frk_first_visible(a.window, position_of(first_index + 15));
    int32_t seen_to = position_of(first_index) + 1;
    float sums[value_size / 8][4] = {};
    float highest[2] = {-1e30F, -1e30F}; // finite, as a pair may see no key in its first tiles
    float weights[2] = {};
    for (int32_t tile = begin, stage = 0; tile < end; tile += tile_keys, stage ^= 1) {
        await_copies<0>();
        __syncthreads();
        if (tile + tile_keys < end) {
            fetch(tile + tile_keys, stage ^ 1);
        }
        uint32_t keys = base + layout::query_bytes + stage * layout::stage_bytes;
        uint32_t values = keys + tile_keys * layout::key_row;

        float scores[tile_keys / 8][4] = {};
#pragma unroll
        for (int element = 0; element < size; element += 16) {
            uint4 q = load_matrices(base + (first_index + lane % 16) * layout::key_row +
                                    (element + lane / 16 * 8) * 2);
#pragma unroll
            for (int key = 0; key < tile_keys; key += 16) {
                uint4 k = load_matrices(keys + (key + lane / 16 * 8 + lane % 8) * layout::key_row +
                                        (element + lane / 8 % 2 * 8) * 2);
                multiply_add(scores[key / 8], q, k.x, k.y);
                multiply_add(scores[key / 8 + 1], q, k.z, k.w);
            }
        }
        auto for_each_score = [&](auto visit) {
#pragma unroll
            for (int i = 0; i < tile_keys / 2; i++) {
                visit(scores[i / 4][i % 4], i / 2 % 2, tile + i / 4 * 8 + lane % 4 * 2 + i % 2);
            }
        };
        if (a.soft_cap != 0) {
            for_each_score([&](float &score, int, int32_t) { score = a.capped_score(score); });
        } else {
            for_each_score([&](float &score, int, int32_t) { score = a.plain_score(score); });
        }
        if (tile < seen_from || tile + tile_keys > seen_to) {
            for_each_score([&](float &score, int half, int32_t key) {
                if (key > positions[half] || key < frk_first_visible(a.window, positions[half])) {
                    score = -INFINITY;
                }
            });
        }
        float top[2] = {highest[0], highest[1]};
        for_each_score(
            [&](float &score, int half, int32_t) { top[half] = fmaxf(top[half], score); });
        float decays[2];
#pragma unroll
        for (int half = 0; half < 2; half++) {
            top[half] = warp_reduce<4>(top[half], larger());
            decays[half] = power_of_two(highest[half] - top[half]);
            highest[half] = top[half];
            weights[half] *= decays[half];
        }
        for_each_score([&](float &score, int half, int32_t) {
            score = power_of_two(score - top[half]);
            weights[half] += score;
        });
#pragma unroll
        for (int i = 0; i < value_size / 2; i++) {
            sums[i / 4][i % 4] *= decays[i / 2 % 2];
        }
#pragma unroll
        for (int key = 0; key < tile_keys; key += 16) {
            const float(&near)[4] = scores[key / 8];
            const float(&far)[4] = scores[key / 8 + 1];
            uint4 p = {pack_bfloat16(near[0], near[1]), pack_bfloat16(near[2], near[3]),
                       pack_bfloat16(far[0], far[1]), pack_bfloat16(far[2], far[3])};
#pragma unroll
            for (int element = 0; element < value_size; element += 16) {
                uint4 v = load_matrices_transposed(values + (key + lane % 16) * layout::value_row +
                                                   (element + lane / 16 * 8) * 2);
                multiply_add(sums[element / 8], p, v.x, v.y);
                multiply_add(sums[element / 8 + 1], p, v.z, v.w);
            }
        }
    }

#pragma unroll
    for (int half = 0; half < 2; half++) {
        float scale = 1 / warp_reduce<4>(weights[half], add());
        int32_t pair = item.first_pair + first_index + lane / 4 + half * 8;
        if (pair >= pairs) {
            continue;
        }
        char *to = a.out.row(item.first_row + pair / a.group_heads);
        int32_t start = start_in_row(pair);
#pragma unroll
        for (int i = 0; i < value_size / 4; i++) {
            int element = first_element + i / 2 * 8 + lane % 4 * 2 + i % 2;
            if (element < a.head_size) {
                frk_store(to, a.out.type, start + element, sums[i / 2][half * 2 + i % 2] * scale);
            }
        }
    }
}

struct variant {
    void (*kernel)(attention_arguments);
    int value_size;
    size_t shared_bytes;
};

template <int size, int tile_keys>
constexpr variant make_variant() {
    using layout = tiling<size, tile_keys>;
    return {prefill_kernel<size, tile_keys>, layout::value_size, layout::shared_bytes};
}

const variant variants[] = {make_variant<64, 64>(), make_variant<128, 64>(),
                            make_variant<256, 32>(), make_variant<512, 32>()};

} // namespace

bool prefill_fits(const frk_device *device, int32_t head_size) {
    return variants[size_class(head_size)].shared_bytes <=
           device->properties.sharedMemPerBlockOptin;
}

cudaError_t configure_prefill_kernels(const frk_device *device) {
    cudaError_t result = cudaSuccess;
    for (const variant &each : variants) {
        if (result == cudaSuccess &&
            each.shared_bytes <= device->properties.sharedMemPerBlockOptin) {
            result = allow_shared(each.kernel, each.shared_bytes);
        }
    }
    return result;
}

void launch_prefill(pass &p, const attention_arguments &a, int32_t items) {
    const variant &chosen = variants[size_class(a.head_size)];
    dim3 grid(items * (a.heads / a.group_heads), divide_up(a.head_size, chosen.value_size));
    p.launch(chosen.kernel, grid, threads, chosen.shared_bytes, a);
}
