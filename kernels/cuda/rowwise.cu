// The operations that need no product: one block for each row, unless the kernel says otherwise.
#include "linear.cuh"
#include "packed.cuh"

namespace {

constexpr int threads = 256;
constexpr int warps = threads / 32;

__device__ void start_after_earlier_kernels() {
    let_next_kernel_start();
    wait_for_earlier_kernels();
}

// With `sampled`, the indices are tokens; without, they are positions.
__global__ void embed_kernel(frk_matrix table, const int32_t *indices, const int32_t *gather,
                             const int32_t *sampled, view out) {
    start_after_earlier_kernels();
    int32_t index = indices[gather ? gather[blockIdx.x] : blockIdx.x];
    if (index < 0) {
        index = sampled ? max(sampled[-1 - index], 0) : 0;
    }
    const char *from = matrix_row(table, index);
#pragma unroll 4
    for (int32_t i = 4 * threadIdx.x; i < out.width; i += 4 * threads) {
        store_four(out.row(blockIdx.x), out.type, i, out.width - i,
                   load_four_weights(from, table, i, out.width - i));
    }
}

// A warp takes a row.
__global__ void embed_by_count_kernel(frk_matrix table, int32_t padding, const int32_t *tokens,
                                      const int32_t *positions, const int32_t *gather, int32_t rows,
                                      view out) {
    start_after_earlier_kernels();
    int32_t row = blockIdx.x * warps + threadIdx.x / 32;
    if (row >= rows) {
        return;
    }
    const int32_t *own = tokens + (gather ? gather[row] : row);
    int32_t count = 0;
    for (int32_t back = threadIdx.x % 32; back <= positions[row]; back += 32) {
        count += own[-back] != padding;
    }
    count = warp_reduce(count, add());
    const char *from = matrix_row(table, padding + (*own == padding ? 0 : count));
    for (int32_t i = threadIdx.x % 32 * 4; i < out.width; i += 4 * 32) {
        store_four(out.row(row), out.type, i, out.width - i,
                   load_four_weights(from, table, i, out.width - i));
    }
}

// Unlike fmaxf, this lets a NaN through to where it is reported.
__device__ float larger_or_nan(float a, float b) { return a > b || isnan(a) ? a : b; }

// A block takes 32 elements of a sequence. Each warp takes every eighth token, and the warps'
// results are combined in order.
__global__ void pool_kernel(view in, fr_pool_function function, const int32_t *sources,
                            const int32_t *positions, const int32_t *pool_starts, view out) {
    __shared__ float of_warp[warps][32];
    start_after_earlier_kernels();
    int32_t row = blockIdx.x;
    int32_t origin = sources[row] - positions[row];
    int32_t end = positions[row] + 1;
    int32_t first = pool_starts[row];
    if (function == FR_POOL_FIRST) {
        first = first < end ? first : 0;
        end = first + 1;
    }
    first = min(first, end);
    int32_t element = blockIdx.y * 32 + threadIdx.x % 32;
    bool exists = element < out.width;
    float result = function == FR_POOL_MAX ? -INFINITY : 0;
#pragma unroll 4
    for (int32_t position = first + threadIdx.x / 32; exists && position < end; position += warps) {
        float x = frk_load(in.row(origin + position), in.type, element);
        x = function == FR_POOL_WEIGHTED_MEAN ? x * (position + 1) : x;
        result = function == FR_POOL_MAX ? larger_or_nan(result, x) : result + x;
    }
    of_warp[threadIdx.x / 32][threadIdx.x % 32] = result;
    __syncthreads();
    if (threadIdx.x >= 32 || !exists) {
        return;
    }
    for (int warp = 1; warp < warps; warp++) {
        float x = of_warp[warp][threadIdx.x];
        result = function == FR_POOL_MAX ? larger_or_nan(result, x) : result + x;
    }
    frk_store(out.row(row), out.type, element,
              function == FR_POOL_MAX ? result : result / frk_pool_divisor(function, first, end));
}

__global__ void state_kernel(const float *const *states, const int32_t *gather, view out) {
    start_after_earlier_kernels();
    const float *from = states[gather ? gather[blockIdx.x] : blockIdx.x];
#pragma unroll 4
    for (int32_t i = 4 * threadIdx.x; i < out.width; i += 4 * threads) {
        store_four(out.row(blockIdx.x), out.type, i, out.width - i,
                   from ? load_four(from, FR_FLOAT32, i, out.width - i) : float4{});
    }
}

__global__ void heads_kernel(view in, head_steps steps, view out) {
    start_after_earlier_kernels();
    const char *from = in.row(blockIdx.x);
    row_place place = steps.place_of(blockIdx.x);
    for (int32_t head = threadIdx.x / 32; head < in.width / steps.head_size; head += warps) {
        finish_head(steps, out, blockIdx.x, place, head,
                    [&](int i) { return frk_load(from, in.type, head * steps.head_size + i); });
    }
}

// Each run goes to `team` threads: a warp, or the whole block.
template <int team>
__global__ void norm_kernel(view in, frk_norm norm, view out, uint16_t *staged) {
    start_after_earlier_kernels();
    const char *from = in.row(blockIdx.x);
    auto mean_over_run = [&](int32_t first, auto term) {
        float sum = 0;
        for (int32_t i = threadIdx.x % team; i < norm.size; i += team) {
            sum += term(frk_load(from, in.type, first + i));
        }
        return (team == 32 ? warp_reduce(sum, add()) : block_reduce<threads>(sum, add())) /
               norm.size;
    };
    for (int32_t first = threadIdx.x / team * norm.size; first < in.width;
         first += threads / team * norm.size) {
        float mean = norm.centred ? mean_over_run(first, [](float x) { return x; }) : 0;
        float variance = mean_over_run(first, [&](float x) { return (x - mean) * (x - mean); });
        float scale = rsqrtf(variance + norm.epsilon);
        for (int32_t i = first + threadIdx.x % team; i < first + norm.size; i += team) {
            float y = (frk_load(from, in.type, i) - mean) * scale;
            y = norm.gain ? y * norm.gain[i % norm.period] : y;
            y = norm.bias ? y + norm.bias[i % norm.period] : y;
            frk_store(out.row(blockIdx.x), out.type, i, y);
            if (staged) {
                frk_store(staged + (size_t)blockIdx.x * in.width, FR_BFLOAT16, i, y);
            }
        }
    }
}

// For a norm over the whole of a short row of whole quads, which a warp keeps in its registers.
template <int quads>
__global__ void short_norm_kernel(view in, frk_norm norm, view out, uint16_t *staged,
                                  int32_t rows) {
    start_after_earlier_kernels();
    int32_t row = blockIdx.x * warps + threadIdx.x / 32;
    if (row >= rows) {
        return;
    }
    float4 x[quads];
    auto for_each_quad = [&](auto visit) {
#pragma unroll
        for (int q = 0; q < quads; q++) {
            int32_t first = (q * 32 + threadIdx.x % 32) * 4;
            if (first < in.width) {
                visit(x[q], first);
            }
        }
    };
    const char *from = in.row(row);
    for_each_quad([&](float4 &y, int32_t first) { y = load_four(from, in.type, first, 4); });
    float sum = 0;
    for_each_quad([&](float4 &y, int32_t) { sum += y.x + y.y + y.z + y.w; });
    float shift = norm.centred ? -warp_reduce(sum, add()) / in.width : 0;
    float squares = 0;
    for_each_quad([&](float4 &y, int32_t) {
        y = y + float4{shift, shift, shift, shift};
        squares += sum_of_squares(y);
    });
    float scale = rsqrtf(warp_reduce(squares, add()) / in.width + norm.epsilon);
    for_each_quad([&](float4 &y, int32_t first) {
        y = y * scale;
        y = norm.gain ? y * load_four(norm.gain, FR_FLOAT32, first, 4) : y;
        y = norm.bias ? y + load_four(norm.bias, FR_FLOAT32, first, 4) : y;
        store_four(out.row(row), out.type, first, 4, y);
        if (staged) {
            store_four(staged + (size_t)row * in.width, FR_BFLOAT16, first, 4, y);
        }
    });
}

__global__ void unary_kernel(view in, fr_unary_function function, float parameter, view out) {
    start_after_earlier_kernels();
    for (int32_t i = blockIdx.y * threads + threadIdx.x; i < out.width; i += gridDim.y * threads) {
        float x = frk_load(in.row(blockIdx.x), in.type, i);
        frk_store(out.row(blockIdx.x), out.type, i, frk_apply_unary(function, x, parameter));
    }
}

__global__ void binary_kernel(view left, view right, fr_binary_function function, view out) {
    start_after_earlier_kernels();
    for (int32_t i = blockIdx.y * threads + threadIdx.x; i < out.width; i += gridDim.y * threads) {
        float a = frk_load(left.row(blockIdx.x), left.type, left.width == 1 ? 0 : i);
        float b = frk_load(right.row(blockIdx.x), right.type, right.width == 1 ? 0 : i);
        frk_store(out.row(blockIdx.x), out.type, i, frk_apply_binary(function, a, b));
    }
}

__global__ void reduce_kernel(view in, fr_reduce_function function, view out) {
    start_after_earlier_kernels();
    int32_t size = in.width / out.width;
    auto combine = [&](float a, float b) {
        return function == FR_REDUCE_MAX ? larger_or_nan(a, b) : a + b;
    };
    for (int32_t run = threadIdx.x / 32; run < out.width; run += warps) {
        float result = function == FR_REDUCE_MAX ? -INFINITY : 0;
        for (int32_t i = threadIdx.x % 32; i < size; i += 32) {
            result = combine(result, frk_load(in.row(blockIdx.x), in.type, run * size + i));
        }
        result = warp_reduce(result, combine);
        if (threadIdx.x % 32 == 0) {
            frk_store(out.row(blockIdx.x), out.type, run,
                      function == FR_REDUCE_MEAN ? result / size : result);
        }
    }
}

dim3 elementwise_grid(const pass &p, const frk_view &out) {
    return dim3(p.rows(), divide_up(out.width, 8 * threads));
}

void enqueue_embed(pass &p, const frk_embed &op) {
    const int32_t *none = nullptr;
    if (op.by_count) {
        p.launch(embed_by_count_kernel, divide_up(p.rows(), warps), threads, 0, op.table,
                 op.padding, p.data.tokens, p.positions(),
                 p.set == FRK_ALL_ROWS ? none : p.data.sources, p.rows(), p.resolve(op.out));
    } else if (op.by_position) {
        p.launch(embed_kernel, p.rows(), threads, 0, op.table, p.positions(), none, none,
                 p.resolve(op.out));
    } else {
        p.launch(embed_kernel, p.rows(), threads, 0, op.table, p.data.tokens,
                 p.set == FRK_ALL_ROWS ? none : p.data.sources, p.device->workspace.sampled_tokens,
                 p.resolve(op.out));
    }
}

// It also stages the input of a product that follows.
void enqueue_norm(pass &p, const frk_op &whole) {
    const frk_normalise &op = whole.normalise;
    uint16_t *staged = handover_from(p, (int32_t)(&whole - p.device->program->ops)).input;
    int32_t width = op.in.width;
    if (op.norm.size == width && width % 4 == 0 && width <= 1024) {
        p.launch(width <= 512 ? short_norm_kernel<4> : short_norm_kernel<8>,
                 divide_up(p.rows(), warps), threads, 0, p.resolve(op.in), op.norm,
                 p.resolve(op.out), staged, p.rows());
    } else if (!try_whole_rms_norm(p, op, staged)) {
        p.launch(op.norm.size > 512 ? norm_kernel<threads> : norm_kernel<32>, p.rows(), threads, 0,
                 p.resolve(op.in), op.norm, p.resolve(op.out), staged);
    }
}

} // namespace

void enqueue_rowwise(pass &p, const frk_op &op) {
    switch (op.kind) {
    case FRK_OP_EMBED:
        return enqueue_embed(p, op.embed);
    case FRK_OP_STATE:
        return p.launch(state_kernel, p.rows(), threads, 0, p.data.states,
                        p.set == FRK_ALL_ROWS ? nullptr : p.data.sources, p.resolve(op.state.out));
    case FRK_OP_HEADS:
        return p.launch(heads_kernel, p.rows(), threads, 0, p.resolve(op.heads.in),
                        resolve_head_steps(p, op.heads.steps), p.resolve(op.heads.out));
    case FRK_OP_NORMALISE:
        return enqueue_norm(p, op);
    case FRK_OP_POOL:
        return p.launch(pool_kernel, dim3(p.rows(), divide_up(op.pool.out.width, 32)), threads, 0,
                        p.resolve(op.pool.in), op.pool.function, p.data.sources, p.positions(),
                        p.data.pool_starts, p.resolve(op.pool.out));
    case FRK_OP_UNARY:
        return p.launch(unary_kernel, elementwise_grid(p, op.unary.out), threads, 0,
                        p.resolve(op.unary.in), op.unary.function, op.unary.parameter,
                        p.resolve(op.unary.out));
    case FRK_OP_BINARY:
        return p.launch(binary_kernel, elementwise_grid(p, op.binary.out), threads, 0,
                        p.resolve(op.binary.left), p.resolve(op.binary.right), op.binary.function,
                        p.resolve(op.binary.out));
    default:
        return p.launch(reduce_kernel, p.rows(), threads, 0, p.resolve(op.reduce.in),
                        op.reduce.function, p.resolve(op.reduce.out));
    }
}
