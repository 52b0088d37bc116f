// The tensor-core product for few rows, whose time is that of reading the matrix.
//
// The matrix is a sequence of tiles, and each tile a sequence of steps along the columns. The
// blocks make one wave, and each gets an equal stretch of steps, which it begins to fetch before
// its input is ready. Where blocks share a unit, the last to finish runs the epilogue.
//
// Fetching further ahead, into the L2 cache, measured slower at every distance.
#include "delta_fragments.cuh"
#include "linear_epilogue.cuh"
#include "swizzle.cuh"

namespace {

constexpr int rows_per_sweep = linear_threads / chunks;
constexpr int max_stages = 6;
constexpr int early_delta_steps = 16; // by when the jobs are done
constexpr int turns_together = 5;     // in a delta's job
constexpr int short_turns_together = 10;

__host__ __device__ constexpr int stage_bytes(int input_rows) {
    return (tile_features + input_rows) * row_bytes;
}

__host__ __device__ int32_t sum_bytes(const linear_arguments &a, int input_rows) {
    int32_t floats = max(a.sum_rows * (a.unit_features + sum_padding),
                         input_rows * (tile_features + sum_padding));
    return (int32_t)frk_round_up(floats * sizeof(float), 128);
}

__host__ __device__ int32_t total_steps(const linear_arguments &a) {
    return a.units * (a.unit_features / tile_features) * a.steps_per_tile;
}

// The instruction takes only a constant.
template <int most = max_stages - 2>
__device__ void await_all_copies_but(int pending) {
    if constexpr (most > 0) {
        if (pending < most) {
            return await_all_copies_but<most - 1>(pending);
        }
    }
    await_copies<most>();
}

// A block starts while the kernel before it runs its epilogue, perhaps on the same multiprocessor.
// A burst of fetches would hold up all that kernel's loads and stores, so the first ones are spaced
// at about the rate at which memory answers them.
__device__ void pause_between_fetches() {
#if __CUDA_ARCH__ >= 900
    constexpr int cycles = 1100;
    for (long long start = clock64(); clock64() - start < cycles;) {
        __nanosleep(20);
    }
#endif
}

struct tile_place {
    work_unit unit;
    int32_t unit_index;
    int32_t offset; // of its first feature in the unit
};

__device__ tile_place find_tile(const linear_arguments &a, int32_t tile) {
    int32_t tiles_per_unit = a.unit_features / tile_features;
    return {find_unit(a, tile / tiles_per_unit, blockIdx.y * tile_rows, tile_rows),
            tile / tiles_per_unit, tile % tiles_per_unit * tile_features};
}

// Rows past the end of the matrix repeat the last one, and their sums are dropped.
__device__ const uint16_t *weight_row(const linear_arguments &a, const tile_place &place, int row) {
    feature_place at = place_in_unit(a, place.unit, place.offset + row);
    const frk_matrix &matrix = a.segments[at.segment].weight;
    return static_cast<const uint16_t *>(matrix.data) +
           (size_t)min(at.feature, matrix.rows - 1) * a.in.width;
}

// The epilogue would otherwise wait for each of these in turn to come from memory.
__device__ void prefetch_vectors(const linear_arguments &a) {
    if (blockIdx.x == 0 && threadIdx.x < a.segment_count) {
        const segment_arguments &segment = a.segments[threadIdx.x];
        prefetch_to_l2(segment.bias, segment.weight.rows * sizeof(float));
        prefetch_to_l2(a.next.gain, segment.weight.rows * sizeof(float));
        prefetch_to_l2(segment.heads.norm.gain, segment.heads.head_size * sizeof(float));
    }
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

template <int input_rows>
__device__ void fetch_inputs(const linear_arguments &a, const work_unit &unit, step_cursor &at,
                             uint32_t ring, int stages) {
#pragma unroll
    for (int first = 0; first < input_rows; first += rows_per_sweep) {
        int row = first + threadIdx.x / chunks;
        if (at.left > 0 && row < unit.row_count) {
            copy_async(ring + at.stage * stage_bytes(input_rows) +
                           offset_in_stage(tile_features + row, threadIdx.x % chunks),
                       a.in.data + (a.first_row + unit.first_row + row) * a.in.stride +
                           min(at.column, a.in.width - 8) * 2,
                       at.column < a.in.width);
        }
    }
    at.advance(a, stages);
    commit_copies();
}

// A warp takes 32 features and one half of each step's columns.
template <int row_groups>
struct warp_products {
    float values[2][row_groups][4] = {};

    __device__ void add_step(uint32_t stage) {
        int lane = threadIdx.x % 32;
        int feature = threadIdx.x / 32 % 4 * 32 + lane % 16;
        int chunk = threadIdx.x / 128 * 4;
        uint4 weights[2][2];
#pragma unroll
        for (int i = 0; i < 4; i++) {
            weights[i / 2][i % 2] = load_matrices(
                stage + offset_in_stage(feature + i / 2 * 16, chunk + i % 2 * 2 + lane / 16));
        }
#pragma unroll
        for (int group = 0; group < row_groups; group++) {
            uint4 x = load_matrices(
                stage + offset_in_stage(tile_features + group * 8 + lane % 8, chunk + lane / 8));
#pragma unroll
            for (int i = 0; i < 2; i++) {
                multiply_add(values[i][group], weights[i][0], x.x, x.y);
                multiply_add(values[i][group], weights[i][1], x.z, x.w);
            }
        }
    }

    // Adds the two halves, into sums[row][feature].
    __device__ void store(float *sums) const {
        int lane = threadIdx.x % 32;
        float *mine = sums + lane % 4 * 2 * (tile_features + sum_padding) +
                      threadIdx.x / 32 % 4 * 32 + lane / 4;
#pragma unroll
        for (int half = 0; half < 2; half++) {
#pragma unroll
            for (int i = 0; threadIdx.x / 128 == half && i < row_groups * 8; i++) {
                float &sum =
                    mine[(i / 8 * 8 + i % 2) * (tile_features + sum_padding) + i % 8 / 2 * 8];
                float value = values[i / 4 % 2][i / 8][i % 4];
                sum = half == 0 ? value : sum + value;
            }
            __syncthreads();
        }
    }
};

// Moves the tile's sums from shared memory to this split's partial sums.
__device__ void publish_tile(const linear_arguments &a, const tile_place &place, int32_t split,
                             const float *sums) {
    int32_t offset = threadIdx.x % 32 * 4;
    int32_t column = partial_column(a, place.unit, place.offset + offset);
    for (int32_t r = threadIdx.x / 32; column >= 0 && r < place.unit.row_count;
         r += linear_threads / 32) {
        size_t row = (size_t)split * a.row_count + place.unit.first_row + r;
        float *to = static_cast<float *>(a.partials) + row * a.partial_stride + column;
        *reinterpret_cast<float4 *>(to) =
            *reinterpret_cast<const float4 *>(sums + r * (tile_features + sum_padding) + offset);
    }
}

template <int row_groups, bool adapted>
__global__ __launch_bounds__(linear_threads, blocks_per_processor) void tensor_product_kernel(
    const __grid_constant__ linear_arguments a, int stages) {
    constexpr int input_rows = row_groups * 8;
    extern __shared__ __align__(128) char shared[];
    __shared__ row_facts facts[tile_rows];
    __shared__ window_adapters window;
    __shared__ down_job job;
    float *sums = reinterpret_cast<float *>(shared);
    uint32_t ring = shared_address(shared) + sum_bytes(a, input_rows);
    let_next_kernel_start();

    // A spare block is one with no steps.
    int32_t block = blockIdx.x - (adapted ? a.deltas.spare_blocks : 0);
    int32_t step = max(block, 0) * a.steps_per_block;
    int32_t end = block < 0 ? 0 : min(step + a.steps_per_block, total_steps(a));
    work_unit rows = find_tile(a, 0).unit;
    int32_t first_row = a.first_row + rows.first_row;

    // A load waits behind those that the multiprocessor has made before it, so these come first.
    auto adapter = adapted ? adapter_to_request(a.deltas, first_row) : requested_adapter{};
    int32_t jobs = adapted ? a.deltas.job_count() : 0;
    bool takes_jobs = blockIdx.y == 0 && (int32_t)blockIdx.x < jobs;
    if (takes_jobs) {
        claim_job(a.deltas, job);
    } else if (block < 0) {
        return;
    }
    if (adapted && block >= 0) {
        request_adapters(a.deltas, adapter, jobs, window);
    }
    find_row_places(a, rows, facts);

    weight_fetcher weights(a, step, end - step);
    step_cursor inputs(a, step, end - step);
    for (int i = 0; i < min(stages - 1, end - step); i++) {
        if (i > 0) {
            pause_between_fetches();
        }
        weights.fetch(a, ring, stage_bytes(input_rows), stages);
    }
    prefetch_vectors(a);
    wait_for_earlier_kernels();
    for (int i = 0; i < stages - 1; i++) {
        fetch_inputs<input_rows>(a, rows, inputs, ring, stages);
    }
    if (takes_jobs) {
        run_jobs<uint16_t, turns_together, short_turns_together>(
            a.deltas, job, sums,
            {shared + sum_bytes(a, input_rows), block < 0 ? stages * stage_bytes(input_rows) : 0});
    }
    if (block < 0) {
        return;
    }
    compute_row_scales(a, rows, facts);

    for (int stage = 0; step < end;) {
        int32_t tile = step / a.steps_per_tile;
        int32_t steps = min(end, (tile + 1) * a.steps_per_tile) - step;
        warp_products<row_groups> products;
        // In a long stretch, the deltas' trips to memory overlap those of the last steps.
        int32_t deltas_after = steps > early_delta_steps ? steps - 4 : steps - 1;
        for (int32_t i = 0; i < steps; i++) {
            await_all_copies_but(stages - 2);
            __syncthreads();
            weights.fetch(a, ring, stage_bytes(input_rows), stages);
            fetch_inputs<input_rows>(a, rows, inputs, ring, stages);
            products.add_step(ring + stage * stage_bytes(input_rows));
            stage = stage + 1 == stages ? 0 : stage + 1;
            if (adapted && i == deltas_after) {
                tile_place place = find_tile(a, tile);
                int32_t split = block - first_block_of(a, tile);
                int32_t offset = place.offset + threadIdx.x / 32 % 4 * 32;
                up_fragments<row_groups> ups = {a.deltas, window, first_row,
                                                place_in_unit(a, place.unit, offset)};
                int32_t splits = splits_of(a, tile);
                ups.add_share(products.values, threadIdx.x / 128 * splits + split, 2 * splits);
            }
        }
        step += steps;
        products.store(sums);

        tile_place place = find_tile(a, tile);
        int32_t steps_in_unit = a.unit_features / tile_features * a.steps_per_tile;
        bool alone = steps == steps_in_unit && a.unit_features == tile_features;
        if (!alone) {
            publish_tile(a, place, block - first_block_of(a, tile), sums);
        }
        uint32_t *counter = a.counters + place.unit_index * gridDim.y + blockIdx.y;
        constexpr bool few_rows = row_groups < 4; // which leaves registers to load ahead into
        constexpr int together = few_rows ? row_groups : 4;
        epilogue_inputs<together> ahead;
        if (few_rows) {
            ahead.load(a, place.unit);
        }
        if (alone || arrives_last(counter, steps, steps_in_unit)) {
            finish_unit<together, few_rows ? 8 : 4>(a, place.unit, sums, facts, alone,
                                                    few_rows ? &ahead : nullptr, nullptr);
        }
    }
}

struct variant {
    void (*kernels[2])(linear_arguments, int); // without deltas, and with
    int32_t rows;
};

template <int row_groups>
constexpr variant make_variant() {
    return {{tensor_product_kernel<row_groups, false>, tensor_product_kernel<row_groups, true>},
            row_groups * 8};
}

const variant variants[] = {make_variant<1>(), make_variant<2>(), make_variant<4>(),
                            make_variant<8>()};

// Small GPUs have room for one block only, which then gets the least that 64 rows can run in.
size_t shared_allowance(const frk_device *device, bool adapted) {
    static_assert(sizeof(window_adapters) + sizeof(down_job) <= 5000);
    size_t static_and_reserved = adapted ? 7936 : 4096;
    return std::max<size_t>(device->properties.sharedMemPerMultiprocessor / blocks_per_processor -
                                static_and_reserved,
                            sum_capacity * sizeof(float) + 2 * stage_bytes(tile_rows));
}

} // namespace

cudaError_t configure_linear_kernels(const frk_device *device) {
    cudaError_t result = cudaSuccess;
    for (const variant &each : variants) {
        for (bool adapted : {false, true}) {
            size_t bytes = shared_allowance(device, adapted);
            result = result == cudaSuccess ? allow_shared(each.kernels[adapted], bytes) : result;
        }
    }
    return result;
}

void launch_tensor_product(pass &p, linear_arguments a) {
    const variant *chosen = variants;
    while (chosen->rows < std::min(a.row_count, tile_rows)) {
        chosen++;
    }
    a.sum_rows = std::min(a.sum_rows, chosen->rows);
    size_t sums = sum_bytes(a, chosen->rows);
    size_t stage = stage_bytes(chosen->rows);
    bool adapted = a.deltas.progress != nullptr;
    int stages = std::min<int>(max_stages, (shared_allowance(p.device, adapted) - sums) / stage);
    dim3 grid(divide_up(total_steps(a), a.steps_per_block), divide_up(a.row_count, tile_rows));
    // A spare block that pushed another out of the wave would cost more than it saves.
    int32_t wave = p.device->properties.multiProcessorCount * blocks_per_processor;
    int32_t room = std::max(wave - (int32_t)(grid.x * grid.y), 0);
    a.deltas.spare_blocks = std::min(a.deltas.spare_blocks, room) / grid.y;
    grid.x += a.deltas.spare_blocks;
    p.launch(chosen->kernels[adapted], grid, linear_threads, sums + stages * stage, a, stages);
}
