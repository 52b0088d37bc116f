// How a warp of the narrow product brings in 16 rows of weights, step by step, and multiplies them.
// Eight lanes copy each line of 128 bytes, since what limits a multiprocessor is the number of its
// requests. Rows past the end of the matrix repeat the last one.
#ifndef FERRULE_CUDA_NARROW_STREAMS_CUH
#define FERRULE_CUDA_NARROW_STREAMS_CUH

#include "linear.cuh"
#include "packed_steps.cuh"
#include "swizzle.cuh"

constexpr int stream_rows = 16;

struct weight_rows {
    const char *first;
    int32_t stride, last;

    __device__ weight_rows(const frk_matrix &matrix, int32_t feature, int32_t stride)
        : first(static_cast<const char *>(matrix.data) +
                (size_t)min(feature, matrix.rows - 1) * stride),
          stride(stride), last(max(matrix.rows - 1 - feature, 0)) {}

    // Copies `lanes` chunks of each row from this offset, each to place(row, chunk). Those from
    // `end` on are zero.
    template <int lanes, typename Place>
    __device__ __forceinline__ void fetch(int32_t offset, int32_t end, Place place) const {
        int chunk = threadIdx.x % lanes;
        offset += chunk * 16;
#pragma unroll
        for (int sweep = 0; sweep < stream_rows; sweep += 32 / lanes) {
            int row = sweep + threadIdx.x % 32 / lanes;
            stream_async(place(row, chunk),
                         first + (min(row, last) * stride + min(offset, end - 16)), offset < end,
                         streaming_policy());
        }
    }
};

// The steps that a block takes of each row.
struct step_range {
    int32_t first, count;
};

// Each `together` columns lie together for all the rows, a chunk of them at offset(row, chunk).
template <int columns, int together, typename Offset>
__device__ void copy_inputs(const linear_arguments &a, step_range steps, char *to, Offset offset) {
#pragma unroll 1
    for (int32_t row = 0; row < a.row_count; row++) {
#pragma unroll 1
        for (int32_t i = threadIdx.x; i < steps.count * columns / 8; i += linear_threads) {
            int32_t column = steps.first * columns + i * 8;
            copy_async(shared_address(to) + i / (together / 8) * a.row_count * together * 2 +
                           offset(row, i % (together / 8)),
                       a.in.data + row * a.in.stride + min(column, a.in.width - 8) * 2,
                       column < a.in.width);
        }
    }
    commit_copies();
}

struct plain_stream {
    static constexpr int columns = step_columns;
    static constexpr bool has_spare_registers = true;

    __host__ __device__ static int32_t input_bytes(int32_t rows) { return rows * columns * 2; }
    static int32_t stage_bytes(frk_format) { return stream_rows * row_bytes; }
    static int32_t header_bytes(frk_format, int32_t) { return 0; }

    __device__ static void fetch_inputs(const linear_arguments &a, step_range steps, char *to) {
        copy_inputs<columns, columns>(
            a, steps, to, [](int row, int chunk) { return offset_in_stage(row, chunk); });
    }

    template <typename Run>
    __device__ __forceinline__ static void open(const frk_matrix &matrix, int32_t feature,
                                                step_range, char *, Run run) {
        run(plain_stream{{matrix, feature, matrix.columns * 2}});
    }

    __device__ void fetch_headers() const {}

    __device__ void fetch(uint32_t stage, int32_t step) const {
        rows.fetch<chunks>(step * row_bytes, rows.stride,
                           [&](int row, int chunk) { return stage + offset_in_stage(row, chunk); });
    }

    __device__ void add_step(const char *stage, int32_t, const char *inputs, int32_t input_rows,
                             float (&sums)[4]) const {
        int lane = threadIdx.x % 32;
#pragma unroll
        for (int chunk = 0; chunk < chunks; chunk += 4) {
            uint4 x =
                load_matrices(shared_address(inputs) +
                              offset_in_stage(min(lane % 8, input_rows - 1), chunk + lane / 8));
            auto fragment = [&](int i) {
                return load_matrices(shared_address(stage) +
                                     offset_in_stage(lane % 16, chunk + i + lane / 16));
            };
            multiply_add(sums, fragment(0), x.x, x.y);
            multiply_add(sums, fragment(2), x.z, x.w);
        }
    }

    __device__ void finish(float (&)[4]) const {}

    weight_rows rows;
};

// A step has eight units. Its stage holds a line of codes for each row, and then another or the
// high bits. The factors and the scales of all the block's steps come first, and stay.
constexpr int stream_units = 8;
constexpr int line_bytes = stream_rows * 128;

struct header_layout {
    int32_t scales, stride; // in a row, after the factors

    // Rows are an odd number of chunks apart, which spreads them over the banks.
    __host__ __device__ header_layout(frk_format format, int32_t steps) {
        frk_packing packing = frk_packing_of(format);
        int32_t factors = frk_factor_count(format, steps * stream_units * FRK_UNIT);
        scales = factors ? divide_up(factors + 3, 4) * 16 : 0;
        stride = (scales + (packing.has_scales ? steps * stream_units * 2 : 0)) | 16;
    }
};

template <frk_format format>
class format_stream {
  public:
    __device__ format_stream(const frk_matrix &matrix, int32_t feature, step_range steps,
                             char *headers)
        : at(frk_planes_of(format, matrix.columns)), rows(matrix, feature, at.end),
          units(frk_unit_count(matrix.columns)), steps(steps), layout(format, steps.count),
          headers(headers) {}

    __device__ void fetch_headers() const {
        fetch_plane(0, layout.scales, first_factor() * 4, at.scales);
        if (frk_packing_of(format).has_scales) {
            fetch_plane(layout.scales, steps.count * 16, at.scales + steps.first * 16,
                        at.high_bits);
        }
    }

    __device__ __forceinline__ void fetch(uint32_t stage, int32_t step) const {
        int lines = f.has_byte_codes() ? 2 : 1;
#pragma unroll
        for (int line = 0; line < lines; line++) {
            rows.fetch<8>(at.codes + (step * lines + line) * 128, at.end, [&](int row, int chunk) {
                return stage + code_offset(line, row, chunk);
            });
        }
        int32_t high_bits = at.high_bits + step * 32 * f.high_words();
        auto place = [&](int row, int chunk) { return stage + high_offset(row, chunk * 16); };
        if (f.kind == five_bits) {
            rows.fetch<2>(high_bits, at.codes, place);
        } else if (f.kind == six_bits) {
            rows.fetch<4>(high_bits, at.codes, place);
        }
    }

  protected:
    // The lane's unit in that half of the step.
    __device__ __forceinline__ stored_unit read_unit(const char *stage, int32_t step, int half,
                                                     int row) const {
        int t = threadIdx.x % 4;
        int in_step = 4 * half + t;
        bool exists = frk_packing_of(format).block_columns == stream_units * FRK_UNIT ||
                      step * stream_units + in_step < units;
        int32_t scale = (step - steps.first) * stream_units + in_step;
        int32_t factor =
            (step * stream_units >> f.factor_shift) + (in_step >> f.factor_shift) - first_factor();
        const char *header = headers + row * layout.stride;
        auto scales = reinterpret_cast<const uint16_t *>(header + layout.scales);
        auto factors = reinterpret_cast<const uint32_t *>(header);
        auto codes = [&](int i) {
            return *reinterpret_cast<const uint4 *>(stage + (f.has_byte_codes()
                                                                 ? code_offset(half, row, 2 * t + i)
                                                                 : code_offset(0, row, in_step)));
        };
        const char *high = stage + high_offset(row, in_step * 4 * f.high_words());
        return {frk_scaling_of(format, exists ? scales[scale] : 0, exists ? factors[factor] : 0),
                codes(0), codes(1),
                f.kind == six_bits ? *reinterpret_cast<const uint2 *>(high)
                                   : uint2{*reinterpret_cast<const uint32_t *>(high)}};
    }

    const packed_format f = packed_format(format);

  private:
    // That of the first step, or one up to three earlier that starts a chunk.
    __device__ int32_t first_factor() const {
        return (steps.first * stream_units >> f.factor_shift) & ~3;
    }

    __device__ void fetch_plane(int32_t to, int32_t bytes, int32_t from, int32_t end) const {
#pragma unroll 1
        for (int32_t done = 0; done + (int32_t)threadIdx.x % 8 * 16 < bytes; done += 128) {
            rows.fetch<8>(from + done, end, [&](int row, int chunk) {
                return shared_address(headers) + row * layout.stride + to + done + chunk * 16;
            });
        }
    }

    // Swizzled, so that what two rows' lanes read together falls in different banks.
    __device__ uint32_t code_offset(int line, int row, int chunk) const {
        return line * line_bytes + row * 128 +
               (chunk ^ row % 2 * (f.has_byte_codes() ? 1 : 4)) * 16;
    }

    __device__ uint32_t high_offset(int row, int byte) const {
        return line_bytes + row * 32 * f.high_words() + byte;
    }

    frk_planes at;
    weight_rows rows;
    int32_t units;
    step_range steps;
    header_layout layout;
    const char *headers;
};

// Gives the tensor cores the weights themselves.
template <frk_format format>
class weight_stream : public format_stream<format> {
  public:
    using format_stream<format>::format_stream;

    __device__ __forceinline__ void add_step(const char *stage, int32_t step, const char *inputs,
                                             int32_t input_rows, float (&sums)[4]) const {
        int g = threadIdx.x % 32 / 4;
#pragma unroll 1
        for (int half = 0; half < 2; half++) {
            uint4 weights[2][4];
#pragma unroll
            for (int r = 0; r < 2; r++) {
                decode_pairs(this->f, this->read_unit(stage, step, half, g + 8 * r), weights[r]);
            }
            multiply_units(sums, weights, inputs + half * input_rows * packed_input_bytes,
                           min(g, input_rows - 1));
        }
    }

    __device__ void finish(float (&)[4]) const {}
};

template <template <frk_format> class Opened>
struct packed_stream_of {
    static constexpr int columns = stream_units * FRK_UNIT;
    static constexpr bool has_spare_registers = false;

    static int32_t stage_bytes(frk_format format) {
        return line_bytes / 4 * frk_packing_of(format).code_bits;
    }

    static int32_t header_bytes(frk_format format, int32_t steps) {
        return stream_rows * header_layout(format, steps).stride;
    }

    template <typename Run>
    __device__ __forceinline__ static void open(const frk_matrix &matrix, int32_t feature,
                                                step_range steps, char *headers, Run run) {
        with_format(matrix.type, [&](auto constant) {
            run(Opened<decltype(constant)::value>(matrix, feature, steps, headers));
        });
    }
};

struct packed_stream : packed_stream_of<weight_stream> {
    __host__ __device__ static int32_t input_bytes(int32_t rows) { return rows * columns * 2; }

    __device__ static void fetch_inputs(const linear_arguments &a, step_range steps, char *to) {
        copy_inputs<columns, packed_step_columns>(
            a, steps, to, [](int row, int chunk) { return packed_input_offset(row, chunk); });
    }
};

#endif
