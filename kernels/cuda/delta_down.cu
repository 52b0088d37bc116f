// The jobs of `down x` as a kernel of their own, for a product of few rows on sm_90.
//
// A block has its rows of `down` in shared memory by the time that the input is ready, so a job
// then takes one trip to memory, or two if the input is long.
#include "delta_down.cuh"

namespace {

constexpr int turn = 32 * delta_warps;
constexpr int short_turns = 10;
constexpr int long_turns = 16;
constexpr size_t most_copied_bytes = 96 << 10;

// As lower_on_tensor_cores, for the ranks [first, end), whose rows are on their way to `copies`.
template <int together, int halves>
__device__ __forceinline__ void lower_from_copies(const delta_arguments &d, const down_job &job,
                                                  int32_t first, int32_t end,
                                                  const uint16_t *copies, float *scratch) {
    int g = threadIdx.x % 32 / 4;
    const uint16_t *weights = copies + min(g, end - first - 1) * d.in.width;
    float c[4] = {};
#pragma unroll 1
    for (int32_t start = 0; start < d.in.width; start += together * turn) {
        int32_t mine = start + threadIdx.x / 32 * 32 + threadIdx.x % 4 * 8;
        uint4 chunks[2][together] = {};
#pragma unroll
        for (int half = 0; half < halves; half++) {
            auto input = reinterpret_cast<const uint16_t *>(job.inputs[g + 8 * half]);
#pragma unroll
            for (int i = 0; i < together; i++) {
                int32_t column = mine + i * turn;
                chunks[half][i] = load_chunk(input + column, input && column < d.in.width);
            }
        }
        await_copies<0>();
        __syncthreads();
#pragma unroll
        for (int i = 0; i < together; i++) {
            int32_t column = mine + i * turn;
            multiply_chunks(c, chunks[0][i], chunks[1][i],
                            load_chunk(weights + column, column < d.in.width));
        }
    }
    store_lowered(d, job, first, end, c, scratch);
}

__device__ void await_input(const delta_arguments &d) {
    wait_for_earlier_kernels();
    if (d.jobs_run == jobs_beside) {
        let_next_kernel_start();
    }
}

template <int together>
__device__ __forceinline__ void run_job(const delta_arguments &d, const down_job &job,
                                        int32_t ranks_at_once, uint16_t *copies, float *scratch) {
    bool on_tensor_cores = job.type == FR_BFLOAT16 && is_aligned(job.down, 16);
    int32_t row_bytes = d.in.width * sizeof(uint16_t);
#pragma unroll 1
    for (int32_t first = job.begin, end; first < job.end; first = end) {
        end = min(first + (on_tensor_cores ? ranks_at_once : ranks_together), job.end);
        const char *from = job.down + (size_t)(first - job.begin) * row_bytes;
        int32_t bytes = on_tensor_cores ? (end - first) * row_bytes : 0;
#pragma unroll 4
        for (int32_t at = threadIdx.x * 16; at < bytes; at += delta_threads * 16) {
            copy_async(shared_address(copies) + at, from + at, true);
        }
        commit_copies();
        await_input(d);
        if (!on_tensor_cores) {
            lower_in_float32(d, job, first);
        } else if (job.inputs[delta_tile_rows / 2]) {
            lower_from_copies<together / 2, 2>(d, job, first, end, copies, scratch);
        } else {
            lower_from_copies<together, 1>(d, job, first, end, copies, scratch);
        }
    }
}

template <int together>
__global__ __launch_bounds__(delta_threads, together == short_turns ? 4 : 2) void lower_kernel(
    const __grid_constant__ delta_arguments d, int32_t ranks_at_once, bool prefetches) {
    extern __shared__ __align__(16) uint16_t copies[];
    __shared__ __align__(8) float scratch[down_scratch_floats];
    __shared__ down_job job;
    if (d.jobs_run == jobs_before) {
        let_next_kernel_start();
    }
    for (int32_t index = blockIdx.x, jobs = d.job_count(); index < jobs; index += gridDim.x) {
        if (threadIdx.x < 32) {
            describe_job(d, index, prefetches, job);
        }
        __syncthreads();
        run_job<together>(d, job, ranks_at_once, copies, scratch);
        __syncthreads();
    }
    if (blockIdx.x == 0) { // some block must
        await_input(d);
    }
}

} // namespace

cudaError_t configure_delta_kernels() {
    cudaError_t result = allow_shared(lower_kernel<short_turns>, most_copied_bytes);
    return result != cudaSuccess ? result
                                 : allow_shared(lower_kernel<long_turns>, most_copied_bytes);
}

void try_delta_kernel(pass &p, delta_arguments &d) {
    size_t row_bytes = d.in.width * sizeof(uint16_t);
    // Bits 0 to 3: a product with three matrices, one and short, two, and one and long.
    int kind = d.segment_count == 3 ? 0 : d.segment_count == 2 ? 2 : d.is_long() ? 3 : 1;
    bool beside = knob("BESIDE", 0) >> kind & 1;
    if (!d.progress || !d.on_tensor_cores || d.exact || !p.device->has_warpgroups ||
        p.rows() > delta_window || row_bytes > most_copied_bytes ||
        !(beside || knob("BEFORE", 0) >> kind & 1)) {
        return;
    }
    d.jobs_run = beside ? jobs_beside : jobs_before;
    d.spare_blocks = 0;
    d.rank_parts = d.is_long() ? knob("LONG_PARTS", 8) : knob("PARTS", 4);
    int32_t ranks_at_once = (int32_t)std::min<size_t>(
        d.is_long() ? ranks_together / 2 : ranks_together, most_copied_bytes / row_bytes);
    int32_t blocks =
        std::min((p.rows() - d.first_row) * d.segment_count * d.rank_parts, knob("LOWERERS", 144));
    bool is_short = d.in.width <= short_turns * turn && !knob("HEAVY", 0);
    p.launch(is_short ? lower_kernel<short_turns> : lower_kernel<long_turns>, blocks, delta_threads,
             ranks_at_once * row_bytes, d, ranks_at_once, (bool)knob("DPRE", 1));
}
