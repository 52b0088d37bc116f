// The first half of a delta: the jobs that compute scale * down x.
#ifndef FERRULE_CUDA_DELTA_DOWN_CUH
#define FERRULE_CUDA_DELTA_DOWN_CUH

#include "deltas.cuh"

constexpr int ranks_together = 8;

// One tile's rows against the rows [begin, end) of one `down`. Lives in shared memory.
struct down_job {
    const char *inputs[delta_tile_rows]; // null past the tile's end
    size_t results[delta_tile_rows];     // where each starts in `lowered`
    const char *down;                    // its row `begin`
    fr_dtype type;
    float scale;
    int32_t begin, end;
    bool exists;
};

// By one warp.
__device__ inline void prefetch_range(const void *data, size_t begin, size_t end) {
    constexpr size_t piece = 4096;
    for (size_t at = begin + threadIdx.x % 32 * piece; at < end; at += 32 * piece) {
        prefetch_to_l2(static_cast<const char *>(data) + at, (int32_t)min(piece, end - at));
    }
}

// Also this job's part of `up`, unless that is mostly gaps, or would crowd the cache. Nor for a
// matrix with no more outputs than inputs: its product is waiting for the jobs, which this delays.
__device__ inline void prefetch_delta(const delta_arguments &d, const frk_delta &delta,
                                      int32_t outputs, int32_t part, int32_t begin, int32_t end) {
    size_t down_row = d.in.width * frk_type_size(delta.down_type);
    prefetch_range(delta.down, begin * down_row, end * down_row);
    size_t up_bytes =
        ((size_t)(outputs - 1) * delta.up_stride + delta.rank) * frk_type_size(delta.up_type);
    if (outputs > d.in.width && delta.up_stride <= 2 * delta.rank && up_bytes <= 2 << 20) {
        size_t share = frk_round_up(up_bytes / d.rank_parts + 1, 16);
        prefetch_range(delta.up, part * share, min(up_bytes, (part + 1) * share));
    }
}

// By one warp.
__device__ inline void describe_job(const delta_arguments &d, int32_t index, bool prefetches,
                                    down_job &job) {
    int32_t part = index % d.rank_parts;
    int32_t segment = index / d.rank_parts % d.segment_count;
    const delta_tile &tile = d.tiles[index / d.rank_parts / d.segment_count];
    frk_delta delta = d.find(tile, segment);
    int32_t share = divide_up(delta.rank, d.rank_parts * 4) * 4;
    int32_t begin = part * share;
    int32_t end = min(delta.rank, begin + share);
    if (threadIdx.x < delta_tile_rows) {
        int32_t row = tile.first_row + tile.rows[threadIdx.x];
        bool exists = begin < end && tile.rows[threadIdx.x] != no_row;
        job.inputs[threadIdx.x] = exists ? d.in.row(row) : nullptr;
        job.results[threadIdx.x] = d.lowered_start(row, segment);
    }
    if (threadIdx.x == 0) {
        job.down = static_cast<const char *>(delta.down) +
                   (size_t)begin * d.in.width * frk_type_size(delta.down_type);
        job.type = delta.down_type;
        job.scale = delta.scale;
        job.begin = begin;
        job.end = end;
    }
    if (prefetches && delta.rank > 0) {
        prefetch_delta(d, delta, d.outputs[segment], part, begin, end);
    }
}

// Only this operation uses its counters, so a block may claim before its input is ready.
__device__ inline void claim_job(const delta_arguments &d, down_job &job) {
    if (threadIdx.x < 32) {
        int32_t jobs = d.job_count();
        int32_t index = threadIdx.x == 0 ? atomicAdd(&d.progress->claimed, 1) : 0;
        index = __shfl_sync(whole_warp, index, 0);
        if (threadIdx.x == 0) {
            job.exists = index < jobs;
        }
        if (index < jobs) {
            // With more tiles than a window can have, most of them repeat an adapter.
            describe_job(d, index, *d.tile_count <= delta_window, job);
        }
    }
    __syncthreads();
}

// The warps take turns at 32 columns, with `together` turns in flight, and are added in order.
// A tile of up to eight rows has one half.
template <typename Input, int together, int halves>
__device__ void lower_on_tensor_cores(const delta_arguments &d, const down_job &job, int32_t first,
                                      float *scratch) {
    constexpr int turn = 32 * delta_warps;
    constexpr int results = delta_tile_rows * ranks_together;
    int warp = threadIdx.x / 32;
    int g = threadIdx.x % 32 / 4;
    int t = threadIdx.x % 4;
    const Input *low = reinterpret_cast<const Input *>(job.inputs[g]);
    const Input *high = halves > 1 ? reinterpret_cast<const Input *>(job.inputs[g + 8]) : nullptr;
    const uint16_t *weights = reinterpret_cast<const uint16_t *>(job.down) +
                              (size_t)(min(first + g, job.end - 1) - job.begin) * d.in.width;
    float c[4] = {};
#pragma unroll 1
    for (int32_t start = warp * 32; start < d.in.width; start += together * turn) {
        uint4 chunks[together][3];
#pragma unroll
        for (int i = 0; i < together; i++) {
            int32_t column = start + i * turn + t * 8;
            chunks[i][0] = load_chunk(low + column, low && column < d.in.width);
            chunks[i][1] = load_chunk(high + column, high && column < d.in.width);
            chunks[i][2] = load_chunk(weights + column, column < d.in.width);
        }
#pragma unroll
        for (int i = 0; i < together; i++) {
            multiply_chunks(c, chunks[i][0], chunks[i][1], chunks[i][2]);
        }
    }
    float *mine = scratch + warp * results + g * ranks_together + 2 * t;
    *reinterpret_cast<float2 *>(mine) = {c[0], c[1]};
    *reinterpret_cast<float2 *>(mine + 8 * ranks_together) = {c[2], c[3]};
    __syncthreads();
    int r = threadIdx.x / ranks_together;
    int32_t rank = first + threadIdx.x % ranks_together;
    if (r < delta_tile_rows && job.inputs[r] && rank < job.end) {
        float sum = 0;
#pragma unroll
        for (int w = 0; w < delta_warps; w++) {
            sum += scratch[w * results + threadIdx.x];
        }
        frk_store(d.lowered, d.lowered_type, job.results[r] + rank, sum * job.scale);
    }
    __syncthreads();
}

// In float32, for any types and alignment. A warp takes one row of `down`.
__device__ inline void lower_in_float32(const delta_arguments &d, const down_job &job,
                                        int32_t first) {
    static_assert(delta_warps == ranks_together);
    int32_t rank = first + threadIdx.x / 32;
    const char *weights =
        job.down + (size_t)(rank - job.begin) * d.in.width * frk_type_size(job.type);
#pragma unroll 1
    for (int r = 0; rank < job.end && r < delta_tile_rows && job.inputs[r]; r++) {
        float sum = 0;
#pragma unroll 1
        for (int32_t i = threadIdx.x % 32 * 4; i < d.in.width; i += 4 * 32) {
            int32_t count = d.in.width - i;
            float4 w = load_four(weights, job.type, i, count);
            float4 x = load_four(job.inputs[r], d.in.type, i, count);
            x = d.gain ? x * load_four(d.gain, FR_FLOAT32, i, count) : x;
            sum = fmaf(w.w, x.w, fmaf(w.z, x.z, fmaf(w.y, x.y, fmaf(w.x, x.x, sum))));
        }
        sum = warp_reduce(sum, add());
        if (threadIdx.x % 32 == 0) {
            frk_store(d.lowered, d.lowered_type, job.results[r] + rank, sum * job.scale);
        }
    }
}

constexpr int down_scratch_floats = delta_warps * delta_tile_rows * ranks_together;

// Shared memory that a block has no other use for.
struct idle_memory {
    char *data;
    int32_t bytes;
};

// Registers would take a long job's operands in several trips, each behind a product's weights. If
// they fit, this brings them in one, and points the job at the copies.
template <typename Input>
__device__ void copy_operands(const delta_arguments &d, down_job &job, idle_memory room) {
    int32_t rows = __syncthreads_count(threadIdx.x < delta_tile_rows && job.inputs[threadIdx.x]);
    size_t down_row = d.in.width * sizeof(uint16_t);
    size_t input_row = d.in.width * sizeof(Input);
    size_t down_bytes = (job.end - job.begin) * down_row;
    if (rows == 0 || down_bytes + rows * input_row > (size_t)room.bytes) {
        return;
    }
#pragma unroll 1
    for (int32_t r = -1; r < rows; r++) {
        uint32_t to = shared_address(room.data + (r < 0 ? 0 : down_bytes + r * input_row));
        const char *from = r < 0 ? job.down : job.inputs[r];
        int32_t bytes = r < 0 ? down_bytes : input_row;
#pragma unroll 4
        for (int32_t at = threadIdx.x * 16; at < bytes; at += delta_threads * 16) {
            copy_async(to + at, from + at, true);
        }
    }
    commit_copies();
    __syncthreads();
    if (threadIdx.x < rows) {
        job.inputs[threadIdx.x] = room.data + down_bytes + threadIdx.x * input_row;
    }
    if (threadIdx.x == 0) {
        job.down = room.data;
    }
    await_copies<0>();
    __syncthreads();
}

// Does the job that claim_job gave, and then others, until all are claimed.
template <typename Input, int together, int together_if_short = together>
__device__ void run_jobs(const delta_arguments &d, down_job &job, float *scratch,
                         idle_memory room = {}) {
    while (job.exists) {
        bool on_tensor_cores =
            d.on_tensor_cores && job.type == FR_BFLOAT16 && is_aligned(job.down, 16);
        if (on_tensor_cores && room.bytes > 0 && d.is_long()) {
            copy_operands<Input>(d, job, room);
        }
        for (int32_t first = job.begin; first < job.end; first += ranks_together) {
            if (!on_tensor_cores) {
                lower_in_float32(d, job, first);
            } else if (together_if_short > together && !job.inputs[delta_tile_rows / 2]) {
                lower_on_tensor_cores<Input, together_if_short, 1>(d, job, first, scratch);
            } else {
                lower_on_tensor_cores<Input, together, 2>(d, job, first, scratch);
            }
        }
        __syncthreads();
        if (threadIdx.x == delta_threads - 1) { // the first warp claims meanwhile
            add_releasing(&d.progress->done, 1);
        }
        claim_job(d, job);
    }
}

// The whole life of a spare block. Without a job it ends at once, to make room.
template <typename Input, int together>
__device__ void run_spare_block(const delta_arguments &d, down_job &job, float *scratch,
                                idle_memory room) {
    claim_job(d, job);
    if (job.exists) {
        wait_for_earlier_kernels();
        run_jobs<Input, together>(d, job, scratch, room);
    }
}

#endif
