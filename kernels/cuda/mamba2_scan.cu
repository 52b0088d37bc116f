// Mamba-2 for long runs, in four kernels: the convolution, its windows, the scan, and the norm.
//
// A block of the scan takes one head through a run, a chunk at a time. With L[t] the logarithm of
// the decay from the chunk's start through token t, and d the steps:
//
//   M[t][s] = (C[t] . B[s]) exp(L[t] - L[s]) d[s]  for s <= t, plus the skip where s = t
//   y[t] = exp(L[t]) S C[t] + sum over s of M[t][s] x[s]
//   S = exp(L[last]) S + sum over s of exp(L[last] - L[s]) d[s] x[s] B[s]^T
//
// A chunk ends early at a snapshot. S stays in float32 and is rounded only to be multiplied.
#include "mamba2.cuh"

namespace {

constexpr int threads = 256;
constexpr int norm_threads = 128;
constexpr int convolved_rows = 16;
constexpr int chunk_tokens = 64;
constexpr int chunk_tiles = chunk_tokens / 16;
constexpr int most_columns = 128;
constexpr int most_norm_size = 10240;
constexpr int runs_at_once = 4;

__device__ float fast_silu(float x) { return __fdividef(x, 1 + __expf(-x)); }

// Each y of the grid takes its turn among the scanned runs, so the others cost no blocks.
template <typename Visit>
__device__ void for_my_runs(const mamba2_arguments &a, Visit visit) {
    unsigned seen = 0;
    for (int32_t i = 0; i < a.run_count; i++) {
        fr_run run = a.states.runs[i];
        if (a.is_scanned(run) && seen++ % gridDim.y == blockIdx.y) {
            visit(run);
        }
    }
}

// By a whole block.
__device__ int32_t run_of_row(const mamba2_arguments &a, int32_t row) {
    int32_t started = 0;
    for (int32_t first = 0; first < a.run_count; first += threads) {
        int32_t i = first + threadIdx.x;
        started += __syncthreads_count(i < a.run_count && a.states.runs[i].first_row <= row);
    }
    return started - 1;
}

// Two channels, through the rows [begin, end) of a run.
__device__ void convolve_rows(const mamba2_arguments &a, const fr_run &run, int32_t channel,
                              int32_t begin, int32_t end) {
    constexpr int earlier = FRK_MAX_TAPS - 1;
    int32_t first = max(begin - earlier, run.first_row);
    uint32_t pairs[earlier + convolved_rows];
#pragma unroll
    for (int i = 0; i < earlier + convolved_rows; i++) {
        pairs[i] = a.input_row<uint32_t>(min(first + i, end - 1))[(a.width + channel) / 2];
    }
    sliding_channel low, high;
    low.start(a, channel, first == run.first_row ? run.source : nullptr);
    high.start(a, channel + 1, first == run.first_row ? run.source : nullptr);
#pragma unroll
    for (int i = 0; i < earlier + convolved_rows; i++) {
        uint32_t mixed =
            pack_bfloat16(fast_silu(low.convolve(__uint_as_float(pairs[i] << 16))),
                          fast_silu(high.convolve(__uint_as_float(pairs[i] & 0xFFFF0000))));
        if (first + i >= begin && first + i < end) {
            *reinterpret_cast<uint32_t *>(a.mixed + (size_t)(first + i) * a.channels + channel) =
                mixed;
        }
    }
}

__global__
__launch_bounds__(threads) void convolve_kernel(const __grid_constant__ mamba2_arguments a) {
    let_next_kernel_start();
    int32_t begin = blockIdx.x * convolved_rows;
    int32_t end = min(begin + convolved_rows, a.row_count);
    int32_t index = run_of_row(a, begin);
    wait_for_earlier_kernels();
    int32_t thread = blockIdx.y * threads + threadIdx.x;
    for (int32_t i = begin * a.op.heads + thread; i < end * a.op.heads; i += gridDim.y * threads) {
        int32_t head = i % a.op.heads;
        uint16_t given = a.input_row<uint16_t>(i / a.op.heads)[a.width + a.channels + head];
        a.steps[i] = frk_mamba2_step(&a.op, widen(given) + a.op.step_bias[head]);
    }
    while (begin < end && 2 * thread < a.channels) {
        fr_run run = a.states.runs[index++];
        int32_t stop = min(end, run.first_row + run.row_count);
        if (a.is_scanned(run)) {
            convolve_rows(a, run, 2 * thread, begin, stop);
        }
        begin = stop;
    }
}

// A thread takes one channel through all of a run's snapshots, since one may replace the source.
__global__
__launch_bounds__(threads) void save_windows_kernel(const __grid_constant__ mamba2_arguments a) {
    constexpr int together = 8;
    let_next_kernel_start();
    wait_for_earlier_kernels();
    int32_t channel = blockIdx.x * threads + threadIdx.x;
    bool exists = channel < a.channels;
    for_my_runs(a, [&](const fr_run &run) {
        sliding_channel at_start;
        at_start.start(a, exists ? channel : 0, exists ? run.source : nullptr);
        int32_t end = run.first_row + run.row_count;
        for (int32_t first = run.first_row; first < end; first += together * 32) {
            unsigned mine = 0;
#pragma unroll
            for (int i = 0; i < together; i++) {
                int32_t row = first + threadIdx.x % 32 * together + i;
                mine |= (row < end && a.states.targets[row]) << i;
            }
            for (unsigned lanes = __ballot_sync(whole_warp, mine); lanes; lanes &= lanes - 1) {
                int lane = __ffs(lanes) - 1;
                for (unsigned rows = __shfl_sync(whole_warp, mine, lane); rows && exists;
                     rows &= rows - 1) {
                    int32_t last = first + lane * together + __ffs(rows) - 1;
                    sliding_channel sliding = at_start;
                    for (int32_t row = max(last - FRK_MAX_TAPS + 2, run.first_row); row <= last;
                         row++) {
                        sliding.push(widen(a.input_row<uint16_t>(row)[a.width + channel]));
                    }
                    sliding.save(a, channel, a.states.targets[last]);
                }
            }
        }
    });
}

// Rows of bfloat16, padded so that eight in a row lie in different banks.
template <int columns>
struct __align__(16) token_matrix {
    uint16_t rows[chunk_tokens][columns + 8];

    // These give a lane's address for the four matrices of a 16 by 16 tile, in either order.
    __device__ uint32_t down_first(int tile_row, int tile_column) const {
        int lane = threadIdx.x % 32;
        return shared_address(&rows[tile_row * 16 + lane % 16][tile_column * 16 + lane / 16 * 8]);
    }

    __device__ uint32_t across_first(int tile_row, int tile_column) const {
        int lane = threadIdx.x % 32;
        return shared_address(
            &rows[tile_row * 16 + lane / 16 * 8 + lane % 8][tile_column * 16 + lane / 8 % 2 * 8]);
    }

    // The rest is zero.
    __device__ void fetch(const uint16_t *from, size_t stride, int32_t width, int32_t tokens) {
        constexpr int pieces = columns / 8;
        int column = threadIdx.x % pieces * 8;
#pragma unroll
        for (int t = threadIdx.x / pieces; t < chunk_tokens; t += threads / pieces) {
            bool exists = t < tokens && column < width;
            copy_async(shared_address(&rows[t][column]), from + (exists ? t * stride + column : 0),
                       exists);
        }
    }
};

struct chunk_inputs {
    token_matrix<most_columns> x, b, c;
};

struct scan_memory {
    chunk_inputs inputs[2];
    token_matrix<chunk_tokens> m;
    float logs[chunk_tokens];   // L
    float steps[chunk_tokens];  // d
    float decays[chunk_tokens]; // exp(L)
    float shares[chunk_tokens]; // exp(L[last] - L) d
};

// Some rows of a run. Each lane of a warp holds what it needs of two of them.
struct chunk {
    int32_t first, tokens;
    float2 steps;
};

__device__ int first_of_pair() { return threadIdx.x % 32 * 2; }

// Of the lane's two rows from `first`. They are loaded a chunk ahead, and looked at only when it
// begins: a warp would otherwise wait for them here.
struct pair_targets {
    const float *of[2];

    __device__ pair_targets(const mamba2_arguments &a, int32_t first, int32_t end)
        : of{a.states.targets[min(first + first_of_pair(), end - 1)],
             a.states.targets[min(first + first_of_pair() + 1, end - 1)]} {}
};

__device__ chunk fetch_chunk(const mamba2_arguments &a, int32_t first, int32_t end,
                             const pair_targets &targets, chunk_inputs &to) {
    const frk_mamba2 &op = a.op;
    int32_t head = blockIdx.x;
    int32_t tokens = targets.of[0]   ? first_of_pair() + 1
                     : targets.of[1] ? first_of_pair() + 2
                                     : chunk_tokens;
    tokens = min(__reduce_min_sync(whole_warp, tokens), end - first);
    const uint16_t *mixed = a.mixed + (size_t)first * a.channels;
    const uint16_t *b = mixed + a.first_of_group(head);
    to.x.fetch(mixed + head * op.head_size, a.channels, op.head_size, tokens);
    to.b.fetch(b, a.channels, op.state_size, tokens);
    to.c.fetch(b + op.groups * op.state_size, a.channels, op.state_size, tokens);
    commit_copies();
    auto step = [&](int t) {
        return t < tokens ? a.steps[(size_t)(first + t) * op.heads + head] : 0;
    };
    return {first, tokens, {step(first_of_pair()), step(first_of_pair() + 1)}};
}

// By one warp. Tokens past the chunk's end have a step of zero, and change nothing.
__device__ void accumulate_decays(const chunk &now, float rate, scan_memory &memory) {
    float second = (now.steps.x + now.steps.y) * rate;
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
        float earlier = __shfl_up_sync(whole_warp, second, distance);
        second += (int)threadIdx.x % 32 >= distance ? earlier : 0;
    }
    float before = __shfl_up_sync(whole_warp, second, 1);
    float last = __shfl_sync(whole_warp, second, 31);
    auto keep = [&](int t, float log, float step) {
        memory.logs[t] = log;
        memory.steps[t] = step;
        memory.decays[t] = expf(log);
        memory.shares[t] = expf(fminf(last - log, 0)) * step;
    };
    keep(first_of_pair(), fmaf(now.steps.x, rate, threadIdx.x % 32 ? before : 0), now.steps.x);
    keep(first_of_pair() + 1, second, now.steps.y);
}

// The tiles of M on and below the diagonal. The last warps, which may hold no state, go first.
__device__ void compute_mixing(const chunk_inputs &inputs, float skip, scan_memory &memory) {
    constexpr int warps = threads / 32;
    int lane = threadIdx.x % 32;
    for (int tile = warps - 1 - threadIdx.x / 32; tile < chunk_tiles * (chunk_tiles + 1) / 2;
         tile += warps) {
        int down = 0, across = tile;
        while (across > down) {
            across -= ++down;
        }
        float sums[2][4] = {};
#pragma unroll
        for (int k = 0; k < most_columns / 16; k++) {
            uint4 c = load_matrices(inputs.c.down_first(down, k));
            uint4 b = load_matrices(inputs.b.across_first(across, k));
            multiply_add(sums[0], c, b.x, b.y);
            multiply_add(sums[1], c, b.z, b.w);
        }
        auto row = [&](int i) { return down * 16 + i % 2 * 8 + lane / 4; };
        auto column = [&](int i) { return across * 16 + i / 2 * 8 + lane % 4 * 2; };
        uint32_t words[4]; // stored together, so that no load waits behind a store
#pragma unroll
        for (int i = 0; i < 4; i++) {
            auto entry = [&](int e) {
                int t = row(i), s = column(i) + e;
                float decay = __expf(fminf(memory.logs[t] - memory.logs[s], 0));
                float value = sums[i / 2][i % 2 * 2 + e] * decay * memory.steps[s];
                return s > t ? 0 : s == t ? value + skip : value;
            };
            words[i] = pack_bfloat16(entry(0), entry(1));
        }
#pragma unroll
        for (int i = 0; i < 4; i++) {
            *reinterpret_cast<uint32_t *>(&memory.m.rows[row(i)][column(i)]) = words[i];
        }
    }
}

__device__ uint32_t scale_pair(uint32_t pair, const float *factors) {
    return pack_bfloat16(__uint_as_float(pair << 16) * factors[0],
                         __uint_as_float(pair & 0xFFFF0000) * factors[1]);
}

// A warp's 16 rows of a head's state, and their outputs in a chunk, as the sums of multiply_add.
struct state_rows {
    float values[most_columns / 8][4] = {};
    float y[chunk_tokens / 8][4];

    __device__ static int32_t first_feature(const mamba2_arguments &a) {
        return blockIdx.x * a.op.head_size + threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4;
    }

    template <typename Visit>
    __device__ void for_each_pair(const mamba2_arguments &a, Visit visit) {
        int32_t first =
            a.op.state.offset + first_feature(a) * a.op.state_size + threadIdx.x % 4 * 2;
#pragma unroll
        for (int i = 0; i < most_columns / 4; i++) {
            if (i / 2 * 8 < a.op.state_size) {
                visit(values[i / 2][i % 2 * 2], values[i / 2][i % 2 * 2 + 1],
                      (first + i % 2 * 8 * a.op.state_size + i / 2 * 8) / 2);
            }
        }
    }

    __device__ void read_out(const chunk_inputs &inputs, const scan_memory &memory) {
#pragma unroll
        for (int i = 0; i < chunk_tokens / 2; i++) {
            y[i / 4][i % 4] = 0;
        }
#pragma unroll
        for (int k = 0; k < most_columns / 16; k++) {
            const float(&low)[4] = values[2 * k], (&high)[4] = values[2 * k + 1];
            uint4 rounded = {pack_bfloat16(low[0], low[1]), pack_bfloat16(low[2], low[3]),
                             pack_bfloat16(high[0], high[1]), pack_bfloat16(high[2], high[3])};
#pragma unroll
            for (int t = 0; t < chunk_tiles; t++) {
                uint4 c = load_matrices(inputs.c.across_first(t, k));
                multiply_add(y[2 * t], rounded, c.x, c.y);
                multiply_add(y[2 * t + 1], rounded, c.z, c.w);
            }
        }
#pragma unroll
        for (int i = 0; i < chunk_tokens / 2; i++) {
            y[i / 4][i % 4] *= memory.decays[i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2];
        }
    }

    __device__ void advance(const chunk_inputs &inputs, const scan_memory &memory) {
        float decay = memory.decays[chunk_tokens - 1];
#pragma unroll
        for (int i = 0; i < most_columns / 2; i++) {
            values[i / 4][i % 4] *= decay;
        }
#pragma unroll
        for (int s = 0; s < chunk_tiles; s++) {
            uint4 x = load_matrices_transposed(inputs.x.across_first(s, threadIdx.x / 32));
            const float *shares = memory.shares + s * 16 + threadIdx.x % 4 * 2;
            x = {scale_pair(x.x, shares), scale_pair(x.y, shares), scale_pair(x.z, shares + 8),
                 scale_pair(x.w, shares + 8)};
#pragma unroll
            for (int k = 0; k < most_columns / 16; k++) {
                uint4 b = load_matrices_transposed(inputs.b.down_first(s, k));
                multiply_add(values[2 * k], x, b.x, b.y);
                multiply_add(values[2 * k + 1], x, b.z, b.w);
            }
        }
    }

    __device__ void finish_outputs(const mamba2_arguments &a, const chunk &now,
                                   const chunk_inputs &inputs, const scan_memory &memory) {
#pragma unroll
        for (int s = 0; s < chunk_tiles; s++) {
            uint4 x = load_matrices_transposed(inputs.x.across_first(s, threadIdx.x / 32));
#pragma unroll
            for (int t = s; t < chunk_tiles; t++) {
                uint4 m = load_matrices(memory.m.across_first(t, s));
                multiply_add(y[2 * t], x, m.x, m.y);
                multiply_add(y[2 * t + 1], x, m.z, m.w);
            }
        }
        float *to = a.outputs + (size_t)now.first * a.width + first_feature(a);
#pragma unroll
        for (int i = 0; i < chunk_tokens / 2; i++) {
            int t = i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2;
            if (t < now.tokens) {
                to[t * a.width + i % 4 / 2 * 8] = y[i / 4][i % 4];
            }
        }
    }
};

__device__ void scan_run(const mamba2_arguments &a, const fr_run &run, scan_memory &memory) {
    float rate = -expf(a.op.log_decay[blockIdx.x]);
    float skip = a.op.skip[blockIdx.x];
    int32_t end = run.first_row + run.row_count;
    bool holds_state = (int32_t)threadIdx.x / 32 * 16 < a.op.head_size;
    state_rows state;
    if (holds_state && run.source) {
        state.for_each_pair(a, [&](float &low, float &high, int32_t at) {
            float2 pair = reinterpret_cast<const float2 *>(run.source)[at];
            low = pair.x;
            high = pair.y;
        });
    }
    __syncthreads();
    chunk next = fetch_chunk(a, run.first_row, end, {a, run.first_row, end}, memory.inputs[0]);
    pair_targets targets(a, next.first + next.tokens, end);
    for (int turn = 0, more = true; more; turn ^= 1) {
        chunk now = next;
        const chunk_inputs &inputs = memory.inputs[turn];
        float *target = a.states.targets[now.first + now.tokens - 1];
        if (threadIdx.x >= threads - 32) { // the warp least likely to hold state
            accumulate_decays(now, rate, memory);
        }
        await_copies<0>();
        __syncthreads();
        more = now.first + now.tokens < end;
        if (more) {
            next = fetch_chunk(a, now.first + now.tokens, end, targets, memory.inputs[!turn]);
            targets = {a, next.first + next.tokens, end};
        }
        compute_mixing(inputs, skip, memory);
        if (holds_state) {
            state.read_out(inputs, memory);
            state.advance(inputs, memory);
        }
        __syncthreads();
        if (holds_state) {
            state.finish_outputs(a, now, inputs, memory);
        }
        if (holds_state && target) {
            state.for_each_pair(a, [&](float low, float high, int32_t at) {
                reinterpret_cast<float2 *>(target)[at] = {low, high};
            });
        }
    }
}

__global__ __launch_bounds__(threads) void scan_kernel(const __grid_constant__ mamba2_arguments a) {
    extern __shared__ __align__(128) char shared[];
    let_next_kernel_start();
    wait_for_earlier_kernels();
    for_my_runs(
        a, [&](const fr_run &run) { scan_run(a, run, *reinterpret_cast<scan_memory *>(shared)); });
}

__global__
__launch_bounds__(norm_threads) void gated_norm_kernel(const __grid_constant__ mamba2_arguments a) {
    extern __shared__ float4 gated[];
    const frk_norm &norm = a.op.norm;
    let_next_kernel_start();
    wait_for_earlier_kernels();
    int32_t first = blockIdx.y * norm.size;
    const float *y = a.outputs + (size_t)blockIdx.x * a.width + first;
    float squares = 0;
#pragma unroll 4
    for (int32_t i = threadIdx.x; i < norm.size / 4; i += norm_threads) {
        float4 z = load_four(a.in.row(blockIdx.x), a.in.type, first + 4 * i, 4);
        gated[i] = reinterpret_cast<const float4 *>(y)[i] *
                   float4{fast_silu(z.x), fast_silu(z.y), fast_silu(z.z), fast_silu(z.w)};
        squares += sum_of_squares(gated[i]);
    }
    float scale = rsqrtf(block_reduce<norm_threads>(squares, add()) / norm.size + norm.epsilon);
#pragma unroll 4
    for (int32_t i = threadIdx.x; i < norm.size / 4; i += norm_threads) {
        store_four(a.out.row(blockIdx.x), a.out.type, first + 4 * i, 4,
                   gated[i] * scale * load_four(norm.gain, FR_FLOAT32, first + 4 * i, 4));
    }
}

} // namespace

bool suits_the_scan(const frk_device *device, const frk_mamba2 &op) {
    return !device->settings.exact && op.in.type == FR_BFLOAT16 &&
           (reinterpret_cast<uintptr_t>(op.in.data) | op.in.stride) % 4 == 0 &&
           sizeof(scan_memory) <= device->properties.sharedMemPerBlockOptin &&
           op.head_size % 16 == 0 && op.state_size <= most_columns &&
           op.norm.size <= most_norm_size;
}

cudaError_t configure_scan_kernels(const frk_device *device) {
    return allow_shared(scan_kernel,
                        std::min(sizeof(scan_memory), device->properties.sharedMemPerBlockOptin));
}

void launch_scan(pass &p, const mamba2_arguments &a) {
    int32_t turns = std::min(a.run_count, runs_at_once);
    p.launch(convolve_kernel,
             dim3(divide_up(a.row_count, convolved_rows), divide_up(a.channels, 2 * threads)),
             threads, 0, a);
    p.launch(save_windows_kernel, dim3(divide_up(a.channels, threads), turns), threads, 0, a);
    p.launch(scan_kernel, dim3(a.op.heads, turns), threads, sizeof(scan_memory), a);
    p.launch(gated_norm_kernel, dim3(a.row_count, a.width / a.op.norm.size), norm_threads,
             a.op.norm.size * sizeof(float), a);
}
