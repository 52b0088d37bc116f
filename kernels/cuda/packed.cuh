// Reading packed matrices. On this device every format lies in the planes of formats.h, so that a
// unit's codes are aligned. The values have the same bits as frk_decode_row's.
#ifndef FERRULE_CUDA_PACKED_CUH
#define FERRULE_CUDA_PACKED_CUH

#include "primitives.cuh"

#include <cuda_fp8.h>
#include <type_traits>

__host__ __device__ inline size_t device_row_bytes(frk_format format, int32_t columns) {
    return frk_is_packed(format) ? frk_planes_of(format, columns).end
                                 : columns * frk_type_size(format);
}

__host__ __device__ inline const char *matrix_row(const frk_matrix &matrix, int32_t row) {
    return static_cast<const char *>(matrix.data) +
           row * device_row_bytes(matrix.type, matrix.columns);
}

// Formats that differ only in their scales and biases share their code.
enum code_kind { four_bits, five_bits, six_bits, looked_up, signed_bytes, fp8_bytes };

struct packed_format {
    frk_format format;
    code_kind kind;
    int factor_shift; // a unit's index, shifted by this, is its factor's
    float zero;       // what byte_value subtracts

    __device__ explicit packed_format(frk_format f = FRK_Q4_0) : format(f) {
        frk_packing packing = frk_packing_of(f);
        bool has_table = frk_has_table(f);
        kind = packing.code_bits == 8 ? (f == FRK_Q8_0 ? signed_bytes : fp8_bytes)
               : has_table            ? looked_up
                                      : code_kind(packing.code_bits - 4);
        factor_shift = packing.units_per_factor ? 31 - __clz(packing.units_per_factor) : 24;
        zero = 0x1p23F + (has_table || kind == signed_bytes ? 128 : packing.code_bias);
    }

    __device__ bool has_byte_codes() const { return kind >= signed_bytes; }
    __device__ int high_words() const { return kind <= six_bits ? kind : 0; }

    // Calls run(kind), with the kind as a constant.
    template <typename Run>
    __device__ __forceinline__ void with_kind(Run run) const {
        switch (kind) {
        case four_bits:
            return run(std::integral_constant<code_kind, four_bits>());
        case five_bits:
            return run(std::integral_constant<code_kind, five_bits>());
        case six_bits:
            return run(std::integral_constant<code_kind, six_bits>());
        case looked_up:
            return run(std::integral_constant<code_kind, looked_up>());
        case signed_bytes:
            return run(std::integral_constant<code_kind, signed_bytes>());
        default:
            return run(std::integral_constant<code_kind, fp8_bytes>());
        }
    }
};

// Eight neighbouring weights; a unit has four such.
struct octet {
    float4 low, high;

    __device__ uint4 rounded() const {
        return {pack_bfloat16(low.x, low.y), pack_bfloat16(low.z, low.w),
                pack_bfloat16(high.x, high.y), pack_bfloat16(high.z, high.w)};
    }
};

// The byte becomes the low bits of 2^23, which is quicker than a conversion.
__device__ inline float byte_value(uint32_t bytes, int index, float zero) {
    return __uint_as_float(__byte_perm(bytes, 0x4B000000, 0x7440 + index)) - zero;
}

__device__ inline float4 byte_values(uint32_t bytes, float zero) {
    return {byte_value(bytes, 0, zero), byte_value(bytes, 1, zero), byte_value(bytes, 2, zero),
            byte_value(bytes, 3, zero)};
}

// The table's signed bytes for the four low nibbles.
__device__ inline uint32_t look_up(uint32_t nibbles, bool is_e2m1) {
    uint64_t low = is_e2m1 ? FRK_E2M1_LOW_VALUES : FRK_IQ4_LOW_VALUES;
    uint64_t high = is_e2m1 ? FRK_E2M1_HIGH_VALUES : FRK_IQ4_HIGH_VALUES;
    return __byte_perm(__byte_perm(low, low >> 32, nibbles & 0x7777),
                       __byte_perm(high, high >> 32, nibbles & 0x7777),
                       0x3210 | (nibbles & 0x8888) >> 1);
}

// (bits & mask) | rest, which the compiler would take two instructions for.
__device__ inline uint32_t mask_onto(uint32_t bits, uint32_t mask, uint32_t rest) {
    uint32_t merged;
    asm("lop3.b32 %0, %1, %2, %3, 0xEA;" : "=r"(merged) : "r"(bits), "r"(mask), "r"(rest));
    return merged;
}

// The codes of one of a unit's 16 pairs of columns, in the halves of `rest`. `nibbles` is the word
// that has them.
__device__ inline uint32_t pair_of_codes(uint32_t nibbles, uint2 high, int high_bits, int pair,
                                         uint32_t rest) {
    uint32_t codes = mask_onto(nibbles >> pair % 4 * 4, 0x000F000F, rest);
    int field = frk_field_of(2 * pair, high_bits);
    uint32_t word = field < 32 ? high.x : high.y;
    word = field % 32 < 4 ? word << (4 - field % 32) : word >> (field % 32 - 4);
    return high_bits ? mask_onto(word, ((1 << high_bits) - 1) * 0x00100010, codes) : codes;
}

__device__ inline float4 fp8_values(uint32_t bytes) {
    float2 low = __half22float2(__nv_cvt_fp8x2_to_halfraw2(bytes & 0xFFFF, __NV_E4M3));
    float2 high = __half22float2(__nv_cvt_fp8x2_to_halfraw2(bytes >> 16, __NV_E4M3));
    return {low.x, low.y, high.x, high.y};
}

// Octet `index` of a unit. Only codes that are bytes have a second word, and `high` is the unit's.
template <code_kind kind>
__device__ __forceinline__ octet decode_octet(const packed_format &f, const frk_scaling &scaling,
                                              int index, uint2 codes, uint2 high) {
    octet values;
    if constexpr (kind == fp8_bytes) {
        values = {fp8_values(codes.x), fp8_values(codes.y)};
    } else if constexpr (kind == signed_bytes) {
        values = {byte_values(codes.x ^ 0x80808080, f.zero),
                  byte_values(codes.y ^ 0x80808080, f.zero)};
    } else if constexpr (kind == looked_up) {
        values = {byte_values(look_up(codes.x, f.format == FRK_NVFP4) ^ 0x80808080, f.zero),
                  byte_values(look_up(codes.x >> 16, f.format == FRK_NVFP4) ^ 0x80808080, f.zero)};
    } else {
        auto quad = [&](int pair) {
            return byte_values(__byte_perm(pair_of_codes(codes.x, high, kind, pair, 0),
                                           pair_of_codes(codes.x, high, kind, pair + 1, 0), 0x6420),
                               f.zero);
        };
        values = {quad(4 * index), quad(4 * index + 2)};
    }
    float scale = index < 2 ? scaling.scales[0] : scaling.scales[1];
    auto scaled = [&](float4 v) {
        return float4{fmaf(scale, v.x, scaling.offset), fmaf(scale, v.y, scaling.offset),
                      fmaf(scale, v.z, scaling.offset), fmaf(scale, v.w, scaling.offset)};
    };
    return {scaled(values.low), scaled(values.high)};
}

// For reading rows straight from global memory.
struct packed_reader {
    packed_format f;
    frk_planes at;

    __device__ packed_reader(frk_format format, int32_t columns)
        : f(format), at(frk_planes_of(format, columns)) {}

    __device__ octet read(const char *row, int32_t octet_index) const {
        int32_t unit = octet_index / 4;
        auto words = [&](int32_t plane) { return reinterpret_cast<const uint32_t *>(row + plane); };
        uint32_t factor = at.scales ? words(0)[unit >> f.factor_shift] : 0;
        uint16_t scales = at.high_bits > at.scales
                              ? reinterpret_cast<const uint16_t *>(row + at.scales)[unit]
                              : 0;
        uint2 high = {f.high_words() ? words(at.high_bits)[unit * f.high_words()] : 0,
                      f.high_words() > 1 ? words(at.high_bits)[unit * 2 + 1] : 0};
        uint2 codes = f.has_byte_codes()
                          ? reinterpret_cast<const uint2 *>(row + at.codes)[octet_index]
                          : uint2{words(at.codes)[octet_index], 0};
        frk_scaling scaling = frk_scaling_of(f.format, scales, factor);
        octet values;
        f.with_kind([&](auto kind) {
            values = decode_octet<decltype(kind)::value>(f, scaling, octet_index % 4, codes, high);
        });
        return values;
    }
};

// Out of line, as only the general kernels come here.
__device__ __noinline__ inline float4 load_four_packed(const char *row, frk_format format,
                                                       int32_t columns, int32_t first) {
    octet values = packed_reader(format, columns).read(row, first / 8);
    return first % 8 ? values.high : values.low;
}

// As load_four, for a row of a matrix in any format. `first` is a multiple of 4, and if fewer than
// four exist, the row ends there.
__device__ inline float4 load_four_weights(const char *row, const frk_matrix &matrix, int32_t first,
                                           int32_t count) {
    if (!frk_is_packed(matrix.type)) {
        return load_four(row, matrix.type, first, count);
    }
    return count > 0 ? load_four_packed(row, matrix.type, matrix.columns, first) : float4{};
}

#endif
