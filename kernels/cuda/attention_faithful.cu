// Attention for a long run that repeats every rounding of the decode kernel, so that a row gets the
// same bits from either. A share is the tiles of 16 keys that one of that kernel's warps takes of
// a piece. Tiles that a pair does not see change none of its bits.
#include "attention_tiles.cuh"

namespace {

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

// A lane keeps its own part of the queries in shared memory, as multiply_add takes it. The columns
// go to the instructions as in the decode kernel.
template <typename Tiling>
__device__ __forceinline__ void stage_queries(const prefill_job &job, char *shared) {
    constexpr int together = Tiling::size < 128 ? 2 : 4; // so that the loads overlap
    uint4 *mine = reinterpret_cast<uint4 *>(shared) + threadIdx.x;
    int index = threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4;
#pragma unroll 1
    for (int first = 0; first < Tiling::size / 32; first += together) {
        uint4 upper[together], lower[together];
#pragma unroll
        for (int i = 0; i < together; i++) {
            upper[i] = job.query_chunk(index, (first + i) * 32 + threadIdx.x % 4 * 8);
            lower[i] = job.query_chunk(index + 8, (first + i) * 32 + threadIdx.x % 4 * 8);
        }
#pragma unroll
        for (int i = 0; i < together; i++) {
            mine[2 * (first + i) * threads] = {upper[i].x, lower[i].x, upper[i].y, lower[i].y};
            mine[(2 * (first + i) + 1) * threads] = {upper[i].z, lower[i].z, upper[i].w,
                                                     lower[i].w};
        }
    }
}

// For several tiles, whose products then overlap.
template <typename Tiling, int tiles>
__device__ __forceinline__ void score(float (&scores)[tiles][8], const attention_arguments &a,
                                      const char *shared, int stage) {
    const uint4 *queries = reinterpret_cast<const uint4 *>(shared) + threadIdx.x;
    const char *keys = shared + Tiling::keys_in(stage) + threadIdx.x % 32 / 4 * Tiling::key_row +
                       threadIdx.x % 4 * 16;
#pragma unroll
    for (int i = 0; i < Tiling::size / 32; i++) {
        uint4 early = queries[2 * i * threads];
        uint4 late = queries[(2 * i + 1) * threads];
#pragma unroll
        for (int octet = 0; octet < 2 * tiles; octet++) {
            uint4 k = *reinterpret_cast<const uint4 *>(keys + octet * 8 * Tiling::key_row + i * 64);
            float *sums = scores[octet / 2] + octet % 2 * 4;
            multiply_add_at(sums, early, k.x, k.y);
            multiply_add_at(sums, late, k.z, k.w);
        }
    }
    a.turn_into_scores(reinterpret_cast<float(&)[tiles * 8]>(scores));
}

// weigh_four for both of a lane's pairs.
__device__ __forceinline__ void weigh_tile(float (&scores)[8], float (&highest)[2],
                                           float (&weights)[2], float (&decays)[2]) {
#pragma unroll
    for (int half = 0; half < 2; half++) {
        float p[] = {scores[2 * half], scores[2 * half + 1], scores[2 * half + 4],
                     scores[2 * half + 5]};
        decays[half] = weigh_four(p, highest[half], weights[half]);
#pragma unroll
        for (int i = 0; i < 4; i++) {
            scores[2 * half + i / 2 * 4 + i % 2] = p[i];
        }
    }
}

template <int count>
__device__ __forceinline__ void weigh_faithfully(float (&scores)[8], pair_states<count> &state,
                                                 bool has_sums) {
    float decays[2];
    weigh_tile(scores, state.highest, state.weights, decays);
#pragma unroll
    for (int i = 0; has_sums && i < count; i++) {
        state.sums[i] *= decays[i / 2 % 2];
    }
}

// Walks each piece's tiles, share by share.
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
__global__
__launch_bounds__(threads) void by_tiles_kernel(const __grid_constant__ attention_arguments a) {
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

    causal_mask mask(job, threadIdx.x / 32 * 16);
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
        score<Tiling>(of_stage, a, shared, stage);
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

constexpr int share_tiles = 3; // with the default split

// Adds a share's first `tiles` tiles. Their sums are folded as soon as they exist, a few elements
// at a time, which spares both registers and branches.
template <typename Tiling, int tiles>
__device__ __forceinline__ void fold_share(const attention_arguments &a, const causal_mask &mask,
                                           const char *shared, int stage, int32_t first_key,
                                           pair_states<Tiling::value_size / 2> &of_piece) {
    float scores[tiles][8] = {};
    score<Tiling>(scores, a, shared, stage);
#pragma unroll
    for (int tile = 0; tile < tiles; tile++) {
        mask.apply(scores[tile], first_key + tile * 16 * decode_warps(Tiling::size));
    }
    float highest[2] = {no_score, no_score}, weights[2] = {}, decays[tiles][2];
    uint4 rounded[tiles];
#pragma unroll
    for (int tile = 0; tile < tiles; tile++) {
        weigh_tile(scores[tile], highest, weights, decays[tile]);
        rounded[tile] = rounded_weights(scores[tile]);
    }
    fold_factors factors[] = {{of_piece.highest[0], highest[0]}, {of_piece.highest[1], highest[1]}};
#pragma unroll
    for (int half = 0; half < 2; half++) {
        of_piece.weights[half] =
            factors[half].of(of_piece.weights[half], warp_reduce<4>(weights[half], add()));
        of_piece.highest[half] = factors[half].top;
    }
    int lane = threadIdx.x % 32;
    uint32_t values = shared_address(shared) + Tiling::values_in(stage) +
                      lane % 16 * Tiling::value_row + lane / 16 * 16;
    constexpr int together = 4; // slices of 16 elements, whose products overlap
#pragma unroll
    for (int first = 0; first < Tiling::value_size / 16; first += together) {
        float sums[together * 8] = {};
#pragma unroll
        for (int tile = 0; tile < tiles; tile++) {
#pragma unroll
            for (int i = 0; tile > 0 && i < together * 8; i++) {
                sums[i] *= decays[tile][i / 2 % 2];
            }
#pragma unroll
            for (int slice = 0; slice < together; slice++) {
                uint4 v = load_matrices_transposed(values + tile * 16 * Tiling::value_row +
                                                   (first + slice) * 32);
                multiply_add_at(sums + 8 * slice, rounded[tile], v.x, v.y);
                multiply_add_at(sums + 8 * slice + 4, rounded[tile], v.z, v.w);
            }
        }
#pragma unroll
        for (int i = 0; i < together * 8; i++) {
            float &sum = of_piece.sums[8 * first + i];
            sum = factors[i / 2 % 2].of(sum, sums[i]);
        }
    }
}

// A stage holds one share.
template <typename Tiling>
__global__
__launch_bounds__(threads) void by_shares_kernel(const __grid_constant__ attention_arguments a) {
    constexpr int warps = decode_warps(Tiling::size), round = 16 * warps;
    constexpr int split = share_tiles * round;
    extern __shared__ __align__(128) char shared[];
    let_next_kernel_start();
    wait_for_earlier_kernels();
    prefill_job job(a, blockIdx.x, prefill_tile_pairs);
    auto first_key = [](uint32_t share) { return share / warps * split + share % warps * 16; };
    auto find = [&](int32_t share) {
        return find_key<Tiling>(job, [&](int tile) { return first_key(share) + tile * round; });
    };
    int32_t begin = job.begin / split * warps, end = divide_up(job.end, split) * warps;
    const char *found = find(begin);
    auto fetch = [&](int32_t share) {
        fetch_keys<Tiling>(job, shared_address(shared), share % 2, found);
        found = find(share + 1);
    };
    fetch(begin);
    stage_queries<Tiling>(job, shared);

    causal_mask mask(job, threadIdx.x / 32 * 16);
    pair_states<Tiling::value_size / 2> of_piece, total;
#pragma unroll 1
    for (int32_t share = begin; share < end; share++) {
        await_copies<0>();
        __syncthreads();
        if (share + 1 < end) {
            fetch(share + 1);
        }
        int32_t key = first_key(share);
        if (key + 2 * round < job.end) {
            fold_share<Tiling, share_tiles>(a, mask, shared, share % 2, key, of_piece);
        } else if (key + round < job.end) {
            fold_share<Tiling, 2>(a, mask, shared, share % 2, key, of_piece);
        } else {
            fold_share<Tiling, 1>(a, mask, shared, share % 2, key, of_piece);
        }
        if (share % warps == warps - 1) {
            fold(total, of_piece);
        }
    }
#pragma unroll
    for (int half = 0; half < 2; half++) {
        job.store(total.sums, mask.index_of(half), half, 0, 1 / total.weights[half]);
    }
}

template <int size, int tile_keys, typename Tiling = tiling<size, tile_keys, true>>
constexpr variant by_tiles = {by_tiles_kernel<Tiling>, Tiling::value_size, Tiling::shared_bytes};

template <int size, typename Tiling = tiling<size, 16 * share_tiles, true>>
constexpr variant by_shares = {by_shares_kernel<Tiling>, size, Tiling::shared_bytes};

const variant for_any_split[] = {by_tiles<64, 64>, by_tiles<128, 64>, by_tiles<256, 32>,
                                 by_tiles<512, 32>};
const variant for_default_split[] = {by_shares<64>, by_shares<128>};

const variant &variant_for(int32_t head_size, int32_t split) {
    bool is_default = head_size <= 128 && split == share_tiles * 16 * decode_warps(head_size);
    return (is_default ? for_default_split : for_any_split)[size_class(head_size)];
}

} // namespace

bool suits_faithful_prefill(const frk_device *device, const frk_cache_group &group) {
    bool has_whole_rounds = group.split_tokens % (16 * decode_warps(group.head_size)) == 0;
    return has_whole_rounds && variant_for(group.head_size, group.split_tokens).fits(device);
}

cudaError_t configure_faithful_kernels(const frk_device *device) {
    cudaError_t result = configure_variants(device, for_any_split);
    return result == cudaSuccess ? configure_variants(device, for_default_split) : result;
}

void launch_faithful_prefill(pass &p, const attention_arguments &a, int32_t items) {
    variant_for(a.head_size, a.split_tokens).launch(p, a, items);
}
