// Changing a value on shadow rows from their base rows. A block takes one window of rows and one
// tile of features, as a product's epilogue does, so it can redo their hand-over to the next.
#include "linear_epilogue.cuh"

namespace {

struct cross_arguments {
    view value;
    const int32_t *bases;
    int32_t first_window;
    int32_t row_count;
    handover next;
    delta_arguments deltas;
};

constexpr int turns_together = 5;
constexpr int shared_floats = 10 << 10; // the sums, or a job's scratch and operands
static_assert(shared_floats >= sum_capacity);
constexpr int sum_stride = tile_features + sum_padding;

__global__ __launch_bounds__(linear_threads,
                             2) void cross_kernel(const __grid_constant__ cross_arguments a) {
    __shared__ __align__(16) float sums[shared_floats];
    __shared__ int32_t bases[delta_window];
    __shared__ delta_plan plan;
    let_next_kernel_start();
    const delta_arguments &d = a.deltas;
    int32_t tile = (int32_t)blockIdx.x - d.spare_blocks;
    if (tile < 0) {
        idle_memory room = {reinterpret_cast<char *>(sums + down_scratch_floats),
                            (shared_floats - down_scratch_floats) * sizeof(float)};
        return run_spare_block<float, turns_together>(d, plan.job, sums, room);
    }

    int32_t first_row = (a.first_window + blockIdx.y) * delta_window;
    int32_t row_count = min(delta_window, a.row_count - first_row);
    if (threadIdx.x < row_count) {
        bases[threadIdx.x] = a.bases[first_row + threadIdx.x];
    }
    __syncthreads();
    bool adds = d.progress && plan_deltas(d, first_row, plan);
    if (adds) {
        claim_job(d, plan.job);
    }
    int32_t offset = threadIdx.x % 32 * 4;
    int32_t feature = tile * tile_features + offset;
    int32_t count = a.value.width - feature;
    float4 next_gain =
        a.next.gain ? load_four(a.next.gain, FR_FLOAT32, feature, count) : float4{1, 1, 1, 1};
    wait_for_earlier_kernels();
    if (d.progress && !adds) {
        return;
    }
    if (adds) {
        run_jobs<float, turns_together>(d, plan.job, sums);
    }

    auto for_each_shadow = [&](auto visit) {
        for (int32_t r = threadIdx.x / 32; r < row_count; r += linear_threads / 32) {
            if (bases[r] >= 0) {
                visit(r, *reinterpret_cast<float4 *>(sums + r * sum_stride + offset));
            }
        }
    };
    for_each_shadow([&](int32_t r, float4 &quad) {
        quad = load_four(a.value.row(adds ? first_row + r : bases[r]), FR_FLOAT32, feature, count);
    });
    if (adds) {
        await_jobs(d, plan);
        __syncthreads();
        add_deltas<32>(d, plan, {sums, sum_stride, first_row, row_count, tile_features},
                       [&](int32_t at) {
                           return feature_place{0, tile * tile_features + at};
                       });
    }
    for_each_shadow([&](int32_t r, float4 &quad) {
        store_four(a.value.row(first_row + r), FR_FLOAT32, feature, count, quad);
        if (a.next.input) {
            hand_over_quad(a.next, first_row + r, a.value.width, feature, quad, next_gain);
        }
    });
}

} // namespace

// So that it can share a multiprocessor with the products on either side of it.
cudaError_t configure_cross_kernels(const frk_device *device) {
    cudaError_t result = allow_shared(cross_kernel, 0);
    return result == cudaSuccess ? configure_cluster_cross_kernel(device) : result;
}

void enqueue_cross(pass &p, int32_t op_index) {
    if (p.data.kind != shadowed_step || !p.has_adapted_rows()) {
        return;
    }
    const frk_cross &op = p.device->program->ops[op_index].cross;
    if (try_cluster_cross(p, op, handover_from(p, op_index))) {
        return;
    }
    cross_arguments a = {p.resolve(op.value), p.data.adapted[p.set].bases,
                         p.device->first_adapted_rows[p.set] / delta_window, p.rows(),
                         handover_from(p, op_index)};
    int32_t windows = divide_up(p.rows(), delta_window) - a.first_window;
    if (op.site != 0) {
        delta_arguments &d = a.deltas = deltas_of(p, op_index, a.value, 1);
        d.spare_blocks = divide_up(d.spare_blocks, windows);
        d.in.gather = a.bases;
        d.on_tensor_cores = d.lowered_type == FR_BFLOAT16 && d.in.width % 8 == 0 &&
                            starts_on_16_bytes(d.in.data) && d.in.stride % 16 == 0;
        d.shadows_only = true;
        d.sites[0] = op.site;
        d.outputs[0] = d.in.width;
    }
    dim3 grid(a.deltas.spare_blocks + divide_up(a.value.width, tile_features), windows);
    p.launch(cross_kernel, grid, linear_threads, 0, a);
}
