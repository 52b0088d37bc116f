// The product in float32, for any stored type and shape.
#include "linear.cuh"
#include "packed.cuh"

namespace {

constexpr int side = 64; // features and rows of a block
constexpr int depth = 16;

__global__ __launch_bounds__(linear_threads) void general_product_kernel(
    const __grid_constant__ linear_arguments a, int32_t segment_index) {
    __shared__ __align__(16) float weights[depth][side + 4];
    __shared__ __align__(16) float inputs[depth][side + 4];
    let_next_kernel_start();
    wait_for_earlier_kernels();

    const segment_arguments &segment = a.segments[segment_index];
    const frk_matrix &matrix = segment.weight;
    int32_t first_feature = blockIdx.x * side;
    int32_t first_row = blockIdx.z * side;
    int32_t end = min((int32_t)(blockIdx.y + 1) * a.split_columns, matrix.columns);
    int loaded = threadIdx.x / 4;
    int loaded_column = threadIdx.x % 4 * 4;
    const char *weight_row = matrix_row(matrix, min(first_feature + loaded, matrix.rows - 1));
    const char *input_row = a.in.row(a.first_row + min(first_row + loaded, a.row_count - 1));
    auto store_transposed = [&](float(*tile)[side + 4], float4 quad) {
        tile[loaded_column][loaded] = quad.x;
        tile[loaded_column + 1][loaded] = quad.y;
        tile[loaded_column + 2][loaded] = quad.z;
        tile[loaded_column + 3][loaded] = quad.w;
    };

    int my_features = threadIdx.x % 16 * 4;
    int my_rows = threadIdx.x / 16 * 4;
    float4 sums[4] = {};
    for (int32_t start = blockIdx.y * a.split_columns; start < end; start += depth) {
        int32_t column = start + loaded_column;
        float4 w = load_four_weights(weight_row, matrix, column, end - column);
        float4 x = load_four(input_row, a.in.type, column, end - column);
        x = a.gain ? x * load_four(a.gain, FR_FLOAT32, column, end - column) : x;
        __syncthreads();
        store_transposed(weights, w);
        store_transposed(inputs, x);
        __syncthreads();
#pragma unroll
        for (int k = 0; k < depth; k++) {
            w = *reinterpret_cast<const float4 *>(&weights[k][my_features]);
#pragma unroll
            for (int r = 0; r < 4; r++) {
                float input = inputs[k][my_rows + r];
                sums[r] = {fmaf(w.x, input, sums[r].x), fmaf(w.y, input, sums[r].y),
                           fmaf(w.z, input, sums[r].z), fmaf(w.w, input, sums[r].w)};
            }
        }
    }
#pragma unroll
    for (int r = 0; r < 4; r++) {
        int32_t row = first_row + my_rows + r;
        if (row < a.row_count && first_feature + my_features < matrix.rows) {
            float *to = static_cast<float *>(a.partials) +
                        ((size_t)blockIdx.y * a.row_count + row) * a.partial_stride;
            *reinterpret_cast<float4 *>(to + segment.first_partial + first_feature + my_features) =
                sums[r];
        }
    }
}

} // namespace

void launch_general_product(pass &p, const linear_arguments &a) {
    for (int32_t s = 0; s < a.segment_count; s++) {
        dim3 grid(divide_up(a.segments[s].weight.rows, side), a.splits,
                  divide_up(a.row_count, side));
        p.launch(general_product_kernel, grid, linear_threads, 0, a, s);
    }
}
