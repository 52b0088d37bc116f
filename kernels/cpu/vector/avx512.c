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

#include "kernels.h"

const cpu_isa cpu_isa_avx512 = KERNELS_NAMED("avx512");
