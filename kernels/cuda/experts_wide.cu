// The experts' bfloat16 products for tall tiles on sm_90. The copy engine brings the weights, and a
// warpgroup gathers the rows.
//
// A job is one tile and some of the features. Blocks claim jobs in order, each when it is ready for
// one. So jobs that share weights or rows start within a few microseconds, while the L2 cache
// still has those. With fixed turns the blocks would drift apart, and read them from memory again.
#include "experts.cuh"
#include "wide_product.cuh"

namespace {

using Tiling = wide_tiling<256>;
static_assert(tall_tile_rows == wide_rows);

struct weight_maps {
    CUtensorMap halves[2];
};

struct expert_job {
    expert_tile tile; // no places means that the jobs are over
    int32_t first;    // feature
};

// The job that starts in each stage lies behind the ring.
constexpr int jobs_start = (Tiling::shared_bytes + 15) / 16 * 16;
constexpr int shared_bytes = jobs_start + Tiling::stages * sizeof(expert_job);

__device__ expert_job find_job(const expert_product &a, int32_t index) {
    int32_t features = a.features_per_block(Tiling::features);
    int32_t per_tile = divide_up(a.out.width, features);
    return {index / per_tile < a.tile_count ? a.tiles[index / per_tile] : expert_tile{},
            index % per_tile * features};
}

// Calls visit(tile, first, second) with the first features of the halves, unless the jobs are over.
template <typename Visit>
__device__ __forceinline__ bool take_job(const expert_product &a, const expert_job &posted,
                                         Visit visit) {
    // One lane reads: the one that will release the stage. The shuffles also tell the compiler that
    // the branches are the same in every lane.
    expert_job job = threadIdx.x % 32 == 0 ? posted : expert_job{};
    job.tile.expert = __shfl_sync(whole_warp, job.tile.expert, 0);
    job.tile.first_place = __shfl_sync(whole_warp, job.tile.first_place, 0);
    job.tile.places = __shfl_sync(whole_warp, job.tile.places, 0);
    job.first = __shfl_sync(whole_warp, job.first, 0);
    if (job.tile.places > 0) {
        visit(job.tile, job.first, a.second.first.data ? job.first : job.first + Tiling::half);
    }
    return job.tile.places > 0;
}

// Rows that the tile lacks keep what was there, which reaches only their own sums.
__device__ void fetch_job(const expert_product &a, const weight_maps &maps, const expert_tile &tile,
                          int32_t first, int32_t second, stage_ring<Tiling> &ring) {
    constexpr int rows_per_sweep = warpgroup_threads / 8;
    int row = threadIdx.x % warpgroup_threads / 8;
    uint32_t offsets[wide_rows / rows_per_sweep]; // in chunks of 16 bytes
#pragma unroll
    for (int sweep = 0; sweep < wide_rows / rows_per_sweep; sweep++) {
        int32_t place = tile.first_place + min(row + sweep * rows_per_sweep, tile.places - 1);
        offsets[sweep] = (a.in.row(place) - a.in.data) / 16 + threadIdx.x % 8;
    }
#pragma unroll 1
    for (int32_t column = 0; column < a.in.width; column += panel_columns) {
        ring.await_emptied();
        if (threadIdx.x == computing_threads) {
            ring.filled().arrive_expecting(2 * Tiling::half_bytes);
            copy_box(ring.weights(0), maps.halves[0], column, first, tile.expert, ring.filled());
            copy_box(ring.weights(1), maps.halves[1], column, second, tile.expert, ring.filled());
        }
#pragma unroll
        for (int sweep = 0; sweep < wide_rows / rows_per_sweep; sweep++) {
            if (row + sweep * rows_per_sweep < tile.places) {
                copy_async(ring.inputs() + sweep * rows_per_sweep * panel_row_bytes +
                               offset_in_panel(row, threadIdx.x % 8),
                           reinterpret_cast<const uint4 *>(a.in.data) +
                               (offsets[sweep] + column / 8),
                           column + (int32_t)threadIdx.x % 8 * 8 < a.in.width);
            }
        }
        ring.filled().arrive_after_copies();
        ring.advance();
    }
}

__device__ __forceinline__ void compute_job(const expert_product &a, const expert_tile &tile,
                                            int32_t first, int32_t second, stage_ring<Tiling> &ring,
                                            int warpgroup, char *shared) {
    int32_t steps = divide_up(a.in.width, panel_columns);
    if (warpgroup * warpgroup_rows >= tile.places) {
        return ring.skip(steps, 1);
    }
    float sums[Tiling::half] = {};
    if (second < a.out.width) {
        ring.multiply<false, true>(sums, sums, warpgroup, steps, 1);
    } else {
        auto &first_half = reinterpret_cast<float(&)[Tiling::half / 2]>(sums);
        ring.multiply<false, true>(first_half, first_half, warpgroup, steps, 1);
    }
    int32_t row = threadIdx.x / 32 * warp_rows;
    auto start = [&](int32_t feature) {
        feature += Tiling::quad_offset();
        return feature < a.out.width
                   ? a.out.row(tile.first_place + row) + feature * frk_type_size(a.out.type)
                   : nullptr;
    };
    activation_epilogue<Tiling> epilogue = {
        {start(first), start(second)}, a.out.stride, a.out.type, a.activation, first == second};
    finish_in_passes<Tiling>(shared, sums, {1, 1}, min(warp_rows, tile.places - row), epilogue);
}

__device__ __forceinline__ void fetch_jobs(const expert_product &a, const weight_maps &maps,
                                           stage_ring<Tiling> &ring, expert_job *jobs) {
    auto fetch = [&](const expert_tile &tile, int32_t first, int32_t second) {
        fetch_job(a, maps, tile, first, second, ring);
    };
    bool leads = threadIdx.x == computing_threads;
    do {
        if (leads) {
            expert_job job = find_job(a, atomicAdd(a.claimed_jobs, 1));
            ring.await_emptied();
            jobs[ring.slot] = job;
        }
        __syncwarp();
        asm volatile("bar.sync 1, %0;" ::"n"(warpgroup_threads) : "memory");
    } while (take_job(a, jobs[ring.slot], fetch));
    if (leads) { // for all the fetchers, to pass on the end
        ring.filled().arrive_as(warpgroup_threads + 1);
    }
    ring.await_all_emptied();
}

__global__ __launch_bounds__(specialised_threads,
                             1) void wide_experts_kernel(const __grid_constant__ expert_product a,
                                                         const __grid_constant__ weight_maps maps) {
    if (!compiled_for_warpgroups) {
        return;
    }
    extern __shared__ __align__(1024) char panels[];
    stage_ring<Tiling> ring(panels);
    auto *jobs = reinterpret_cast<expert_job *>(panels + jobs_start);
    a.start();
    if (threadIdx.x == 0) {
        ring.initialise(warpgroup_threads + 1, computing_threads / 32);
    }
    __syncthreads();
    wait_for_earlier_kernels();
    int warpgroup = warpgroup_index();
    if (warpgroup == 2) {
        wide_registers::take_for_fetching();
        fetch_jobs(a, maps, ring, jobs);
    } else {
        wide_registers::take_for_computing();
        auto compute = [&](const expert_tile &tile, int32_t first, int32_t second) {
            compute_job(a, tile, first, second, ring, warpgroup, panels);
        };
        do {
            ring.await_filled();
        } while (take_job(a, jobs[ring.slot], compute));
    }
}

} // namespace

cudaError_t configure_wide_experts() { return allow_shared(wide_experts_kernel, shared_bytes); }

void launch_wide_experts(pass &p, const expert_product &a, int32_t experts) {
    auto map_of = [&](const frk_stack &stack) {
        return map_matrices(p, stack.first, stack.first.columns * sizeof(uint16_t), experts,
                            stack.stride, Tiling::half);
    };
    weight_maps maps = {{map_of(a.first), map_of(a.second.first.data ? a.second : a.first)}};
    p.launch_in_clusters(1, wide_experts_kernel, p.device->properties.multiProcessorCount,
                         specialised_threads, shared_bytes, a, maps);
}
