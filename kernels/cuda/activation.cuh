// A product's activation, with quick forms of the usual ones.
#ifndef FERRULE_CUDA_ACTIVATION_CUH
#define FERRULE_CUDA_ACTIVATION_CUH

#include "primitives.cuh"

template <int count>
__device__ __forceinline__ void activate_all(fr_unary_function function, float4 (&quads)[count]) {
    auto apply = [&](auto each) {
#pragma unroll
        for (float4 &y : quads) {
            y = {each(y.x), each(y.y), each(y.z), each(y.w)};
        }
    };
    auto times_sigmoid = [](float x, float u) { return __fdividef(x, 1 + __expf(fminf(-u, 80))); };
    if (function == FR_SILU) {
        apply([&](float x) { return times_sigmoid(x, x); });
    } else if (function == FR_GELU_TANH) { // (1 + tanh(u)) / 2 is sigmoid(2u)
        apply([&](float x) {
            return times_sigmoid(x, x * fmaf(x * x, 2 * 0.79788456F * 0.044715F, 2 * 0.79788456F));
        });
    } else if (function == FR_GELU) {
        apply([](float x) { return frk_apply_unary(FR_GELU, x, 0); });
    } else if (function == FR_RELU_SQUARED) {
        apply([](float x) { return frk_apply_unary(FR_RELU_SQUARED, x, 0); });
    } else if (function != FR_IDENTITY) {
#pragma unroll
        for (float4 &y : quads) {
#pragma unroll 1
            for (int i = 0; i < 4; i++) {
                y = {y.y, y.z, y.w, frk_apply_unary(function, y.x, 0)};
            }
        }
    }
}

__device__ inline float4 activate(fr_unary_function function, float4 y) {
    float4 quads[] = {y};
    activate_all(function, quads);
    return quads[0];
}

#endif
