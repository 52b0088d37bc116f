/* cpu_byte_kernels. Within a unit the sums are of integers, and so exact. Every output has one
 * accumulator, which takes the units in order. One loop serves every number of rows.
 *
 * An instruction set may have add_byte_products, which adds to each lane the products of its four
 * unsigned codes and four signed inputs. Without it, they are summed in 16 bits first. */
#ifndef FERRULE_CPU_VECTOR_BYTE_PRODUCT_H
#define FERRULE_CPU_VECTOR_BYTE_PRODUCT_H

#include "units.h"

#include <limits.h>

enum { BYTE_ROWS = 4 };

/* Of a unit's size to the mean of those around it. Normally distributed inputs seldom reach it. */
#define OUTLIER_RATIO 1.5F

#ifdef HAS_ADD_BYTE_PRODUCTS
#define SUMS_IN_16_BITS false
#define SIGNED_CODE_BIAS 128
#else
#define SUMS_IN_16_BITS true
#define SIGNED_CODE_BIAS 0
#endif

typedef uint32_t four_sums __attribute__((vector_size(4 * sizeof(uint32_t))));

INLINE int32_t code_bias(frk_format format) {
    return has_signed_codes(format) ? SIGNED_CODE_BIAS : frk_packing_of(format).code_bias;
}

/* A sum of 16 bits may wrap on its way, if it starts by cancelling the bias of narrow codes. */
INLINE bool starts_in_16_bits(frk_format format) {
    return SUMS_IN_16_BITS && frk_packing_of(format).code_bias != 0;
}

INLINE int words_in_16_bits(frk_format format) {
    int words = (starts_in_16_bits(format) ? 256 : 128) >> frk_packing_of(format).code_bits;
    return has_signed_codes(format) ? 1 : cpu_min(words, UNIT_WORDS);
}

/* From the sums of the inputs at each place in a word. */
INLINE int32_t start_of(four_sums sums, int32_t bias, bool in_16_bits) {
    uint32_t low = (uint32_t)-bias * (sums[0] + sums[1]);
    uint32_t high = (uint32_t)-bias * (sums[2] + sums[3]);
    return (int32_t)(in_16_bits ? (low & 0xFFFFU) | high << 16 : low + high);
}

/* Bits that order as the sizes do, with NaN last. */
INLINE int32_t size_bits(float value) { return (int32_t)(frk_float_bits(value) & 0x7FFFFFFFU); }

INLINE float unit_size(const float *in) {
    int32_t top = size_bits(0x1p-100F); /* whose inverse is finite */
    ROLLED for (int i = 0; i < FRK_UNIT; i++) { top = cpu_max(top, size_bits(in[i])); }
    return frk_bits_float((uint32_t)top);
}

INLINE void round_unit(cpu_byte_unit *restrict out, const float *restrict in, float size,
                       frk_format format) {
    const float rounder = 0x1.8p23F; /* adding it leaves the nearest integer in the low bits */
    int32_t bias = code_bias(format);
    bool in_16_bits = starts_in_16_bits(format);
    float inverse = 127.0F / size;
    union {
        uint32_t each[FRK_UNIT];
        four_sums words[UNIT_WORDS];
    } codes;
    ROLLED for (int i = 0; i < FRK_UNIT; i++) {
        codes.each[i] = frk_float_bits(in[i] * inverse + rounder) - frk_float_bits(rounder);
        out->codes[i] = (int8_t)codes.each[i];
    }
    four_sums early = codes.words[0] + codes.words[1] + codes.words[2] + codes.words[3];
    four_sums late = codes.words[4] + codes.words[5] + codes.words[6] + codes.words[7];
    four_sums all = early + late;
    out->scale = isfinite(size) ? size * (1.0F / 127.0F) : NAN;
    out->total = out->scale * (float)(int32_t)(all[0] + all[1] + all[2] + all[3]);
    out->starts[0] = start_of(format == FRK_Q6_K ? early : all, bias, in_16_bits);
    out->starts[1] = start_of(late, bias, in_16_bits);
}

/* An outlier's scale leaves few bits for the rest of its unit, so what they lose is rounded as a
 * second unit. A float's bits are close to its logarithm, and their mean to a geometric mean. */
static uint32_t quantise(cpu_byte_unit *out, cpu_byte_unit *remainders, size_t spacing,
                         const float *in, size_t units, frk_format format) {
    float sizes[sizeof(uint32_t) * CHAR_BIT];
    int64_t total_bits = 0;
    for (size_t u = 0; u < units; u++) {
        sizes[u] = unit_size(in + u * FRK_UNIT);
        total_bits += size_bits(sizes[u]);
    }
    int64_t outlier_bits = size_bits(OUTLIER_RATIO) - size_bits(1.0F);
    uint32_t refined = 0;
    for (size_t u = 0; u < units; u++, in += FRK_UNIT, out += spacing) {
        round_unit(out, in, sizes[u], format);
        if ((size_bits(sizes[u]) - outlier_bits) * (int64_t)units > total_bits) {
            float rest[FRK_UNIT];
            ROLLED for (int i = 0; i < FRK_UNIT; i++) {
                rest[i] = in[i] - out->scale * (float)out->codes[i];
            }
            round_unit(remainders + u * spacing, rest, unit_size(rest), format);
            refined |= 1U << u;
        }
    }
    return refined;
}

/* The exact products under one of a unit's scales. The rows take each word in turn, so that none
 * waits for its last sum. */
INLINE void sum_part(vec_ints *sums, const lane_unit *unit, const cpu_byte_unit *inputs, int rows,
                     int part, int words, frk_format format) {
    UNROLL for (int r = 0; r < rows; r++) {
        sums[r] = (vec_ints){0} + (code_bias(format) ? inputs[r].starts[part] : 0);
    }
#ifdef HAS_ADD_BYTE_PRODUCTS
    UNROLL for (int w = part * words; w < (part + 1) * words; w++) {
        UNROLL for (int r = 0; r < rows; r++) {
            sums[r] =
                add_byte_products(sums[r], unit->codes[w], (const int8_t(*)[4])inputs[r].codes + w);
        }
    }
#else
    vec_shorts recent[BYTE_ROWS];
    UNROLL for (int r = 0; r < rows; r++) {
        recent[r] = starts_in_16_bits(format) ? (vec_shorts)sums[r] : (vec_shorts){0};
        sums[r] = starts_in_16_bits(format) ? (vec_ints){0} : sums[r];
    }
    UNROLL for (int i = 0; i < words; i++) {
        int w = part * words + i;
        UNROLL for (int r = 0; r < rows; r++) {
            uint32_t four;
            memcpy(&four, inputs[r].codes + (size_t)w * sizeof four, sizeof four);
            vec_shorts next = vec_add_wrapping(
                vec_byte_products(unit->codes[w], (vec_bits){0} + four, has_signed_codes(format)),
                recent[r]);
            if ((i + 1) % words_in_16_bits(format) != 0) {
                recent[r] = (vec_shorts)vec_in_turn((vec_ints)next);
            } else {
                sums[r] = vec_in_turn(sums[r] + vec_add_neighbours(next));
                recent[r] = (vec_shorts){0};
            }
        }
    }
#endif
}

INLINE void add_unit(vec *sums, const lane_unit *unit, const cpu_byte_unit *inputs, int rows,
                     frk_format format) {
    int parts = format == FRK_Q6_K ? 2 : 1;
    vec scaled[BYTE_ROWS];
    UNROLL for (int part = 0; part < parts; part++) {
        vec_ints exact[BYTE_ROWS];
        sum_part(exact, unit, inputs, rows, part, UNIT_WORDS / parts, format);
        UNROLL for (int r = 0; r < rows; r++) {
            vec value = __builtin_convertvector(exact[r], vec);
            scaled[r] = part ? vec_multiply_add(value, unit->scales[1], scaled[r])
                             : value * unit->scales[0];
        }
    }
    UNROLL for (int r = 0; r < rows; r++) {
        if (has_offset(format)) {
            sums[r] = vec_multiply_add(unit->offset, vec_splat(inputs[r].total), sums[r]);
        }
        sums[r] = vec_multiply_add(scaled[r], vec_splat(inputs[r].scale), sums[r]);
    }
}

/* A lane reads on along a stream of its own, from one row into the next. */
INLINE void next_unit(const lane_rows *rows, int j, lane_block *block, lane_unit *unit,
                      bool one_row, frk_format format) {
    size_t ahead = one_row ? 448 : 256; /* bytes between a prefetch and the read */
    int block_bytes = frk_packing_of(format).block_bytes;
    int lines = cpu_divide_up(block_bytes, LINE_BYTES);
    if (j % 2 == 0 && j / 2 < lines) {
        UNROLL_LANES for (int lane = 0; lane < LANES; lane++) {
            __builtin_prefetch(lane_row(rows, lane, ahead + (size_t)(j / 2) * LINE_BYTES));
        }
    }
    read_unit(rows, j, block, unit, format);
    UNROLL for (int w = 0; w < UNIT_WORDS; w++) {
        unit->codes[w] ^= has_signed_codes(format) ? EACH_BYTE(SIGNED_CODE_BIAS) : 0;
    }
}

INLINE void add_to_rows(vec *sums, lane_unit unit, const cpu_byte_unit *inputs, int32_t rows,
                        frk_format format) {
    int32_t r = 0;
    for (; r + BYTE_ROWS <= rows; r += BYTE_ROWS) {
        add_unit(sums + r, &unit, inputs + r, BYTE_ROWS, format);
    }
    ROLLED for (; r < rows; r++) { add_unit(sums + r, &unit, inputs + r, 1, format); }
}

INLINE const cpu_byte_unit *remainder_of(const cpu_byte_product *product,
                                         const cpu_byte_unit *input) {
    return product->remainders + (input - product->inputs);
}

INLINE void multiply_lanes(const cpu_byte_product *product, lane_rows rows, vec *sums, bool one_row,
                           frk_format format) {
    const int count = units_per_block(format);
    size_t block_bytes = (size_t)frk_packing_of(format).block_bytes;
    const cpu_byte_unit *inputs = product->inputs;
    const uint64_t *refined_rows = product->refined_rows;
    vec sum = vec_splat(0.0F);
    for (size_t offset = 0; offset < product->weights.stride; offset += block_bytes) {
        lane_block block;
        lane_unit units[MOST_UNITS];
        UNROLL for (int j = 0; j < count; j++) {
            next_unit(&rows, j, &block, &units[j], one_row, format);
            if (one_row) {
                add_unit(&sum, &units[j], inputs, 1, format);
                if (__builtin_expect(*refined_rows++ != 0, false)) {
                    add_unit(&sum, &units[j], remainder_of(product, inputs), 1, format);
                }
                inputs++;
            }
        }
        if (!one_row) {
            ROLLED for (int j = 0; j < count; j++, inputs += product->rows) {
                add_to_rows(sums, units[j], inputs, product->rows, format);
                for (uint64_t left = *refined_rows++; left != 0; left &= left - 1) {
                    int r = __builtin_ctzll(left);
                    add_unit(sums + r, &units[j], remainder_of(product, inputs + r), 1, format);
                }
            }
        }
        move_along(&rows, block_bytes);
    }
    if (one_row) {
        *sums = sum;
    }
}

/* For the outputs first, first + spacing, ... With no spacing, every lane has the same one. */
static void multiply_outputs(const cpu_byte_product *given, size_t first, size_t spacing) {
    const cpu_byte_product product = *given; /* which no store to the sums can alias */
    const cpu_stored *weights = &product.weights;
    lane_rows rows = rows_from(weights->data + first * weights->stride, spacing * weights->stride);
    vec sums[CPU_BLOCK_ROWS];
    if (product.rows == 1) {
        WITH_BLOCK_FORMAT(weights->type, multiply_lanes, &product, rows, sums, true);
    } else {
        memset(sums, 0, (size_t)product.rows * sizeof *sums);
        WITH_BLOCK_FORMAT(weights->type, multiply_lanes, &product, rows, sums, false);
    }
    for (int32_t r = 0; r < product.rows; r++) {
        float *out = cpu_row(product.sums, r) + first;
        UNROLL_LANES for (size_t lane = 0; lane < LANES; lane++) {
            out[lane * spacing] = sums[r][lane];
        }
    }
}

/* With an even spacing, the lanes' streams would often share sets of the first-level cache. */
static void multiply_bytes(const cpu_byte_product *product) {
    size_t count = (size_t)product->weights.count;
    size_t done = 0;
    while (count - done >= LANES) {
        size_t spacing = (count - done) / LANES;
        spacing -= spacing % 2 == 0;
        for (size_t i = 0; i < spacing; i++) {
            multiply_outputs(product, done + i, spacing);
        }
        done += spacing * LANES;
    }
    for (; done < count; done++) {
        multiply_outputs(product, done, 0);
    }
}

#endif
