// The tensor-core product on sm_90, for a matrix with too few tiles to fill the GPU.
//
// A cluster takes a unit, and each of its blocks a tile over some of the columns. The blocks then
// share out the rows, and send each other their sums, so all of them run a part of the epilogue and
// nothing passes through global memory on the way.
#ifndef FERRULE_CUDA_LINEAR_CLUSTER_CUH
#define FERRULE_CUDA_LINEAR_CLUSTER_CUH

#include "cluster_sums.cuh"
#include "linear_tensor.cuh"

namespace {

__host__ __device__ int32_t cluster_blocks_of(const linear_arguments &a) {
    return a.splits * (a.unit_features / tile_features);
}

// Of [split][a.sum_rows][unit_features + sum_padding].
__host__ __device__ int32_t inbox_bytes(const linear_arguments &a) {
    return (int32_t)frk_round_up(
        a.splits * a.sum_rows * (a.unit_features + sum_padding) * sizeof(float), 128);
}

// From sums[row][feature] of this block's tile, to the block that finishes each row.
__device__ void send_rows(const linear_arguments &a, const float *sums, const float *inbox,
                          shared_barrier arrived) {
    int32_t rank = blockIdx.x % cluster_blocks_of(a);
    int32_t offset = threadIdx.x % 32 * 4;
    for (int32_t r = threadIdx.x / 32; r < a.row_count; r += linear_threads / 32) {
        int32_t row = rank % a.splits * a.sum_rows + r % a.sum_rows;
        const float *to = inbox + row * (a.unit_features + sum_padding) +
                          rank / a.splits * tile_features + offset;
        send_to_block(
            r / a.sum_rows, shared_address(to),
            *reinterpret_cast<const float4 *>(sums + r * (tile_features + sum_padding) + offset),
            arrived);
    }
}

template <template <int> class Steps, int row_groups>
__global__ __launch_bounds__(linear_threads, blocks_per_processor) void cluster_product_kernel(
    const __grid_constant__ linear_arguments a, int stages) {
    if constexpr (compiled_for_warpgroups) {
        extern __shared__ __align__(128) char shared[];
        __shared__ row_facts facts[tile_rows];
        __shared__ uint64_t barrier;
        shared_barrier arrived = {shared_address(&barrier)};
        float *inbox = reinterpret_cast<float *>(shared);
        char *ring = shared + inbox_bytes(a);
        let_next_kernel_start();

        int32_t blocks = cluster_blocks_of(a);
        work_unit all_rows = find_unit(a, blockIdx.x / blocks, 0, tile_rows);
        work_unit mine =
            find_unit(a, blockIdx.x / blocks, blockIdx.x % blocks * a.sum_rows, a.sum_rows);
        if (threadIdx.x == 0 && mine.row_count > 0) {
            arrived.initialise(1);
            arrived.arrive_expecting(blocks * mine.row_count * tile_features * sizeof(float));
            publish_barriers();
        }
        arrive_in_cluster();
        find_row_places(a, mine, facts);

        int32_t tile = blockIdx.x / a.splits;
        int32_t skipped = blockIdx.x % a.splits * a.steps_per_block;
        int32_t steps = min(a.steps_per_block, a.steps_per_tile - skipped);
        Steps<row_groups> operands(a, tile * a.steps_per_tile + skipped, steps, ring, stages);
        start_fetching(a, all_rows, operands, steps, stages);
        compute_row_scales(a, mine, facts);

        warp_products<row_groups> products;
        operands.begin_tile(a, tile, tile * a.steps_per_tile + skipped);
        for (int step = 0, stage = 0; step < steps; step++) {
            take_step(a, all_rows, operands, stage, stages, products);
        }
        operands.end_tile(products);
        epilogue_inputs<divide_up(row_groups, 2)> ahead;
        ahead.load(a, mine);
        float *sums = reinterpret_cast<float *>(ring);
        __syncthreads();
        products.store(sums);
        await_cluster();
        send_rows(a, sums, inbox, arrived);
        if (mine.row_count > 0) {
            arrived.await(0);
            add_splits(a, inbox, a.sum_rows);
            finish_unit<divide_up(row_groups, 2), 1>(a, mine, inbox, facts, true, &ahead, nullptr);
        }
    }
}

template <template <int> class Steps>
void (*const cluster_kernels[])(linear_arguments, int) = {
    cluster_product_kernel<Steps, 1>, cluster_product_kernel<Steps, 2>,
    cluster_product_kernel<Steps, 4>, cluster_product_kernel<Steps, 8>};

template <template <int> class Steps>
cudaError_t configure_products(const frk_device *device) {
    cudaError_t result = configure_tensor_kernels<Steps>(device);
    for (auto kernel : cluster_kernels<Steps>) {
        if (result == cudaSuccess && device->has_warpgroups) {
            result = allow_shared(kernel, shared_allowance<Steps>(device, false));
        }
    }
    return result;
}

template <template <int> class Steps>
bool try_cluster_product(pass &p, linear_arguments a) {
    if (!p.device->has_warpgroups || p.device->settings.exact || a.deltas.progress ||
        a.row_count > tile_rows) {
        return false;
    }
    int32_t unit_tiles = a.unit_features / tile_features;
    int32_t tiles = a.units * unit_tiles;
    // A cluster must fit in one part of the GPU, so a fuller launch would need a second wave.
    int32_t blocks = p.device->properties.multiProcessorCount * blocks_per_processor * 3 / 4;
    int32_t splits = std::min(blocks / tiles, most_cluster_blocks / unit_tiles);
    a.steps_per_block = divide_up(a.steps_per_tile, std::max(splits, 1));
    a.splits = divide_up(a.steps_per_tile, a.steps_per_block);
    if (a.splits < 2) {
        return false;
    }
    a.sum_rows = divide_up(a.row_count, cluster_blocks_of(a));
    int index = variant_index(a.row_count);
    const variant &chosen = variants<Steps>[index];
    int32_t stage = chosen.stage_bytes(a);
    int32_t room = (int32_t)shared_allowance<Steps>(p.device, false) - inbox_bytes(a);
    int stages = std::min({max_stages, room / stage, a.steps_per_block + 1});
    int32_t ring_bytes = std::max<int32_t>(
        stages * stage, chosen.rows * (tile_features + sum_padding) * sizeof(float));
    if (stages < 2 || ring_bytes > room) {
        return false;
    }
    p.launch_in_clusters(cluster_blocks_of(a), cluster_kernels<Steps>[index], tiles * a.splits,
                         linear_threads, inbox_bytes(a) + ring_bytes, a, stages);
    return true;
}

template <template <int> class Steps>
void launch_product(pass &p, const linear_arguments &a) {
    if (!try_cluster_product<Steps>(p, a)) {
        launch_tensor_product<Steps>(p, a);
    }
}

} // namespace

#endif
