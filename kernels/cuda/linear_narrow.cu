// The product of up to eight rows on sm_90, where the time between kernels counts as much as that
// of reading the matrix.
//
// A cluster takes a unit. Each of its blocks takes a tile over some of the columns, and sends its
// sums to the first block's shared memory, so nothing passes through global memory on the way to
// the epilogue. Each warp streams 16 features through a ring of its own. Blocks are small, so those
// of the next kernel fit beside them, and fill their rings while they wait.
#include "linear_epilogue.cuh"
#include "packed_steps.cuh"
#include "swizzle.cuh"
#include "warpgroup.cuh"

namespace {

constexpr int warps = linear_threads / 32;
constexpr int most_cluster_blocks = 8;
constexpr int most_stages = 6;
constexpr int most_input_bytes = 32 << 10;
constexpr int most_shared_bytes = 200 << 10;

class plain_stream {
  public:
    static constexpr int columns = step_columns;
    static constexpr int resident_blocks = 4;
    static constexpr bool has_spare_registers = true;

    __device__ static uint32_t input_offset(int row, int chunk) {
        return offset_in_stage(row, chunk);
    }

    // Rows past the end of the matrix repeat the last one.
    __device__ plain_stream(const frk_matrix &matrix, int32_t feature)
        : first(matrix_row(matrix, min(feature, matrix.rows - 1))), width(matrix.columns),
          last_row(max(matrix.rows - 1 - feature, 0)) {}

    __device__ void fetch(const warp_ring<uint32_t> &ring, int stage, int32_t step) const {
        int32_t column = step * columns + threadIdx.x % chunks * 8;
#pragma unroll
        for (int sweep = 0; sweep < 16; sweep += 32 / chunks) {
            int row = sweep + threadIdx.x % 32 / chunks;
            stream_async(ring[stage] + offset_in_stage(row, threadIdx.x % chunks),
                         first + (min(row, last_row) * width + min(column, width - 8)) * 2,
                         column < width, streaming_policy());
        }
    }

    __device__ void prefetch(int32_t step, int32_t steps) const {
        if ((int32_t)threadIdx.x % 32 <= min(last_row, 15)) {
            prefetch_to_l2(first + (threadIdx.x % 32 * width + step * columns) * 2,
                           max(min(steps * columns, width - step * columns), 0) * 2);
        }
    }

    __device__ void add_step(const warp_ring<const char *> &ring, int stage, int32_t,
                             const char *inputs, int32_t rows, float (&sums)[1][4]) const {
        int lane = threadIdx.x % 32;
        uint32_t weights = shared_address(ring[stage]);
#pragma unroll
        for (int chunk = 0; chunk < chunks; chunk += 4) {
            uint4 x = load_matrices(shared_address(inputs) +
                                    offset_in_stage(min(lane % 8, rows - 1), chunk + lane / 8));
            auto fragment = [&](int i) {
                return load_matrices(weights + offset_in_stage(lane % 16, chunk + i + lane / 16));
            };
            multiply_add(sums[0], fragment(0), x.x, x.y);
            multiply_add(sums[0], fragment(2), x.z, x.w);
        }
    }

  private:
    const char *first;
    int32_t width, last_row;
};

struct packed_stream : packed_fetcher, packed_multiplier {
    static constexpr int columns = packed_step_columns;
    static constexpr int resident_blocks = 3;
    static constexpr bool has_spare_registers = false;

    __device__ static uint32_t input_offset(int row, int chunk) {
        return packed_input_offset(row, chunk);
    }

    __device__ void prefetch(int32_t, int32_t) const {}

    __device__ packed_stream(const frk_matrix &matrix, int32_t feature) {
        packed_fetcher::aim(matrix, feature);
        packed_multiplier::aim(matrix);
    }
};

// The inputs come first, as [step][row], so a lane without a row still reads shared memory.
struct narrow_layout {
    int32_t stages, prefetched, pause;
    int32_t rings, sums, end; // in bytes
};

template <typename Stream>
__device__ void fetch_inputs(const linear_arguments &a, int32_t first_step, int32_t steps,
                             uint32_t to) {
    constexpr int step_chunks = Stream::columns / 8;
    for (int32_t row = 0; row < a.row_count; row++) {
        for (int32_t i = threadIdx.x; i < steps * step_chunks; i += linear_threads) {
            int32_t column = first_step * Stream::columns + i * 8;
            copy_async(to + i / step_chunks * a.row_count * Stream::columns * 2 +
                           Stream::input_offset(row, i % step_chunks),
                       a.in.data + row * a.in.stride + min(column, a.in.width - 8) * 2,
                       column < a.in.width);
        }
    }
    commit_copies();
}

// Into sums[row][feature] of the cluster's first block.
__device__ void send_sums(const linear_arguments &a, const float (&values)[4], float *sums,
                          bool is_first, shared_barrier arrived) {
#pragma unroll
    for (int i = 0; i < 4; i++) {
        int row = threadIdx.x % 4 * 2 + i % 2;
        float *to = sums + row * (a.unit_features + sum_padding) + threadIdx.x % 32 / 4 + i / 2 * 8;
        if (row < a.row_count && is_first) {
            *to = values[i];
        } else if (row < a.row_count) {
            send_to_first_block(shared_address(to), values[i], arrived);
        }
    }
}

__device__ void add_splits(const linear_arguments &a, float4 *sums, int32_t split_quads) {
    for (int32_t i = threadIdx.x; i < split_quads; i += linear_threads) {
        float4 total = sums[i];
#pragma unroll
        for (int split = 1; split < most_cluster_blocks; split++) {
            total = split < a.splits ? total + sums[split * split_quads + i] : total;
        }
        sums[i] = total;
    }
}

template <typename Stream>
__global__ __launch_bounds__(linear_threads, Stream::resident_blocks) void narrow_product_kernel(
    const __grid_constant__ linear_arguments a, narrow_layout layout) {
    if constexpr (compiled_for_warpgroups) {
        extern __shared__ __align__(128) char shared[];
        __shared__ row_facts facts[narrow_rows];
        __shared__ uint64_t barrier;
        shared_barrier arrived = {shared_address(&barrier)};
        let_next_kernel_start();

        // The cluster is [tile of the unit][split].
        bool is_first = blockIdx.x == 0 && blockIdx.y == 0;
        int32_t senders = gridDim.x * gridDim.y - 1;
        work_unit unit = find_unit(a, blockIdx.z, 0, narrow_rows);
        int32_t offset = blockIdx.y * tile_features + threadIdx.x / 32 * 16;
        feature_place own = place_in_unit(a, unit, offset);
        Stream stream(a.segments[own.segment].weight, own.feature);
        int32_t first_step = blockIdx.x * a.steps_per_block;
        int32_t steps = min(a.steps_per_block, a.steps_per_tile - first_step);
        warp_ring<const char *> ring = {shared + layout.rings +
                                            threadIdx.x / 32 * a.warp_stage_bytes,
                                        warps * a.warp_stage_bytes, layout.stages};
        auto fetch = [&](int stage, int32_t step) {
            if (step < steps) {
                stream.fetch({shared_address(ring.first), ring.stage_bytes, ring.stages}, stage,
                             first_step + step);
            }
            commit_copies();
        };
        for (int stage = 0; stage < layout.stages; stage++) {
            fetch(stage, stage);
            if (layout.pause) {
                __nanosleep(layout.pause);
            }
        }
        if (layout.prefetched) {
            stream.prefetch(first_step + layout.stages, min(layout.prefetched, steps - layout.stages));
        }
        if (senders > 0) {
            if (is_first && threadIdx.x == 0) {
                arrived.initialise(1);
                arrived.arrive_expecting(senders * a.row_count * tile_features * sizeof(float));
                publish_barriers();
            }
            arrive_in_cluster();
        }
        if (is_first) {
            find_row_places(a, unit, facts);
            prefetch_vectors(a, blockIdx.z == 0);
        }
        if (senders > 0) {
            await_cluster();
        }
        wait_for_earlier_kernels();

        fetch_inputs<Stream>(a, first_step, steps, shared_address(shared));
        epilogue_inputs<1> ahead;
        if (is_first && Stream::has_spare_registers) {
            ahead.load(a, unit);
        }
        if (is_first && threadIdx.x < 4 * narrow_rows) {
            compute_row_scales(a, unit, facts);
        }
        await_copies<0>();
        __syncthreads();
        float values[1][4] = {};
#pragma unroll 1
        for (int32_t step = 0, stage = 0; step < steps; step++) {
            await_all_copies_but<most_stages - 1>(layout.stages - 1);
            __syncwarp();
            stream.add_step(ring, stage, first_step + step,
                            shared + step * a.row_count * Stream::columns * 2, a.row_count, values);
            __syncwarp();
            fetch(stage, step + layout.stages);
            stage = stage + 1 == layout.stages ? 0 : stage + 1;
        }

        float *sums = reinterpret_cast<float *>(shared + layout.sums);
        int32_t split_floats = a.row_count * (a.unit_features + sum_padding);
        send_sums(a, values[0], sums + blockIdx.x * split_floats + offset, is_first, arrived);
        if (!is_first) {
            return;
        }
        if (!Stream::has_spare_registers) {
            ahead.load(a, unit);
        }
        if (senders > 0) {
            __syncthreads();
            arrived.await(0);
            add_splits(a, reinterpret_cast<float4 *>(sums), split_floats / 4);
        }
        finish_unit<1, 1>(a, unit, sums, facts, true, &ahead, nullptr);
    }
}

} // namespace

cudaError_t configure_narrow_products() {
    cudaError_t result = allow_shared(narrow_product_kernel<plain_stream>, most_shared_bytes);
    return result == cudaSuccess
               ? allow_shared(narrow_product_kernel<packed_stream>, most_shared_bytes)
               : result;
}

bool try_narrow_product(pass &p, linear_arguments a) {
    bool packed = frk_is_packed(a.segments[0].weight.type);
    int32_t unit_tiles = a.unit_features / tile_features;
    int32_t step_bytes = a.row_count * (packed ? packed_stream::columns : plain_stream::columns) * 2;
    int32_t most_splits = most_cluster_blocks / unit_tiles;
    int32_t least_splits = divide_up(a.steps_per_tile, most_input_bytes / step_bytes);
    if (least_splits > most_splits || a.units > p.device->properties.maxGridSize[2]) {
        return false;
    }
    int32_t blocks = packed ? knob("PACKED_BLOCKS", 396) : knob("BLOCKS", 264);
    int32_t splits = std::clamp(blocks / (a.units * unit_tiles), least_splits, most_splits);
    char name[40]; snprintf(name, 40, "N%d_%d_%d", packed, a.in.width, a.units * unit_tiles); // KNOB
    if (knob("LIST", 0)) { FILE *f = fopen("/tmp/shapes", "a"); fprintf(f, "%s %d %d\n", name, least_splits, most_splits); fclose(f); } // KNOB
    int choice = knob(name, 0); if (choice < 0) return false; if (choice) splits = choice / 10; // KNOB
    a.steps_per_block = divide_up(a.steps_per_tile, splits);
    a.splits = divide_up(a.steps_per_tile, a.steps_per_block);
    a.warp_stage_bytes = packed ? largest_warp_stage(a) : 16 * row_bytes;

    int32_t stage_bytes = warps * a.warp_stage_bytes;
    int32_t input_bytes = a.steps_per_block * step_bytes;
    int32_t sum_bytes = a.splits * a.row_count * (a.unit_features + sum_padding) * sizeof(float);
    int32_t ring_bytes = (packed ? knob("PACKED_RING", 60) : knob("RING", 96)) << 10;
    narrow_layout layout = {std::clamp(ring_bytes / stage_bytes, 2, most_stages), knob("AHEAD", 0), knob("PAUSE", 0)};
    if (choice) layout.stages = choice % 10; // KNOB
    layout.rings = input_bytes;
    layout.sums = layout.rings + layout.stages * stage_bytes;
    layout.end = layout.sums + sum_bytes;
    p.launch_in_clusters(dim3(a.splits, unit_tiles),
                         packed ? narrow_product_kernel<packed_stream>
                                : narrow_product_kernel<plain_stream>,
                         dim3(a.splits, unit_tiles, a.units), linear_threads, layout.end, a, layout);
    return true;
}
