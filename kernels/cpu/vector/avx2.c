#define LANES 8
#define REGISTERS 16
#define MAX_CHUNK 1024
#define DIRECT_ROWS 15

#include "lanes.h"

#include <immintrin.h>

INLINE vec vec_splat(float value) { return _mm256_set1_ps(value); }

INLINE vec vec_multiply_add(vec a, vec b, vec addend) { return _mm256_fmadd_ps(a, b, addend); }

INLINE vec vec_max(vec a, vec b) { return _mm256_max_ps(a, b); }

/* Loading into both halves is free, which leaves one shuffle. Its pattern has to stay in memory: a
 * tile needs all sixteen registers, and a compiler would rather spill an accumulator. */
INLINE vec vec_from_bfloat16(const void *data) {
    static const vec_bits pattern = {0x0100FFFF, 0x0302FFFF, 0x0504FFFF, 0x0706FFFF,
                                     0x0908FFFF, 0x0B0AFFFF, 0x0D0CFFFF, 0x0F0EFFFF};
    vec value = (vec)_mm256_broadcastsi128_si256(_mm_loadu_si128(data));
    __asm__("vpshufb %1, %0, %0" : "+x"(value) : "m"(pattern));
    return value;
}

INLINE vec vec_from_float16(const void *data) { return _mm256_cvtph_ps(_mm_loadu_si128(data)); }

INLINE quad vec_sums(vec a, vec b, vec c, vec d) {
    vec ab = _mm256_unpacklo_ps(a, b) + _mm256_unpackhi_ps(a, b);
    vec cd = _mm256_unpacklo_ps(c, d) + _mm256_unpackhi_ps(c, d);
    vec quads = _mm256_shuffle_ps(ab, cd, 0x44) + _mm256_shuffle_ps(ab, cd, 0xEE);
    return _mm256_castps256_ps128(quads) + _mm256_extractf128_ps(quads, 1);
}

INLINE vec_halves vec_extend_bytes(const void *data) {
    return (vec_halves)_mm_cvtepi8_epi16(_mm_loadl_epi64(data));
}

INLINE vec_halves vec_low_halves(vec_bits words) {
    __m256i low = (__m256i)(words & 0xFFFFU);
    return (vec_halves)_mm_packus_epi32(_mm256_castsi256_si128(low),
                                        _mm256_extracti128_si256(low, 1));
}

INLINE __m256i load_halves(const lane_rows *rows, int first, size_t offset) {
    return _mm256_loadu2_m128i(lane_row(rows, first + 4, offset), lane_row(rows, first, offset));
}

INLINE void vec_transpose(const lane_rows *rows, size_t offset, vec_bits words[4]) {
    __m256i a = load_halves(rows, 0, offset);
    __m256i b = load_halves(rows, 1, offset);
    __m256i c = load_halves(rows, 2, offset);
    __m256i d = load_halves(rows, 3, offset);
    __m256i low[] = {_mm256_unpacklo_epi32(a, b), _mm256_unpacklo_epi32(c, d)};
    __m256i high[] = {_mm256_unpackhi_epi32(a, b), _mm256_unpackhi_epi32(c, d)};
    words[0] = (vec_bits)_mm256_unpacklo_epi64(low[0], low[1]);
    words[1] = (vec_bits)_mm256_unpackhi_epi64(low[0], low[1]);
    words[2] = (vec_bits)_mm256_unpacklo_epi64(high[0], high[1]);
    words[3] = (vec_bits)_mm256_unpackhi_epi64(high[0], high[1]);
}

INLINE vec_bits vec_look_up(vec_bits bytes, uint64_t low_table, uint64_t high_table) {
    __m128i table = _mm_set_epi64x((int64_t)high_table, (int64_t)low_table);
    return (vec_bits)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(table), (__m256i)bytes);
}

/* The instruction takes unsigned codes, so their signs move to the inputs. */
INLINE vec_shorts vec_byte_products(vec_bits codes, vec_bits inputs, bool codes_may_be_negative) {
    __m256i left = (__m256i)codes;
    __m256i right = (__m256i)inputs;
    if (codes_may_be_negative) {
        right = _mm256_sign_epi8(right, left);
        left = _mm256_abs_epi8(left);
    }
    return (vec_shorts)_mm256_maddubs_epi16(left, right);
}

INLINE vec_ints vec_add_neighbours(vec_shorts values) {
    return (vec_ints)_mm256_madd_epi16((__m256i)values, _mm256_set1_epi16(1));
}

#include "kernels.h"

const cpu_isa cpu_isa_avx2 = KERNELS_NAMED("avx2", &byte_kernels, NULL, NULL);
