// Paged attention. The decode kernel takes one query row at a time, and can share its keys among
// several blocks. The prefill kernel takes a long run of one sequence's rows together, which rounds
// differently, so exact mode, or a fixed split, sends every row to the decode kernel.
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
    float scale;
    float soft_cap;
    group_data work;
    float *partials; // [partial][head][head_size + partial_extra]
    uint32_t *counters;

    // Scores are kept as the base-2 logarithm of the weight.
    static constexpr float log2_e = 1.44269504F;

    __device__ float plain_score(float product) const { return product * (scale * log2_e); }

    __device__ float capped_score(float product) const {
        return soft_cap * log2_e * tanhf(product * (scale / soft_cap));
    }

    __device__ float score(float product) const {
        return soft_cap != 0 ? capped_score(product) : plain_score(product);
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

// Eight elements of a query as bfloat16.
__device__ inline uint4 load_query_chunk(const view &queries, int32_t row, int32_t first) {
    float4 low = load_four(queries.row(row), queries.type, first, 4);
    float4 high = load_four(queries.row(row), queries.type, first + 4, 4);
    return {pack_bfloat16(low.x, low.y), pack_bfloat16(low.z, low.w), pack_bfloat16(high.x, high.y),
            pack_bfloat16(high.z, high.w)};
}

constexpr int32_t never_split = 1 << 30;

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
bool decodes_twins_together(const frk_cache_group &group, bool on_tensor_cores, int32_t rows);
void launch_decode(pass &p, const attention_arguments &arguments, int32_t items,
                   bool on_tensor_cores);

cudaError_t configure_prefill_kernels(const frk_device *device);
bool prefill_fits(const frk_device *device, int32_t head_size);
void launch_prefill(pass &p, const attention_arguments &arguments, int32_t items);

#endif
