/* Arithmetic on single numbers that both backends and the loader must agree on. */
#ifndef FERRULE_KERNELS_SCALAR_H
#define FERRULE_KERNELS_SCALAR_H

#include <ferrule/base.h>
#include <ferrule/plugin/functions.h>
#include <math.h>
#include <string.h>

#ifdef __CUDACC__
#define FRK_INLINE static inline __host__ __device__
#else
#define FRK_INLINE static inline
#endif

FRK_INLINE size_t frk_type_size(fr_dtype type) { return type == FR_FLOAT32 ? 4 : 2; }

FRK_INLINE size_t frk_round_up(size_t value, size_t multiple) {
    return (value + multiple - 1) / multiple * multiple;
}

FRK_INLINE uint32_t frk_float_bits(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

FRK_INLINE float frk_bits_float(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

FRK_INLINE float frk_from_bfloat16(uint16_t bits) { return frk_bits_float((uint32_t)bits << 16); }

/* Rounds to nearest even. */
FRK_INLINE uint16_t frk_to_bfloat16(float value) {
    uint32_t bits = frk_float_bits(value);
    if ((bits & 0x7FFFFFFFU) > 0x7F800000U) {
        return (uint16_t)(bits >> 16 | 0x40U);
    }
    return (uint16_t)((bits + 0x7FFFU + (bits >> 16 & 1U)) >> 16);
}

FRK_INLINE float frk_from_float16(uint16_t bits) {
#ifdef __CUDA_ARCH__
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
#else
    uint32_t sign = (uint32_t)(bits & 0x8000U) << 16;
    uint32_t rest = bits & 0x7FFFU;
    if (rest < 0x400U) {
        return frk_bits_float(sign | frk_float_bits((float)rest * 0x1p-24F));
    }
    uint32_t exponent_shift = rest >= 0x7C00U ? 224U : 112U;
    return frk_bits_float(sign | ((rest << 13) + (exponent_shift << 23)));
#endif
}

/* Rounds to nearest even. */
FRK_INLINE uint16_t frk_to_float16(float value) {
    uint32_t sign = frk_float_bits(value) >> 16 & 0x8000U;
    uint32_t rest = frk_float_bits(value) & 0x7FFFFFFFU;
    if (rest >= 0x47800000U) {
        return (uint16_t)(sign | (rest > 0x7F800000U ? 0x7E00U : 0x7C00U));
    }
    if (rest < 0x38800000U) {
        /* Adding 0.5 leaves the subnormal's rounded mantissa in the low bits. */
        return (uint16_t)(sign | (frk_float_bits(frk_bits_float(rest) + 0.5F) - 0x3F000000U));
    }
    return (uint16_t)(sign | (rest - (112U << 23) + 0xFFFU + (rest >> 13 & 1U)) >> 13);
}

FRK_INLINE float frk_load(const void *data, fr_dtype type, size_t index) {
    if (type == FR_FLOAT32) {
        return ((const float *)data)[index];
    }
    uint16_t bits = ((const uint16_t *)data)[index];
    return type == FR_BFLOAT16 ? frk_from_bfloat16(bits) : frk_from_float16(bits);
}

FRK_INLINE void frk_store(void *data, fr_dtype type, size_t index, float value) {
    if (type == FR_FLOAT32) {
        ((float *)data)[index] = value;
    } else {
        ((uint16_t *)data)[index] =
            type == FR_BFLOAT16 ? frk_to_bfloat16(value) : frk_to_float16(value);
    }
}

FRK_INLINE float frk_apply_unary(fr_unary_function function, float x, float parameter) {
    switch (function) {
    case FR_SILU:
        return x / (1.0F + expf(-x));
    case FR_GELU:
        return 0.5F * x * (1.0F + erff(x * 0.70710678F));
    case FR_GELU_TANH:
        return 0.5F * x * (1.0F + tanhf(0.79788456F * (x + 0.044715F * x * x * x)));
    case FR_RELU:
        return x < 0.0F ? 0.0F : x;
    case FR_RELU_SQUARED:
        return x < 0.0F ? 0.0F : x * x;
    case FR_SIGMOID:
        return 1.0F / (1.0F + expf(-x));
    case FR_TANH:
        return tanhf(x);
    case FR_EXP:
        return expf(x);
    case FR_SOFTPLUS:
        return x > 20.0F ? x : log1pf(expf(x));
    case FR_RSQRT:
        return 1.0F / sqrtf(x);
    case FR_SCALE:
        return x * parameter;
    case FR_SHIFT:
        return x + parameter;
    case FR_SOFT_CAP:
        return parameter * tanhf(x / parameter);
    default:
        return x;
    }
}

FRK_INLINE float frk_apply_binary(fr_binary_function function, float left, float right) {
    switch (function) {
    case FR_ADD:
        return left + right;
    case FR_SUBTRACT:
        return left - right;
    case FR_MULTIPLY:
        return left * right;
    default:
        return left / right;
    }
}

/* A bijection in which every input bit affects every output bit (SplitMix64's constants). */
FRK_INLINE uint64_t frk_mix(uint64_t x) {
    x += 0x9E3779B97F4A7C15ULL;
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9ULL;
    x = (x ^ x >> 27) * 0x94D049BB133111EBULL;
    return x ^ x >> 31;
}

/* Uniform in [-1, 1), so that dummy weights are the same on every device. */
FRK_INLINE float frk_random_weight(uint64_t seed, uint64_t index) {
    return (float)(frk_mix(seed + index) >> 40) * 0x1p-23F - 1.0F;
}

#endif
