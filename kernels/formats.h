/* The formats of a matrix's rows, and what their bytes mean.
 *
 * A packed row holds all its own scales, so any run of rows is a matrix. It is a sequence of units
 * of 32 columns. GGUF's formats are stored in GGUF's blocks. The others are stored in planes, which
 * a backend may use for every format. */
#ifndef FERRULE_KERNELS_FORMATS_H
#define FERRULE_KERNELS_FORMATS_H

#include "scalar.h"

#include <stdbool.h>

/* An fr_dtype, or one of these packed formats. */
typedef int32_t frk_format;
enum {
    FRK_Q8_0 = FR_BFLOAT16 + 1,
    FRK_Q4_0,
    FRK_Q4_1,
    FRK_Q5_0,
    FRK_Q5_1,
    FRK_IQ4_NL,
    FRK_Q4_K,
    FRK_Q5_K,
    FRK_Q6_K,
    FRK_IQ4_XS,
    FRK_FP8_ROW,   /* E4M3 codes, and a float32 factor for the row */
    FRK_FP8_BLOCK, /* the same, with a factor for each 128 columns */
    FRK_NVFP4,     /* E2M1 codes, an E4M3 scale for each 16 columns, and a factor for the row */
    FRK_FORMAT_COUNT,
};

#define FRK_UNIT 32
#define FRK_FP8_BLOCK_COLUMNS 128

FRK_INLINE bool frk_is_packed(frk_format format) { return format > FR_BFLOAT16; }

FRK_INLINE bool frk_is_in_blocks(frk_format format) {
    return frk_is_packed(format) && format < FRK_FP8_ROW;
}

FRK_INLINE bool frk_is_in_planes(frk_format format) { return format >= FRK_FP8_ROW; }

FRK_INLINE bool frk_is_fp8(frk_format format) {
    return format == FRK_FP8_ROW || format == FRK_FP8_BLOCK;
}

typedef struct frk_packing {
    int32_t code_bits;
    int32_t code_bias;        /* is subtracted from a code that is an unsigned number */
    int32_t units_per_factor; /* 0 for no factors */
    bool has_scales;
    int32_t block_columns; /* a row is whole blocks */
    int32_t block_bytes;   /* 0 for a format that is stored in planes */
} frk_packing;

FRK_INLINE frk_packing frk_packing_of(frk_format format) {
    enum { ROW = 1 << 24 };
    /* clang-format off */
    switch (format) {
    case FRK_Q8_0:      { frk_packing p = {8,  0,   0, true,   32,  34}; return p; }
    case FRK_Q4_0:      { frk_packing p = {4,  8,   0, true,   32,  18}; return p; }
    case FRK_Q4_1:      { frk_packing p = {4,  0,   1, false,  32,  20}; return p; }
    case FRK_Q5_0:      { frk_packing p = {5, 16,   0, true,   32,  22}; return p; }
    case FRK_Q5_1:      { frk_packing p = {5,  0,   1, false,  32,  24}; return p; }
    case FRK_IQ4_NL:    { frk_packing p = {4,  0,   0, true,   32,  18}; return p; }
    case FRK_Q4_K:      { frk_packing p = {4,  0,   8, true,  256, 144}; return p; }
    case FRK_Q5_K:      { frk_packing p = {5,  0,   8, true,  256, 176}; return p; }
    case FRK_Q6_K:      { frk_packing p = {6, 32,   8, true,  256, 210}; return p; }
    case FRK_IQ4_XS:    { frk_packing p = {4,  0,   8, true,  256, 136}; return p; }
    case FRK_FP8_ROW:   { frk_packing p = {8,  0, ROW, false,   1,   0}; return p; }
    case FRK_FP8_BLOCK: { frk_packing p = {8,  0,   4, false,   1,   0}; return p; }
    default:            { frk_packing p = {4,  0, ROW, true,   16,   0}; return p; }
    }
    /* clang-format on */
}

/* Where each plane starts in a row, in bytes and on a multiple of 16. The factors come first, with
 * four bytes each. A unit has two bytes of scales, and a word for each bit of its codes past the
 * fourth unless they are whole bytes. frk_nibble_of and frk_field_of give the order of both. The
 * last unit's spare codes and scales are zero. */
typedef struct frk_planes {
    int32_t scales;
    int32_t high_bits;
    int32_t codes;
    int32_t end;
} frk_planes;

FRK_INLINE int32_t frk_unit_count(int32_t columns) { return (columns + FRK_UNIT - 1) / FRK_UNIT; }

FRK_INLINE int32_t frk_factor_count(frk_format format, int32_t columns) {
    int32_t units = frk_packing_of(format).units_per_factor;
    return units ? (frk_unit_count(columns) + units - 1) / units : 0;
}

FRK_INLINE frk_planes frk_planes_of(frk_format format, int32_t columns) {
    frk_packing packing = frk_packing_of(format);
    int32_t units = frk_unit_count(columns);
    frk_planes at;
    at.scales = (frk_factor_count(format, columns) * 4 + 15) / 16 * 16;
    at.high_bits = at.scales + (packing.has_scales ? (units * 2 + 15) / 16 * 16 : 0);
    at.codes = at.high_bits + (units * (packing.code_bits % 4) * 4 + 15) / 16 * 16;
    int32_t code_bytes = units * (packing.code_bits / 4) * 16;
    if (code_bytes >= 1024 && code_bytes % 128 == 0) { /* a GPU fetches whole lines twice as fast */
        at.codes = (at.codes + 127) / 128 * 128;
    }
    at.end = at.codes + code_bytes;
    return at;
}

/* Of a row as it is stored. */
FRK_INLINE size_t frk_row_bytes(frk_format format, int32_t columns) {
    if (!frk_is_packed(format)) {
        return (size_t)columns * frk_type_size(format);
    }
    frk_packing packing = frk_packing_of(format);
    return packing.block_bytes
               ? (size_t)(columns / packing.block_columns) * (size_t)packing.block_bytes
               : (size_t)frk_planes_of(format, columns).end;
}

FRK_INLINE float frk_from_e4m3(uint8_t code) {
    uint32_t rest = code & 0x7FU;
    uint32_t half = (code & 0x80U) << 8 | (rest == 0x7FU ? 0x7E00U : rest << 7);
    return frk_from_float16((uint16_t)half) * 256.0F;
}

/* The 16 signed bytes that a code of four bits chooses from, lowest first. E2M1's are doubled. */
#define FRK_IQ4_LOW_VALUES 0xF6EADDCFBFAD9881ULL
#define FRK_IQ4_HIGH_VALUES 0x7159453526190D01ULL
#define FRK_E2M1_LOW_VALUES 0x0C08060403020100ULL
#define FRK_E2M1_HIGH_VALUES 0xF4F8FAFCFDFEFF00ULL

FRK_INLINE float frk_signed_byte(uint32_t bits) { return (float)(int8_t)(uint8_t)bits; }

FRK_INLINE float frk_code_value(frk_format format, uint8_t code) {
    switch (format) {
    case FRK_Q8_0:
        return frk_signed_byte(code);
    case FRK_IQ4_NL:
    case FRK_IQ4_XS:
        return frk_signed_byte(
            (uint32_t)((code < 8 ? FRK_IQ4_LOW_VALUES : FRK_IQ4_HIGH_VALUES) >> code % 8 * 8));
    case FRK_NVFP4:
        return frk_signed_byte(
            (uint32_t)((code < 8 ? FRK_E2M1_LOW_VALUES : FRK_E2M1_HIGH_VALUES) >> code % 8 * 8));
    case FRK_FP8_ROW:
    case FRK_FP8_BLOCK:
        return frk_from_e4m3(code);
    default:
        return (float)(code - frk_packing_of(format).code_bias);
    }
}

/* A unit of any packed format. Units may share a factor. */
typedef struct frk_unit {
    uint8_t codes[FRK_UNIT];
    uint16_t scales;
    uint32_t factor;
} frk_unit;

/* A weight is scales[its half of the unit] * frk_code_value + offset. Where there is an offset the
 * product is exact, so a fused multiply-add gives the same bits. */
typedef struct frk_scaling {
    float scales[2];
    float offset;
} frk_scaling;

FRK_INLINE frk_scaling frk_scaling_of(frk_format format, uint16_t scales, uint32_t factor) {
    float first = frk_from_float16((uint16_t)factor);
    float second = frk_from_float16((uint16_t)(factor >> 16));
    uint8_t low = (uint8_t)scales;
    uint8_t high = (uint8_t)(scales >> 8);
    frk_scaling s = {{0, 0}, -0.0F};
    switch (format) {
    case FRK_Q4_1:
    case FRK_Q5_1:
        s.scales[0] = s.scales[1] = first;
        s.offset = second;
        return s;
    case FRK_Q4_K:
    case FRK_Q5_K:
        s.scales[0] = s.scales[1] = first * (float)low;
        s.offset = -(second * (float)high);
        return s;
    case FRK_Q6_K:
    case FRK_IQ4_XS:
        s.scales[0] = first * frk_signed_byte(low);
        s.scales[1] = first * frk_signed_byte(high);
        return s;
    case FRK_FP8_ROW:
    case FRK_FP8_BLOCK:
        s.scales[0] = s.scales[1] = frk_bits_float(factor);
        return s;
    case FRK_NVFP4:
        s.scales[0] = frk_from_e4m3(low) * frk_bits_float(factor) * 0.5F;
        s.scales[1] = frk_from_e4m3(high) * frk_bits_float(factor) * 0.5F;
        return s;
    default:
        s.scales[0] = s.scales[1] = frk_from_float16(scales);
        return s;
    }
}

FRK_INLINE uint16_t frk_two_bytes(const uint8_t *at) { return (uint16_t)(at[0] | at[1] << 8); }

FRK_INLINE uint32_t frk_four_bytes(const uint8_t *at) {
    return frk_two_bytes(at) | (uint32_t)frk_two_bytes(at + 2) << 16;
}

/* GGUF pairs a code with the one 16 columns on. */
FRK_INLINE void frk_split_halves(const uint8_t *pairs, uint32_t fifth_bits, frk_unit *unit) {
    for (int i = 0; i < 16; i++) {
        unit->codes[i] = (uint8_t)((pairs[i] & 15U) | (fifth_bits >> i & 1U) << 4);
        unit->codes[i + 16] = (uint8_t)(pairs[i] >> 4 | (fifth_bits >> (i + 16) & 1U) << 4);
    }
}

FRK_INLINE void frk_read_small_block(frk_format format, const uint8_t *block, frk_unit *unit) {
    frk_packing packing = frk_packing_of(format);
    unit->scales = packing.has_scales ? frk_two_bytes(block) : 0;
    unit->factor = packing.has_scales ? 0 : frk_four_bytes(block);
    const uint8_t *rest = block + (packing.has_scales ? 2 : 4);
    if (packing.code_bits == 8) {
        memcpy(unit->codes, rest, FRK_UNIT);
    } else if (packing.code_bits == 5) {
        frk_split_halves(rest + 4, frk_four_bytes(rest), unit);
    } else {
        frk_split_halves(rest, 0, unit);
    }
}

/* Q4_K and Q5_K. Unit j's scale and minimum have six bits each. */
FRK_INLINE void frk_read_affine_block(bool has_fifth_bits, const uint8_t *block, int j,
                                      frk_unit *unit) {
    const uint8_t *s = block + 4;
    int scale = j < 4 ? s[j] & 63 : (s[j + 4] & 15) | s[j - 4] >> 6 << 4;
    int minimum = j < 4 ? s[j + 4] & 63 : s[j + 4] >> 4 | s[j] >> 6 << 4;
    unit->scales = (uint16_t)(scale | minimum << 8);
    unit->factor = frk_four_bytes(block);
    const uint8_t *nibbles = block + ((has_fifth_bits ? 48 : 16) + j / 2 * FRK_UNIT);
    for (int i = 0; i < FRK_UNIT; i++) {
        int fifth = has_fifth_bits ? block[16 + i] >> j & 1 : 0;
        unit->codes[i] = (uint8_t)((nibbles[i] >> j % 2 * 4 & 15) | fifth << 4);
    }
}

FRK_INLINE void frk_read_q6_k(const uint8_t *block, int j, frk_unit *unit) {
    unit->scales = frk_two_bytes(block + (192 + 2 * j));
    unit->factor = frk_two_bytes(block + 208);
    const uint8_t *low = block + (j / 4 * 64 + j % 2 * 32);
    const uint8_t *high = block + (128 + j / 4 * 32);
    for (int i = 0; i < FRK_UNIT; i++) {
        unit->codes[i] =
            (uint8_t)((low[i] >> j % 4 / 2 * 4 & 15) | (high[i] >> j % 4 * 2 & 3) << 4);
    }
}

FRK_INLINE void frk_read_iq4_xs(const uint8_t *block, int j, frk_unit *unit) {
    int scale = (block[4 + j / 2] >> j % 2 * 4 & 15) | (frk_two_bytes(block + 2) >> 2 * j & 3) << 4;
    unit->scales = (uint16_t)((uint8_t)(scale - 32) * 0x101U);
    unit->factor = frk_two_bytes(block);
    frk_split_halves(block + (8 + 16 * j), 0, unit);
}

FRK_INLINE bool frk_has_table(frk_format format) {
    return format == FRK_IQ4_NL || format == FRK_IQ4_XS || format == FRK_NVFP4;
}

/* Where a column's field of `bits` starts among its unit's. Neighbours lie 16 bits apart, so that
 * one mask yields both as halves of a word. */
FRK_INLINE int frk_field_of(int column, int bits) {
    int among_pairs = column / 2 * bits;
    return among_pairs / 16 * 32 + among_pairs % 16 + column % 2 * 16;
}

FRK_INLINE int frk_nibble_of(frk_format format, int column) {
    return frk_has_table(format) ? 4 * column : frk_field_of(column, 4);
}

/* Of a format that is stored in planes. */
FRK_INLINE void frk_read_planar_unit(frk_format format, const uint8_t *row, int32_t columns,
                                     int32_t index, frk_unit *unit) {
    frk_packing packing = frk_packing_of(format);
    frk_planes at = frk_planes_of(format, columns);
    unit->scales = packing.has_scales ? frk_two_bytes(row + (at.scales + 2 * index)) : 0;
    unit->factor = packing.units_per_factor
                       ? frk_four_bytes(row + (size_t)(index / packing.units_per_factor) * 4)
                       : 0;
    if (packing.code_bits == 8) {
        memcpy(unit->codes, row + (at.codes + index * FRK_UNIT), FRK_UNIT);
        return;
    }
    for (int i = 0; i < FRK_UNIT; i++) {
        unit->codes[i] = row[at.codes + index * 16 + i / 2] >> i % 2 * 4 & 15;
    }
}

/* From a row as it is stored, which needs no alignment. */
FRK_INLINE void frk_read_unit(frk_format format, const void *row, int32_t columns, int32_t index,
                              frk_unit *unit) {
    frk_packing packing = frk_packing_of(format);
    if (!packing.block_bytes) {
        frk_read_planar_unit(format, (const uint8_t *)row, columns, index, unit);
        return;
    }
    int32_t units = packing.block_columns / FRK_UNIT;
    const uint8_t *block =
        (const uint8_t *)row + (size_t)(index / units) * (size_t)packing.block_bytes;
    if (units == 1) {
        frk_read_small_block(format, block, unit);
    } else if (format == FRK_Q6_K) {
        frk_read_q6_k(block, index % units, unit);
    } else if (format == FRK_IQ4_XS) {
        frk_read_iq4_xs(block, index % units, unit);
    } else {
        frk_read_affine_block(format == FRK_Q5_K, block, index % units, unit);
    }
}

FRK_INLINE void frk_decode_unit(frk_format format, const frk_unit *unit, float out[FRK_UNIT]) {
    frk_scaling s = frk_scaling_of(format, unit->scales, unit->factor);
    for (int i = 0; i < FRK_UNIT; i++) {
        out[i] = s.scales[i / 16] * frk_code_value(format, unit->codes[i]) + s.offset;
    }
}

/* The reference for every kernel: `count` values from column `first` of a row in any format, as it
 * is stored and with no alignment. */
FRK_INLINE void frk_decode_row(frk_format format, const void *row, int32_t columns, int32_t first,
                               int32_t count, float *out) {
    const uint8_t *bytes = (const uint8_t *)row;
    if (format == FR_FLOAT32) {
        memcpy(out, bytes + (size_t)first * sizeof *out, (size_t)count * sizeof *out);
        return;
    }
    if (!frk_is_packed(format)) {
        for (size_t i = 0; i < (size_t)count; i++) {
            uint16_t half;
            memcpy(&half, bytes + ((size_t)first + i) * sizeof half, sizeof half);
            out[i] = format == FR_BFLOAT16 ? frk_from_bfloat16(half) : frk_from_float16(half);
        }
        return;
    }
    float values[FRK_UNIT];
    for (int32_t column = first; column < first + count; column++) {
        if (column == first || column % FRK_UNIT == 0) {
            frk_unit unit;
            frk_read_unit(format, row, columns, column / FRK_UNIT, &unit);
            frk_decode_unit(format, &unit, values);
        }
        *out++ = values[column % FRK_UNIT];
    }
}

#endif
