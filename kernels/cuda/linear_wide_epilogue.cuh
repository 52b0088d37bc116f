// The epilogues of the sm_90 product of many rows. Each is made before its sums exist, which starts
// its loads, and then finishes them pass by pass with the arithmetic of linear_epilogue.cuh. Its
// during_step runs in each of the product's steps, outside exact mode.
#ifndef FERRULE_CUDA_LINEAR_WIDE_EPILOGUE_CUH
#define FERRULE_CUDA_LINEAR_WIDE_EPILOGUE_CUH

#include "linear_epilogue.cuh"
#include "wide_product.cuh"

struct wide_job {
    int32_t tile, split;
    int32_t first_row; // within the launch
    int32_t first_step, steps;
    feature_place halves[2];
};

// One warp's part of a job.
struct warp_job {
    const linear_arguments &a;
    const wide_job &job;
    bool leaves_partials;
    int32_t first_row; // in the step
    int32_t rows;
};

template <typename Tiling>
struct plain_epilogue : activation_epilogue<Tiling> {
    __device__ static void during_step(const warp_job &, int32_t) {}

    __device__ explicit plain_epilogue(const warp_job &w) {
        const linear_arguments &a = w.a;
        bool raw = w.leaves_partials;
        const view &out = a.segments[0].out;
        this->type = raw ? a.partial_type : out.type;
        this->stride = raw ? a.partial_stride * frk_type_size(this->type) : out.stride;
        this->activation = raw ? FR_IDENTITY : a.activation;
        this->gated = !raw && a.epilogue == FRK_GATED;
        size_t row = w.first_row + (raw ? w.job.split * a.row_count - a.first_row : 0);
        char *start = (raw ? static_cast<char *>(a.partials) : out.data) + row * this->stride;
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const segment_arguments &segment = a.segments[w.job.halves[half].segment];
            int32_t feature = w.job.halves[half].feature + Tiling::quad_offset();
            int32_t count = segment.weight.rows - feature;
            int32_t column = feature + (raw ? segment.first_partial : 0);
            this->starts[half] = count > 0 ? start + column * frk_type_size(this->type) : nullptr;
            this->biases[half] = segment.bias && !raw
                                     ? load_four(segment.bias, FR_FLOAT32, feature, count)
                                     : float4{};
        }
    }
};

template <typename Tiling>
class residual_epilogue {
    static constexpr int warps = computing_threads / 32, turns = warp_rows / 4 * warps;

  public:
    __device__ explicit residual_epilogue(const warp_job &w)
        : a(w.a), first_row(w.first_row), width(a.segments[0].weight.rows),
          first_feature(w.job.halves[0].feature) {
        if (w.job.steps < turns && (int32_t)threadIdx.x % 32 < w.rows) { // too few for during_step
            prefetch_to_l2(a.residual.row(first_row + threadIdx.x % 32) + first_feature * 4,
                           min(Tiling::features, width - first_feature) * 4);
        }
#pragma unroll
        for (int half = 0; half < 2; half++) {
            auto vector = [&](const float *from, float absent) {
                return from ? load_four(from, FR_FLOAT32, feature(half), width - feature(half))
                            : float4{absent, absent, absent, absent};
            };
            biases[half] = vector(a.segments[0].bias, 0);
            gains[half] = vector(a.next.gain, 1);
        }
    }

    // The warps take turns to prefetch four rows in each of the last steps. Earlier, the weights
    // would push them out of the L2 cache again. Faster, they would hold up the weights.
    __device__ __forceinline__ static void during_step(const warp_job &w, int32_t steps_left) {
        uint32_t turn = turns - steps_left - threadIdx.x / 32;
        bool is_due = turn < turns && turn % warps == 0;
        int32_t r = turn / warps * 4 + threadIdx.x % 32 / 8;
        int32_t offset = threadIdx.x % 8 * 32, feature = w.job.halves[0].feature + offset;
        if (is_due && r < w.rows && offset < Tiling::features && feature < w.a.residual.width) {
            prefetch_line(w.a.residual.row(w.first_row + r) + feature * sizeof(float));
        }
    }

    // Each pass asks for the next one's residuals.
    __device__ __forceinline__ void finish(int first, int32_t rows, const float *values) {
#pragma unroll
        for (int k = 0; first == 0 && k < 4; k++) {
            load(k, Tiling::row_in_pass(k), rows);
        }
#pragma unroll
        for (int k = 0; k < 4; k++) {
            int r = first + Tiling::row_in_pass(k);
            float4 y[2];
#pragma unroll
            for (int half = 0; half < 2; half++) {
                y[half] = residuals[k][half] +
                          (quad_in_pass<Tiling>(values, k, half) + biases[half]) * a.scale;
            }
            load(k, r + Tiling::pass_rows, rows);
            store(first_row + r, r < rows, y);
        }
    }

  private:
    __device__ int32_t feature(int half) const {
        return first_feature + half * Tiling::half + Tiling::quad_offset();
    }

    __device__ __forceinline__ void load(int k, int r, int32_t rows) {
#pragma unroll
        for (int half = 0; half < 2; half++) {
            residuals[k][half] = {};
            if (r < rows && feature(half) < width) {
                residuals[k][half] = *reinterpret_cast<const float4 *>(
                    a.residual.row(first_row + r) + feature(half) * sizeof(float));
            }
        }
    }

    // The squares add up as in hand_over_quad. Each 16 lanes end with those of one tile of a row.
    __device__ __forceinline__ void store(int32_t row, bool exists, const float4 (&y)[2]) const {
        const view &out = a.segments[0].out;
        float squares[2];
#pragma unroll
        for (int half = 0; half < 2; half++) {
            bool kept = exists && feature(half) < width;
            squares[half] = kept ? sum_of_squares(y[half]) : 0;
            if (kept) {
                store_quad(out.data + row * out.stride + feature(half) * sizeof(float), FR_FLOAT32,
                           y[half]);
            }
            if (kept && a.next.input) {
                store_quad(a.next.input + (size_t)row * width + feature(half), FR_BFLOAT16,
                           y[half] * gains[half]);
            }
        }
        constexpr bool two_tiles = Tiling::features > tile_features;
        bool second = two_tiles && threadIdx.x % 32 >= 16;
        float other = second ? squares[0] : squares[1];
        other = two_tiles ? __shfl_xor_sync(whole_warp, other, 16) : other;
        float total = warp_reduce<16>((second ? squares[1] : squares[0]) + other, add());
        int32_t tile = first_feature / tile_features + second;
        int32_t tiles = divide_up(width, tile_features);
        if (a.next.input && exists && tile < tiles && threadIdx.x % 16 == 0) {
            a.next.square_sums[(size_t)row * tiles + tile] = total;
        }
    }

    const linear_arguments &a;
    int32_t first_row, width, first_feature;
    float4 biases[2], gains[2], residuals[4][2];
};

template <typename Tiling>
class heads_epilogue {
  public:
    __device__ static void during_step(const warp_job &, int32_t) {}

    __device__ explicit heads_epilogue(const warp_job &w)
        : segment(w.a.segments[w.job.halves[0].segment]),
          offset(2 * Tiling::quad_offset() & -segment.heads.head_size),
          quads(segment.heads, (2 * Tiling::quad_offset() - offset) / 8) {
        const head_steps &steps = segment.heads;
        int32_t feature = w.job.halves[0].feature + offset;
        exists = feature < segment.weight.rows;
        to_head = steps.head_distance(segment.out) * (feature / steps.head_size);
        const float *starts[5];
        quads.find_vectors(exists ? offset_or_null(segment.bias, feature) : nullptr, starts);
        load_together(starts, 4, vectors);
        row = w.first_row + threadIdx.x % 32;
        if ((int32_t)threadIdx.x % 32 < w.rows) {
            position = steps.positions[row];
            table_start = steps.table_starts ? steps.table_starts[row] : 0;
        }
    }

    __device__ __forceinline__ void finish(int first, int32_t, const float *values) {
        const head_steps &steps = segment.heads;
        if (first == 0 && position >= 0) {
            first_head =
                steps.destination(segment.out, row, steps.place_at(position, table_start), 0);
        }
        head_quads::row rows[4];
#pragma unroll
        for (int k = 0; k < 4; k++) {
            int r = Tiling::row_in_pass(k);
            int32_t at = __shfl_sync(whole_warp, position, first + r);
            char *to = (char *)__shfl_sync(whole_warp, (uintptr_t)first_head, first + r);
            rows[k] = {values + r * Tiling::pass_stride + offset, 1, at,
                       exists && at >= 0 ? to + to_head : nullptr};
        }
        quads.finish(vectors, rows, steps.stored_type(segment.out));
    }

  private:
    const segment_arguments &segment;
    int32_t offset; // of this lane's head in the tile
    head_quads quads;
    bool exists;
    size_t to_head;
    float4 vectors[5] = {{}, {}, {1, 1, 1, 1}, {1, 1, 1, 1}};
    int32_t row, position = -1, table_start = 0; // these four are of the row with the lane's number
    char *first_head = nullptr;
};

#endif
