// A warp's product with 16 packed rows on the tensor cores, in steps of four units.
//
// With g = lane / 4 and t = lane % 4, a lane decodes unit t of the rows g and g + 8. That gives the
// instruction its columns in another order, so the lane reads the inputs in the same one.
#ifndef FERRULE_CUDA_PACKED_STEPS_CUH
#define FERRULE_CUDA_PACKED_STEPS_CUH

#include "packed_pairs.cuh"

constexpr int packed_step_columns = 4 * FRK_UNIT;
constexpr int packed_input_chunks = packed_step_columns / 8; // of 16 bytes, in a row of a step
constexpr int packed_input_bytes = packed_step_columns * 2;

// A warp's part of a stage. A header is a chunk of 16 bytes for each row, and a plane of codes has
// one for each unit of each row. The second plane and the high bits are never both there.
constexpr int header_bytes = 16 * 16;
constexpr int factors_in_stage = 0;
constexpr int scales_in_stage = header_bytes;
constexpr int codes_in_stage = 2 * header_bytes;
constexpr int extra_in_stage = codes_in_stage + 4 * header_bytes;
constexpr int most_warp_stage_bytes = extra_in_stage + 4 * header_bytes;

__host__ __device__ inline int warp_stage_bytes(frk_format format) {
    return extra_in_stage + (frk_packing_of(format).code_bits - 4) * header_bytes;
}

// Swizzled, so that the units of two rows fall in different banks.
__device__ inline uint32_t packed_input_offset(int row, int chunk) {
    return row * packed_input_bytes + (chunk ^ (chunk / 8 | row % 2 * 2)) * 16;
}

// A lane gives its unit of the rows g and g + 8, and reads that of one row of the inputs.
__device__ inline void multiply_units(float (&sums)[4], const uint4 (&weights)[2][4],
                                      const char *inputs, int row) {
#pragma unroll
    for (int i = 0; i < 4; i++) {
        uint4 x = *reinterpret_cast<const uint4 *>(
            inputs + packed_input_offset(row, threadIdx.x % 4 * 4 + i));
        uint4 upper = weights[0][i];
        uint4 lower = weights[1][i];
        multiply_add(sums, {upper.x, lower.x, upper.y, lower.y}, x.x, x.y);
        multiply_add(sums, {upper.z, lower.z, upper.w, lower.w}, x.z, x.w);
    }
}

// A chunk of a header may serve several steps, and is fetched for the first alone. So each header
// goes round the stages at its own pace, which is never faster than the steps'.
struct header_cursor {
    int stage = -1;

    // True if the step begins a chunk that lasts 2^shift steps.
    __device__ bool enter(int32_t step, int shift, int stages) {
        bool is_fresh = stage < 0 || (step & ((1 << shift) - 1)) == 0;
        stage = !is_fresh ? stage : stage + 1 == stages ? 0 : stage + 1;
        return is_fresh;
    }
};

// Where a warp's parts of the stages lie.
template <typename Address>
struct warp_ring {
    Address first;
    int stage_bytes;
    int stages;

    __device__ Address operator[](int stage) const { return first + stage * stage_bytes; }
};

// Of a row's four lanes, one fetches its factors, one its scales, and two its high bits.
class packed_fetcher {
  public:
    // Rows past the end of the matrix repeat the last one.
    __device__ void aim(const frk_matrix &matrix, int32_t first_row) {
        packed_format f(matrix.type);
        frk_planes at = frk_planes_of(matrix.type, matrix.columns);
        int t = threadIdx.x % 4;
#pragma unroll
        for (int i = 0; i < 2; i++) {
            int32_t row = min(first_row + i * 8 + (int32_t)threadIdx.x % 32 / 4, matrix.rows - 1);
            rows[i] = static_cast<const char *>(matrix.data) + (size_t)row * at.end;
        }
        codes = at.codes + 16 * t;
        end = at.end;
        has_byte_codes = f.has_byte_codes();
        bool has_header = t == 0   ? at.scales > 0
                          : t == 1 ? at.high_bits > at.scales
                                   : t - 2 < f.high_words();
        header = t == 0 ? 0 : t == 1 ? at.scales : at.high_bits + 16 * (t - 2);
        header_stride = !has_header ? 0 : t < 2 ? 16 : 16 * f.high_words();
        header_shift = t == 0 ? f.factor_shift : t == 1;
    }

    __device__ void fetch(const warp_ring<uint32_t> &ring, int stage, int32_t step) {
        int g = threadIdx.x % 32 / 4;
        int t = threadIdx.x % 4;
        if (cursor.enter(step, header_shift, ring.stages) && header_stride) {
            uint32_t to = ring[cursor.stage] +
                          (t < 2 ? t * header_bytes : extra_in_stage + (t - 2) * header_bytes);
            fetch_pair(to + g * 16, 8 * 16, header + (step >> header_shift) * header_stride);
        }
        uint32_t to = ring[stage] + codes_in_stage + g * 64;
        if (!has_byte_codes) {
            return fetch_pair(to + t * 16, 8 * 64, codes + step * 64);
        }
        fetch_pair(to + t * 16, 8 * 64, codes + step * 128);
        fetch_pair(to + (extra_in_stage - codes_in_stage) + (t ^ 1) * 16, 8 * 64,
                   codes + step * 128 + 64);
    }

  private:
    __device__ void fetch_pair(uint32_t to, int apart, int32_t offset) const {
#pragma unroll
        for (int i = 0; i < 2; i++) {
            stream_async(to + i * apart, rows[i] + min(offset, end - 16), offset < end, policy);
        }
    }

    const char *rows[2];
    int32_t codes, end, header; // offsets in a row
    int header_stride;          // 0 if this lane has no header
    int header_shift;
    bool has_byte_codes;
    header_cursor cursor;
    uint64_t policy = streaming_policy();
};

class packed_multiplier {
  public:
    __device__ void aim(const frk_matrix &matrix) {
        format = matrix.type;
        units = frk_unit_count(matrix.columns);
    }

    // Every step comes here, in the order that they were fetched. The sums are laid out as
    // multiply_add leaves them, and only the groups that hold one of `rows` change.
    template <int row_groups>
    __device__ __forceinline__ void add_step(const warp_ring<const char *> &ring, int stage,
                                             int32_t step, const char *inputs, int32_t rows,
                                             float (&sums)[row_groups][4]) {
        uint4 weights[2][4];
        with_format(format, [&](auto constant) {
            decode(packed_format(decltype(constant)::value), ring, stage, step, weights);
        });
#pragma unroll
        for (int group = 0; group < row_groups; group++) {
            if (group == 0 || group * 8 < rows) {
                multiply_units(sums[group], weights, inputs, group * 8 + threadIdx.x % 32 / 4);
            }
        }
    }

  private:
    template <typename T>
    __device__ static T at(const char *address) {
        return *reinterpret_cast<const T *>(address);
    }

    // For a constant format, the reads of what it lacks compile to nothing.
    __device__ __forceinline__ void decode(const packed_format &f,
                                           const warp_ring<const char *> &ring, int stage,
                                           int32_t step, uint4 (&weights)[2][4]) {
        int g = threadIdx.x % 32 / 4;
        int t = threadIdx.x % 4;
        int32_t unit = 4 * step + t;
        factors.enter(step, f.factor_shift, ring.stages);
        scales.enter(step, 1, ring.stages);
        const char *factor =
            ring[factors.stage] + factors_in_stage + (unit >> f.factor_shift & 3) * 4;
        const char *scale = ring[scales.stage] + scales_in_stage + (unit & 7) * 2;
        // Bytes have two units in each plane, and the second plane swaps a unit's chunks.
        int first = f.has_byte_codes() ? t / 2 * (extra_in_stage - codes_in_stage + 16) + t % 2 * 32
                                       : t * 16;
        const char *codes = ring[stage] + codes_in_stage + g * 64;
        const char *extra = ring[stage] + extra_in_stage;
#pragma unroll
        for (int r = 0; r < 2; r++) {
            int row = (g + 8 * r) * 16;
            frk_scaling scaling =
                frk_scaling_of(f.format, unit < units ? at<uint16_t>(scale + row) : 0,
                               unit < units ? at<uint32_t>(factor + row) : 0);
            uint2 high = f.kind == five_bits
                             ? uint2{at<uint32_t>(extra + row + t * 4)}
                             : at<uint2>(extra + t / 2 * header_bytes + row + t % 2 * 8);
            decode_pairs(f,
                         {scaling, at<uint4>(codes + r * 8 * 64 + first),
                          at<uint4>(codes + r * 8 * 64 + (first ^ 16)), high},
                         weights[r]);
        }
    }

    frk_format format;
    int32_t units;
    header_cursor factors, scales;
};

#endif
