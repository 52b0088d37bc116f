// Adding up a product's splits inside a cluster, on sm_90.
#ifndef FERRULE_CUDA_CLUSTER_SUMS_CUH
#define FERRULE_CUDA_CLUSTER_SUMS_CUH

#include "linear_epilogue.cuh"
#include "warpgroup.cuh"

constexpr int most_cluster_blocks = 8;

#define SEND(type, values, ...)                                                                    \
    asm volatile("{ .reg .b32 to, arrived; mapa.shared::cluster.u32 to, %1, %0;"                   \
                 "mapa.shared::cluster.u32 arrived, %2, %0;"                                       \
                 "st.async.shared::cluster.mbarrier::complete_tx::bytes" type " [to], " values     \
                 ", [arrived]; }" ::"r"(block),                                                    \
                 "r"(to), "r"(arrived.address), __VA_ARGS__                                        \
                 : "memory")

// Both addresses count as those of that block, whose barrier expects the bytes.
__device__ inline void send_to_block(int block, uint32_t to, float value, shared_barrier arrived) {
    SEND(".f32", "%3", "f"(value));
}

__device__ inline void send_to_block(int block, uint32_t to, float4 v, shared_barrier arrived) {
    SEND(".v4.f32", "{%3, %4, %5, %6}", "f"(v.x), "f"(v.y), "f"(v.z), "f"(v.w));
}

#undef SEND

// Of sums[split][rows][unit_features + sum_padding], in order and into the first.
__device__ inline void add_splits(const linear_arguments &a, float *sums, int32_t rows) {
    auto quads = reinterpret_cast<float4 *>(sums);
    int32_t split_quads = rows * (a.unit_features + sum_padding) / 4;
    for (int32_t i = threadIdx.x; i < split_quads; i += linear_threads) {
        float4 total = quads[i];
#pragma unroll
        for (int split = 1; split < most_cluster_blocks; split++) {
            total = split < a.splits ? total + quads[split * split_quads + i] : total;
        }
        quads[i] = total;
    }
}

#endif
