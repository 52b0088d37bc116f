// The tensor-core product with packed matrices, each in its own format.
#include "linear_cluster.cuh"

namespace {

constexpr int warps = linear_threads / 32;

// Walks a block's steps and the ring of stages, ahead of the arithmetic.
struct step_cursor {
    int32_t left;
    int32_t step; // in its tile
    int stage;

    // True on entering the next tile.
    __device__ bool advance(const linear_arguments &a, int stages) {
        left--;
        stage = stage + 1 == stages ? 0 : stage + 1;
        step = step + 1 == a.steps_per_tile ? 0 : step + 1;
        return step == 0;
    }
};

// A warp takes 16 of its pair's 32 features, and all the columns. A stage has each warp's part, and
// then the inputs.
template <int row_groups>
class packed_steps {
  public:
    static constexpr bool keeps_sums_in_place = false;
    static constexpr int input_bytes = row_groups * 8 * packed_input_bytes;

    __host__ __device__ static int stage_bytes(const linear_arguments &a) {
        return warps * a.warp_stage_bytes + input_bytes;
    }

    __device__ packed_steps(const linear_arguments &a, int32_t first_step, int32_t steps,
                            char *stages_start, int stages)
        : ring{stages_start + threadIdx.x / 32 * a.warp_stage_bytes, stage_bytes(a), stages},
          first_inputs(stages_start + warps * a.warp_stage_bytes), weights{steps,
                                                                           first_step %
                                                                               a.steps_per_tile,
                                                                           0},
          inputs(weights), fetched_tile(first_step / a.steps_per_tile) {
        aim_fetcher(a);
    }

    __device__ void fetch_weights(const linear_arguments &a) {
        if (weights.left <= 0) {
            return;
        }
        fetcher.fetch({shared_address(ring.first), ring.stage_bytes, ring.stages}, weights.stage,
                      weights.step);
        if (weights.advance(a, ring.stages) && weights.left > 0) {
            fetched_tile++;
            aim_fetcher(a);
        }
    }

    __device__ void fetch_inputs(const linear_arguments &a, const work_unit &unit) {
        int chunk = threadIdx.x % packed_input_chunks;
        int32_t column = inputs.step * packed_step_columns + chunk * 8;
        uint32_t to = shared_address(first_inputs) + inputs.stage * ring.stage_bytes;
#pragma unroll
        for (int first = 0; first < row_groups * 8; first += linear_threads / packed_input_chunks) {
            int row = first + threadIdx.x / packed_input_chunks;
            if (inputs.left > 0 && row < unit.row_count) {
                copy_async(to + packed_input_offset(row, chunk),
                           a.in.data + (a.first_row + unit.first_row + row) * a.in.stride +
                               min(column, a.in.width - 8) * 2,
                           column < a.in.width);
            }
        }
        inputs.advance(a, ring.stages);
        commit_copies();
    }

    __device__ void begin_tile(const linear_arguments &a, int32_t tile, int32_t first_step) {
        multiplier.aim(a.segments[own_features(a, tile).segment].weight);
        step = first_step - tile * a.steps_per_tile;
    }

    __device__ __forceinline__ void add_step(int stage, warp_products<row_groups> &products) {
        multiplier.add_step(ring, stage, step++, first_inputs + stage * ring.stage_bytes,
                            row_groups * 8, products.values[0]);
    }

    // The second warp of a pair has the later features.
    __device__ void end_tile(warp_products<row_groups> &products) const {
#pragma unroll
        for (int i = 0; i < row_groups * 4; i++) {
            float &sum = products.values[0][i / 4][i % 4];
            products.values[1][i / 4][i % 4] = threadIdx.x < 128 ? 0 : sum;
            sum = threadIdx.x < 128 ? sum : 0;
        }
    }

  private:
    __device__ static feature_place own_features(const linear_arguments &a, int32_t tile) {
        tile_place place = find_tile(a, tile);
        return place_in_unit(a, place.unit,
                             place.offset + threadIdx.x / 32 % 4 * 32 + threadIdx.x / 128 * 16);
    }

    __device__ void aim_fetcher(const linear_arguments &a) {
        feature_place own = own_features(a, fetched_tile);
        fetcher.aim(a.segments[own.segment].weight, own.feature);
    }

    warp_ring<const char *> ring;
    const char *first_inputs;
    step_cursor weights, inputs;
    int32_t fetched_tile;
    int32_t step;
    packed_fetcher fetcher;
    packed_multiplier multiplier;
};

} // namespace

bool has_room_for_product(const frk_device *device, frk_format packed) {
    return shared_allowance<packed_steps>(device, true) >=
           sum_capacity * sizeof(float) +
               2 * largest_stage_bytes<packed_steps>(warp_stage_bytes(packed));
}

cudaError_t configure_packed_products(const frk_device *device) {
    return configure_products<packed_steps>(device);
}

void launch_packed_product(pass &p, linear_arguments a) {
    for (int32_t s = 0; s < a.segment_count; s++) {
        a.warp_stage_bytes =
            std::max(a.warp_stage_bytes, warp_stage_bytes(a.segments[s].weight.type));
    }
    launch_product<packed_steps>(p, a);
}
