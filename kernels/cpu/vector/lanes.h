/* The vector type that the kernels are written over. Arithmetic and comparison are the compiler's
 * operators. An instruction set defines these constants, includes this file, defines the functions
 * that are only declared here, and includes kernels.h.
 *
 *   LANES         floats in a vector
 *   REGISTERS     how many vectors the processor holds, which sets the size of a tile
 *   MAX_CHUNK     columns of a tile of weights that fit the first-level cache beside the inputs
 *   DIRECT_ROWS   with more, converting weights once costs less than converting them at each use */
#ifndef FERRULE_CPU_VECTOR_LANES_H
#define FERRULE_CPU_VECTOR_LANES_H

#include "../isa.h"

/* A function marked so is a template: its constant arguments leave no trace in the loop. */
#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 8")
#define UNROLL_LANES _Pragma("GCC unroll 16")
#define ROLLED _Pragma("GCC unroll 1") /* leaves a short loop for the compiler to vectorise */

#define LINE_BYTES 64
#define STREAM_AHEAD 512 /* bytes between a prefetch and the read along a stream */

typedef float vec __attribute__((vector_size(LANES * sizeof(float))));
typedef vec unaligned_vec __attribute__((aligned(1), may_alias));
typedef uint32_t vec_bits __attribute__((vector_size(LANES * sizeof(float))));
typedef int32_t vec_ints __attribute__((vector_size(LANES * sizeof(float))));
typedef int16_t vec_shorts __attribute__((vector_size(LANES * sizeof(float))));
typedef uint16_t vec_halves __attribute__((vector_size(LANES * sizeof(uint16_t))));
typedef float quad __attribute__((vector_size(4 * sizeof(float))));

/* A row for each lane, evenly spaced. Held so that a few registers address them all. */
typedef struct lane_rows {
    const char *fourths[LANES / 4]; /* rows 0, 4, ... */
    size_t stride;
    size_t three_strides;
} lane_rows;

/* A stride of 0 gives every lane the same row. */
INLINE lane_rows rows_from(const char *first, size_t stride) {
    lane_rows rows = {.stride = stride, .three_strides = 3 * stride};
    UNROLL for (size_t i = 0; i < LANES / 4; i++) { rows.fourths[i] = first + 4 * i * stride; }
    return rows;
}

INLINE const void *lane_row(const lane_rows *rows, int lane, size_t offset) {
    size_t within = lane % 4 == 3 ? rows->three_strides : (size_t)(lane % 4) * rows->stride;
    return rows->fourths[lane / 4] + within + offset;
}

INLINE vec vec_splat(float value);
INLINE vec vec_multiply_add(vec a, vec b, vec addend);
INLINE vec vec_max(vec a, vec b);
INLINE vec vec_from_bfloat16(const void *data);
INLINE vec vec_from_float16(const void *data);
/* Sums the lanes of each, all four in the same order. */
INLINE quad vec_sums(vec a, vec b, vec c, vec d);
INLINE vec_halves vec_extend_bytes(const void *data); /* with their signs */
INLINE vec_halves vec_low_halves(vec_bits words);
/* Lane l of words[w] becomes word w of the 16 bytes at an offset in row l. */
INLINE void vec_transpose(const lane_rows *rows, size_t offset, vec_bits words[4]);
/* Each byte, which is below 16, chooses one of the table's. */
INLINE vec_bits vec_look_up(vec_bits bytes, uint64_t low_table, uint64_t high_table);
/* Multiplies bytes by signed bytes above -128, and adds neighbours. */
INLINE vec_shorts vec_byte_products(vec_bits codes, vec_bits inputs, bool codes_may_be_negative);
INLINE vec_ints vec_add_neighbours(vec_shorts values);

INLINE float vec_sum(vec value) { return vec_sums(value, value, value, value)[0]; }

/* Keeps the compiler from loading a value again for each use. */
INLINE vec vec_in_register(vec value) {
#ifdef __x86_64__
    __asm__("" : "+v"(value));
#endif
    return value;
}

INLINE vec_shorts vec_add_wrapping(vec_shorts a, vec_shorts b) {
    typedef uint16_t wrapping __attribute__((vector_size(sizeof(vec_shorts))));
    return (vec_shorts)((wrapping)a + (wrapping)b);
}

/* Keeps the compiler from regrouping sums of integers, for which it would run out of registers. */
INLINE vec_ints vec_in_turn(vec_ints sum) {
#ifdef __x86_64__
    __asm__ volatile("" : "+v"(sum));
#endif
    return sum;
}

/* Hides a constant, which the compiler would otherwise multiply by with shifts and additions. */
INLINE vec_bits vec_hidden(uint32_t value) {
    return (vec_bits)vec_in_register((vec)((vec_bits){0} + value));
}

#define VEC_SELECT(condition, if_true, if_false) vec_blend((vec_bits)(condition), if_true, if_false)

INLINE vec vec_blend(vec_bits mask, vec if_set, vec if_clear) {
    return (vec)((mask & (vec_bits)if_set) | (~mask & (vec_bits)if_clear));
}

INLINE vec_bits vec_is_nan(vec value) { return ~(vec_bits)(value <= INFINITY); }

INLINE vec vec_load(const void *data) { return *(const unaligned_vec *)data; }

INLINE void vec_store(float *data, vec value) { *(unaligned_vec *)data = value; }

/* E4M3 codes, extended with their signs, over E4M3_GAIN: that is a float16 with a spare bit atop
 * its exponent. The bit holds a copy of the sign, which the carry from a NaN's code alone outlasts.
 */
#define E4M3_GAIN 256.0F
INLINE vec vec_from_e4m3(vec_halves codes) {
    vec_halves halves = codes << 7;
    halves ^= (halves + 0x80) & 0x4000;
    return vec_from_float16(&halves);
}

/* The one place where a plain type becomes float32. */
INLINE vec vec_widen(const void *data, fr_dtype type) {
    switch (type) {
    case FR_BFLOAT16:
        return vec_from_bfloat16(data);
    case FR_FLOAT16:
        return vec_from_float16(data);
    default:
        return vec_load(data);
    }
}

/* Calls a template with the stored type as a constant last argument. */
#define WITH_STORED_TYPE(type, template, ...)                                                      \
    ((type) == FR_BFLOAT16  ? template(__VA_ARGS__, FR_BFLOAT16)                                   \
     : (type) == FR_FLOAT16 ? template(__VA_ARGS__, FR_FLOAT16)                                    \
                            : template(__VA_ARGS__, FR_FLOAT32))

/* Reads only `count` elements, and makes the other lanes zero. */
INLINE vec vec_widen_part(const void *data, size_t count, fr_dtype type) {
    float padded[LANES] = {0};
    memcpy(padded, data, count * frk_type_size(type));
    return vec_widen(padded, type);
}

/* Reads only `count` floats, and fills the other lanes. */
INLINE vec vec_load_part(const float *data, size_t count, float filler) {
    vec value = vec_splat(filler);
    memcpy(&value, data, count * sizeof(float));
    return value;
}

INLINE void vec_store_part(float *data, size_t count, vec value) {
    memcpy(data, &value, count * sizeof(float));
}

INLINE void prefetch(const char *address) { __builtin_prefetch(address, 0, 2); }

/* The rows of the next tile: three at a time, but two and two rather than three and one. */
INLINE int32_t next_tile_rows(int32_t left) { return left == 4 ? 2 : cpu_min(left, 3); }

#endif
