// The bfloat16 product of many rows on sm_90, with its epilogue. The two blocks of a cluster take
// neighbouring rows, and each fetches half of the weights for both.
//
// In exact mode it adds in the order of the kernel for few rows, split by split, to the same bits.
#include "linear_wide_epilogue.cuh"

namespace {

constexpr int32_t band_rows = 2048; // whose inputs stay in the L2 cache while the weights pass

struct wide_plan {
    CUtensorMap inputs, weights[FRK_MAX_SEGMENTS];
    int32_t cluster_blocks;
    int32_t row_groups; // each has a tile's rows for every block of a cluster
    int32_t feature_tiles;
    int32_t first_tiles[FRK_MAX_SEGMENTS];
    int32_t splits;
    bool leaves_partials; // for finish_kernel

    __host__ __device__ int32_t jobs() const { return row_groups * feature_tiles * splits; }
};

template <typename Tiling>
__device__ wide_job find_job(const linear_arguments &a, const wide_plan &plan, int32_t index) {
    wide_job job;
    job.split = index % plan.splits;
    index /= plan.splits;
    int32_t band_groups = band_rows / wide_rows / plan.cluster_blocks;
    int32_t first_group = index / (band_groups * plan.feature_tiles) * band_groups;
    int32_t groups = min(band_groups, plan.row_groups - first_group);
    index -= first_group * plan.feature_tiles;
    job.tile = index / groups;
    job.first_row =
        ((first_group + index % groups) * plan.cluster_blocks + blockIdx.x % plan.cluster_blocks) *
        wide_rows;
    job.first_step = a.steps_per_tile * job.split / plan.splits;
    job.steps = a.steps_per_tile * (job.split + 1) / plan.splits - job.first_step;
    if (a.epilogue == FRK_GATED) {
        job.halves[0] = {0, job.tile * Tiling::half};
        job.halves[1] = {1, job.tile * Tiling::half};
        return job;
    }
    int32_t s = a.segment_count - 1;
    while (job.tile < plan.first_tiles[s]) {
        s--;
    }
    job.halves[0] = {s, (job.tile - plan.first_tiles[s]) * Tiling::features};
    job.halves[1] = {s, job.halves[0].feature + Tiling::half};
    return job;
}

template <typename Tiling, typename Visit>
__device__ __forceinline__ void for_each_job(const linear_arguments &a, const wide_plan &plan,
                                             Visit visit) {
#pragma unroll 1
    for (int32_t index = blockIdx.x / plan.cluster_blocks; index < plan.jobs();
         index += gridDim.x / plan.cluster_blocks) {
        visit(find_job<Tiling>(a, plan, index));
    }
}

template <typename Tiling>
__device__ void fetch_job(const wide_plan &plan, const wide_job &job, stage_ring<Tiling> &ring) {
    int rank = blockIdx.x % 2;
    feature_place shared = rank ? job.halves[1] : job.halves[0];
#pragma unroll 1
    for (int32_t step = job.first_step; step < job.first_step + job.steps; step++) {
        int32_t column = step * panel_columns;
        ring.await_emptied();
        ring.filled().arrive_expecting(Tiling::stage_bytes);
        if (plan.cluster_blocks > 1) {
            copy_box_to_pair(ring.weights(rank), plan.weights[shared.segment], column,
                             shared.feature, 0, ring.filled());
        } else {
#pragma unroll
            for (int half = 0; half < 2; half++) {
                copy_box(ring.weights(half), plan.weights[job.halves[half].segment], column,
                         job.halves[half].feature, 0, ring.filled());
            }
        }
        copy_box(ring.inputs(), plan.inputs, column, job.first_row, 0, ring.filled());
        ring.advance();
    }
}

template <typename Tiling>
__device__ __forceinline__ void multiply_split_by_split(const warp_job &w, int cluster_blocks,
                                                        stage_ring<Tiling> &ring, int warpgroup,
                                                        float (&totals)[Tiling::half]) {
    float early[Tiling::half] = {};
    float late[Tiling::half] = {};
    int32_t step = w.job.tile * w.a.steps_per_tile;
#pragma unroll 1
    for (int32_t end = step + w.a.steps_per_tile; step < end;) {
        int32_t steps = min(w.a.steps_per_block - step % w.a.steps_per_block, end - step);
        ring.template multiply<true, false>(early, late, warpgroup, steps, cluster_blocks);
#pragma unroll
        for (int i = 0; i < Tiling::half; i++) {
            totals[i] += early[i] + late[i];
        }
        step += steps;
    }
}

template <typename Tiling, template <typename> class Epilogue, bool exact>
__device__ __forceinline__ void compute_job(const linear_arguments &a, const wide_plan &plan,
                                            const wide_job &job, stage_ring<Tiling> &ring,
                                            int warpgroup, char *shared) {
    if (job.first_row + warpgroup * warpgroup_rows >= a.row_count) {
        return ring.skip(job.steps, plan.cluster_blocks);
    }
    int32_t first = job.first_row + threadIdx.x / 32 * warp_rows;
    warp_job w = {a, job, plan.leaves_partials, a.first_row + first,
                  min(warp_rows, a.row_count - first)};
    float sums[Tiling::half] = {};
    // The epilogue's loads travel during the product, unless that needs all the registers.
    if constexpr (exact) {
        multiply_split_by_split(w, plan.cluster_blocks, ring, warpgroup, sums);
    }
    Epilogue<Tiling> epilogue(w);
    int32_t r = threadIdx.x % 32 / 4;
    row_scale upper(a, w.first_row + r, r < w.rows && !plan.leaves_partials);
    row_scale lower(a, w.first_row + r + 8, r + 8 < w.rows && !plan.leaves_partials);
    if constexpr (!exact) {
        auto meanwhile = [&](int32_t steps_left) { Epilogue<Tiling>::during_step(w, steps_left); };
        ring.template multiply<false, false>(sums, sums, warpgroup, job.steps, plan.cluster_blocks,
                                             meanwhile);
    }
    finish_in_passes<Tiling>(shared, sums, {upper.value(a), lower.value(a)}, w.rows, epilogue);
}

template <int features, template <typename> class Epilogue, bool exact>
__global__ __launch_bounds__(specialised_threads,
                             1) void wide_product_kernel(const __grid_constant__ linear_arguments a,
                                                         const __grid_constant__ wide_plan plan) {
    if (compiled_for_warpgroups) {
        using Tiling = wide_tiling<features>;
        extern __shared__ __align__(1024) char panels[];
        stage_ring<Tiling> ring(panels);
        let_next_kernel_start();
        if (threadIdx.x == 0) {
            ring.initialise(1, plan.cluster_blocks * computing_threads / 32);
        }
        await_barriers_of_cluster();
        wait_for_earlier_kernels();
        int warpgroup = warpgroup_index();
        if (warpgroup == 2) {
            wide_registers::take_for_fetching();
            if (threadIdx.x == computing_threads) {
                for_each_job<Tiling>(a, plan,
                                     [&](const wide_job &job) { fetch_job(plan, job, ring); });
                ring.await_all_emptied();
            }
        } else {
            wide_registers::take_for_computing();
            for_each_job<Tiling>(a, plan, [&](const wide_job &job) {
                compute_job<Tiling, Epilogue, exact>(a, plan, job, ring, warpgroup, panels);
            });
        }
    }
}

struct variant {
    void (*kernels[3])(linear_arguments, wide_plan); // plain, residual and heads
    int features;
    size_t shared_bytes;
};

template <int features, bool exact>
constexpr variant variant_of = {{wide_product_kernel<features, plain_epilogue, exact>,
                                 wide_product_kernel<features, residual_epilogue, exact>,
                                 wide_product_kernel<features, heads_epilogue, exact>},
                                features,
                                wide_tiling<features>::shared_bytes};

const variant variants[] = {variant_of<256, false>, variant_of<128, false>, variant_of<128, true>};

bool suits_epilogue(const linear_arguments &a, int features) {
    auto suits_heads = [&](const segment_arguments &s) {
        return head_quads::suit(s.heads) && s.heads.head_size <= features;
    };
    if (a.epilogue == FRK_HEADS) {
        return std::all_of(a.segments, a.segments + a.segment_count, suits_heads);
    }
    return a.segments[0].out.has_whole_quads() &&
           (a.epilogue != FRK_RESIDUAL || a.residual.has_whole_quads());
}

// All but the maps.
wide_plan divide_tiles(const linear_arguments &a, int features, int32_t splits, bool exact) {
    wide_plan plan = {};
    int32_t row_tiles = divide_up(a.row_count, wide_rows);
    plan.cluster_blocks = row_tiles % 2 == 0 || row_tiles > 16 ? 2 : 1;
    plan.row_groups = divide_up(row_tiles, plan.cluster_blocks);
    for (int32_t s = 0; s < a.segment_count; s++) {
        int32_t rows = a.segments[s].weight.rows;
        plan.first_tiles[s] = plan.feature_tiles;
        plan.feature_tiles +=
            divide_up(exact ? frk_round_up(rows, a.unit_features) : rows, features);
    }
    if (a.epilogue == FRK_GATED) {
        plan.feature_tiles = divide_up(a.segments[0].weight.rows, features / 2);
    }
    plan.splits = splits;
    plan.leaves_partials = splits > 1 || a.deltas.progress || !suits_epilogue(a, features);
    return plan;
}

// In steps of 128 features at the tensor cores' full rate. The constants are fitted to an H200.
float estimated_time(const frk_device *device, const linear_arguments &a, const wide_plan &plan,
                     int features) {
    int32_t processors = device->properties.multiProcessorCount;
    int32_t waves = divide_up(plan.jobs(), std::max(processors / plan.cluster_blocks, 1));
    float step = features == 256 ? 2 : 1.1F;
    float partials = (float)plan.jobs() * plan.cluster_blocks / processors * features / 128;
    return waves * step * (divide_up(a.steps_per_tile, plan.splits) + 4) +
           (plan.leaves_partials ? 12 + 8 * partials : 0);
}

} // namespace

cudaError_t configure_wide_products() {
    cudaError_t result = cudaSuccess;
    for (const variant &each : variants) {
        for (auto kernel : each.kernels) {
            result = result == cudaSuccess ? allow_shared(kernel, each.shared_bytes) : result;
        }
    }
    return result;
}

bool launch_wide_product(pass &p, linear_arguments &a) {
    bool exact = p.device->settings.exact;
    const variant *chosen = &variants[exact ? 2 : 0];
    wide_plan plan = divide_tiles(a, chosen->features, 1, exact);
    size_t split_bytes = (size_t)a.row_count * a.partial_stride * sizeof(float);
    int32_t most_splits = (int32_t)std::min<size_t>(p.device->workspace.partial_bytes / split_bytes,
                                                    std::clamp(a.steps_per_tile / 4, 1, 8));
    for (int32_t i = 1; !exact && i < 2 * most_splits; i++) {
        const variant &other = variants[i % 2];
        wide_plan proposed = divide_tiles(a, other.features, i / 2 + 1, false);
        if (estimated_time(p.device, a, proposed, other.features) <
            estimated_time(p.device, a, plan, chosen->features)) {
            plan = proposed;
            chosen = &other;
        }
    }
    frk_matrix inputs = {a.in.data + a.first_row * a.in.stride, a.row_count, a.in.width};
    plan.inputs = map_matrices(p, inputs, a.in.stride, 1, 0, wide_rows);
    for (int32_t s = 0; s < a.segment_count; s++) {
        plan.weights[s] = map_matrices(p, a.segments[s].weight, a.in.width * sizeof(uint16_t), 1, 0,
                                       chosen->features / 2);
    }
    int epilogue = plan.leaves_partials         ? 0
                   : a.epilogue == FRK_RESIDUAL ? 1
                   : a.epilogue == FRK_HEADS    ? 2
                                                : 0;
    int32_t clusters = std::max(p.device->properties.multiProcessorCount / plan.cluster_blocks, 1);
    a.partial_type = plan.splits > 1 ? FR_FLOAT32 : a.partial_type;
    p.launch_in_clusters(plan.cluster_blocks, chosen->kernels[epilogue],
                         std::min(plan.jobs(), clusters) * plan.cluster_blocks, specialised_threads,
                         chosen->shared_bytes, a, plan);
    a.splits = plan.splits;
    a.steps_per_block = 0;
    return !plan.leaves_partials;
}
