// What the kernels for long runs share: a block's job, and the softmax of a warp's 16 pairs.
#ifndef FERRULE_CUDA_ATTENTION_PREFILL_CUH
#define FERRULE_CUDA_ATTENTION_PREFILL_CUH

#include "attention.cuh"

__device__ inline bool has_bfloat16_chunks(const view &v) {
    return v.type == FR_BFLOAT16 && is_aligned(v.data, 16) && v.stride % 16 == 0;
}

// Lane t of each four gets word t of the four lanes.
__device__ inline uint4 transpose_in_quad(uint4 words) {
    auto exchange = [](uint32_t &low, uint32_t &high, int distance) {
        bool is_high = threadIdx.x & distance;
        uint32_t received = __shfl_xor_sync(whole_warp, is_high ? low : high, distance);
        low = is_high ? received : low;
        high = is_high ? high : received;
    };
    exchange(words.x, words.y, 1);
    exchange(words.z, words.w, 1);
    exchange(words.x, words.z, 2);
    exchange(words.y, words.w, 2);
    return words;
}

// One item for one key head. Pairs past the run's end repeat the last. Blocks that share an item
// each take its pairs from their own first one.
struct prefill_job {
    const attention_arguments &a;
    int32_t kv_head;
    prefill_item item;
    int32_t pairs;      // of the whole run
    int32_t begin, end; // the keys that any of the job's pairs sees

    __device__ prefill_job(const attention_arguments &a, int32_t index, int item_pairs,
                           int first_pair = 0)
        : a(a), kv_head(index % (a.heads / a.group_heads)),
          item(a.work.prefill_items[index / (a.heads / a.group_heads)]),
          pairs(item.row_count * a.group_heads), begin(frk_first_visible(a.window, position_of(0))),
          end(position_of(item_pairs - 1) + 1) {
        item.first_pair += first_pair;
        // So that the compiler knows loops over the keys to be the same in every lane.
        begin = __shfl_sync(whole_warp, begin, 0);
        end = __shfl_sync(whole_warp, end, 0);
    }

    __device__ int32_t pair_at(int index) const { return min(item.first_pair + index, pairs - 1); }
    __device__ int32_t position_of(int index) const {
        return item.first_position + pair_at(index) / a.group_heads;
    }
    __device__ int32_t row_of(int32_t pair) const { return item.first_row + pair / a.group_heads; }
    __device__ int32_t start_in_row(int32_t pair) const {
        return (kv_head * a.group_heads + pair % a.group_heads) * a.head_size;
    }

    // In block 0.
    __device__ const char *head() const { return a.keys.first_head + kv_head * a.keys.head_bytes; }

    // Keys outside the job's stand in for the nearest inside, so nothing else is read.
    __device__ int32_t nearest_key(int32_t key) const { return min(max(key, begin), end - 1); }

    __device__ const char *key_at(int32_t key) const {
        return head() + a.keys.offset(item.table_start, nearest_key(key));
    }

    __device__ uint4 query_chunk(int index, int element) const {
        int32_t pair = pair_at(index);
        return element < a.head_size
                   ? load_query_chunk(a.queries, row_of(pair), start_in_row(pair) + element)
                   : uint4{};
    }

    // Stores a lane's sums of the pair at `index`, which is its first or its second `half`. By a
    // whole warp.
    template <int count>
    __device__ __forceinline__ void store(const float (&sums)[count], int index, int half,
                                          int32_t first_element, float scale) const {
        int32_t pair = item.first_pair + index;
        if (has_bfloat16_chunks(a.out)) {
            char *to = a.out.row(row_of(pair_at(index))) + start_in_row(pair_at(index)) * 2;
#pragma unroll
            for (int i = 0; i < count / 16; i++) {
                auto word = [&](int group) {
                    const float *two = sums + (4 * i + group) * 4 + half * 2;
                    return pack_bfloat16(two[0] * scale, two[1] * scale);
                };
                uint4 chunk = transpose_in_quad({word(0), word(1), word(2), word(3)});
                int element = first_element + i * 32 + threadIdx.x % 4 * 8;
                if (pair < pairs && element < a.head_size) {
                    *reinterpret_cast<uint4 *>(to + element * 2) = chunk;
                }
            }
            return;
        }
        if (pair >= pairs) {
            return;
        }
        char *to = a.out.row(row_of(pair)) + start_in_row(pair) * frk_type_size(a.out.type);
        auto store_as = [&](auto *elements) {
#pragma unroll
            for (int i = 0; i < count / 2; i++) {
                int element = first_element + i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2;
                if (element < a.head_size) {
                    elements[element] = sums[i / 2 * 4 + half * 2 + i % 2] * scale;
                }
            }
        };
        if (a.out.type == FR_FLOAT32) {
            store_as(reinterpret_cast<float *>(to));
        } else {
            store_as(reinterpret_cast<__nv_bfloat16 *>(to));
        }
    }
};

// Of a warp's 16 pairs. Scores and sums are results of multiply_add, end to end, so a lane has two
// pairs, here called halves.
class causal_mask {
  public:
    __device__ causal_mask(const prefill_job &job, int first_index)
        : window(job.a.window), first_index(first_index), positions{job.position_of(index_of(0)),
                                                                    job.position_of(index_of(1))},
          seen_from(frk_first_visible(window, job.position_of(first_index + 15))),
          seen_to(job.position_of(first_index) + 1) {}

    __device__ int index_of(int half) const {
        return first_index + threadIdx.x % 32 / 4 + 8 * half;
    }

    template <int count>
    __device__ __forceinline__ void apply(float (&scores)[count], int32_t first_key) const {
        if (first_key >= seen_from && first_key + 2 * count <= seen_to) {
            return;
        }
        uint32_t reach = window > 0 ? window : INT32_MAX;
#pragma unroll
        for (int i = 0; i < count; i++) {
            int32_t key = first_key + i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2;
            scores[i] = (uint32_t)(positions[i / 2 % 2] - key) < reach ? scores[i] : -INFINITY;
        }
    }

  private:
    int32_t window;
    int first_index;
    int32_t positions[2];
    int32_t seen_from, seen_to; // keys that all the pairs see
};

class running_softmax {
  public:
    __device__ running_softmax(const prefill_job &job, int first_index)
        : mask(job, first_index), a(job.a) {}

    // Turns a tile's products into weights, to which `rescale` then brings the sums so far.
    template <int count>
    __device__ __forceinline__ void weigh(float (&scores)[count], int32_t first_key) {
        float factor = a.plain_score(1);
        if (a.soft_cap != 0 || factor <= 0) { // otherwise the factor can wait
            a.turn_into_scores(scores);
            factor = 1;
        }
        mask.apply(scores, first_key);
#pragma unroll
        for (int half = 0; half < 2; half++) {
            float top = -INFINITY;
#pragma unroll
            for (int i = 2 * half; i < count; i += 4) {
                top = fmaxf(top, fmaxf(scores[i], scores[i + 1]));
            }
            top = fmaxf(highest[half], warp_reduce<4>(top, larger()) * factor);
            decays[half] = power_of_two(highest[half] - top);
            highest[half] = top;
            totals[half] *= decays[half];
#pragma unroll
            for (int i = 2 * half; i < count; i += 4) {
                scores[i] = power_of_two(fmaf(scores[i], factor, -top));
                scores[i + 1] = power_of_two(fmaf(scores[i + 1], factor, -top));
                totals[half] += scores[i] + scores[i + 1];
            }
        }
    }

    // Late in a long run, a tile seldom brings any of the pairs a higher score.
    template <int count>
    __device__ __forceinline__ void rescale(float (&sums)[count]) const {
        if (__all_sync(whole_warp, decays[0] == 1 && decays[1] == 1)) {
            return;
        }
#pragma unroll
        for (int i = 0; i < count; i++) {
            sums[i] *= decays[i / 2 % 2];
        }
    }

    __device__ float final_scale(int half) const { return 1 / warp_reduce<4>(totals[half], add()); }

    causal_mask mask;

  private:
    const attention_arguments &a;
    float highest[2] = {no_score, no_score};
    float totals[2] = {};
    float decays[2];
};

// The weights of 16 keys, as multiply_add's first operand.
__device__ inline uint4 rounded_weights(const float *w) {
    return {pack_bfloat16(w[0], w[1]), pack_bfloat16(w[2], w[3]), pack_bfloat16(w[4], w[5]),
            pack_bfloat16(w[6], w[7])};
}

#endif
