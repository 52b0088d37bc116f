/* The compiler maps four lanes onto whatever the target has. */
#define LANES 4
#define REGISTERS 16
#define MAX_CHUNK 1024
#define DIRECT_ROWS 3

#include "lanes.h"

#ifdef __aarch64__
#include <arm_neon.h>
#endif

INLINE vec vec_splat(float value) { return (vec){value, value, value, value}; }

/* Fused only where every processor can: in software, fmaf is very slow. */
INLINE vec vec_multiply_add(vec a, vec b, vec addend) {
#ifdef __aarch64__
    return vfmaq_f32(addend, a, b);
#else
    return a * b + addend;
#endif
}

INLINE vec vec_max(vec a, vec b) { return VEC_SELECT(a > b, a, b); }

INLINE vec_bits load_halves(const void *data) {
    uint16_t halves __attribute__((vector_size(LANES * sizeof(uint16_t))));
    memcpy(&halves, data, sizeof halves);
    return __builtin_convertvector(halves, vec_bits);
}

INLINE vec vec_from_bfloat16(const void *data) { return (vec)(load_halves(data) << 16); }

INLINE vec vec_from_float16(const void *data) {
    vec_bits halves = load_halves(data);
    vec value = {0};
    UNROLL for (int lane = 0; lane < LANES; lane++) {
        value[lane] = frk_from_float16((uint16_t)halves[lane]);
    }
    return value;
}

INLINE float sum_lanes(vec value) { return (value[0] + value[2]) + (value[1] + value[3]); }

INLINE quad vec_sums(vec a, vec b, vec c, vec d) {
    return (quad){sum_lanes(a), sum_lanes(b), sum_lanes(c), sum_lanes(d)};
}

#include "kernels.h"

const cpu_isa cpu_isa_portable = KERNELS_NAMED("portable");
