// Choosing experts: one block for each row, in which each expert counts those that beat it.
#include "experts.cuh"

namespace {

constexpr int threads = 128;

__global__ __launch_bounds__(threads) void route_kernel(view in, bool renormalise,
                                                        const float *expert_scales, view out) {
    __shared__ uint64_t ranks[FRK_MAX_EXPERTS];
    __shared__ float scores[FRK_MAX_EXPERTS];
    __shared__ int32_t ids[FRK_MAX_CHOSEN_EXPERTS];
    let_next_kernel_start();
    if (blockIdx.x == 0 && threadIdx.x == 0) {
        prefetch_to_l2(expert_scales, in.width * sizeof(float));
    }
    wait_for_earlier_kernels();
    int32_t chosen = out.width / 2;
    for (int32_t e = threadIdx.x; e < in.width; e += threads) {
        scores[e] = frk_load(in.row(blockIdx.x), in.type, e);
        ranks[e] = frk_expert_rank(scores[e], e);
    }
    __syncthreads();
    // No two ranks are equal, whatever the scores, so every id is written once.
    for (int32_t e = threadIdx.x; e < in.width; e += threads) {
        uint64_t rank = ranks[e];
        int32_t better = 0;
#pragma unroll 8
        for (int32_t other = 0; other < in.width; other++) {
            better += ranks[other] > rank;
        }
        if (better < chosen) {
            ids[better] = e;
        }
    }
    __syncthreads();
    if (threadIdx.x >= 32) {
        return;
    }
    static_assert(FRK_MAX_CHOSEN_EXPERTS <= 32, "a lane takes one choice");
    int lane = threadIdx.x;
    float top = scores[ids[0]];
    float total = 0;
    for (int32_t e = lane; e < in.width; e += 32) {
        total += expf(scores[e] - top);
    }
    total = warp_reduce(total, add());
    float share = lane < chosen ? expf(scores[ids[lane]] - top) : 0;
    float kept = warp_reduce(share, add());
    if (lane < chosen) {
        float weight = share / (renormalise && !isnan(total) ? kept : total);
        float *to = reinterpret_cast<float *>(out.row(blockIdx.x));
        to[lane] = (float)ids[lane];
        to[chosen + lane] = expert_scales ? weight * expert_scales[ids[lane]] : weight;
    }
}

} // namespace

void enqueue_route(pass &p, const frk_route &op) {
    p.launch(route_kernel, p.rows(), threads, 0, p.resolve(op.scores), op.renormalise,
             op.expert_scales, p.resolve(op.out));
}
