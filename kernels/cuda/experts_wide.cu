// The experts' bfloat16 products for tall tiles on sm_90. Each block works through its share of the
// tiles' features. The copy engine brings the weights, and a warpgroup gathers the rows.
#include "experts.cuh"
#include "wide_product.cuh"

namespace {

using Tiling = wide_tiling<256>;
static_assert(tall_tile_rows == wide_rows);

struct weight_maps {
    CUtensorMap halves[2];
};

// An expert's tiles run at about the same time, so its weights come from memory once.
template <typename Visit>
__device__ __forceinline__ void for_each_job(const expert_product &a, Visit visit) {
    int32_t features = a.features_per_block(Tiling::features);
    int32_t per_tile = divide_up(a.out.width, features);
#pragma unroll 1
    for (int32_t job = blockIdx.x; job < a.tile_count * per_tile; job += gridDim.x) {
        expert_tile tile = a.tiles[job / per_tile];
        tile.places = __shfl_sync(whole_warp, tile.places, 0);
        if (tile.places == 0) {
            return;
        }
        int32_t first = job % per_tile * features;
        visit(tile, first, a.second.first.data ? first : first + Tiling::half);
    }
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

__global__ __launch_bounds__(specialised_threads,
                             1) void wide_experts_kernel(const __grid_constant__ expert_product a,
                                                         const __grid_constant__ weight_maps maps) {
    if (!compiled_for_warpgroups) {
        return;
    }
    extern __shared__ __align__(1024) char panels[];
    stage_ring<Tiling> ring(panels);
    a.start();
    if (threadIdx.x == 0) {
        ring.initialise(warpgroup_threads + 1, computing_threads / 32);
    }
    __syncthreads();
    wait_for_earlier_kernels();
    int warpgroup = warpgroup_index();
    if (warpgroup == 2) {
        wide_registers::take_for_fetching();
        for_each_job(a, [&](const expert_tile &tile, int32_t first, int32_t second) {
            fetch_job(a, maps, tile, first, second, ring);
        });
        ring.await_all_emptied();
    } else {
        wide_registers::take_for_computing();
        for_each_job(a, [&](const expert_tile &tile, int32_t first, int32_t second) {
            compute_job(a, tile, first, second, ring, warpgroup, panels);
        });
    }
}

} // namespace

cudaError_t configure_wide_experts() {
    return allow_shared(wide_experts_kernel, Tiling::shared_bytes);
}

void launch_wide_experts(pass &p, const expert_product &a, int32_t experts) {
    auto map_of = [&](const frk_stack &stack) {
        return map_matrices(p, stack.first, stack.first.columns * sizeof(uint16_t), experts,
                            stack.stride, Tiling::half);
    };
    weight_maps maps = {{map_of(a.first), map_of(a.second.first.data ? a.second : a.first)}};
    p.launch_in_clusters(1, wide_experts_kernel, p.device->properties.multiProcessorCount,
                         specialised_threads, Tiling::shared_bytes, a, maps);
}
