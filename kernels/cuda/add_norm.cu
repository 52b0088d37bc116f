// Adding a normalised branch to the residual: one block for each row.
#include "linear.cuh"

namespace {

// With fewer threads than staging_threads, the bits are the same if each still has one quad at
// most.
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
    constexpr int few = staging_threads / 2;
    bool is_narrow = op.out.width <= 4 * few;
    p.launch(is_narrow ? add_norm_kernel<few> : add_norm_kernel<staging_threads>, p.rows(),
             is_narrow ? few : staging_threads, 0, p.resolve(op.in), op.norm,
             p.resolve(op.residual), op.scalar, p.resolve(op.out), handover_from(p, op_index));
}
