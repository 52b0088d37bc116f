// Choosing a row's experts, by one block, in which each expert counts those that beat it.
#ifndef FERRULE_CUDA_ROUTE_CUH
#define FERRULE_CUDA_ROUTE_CUH

#include "experts.cuh"

struct route_arguments {
    view in, out;
    frk_route rule;
};

// Leaves a rank of 0, which no expert has, in the groups that are not kept. A warp takes a group.
template <int threads>
__device__ void drop_groups(const frk_route &rule, const float *merits, uint64_t *ranks) {
    __shared__ uint64_t of_group[FRK_MAX_EXPERT_GROUPS];
    int32_t size = rule.scores.width / rule.groups;
    auto best_except = [&](int32_t group, uint64_t excepted) {
        unsigned long long best = 0;
        for (int32_t e = group * size + threadIdx.x % 32; e < (group + 1) * size; e += 32) {
            best = ranks[e] > best && ranks[e] != excepted ? ranks[e] : best;
        }
        return warp_reduce(best, larger());
    };
    for (int32_t group = threadIdx.x / 32; group < rule.groups; group += threads / 32) {
        uint64_t first = best_except(group, 0);
        uint64_t second = best_except(group, first);
        if (threadIdx.x % 32 == 0) {
            of_group[group] =
                frk_expert_rank(merits[~(uint32_t)first] + merits[~(uint32_t)second], group);
        }
    }
    __syncthreads();
    for (int32_t e = threadIdx.x; e < rule.scores.width; e += threads) {
        int32_t better = 0;
        for (int32_t other = 0; other < rule.groups; other++) {
            better += of_group[other] > of_group[e / size];
        }
        ranks[e] = better < rule.kept_groups ? ranks[e] : 0;
    }
    __syncthreads();
}

// Waits for earlier kernels. Each of the first threads returns one choice, and the others -1.
template <int threads>
__device__ int32_t route_row(const route_arguments &a) {
    __shared__ uint64_t ranks[FRK_MAX_EXPERTS];
    __shared__ float scores[FRK_MAX_EXPERTS]; // after the sigmoid, if there is one
    __shared__ float merits[FRK_MAX_EXPERTS];
    __shared__ int32_t ids[FRK_MAX_CHOSEN_EXPERTS];
    const frk_route &rule = a.rule;
    int32_t count = a.in.width;
    if (blockIdx.x == 0 && threadIdx.x == 0) {
        prefetch_to_l2(rule.expert_scales, count * sizeof(float));
    }
    for (int32_t e = threadIdx.x; e < count; e += threads) {
        merits[e] = rule.choice_bias ? rule.choice_bias[e] : 0;
    }
    wait_for_earlier_kernels();
    int32_t chosen = a.out.width / 2;
    for (int32_t e = threadIdx.x; e < count; e += threads) {
        float score = frk_load(a.in.row(blockIdx.x), a.in.type, e);
        scores[e] = rule.sigmoid ? frk_apply_unary(FR_SIGMOID, score, 0) : score;
        merits[e] += scores[e];
        ranks[e] = frk_expert_rank(merits[e], e);
    }
    __syncthreads();
    if (rule.groups) {
        drop_groups<threads>(rule, merits, ranks);
    }
    // No two ranks of kept experts are equal, whatever the scores, so every id is written once.
    for (int32_t e = threadIdx.x; e < count; e += threads) {
        uint64_t rank = ranks[e];
        int32_t better = 0;
#pragma unroll 8
        for (int32_t other = 0; other < count; other++) {
            better += ranks[other] > rank;
        }
        if (better < chosen) {
            ids[better] = e;
        }
    }
    __syncthreads();
    if (threadIdx.x >= 32) {
        return -1;
    }
    static_assert(FRK_MAX_CHOSEN_EXPERTS <= 32, "a lane takes one choice");
    int lane = threadIdx.x;
    float top = scores[ids[0]];
    auto share_of = [&](int32_t e) { return rule.sigmoid ? scores[e] : expf(scores[e] - top); };
    float total = 0;
    for (int32_t e = lane; e < count; e += 32) {
        total += share_of(e);
    }
    total = warp_reduce(total, add());
    float share = lane < chosen ? share_of(ids[lane]) : 0;
    float kept = warp_reduce(share, add()) + (rule.sigmoid ? FRK_LEAST_SIGMOID_TOTAL : 0);
    if (lane < chosen) {
        float weight = share / (isnan(total)       ? total
                                : rule.renormalise ? kept
                                : rule.sigmoid     ? 1
                                                   : total);
        weight *= rule.expert_scales ? rule.expert_scales[ids[lane]] : 1;
        float *to = reinterpret_cast<float *>(a.out.row(blockIdx.x));
        to[lane] = (float)ids[lane];
        to[chosen + lane] = rule.factor != 0 ? weight * rule.factor : weight;
    }
    return lane < chosen ? ids[lane] : -1;
}

#endif
