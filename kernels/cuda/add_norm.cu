// Adding a normalised branch to the residual, or only normalising it: one block for each row.
#include "linear.cuh"

namespace {

// A row of whole, aligned quads that a block holds in its registers. What the row lacks is zero.
template <int threads, int count>
struct held_row {
    float4 quads[count];

    __device__ static int32_t first_of(int i) { return 4 * (i * threads + threadIdx.x); }

    static bool suits(const view &v) {
        return v.width <= 4 * threads * count && v.has_whole_quads();
    }

    // In one trip to memory.
    __device__ held_row(const void *row, fr_dtype type, int32_t width) {
        uint2 narrow[count] = {};
#pragma unroll
        for (int i = 0; i < count; i++) {
            quads[i] = {};
            if (first_of(i) < width && type == FR_FLOAT32) {
                quads[i] = static_cast<const float4 *>(row)[first_of(i) / 4];
            } else if (first_of(i) < width) {
                narrow[i] = static_cast<const uint2 *>(row)[first_of(i) / 4];
            }
        }
#pragma unroll
        for (int i = 0; type != FR_FLOAT32 && i < count; i++) {
            quads[i] = unpack_bfloat16(narrow[i]);
        }
    }

    // A vector of any alignment, or `absent` throughout if it is null.
    __device__ held_row(const float *vector, int32_t width, float absent) {
#pragma unroll
        for (int i = 0; i < count; i++) {
            quads[i] = vector && first_of(i) < width ? load_four(vector, FR_FLOAT32, first_of(i), 4)
                                                     : float4{absent, absent, absent, absent};
        }
    }

    // In the order of norm_scale.
    __device__ float sum_of_squares() const {
        float squares = 0;
#pragma unroll
        for (const float4 &quad : quads) {
            squares += ::sum_of_squares(quad);
        }
        return block_reduce<threads>(squares, add());
    }

    __device__ void store(void *row, fr_dtype type, int32_t width) const {
#pragma unroll
        for (int i = 0; i < count; i++) {
            if (first_of(i) < width) {
                store_quad(static_cast<char *>(row) + first_of(i) * frk_type_size(type), type,
                           quads[i]);
            }
        }
    }
};

// Its gains are loaded while the kernel before it ends, and all else in one trip. With fewer
// threads than staging_threads, the bits are the same if each still has one quad at most.
template <int threads, int count>
__global__ __launch_bounds__(threads) void held_norm_kernel(view in, frk_norm norm, view residual,
                                                            const float *scalar, view out,
                                                            handover next) {
    using row = held_row<threads, count>;
    let_next_kernel_start();
    row gain(norm.size ? norm.gain : nullptr, out.width, 1.0F);
    row staged(next.gain, out.width, 1.0F);
    wait_for_earlier_kernels();
    float factor = scalar ? *scalar : 1;
    row y(residual.row(blockIdx.x), residual.type, residual.width);
    row x(in.row(blockIdx.x), in.type, in.width);
    float scale = norm.size ? rsqrtf(x.sum_of_squares() / in.width + norm.epsilon) : 1;
#pragma unroll
    for (int i = 0; i < count; i++) {
        y.quads[i] = row::first_of(i) < out.width
                         ? (y.quads[i] + x.quads[i] * scale * gain.quads[i]) * factor
                         : float4{};
        staged.quads[i] = y.quads[i] * staged.quads[i];
    }
    y.store(out.row(blockIdx.x), out.type, out.width);
    if (next.input) {
        staged.store(next.input + (size_t)blockIdx.x * out.width, FR_BFLOAT16, out.width);
    }
    if (next.input && residual.width) {
        float squares = y.sum_of_squares();
        if (threadIdx.x == 0) {
            next.square_sums[blockIdx.x] = squares;
        }
    }
}

template <int threads, int count>
bool try_held_norm(pass &p, view in, const frk_norm &norm, view residual, const float *scalar,
                   view out, const handover &next) {
    using row = held_row<threads, count>;
    bool suits = row::suits(in) && row::suits(out) && row::suits(residual);
    if (suits) {
        p.launch(held_norm_kernel<threads, count>, p.rows(), threads, 0, in, norm, residual, scalar,
                 out, next);
    }
    return suits;
}

template <typename... Arguments>
bool try_held_norms(pass &p, const Arguments &...arguments) {
    return try_held_norm<staging_threads / 2, 1>(p, arguments...) ||
           try_held_norm<staging_threads, 2>(p, arguments...) ||
           try_held_norm<staging_threads, 4>(p, arguments...);
}

// For any width and alignment.
template <int threads>
__global__ __launch_bounds__(threads) void add_norm_kernel(view in, frk_norm norm, view residual,
                                                           const float *scalar, view out,
                                                           handover next) {
    let_next_kernel_start();
    if (blockIdx.x == 0 && threadIdx.x == 0) {
        prefetch_to_l2(norm.gain, norm.size * sizeof(float));
        prefetch_to_l2(next.gain, out.width * sizeof(float));
    }
    wait_for_earlier_kernels();
    float factor = scalar ? *scalar : 1;
    const char *from = in.row(blockIdx.x);
    float scale = norm_scale<threads>(from, in, norm);
    float squares = 0;
#pragma unroll 2
    for (int32_t i = 4 * threadIdx.x; i < out.width; i += 4 * threads) {
        int32_t count = out.width - i;
        float4 gain = next.gain ? load_four(next.gain, FR_FLOAT32, i, count) : float4{1, 1, 1, 1};
        float4 y = load_four(residual.row(blockIdx.x), residual.type, i, count);
        y = (y + normalised_four(from, in, norm, scale, i)) * factor;
        store_four(out.row(blockIdx.x), out.type, i, count, y);
        if (next.input) {
            // The next product takes only widths that are whole quads.
            store_four(next.input + (size_t)blockIdx.x * out.width, FR_BFLOAT16, i, 4, y * gain);
            squares += sum_of_squares(y);
        }
    }
    if (next.input) {
        squares = block_reduce<threads>(squares, add());
        if (threadIdx.x == 0) {
            next.square_sums[blockIdx.x] = squares;
        }
    }
}

} // namespace

void enqueue_add_norm(pass &p, int32_t op_index) {
    const frk_add_norm &op = p.device->program->ops[op_index].add_norm;
    view in = p.resolve(op.in);
    view residual = p.resolve(op.residual);
    view out = p.resolve(op.out);
    handover next = handover_from(p, op_index);
    if (!try_held_norms(p, in, op.norm, residual, op.scalar, out, next)) {
        p.launch(add_norm_kernel<staging_threads>, p.rows(), staging_threads, 0, in, op.norm,
                 residual, op.scalar, out, next);
    }
}

bool try_whole_rms_norm(pass &p, const frk_normalise &op, uint16_t *staged) {
    return op.norm.size == op.in.width && !op.norm.centred && !op.norm.bias &&
           try_held_norms(p, p.resolve(op.in), op.norm, view{nullptr, 0, nullptr, 0, FR_FLOAT32},
                          nullptr, p.resolve(op.out), handover{staged});
}
