// The tensor-core product with bfloat16 matrices.
#include "linear_cluster.cuh"
#include "swizzle.cuh"

namespace {

constexpr int rows_per_sweep = linear_threads / chunks;

// Rows past the end of the matrix repeat the last one, and their sums are dropped.
__device__ const uint16_t *weight_row(const linear_arguments &a, const tile_place &place, int row) {
    feature_place at = place_in_unit(a, place.unit, place.offset + row);
    const frk_matrix &matrix = a.segments[at.segment].weight;
    return static_cast<const uint16_t *>(matrix.data) +
           (size_t)min(at.feature, matrix.rows - 1) * a.in.width;
}

// Walks a block's steps and the ring of stages, ahead of the arithmetic.
struct step_cursor {
    int32_t left;
    int32_t column; // of this thread's chunk
    int stage;

    __device__ step_cursor(const linear_arguments &a, int32_t first_step, int32_t steps)
        : left(steps),
          column(first_step % a.steps_per_tile * step_columns + threadIdx.x % chunks * 8),
          stage(0) {}

    // True on entering the next tile.
    __device__ bool advance(const linear_arguments &a, int stages) {
        left--;
        stage = stage + 1 == stages ? 0 : stage + 1;
        column += step_columns;
        bool wraps = column >= a.steps_per_tile * step_columns;
        column = wraps ? column % step_columns : column;
        return wraps;
    }
};

class weight_fetcher {
  public:
    __device__ weight_fetcher(const linear_arguments &a, int32_t first_step, int32_t steps)
        : at(a, first_step, steps), tile(first_step / a.steps_per_tile) {
        aim(a);
    }

    __device__ void fetch(const linear_arguments &a, uint32_t ring, int stage_size, int stages) {
        if (at.left <= 0) {
            return;
        }
        uint32_t to = ring + at.stage * stage_size +
                      offset_in_stage(threadIdx.x / chunks, threadIdx.x % chunks);
#pragma unroll
        for (int sweep = 0; sweep < sweeps; sweep++) {
            stream_async(to + sweep * rows_per_sweep * row_bytes,
                         rows[sweep] + min(at.column, a.in.width - 8), at.column < a.in.width,
                         policy);
        }
        if (at.advance(a, stages)) {
            tile++;
            aim(a);
        }
    }

  private:
    __device__ void aim(const linear_arguments &a) {
        tile_place place = find_tile(a, tile);
#pragma unroll
        for (int sweep = 0; sweep < sweeps; sweep++) {
            rows[sweep] = weight_row(a, place, sweep * rows_per_sweep + threadIdx.x / chunks);
        }
    }

    static constexpr int sweeps = tile_features / rows_per_sweep;
    step_cursor at;
    int32_t tile;
    const uint16_t *rows[sweeps];
    uint64_t policy = streaming_policy();
};

// A warp takes 32 features and one half of each step's columns.
template <int row_groups>
class plain_steps {
  public:
    static constexpr bool keeps_sums_in_place = true;
    static constexpr int stage_size = (tile_features + row_groups * 8) * row_bytes;

    __host__ __device__ static int stage_bytes(const linear_arguments &) { return stage_size; }

    __device__ plain_steps(const linear_arguments &a, int32_t first_step, int32_t steps, char *ring,
                           int stages)
        : weights(a, first_step, steps), inputs(a, first_step, steps), ring(shared_address(ring)),
          stages(stages) {}

    __device__ void fetch_weights(const linear_arguments &a) {
        weights.fetch(a, ring, stage_size, stages);
    }

    __device__ void fetch_inputs(const linear_arguments &a, const work_unit &unit) {
#pragma unroll
        for (int first = 0; first < row_groups * 8; first += rows_per_sweep) {
            int row = first + threadIdx.x / chunks;
            if (inputs.left > 0 && row < unit.row_count) {
                copy_async(ring + inputs.stage * stage_size +
                               offset_in_stage(tile_features + row, threadIdx.x % chunks),
                           a.in.data + (a.first_row + unit.first_row + row) * a.in.stride +
                               min(inputs.column, a.in.width - 8) * 2,
                           inputs.column < a.in.width);
            }
        }
        inputs.advance(a, stages);
        commit_copies();
    }

    __device__ void begin_tile(const linear_arguments &, int32_t, int32_t) {}
    __device__ void end_tile(warp_products<row_groups> &) {}

    __device__ void add_step(int index, warp_products<row_groups> &products) const {
        uint32_t stage = ring + index * stage_size;
        int lane = threadIdx.x % 32;
        int feature = threadIdx.x / 32 % 4 * 32 + lane % 16;
        int chunk = threadIdx.x / 128 * 4;
        uint4 fragments[2][2];
#pragma unroll
        for (int i = 0; i < 4; i++) {
            fragments[i / 2][i % 2] = load_matrices(
                stage + offset_in_stage(feature + i / 2 * 16, chunk + i % 2 * 2 + lane / 16));
        }
#pragma unroll
        for (int group = 0; group < row_groups; group++) {
            uint4 x = load_matrices(
                stage + offset_in_stage(tile_features + group * 8 + lane % 8, chunk + lane / 8));
#pragma unroll
            for (int i = 0; i < 2; i++) {
                multiply_add(products.values[i][group], fragments[i][0], x.x, x.y);
                multiply_add(products.values[i][group], fragments[i][1], x.z, x.w);
            }
        }
    }

  private:
    weight_fetcher weights;
    step_cursor inputs;
    uint32_t ring;
    int stages;
};

} // namespace

cudaError_t configure_plain_products(const frk_device *device) {
    return configure_products<plain_steps>(device);
}

void launch_plain_product(pass &p, const linear_arguments &a) { launch_product<plain_steps>(p, a); }
