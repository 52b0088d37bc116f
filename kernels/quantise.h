/* Making packed rows from plain ones. Q8_0 and Q4_0 get the codes of GGUF's reference. A NaN
 * or an infinity makes its unit, or in FP8 its row, decode to NaN. */
#ifndef FERRULE_KERNELS_QUANTISE_H
#define FERRULE_KERNELS_QUANTISE_H

#include "formats.h"

#define FRK_LARGEST_E4M3 448.0F

/* Clamps, and rounds to nearest even. */
FRK_INLINE uint8_t frk_to_e4m3(float value) {
    uint32_t sign = frk_float_bits(value) >> 24 & 0x80U;
    float size = fabsf(value);
    if (!(size <= FRK_LARGEST_E4M3)) {
        return (uint8_t)(sign | (size > 0 ? 0x7EU : 0x7FU));
    }
    if (size < 0x1p-6F) {
        /* The sum's last place is the step between subnormals. */
        return (uint8_t)(sign | (frk_float_bits(size + 0x1p14F) & 15U));
    }
    uint32_t bits = frk_float_bits(size) - (120U << 23);
    return (uint8_t)(sign | (bits + 0x7FFFFU + (bits >> 20 & 1U)) >> 20);
}

/* The earlier of two that are equally far from zero, and a NaN before any number. */
FRK_INLINE float frk_farther(float earlier, float later) {
    return fabsf(later) > fabsf(earlier) || later != later ? later : earlier;
}

FRK_INLINE float frk_farthest(const float values[FRK_UNIT]) {
    float farthest = values[0];
    for (int i = 1; i < FRK_UNIT; i++) {
        farthest = frk_farther(farthest, values[i]);
    }
    return farthest;
}

/* A NaN becomes the least. */
FRK_INLINE int frk_clamped(float value, float least, float most) {
    return (int)(value >= least ? (value <= most ? value : most) : least);
}

/* For FRK_Q8_0, FRK_Q4_0 and FRK_FP8_ROW. Only the last reads the farthest value of the row. */
FRK_INLINE void frk_quantise_unit(frk_format format, const float values[FRK_UNIT],
                                  float farthest_in_row, frk_unit *unit) {
    if (format == FRK_FP8_ROW) {
        float factor = fabsf(farthest_in_row) / FRK_LARGEST_E4M3;
        factor = factor < 0x1p-126F ? 0x1p-126F : factor;
        unit->scales = 0;
        unit->factor = frk_float_bits(factor);
        for (int i = 0; i < FRK_UNIT; i++) {
            unit->codes[i] = frk_to_e4m3(values[i] / factor);
        }
        return;
    }
    float farthest = frk_farthest(values);
    float scale = format == FRK_Q8_0 ? fabsf(farthest) / 127.0F : farthest / -8.0F;
    float inverse = scale == 0 ? 0 : 1.0F / scale;
    unit->scales = frk_to_float16(fabsf(scale) < INFINITY ? scale : NAN);
    unit->factor = 0;
    for (int i = 0; i < FRK_UNIT; i++) {
        float scaled = values[i] * inverse;
        /* Just under a half, so that truncating rounds to nearest, and ties away from zero. */
        float rounded = scaled + copysignf(0.49999997F, scaled);
        unit->codes[i] = (uint8_t)(format == FRK_Q8_0 ? frk_clamped(rounded, -127, 127)
                                                      : frk_clamped(scaled + 8.5F, 0, 15));
    }
}

FRK_INLINE void frk_put_bytes(uint8_t *to, uint32_t value, int count) {
    for (int i = 0; i < count; i++) {
        to[i] = (uint8_t)(value >> 8 * i);
    }
}

/* In any packed format. The first unit of those that share a factor writes it. */
FRK_INLINE void frk_write_planar_unit(frk_format format, uint8_t *row, int32_t columns,
                                      int32_t index, const frk_unit *unit) {
    frk_packing packing = frk_packing_of(format);
    frk_planes at = frk_planes_of(format, columns);
    if (packing.units_per_factor && index % packing.units_per_factor == 0) {
        frk_put_bytes(row + (size_t)(index / packing.units_per_factor) * 4, unit->factor, 4);
    }
    if (packing.has_scales) {
        frk_put_bytes(row + (at.scales + 2 * index), unit->scales, 2);
    }
    if (packing.code_bits == 8) {
        memcpy(row + (at.codes + index * FRK_UNIT), unit->codes, FRK_UNIT);
        return;
    }
    int high_bits = packing.code_bits - 4;
    uint32_t nibbles[4] = {0};
    uint32_t high[2] = {0};
    for (int i = 0; i < FRK_UNIT; i++) {
        int field = frk_field_of(i, high_bits);
        nibbles[i / 8] |= (unit->codes[i] & 15U) << frk_nibble_of(format, i) % 32;
        high[field / 32] |= (uint32_t)(unit->codes[i] >> 4) << field % 32;
    }
    for (int i = 0; i < 4; i++) {
        frk_put_bytes(row + (at.codes + index * 16 + 4 * i), nibbles[i], 4);
    }
    for (int i = 0; i < high_bits; i++) {
        frk_put_bytes(row + (at.high_bits + (index * high_bits + i) * 4), high[i], 4);
    }
}

#endif
