// The products of all the chosen experts in one launch. A block's x is its features, and its y is
// its tile.
#include "experts.cuh"
#include "linear_epilogue.cuh"
#include "packed_steps.cuh"
#include "swizzle.cuh"

namespace {

struct weight_place {
    frk_matrix matrix;
    int32_t feature;
};

template <int weight_rows>
__device__ weight_place place_of(const expert_product &a, int32_t expert, int row) {
    int32_t features = a.features_per_block(weight_rows);
    bool second = row >= features;
    return {frk_expert_matrix(second ? &a.second : &a.first, expert),
            (int32_t)blockIdx.x * features + (second ? row - features : row)};
}

// Rows past the end of the matrix repeat the last one, and their sums are dropped.
__device__ int32_t existing_row(const weight_place &at) {
    return min(at.feature, at.matrix.rows - 1);
}

// From sums[place in the tile][weight_rows + sum_padding]. A thread takes four features.
template <int weight_rows, int threads>
__device__ void finish_tile(const expert_product &a, const expert_tile &tile, const float *sums) {
    int32_t features = a.features_per_block(weight_rows);
    int32_t quads = features / 4;
    int32_t offset = threadIdx.x % quads * 4;
    int32_t feature = blockIdx.x * features + offset;
    for (int32_t r = threadIdx.x / quads; r < tile.places; r += threads / quads) {
        const float4 *from =
            reinterpret_cast<const float4 *>(sums + r * (weight_rows + sum_padding) + offset);
        float4 y = activate(a.activation, from[0]);
        store_four(a.out.row(tile.first_place + r), a.out.type, feature, a.out.width - feature,
                   features < weight_rows ? y * from[quads] : y);
    }
}

// Moves a warp's sums for 16 rows of weights to where finish_tile takes them.
template <int weight_rows, int row_groups>
__device__ void store_sums(const float (&values)[row_groups][4], int first_row, int first_weight,
                           float *sums) {
    constexpr int stride = weight_rows + sum_padding;
    int lane = threadIdx.x % 32;
    float *mine = sums + (first_row + lane % 4 * 2) * stride + first_weight + lane / 4;
#pragma unroll
    for (int j = 0; j < row_groups * 4; j++) {
        mine[(j / 4 * 8 + j % 2) * stride + j % 4 / 2 * 8] = values[j / 4][j % 4];
    }
}

// Four warps lie side by side along the weights, in one or more bands along the tile's rows. A
// warp takes groups of 16 rows of weights, and groups of 8 rows of the tile.
template <int tile_rows_, int bands, int weight_groups_, int stages_, int resident_blocks_>
struct block_shape {
    static constexpr int tile_rows = tile_rows_;
    static constexpr int weight_groups = weight_groups_;
    static constexpr int stages = stages_;
    static constexpr int resident_blocks = resident_blocks_;
    static constexpr int threads = 128 * bands;
    static constexpr int row_groups = tile_rows / bands / 8;
    static constexpr int weight_rows = 4 * weight_groups * 16;
    static constexpr int stage_bytes = (weight_rows + tile_rows) * row_bytes;
    static constexpr int shared_bytes = stages * stage_bytes;
    static_assert(tile_rows * (weight_rows + sum_padding) * sizeof(float) <= shared_bytes,
                  "the sums take the place of the stages");
};

// Small blocks, so that a single row's experts reach every multiprocessor.
using short_shape = block_shape<short_tile_rows, 1, 1, 6, 3>;
using deep_shape = block_shape<short_tile_rows, 1, 1, 11, 2>; // if those would leave room
using middle_shape = block_shape<middle_tile_rows, 1, 1, 6, 3>;
using tall_shape = block_shape<tall_tile_rows, 2, 2, 3, 2>;

// A thread copies one chunk of every rows_per_sweep-th row.
template <typename Shape>
class step_fetcher {
  public:
    __device__ step_fetcher(const expert_product &a, const expert_tile &tile, uint32_t ring)
        : width(a.in.width),
          first_target(ring + offset_in_stage(threadIdx.x / chunks, threadIdx.x % chunks)) {
#pragma unroll
        for (int sweep = 0; sweep < input_sweeps; sweep++) {
            int row = sweep * rows_per_sweep + threadIdx.x / chunks;
            inputs[sweep] = row < tile.places ? a.in.row(tile.first_place + row) : nullptr;
        }
#pragma unroll
        for (int sweep = 0; sweep < weight_sweeps; sweep++) {
            weight_place at = place_of<Shape::weight_rows>(
                a, tile.expert, sweep * rows_per_sweep + threadIdx.x / chunks);
            weights[sweep] =
                static_cast<const char *>(at.matrix.data) + (size_t)existing_row(at) * width * 2;
        }
    }

    __device__ void fetch_weights(int32_t step) const {
#pragma unroll
        for (int sweep = 0; step * step_columns < width && sweep < weight_sweeps; sweep++) {
            stream_async(target(step, sweep), source(weights[sweep], step), column(step) < width,
                         policy);
        }
    }

    // Commits a group even past the last step. Rows that the tile lacks keep what was there, which
    // reaches only their own sums.
    __device__ void fetch_inputs(int32_t step) const {
#pragma unroll
        for (int sweep = 0; step * step_columns < width && sweep < input_sweeps; sweep++) {
            if (inputs[sweep]) {
                copy_async(target(step, weight_sweeps + sweep), source(inputs[sweep], step),
                           column(step) < width);
            }
        }
        commit_copies();
    }

  private:
    __device__ static int32_t column(int32_t step) {
        return step * step_columns + threadIdx.x % chunks * 8;
    }

    __device__ const char *source(const char *row, int32_t step) const {
        return row + min(column(step), width - 8) * 2;
    }

    __device__ uint32_t target(int32_t step, int sweep) const {
        return first_target + step % Shape::stages * Shape::stage_bytes + sweep * sweep_bytes;
    }

    static constexpr int rows_per_sweep = Shape::threads / chunks;
    static constexpr int sweep_bytes = rows_per_sweep * row_bytes;
    static constexpr int weight_sweeps = Shape::weight_rows / rows_per_sweep;
    static constexpr int input_sweeps = Shape::tile_rows / rows_per_sweep;
    int32_t width;
    uint32_t first_target;
    const char *weights[weight_sweeps];
    const char *inputs[input_sweeps];
    uint64_t policy = streaming_policy();
};

template <typename Shape>
struct warp_sums {
    int first_weight = threadIdx.x / 32 % 4 * Shape::weight_groups * 16;
    int first_row = threadIdx.x / 128 * Shape::row_groups * 8;
    float values[Shape::weight_groups][Shape::row_groups][4] = {};

    // The swizzle repeats every eight rows, so the groups lie at constant distances.
    __device__ void add_step(uint32_t stage) {
        int lane = threadIdx.x % 32;
        uint32_t my_weights = stage + first_weight * row_bytes;
        uint32_t my_rows = stage + (Shape::weight_rows + first_row) * row_bytes;
        // Unrolled, a tall tile's loads would push the fetcher's addresses out of the registers.
#pragma unroll(Shape::row_groups > 4 ? 1 : 2)
        for (int chunk = 0; chunk < chunks; chunk += 4) {
            uint4 weights[Shape::weight_groups][2];
#pragma unroll
            for (int i = 0; i < Shape::weight_groups * 2; i++) {
                weights[i / 2][i % 2] =
                    load_matrices(my_weights + i / 2 * 16 * row_bytes +
                                  offset_in_stage(lane % 16, chunk + i % 2 * 2 + lane / 16));
            }
#pragma unroll
            for (int group = 0; group < Shape::row_groups; group++) {
                uint4 x = load_matrices(my_rows + group * 8 * row_bytes +
                                        offset_in_stage(lane % 8, chunk + lane / 8));
#pragma unroll
                for (int i = 0; i < Shape::weight_groups; i++) {
                    multiply_add(values[i][group], weights[i][0], x.x, x.y);
                    multiply_add(values[i][group], weights[i][1], x.z, x.w);
                }
            }
        }
    }

    __device__ void store(float *sums) const {
#pragma unroll
        for (int i = 0; i < Shape::weight_groups; i++) {
            store_sums<Shape::weight_rows>(values[i], first_row, first_weight + i * 16, sums);
        }
    }
};

template <typename Shape>
__global__ __launch_bounds__(Shape::threads, Shape::resident_blocks) void tensor_experts_kernel(
    const __grid_constant__ expert_product a) {
    extern __shared__ __align__(128) char shared[];
    expert_tile tile = a.start_tile(blockIdx.y);
    if (tile.places == 0) {
        return;
    }
    uint32_t ring = shared_address(shared);
    step_fetcher<Shape> fetcher(a, tile, ring);
    for (int32_t step = 0; step < Shape::stages - 1; step++) {
        fetcher.fetch_weights(step);
    }
    wait_for_earlier_kernels();
    for (int32_t step = 0; step < Shape::stages - 1; step++) {
        fetcher.fetch_inputs(step);
    }
    warp_sums<Shape> products;
#pragma unroll 1
    for (int32_t step = 0; step * step_columns < a.in.width; step++) {
        await_copies<Shape::stages - 2>();
        __syncthreads();
        fetcher.fetch_weights(step + Shape::stages - 1);
        fetcher.fetch_inputs(step + Shape::stages - 1);
        if (products.first_row < tile.places) {
            products.add_step(ring + step % Shape::stages * Shape::stage_bytes);
        }
    }
    await_copies<0>();
    __syncthreads();
    float *sums = reinterpret_cast<float *>(shared);
    products.store(sums);
    __syncthreads();
    finish_tile<Shape::weight_rows, Shape::threads>(a, tile, sums);
}

// A warp takes 16 rows of packed weights, and all the tile's rows.
template <int tile_rows_, int warps, int stages_, int resident_blocks_>
struct packed_shape {
    static constexpr int tile_rows = tile_rows_;
    static constexpr int stages = stages_;
    static constexpr int resident_blocks = resident_blocks_;
    static constexpr int threads = 32 * warps;
    static constexpr int weight_rows = 16 * warps;
    static constexpr int weight_bytes = warps * most_warp_stage_bytes;
    static constexpr int stage_bytes = weight_bytes + tile_rows * packed_input_bytes;
    static constexpr int shared_bytes = stages * stage_bytes;
    static_assert(tile_rows * (weight_rows + sum_padding) * sizeof(float) <= shared_bytes,
                  "the sums take the place of the stages");
};

using short_packed_shape = packed_shape<short_tile_rows, 4, 5, 3>;
using tall_packed_shape = packed_shape<tall_packed_tile_rows, 8, 2, 2>;

template <typename Shape>
__global__ __launch_bounds__(Shape::threads, Shape::resident_blocks) void packed_experts_kernel(
    const __grid_constant__ expert_product a) {
    extern __shared__ __align__(128) char shared[];
    expert_tile tile = a.start_tile(blockIdx.y);
    if (tile.places == 0) {
        return;
    }
    int warp = threadIdx.x / 32;
    weight_place own = place_of<Shape::weight_rows>(a, tile.expert, warp * 16);
    packed_fetcher fetcher;
    packed_multiplier multiplier;
    fetcher.aim(own.matrix, own.feature);
    multiplier.aim(own.matrix);

    constexpr int rows_per_sweep = Shape::threads / packed_input_chunks;
    constexpr int sweeps = Shape::tile_rows / rows_per_sweep;
    int chunk = threadIdx.x % packed_input_chunks;
    int first_row = threadIdx.x / packed_input_chunks;
    const char *inputs[sweeps];
#pragma unroll
    for (int sweep = 0; sweep < sweeps; sweep++) {
        int row = first_row + sweep * rows_per_sweep;
        inputs[sweep] = row < tile.places ? a.in.row(tile.first_place + row) : nullptr;
    }
    warp_ring<const char *> ring = {shared + warp * most_warp_stage_bytes, Shape::stage_bytes,
                                    Shape::stages};
    int32_t steps = divide_up(a.in.width, packed_step_columns);
    auto inputs_of = [&](int32_t step) {
        return shared + step % Shape::stages * Shape::stage_bytes + Shape::weight_bytes;
    };

    wait_for_earlier_kernels();
    float values[Shape::tile_rows / 8][4] = {};
#pragma unroll 1
    for (int32_t step = 1 - Shape::stages; step < steps; step++) {
        if (step >= 0) {
            await_copies<Shape::stages - 2>();
            __syncthreads();
        }
        if (int32_t ahead = step + Shape::stages - 1; ahead < steps) {
            fetcher.fetch({shared_address(ring.first), ring.stage_bytes, ring.stages},
                          ahead % Shape::stages, ahead);
            int32_t column = ahead * packed_step_columns + chunk * 8;
#pragma unroll
            for (int sweep = 0; sweep < sweeps; sweep++) {
                if (inputs[sweep]) {
                    copy_async(shared_address(inputs_of(ahead)) +
                                   packed_input_offset(first_row + sweep * rows_per_sweep, chunk),
                               inputs[sweep] + min(column, a.in.width - 8) * 2,
                               column < a.in.width);
                }
            }
        }
        commit_copies();
        if (step >= 0) {
            multiplier.add_step(ring, step % Shape::stages, step, inputs_of(step), tile.places,
                                values);
        }
    }
    __syncthreads();
    float *sums = reinterpret_cast<float *>(shared);
    store_sums<Shape::weight_rows>(values, 0, warp * 16, sums);
    __syncthreads();
    finish_tile<Shape::weight_rows, Shape::threads>(a, tile, sums);
}

constexpr int general_threads = 256;
constexpr int general_weight_rows = 64;

// In float32, for any stored type and shape. A thread takes one row of weights and four places.
__global__ __launch_bounds__(general_threads) void general_experts_kernel(
    const __grid_constant__ expert_product a) {
    constexpr int quads = step_columns / 4;
    constexpr int rows_per_sweep = general_threads / quads;
    static_assert(rows_per_sweep == short_tile_rows, "one sweep loads the inputs");
    __shared__ float4 weights[general_weight_rows][quads + 1];
    __shared__ float4 inputs[short_tile_rows][quads];
    __shared__ __align__(16) float sums[short_tile_rows * (general_weight_rows + sum_padding)];
    expert_tile tile = a.start_tile(blockIdx.y);
    if (tile.places == 0) {
        return;
    }
    wait_for_earlier_kernels();
    int loaded_row = threadIdx.x / quads;
    int loaded_quad = threadIdx.x % quads;
    const char *input_row = a.in.row(tile.first_place + min(loaded_row, tile.places - 1));
    int my_weight = threadIdx.x % general_weight_rows;
    int my_rows = threadIdx.x / general_weight_rows * 4;
    float totals[4] = {};
    for (int32_t start = 0; start < a.in.width; start += step_columns) {
        int32_t column = start + loaded_quad * 4;
        __syncthreads();
        inputs[loaded_row][loaded_quad] =
            load_four(input_row, a.in.type, column, a.in.width - column);
        for (int row = loaded_row; row < general_weight_rows; row += rows_per_sweep) {
            weight_place at = place_of<general_weight_rows>(a, tile.expert, row);
            weights[row][loaded_quad] = load_four_weights(matrix_row(at.matrix, existing_row(at)),
                                                          at.matrix, column, a.in.width - column);
        }
        __syncthreads();
#pragma unroll
        for (int r = 0; r < 4; r++) {
            float sum = 0;
            for (int quad = 0; my_rows + r < tile.places && quad < quads; quad++) {
                float4 w = weights[my_weight][quad];
                float4 x = inputs[my_rows + r][quad];
                sum = fmaf(w.w, x.w, fmaf(w.z, x.z, fmaf(w.y, x.y, fmaf(w.x, x.x, sum))));
            }
            totals[r] += sum;
        }
    }
#pragma unroll
    for (int r = 0; r < 4; r++) {
        sums[(my_rows + r) * (general_weight_rows + sum_padding) + my_weight] = totals[r];
    }
    __syncthreads();
    finish_tile<general_weight_rows, general_threads>(a, tile, sums);
}

dim3 grid_for(const expert_product &a, int weight_rows) {
    return dim3(divide_up(a.out.width, a.features_per_block(weight_rows)), a.tile_count);
}

struct tensor_variant {
    void (*kernel)(expert_product);
    int weight_rows, threads, shared_bytes;
};

template <typename Shape>
constexpr tensor_variant variant_of(void (*kernel)(expert_product)) {
    return {kernel, Shape::weight_rows, Shape::threads, Shape::shared_bytes};
}

// Short and tall, plain and then packed; then the deep one and the middle one.
const tensor_variant tensor_variants[] = {
    variant_of<short_shape>(tensor_experts_kernel<short_shape>),
    variant_of<tall_shape>(tensor_experts_kernel<tall_shape>),
    variant_of<short_packed_shape>(packed_experts_kernel<short_packed_shape>),
    variant_of<tall_packed_shape>(packed_experts_kernel<tall_packed_shape>),
    variant_of<deep_shape>(tensor_experts_kernel<deep_shape>),
    variant_of<middle_shape>(tensor_experts_kernel<middle_shape>),
};

} // namespace

cudaError_t configure_expert_kernels(const frk_device *device) {
    cudaError_t result = device->has_warpgroups ? configure_wide_experts() : cudaSuccess;
    for (const tensor_variant &each : tensor_variants) {
        if (result == cudaSuccess &&
            each.shared_bytes <= (int)device->properties.sharedMemPerBlockOptin) {
            result = allow_shared(each.kernel, each.shared_bytes);
        }
    }
    return result;
}

void launch_expert_product(pass &p, const expert_product &a, int32_t experts) {
    if (a.in.type != FR_BFLOAT16) {
        p.launch(general_experts_kernel, grid_for(a, general_weight_rows), general_threads, 0, a);
        return;
    }
    if (p.device->has_warpgroups && a.tile_rows == tall_tile_rows) {
        return launch_wide_experts(p, a, experts);
    }
    int index = 2 * frk_is_packed(a.first.first.type) + (a.tile_rows > short_tile_rows);
    index = a.tile_rows == middle_tile_rows ? 5 : index;
    int32_t blocks = grid_for(a, deep_shape::weight_rows).x * a.tile_count;
    bool has_room =
        blocks <= deep_shape::resident_blocks * p.device->properties.multiProcessorCount &&
        deep_shape::shared_bytes <= p.device->properties.sharedMemPerBlockOptin;
    const tensor_variant &chosen = tensor_variants[index == 0 && has_room ? 4 : index];
    p.launch(chosen.kernel, grid_for(a, chosen.weight_rows), chosen.threads, chosen.shared_bytes,
             a);
}
