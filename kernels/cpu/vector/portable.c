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
    vec_halves halves;
    memcpy(&halves, data, sizeof halves);
    return __builtin_convertvector(halves, vec_bits);
}

INLINE vec vec_from_bfloat16(const void *data) { return (vec)(load_halves(data) << 16); }

INLINE vec vec_from_float16(const void *data) {
#ifdef __aarch64__
    return vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8(data)));
#else
    vec_bits halves = load_halves(data);
    vec_ints rest = (vec_ints)(halves & 0x7FFFU);
    vec_ints exponent_shift = (112 << 23) + ((rest >= 0x7C00) & 112 << 23);
    vec size = VEC_SELECT(rest < 0x400, __builtin_convertvector(rest, vec) * 0x1p-24F,
                          (vec)((rest << 13) + exponent_shift));
    return (vec)((vec_bits)size | (halves & 0x8000U) << 16);
#endif
}

INLINE float sum_lanes(vec value) { return (value[0] + value[2]) + (value[1] + value[3]); }

INLINE quad vec_sums(vec a, vec b, vec c, vec d) {
    return (quad){sum_lanes(a), sum_lanes(b), sum_lanes(c), sum_lanes(d)};
}

INLINE vec_halves vec_extend_bytes(const void *data) {
    int8_t bytes __attribute__((vector_size(LANES)));
    memcpy(&bytes, data, sizeof bytes);
    return __builtin_convertvector(bytes, vec_halves);
}

INLINE vec_halves vec_low_halves(vec_bits words) {
    return __builtin_convertvector(words, vec_halves);
}

INLINE void vec_transpose(const lane_rows *rows, size_t offset, vec_bits words[4]) {
    vec_bits a = (vec_bits)vec_load(lane_row(rows, 0, offset));
    vec_bits b = (vec_bits)vec_load(lane_row(rows, 1, offset));
    vec_bits c = (vec_bits)vec_load(lane_row(rows, 2, offset));
    vec_bits d = (vec_bits)vec_load(lane_row(rows, 3, offset));
    UNROLL for (int w = 0; w < 4; w++) { words[w] = (vec_bits){a[w], b[w], c[w], d[w]}; }
}

#ifdef __aarch64__
INLINE vec_bits vec_look_up(vec_bits bytes, uint64_t low_table, uint64_t high_table) {
    uint8x16_t table = vcombine_u8(vcreate_u8(low_table), vcreate_u8(high_table));
    return (vec_bits)vqtbl1q_u8(table, (uint8x16_t)bytes);
}

INLINE vec_shorts vec_byte_products(vec_bits codes, vec_bits inputs, bool codes_may_be_negative) {
    (void)codes_may_be_negative;
    int8x16_t left = (int8x16_t)codes;
    int8x16_t right = (int8x16_t)inputs;
    return vpaddq_s16(vmull_s8(vget_low_s8(left), vget_low_s8(right)), vmull_high_s8(left, right));
}

INLINE vec_ints vec_add_neighbours(vec_shorts values) { return vpaddlq_s16(values); }
#else
INLINE vec_bits vec_look_up(vec_bits bytes, uint64_t low_table, uint64_t high_table) {
    const uint64_t table[] = {low_table, high_table};
    uint8_t *each = (uint8_t *)&bytes;
    for (size_t i = 0; i < sizeof bytes; i++) {
        each[i] = ((const uint8_t *)table)[each[i]];
    }
    return bytes;
}

INLINE vec_shorts low_bytes(vec_bits words) { return (vec_shorts)(words << 8) >> 8; }

INLINE vec_shorts vec_byte_products(vec_bits codes, vec_bits inputs, bool codes_may_be_negative) {
    (void)codes_may_be_negative;
    return low_bytes(codes) * low_bytes(inputs) +
           ((vec_shorts)codes >> 8) * ((vec_shorts)inputs >> 8);
}

INLINE vec_ints vec_add_neighbours(vec_shorts values) {
    return ((vec_ints)((vec_bits)values << 16) >> 16) + ((vec_ints)values >> 16);
}
#endif

#include "kernels.h"

const cpu_isa cpu_isa_portable = KERNELS_NAMED("portable", &byte_kernels, NULL, NULL);
