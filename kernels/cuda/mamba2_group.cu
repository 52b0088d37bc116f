// Mamba-2 for many short runs. A block takes one group of one run, so it convolves B and C once and
// has the whole of its norm, and it streams the group's state past the run's tokens.
#include "mamba2.cuh"

namespace {

constexpr int threads = 512;
constexpr int row_lanes = 16; // share one row of the state
constexpr int quads = 2;      // of a row, in each lane
constexpr int passes = 4;     // rows in each lane
constexpr int columns = 4 * quads * row_lanes;
constexpr int rows_per_pass = threads / row_lanes;
constexpr size_t most_shared_bytes = 96 << 10;

// In floats. Each token has its B, its C, its x and then each head's step and decay.
struct token_layout {
    int32_t rows, heads; // of a group

    __host__ __device__ token_layout(const mamba2_arguments &a)
        : rows(a.width / a.op.groups), heads(a.op.heads / a.op.groups) {}

    static constexpr int x = 2 * columns;
    __host__ __device__ int32_t steps() const { return x + rows; }
    __host__ __device__ int32_t stride() const { return steps() + divide_up(heads, 2) * 4; }
    size_t shared_bytes() const { return max_decode_run * stride() * sizeof(float); }
};

// The channel at this index of a token's B, C and x, or -1.
__device__ int32_t channel_at(const mamba2_arguments &a, const token_layout &at, int32_t index) {
    if (index >= at.x) {
        return blockIdx.x * at.rows + index - at.x;
    }
    int32_t vector = index / columns * a.op.groups + blockIdx.x;
    return index % columns < a.op.state_size ? a.width + vector * a.op.state_size + index % columns
                                             : -1;
}

template <typename Input>
__device__ void stage_tokens(const mamba2_arguments &a, const fr_run &run, const token_layout &at,
                             float *tokens) {
#pragma unroll 1
    for (int32_t index = threadIdx.x; index < at.steps(); index += threads) {
        int32_t channel = channel_at(a, at, index);
        sliding_channel sliding;
        sliding.start(a, max(channel, 0), channel < 0 ? nullptr : run.source);
#pragma unroll 1
        for (int32_t t = 0; t < run.row_count; t++) {
            float input = widen(a.input_row<Input>(run.first_row + t)[a.width + max(channel, 0)]);
            float *target = a.states.targets[run.first_row + t];
            float mixed = frk_apply_unary(FR_SILU, sliding.convolve(input), 0);
            tokens[t * at.stride() + index] = channel < 0 ? 0 : mixed;
            if (target && channel >= 0) {
                sliding.save(a, channel, target);
            }
        }
    }
    // From the last thread down, as the first may have had more channels.
    for (int32_t i = threads - 1 - threadIdx.x; i < run.row_count * at.heads; i += threads) {
        int32_t head = blockIdx.x * at.heads + i % at.heads;
        Input given = a.input_row<Input>(run.first_row + i / at.heads)[a.width + a.channels + head];
        float rate = -expf(a.op.log_decay[head]);
        float step = frk_mamba2_step(&a.op, widen(given) + a.op.step_bias[head]);
        reinterpret_cast<float2 *>(tokens + i / at.heads * at.stride() +
                                   at.steps())[i % at.heads] = {step, expf(step * rate)};
    }
}

// Takes a few rows of the state through the run. Each x gives way to its y, with the skip.
__device__ void advance_rows(const mamba2_arguments &a, const fr_run &run, const token_layout &at,
                             int32_t first_row, float *const *targets, float *tokens) {
    int column = threadIdx.x % row_lanes * 4;
    int32_t start = a.op.state.offset + blockIdx.x * at.rows * a.op.state_size + column;
    auto row_of = [&](int pass) { return first_row + pass * rows_per_pass; };
    auto exists = [&](int pass, int quad) {
        return row_of(pass) < at.rows && column + quad * 4 * row_lanes < a.op.state_size;
    };
    auto place = [&](int pass, int quad) {
        return (start + row_of(pass) * a.op.state_size) / 4 + quad * row_lanes;
    };
    float4 state[passes][quads];
#pragma unroll
    for (int i = 0; i < passes * quads; i++) {
        state[i / quads][i % quads] =
            run.source && exists(i / quads, i % quads)
                ? __ldcs(reinterpret_cast<const float4 *>(run.source) + place(i / quads, i % quads))
                : float4{};
    }
#pragma unroll 1
    for (int32_t t = 0; t < run.row_count; t++, tokens += at.stride()) {
#pragma unroll
        for (int pass = 0; pass < passes; pass++) {
            int32_t row = min(row_of(pass), at.rows - 1);
            int32_t head = row / a.op.head_size;
            float2 step = reinterpret_cast<const float2 *>(tokens + at.steps())[head];
            float x = row_of(pass) < at.rows ? tokens[at.x + row] : 0;
            float sum = 0;
#pragma unroll
            for (int quad = 0; quad < quads; quad++) {
                auto b = reinterpret_cast<const float4 *>(tokens + column) + quad * row_lanes;
                sum =
                    advance_quad(state[pass][quad], step.y, x * step.x, b[0], b[columns / 4], sum);
                if (targets[t] && exists(pass, quad)) {
                    __stcs(reinterpret_cast<float4 *>(targets[t]) + place(pass, quad),
                           state[pass][quad]);
                }
            }
            sum = warp_reduce<row_lanes>(sum, add());
            __syncwarp();
            if (column == 0 && row_of(pass) < at.rows) {
                tokens[at.x + row] = fmaf(a.op.skip[blockIdx.x * at.heads + head], x, sum);
            }
        }
    }
}

template <typename Input>
__device__ void gate_and_normalise(const mamba2_arguments &a, int32_t row, int32_t rows, float *y) {
    int32_t first = blockIdx.x * rows;
    float squares = 0;
    for (int32_t i = threadIdx.x; i < rows; i += threads) {
        y[i] *= frk_apply_unary(FR_SILU, widen(a.input_row<Input>(row)[first + i]), 0);
        squares = fmaf(y[i], y[i], squares);
    }
    float scale = rsqrtf(block_reduce<threads>(squares, add()) / rows + a.op.norm.epsilon);
    for (int32_t i = threadIdx.x; i < rows; i += threads) {
        frk_store(a.out.row(row), a.out.type, first + i, y[i] * scale * a.op.norm.gain[first + i]);
    }
}

template <typename Input>
__global__
__launch_bounds__(threads, 2) void mamba2_group_kernel(const __grid_constant__ mamba2_arguments a) {
    extern __shared__ __align__(16) float staged_tokens[];
    __shared__ float *targets[max_decode_run];
    let_next_kernel_start();
    fr_run run = a.states.runs[blockIdx.y];
    if (run.row_count == 0 || a.is_scanned(run)) {
        wait_for_earlier_kernels();
        return;
    }
    token_layout at(a);
    if (threadIdx.x < run.row_count) {
        targets[threadIdx.x] = a.states.targets[run.first_row + threadIdx.x];
    }
    auto prefetch_rows = [&](int32_t first) {
        int32_t start = a.op.state.offset + (blockIdx.x * at.rows + first) * a.op.state_size;
        int32_t rows = min(at.rows - first, passes * rows_per_pass);
        prefetch_to_l2(threadIdx.x == 0 ? offset_or_null(run.source, start) : nullptr,
                       rows * a.op.state_size * (int32_t)sizeof(float));
    };
    if (threadIdx.x == 0) {
        prefetch_to_l2(a.op.norm.gain + blockIdx.x * at.rows, at.rows * sizeof(float));
    }
    prefetch_rows(0);
    wait_for_earlier_kernels();
    stage_tokens<Input>(a, run, at, staged_tokens);
    __syncthreads();
#pragma unroll 1
    for (int32_t first = 0; first < at.rows; first += passes * rows_per_pass) {
        prefetch_rows(first + passes * rows_per_pass);
        advance_rows(a, run, at, first + threadIdx.x / row_lanes, targets, staged_tokens);
    }
    __syncthreads();
    for (int32_t t = 0; t < run.row_count; t++) {
        gate_and_normalise<Input>(a, run.first_row + t, at.rows,
                                  staged_tokens + t * at.stride() + at.x);
    }
}

} // namespace

cudaError_t configure_group_kernels() {
    cudaError_t result = allow_shared(mamba2_group_kernel<float>, most_shared_bytes);
    return result == cudaSuccess ? allow_shared(mamba2_group_kernel<uint16_t>, most_shared_bytes)
                                 : result;
}

bool try_group_kernel(pass &p, const mamba2_arguments &a) {
    token_layout at(a);
    bool has_short_runs = a.scans_long_runs || p.device->longest_run <= max_decode_run;
    bool fills_gpu = 4 * a.run_count * a.op.groups >= 3 * p.device->properties.multiProcessorCount;
    if (p.device->settings.exact || !has_short_runs || !fills_gpu || a.op.norm.size != at.rows ||
        a.op.state_size > columns || at.shared_bytes() > most_shared_bytes) {
        return false;
    }
    p.launch(a.in.type == FR_FLOAT32 ? mamba2_group_kernel<float> : mamba2_group_kernel<uint16_t>,
             dim3(a.op.groups, a.run_count), threads, at.shared_bytes(), a);
    return true;
}
