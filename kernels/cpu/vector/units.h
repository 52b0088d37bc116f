/* Reads GGUF's blocks and NVFP4 for LANES rows at once. The rows are turned on their side, so that
 * each lane holds a word of its own row and no sum ever crosses lanes. */
#ifndef FERRULE_CPU_VECTOR_UNITS_H
#define FERRULE_CPU_VECTOR_UNITS_H

#include "lanes.h"

#define EACH_BYTE(value) (0x01010101U * (value))

enum { UNIT_WORDS = FRK_UNIT / 4, MOST_UNITS = 8 /* in a block */ };

/* Calls a template with a format that is stored in blocks as a constant last argument. */
#define WITH_BLOCK_FORMAT(format, template, ...)                                                   \
    ((format) == FRK_Q8_0     ? template(__VA_ARGS__, FRK_Q8_0)                                    \
     : (format) == FRK_Q4_0   ? template(__VA_ARGS__, FRK_Q4_0)                                    \
     : (format) == FRK_Q4_1   ? template(__VA_ARGS__, FRK_Q4_1)                                    \
     : (format) == FRK_Q5_0   ? template(__VA_ARGS__, FRK_Q5_0)                                    \
     : (format) == FRK_Q5_1   ? template(__VA_ARGS__, FRK_Q5_1)                                    \
     : (format) == FRK_IQ4_NL ? template(__VA_ARGS__, FRK_IQ4_NL)                                  \
     : (format) == FRK_Q4_K   ? template(__VA_ARGS__, FRK_Q4_K)                                    \
     : (format) == FRK_Q5_K   ? template(__VA_ARGS__, FRK_Q5_K)                                    \
     : (format) == FRK_Q6_K   ? template(__VA_ARGS__, FRK_Q6_K)                                    \
                              : template(__VA_ARGS__, FRK_IQ4_XS))

typedef struct lane_block {
    vec_bits words[2 * UNIT_WORDS]; /* of codes, or of their low four bits */
    vec_bits high[UNIT_WORDS];
    vec_bits small[4]; /* fifth bits, or a byte for each unit's scale and minimum */
    vec factors[2];
} lane_block;

/* As frk_scaling. A code has a byte, and is signed or else has the format's bias. */
typedef struct lane_unit {
    vec_bits codes[UNIT_WORDS];
    vec scales[2];
    vec offset;
} lane_unit;

INLINE bool has_signed_codes(frk_format format) {
    return format == FRK_Q8_0 || format == FRK_IQ4_NL || format == FRK_IQ4_XS ||
           format == FRK_NVFP4;
}

INLINE bool has_offset(frk_format format) {
    return format == FRK_Q4_1 || format == FRK_Q5_1 || format == FRK_Q4_K || format == FRK_Q5_K;
}

INLINE int units_per_block(frk_format format) {
    return cpu_max(frk_packing_of(format).block_columns / FRK_UNIT, 1);
}

/* The compiler is kept from seeing through it, or it would keep a pointer to every row. */
INLINE void move_along(lane_rows *rows, size_t bytes) {
    UNROLL for (size_t i = 0; i < LANES / 4; i++) {
        rows->fourths[i] += bytes;
        __asm__("" : "+r"(rows->fourths[i]));
    }
    __asm__("" : "+r"(rows->stride), "+r"(rows->three_strides));
}

/* Asks for the rows of the next lanes, as far along as these have been read: `end` bytes. They take
 * turns by fours, which spreads the requests evenly over time and over streams. */
INLINE void prefetch_rows(const char *next, size_t stride, size_t *fetched, size_t end) {
    enum { STEP = LINE_BYTES / (LANES / 4) };
    for (; *fetched < end; *fetched += STEP) {
        const char *first = next + *fetched + *fetched % LINE_BYTES / STEP * 4 * stride;
        UNROLL for (size_t i = 0; i < 4; i++) { prefetch(first + i * stride); }
    }
}

INLINE vec from_low_float16(vec_bits words) {
    vec_halves halves = vec_low_halves(words);
    return vec_from_float16(&halves);
}

INLINE vec unsigned_byte(vec_bits words, int byte) {
    return __builtin_convertvector((vec_ints)(words >> 8 * byte & 0xFFU), vec);
}

INLINE vec signed_byte(vec_bits words, int byte) {
    return __builtin_convertvector((vec_ints)(words << (24 - 8 * byte)) >> 24, vec);
}

INLINE vec_bits nibbles(vec_bits words, int high) { return words >> 4 * high & EACH_BYTE(15); }

INLINE vec read_float16(const lane_rows *tile, size_t offset) {
    vec_halves halves;
    UNROLL_LANES for (int lane = 0; lane < LANES; lane++) {
        uint16_t half;
        memcpy(&half, lane_row(tile, lane, offset), sizeof half);
        halves[lane] = half;
    }
    return vec_from_float16(&halves);
}

INLINE void read_words(const lane_rows *tile, size_t offset, int count, vec_bits *words) {
    UNROLL for (int i = 0; i < count; i += 4) {
        vec_transpose(tile, offset + 4 * (size_t)i, words + i);
    }
}

/* What all of a block's units need. */
INLINE void read_head(const lane_rows *tile, lane_block *block, frk_format format) {
    if (format == FRK_Q8_0 || format == FRK_Q4_0 || format == FRK_IQ4_NL) {
        block->factors[0] = read_float16(tile, 0);
        return;
    }
    if (format == FRK_Q6_K) {
        block->factors[0] = read_float16(tile, 208);
        read_words(tile, 192, 4, block->small);
        return;
    }
    vec_bits head[4];
    read_words(tile, 0, 4, head);
    block->factors[0] = from_low_float16(head[0]);
    block->factors[1] = from_low_float16(head[0] >> 16);
    if (format == FRK_Q4_K || format == FRK_Q5_K) {
        UNROLL for (size_t i = 0; i < 2; i++) {
            block->small[2 * i] = head[1 + i] & EACH_BYTE(63);
            block->small[2 * i + 1] = nibbles(head[3], (int)i) | (head[1 + i] >> 2 & EACH_BYTE(48));
        }
    } else {
        block->small[0] = format == FRK_Q5_0 ? head[0] >> 16 | head[1] << 16 : head[1];
        block->small[1] = head[0] >> 16;
    }
}

/* Reads the words of unit j that the units before it have not. */
INLINE void read_body(const lane_rows *tile, int j, lane_block *block, frk_format format) {
    size_t unit = (size_t)j;
    if (format == FRK_Q4_K || format == FRK_Q5_K) {
        if (format == FRK_Q5_K && j == 0) {
            read_words(tile, 16, 8, block->high);
        }
        if (j % 2 == 0) {
            read_words(tile, (format == FRK_Q5_K ? 48 : 16) + 16 * unit, 8, block->words);
        }
    } else if (format == FRK_Q6_K) {
        if (j % 4 == 0) {
            read_words(tile, 128 + 8 * unit, 8, block->high);
        }
        if (j % 4 < 2) {
            read_words(tile, unit / 4 * 64 + unit % 2 * 32, 8, block->words + unit % 2 * 8);
        }
    } else {
        size_t head_bytes = (size_t)frk_packing_of(format).block_bytes % 16;
        read_words(tile, head_bytes + 16 * unit, format == FRK_Q8_0 ? 8 : 4, block->words);
    }
}

/* Bit i of the low four goes to bit 4 of byte i. */
INLINE vec_bits spread_fifth_bits(vec_bits bits) {
    return (bits & 15U) * vec_hidden(0x02040810U) & EACH_BYTE(16);
}

/* Moves a bit of each byte to bit 4. */
INLINE vec_bits move_bits(vec_bits words, int bit) {
    return bit < 4 ? words << (4 - bit) : words >> (bit - 4);
}

/* Of the columns from 4 * w of the block's unit j. */
INLINE vec_bits read_codes(const lane_block *block, int j, int w, frk_format format) {
    const vec_bits *words = block->words;
    switch (format) {
    case FRK_Q8_0:
        return words[w];
    case FRK_Q5_0:
    case FRK_Q5_1:
        return nibbles(words[w % 4], w / 4) | spread_fifth_bits(block->small[0] >> 4 * w);
    case FRK_IQ4_NL:
    case FRK_IQ4_XS:
        return vec_look_up(nibbles(words[w % 4], w / 4), FRK_IQ4_LOW_VALUES, FRK_IQ4_HIGH_VALUES);
    case FRK_Q4_K:
        return nibbles(words[w], j % 2);
    case FRK_Q5_K:
        return nibbles(words[w], j % 2) | (move_bits(block->high[w], j) & EACH_BYTE(16));
    case FRK_Q6_K:
        return nibbles(words[j % 2 * 8 + w], j % 4 / 2) |
               (move_bits(block->high[w], j % 4 * 2) & EACH_BYTE(48));
    default:
        return nibbles(words[w % 4], w / 4);
    }
}

/* Unit j of the block where the rows are. A block's units are read in order. */
INLINE void read_unit(const lane_rows *tile, int j, lane_block *block, lane_unit *unit,
                      frk_format format) {
    if (j == 0) {
        read_head(tile, block, format);
    }
    read_body(tile, j, block, format);
    UNROLL for (int w = 0; w < UNIT_WORDS; w++) {
        unit->codes[w] = read_codes(block, j, w, format);
    }
    vec scale = block->factors[0];
    unit->offset = has_offset(format) ? block->factors[1] : (vec){0};
    if (format == FRK_Q4_K || format == FRK_Q5_K) {
        scale *= unsigned_byte(block->small[j / 4], j % 4);
        unit->offset *= -unsigned_byte(block->small[2 + j / 4], j % 4);
    } else if (format == FRK_IQ4_XS) {
        vec_bits six = (block->small[0] >> 4 * j & 15U) | (block->small[1] >> 2 * j & 3U) << 4;
        scale *= signed_byte(six - 32U, 0);
    }
    UNROLL for (int half = 0; half < 2; half++) {
        unit->scales[half] =
            format == FRK_Q6_K ? scale * signed_byte(block->small[j / 2], j % 2 * 2 + half) : scale;
    }
}

/* Neighbours share a byte, so the words take the even and the odd of eight columns in turn. */
INLINE void read_nvfp4_unit(const lane_rows *tile, frk_planes at, int32_t index, lane_unit *unit) {
    vec_bits words[4];
    vec_transpose(tile, (size_t)at.codes + 16 * (size_t)index, words);
    UNROLL for (int w = 0; w < UNIT_WORDS; w++) {
        unit->codes[w] =
            vec_look_up(nibbles(words[w / 2], w % 2), FRK_E2M1_LOW_VALUES, FRK_E2M1_HIGH_VALUES);
    }
    vec_transpose(tile, 0, words);
    vec factors = (vec)words[0];
    vec_transpose(tile, (size_t)at.scales + 2 * (size_t)index, words);
    UNROLL for (int half = 0; half < 2; half++) {
        vec_ints codes = (vec_ints)(words[0] << (24 - 8 * half)) >> 24;
        unit->scales[half] =
            vec_from_e4m3(vec_low_halves((vec_bits)codes)) * E4M3_GAIN * factors * 0.5F;
    }
}

#endif
