// Attention for a long run of one sequence's rows. A block takes 64 (row, query head) pairs of one
// key head, 16 to a warp, and streams the keys and values past them through shared memory.
//
// The faithful kernel repeats every rounding of the decode kernel, so a row gets the same bits from
// either.
#include "attention_prefill.cuh"

namespace {

constexpr int threads = prefill_tile_pairs / 16 * 32;

// Where a head's sums would not fit in registers, several blocks each take some of its elements.
template <int size_, int tile_keys_, bool faithful>
struct tiling {
    static constexpr int size = size_;
    static constexpr int tile_keys = tile_keys_;
    static constexpr int value_size = std::min(size, faithful ? 128 : 256);
    // Rows are padded to spread those that are read together over all the banks.
    static constexpr int key_row = size * 2 + (faithful ? 64 : 16);
    static constexpr int value_row = value_size * 2 + 16;
    static constexpr int query_bytes = prefill_tile_pairs * key_row;
    static constexpr int stage_bytes = tile_keys * (key_row + value_row);
    static constexpr int shared_bytes = query_bytes + 2 * stage_bytes;

    __device__ static int keys_in(int stage) { return query_bytes + stage * stage_bytes; }
    __device__ static int values_in(int stage) { return keys_in(stage) + tile_keys * key_row; }
};

// Eight lanes fetch a key, and a sweep 16 keys, of which first_key(sweep) names the first. Each
// lane finds one of its warp's keys, a stage before they are fetched.
template <typename Tiling, typename FirstKey>
__device__ const char *find_key(const prefill_job &job, FirstKey first_key) {
    int32_t mine = 0;
#pragma unroll
    for (int sweep = 0; sweep < Tiling::tile_keys / 16; sweep++) {
        int32_t first = first_key(sweep);
        mine = threadIdx.x % 8 == sweep ? first : mine;
    }
    return job.key_at(mine + threadIdx.x / 8);
}

template <typename Tiling>
__device__ void fetch_keys(const prefill_job &job, uint32_t base, int stage, const char *found) {
    int32_t first_element = blockIdx.y * Tiling::value_size;
    int last = job.a.head_size - 8;
#pragma unroll
    for (int sweep = 0; sweep < Tiling::tile_keys / 16; sweep++) {
        int row = sweep * 16 + threadIdx.x / 8;
        auto stored = (const char *)__shfl_sync(whole_warp, (uintptr_t)found, sweep, 8);
#pragma unroll
        for (int first = 0; first < Tiling::size; first += 64) {
            int element = first + threadIdx.x % 8 * 8;
            copy_async(base + Tiling::keys_in(stage) + row * Tiling::key_row + element * 2,
                       stored + min(element, last) * 2, element <= last);
            if (first < Tiling::value_size) {
                copy_async(base + Tiling::values_in(stage) + row * Tiling::value_row + element * 2,
                           stored + job.a.to_values + min(first_element + element, last) * 2,
                           first_element + element <= last);
            }
        }
    }
    commit_copies();
}

template <typename Tiling>
__device__ void stage_queries(const prefill_job &job, char *shared) {
    for (int i = threadIdx.x; i < prefill_tile_pairs * Tiling::size / 8; i += threads) {
        int index = i / (Tiling::size / 8);
        int element = i % (Tiling::size / 8) * 8;
        *reinterpret_cast<uint4 *>(shared + index * Tiling::key_row + element * 2) =
            job.query_chunk(index, element);
    }
}

__device__ void multiply_add_at(float *c, uint4 a, uint32_t b_low, uint32_t b_high) {
    multiply_add(*reinterpret_cast<float(*)[4]>(c), a, b_low, b_high);
}

// For the 16 keys whose values start at this address.
template <typename Tiling>
__device__ __forceinline__ void blend(float (&sums)[Tiling::value_size / 2], uint4 weights,
                                      uint32_t values) {
    int lane = threadIdx.x % 32;
#pragma unroll
    for (int element = 0; element < Tiling::value_size; element += 16) {
        uint4 v = load_matrices_transposed(values + lane % 16 * Tiling::value_row +
                                           (element + lane / 16 * 8) * 2);
        multiply_add_at(sums + element / 2, weights, v.x, v.y);
        multiply_add_at(sums + element / 2 + 4, weights, v.z, v.w);
    }
}

template <typename Tiling>
__global__
__launch_bounds__(threads) void prefill_kernel(const __grid_constant__ attention_arguments a) {
    constexpr int tile_keys = Tiling::tile_keys;
    extern __shared__ __align__(128) char shared[];
    let_next_kernel_start();
    wait_for_earlier_kernels();
    prefill_job job(a, blockIdx.x, prefill_tile_pairs);
    uint32_t base = shared_address(shared);
    auto find = [&](int32_t tile) {
        return find_key<Tiling>(job, [&](int sweep) { return tile + 16 * sweep; });
    };
    const char *found = find(job.begin);
    auto fetch = [&](int32_t tile, int stage) {
        fetch_keys<Tiling>(job, base, stage, found);
        found = find(tile + tile_keys);
    };
    fetch(job.begin, 0);
    stage_queries<Tiling>(job, shared);

    int lane = threadIdx.x % 32;
    int first_index = threadIdx.x / 32 * 16;
    running_softmax softmax(job, first_index);
    float sums[Tiling::value_size / 2] = {};
    for (int32_t tile = job.begin, stage = 0; tile < job.end; tile += tile_keys, stage ^= 1) {
        await_copies<0>();
        __syncthreads();
        if (tile + tile_keys < job.end) {
            fetch(tile + tile_keys, stage ^ 1);
        }
        uint32_t keys = base + Tiling::keys_in(stage);
        float scores[tile_keys / 2] = {};
#pragma unroll
        for (int element = 0; element < Tiling::size; element += 16) {
            uint4 q = load_matrices(base + (first_index + lane % 16) * Tiling::key_row +
                                    (element + lane / 16 * 8) * 2);
#pragma unroll
            for (int key = 0; key < tile_keys; key += 16) {
                uint4 k = load_matrices(keys + (key + lane / 16 * 8 + lane % 8) * Tiling::key_row +
                                        (element + lane / 8 % 2 * 8) * 2);
                multiply_add_at(scores + key / 2, q, k.x, k.y);
                multiply_add_at(scores + key / 2 + 4, q, k.z, k.w);
            }
        }
        softmax.weigh(scores, tile);
        softmax.rescale(sums);
#pragma unroll
        for (int key = 0; key < tile_keys; key += 16) {
            blend<Tiling>(sums, rounded_weights(scores + key / 2),
                          base + Tiling::values_in(stage) + key * Tiling::value_row);
        }
    }
#pragma unroll
    for (int half = 0; half < 2; half++) {
        job.store(sums, softmax.mask.index_of(half), half, blockIdx.y * Tiling::value_size,
                  softmax.final_scale(half));
    }
}

// The decode kernel's head_state, for a lane's two pairs.
template <int count>
struct pair_states {
    float sums[count] = {};
    float highest[2] = {no_score, no_score};
    float weights[2] = {};
};

// Leaves `next` empty.
template <typename States, int count>
__device__ __forceinline__ void fold(States &into, pair_states<count> &next) {
#pragma unroll
    for (int half = 0; half < 2; half++) {
        fold_factors factors(into.highest[half], next.highest[half]);
#pragma unroll
        for (int i = 0; i < count / 2; i++) {
            int at = i / 2 * 4 + half * 2 + i % 2;
            into.sums[at] = factors.of(into.sums[at], next.sums[at]);
        }
        into.weights[half] = factors.of(into.weights[half], next.weights[half]);
        into.highest[half] = factors.top;
    }
    next = {};
}

// For all of a stage's tiles, whose products then overlap. The columns go to the instructions as
// in the decode kernel.
template <typename Tiling, int tiles>
__device__ __forceinline__ void score_faithfully(float (&scores)[tiles][8], const char *queries,
                                                 const char *keys) {
    int in_rows = threadIdx.x % 32 / 4 * Tiling::key_row + threadIdx.x % 4 * 16;
#pragma unroll
    for (int element = 0; element < Tiling::size; element += 32) {
        auto chunk = [&](const char *rows, int octet) {
            return *reinterpret_cast<const uint4 *>(rows + in_rows + octet * 8 * Tiling::key_row +
                                                    element * 2);
        };
        uint4 upper = chunk(queries, 0);
        uint4 lower = chunk(queries, 1);
#pragma unroll
        for (int octet = 0; octet < 2 * tiles; octet++) {
            uint4 k = chunk(keys, octet);
            float *sums = scores[octet / 2] + octet % 2 * 4;
            multiply_add_at(sums, {upper.x, lower.x, upper.y, lower.y}, k.x, k.y);
            multiply_add_at(sums, {upper.z, lower.z, upper.w, lower.w}, k.z, k.w);
        }
    }
}

template <int count>
__device__ __forceinline__ void weigh_faithfully(float (&scores)[8], pair_states<count> &state,
                                                 bool has_sums) {
    float decays[2];
#pragma unroll
    for (int half = 0; half < 2; half++) {
        float p[] = {scores[2 * half], scores[2 * half + 1], scores[2 * half + 4],
                     scores[2 * half + 5]};
        decays[half] = weigh_four(p, state.highest[half], state.weights[half]);
#pragma unroll
        for (int i = 0; i < 4; i++) {
            scores[2 * half + i / 2 * 4 + i % 2] = p[i];
        }
    }
#pragma unroll
    for (int i = 0; has_sums && i < count; i++) {
        state.sums[i] *= decays[i / 2 % 2];
    }
}

// Walks each piece's tiles of 16 keys in the order of the decode kernel's warps. Tiles that a pair
// does not see change none of its bits.
template <int warps>
struct tile_walk {
    int32_t piece, split, warp, tile;

    __device__ tile_walk(int32_t begin, int32_t split)
        : piece(begin / split * split), split(split), warp(0), tile(piece) {}

    __device__ bool starts_warp() const { return tile < piece + 16 * warps; }
    __device__ bool ends_warp() const { return tile + 16 * warps >= piece + split; }
    __device__ bool starts_piece() const { return tile == piece; }

    // Returns the tile that it leaves.
    __device__ int32_t advance() {
        int32_t left = tile;
        if (ends_warp()) {
            piece += warp == warps - 1 ? split : 0;
            warp = (warp + 1) % warps;
            tile = piece + 16 * warp;
        } else {
            tile += 16 * warps;
        }
        return left;
    }
};

template <typename Tiling>
__global__ __launch_bounds__(threads) void faithful_prefill_kernel(
    const __grid_constant__ attention_arguments a) {
    extern __shared__ __align__(128) char shared[];
    let_next_kernel_start();
    wait_for_earlier_kernels();
    prefill_job job(a, blockIdx.x, prefill_tile_pairs);
    uint32_t base = shared_address(shared);
    tile_walk<decode_warps(Tiling::size)> walk(job.begin, a.split_tokens), ahead = walk;
    auto find = [&] { return find_key<Tiling>(job, [&](int) { return ahead.advance(); }); };
    const char *found = find();
    bool has_more = true;
    auto fetch = [&](int stage) {
        fetch_keys<Tiling>(job, base, stage, found);
        has_more = ahead.piece < job.end;
        found = find();
    };
    fetch(0);
    stage_queries<Tiling>(job, shared);

    int first_index = threadIdx.x / 32 * 16;
    causal_mask mask(job, first_index);
    pair_states<Tiling::value_size / 2> of_warp, of_piece;
    static_assert(16 * decode_warps(Tiling::size) % Tiling::tile_keys == 0,
                  "pieces are whole stages");
    pair_states<Tiling::value_size / 2> total;
    for (int stage = 0; walk.piece < job.end; stage ^= 1) {
        await_copies<0>();
        __syncthreads();
        if (has_more) {
            fetch(stage ^ 1);
        }
        float of_stage[Tiling::tile_keys / 16][8] = {};
        score_faithfully<Tiling>(of_stage, shared + first_index * Tiling::key_row,
                                 shared + Tiling::keys_in(stage));
        a.turn_into_scores(reinterpret_cast<float(&)[Tiling::tile_keys / 2]>(of_stage));
#pragma unroll
        for (int key = 0; key < Tiling::tile_keys; key += 16, walk.advance()) {
            if (walk.tile < job.end && walk.tile + 16 > job.begin) {
                float(&scores)[8] = of_stage[key / 16];
                mask.apply(scores, walk.tile);
                weigh_faithfully(scores, of_warp, !walk.starts_warp());
                blend<Tiling>(of_warp.sums, rounded_weights(scores),
                              base + Tiling::values_in(stage) + key * Tiling::value_row);
            }
            if (walk.ends_warp()) {
#pragma unroll
                for (float &weight : of_warp.weights) {
                    weight = warp_reduce<4>(weight, add());
                }
                fold(of_piece, of_warp);
            }
        }
        if (walk.starts_piece()) {
            fold(total, of_piece);
        }
    }
#pragma unroll
    for (int half = 0; half < 2; half++) {
        job.store(total.sums, mask.index_of(half), half, blockIdx.y * Tiling::value_size,
                  1 / total.weights[half]);
    }
}

struct variant {
    void (*kernel)(attention_arguments);
    int value_size;
    size_t shared_bytes;
};

template <int size, int tile_keys, bool faithful,
          typename Tiling = tiling<size, tile_keys, faithful>>
constexpr variant make_variant() {
    if constexpr (faithful) {
        return {faithful_prefill_kernel<Tiling>, Tiling::value_size, Tiling::shared_bytes};
    } else {
        return {prefill_kernel<Tiling>, Tiling::value_size, Tiling::shared_bytes};
    }
}

template <bool faithful>
const variant variants[] = {make_variant<64, 64, faithful>(), make_variant<128, 64, faithful>(),
                            make_variant<256, 32, faithful>(), make_variant<512, 32, faithful>()};

const variant &variant_for(int32_t head_size, bool faithful) {
    return (faithful ? variants<true> : variants<false>)[size_class(head_size)];
}

} // namespace

bool prefill_fits(const frk_device *device, int32_t head_size, bool faithful) {
    return variant_for(head_size, faithful).shared_bytes <=
           device->properties.sharedMemPerBlockOptin;
}

cudaError_t configure_prefill_kernels(const frk_device *device) {
    cudaError_t result = cudaSuccess;
    for (int32_t size = 64; size <= FRK_MAX_HEAD_SIZE; size *= 2) {
        for (bool faithful : {false, true}) {
            const variant &each = variant_for(size, faithful);
            if (result == cudaSuccess && prefill_fits(device, size, faithful)) {
                result = allow_shared(each.kernel, each.shared_bytes);
            }
        }
    }
    return result;
}

void launch_prefill(pass &p, const attention_arguments &a, int32_t items, bool faithful) {
    const variant &chosen = variant_for(a.head_size, faithful);
    dim3 grid(items * (a.heads / a.group_heads), divide_up(a.head_size, chosen.value_size));
    p.launch(chosen.kernel, grid, threads, chosen.shared_bytes, a);
}
