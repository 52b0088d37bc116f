// The tensor-core product for few rows, whose time is that of reading the matrix.
//
// The matrix is a sequence of tiles, and each tile a sequence of steps along the columns. The
// blocks make one wave, and each gets an equal stretch of steps, which it begins to fetch before
// its input is ready. Where blocks share a unit, the last to finish runs the epilogue.
//
// Fetching further ahead, into the L2 cache, measured slower at every distance.
//
// A class of Steps says how the operands travel through the ring of stages and are multiplied:
// linear_plain.cu and linear_packed.cu each have one.
#ifndef FERRULE_CUDA_LINEAR_TENSOR_CUH
#define FERRULE_CUDA_LINEAR_TENSOR_CUH

#include "delta_fragments.cuh"
#include "linear_epilogue.cuh"
#include "packed_steps.cuh"

namespace {

constexpr int max_stages = 6;
constexpr int long_stretch = 16;      // steps
constexpr int steps_after_deltas = 7; // in a longer one; the jobs are done by then
constexpr int turns_together = 5;     // in a delta's job
constexpr int short_turns_together = 10;

__host__ __device__ int32_t sum_bytes(const linear_arguments &a, int input_rows) {
    int32_t floats = max(a.sum_rows * (a.unit_features + sum_padding),
                         input_rows * (tile_features + sum_padding));
    return (int32_t)frk_round_up(floats * sizeof(float), 128);
}

__host__ __device__ int32_t total_steps(const linear_arguments &a) {
    return a.units * (a.unit_features / tile_features) * a.steps_per_tile;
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

// Two warps have the sums of the same 32 features, which add up to the whole.
template <int row_groups>
struct warp_products {
    float values[2][row_groups][4] = {};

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

// Fills all the stages but one, and waits for earlier kernels between the weights and the inputs.
template <typename Operands>
__device__ __forceinline__ void start_fetching(const linear_arguments &a, const work_unit &rows,
                                               Operands &operands, int32_t steps, int stages) {
    for (int i = 0; i < min(stages - 1, steps); i++) {
        if (i > 0) {
            pause_between_fetches();
        }
        operands.fetch_weights(a);
    }
    prefetch_vectors(a, blockIdx.x == 0);
    wait_for_earlier_kernels();
    for (int i = 0; i < stages - 1; i++) {
        operands.fetch_inputs(a, rows);
    }
}

template <typename Operands, typename Products>
__device__ __forceinline__ void take_step(const linear_arguments &a, const work_unit &rows,
                                          Operands &operands, int &stage, int stages,
                                          Products &products) {
    await_all_copies_but<max_stages - 2>(stages - 2);
    __syncthreads();
    operands.fetch_weights(a);
    operands.fetch_inputs(a, rows);
    operands.add_step(stage, products);
    stage = stage + 1 == stages ? 0 : stage + 1;
}

template <template <int> class Steps, int row_groups, bool adapted>
__global__ __launch_bounds__(linear_threads, blocks_per_processor) void tensor_product_kernel(
    const __grid_constant__ linear_arguments a, int stages) {
    constexpr int input_rows = row_groups * 8;
    extern __shared__ __align__(128) char shared[];
    __shared__ row_facts facts[tile_rows];
    __shared__ window_adapters window;
    __shared__ down_job job;
    float *sums = reinterpret_cast<float *>(shared);
    char *ring = shared + sum_bytes(a, input_rows);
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

    Steps<row_groups> operands(a, step, end - step, ring, stages);
    start_fetching(a, rows, operands, end - step, stages);
    if (takes_jobs) {
        run_jobs<uint16_t, turns_together, short_turns_together>(
            a.deltas, job, sums,
            {ring, block < 0 ? stages * Steps<row_groups>::stage_bytes(a) : 0});
    }
    if (block < 0) {
        return;
    }
    compute_row_scales(a, rows, facts);

    for (int stage = 0; step < end;) {
        int32_t tile = step / a.steps_per_tile;
        int32_t steps = min(end, (tile + 1) * a.steps_per_tile) - step;
        warp_products<row_groups> products;
        auto add_deltas = [&] {
            tile_place place = find_tile(a, tile);
            int32_t split = block - first_block_of(a, tile);
            int32_t offset = place.offset + threadIdx.x / 32 % 4 * 32;
            up_fragments<row_groups> ups = {a.deltas, window, first_row,
                                            place_in_unit(a, place.unit, offset)};
            int32_t splits = splits_of(a, tile);
            ups.add_share(products.values, threadIdx.x / 128 * splits + split, 2 * splits);
        };
        // In a long stretch, the deltas' trips to memory overlap those of the last steps.
        constexpr bool early = Steps<row_groups>::keeps_sums_in_place;
        int32_t deltas_after = steps - 1 - (steps > long_stretch ? steps_after_deltas : 0);
        operands.begin_tile(a, tile, step);
        for (int32_t i = 0; i < steps; i++) {
            take_step(a, rows, operands, stage, stages, products);
            if (adapted && early && i == deltas_after) {
                add_deltas();
            }
        }
        operands.end_tile(products);
        if (adapted && !early) {
            add_deltas();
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
    int (*stage_bytes)(const linear_arguments &);
    int32_t rows;
};

template <template <int> class Steps, int row_groups>
constexpr variant make_variant() {
    return {{tensor_product_kernel<Steps, row_groups, false>,
             tensor_product_kernel<Steps, row_groups, true>},
            Steps<row_groups>::stage_bytes,
            row_groups * 8};
}

template <template <int> class Steps>
const variant variants[] = {make_variant<Steps, 1>(), make_variant<Steps, 2>(),
                            make_variant<Steps, 4>(), make_variant<Steps, 8>()};

int variant_index(int32_t rows) { return rows <= 8 ? 0 : rows <= 16 ? 1 : rows <= 32 ? 2 : 3; }

template <template <int> class Steps>
int largest_stage_bytes(int of_warp = most_warp_stage_bytes) {
    linear_arguments a = {};
    a.warp_stage_bytes = of_warp;
    return Steps<tile_rows / 8>::stage_bytes(a);
}

// Small GPUs have room for one block only, which then gets the least that 64 rows can run in.
template <template <int> class Steps>
size_t shared_allowance(const frk_device *device, bool adapted) {
    static_assert(sizeof(window_adapters) + sizeof(down_job) <= 5000);
    size_t static_and_reserved = adapted ? 7936 : 4096;
    size_t wanted = std::max<size_t>(
        device->properties.sharedMemPerMultiprocessor / blocks_per_processor - static_and_reserved,
        sum_capacity * sizeof(float) + 2 * largest_stage_bytes<Steps>());
    return std::min(wanted, device->properties.sharedMemPerBlockOptin - static_and_reserved);
}

template <template <int> class Steps>
cudaError_t configure_tensor_kernels(const frk_device *device) {
    cudaError_t result = cudaSuccess;
    for (const variant &each : variants<Steps>) {
        for (bool adapted : {false, true}) {
            size_t bytes = shared_allowance<Steps>(device, adapted);
            result = result == cudaSuccess ? allow_shared(each.kernels[adapted], bytes) : result;
        }
    }
    return result;
}

template <template <int> class Steps>
void launch_tensor_product(pass &p, linear_arguments a) {
    const variant *chosen = &variants<Steps>[variant_index(a.row_count)];
    a.sum_rows = std::min(a.sum_rows, chosen->rows);
    size_t sums = sum_bytes(a, chosen->rows);
    size_t stage = chosen->stage_bytes(a);
    bool adapted = a.deltas.progress != nullptr;
    int stages =
        std::min<int>(max_stages, (shared_allowance<Steps>(p.device, adapted) - sums) / stage);
    dim3 grid(divide_up(total_steps(a), a.steps_per_block), divide_up(a.row_count, tile_rows));
    // A spare block that pushed another out of the wave would cost more than it saves.
    int32_t wave = p.device->properties.multiProcessorCount * blocks_per_processor;
    int32_t room = std::max(wave - (int32_t)(grid.x * grid.y), 0);
    a.deltas.spare_blocks = std::min(a.deltas.spare_blocks, room) / grid.y;
    grid.x += a.deltas.spare_blocks;
    p.launch(chosen->kernels[adapted], grid, linear_threads, sums + stages * stage, a, stages);
}

} // namespace

#endif
