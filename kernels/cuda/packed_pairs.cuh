// Decoding packed weights for the tensor cores, two at a time in bfloat16 arithmetic. A code's
// value is exact in that; its scale, its offset and the weight are each rounded to it.
#ifndef FERRULE_CUDA_PACKED_PAIRS_CUH
#define FERRULE_CUDA_PACKED_PAIRS_CUH

#include "packed.cuh"

// Calls run(format), with the format as a constant.
template <frk_format first = FRK_Q8_0, frk_format end = FRK_FORMAT_COUNT, typename Run>
__device__ __forceinline__ void with_format(frk_format format, Run run) {
    constexpr frk_format middle = (first + end) / 2;
    if constexpr (middle == first) {
        run(std::integral_constant<frk_format, first>());
    } else if (format < middle) {
        with_format<first, middle>(format, run);
    } else {
        with_format<middle, end>(format, run);
    }
}

__device__ inline uint32_t fused_pairs(uint32_t a, uint32_t b, uint32_t addend) {
    uint32_t result;
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(addend));
    return result;
}

// For a constant that bfloat16 holds.
__device__ inline uint32_t exactly_twice(float x) { return (__float_as_uint(x) >> 16) * 0x10001; }

// A number below 128 that is put into this one's last bits is added to it.
constexpr uint32_t twice_128 = 0x43004300;

// The first or the second two bytes. The sign bit makes 128 into 256.
__device__ inline uint32_t signed_pair(uint32_t bytes, int second) {
    uint32_t raised = __byte_perm(bytes, twice_128, second ? 0x5352 : 0x5150);
    return fused_pairs(raised & 0xFF80FF80, exactly_twice(-1), raised & 0xFF7FFF7F);
}

// Likewise. The bits move to bfloat16's places, which makes the values 2^120 times too small.
__device__ inline uint32_t fp8_bits(uint32_t bytes, int second) {
    uint32_t extended;
    asm("prmt.b32 %0, %1, 0, %2;" : "=r"(extended) : "r"(bytes), "r"(second ? 0xB3A2 : 0x9180));
    return extended * 16 & 0x87F087F0;
}

// A unit's 32 weights. Only codes that are bytes go on in the last four words.
struct stored_unit {
    frk_scaling scaling;
    uint32_t words[8];
    uint2 high;

    __device__ stored_unit(frk_scaling scaling, uint4 codes, uint4 more, uint2 high)
        : scaling(scaling), words{codes.x, codes.y, codes.z, codes.w,
                                  more.x,  more.y,  more.z,  more.w},
          high(high) {}
};

// Which fp8_bits takes for 480.
__device__ inline bool has_fp8_nan(const stored_unit &unit) {
    uint32_t nans = 0;
#pragma unroll
    for (uint32_t bytes : unit.words) {
        nans |= (bytes & 0x7F7F7F7F) + 0x01010101;
    }
    return nans & 0x80808080;
}

__device__ __forceinline__ void decode_pairs(const packed_format &f, const stored_unit &unit,
                                             uint4 (&weights)[4]) {
    const uint32_t *words = unit.words;
    frk_scaling scaling = unit.scaling;
    frk_packing packing = frk_packing_of(f.format);
    // Counting from the middle code leaves little offset to be rounded.
    bool has_offset = f.kind <= six_bits && packing.code_bias == 0;
    float centre = 1 << (packing.code_bits - 1);
    scaling.offset = has_offset ? fmaf(centre, scaling.scales[0], scaling.offset) : 0;
    uint32_t offset = f.kind == fp8_bytes && has_fp8_nan(unit)
                          ? UINT32_MAX
                          : pack_bfloat16(scaling.offset, scaling.offset);
    auto weight = [&](int pair) {
        uint32_t values;
        if (f.kind == fp8_bytes) {
            values = fused_pairs(fp8_bits(words[pair / 2], pair % 2), exactly_twice(0x1p120F),
                                 exactly_twice(-0.0F));
        } else if (f.kind == signed_bytes) {
            values = signed_pair(words[pair / 2], pair % 2);
        } else if (f.kind == looked_up) {
            values = signed_pair(
                look_up(words[pair / 4] >> pair / 2 % 2 * 16, f.format == FRK_NVFP4), pair % 2);
        } else {
            values = fused_pairs(pair_of_codes(words[pair / 4], unit.high, f.kind, pair, twice_128),
                                 exactly_twice(1), exactly_twice(-128 - centre));
        }
        float scale = scaling.scales[pair / 8];
        return fused_pairs(values, pack_bfloat16(scale, scale), offset);
    };
#pragma unroll
    for (int i = 0; i < 4; i++) {
        weights[i] = {weight(4 * i), weight(4 * i + 1), weight(4 * i + 2), weight(4 * i + 3)};
    }
}

#endif
