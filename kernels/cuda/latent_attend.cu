// Absorbed queries against the latent cache. The decode kernels take one row's task of heads for
// some of its keys, and the merge kernel folds those pieces together in order. The prefill kernel
// takes 64 (row, head) pairs of a long run for all of their keys.
#include "latent.cuh"

namespace {

constexpr int most_entry = FRK_MAX_HEAD_SIZE + FRK_MAX_ROTARY_SIZE;
constexpr int tile_keys = latent_tile_keys;
constexpr int general_warps = 8;
constexpr int merge_threads = FRK_MAX_HEAD_SIZE / 4;

// The softmax of some keys: the weights are relative to the highest score. Every kernel folds
// pieces through this, so it makes no difference to the bits which of them does.
struct softmax {
    float highest = -INFINITY;
    float weight = 0;

    struct shares {
        float mine, theirs;

        __device__ float operator()(float value, float next) const {
            return fmaf(next, theirs, value * mine);
        }
    };

    __device__ shares fold(softmax next) {
        float top = fmaxf(highest, next.highest);
        shares mix = {power_of_two(highest - top), power_of_two(next.highest - top)};
        weight = mix(weight, next.weight);
        highest = top;
        return mix;
    }

    __device__ void save(const latent_arguments &a, float *partial) const {
        *reinterpret_cast<float2 *>(partial + a.latent_size) = {highest, weight};
    }
};

// A thread's part of one head's blend of latents.
template <int quads>
struct head_blend {
    float4 values[quads] = {};
    softmax sum;

    __device__ void fold(const float4 *next, softmax of_next) {
        softmax::shares mix = sum.fold(of_next);
#pragma unroll
        for (int i = 0; i < quads; i++) {
            values[i] = {mix(values[i].x, next[i].x), mix(values[i].y, next[i].y),
                         mix(values[i].z, next[i].z), mix(values[i].w, next[i].w)};
        }
    }
};

// Calls attend(item, first_head) for each of this block's jobs, once the queries are ready.
template <typename Attend>
__device__ void for_each_job(const latent_arguments &a, Attend attend) {
    int32_t tasks = a.heads / a.heads_per_task;
    for_each_decode_job(a.work, tasks, [&](decode_item item, int32_t job, int32_t) {
        if (job == blockIdx.x) {
            // Older keys do not depend on the kernel before, so they can be on their way.
            int32_t key = item.begin + threadIdx.x;
            if (key < item.end && threadIdx.x < 2 * tile_keys) {
                prefetch_to_l2(a.cache.first_head + a.cache.offset(item.table_start, key),
                               a.cache.token_bytes);
            }
            wait_for_earlier_kernels();
        }
        attend(item, job % tasks * a.heads_per_task);
    });
}

// An item begins on a multiple of its split, or has only one piece.
__device__ int32_t end_of_piece(const decode_item &item, int32_t begin) {
    return begin + min(item.end - begin, item.split);
}

// In float32, for any type of cache. Run by one warp.
__device__ void attend_head(const latent_arguments &a, const decode_item &item, int32_t head) {
    constexpr int quads = divide_up(most_entry, 128);
    constexpr int value_quads = FRK_MAX_HEAD_SIZE / 128;
    auto start_of = [](int i) { return i * 128 + (int)threadIdx.x % 32 * 4; };
    auto load = [&](float4(&to)[quads], const char *vector, fr_dtype type) {
#pragma unroll
        for (int i = 0; i < quads; i++) {
            to[i] = load_four(vector, type, start_of(i), a.entry_size - start_of(i));
        }
    };
    float4 query[quads];
    load(query, a.vector(item.row, head), FR_FLOAT32);
    head_blend<value_quads> total;
    for (int32_t key = item.begin; key < item.end;) {
        head_blend<value_quads> piece;
        for (int32_t end = end_of_piece(item, key); key < end; key++) {
            float4 entry[quads];
            load(entry, a.cache.first_head + a.cache.offset(item.table_start, key), a.cache.type);
            float4 terms = {};
#pragma unroll
            for (int i = 0; i < quads; i++) {
                terms = terms + query[i] * entry[i];
            }
            float product = warp_reduce(terms.x + terms.y + terms.z + terms.w, add());
            piece.fold(entry, {product * a.scale, 1});
        }
        total.fold(piece.values, piece.sum);
    }
    bool whole = item.count == 1;
    float *partial = a.partial(item.first_partial + item.index, head);
#pragma unroll
    for (int i = 0; i < value_quads; i++) {
        store_four(whole ? static_cast<void *>(a.vector(item.row, head)) : partial, FR_FLOAT32,
                   start_of(i), a.latent_size - start_of(i),
                   total.values[i] * (whole ? 1 / total.sum.weight : 1));
    }
    if (!whole && threadIdx.x % 32 == 0) {
        total.sum.save(a, partial);
    }
}

__global__ __launch_bounds__(general_warps * 32) void general_latent_decode_kernel(
    const __grid_constant__ latent_arguments a) {
    for_each_job(a, [&](const decode_item &item, int32_t first_head) {
        for (int32_t head = threadIdx.x / 32; head < a.heads_per_task; head += general_warps) {
            attend_head(a, item, first_head + head);
        }
    });
}

// A block has `groups` of 16 queries, and `splits` warps for each. Those warps keep their own
// stretch of the queries in registers, add up their parts of the scores through shared memory, and
// each blend their own stretch of the latents. A lane has the queries lane / 4 and that plus 8,
// which are its two halves. Shorter entries are padded with zeroes.
template <int groups, int splits>
class tile_attention {
  public:
    static constexpr int threads = groups * splits * 32;
    static constexpr int key_steps = most_entry / 16 / splits;
    static constexpr int value_runs = FRK_MAX_HEAD_SIZE / 8 / splits;
    static constexpr int row_bytes = most_entry * 2 + 16; // spreads eight rows over all the banks
    static constexpr int stage_bytes = tile_keys * row_bytes;
    static constexpr int shared_bytes = 2 * stage_bytes + threads * tile_keys / 2 * sizeof(float);

    struct blend {
        float values[value_runs][4] = {};
        softmax sums[2];

        __device__ void fold(const blend &next) {
            softmax::shares mix[2] = {sums[0].fold(next.sums[0]), sums[1].fold(next.sums[1])};
#pragma unroll
            for (int i = 0; i < 4 * value_runs; i++) {
                float &value = values[i / 4][i % 4];
                value = mix[i / 2 % 2](value, next.values[i / 4][i % 4]);
            }
        }

        // Calls store(element, value, next value) for this lane's pairs in one half.
        template <typename Store>
        __device__ void for_each_pair(const latent_arguments &a, int half, Store store) const {
#pragma unroll
            for (int i = 0; i < value_runs; i++) {
                int element = (split() * value_runs + i) * 8 + threadIdx.x % 4 * 2;
                if (element < a.latent_size) {
                    store(element, values[i][2 * half], values[i][2 * half + 1]);
                }
            }
        }

        __device__ void finish(const latent_arguments &a, int half, char *vector) const {
            float scale = 1 / sums[half].weight;
            for_each_pair(a, half, [&](int element, float low, float high) {
                *reinterpret_cast<uint32_t *>(vector + element * 2) =
                    pack_bfloat16(low * scale, high * scale);
            });
        }

        __device__ void save(const latent_arguments &a, int half, float *partial) const {
            for_each_pair(a, half, [&](int element, float low, float high) {
                *reinterpret_cast<float2 *>(partial + element) = {low, high};
            });
            if (split() == 0 && threadIdx.x % 4 == 0) {
                sums[half].save(a, partial);
            }
        }
    };

    __device__ static int group() { return threadIdx.x / 32 / splits; }
    __device__ static int split() { return threadIdx.x / 32 % splits; }

    __device__ tile_attention(const latent_arguments &a, char *shared, int32_t table_start)
        : a(a), shared(shared), table_start(table_start) {}

    __device__ void load_queries(const char *upper, const char *lower) {
#pragma unroll
        for (int step = 0; step < key_steps; step++) {
            int first = (split() * key_steps + step) * 16 + threadIdx.x % 4 * 2;
            auto pair = [&](const char *vector, int element) {
                return element < a.entry_size
                           ? *reinterpret_cast<const uint32_t *>(vector + element * 2)
                           : 0;
            };
            queries[step] = {pair(upper, first), pair(lower, first), pair(upper, first + 8),
                             pair(lower, first + 8)};
        }
    }

    // Before each call of attend, with its range.
    __device__ void start(int32_t begin, int32_t end) const {
        __syncthreads();
        fetch(begin, end, 0);
    }

    // Each half sees the keys from `begin` to its `last`, and so at least one.
    __device__ void attend(int32_t begin, int32_t end, const int32_t (&last)[2], blend &b) const {
        for (int32_t tile = begin, stage = 0; tile < end; tile += tile_keys, stage ^= 1) {
            await_copies<0>();
            __syncthreads();
            if (tile + tile_keys < end) {
                fetch(tile + tile_keys, end, stage ^ 1);
            }
            uint32_t keys = shared_address(shared) + stage * stage_bytes;
            float scores[tile_keys / 8][4] = {};
            score(keys, scores);
            soften(scores, last[0] - tile, last[1] - tile, b);
            add_latents(keys, scores, b);
        }
        for (softmax &sum : b.sums) {
            sum.weight = warp_reduce<4>(sum.weight, add());
        }
    }

  private:
    using tile_scores = float[tile_keys / 8][4];

    // Eight lanes fetch a key. Those past the end repeat the last, so nothing else is read.
    __device__ void fetch(int32_t tile, int32_t end, int stage) const {
#pragma unroll
        for (int sweep = 0; sweep < tile_keys; sweep += threads / 8) {
            int key = sweep + threadIdx.x / 8;
            int first = threadIdx.x % 8 * 8;
            const char *stored =
                a.cache.first_head + a.cache.offset(table_start, min(tile + key, end - 1));
            uint32_t to = shared_address(shared) + stage * stage_bytes + key * row_bytes;
#pragma unroll
            for (int i = 0; i < most_entry / 64; i++) {
                int element = first + 64 * i;
                bool exists = element < a.entry_size;
                copy_async(to + element * 2, stored + (exists ? element * 2 : 0), exists);
            }
        }
        commit_copies();
    }

    __device__ void score(uint32_t keys, tile_scores &scores) const {
        int lane = threadIdx.x % 32;
        keys += (lane / 16 * 8 + lane % 8) * row_bytes +
                (split() * key_steps * 16 + lane / 8 % 2 * 8) * 2;
#pragma unroll
        for (int step = 0; step < key_steps; step++) {
#pragma unroll
            for (int key = 0; key < tile_keys; key += 16) {
                uint4 k = load_matrices(keys + key * row_bytes + step * 32);
                multiply_add(scores[key / 8], queries[step], k.x, k.y);
                multiply_add(scores[key / 8 + 1], queries[step], k.z, k.w);
            }
        }
        constexpr int runs = tile_keys / 8;
        float4 *parts = reinterpret_cast<float4 *>(shared + 2 * stage_bytes) +
                        group() * splits * runs * 32 + lane;
#pragma unroll
        for (int i = 0; i < runs; i++) {
            parts[(split() * runs + i) * 32] = {scores[i][0], scores[i][1], scores[i][2],
                                                scores[i][3]};
        }
        if (groups == 1) {
            __syncthreads();
        } else {
            asm volatile("bar.sync %0, %1;" ::"r"(1 + group()), "n"(splits * 32) : "memory");
        }
        // Every warp of the group must get the same bits, which a sum of two has in either order.
#pragma unroll
        for (int i = 0; i < runs; i++) {
            float4 sum = splits == 2
                             ? float4{scores[i][0], scores[i][1], scores[i][2], scores[i][3]}
                             : parts[i * 32];
#pragma unroll
            for (int other = 1; other < splits; other++) {
                sum = sum + parts[((splits == 2 ? 1 - split() : other) * runs + i) * 32];
            }
            scores[i][0] = sum.x;
            scores[i][1] = sum.y;
            scores[i][2] = sum.z;
            scores[i][3] = sum.w;
        }
    }

    // Turns the products into weights. The last keys count from the tile's first.
    __device__ void soften(tile_scores &scores, int32_t upper_last, int32_t lower_last,
                           blend &b) const {
        float decays[2];
#pragma unroll
        for (int half = 0; half < 2; half++) {
            softmax &sum = b.sums[half];
            int32_t last = (half ? lower_last : upper_last) - threadIdx.x % 4 * 2;
            float top = sum.highest;
#pragma unroll
            for (int i = 0; i < tile_keys / 4; i++) {
                float &score = scores[i / 2][2 * half + i % 2];
                score = i / 2 * 8 + i % 2 <= last ? score * a.scale : -INFINITY;
                top = fmaxf(top, score);
            }
            top = warp_reduce<4>(top, larger());
            decays[half] = power_of_two(sum.highest - top);
            sum = {top, sum.weight * decays[half]};
#pragma unroll
            for (int i = 0; i < tile_keys / 4; i++) {
                float &score = scores[i / 2][2 * half + i % 2];
                score = power_of_two(score - top);
                sum.weight += score;
            }
        }
        if (__any_sync(whole_warp, decays[0] != 1 || decays[1] != 1)) {
#pragma unroll
            for (int i = 0; i < 4 * value_runs; i++) {
                b.values[i / 4][i % 4] *= decays[i / 2 % 2];
            }
        }
    }

    __device__ void add_latents(uint32_t keys, const tile_scores &weights, blend &b) const {
        int lane = threadIdx.x % 32;
        keys += lane % 16 * row_bytes + (split() * value_runs + lane / 16) * 16;
#pragma unroll
        for (int key = 0; key < tile_keys; key += 16) {
            const float(&near)[4] = weights[key / 8];
            const float(&far)[4] = weights[key / 8 + 1];
            uint4 p = {pack_bfloat16(near[0], near[1]), pack_bfloat16(near[2], near[3]),
                       pack_bfloat16(far[0], far[1]), pack_bfloat16(far[2], far[3])};
#pragma unroll
            for (int i = 0; i < value_runs; i += 2) {
                uint4 v = load_matrices_transposed(keys + key * row_bytes + i * 16);
                multiply_add(b.values[i], p, v.x, v.y);
                multiply_add(b.values[i + 1], p, v.z, v.w);
            }
        }
    }

    const latent_arguments &a;
    char *shared;
    int32_t table_start;
    uint4 queries[key_steps];
};

using decoder = tile_attention<1, 4>;
using prefiller = tile_attention<prefill_tile_pairs / 16, 2>;

__global__
__launch_bounds__(decoder::threads, latent_blocks_per_processor) void latent_decode_kernel(
    const __grid_constant__ latent_arguments a) {
    static_assert(FRK_MAX_LATENT_HEADS_PER_TASK <= 16);
    extern __shared__ __align__(128) char shared[];
    for_each_job(a, [&](const decode_item &item, int32_t first_head) {
        auto head_of = [&](int half) { return (int32_t)threadIdx.x % 32 / 4 + 8 * half; };
        auto vector_of = [&](int half) {
            return a.vector(item.row, first_head + min(head_of(half), a.heads_per_task - 1));
        };
        decoder attention(a, shared, item.table_start);
        attention.start(item.begin, end_of_piece(item, item.begin));
        attention.load_queries(vector_of(0), vector_of(1));
        decoder::blend total;
        for (int32_t begin = item.begin, end; begin < item.end; begin = end) {
            end = end_of_piece(item, begin);
            decoder::blend piece;
            attention.attend(begin, end, {end - 1, end - 1}, piece);
            if (end < item.end) {
                attention.start(end, end_of_piece(item, end));
            }
            total.fold(piece);
        }
#pragma unroll
        for (int half = 0; half < 2; half++) {
            int32_t head = first_head + head_of(half);
            if (head_of(half) < a.heads_per_task && item.count == 1) {
                total.finish(a, half, vector_of(half));
            } else if (head_of(half) < a.heads_per_task) {
                total.save(a, half, a.partial(item.first_partial + item.index, head));
            }
        }
    });
}

__global__ __launch_bounds__(prefiller::threads) void latent_prefill_kernel(
    const __grid_constant__ latent_arguments a) {
    extern __shared__ __align__(128) char shared[];
    let_next_kernel_start();
    prefill_item item = a.work.prefill_items[blockIdx.x];
    wait_for_earlier_kernels();
    int32_t last_pair = item.row_count * a.heads - 1;
    auto pair_of = [&](int half) {
        return item.first_pair + prefiller::group() * 16 + (int32_t)threadIdx.x % 32 / 4 + 8 * half;
    };
    auto position_of = [&](int32_t pair) {
        return item.first_position + min(pair, last_pair) / a.heads;
    };
    auto vector_of = [&](int half) {
        return a.vector(item.first_row, min(pair_of(half), last_pair));
    };
    int32_t end = position_of(item.first_pair + prefill_tile_pairs - 1) + 1;
    prefiller attention(a, shared, item.table_start);
    attention.start(0, end);
    attention.load_queries(vector_of(0), vector_of(1));
    prefiller::blend total;
    attention.attend(0, end, {position_of(pair_of(0)), position_of(pair_of(1))}, total);
#pragma unroll
    for (int half = 0; half < 2; half++) {
        if (pair_of(half) <= last_pair) {
            total.finish(a, half, vector_of(half));
        }
    }
}

// A block takes one head of the row whose first piece is its item, if the row has more.
__global__
__launch_bounds__(merge_threads,
                  3) void latent_merge_kernel(const __grid_constant__ latent_arguments a) {
    constexpr int together = 16; // pieces in one trip to memory
    let_next_kernel_start();
    bool exists = (int32_t)blockIdx.x < *a.work.decode_count;
    decode_item item = exists ? a.work.decode_items[blockIdx.x] : decode_item{};
    int32_t element = 4 * threadIdx.x;
    bool merges = item.index == 0 && item.count > 1 && element < a.latent_size;
    if (merges || blockIdx.x + blockIdx.y == 0) {
        wait_for_earlier_kernels();
    }
    if (!merges) {
        return;
    }
    head_blend<1> total;
    for (int32_t first = 0; first < item.count; first += together) {
        float4 values[together];
        float2 sums[together];
#pragma unroll
        for (int i = 0; i < together; i++) {
            const float *from =
                a.partial(item.first_partial + min(first + i, item.count - 1), blockIdx.y);
            values[i] = *reinterpret_cast<const float4 *>(from + element);
            sums[i] = *reinterpret_cast<const float2 *>(from + a.latent_size);
        }
#pragma unroll
        for (int i = 0; i < together; i++) {
            bool is_piece = first + i < item.count;
            total.fold(&values[i], {is_piece ? sums[i].x : -INFINITY, sums[i].y});
        }
    }
    store_four(a.vector(item.row, blockIdx.y), a.vector_type, element, 4,
               total.values[0] * (1 / total.sum.weight));
}

} // namespace

cudaError_t configure_latent_attend() {
    cudaError_t result = allow_shared(latent_merge_kernel, 0);
    result =
        result == cudaSuccess ? allow_shared(latent_decode_kernel, decoder::shared_bytes) : result;
    return result == cudaSuccess ? allow_shared(latent_prefill_kernel, prefiller::shared_bytes)
                                 : result;
}

void launch_latent_attend(pass &p, const latent_arguments &a, attention_load load) {
    if (load.prefill_items > 0) {
        p.launch(latent_prefill_kernel, load.prefill_items, prefiller::threads,
                 prefiller::shared_bytes, a);
    }
    if (load.decode_items == 0) {
        return;
    }
    bool in_graph = load.decode_items == any_decode_items;
    int32_t tasks = a.heads / a.heads_per_task;
    int32_t wave = latent_blocks_per_processor * p.device->properties.multiProcessorCount;
    int32_t blocks = in_graph ? std::max(wave, a.rows * tasks) : load.decode_items * tasks;
    if (a.vector_type == FR_BFLOAT16) {
        p.launch(latent_decode_kernel, blocks, decoder::threads, decoder::shared_bytes, a);
    } else {
        p.launch(general_latent_decode_kernel, blocks, general_warps * 32, 0, a);
    }
    int32_t first_pieces = in_graph ? a.rows : std::min(a.rows, load.decode_items);
    p.launch(latent_merge_kernel, dim3(first_pieces, a.heads), merge_threads, 0, a);
}
