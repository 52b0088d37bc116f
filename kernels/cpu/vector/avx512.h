/* The vector type on AVX-512, for it and for its extensions. */
#ifndef FERRULE_CPU_VECTOR_AVX512_H
#define FERRULE_CPU_VECTOR_AVX512_H

#define LANES 16
#define REGISTERS 32
#define MAX_CHUNK 640
#define DIRECT_ROWS 9

#include "lanes.h"

#include <immintrin.h>

INLINE vec vec_splat(float value) { return _mm512_set1_ps(value); }

INLINE vec vec_multiply_add(vec a, vec b, vec addend) { return _mm512_fmadd_ps(a, b, addend); }

INLINE vec vec_max(vec a, vec b) { return _mm512_max_ps(a, b); }

INLINE vec vec_from_bfloat16(const void *data) {
    return (vec)_mm512_slli_epi32(_mm512_cvtepu16_epi32(_mm256_loadu_si256(data)), 16);
}

INLINE vec vec_from_float16(const void *data) { return _mm512_cvtph_ps(_mm256_loadu_si256(data)); }

INLINE quad vec_sums(vec a, vec b, vec c, vec d) {
    vec ab = _mm512_unpacklo_ps(a, b) + _mm512_unpackhi_ps(a, b);
    vec cd = _mm512_unpacklo_ps(c, d) + _mm512_unpackhi_ps(c, d);
    vec quads = _mm512_shuffle_ps(ab, cd, 0x44) + _mm512_shuffle_ps(ab, cd, 0xEE);
    __m256 halves = _mm512_castps512_ps256(quads) + _mm512_extractf32x8_ps(quads, 1);
    return _mm256_castps256_ps128(halves) + _mm256_extractf128_ps(halves, 1);
}

INLINE vec_halves vec_extend_bytes(const void *data) {
    return (vec_halves)_mm256_cvtepi8_epi16(_mm_loadu_si128(data));
}

INLINE vec_halves vec_low_halves(vec_bits words) {
    return (vec_halves)_mm512_cvtepi32_epi16((__m512i)words);
}

INLINE __m512i load_quarters(const lane_rows *rows, int first, size_t offset) {
    __m256i low =
        _mm256_loadu2_m128i(lane_row(rows, first + 4, offset), lane_row(rows, first, offset));
    __m256i high =
        _mm256_loadu2_m128i(lane_row(rows, first + 12, offset), lane_row(rows, first + 8, offset));
    return _mm512_inserti64x4(_mm512_castsi256_si512(low), high, 1);
}

INLINE void vec_transpose(const lane_rows *rows, size_t offset, vec_bits words[4]) {
    __m512i a = load_quarters(rows, 0, offset);
    __m512i b = load_quarters(rows, 1, offset);
    __m512i c = load_quarters(rows, 2, offset);
    __m512i d = load_quarters(rows, 3, offset);
    __m512i low[] = {_mm512_unpacklo_epi32(a, b), _mm512_unpacklo_epi32(c, d)};
    __m512i high[] = {_mm512_unpackhi_epi32(a, b), _mm512_unpackhi_epi32(c, d)};
    words[0] = (vec_bits)_mm512_unpacklo_epi64(low[0], low[1]);
    words[1] = (vec_bits)_mm512_unpackhi_epi64(low[0], low[1]);
    words[2] = (vec_bits)_mm512_unpacklo_epi64(high[0], high[1]);
    words[3] = (vec_bits)_mm512_unpackhi_epi64(high[0], high[1]);
}

INLINE vec_bits vec_look_up(vec_bits bytes, uint64_t low_table, uint64_t high_table) {
    __m128i table = _mm_set_epi64x((int64_t)high_table, (int64_t)low_table);
    return (vec_bits)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(table), (__m512i)bytes);
}

/* The instruction takes unsigned codes, so their signs move to the inputs. */
INLINE vec_shorts vec_byte_products(vec_bits codes, vec_bits inputs, bool codes_may_be_negative) {
    __m512i left = (__m512i)codes;
    __m512i right = (__m512i)inputs;
    if (codes_may_be_negative) {
        right =
            _mm512_mask_sub_epi8(right, _mm512_movepi8_mask(left), _mm512_setzero_si512(), right);
        left = _mm512_abs_epi8(left);
    }
    return (vec_shorts)_mm512_maddubs_epi16(left, right);
}

INLINE vec_ints vec_add_neighbours(vec_shorts values) {
    return (vec_ints)_mm512_madd_epi16((__m512i)values, _mm512_set1_epi16(1));
}

#endif
