// The narrow product of a lone row with packed matrices, whose time is that of its instructions.
// So the tensor cores get the codes unscaled, and the scales go onto the sums.
//
// A code's bits, left where they are, are a subnormal bfloat16 in proportion to it; the inputs are
// raised to keep the products in range. Each lane of four brings another unit, and the inputs'
// operand is zero outside a column of that lane's own, so the units' sums stay apart.
#ifndef FERRULE_CUDA_NARROW_CODES_CUH
#define FERRULE_CUDA_NARROW_CODES_CUH

#include "narrow_streams.cuh"

constexpr float input_raise = 0x1p26F;   // leaves room for inputs of 1e30
constexpr float code_domain = 0x1p-107F; // a raised 1 times the least bfloat16
constexpr float fp8_domain = 0x1p-94F;   // the same times an FP8 1, in bfloat16's places

// Of one step.
struct raised_inputs {
    uint4 chunks[stream_units][4]; // pairs 0, 2, 1 and 3 of eight columns
    float2 totals[stream_units];   // of each half of the unit, in the codes' domain
};

template <frk_format format>
class code_stream : public format_stream<format> {
    using format_stream<format>::f;

  public:
    using format_stream<format>::format_stream;

    // Each lane has the sums of its own units, of which `finish` makes the whole.
    __device__ __forceinline__ void add_step(const char *stage, int32_t step, const char *staged,
                                             int32_t, float (&sums)[4]) {
        int g = threadIdx.x % 32 / 4;
        int t = threadIdx.x % 4;
        auto inputs = reinterpret_cast<const raised_inputs *>(staged);
#pragma unroll
        for (int half = 0; half < 2; half++) {
#pragma unroll
            for (int i = 0; i < 4; i++) {
                if (g == 2 * t) {
                    x[i] = inputs->chunks[4 * half + t][i];
                }
            }
            stored_unit units[] = {this->read_unit(stage, step, half, g),
                                   this->read_unit(stage, step, half, g + 8)};
            float parts[2][4] = {};
            multiply(units, parts);
#pragma unroll
            for (int i = 0; i < 4; i += 2) {
                sums[i] = add_scaled(units[i / 2], {parts[0][i], parts[1][i]},
                                     inputs->totals[4 * half + t], sums[i]);
            }
        }
    }

    __device__ void finish(float (&sums)[4]) const {
#pragma unroll
        for (int i = 0; i < 4; i += 2) {
            sums[i] = warp_reduce<4>(sums[i], add()) *
                      (1 / (f.kind == fp8_bytes ? fp8_domain : code_domain));
        }
    }

  private:
    // Every other pair of four bits stays in the high nibbles, and so counts 16 times.
    __device__ uint32_t pair_of(const stored_unit &unit, int pair) const {
        auto unsigned_pair = [&](uint32_t bytes) {
            return __byte_perm(bytes ^ 0x80808080, 0, pair % 2 ? 0x4342 : 0x4140);
        };
        uint32_t nibbles = unit.words[pair / 4];
        switch (f.kind) {
        case four_bits:
            return (nibbles >> pair % 4 / 2 * 8) & (0x000F000F << pair % 2 * 4);
        case looked_up:
            return unsigned_pair(look_up(nibbles >> pair / 2 % 2 * 16, format == FRK_NVFP4));
        case signed_bytes:
            return unsigned_pair(unit.words[pair / 2]);
        case fp8_bytes:
            return fp8_bits(unit.words[pair / 2], pair % 2);
        default:
            return pair_of_codes(nibbles, unit.high, f.kind, pair, 0);
        }
    }

    // The two parts are those of the low and the high nibbles, or else of the unit's halves.
    __device__ __forceinline__ void multiply(const stored_unit (&units)[2],
                                             float (&parts)[2][4]) const {
#pragma unroll
        for (int i = 0; i < 8; i++) {
            int pair = i / 2 * 4 + i % 2;
            multiply_add(parts[f.kind == four_bits ? i % 2 : i / 4],
                         {pair_of(units[0], pair), pair_of(units[1], pair),
                          pair_of(units[0], pair + 2), pair_of(units[1], pair + 2)},
                         i % 2 ? x[i / 2].z : x[i / 2].x, i % 2 ? x[i / 2].w : x[i / 2].y);
        }
    }

    __device__ float add_scaled(const stored_unit &unit, float2 parts, float2 totals,
                                float sum) const {
        const frk_scaling &s = unit.scaling;
        if (f.kind == fp8_bytes) {
            return fmaf(has_fp8_nan(unit) ? NAN : s.scales[0], parts.x + parts.y, sum);
        }
        float bias = f.zero - 0x1p23F;
        if (f.kind == four_bits || bias == 0) {
            float whole = fmaf(parts.y, f.kind == four_bits ? 0x1p-4F : 1, parts.x);
            float offset = bias != 0 ? -bias * s.scales[0] : s.offset;
            return fmaf(s.scales[0], whole, fmaf(offset, totals.x + totals.y, sum));
        }
        return fmaf(s.scales[0], fmaf(-bias, totals.x, parts.x),
                    fmaf(s.scales[1], fmaf(-bias, totals.y, parts.y), sum));
    }

    uint4 x[4] = {};
};

struct packed_code_stream : packed_stream_of<code_stream> {
    __host__ __device__ static int32_t input_bytes(int32_t) { return sizeof(raised_inputs); }

    __device__ static void fetch_inputs(const linear_arguments &a, step_range steps, char *to) {
        static_assert(columns == 32 * 8, "a warp takes a step");
        int chunk = threadIdx.x % 32;
        auto row = reinterpret_cast<const uint16_t *>(a.in.data);
#pragma unroll 2
        for (int32_t step = threadIdx.x / 32; step < steps.count; step += linear_threads / 32) {
            int32_t column = (steps.first + step) * columns + chunk * 8;
            uint4 words = load_chunk(row + column, column < a.in.width);
            float4 even = unpack_bfloat16({words.x, words.z});
            float4 odd = unpack_bfloat16({words.y, words.w});
            float4 sum = even + odd;
            float total = warp_reduce<2>((sum.x + sum.y) + (sum.z + sum.w), add()) * code_domain;
            raised_inputs &inputs = reinterpret_cast<raised_inputs *>(to)[step];
            inputs.chunks[chunk / 4][chunk % 4] =
                octet{even * input_raise, odd * input_raise}.rounded();
            float2 &totals = inputs.totals[chunk / 4];
            if (chunk % 2 == 0) {
                (chunk % 4 ? totals.y : totals.x) = total;
            }
        }
    }
};

#endif
