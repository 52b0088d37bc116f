// The second half of a delta, where a product's sums are whole and in shared memory.
#ifndef FERRULE_CUDA_DELTA_UP_CUH
#define FERRULE_CUDA_DELTA_UP_CUH

#include "delta_down.cuh"

struct up_matrix {
    const void *data;
    int32_t stride;
    int16_t rank;
    int8_t type;
    bool on_tensor_cores;
};

// The deltas of one window of rows, in shared memory, so that the epilogue need not look them up.
struct delta_plan {
    down_job job;
    int32_t first_row;
    int32_t tile_count;
    int32_t job_count;
    uint8_t rows[delta_window][delta_tile_rows];
    up_matrix ups[delta_window][FRK_MAX_SEGMENTS];
};

// Reads only the step's data and the adapters. Returns whether the window of this row has a delta.
__device__ inline bool plan_deltas(const delta_arguments &d, int32_t row, delta_plan &plan) {
    static_assert(delta_threads == 4 * delta_window && FRK_MAX_SEGMENTS == 3);
    int32_t window = row / delta_window;
    int32_t first = d.first_tiles[window];
    int32_t count = d.first_tiles[window + 1] - first;
    int32_t index = threadIdx.x / 4;
    int32_t segment = threadIdx.x % 4;
    bool found = false;
    if (index < count && segment < d.segment_count) {
        frk_delta delta = d.find(d.tiles[first + index], segment);
        bool in_chunks =
            delta.rank % 8 == 0 && delta.up_stride % 8 == 0 && is_aligned(delta.up, 16);
        plan.ups[index][segment] = {
            delta.up, delta.up_stride, (int16_t)delta.rank, (int8_t)delta.up_type,
            in_chunks && delta.up_type == FR_BFLOAT16 && d.lowered_type == FR_BFLOAT16};
        found = delta.rank > 0;
    } else if (index < count && segment == FRK_MAX_SEGMENTS) {
#pragma unroll
        for (int i = 0; i < delta_tile_rows; i++) {
            plan.rows[index][i] = d.tiles[first + index].rows[i];
        }
    }
    int32_t jobs = count > 0 ? d.job_count() : 0;
    found = __syncthreads_or(found);
    if (threadIdx.x == 0) {
        plan.first_row = window * delta_window;
        plan.tile_count = count;
        plan.job_count = jobs;
    }
    __syncthreads();
    return found;
}

// Holds for the whole block after its next barrier. The block has been through run_jobs. The last
// warp is the likeliest to be idle.
__device__ inline void await_jobs(const delta_arguments &d, const delta_plan &plan) {
    if (threadIdx.x == delta_threads - 1) {
        d.await_jobs(plan.job_count);
    }
}

// The sums in shared memory: some rows of the plan's window, by some features.
struct sum_block {
    float *data;
    int32_t stride;
    int32_t first_row, row_count;
    int32_t features;
};

struct feature_place {
    int32_t segment, feature;
};

// One warp's work: one tile's rows by `span` features, which start at `place` and at sums.data.
template <int span>
struct up_piece {
    const delta_arguments &d;
    const delta_plan &plan;
    int32_t tile;
    feature_place place;
    sum_block sums;

    // Where the tile's row is among the sums, or -1.
    __device__ int32_t sum_row(int i) const {
        int32_t r = plan.first_row + plan.rows[tile][i] - sums.first_row;
        return plan.rows[tile][i] != no_row && r >= 0 && r < sums.row_count ? r : -1;
    }

    __device__ size_t lowered_start(int32_t r) const {
        return d.lowered_start(sums.first_row + max(r, 0), place.segment);
    }

    __device__ void add_on_tensor_cores(const up_matrix &up) const {
        int g = threadIdx.x % 32 / 4;
        int t = threadIdx.x % 4;
        int32_t rows[2] = {sum_row(g), sum_row(g + 8)};
        const uint16_t *lowered = static_cast<const uint16_t *>(d.lowered);
        const uint16_t *weights =
            static_cast<const uint16_t *>(up.data) + (size_t)(place.feature + g) * up.stride;
        int32_t features_left = d.outputs[place.segment] - place.feature - g;
        float c[span / 8][4] = {};
#pragma unroll 1
        for (int32_t start = 0; start < up.rank; start += 32) {
            int32_t column = start + t * 8;
            bool exists = column < up.rank;
            uint4 low =
                load_chunk(lowered + lowered_start(rows[0]) + column, exists && rows[0] >= 0);
            uint4 high =
                load_chunk(lowered + lowered_start(rows[1]) + column, exists && rows[1] >= 0);
            uint4 chunks[span / 8];
#pragma unroll
            for (int i = 0; i < span / 8; i++) {
                chunks[i] = load_chunk(weights + (size_t)i * 8 * up.stride + column,
                                       exists && i * 8 < features_left);
            }
#pragma unroll
            for (int i = 0; i < span / 8; i++) {
                multiply_chunks(c[i], low, high, chunks[i]);
            }
        }
#pragma unroll
        for (int half = 0; half < 2; half++) {
            float *row = sums.data + rows[half] * sums.stride + 2 * t;
#pragma unroll
            for (int i = 0; i < span / 8; i++) {
                if (rows[half] >= 0) {
                    float2 &pair = *reinterpret_cast<float2 *>(row + i * 8);
                    pair = {pair.x + c[i][2 * half], pair.y + c[i][2 * half + 1]};
                }
            }
        }
    }

    __device__ void add_in_float32(const up_matrix &up) const {
        fr_dtype type = (fr_dtype)up.type;
        int32_t features = min(span, d.outputs[place.segment] - place.feature);
#pragma unroll 1
        for (int i = threadIdx.x % 32; i < delta_tile_rows * span; i += 32) {
            int32_t r = sum_row(i / span);
            if (r < 0 || i % span >= features) {
                continue;
            }
            size_t weights = (size_t)(place.feature + i % span) * up.stride;
            float sum = 0;
#pragma unroll 1
            for (int32_t k = 0; k < up.rank; k++) {
                sum = fmaf(frk_load(up.data, type, weights + k),
                           frk_load(d.lowered, d.lowered_type, lowered_start(r) + k), sum);
            }
            sums.data[r * sums.stride + i % span] += sum;
        }
    }

    __device__ void add() const {
        up_matrix up = plan.ups[tile][place.segment];
        if (up.rank == 0 || !__any_sync(whole_warp, sum_row(threadIdx.x % delta_tile_rows) >= 0)) {
            return;
        }
        if (up.on_tensor_cores) {
            add_on_tensor_cores(up);
        } else {
            add_in_float32(up);
        }
    }
};

// Follows a barrier, and ends with one. place_of(offset) says whose feature
// that column of the sums is; a span lies within one segment.
template <int span, typename Place>
__device__ void add_deltas(const delta_arguments &d, const delta_plan &plan, const sum_block &sums,
                           Place place_of) {
    int32_t spans = sums.features / span;
#pragma unroll 1
    for (int32_t i = threadIdx.x / 32; i < plan.tile_count * spans; i += delta_warps) {
        int32_t offset = i % spans * span;
        up_piece<span> piece = {d, plan, i / spans, place_of(offset), sums};
        piece.sums.data += offset;
        piece.add();
    }
    __syncthreads();
}

#endif
