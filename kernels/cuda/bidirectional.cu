// The tensor-core kernel cuts the step's rows into tiles with no regard to where sequences end, so
// short ones fill its tiles, and masks what a row may not see. Its rounding therefore depends on
// the rest of the step. The general kernel's does not, and it serves exact mode and float32.
#include "attention.cuh"
#include "bidirectional.cuh"

namespace {

constexpr int threads = 128;
constexpr int warps = threads / 32;
constexpr float log2_e = attention_arguments::log2_e;

// Rows of the step.
struct key_range {
    int32_t begin, end;
};

struct arguments {
    view queries, keys, values, out;
    frk_bidirectional op;
    const int32_t *positions;
    const int32_t *lengths;
    int32_t rows;
    int32_t kv_heads;
    int32_t group_heads; // query heads for each key head

    __device__ key_range keys_of(int32_t row) const {
        int32_t position = positions[row];
        int32_t origin = row - position;
        return {origin + frk_first_visible(op.window, position),
                origin + frk_end_of_visible(op.window, position, lengths[row])};
    }

    __host__ __device__ bool has_plain_scores() const { return op.soft_cap == 0 && !op.bias; }

    // As the base-2 logarithm of the weight.
    __device__ float score(float product, int32_t head, int32_t distance) const {
        float x = product * op.scale;
        x = op.soft_cap != 0 ? op.soft_cap * tanhf(x / op.soft_cap) : x;
        return (op.bias ? x + frk_distance_bias(&op, head, distance) : x) * log2_e;
    }
};

// A warp takes one head of one row. Each lane scores one of 32 keys, and then sums its elements.
template <int size>
__global__ __launch_bounds__(threads) void general_kernel(const __grid_constant__ arguments a) {
    __shared__ __align__(16) float queries[warps][size];
    let_next_kernel_start();
    wait_for_earlier_kernels();
    int lane = threadIdx.x % 32;
    int32_t row = blockIdx.x * warps + threadIdx.x / 32;
    if (row >= a.rows) {
        return;
    }
    int32_t head = blockIdx.y;
    int32_t head_size = a.op.head_size;
    int32_t kv_start = head / a.group_heads * head_size;
    float *query = queries[threadIdx.x / 32];
    for (int i = lane; i < head_size; i += 32) {
        query[i] = frk_load(a.queries.row(row), a.queries.type, head * head_size + i);
    }
    __syncwarp();
    key_range seen = a.keys_of(row);
    float sums[size / 32] = {};
    float highest = -1e30F;
    float weights = 0;
    for (int32_t first = seen.begin; first < seen.end; first += 32) {
        int32_t key = min(first + lane, seen.end - 1);
        float4 products = {};
        for (int i = 0; i < head_size; i += 4) {
            products = products + *reinterpret_cast<const float4 *>(query + i) *
                                      load_four(a.keys.row(key), a.keys.type, kv_start + i, 4);
        }
        float score = a.score(products.x + products.y + products.z + products.w, head, key - row);
        float top = fmaxf(highest, warp_reduce(score, larger()));
        float weight = first + lane < seen.end ? exp2f(score - top) : 0;
        float decay = exp2f(highest - top);
        highest = top;
        weights = weights * decay + warp_reduce(weight, add());
#pragma unroll
        for (int i = 0; i < size / 32; i++) {
            sums[i] *= decay;
        }
        for (int k = 0; k < min(32, seen.end - first); k++) {
            float share = __shfl_sync(whole_warp, weight, k);
            const char *value = a.values.row(first + k);
#pragma unroll
            for (int i = 0; i < size / 32; i++) {
                int element = min(i * 32 + lane, head_size - 1);
                sums[i] = fmaf(share, frk_load(value, a.values.type, kv_start + element), sums[i]);
            }
        }
    }
#pragma unroll
    for (int i = 0; i < size / 32; i++) {
        if (i * 32 + lane < head_size) {
            frk_store(a.out.row(row), a.out.type, head * head_size + i * 32 + lane,
                      sums[i] / weights);
        }
    }
}

constexpr int tile_pairs = warps * 16;

template <int size, int tile_keys>
struct tiling {
    // Rows are padded by 16 bytes, which spreads eight of them over all the banks.
    static constexpr int row_bytes = size * 2 + 16;
    static constexpr int query_bytes = tile_pairs * row_bytes;
    static constexpr int stage_bytes = 2 * tile_keys * row_bytes;
    static constexpr int shared_bytes = query_bytes + 2 * stage_bytes;
};

// A block takes 64 (row, query head) pairs of one key head, numbered row by row, 16 to a warp. It
// streams past them all the keys that any of them sees.
template <int size, int tile_keys>
__global__ __launch_bounds__(threads) void tensor_kernel(const __grid_constant__ arguments a) {
    using layout = tiling<size, tile_keys>;
    constexpr int chunks = size / 8; // of 16 bytes, in a head
    extern __shared__ __align__(128) char shared[];
    let_next_kernel_start();

    int lane = threadIdx.x % 32;
    int32_t head_size = a.op.head_size;
    int32_t kv_head = blockIdx.x % a.kv_heads;
    int32_t first_pair = blockIdx.x / a.kv_heads * tile_pairs;
    int32_t pairs = a.rows * a.group_heads;
    auto row_of = [&](int index) { return min(first_pair + index, pairs - 1) / a.group_heads; };
    auto head_of = [&](int index) {
        return kv_head * a.group_heads + (first_pair + index) % a.group_heads;
    };
    int first_index = threadIdx.x / 32 * 16;
    int32_t begin = a.keys_of(row_of(0)).begin;
    int32_t end = a.keys_of(row_of(tile_pairs - 1)).end;
    key_range of_first = a.keys_of(row_of(first_index));
    key_range of_last = a.keys_of(row_of(first_index + 15));
    int32_t rows[2] = {row_of(first_index + lane / 4), row_of(first_index + lane / 4 + 8)};
    key_range seen[2] = {a.keys_of(rows[0]), a.keys_of(rows[1])};
    wait_for_earlier_kernels();

    // Keys past the end, and elements past the head, are zeroes.
    uint32_t base = shared_address(shared);
    int element = threadIdx.x % chunks * 8;
    bool in_head = element < head_size;
    int32_t kv_offset = (kv_head * head_size + (in_head ? element : 0)) * 2;
    auto fetch = [&](int32_t tile, int stage) {
        uint32_t keys = base + layout::query_bytes + stage * layout::stage_bytes + element * 2;
#pragma unroll
        for (int sweep = 0; sweep < tile_keys; sweep += threads / chunks) {
            int key = sweep + threadIdx.x / chunks;
            size_t row = min(tile + key, end - 1);
            bool exists = in_head && tile + key < end;
            copy_async(keys + key * layout::row_bytes,
                       a.keys.data + row * a.keys.stride + kv_offset, exists);
            copy_async(keys + (tile_keys + key) * layout::row_bytes,
                       a.values.data + row * a.values.stride + kv_offset, exists);
        }
        commit_copies();
    };
    for (int index = threadIdx.x / chunks; index < tile_pairs; index += threads / chunks) {
        copy_async(base + index * layout::row_bytes + element * 2,
                   a.queries.data + row_of(index) * a.queries.stride +
                       (head_of(index) * head_size + (in_head ? element : 0)) * 2,
                   in_head);
    }
    fetch(begin, 0);

    float sums[size / 8][4] = {};
    float highest[2] = {-1e30F, -1e30F}; // finite, as a pair may see no key in its first tiles
    float weights[2] = {};
    // Plain scores stay products until they are raised.
    float factor = a.has_plain_scores() ? a.op.scale * log2_e : 1;
    for (int32_t tile = begin, stage = 0; tile < end; tile += tile_keys, stage ^= 1) {
        await_copies<0>();
        __syncthreads();
        if (tile + tile_keys < end) {
            fetch(tile + tile_keys, stage ^ 1);
        }
        if (tile >= of_last.end || tile + tile_keys <= of_first.begin) {
            continue;
        }
        uint32_t keys = base + layout::query_bytes + stage * layout::stage_bytes;
        uint32_t values = keys + tile_keys * layout::row_bytes;

        float scores[tile_keys / 8][4] = {};
#pragma unroll
        for (int first = 0; first < size; first += 16) {
            uint4 q = load_matrices(base + (first_index + lane % 16) * layout::row_bytes +
                                    (first + lane / 16 * 8) * 2);
#pragma unroll
            for (int key = 0; key < tile_keys; key += 16) {
                uint4 k =
                    load_matrices(keys + (key + lane / 16 * 8 + lane % 8) * layout::row_bytes +
                                  (first + lane / 8 % 2 * 8) * 2);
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
        if (!a.has_plain_scores()) {
            int32_t heads[2] = {head_of(first_index + lane / 4),
                                head_of(first_index + lane / 4 + 8)};
            for_each_score([&](float &score, int half, int32_t key) {
                score = a.score(score, heads[half], key - rows[half]);
            });
        }
        if (tile < of_last.begin || tile + tile_keys > of_first.end) {
            for_each_score([&](float &score, int half, int32_t key) {
                score = key < seen[half].begin || key >= seen[half].end ? -INFINITY : score;
            });
        }
        float top[2] = {-INFINITY, -INFINITY};
        for_each_score(
            [&](float &score, int half, int32_t) { top[half] = fmaxf(top[half], score); });
        float decays[2];
#pragma unroll
        for (int half = 0; half < 2; half++) {
            top[half] = fmaxf(highest[half], warp_reduce<4>(top[half], larger()) * factor);
            decays[half] = power_of_two(highest[half] - top[half]);
            highest[half] = top[half];
            weights[half] *= decays[half];
        }
        for_each_score([&](float &score, int half, int32_t) {
            score = power_of_two(fmaf(score, factor, -top[half]));
            weights[half] += score;
        });
        if (size <= 64 || __any_sync(whole_warp, decays[0] != 1 || decays[1] != 1)) {
#pragma unroll
            for (int i = 0; i < size / 2; i++) {
                sums[i / 4][i % 4] *= decays[i / 2 % 2];
            }
        }
#pragma unroll
        for (int key = 0; key < tile_keys; key += 16) {
            const float(&near)[4] = scores[key / 8];
            const float(&far)[4] = scores[key / 8 + 1];
            uint4 p = {pack_bfloat16(near[0], near[1]), pack_bfloat16(near[2], near[3]),
                       pack_bfloat16(far[0], far[1]), pack_bfloat16(far[2], far[3])};
#pragma unroll
            for (int first = 0; first < size; first += 16) {
                uint4 v = load_matrices_transposed(values + (key + lane % 16) * layout::row_bytes +
                                                   (first + lane / 16 * 8) * 2);
                multiply_add(sums[first / 8], p, v.x, v.y);
                multiply_add(sums[first / 8 + 1], p, v.z, v.w);
            }
        }
    }

    // Through the warp's own queries' place, so that the results leave in whole chunks.
    __syncwarp();
#pragma unroll
    for (int half = 0; half < 2; half++) {
        float scale = 1 / warp_reduce<4>(weights[half], add());
        char *to = shared + (first_index + lane / 4 + half * 8) * layout::row_bytes + lane % 4 * 4;
#pragma unroll
        for (int i = 0; i < chunks; i++) {
            *reinterpret_cast<uint32_t *>(to + i * 16) =
                pack_bfloat16(sums[i][half * 2] * scale, sums[i][half * 2 + 1] * scale);
        }
    }
    __syncwarp();
    for (int index = first_index + lane / chunks; index < first_index + 16; index += 32 / chunks) {
        if (in_head && first_pair + index < pairs) {
            char *to = a.out.data + row_of(index) * a.out.stride;
            *reinterpret_cast<uint4 *>(to + (head_of(index) * head_size + element) * 2) =
                *reinterpret_cast<const uint4 *>(shared + index * layout::row_bytes + element * 2);
        }
    }
}

struct variant {
    void (*general)(arguments);
    void (*tensor)(arguments); // null if the sums would not fit in registers
    size_t shared_bytes;
};

template <int size, int tile_keys>
constexpr variant make_variant() {
    return {general_kernel<size>, tensor_kernel<size, tile_keys>,
            tiling<size, tile_keys>::shared_bytes};
}

const variant variants[] = {make_variant<32, 64>(),
                            make_variant<64, 64>(),
                            make_variant<128, 64>(),
                            make_variant<256, 32>(),
                            {general_kernel<FRK_MAX_HEAD_SIZE>}};

bool has_tensor_kernel(const frk_device *device, const variant &chosen) {
    return chosen.tensor && chosen.shared_bytes <= device->properties.sharedMemPerBlockOptin;
}

bool is_aligned_bfloat16(const view &v) {
    return v.type == FR_BFLOAT16 && starts_on_16_bytes(v.data) && v.stride % 16 == 0;
}

} // namespace

cudaError_t configure_bidirectional_kernels(const frk_device *device) {
    cudaError_t result = cudaSuccess;
    for (const variant &each : variants) {
        if (result == cudaSuccess && has_tensor_kernel(device, each)) {
            result = allow_shared(each.tensor, each.shared_bytes);
        }
    }
    return result;
}

void enqueue_bidirectional(pass &p, const frk_bidirectional &op) {
    arguments a = {p.resolve(op.queries),
                   p.resolve(op.keys),
                   p.resolve(op.values),
                   p.resolve(op.out),
                   op,
                   p.positions(),
                   p.data.lengths,
                   p.rows(),
                   op.keys.width / op.head_size,
                   op.queries.width / op.keys.width};
    const variant &chosen = variants[op.head_size <= 32 ? 0 : 1 + size_class(op.head_size)];
    if (!p.device->settings.exact && has_tensor_kernel(p.device, chosen) &&
        is_aligned_bfloat16(a.queries) && is_aligned_bfloat16(a.keys) &&
        is_aligned_bfloat16(a.values) && is_aligned_bfloat16(a.out)) {
        p.launch(chosen.tensor, divide_up(a.rows * a.group_heads, tile_pairs) * a.kv_heads, threads,
                 chosen.shared_bytes, a);
    } else {
        p.launch(chosen.general, dim3(divide_up(a.rows, warps), a.kv_heads * a.group_heads),
                 threads, 0, a);
    }
}
