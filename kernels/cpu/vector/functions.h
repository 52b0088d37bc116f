/* Functions of each element. The last elements of an array go through the same vector code as the
 * others, so a result does not depend on where the array was cut. */
#ifndef FERRULE_CPU_VECTOR_FUNCTIONS_H
#define FERRULE_CPU_VECTOR_FUNCTIONS_H

#include "lanes.h"

/* exp(x) = power * (1 + rest), where power is a power of two. */
typedef struct exponential {
    vec power;
    vec rest;
} exponential;

/* For x from -87 to 88, where the power is a normal number. */
INLINE exponential split_exponential(vec x) {
    /* Adding this rounds to an integer n, and leaves n + 127 in the low bits. */
    const vec rounder = vec_splat(0x1.8p23F + 127.0F);
    vec biased = vec_multiply_add(x, vec_splat((float)M_LOG2E), rounder);
    vec n = biased - rounder;
    /* ln 2 in two parts, of which the first is short enough for its product to be exact. */
    const double ln2_high = 0x1.62ep-1;
    vec r = vec_multiply_add(n, vec_splat((float)-ln2_high), x);
    r = vec_multiply_add(n, vec_splat((float)(ln2_high - M_LN2)), r);
    /* Taylor's series. With |r| <= ln(2) / 2, the next term is below a tenth of an ulp. */
    const float factorials[] = {720.0F, 120.0F, 24.0F, 6.0F, 2.0F};
    vec series = vec_splat(1.0F / 5040.0F);
    UNROLL for (size_t i = 0; i < sizeof factorials / sizeof *factorials; i++) {
        series = vec_multiply_add(series, r, vec_splat(1.0F / factorials[i]));
    }
    return (exponential){(vec)((vec_bits)biased << 23), vec_multiply_add(series, r * r, r)};
}

/* For x up to 88. Zero below -87, since subnormal numbers are slow. */
INLINE vec vec_exp(vec x) {
    exponential parts = split_exponential(x);
    vec value = vec_multiply_add(parts.power, parts.rest, parts.power);
    return VEC_SELECT(x < -87.0F, vec_splat(0.0F), value);
}

/* numerator * sigmoid(x) */
INLINE vec vec_times_sigmoid(vec numerator, vec x) {
    return numerator / VEC_SELECT(x < -88.0F, vec_splat(INFINITY), 1.0F + vec_exp(-x));
}

/* Through exp(2|x|) - 1, formed without cancellation, so that small arguments stay accurate. */
INLINE vec vec_tanh(vec x) {
    vec_bits sign = (vec_bits)x & 0x80000000U;
    vec size = (vec)((vec_bits)x ^ sign);
    size = VEC_SELECT(size > 10.0F, vec_splat(10.0F), size);
    exponential parts = split_exponential(size + size);
    vec growth = vec_multiply_add(parts.power, parts.rest, parts.power - 1.0F);
    return (vec)((vec_bits)(growth / (growth + 2.0F)) | sign);
}

/* x times the normal distribution's share below x. The tail is formula 7.1.26 of Abramowitz and
 * Stegun, which is within 1e-7. */
INLINE vec vec_gelu(vec x) {
    const float terms[] = {-1.453152027F, 1.421413741F, -0.284496736F, 0.254829592F};
    vec size = (vec)((vec_bits)x & 0x7FFFFFFFU);
    vec t =
        1.0F / vec_multiply_add(size, vec_splat(0.3275911F * (float)M_SQRT1_2), vec_splat(1.0F));
    vec series = vec_splat(1.061405429F);
    UNROLL for (size_t i = 0; i < sizeof terms / sizeof *terms; i++) {
        series = vec_multiply_add(series, t, vec_splat(terms[i]));
    }
    vec tail = 0.5F * t * series * vec_exp(-0.5F * x * x);
    return x * VEC_SELECT(x < 0.0F, tail, 1.0F - tail);
}

INLINE vec vec_apply(vec x, fr_unary_function function, float parameter) {
    switch (function) {
    case FR_SILU:
        return vec_times_sigmoid(x, x);
    case FR_GELU:
        return vec_gelu(x);
    case FR_GELU_TANH: /* (1 + tanh(u)) / 2 is sigmoid(2u) */
        return vec_times_sigmoid(x, 2.0F * 0.79788456F * (x + 0.044715F * x * x * x));
    case FR_SIGMOID:
        return vec_times_sigmoid(vec_splat(1.0F), x);
    case FR_TANH:
        return vec_tanh(x);
    case FR_SOFT_CAP:
        return parameter * vec_tanh(x / parameter);
    case FR_RELU:
        return VEC_SELECT(x < 0.0F, vec_splat(0.0F), x);
    case FR_RELU_SQUARED:
        return VEC_SELECT(x < 0.0F, vec_splat(0.0F), x * x);
    case FR_SCALE:
        return x * parameter;
    case FR_SHIFT:
        return x + parameter;
    default:
        UNROLL for (int lane = 0; lane < LANES; lane++) {
            x[lane] = frk_apply_unary(function, x[lane], parameter);
        }
        return x;
    }
}

static void apply(float *out, const float *in, size_t count, fr_unary_function function,
                  float parameter) {
    if (function == FR_IDENTITY) {
        memmove(out, in, count * sizeof *out);
        return;
    }
    size_t i = 0;
    for (; i + LANES <= count; i += LANES) {
        vec_store(out + i, vec_apply(vec_load(in + i), function, parameter));
    }
    if (i < count) {
        vec last = vec_load_part(in + i, count - i, 1.0F);
        vec_store_part(out + i, count - i, vec_apply(last, function, parameter));
    }
}

static void scale(float *out, const float *in, size_t count, float factor, const float *gain) {
    size_t i = 0;
    for (; i + LANES <= count; i += LANES) {
        vec scaled = vec_load(in + i) * factor;
        vec_store(out + i, gain ? scaled * vec_load(gain + i) : scaled);
    }
    ROLLED for (; i < count; i++) { out[i] = gain ? in[i] * factor * gain[i] : in[i] * factor; }
}

static void add(float *out, const float *in, size_t count, float factor, const float *terms) {
    size_t i = 0;
    for (; i + LANES <= count; i += LANES) {
        vec_store(out + i, vec_load(in + i) + factor * vec_load(terms + i));
    }
    ROLLED for (; i < count; i++) { out[i] = in[i] + factor * terms[i]; }
}

static float exponentiate(float *out, const float *in, size_t count, float top) {
    vec sums = vec_splat(0.0F);
    size_t i = 0;
    for (; i + LANES <= count; i += LANES) {
        vec value = vec_exp(vec_load(in + i) - top);
        vec_store(out + i, value);
        sums += value;
    }
    if (i < count) {
        vec value = vec_exp(vec_load_part(in + i, count - i, -INFINITY) - top);
        vec_store_part(out + i, count - i, value);
        sums += value;
    }
    return vec_sum(sums);
}

static float maximum(const float *values, size_t count) {
    /* The last vector may overlap the one before, which a maximum does not mind. */
    vec tops =
        count < LANES ? vec_load_part(values, count, -INFINITY) : vec_load(values + count - LANES);
    vec_bits unordered = vec_is_nan(tops);
    for (size_t i = 0; i + LANES < count; i += LANES) {
        vec next = vec_load(values + i);
        unordered |= vec_is_nan(next);
        tops = vec_max(tops, next);
    }
    float top = -INFINITY;
    uint32_t any_unordered = 0;
    UNROLL for (int lane = 0; lane < LANES; lane++) {
        top = tops[lane] > top ? tops[lane] : top;
        any_unordered |= unordered[lane];
    }
    return any_unordered ? NAN : top;
}

#endif
