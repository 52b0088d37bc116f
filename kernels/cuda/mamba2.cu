// Mamba-2 token by token. A block keeps a slice of one head's state in registers for a whole run.
#include "mamba2.cuh"

namespace {

constexpr int threads = 256;
constexpr int row_lanes = 16;               // share one row of the state
constexpr int staged_tokens = threads / 32; // a warp finishes each

template <int quads_, int passes_>
struct slice_shape {
    static constexpr int quads = quads_;   // of a row, in each lane
    static constexpr int passes = passes_; // rows in each lane
    static constexpr int columns = 4 * quads * row_lanes;
    static constexpr int rows = passes * threads / row_lanes;
    static constexpr int channels_per_thread = divide_up(rows + 2 * columns, threads);
    static constexpr int rows_per_finisher = divide_up(rows, 32);
};

using narrow_shape = slice_shape<2, 5>;
using wide_shape = slice_shape<4, 2>;
static_assert(wide_shape::columns == FRK_MAX_STATE_SIZE);

int32_t slices_per_head(const frk_mamba2 &op) {
    bool narrow = op.state_size <= narrow_shape::columns;
    return divide_up(op.head_size, narrow ? narrow_shape::rows : wide_shape::rows);
}

struct slice {
    int32_t head;
    int32_t first; // feature
    int32_t rows;
};

template <typename Shape>
struct __align__(16) staged_token {
    float mixed[2 * Shape::columns + Shape::rows]; // B, C and x, with zeroes where there are none
    float y[Shape::rows];
    float step, decay;
    float *target;
};

// The channel at this index of staged_token::mixed, or -1.
template <typename Shape>
__device__ int32_t channel_at(const mamba2_arguments &a, const slice &mine, int index) {
    int row = index - 2 * Shape::columns;
    if (row >= 0) {
        return row < mine.rows ? mine.first + row : -1;
    }
    int32_t of_kind = index / Shape::columns * a.op.groups * a.op.state_size;
    int column = index % Shape::columns;
    return column < a.op.state_size ? a.first_of_group(mine.head) + of_kind + column : -1;
}

template <typename Shape>
struct slice_state {
    float4 values[Shape::passes][Shape::quads] = {};

    __device__ static int row_of(int pass) { return (pass * threads + threadIdx.x) / row_lanes; }
    __device__ static int column_of(int quad) {
        return 4 * (quad * row_lanes + threadIdx.x % row_lanes);
    }

    template <typename Visit>
    __device__ void for_each_quad(const mamba2_arguments &a, const slice &mine, Visit visit) {
#pragma unroll
        for (int i = 0; i < Shape::passes * Shape::quads; i++) {
            int row = row_of(i / Shape::quads);
            int column = column_of(i % Shape::quads);
            if (row < mine.rows && column < a.op.state_size) {
                visit(values[i / Shape::quads][i % Shape::quads],
                      (a.op.state.offset + (mine.first + row) * a.op.state_size + column) / 4);
            }
        }
    }

    __device__ void load(const mamba2_arguments &a, const slice &mine, const float *source) {
        for_each_quad(a, mine, [&](float4 &quad, int32_t at) {
            quad = __ldcs(reinterpret_cast<const float4 *>(source) + at);
        });
    }

    __device__ void save(const mamba2_arguments &a, const slice &mine, float *target) {
        for_each_quad(a, mine, [&](float4 &quad, int32_t at) {
            __stcs(reinterpret_cast<float4 *>(target) + at, quad);
        });
    }

    __device__ void advance(staged_token<Shape> &token) {
        float sums[Shape::passes] = {};
        float decay = token.decay;
#pragma unroll
        for (int quad = 0; quad < Shape::quads; quad++) {
            float4 b = *reinterpret_cast<const float4 *>(token.mixed + column_of(quad));
            float4 c =
                *reinterpret_cast<const float4 *>(token.mixed + Shape::columns + column_of(quad));
#pragma unroll
            for (int pass = 0; pass < Shape::passes; pass++) {
                float x = token.mixed[2 * Shape::columns + row_of(pass)] * token.step;
                sums[pass] = advance_quad(values[pass][quad], decay, x, b, c, sums[pass]);
            }
        }
#pragma unroll
        for (int pass = 0; pass < Shape::passes; pass++) {
            float sum = warp_reduce<row_lanes>(sums[pass], add());
            if (threadIdx.x % row_lanes == 0) {
                token.y[row_of(pass)] = sum;
            }
        }
    }
};

// By a warp: the skip and the gate, and this slice's share of the norm.
template <typename Shape, typename Input>
__device__ void finish_token(const mamba2_arguments &a, const slice &mine, int32_t row, float skip,
                             const staged_token<Shape> &token,
                             const Input (&gates)[Shape::rows_per_finisher]) {
    float squares = 0;
#pragma unroll
    for (int i = 0; i < Shape::rows_per_finisher; i++) {
        int r = i * 32 + threadIdx.x % 32;
        if (r < mine.rows) {
            float y = fmaf(skip, token.mixed[2 * Shape::columns + r], token.y[r]) *
                      frk_apply_unary(FR_SILU, widen(gates[i]), 0);
            a.outputs[(size_t)row * a.width + mine.first + r] = y;
            squares = fmaf(y, y, squares);
        }
    }
    squares = warp_reduce(squares, add());
    if (threadIdx.x % 32 == 0) {
        a.square_sums[(size_t)row * gridDim.x + blockIdx.x] = squares;
    }
}

// Each warp takes pieces of rows, and adds up its row's squares for itself.
__device__ void normalise_run(const mamba2_arguments &a, const fr_run &run, int32_t unit,
                              int32_t blocks_per_unit) {
    constexpr int quads = 2;
    const frk_norm &norm = a.op.norm;
    int lane = threadIdx.x % 32;
    int32_t pieces = divide_up(norm.size, quads * 128);
    for (int32_t i = threadIdx.x / 32; i < run.row_count * pieces; i += threads / 32) {
        size_t row = run.first_row + i / pieces;
        int32_t first = unit * norm.size + i % pieces * quads * 128 + 4 * lane;
        int32_t end = (unit + 1) * norm.size;
        float4 y[quads], gain[quads];
#pragma unroll
        for (int q = 0; q < quads; q++) {
            int32_t at = min(first + q * 128, end - 4);
            y[q] = *reinterpret_cast<const float4 *>(a.outputs + row * a.width + at);
            gain[q] = load_four(norm.gain, FR_FLOAT32, at, 4);
        }
        float squares = 0;
        for (int32_t block = lane; block < blocks_per_unit; block += 32) {
            squares += a.square_sums[row * gridDim.x + unit * blocks_per_unit + block];
        }
        float scale = rsqrtf(warp_reduce(squares, add()) / norm.size + norm.epsilon);
#pragma unroll
        for (int q = 0; q < quads; q++) {
            if (first + q * 128 < end) {
                store_four(a.out.row(row), a.out.type, first + q * 128, 4, y[q] * scale * gain[q]);
            }
        }
    }
}

template <typename Shape, typename Input>
__global__ __launch_bounds__(threads,
                             2) void mamba2_kernel(const __grid_constant__ mamba2_arguments a) {
    __shared__ staged_token<Shape> tokens[staged_tokens];
    __shared__ sliding_channel held_back[2 * Shape::columns];
    const frk_mamba2 &op = a.op;
    let_next_kernel_start();
    fr_run run = a.states.runs[blockIdx.y];
    if (run.row_count == 0 || a.is_scanned(run)) {
        wait_for_earlier_kernels();
        return;
    }
    int32_t slices = gridDim.x / op.heads;
    int32_t head = blockIdx.x / slices;
    int32_t skipped = blockIdx.x % slices * Shape::rows;
    slice mine = {head, head * op.head_size + skipped, min(Shape::rows, op.head_size - skipped)};
    int32_t end = run.first_row + run.row_count;
    float *last_target = a.states.targets[end - 1];

    // Only this kernel writes this layer's state in a step, so it can be read before the wait.
    slice_state<Shape> state;
    if (run.source) {
        state.load(a, mine, run.source);
    }
    int32_t channels[Shape::channels_per_thread];
    sliding_channel sliding[Shape::channels_per_thread];
#pragma unroll
    for (int i = 0; i < Shape::channels_per_thread; i++) {
        channels[i] = channel_at<Shape>(a, mine, i * threads + threadIdx.x);
        sliding[i].start(a, max(channels[i], 0), channels[i] < 0 ? nullptr : run.source);
    }
    float rate = -expf(op.log_decay[head]);
    float skip = op.skip[head];
    float step_bias = op.step_bias[head];
    if (threadIdx.x == 0) {
        prefetch_to_l2(op.norm.gain + mine.first, mine.rows * sizeof(float));
    }
    wait_for_earlier_kernels();

    int32_t blocks_per_group = gridDim.x / op.groups;
    bool replaces_source = false;
    for (int32_t first = run.first_row; first < end; first += staged_tokens) {
        int32_t count = min(staged_tokens, end - first);
        int warp = threadIdx.x / 32;
        int32_t my_row = first + min(warp, count - 1);
        // Widened only later, so that these loads make one trip.
        Input inputs[Shape::channels_per_thread][staged_tokens];
        Input gates[Shape::rows_per_finisher];
#pragma unroll
        for (int i = 0; i < Shape::channels_per_thread * staged_tokens; i++) {
            int c = i % Shape::channels_per_thread, t = i / Shape::channels_per_thread;
            inputs[c][t] =
                t < count ? a.input_row<Input>(first + t)[a.width + max(channels[c], 0)] : 0;
        }
#pragma unroll
        for (int i = 0; i < Shape::rows_per_finisher; i++) {
            int r = min(i * 32 + (int)threadIdx.x % 32, mine.rows - 1);
            gates[i] = a.input_row<Input>(my_row)[mine.first + r];
        }
        Input given_step = a.input_row<Input>(my_row)[a.width + a.channels + head];
        float *my_target = a.states.targets[my_row];
        __syncthreads();
        if (threadIdx.x % 32 == 0) {
            tokens[warp].step = frk_mamba2_step(&op, widen(given_step) + step_bias);
            tokens[warp].decay = expf(tokens[warp].step * rate);
            tokens[warp].target = my_target;
        }
        __syncthreads();
#pragma unroll
        for (int t = 0; t < staged_tokens && t < count; t++) {
            float *target = tokens[t].target;
            replaces_source |= target && target == run.source;
#pragma unroll
            for (int c = 0; c < Shape::channels_per_thread; c++) {
                int index = c * threads + threadIdx.x;
                float mixed = frk_apply_unary(FR_SILU, sliding[c].convolve(widen(inputs[c][t])), 0);
                if (index < 2 * Shape::columns + Shape::rows) {
                    tokens[t].mixed[index] = channels[c] < 0 ? 0 : mixed;
                }
                // Other blocks of the group may not yet have read B's and C's windows.
                bool is_shared = index < 2 * Shape::columns;
                if (target && is_shared && target == run.source) {
                    held_back[index] = sliding[c];
                } else if (target && channels[c] >= 0 &&
                           (!is_shared || blockIdx.x % blocks_per_group == 0)) {
                    sliding[c].save(a, channels[c], target);
                }
            }
        }
        __syncthreads();
        for (int t = 0; t < count; t++) {
            state.advance(tokens[t]);
            if (tokens[t].target && first + t + 1 < end) {
                state.save(a, mine, tokens[t].target);
            }
        }
        __syncthreads();
        if (warp < count) {
            finish_token(a, mine, my_row, skip, tokens[warp], gates);
        }
    }

    // The last state is saved afterwards, so that the arrival need not wait for it.
    int32_t blocks_per_unit = gridDim.x / (a.width / op.norm.size);
    int32_t unit = blockIdx.x / blocks_per_unit;
    uint32_t *counters = a.counters + blockIdx.y * 2 * op.groups;
    bool normalises = arrives_last(counters + op.groups + unit, 1, blocks_per_unit);
    bool ends_group =
        blocks_per_unit == blocks_per_group
            ? normalises
            : arrives_last(counters + blockIdx.x / blocks_per_group, 1, blocks_per_group);
#pragma unroll
    for (int c = 0; c < 2 * Shape::columns / threads; c++) {
        if (ends_group && replaces_source && channels[c] >= 0) {
            held_back[c * threads + threadIdx.x].save(a, channels[c],
                                                      const_cast<float *>(run.source));
        }
    }
    if (last_target) {
        state.save(a, mine, last_target);
    }
    if (normalises) {
        normalise_run(a, run, unit, blocks_per_unit);
    }
}

using token_kernel = void (*)(mamba2_arguments);

token_kernel kernel_for(int32_t state_size, fr_dtype input) {
    if (state_size <= narrow_shape::columns) {
        return input == FR_FLOAT32 ? mamba2_kernel<narrow_shape, float>
                                   : mamba2_kernel<narrow_shape, uint16_t>;
    }
    return input == FR_FLOAT32 ? mamba2_kernel<wide_shape, float>
                               : mamba2_kernel<wide_shape, uint16_t>;
}

mamba2_arguments lay_out(const frk_device *device, const frk_mamba2 &op, int32_t row_count,
                         carver &block) {
    mamba2_arguments a = {op};
    size_t rows = a.row_count = row_count;
    a.width = frk_mamba2_width(&op);
    a.channels = frk_mamba2_channels(&op);
    a.outputs = block.take<float>(rows * a.width);
    a.square_sums = block.take<float>(rows * op.heads * slices_per_head(op));
    if (suits_the_scan(device, op)) {
        a.mixed = block.take<uint16_t>(rows * a.channels);
        a.steps = block.take<float>(rows * op.heads);
    }
    return a;
}

} // namespace

void add_mamba2_needs(const frk_device *device, const frk_program &program,
                      workspace_needs &needs) {
    for (int32_t i = 0; i < program.op_count; i++) {
        if (program.ops[i].kind == FRK_OP_MAMBA2) {
            carver sizing = {};
            lay_out(device, program.ops[i].mamba2, program.max_rows[FRK_ALL_ROWS], sizing);
            raise_to(needs.partial_bytes, sizing.used);
            raise_to(needs.counters,
                     (size_t)program.max_sequences * 2 * program.ops[i].mamba2.groups);
        }
    }
}

cudaError_t configure_mamba2_kernels(const frk_device *device) {
    cudaError_t result = configure_scan_kernels(device);
    result = result == cudaSuccess ? configure_group_kernels() : result;
    for (int32_t state_size : {narrow_shape::columns, wide_shape::columns}) {
        for (fr_dtype input : {FR_FLOAT32, FR_BFLOAT16}) {
            result =
                result == cudaSuccess ? allow_shared(kernel_for(state_size, input), 0) : result;
        }
    }
    return result;
}

void enqueue_mamba2(pass &p, const frk_mamba2 &op) {
    carver block = {p.device->workspace.partials, 0};
    mamba2_arguments a = lay_out(p.device, op, p.rows(), block);
    a.in = p.resolve(op.in);
    a.out = p.resolve(op.out);
    a.states = states_in_step(p.data, op.state.group);
    a.run_count = p.runs();
    a.counters = p.device->workspace.counters;
    a.scans_long_runs = p.device->longest_run > max_decode_run && suits_the_scan(p.device, op);
    if (a.scans_long_runs) {
        launch_scan(p, a);
    }
    if (!try_group_kernel(p, a)) {
        p.launch(kernel_for(op.state_size, op.in.type),
                 dim3(op.heads * slices_per_head(op), a.run_count), threads, 0, a);
    }
}
