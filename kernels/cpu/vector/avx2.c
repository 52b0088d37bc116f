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

#include "kernels.h"

const cpu_isa cpu_isa_avx2 = KERNELS_NAMED("avx2");
