// Paged attention. The decode kernel takes one query row at a time, and can share its keys among
// several blocks. The prefill kernels take a long run of one sequence's rows together. Only the
// faithful one rounds as the decode kernel does, which exact mode and a fixed split need.
#ifndef FERRULE_CUDA_ATTENTION_CUH
#define FERRULE_CUDA_ATTENTION_CUH

#include "heads.cuh"

constexpr int32_t max_decode_run = 8;
constexpr int decode_blocks_per_processor = 2;
constexpr int32_t prefill_tile_pairs = 64;
constexpr int32_t max_attention_partials = 512;

struct attention_arguments {
    view queries;
    view out;
    cache_view keys;
    size_t to_values; // from a key to its value, in bytes
    int32_t heads;
    int32_t group_heads; // query heads for each key head
    int32_t heads_per_task;
    int32_t head_size;
    int32_t window;
    int32_t split_tokens;
    float scale;
    float soft_cap;
    group_data work;
    float *partials; // [partial][head][head_size + partial_extra]
    uint32_t *counters;
    int32_t wave; // of the decode kernel's blocks

    // Scores are kept as the base-2 logarithm of the weight.
    static constexpr float log2_e = 1.44269504F;

    __device__ float plain_score(float product) const { return product * (scale * log2_e); }

    __device__ float capped_score(float product) const {
        return soft_cap * log2_e * tanhf(product * (scale / soft_cap));
    }

    __device__ float score(float product) const {
        return soft_cap != 0 ? capped_score(product) : plain_score(product);
    }

    // The same with one branch for all.
    template <int count>
    __device__ __forceinline__ void turn_into_scores(float (&products)[count]) const {
        auto apply = [&](auto function) {
#pragma unroll
            for (float &each : products) {
                each = function(each);
            }
        };
        if (soft_cap != 0) {
            apply([&](float x) { return capped_score(x); });
        } else {
            apply([&](float x) { return plain_score(x); });
        }
    }
};

constexpr int partial_extra = 2; // the highest score, and the sum of the weights

// Kernels are compiled for heads of up to 64, 128, 256 and 512 elements.
inline int size_class(int32_t head_size) {
    return head_size <= 64 ? 0 : head_size <= 128 ? 1 : head_size <= 256 ? 2 : 3;
}

// Within two units in the last place, and exactly 1 at zero.
__device__ inline float power_of_two(float exponent) {
    float power;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(exponent));
    return power;
}

// The highest score before any key is seen. It is finite, so two such states can be folded.
constexpr float no_score = -1e30F;

// Brings two states, each relative to its own highest score, together.
struct fold_factors {
    float top, mine, theirs;

    __device__ fold_factors(float highest, float next_highest)
        : top(fmaxf(highest, next_highest)), mine(power_of_two(highest - top)),
          theirs(power_of_two(next_highest - top)) {}

    __device__ float of(float value, float next) const { return fmaf(next, theirs, value * mine); }
};

// Turns a lane's scores among 16 keys into weights. Returns the factor for what was summed before.
__device__ inline float weigh_four(float (&scores)[4], float &highest, float &weight) {
    float top = fmaxf(fmaxf(scores[0], scores[1]), fmaxf(scores[2], scores[3]));
    top = fmaxf(highest, warp_reduce<4>(top, larger()));
    float decay = power_of_two(highest - top);
    highest = top;
    weight *= decay;
#pragma unroll
    for (float &score : scores) {
        score = power_of_two(score - top);
        weight += score;
    }
    return decay;
}

// Calls visit(item, job, jobs) for each of a decode kernel's jobs that is this block's. An item has
// a job for each task. The visit waits for earlier kernels.
template <typename Visit>
__device__ __forceinline__ void for_each_decode_job(const group_data &work, int32_t tasks,
                                                    Visit visit) {
    let_next_kernel_start();
    int32_t jobs = *work.decode_count * tasks;
    if (jobs == 0) {
        wait_for_earlier_kernels();
    }
    for (int32_t job = blockIdx.x; job < jobs; job += gridDim.x) {
        visit(work.decode_items[job / tasks], job, jobs);
    }
}

// Warp w of the decode kernel takes every tile of 16 keys whose number is w modulo this.
__host__ __device__ constexpr int decode_warps(int head_size) { return head_size <= 128 ? 8 : 4; }

// Eight elements of a query as bfloat16.
__device__ inline uint4 load_query_chunk(const view &queries, int32_t row, int32_t first) {
    const char *start = queries.row(row) + first * frk_type_size(queries.type);
    if (queries.type == FR_BFLOAT16 && is_aligned(start, 16)) {
        return *reinterpret_cast<const uint4 *>(start);
    }
    float4 low = load_four(queries.row(row), queries.type, first, 4);
    float4 high = load_four(queries.row(row), queries.type, first + 4, 4);
    return {pack_bfloat16(low.x, low.y), pack_bfloat16(low.z, low.w), pack_bfloat16(high.x, high.y),
            pack_bfloat16(high.z, high.w)};
}

constexpr int32_t never_split = 1 << 30;

inline bool runs_on_tensor_cores(const frk_device *device, const frk_cache_group &group) {
    return device->settings.compute == FR_BFLOAT16 && group.type == FR_BFLOAT16;
}

inline bool has_fixed_split(const frk_device *device, const frk_cache_group &group) {
    return device->settings.exact || group.split_is_fixed;
}

// Calls visit(first, length) for each run of rows at consecutive positions of one sequence.
template <typename Visit>
void for_each_run(const frk_row *rows, int32_t count, Visit visit) {
    for (int32_t first = 0, end = 0; first < count; first = end) {
        do {
            end++;
        } while (end < count && frk_continues_run(rows, end));
        visit(first, end - first);
    }
}

void add_attention_needs(const frk_program &program, workspace_needs &needs);
cudaError_t configure_attention_kernels(const frk_device *device);

// Writes the items for these rows, whose table_starts are already in `work`.
attention_load plan_attention(const frk_device *device, const frk_cache_group &group,
                              const frk_row *rows, int32_t count, const group_data &work);
void enqueue_attention(pass &p, const frk_attention &op);

cudaError_t configure_decode_kernels();
bool decodes_twins_together(const frk_device *device, const frk_cache_group &group, int32_t rows);
int32_t decode_wave(const frk_device *device, const frk_cache_group &group, int32_t rows);
void launch_decode(pass &p, const frk_cache_group &group, attention_arguments arguments,
                   int32_t items);

cudaError_t configure_prefill_kernels(const frk_device *device);
bool prefill_fits(const frk_device *device, int32_t head_size);
void launch_prefill(pass &p, const attention_arguments &arguments, int32_t items);

cudaError_t configure_faithful_kernels(const frk_device *device);
bool suits_faithful_prefill(const frk_device *device, const frk_cache_group &group);
void launch_faithful_prefill(pass &p, const attention_arguments &arguments, int32_t items);

cudaError_t configure_warpgroup_attention();
int32_t warpgroup_attention_pairs(const frk_cache_group &group); // in an item
void launch_warpgroup_attention(pass &p, const frk_cache_group &group,
                                const attention_arguments &arguments, int32_t items);

#endif
