// What the sm_90 products of many rows share. A block takes tiles of 128 rows by 128 or 256
// features. Each warp keeps the sums of 16 rows in registers, and finishes them by itself.
#ifndef FERRULE_CUDA_WIDE_PRODUCT_CUH
#define FERRULE_CUDA_WIDE_PRODUCT_CUH

#include "activation.cuh"
#include "warpgroup.cuh"

constexpr int wide_rows = 2 * warpgroup_rows;
constexpr int warp_rows = 16;
using wide_registers = register_shares<40>;

// A tile has two halves, which are its gate and its up features if it has such.
template <int features_>
struct wide_tiling {
    static constexpr int features = features_;
    static constexpr int half = features / 2;
    static constexpr int input_bytes = wide_rows * panel_row_bytes;
    static constexpr int half_bytes = half * panel_row_bytes;
    static constexpr int stage_bytes = input_bytes + 2 * half_bytes;
    static constexpr int stages = (192 << 10) / stage_bytes;

    // A warp finishes a few rows in each pass, through shared memory. A lane has a quad of each
    // half in four of them.
    static constexpr int lanes_per_row = half / 4;
    static constexpr int rows_together = 32 / lanes_per_row;
    static constexpr int pass_rows = 4 * rows_together;
    static constexpr int pass_stride = features + 8;
    static constexpr int pass_floats = pass_rows * pass_stride;

    static constexpr int passes = stages * stage_bytes;
    static constexpr int barriers = passes + computing_threads / 32 * pass_floats * sizeof(float);
    static constexpr int shared_bytes = barriers + slot_ring<stages>::barrier_bytes;

    __device__ static int quad_offset() { return threadIdx.x % lanes_per_row * 4; }
    __device__ static int row_in_pass(int k) {
        return k * rows_together + threadIdx.x % 32 / lanes_per_row;
    }
};

struct do_nothing {
    __device__ void operator()(int32_t) const {}
};

template <typename Tiling>
struct stage_ring : slot_ring<Tiling::stages> {
    uint32_t first;

    __device__ explicit stage_ring(const char *shared)
        : slot_ring<Tiling::stages>(shared_address(shared) + Tiling::barriers),
          first(shared_address(shared)) {}

    __device__ uint32_t inputs() const { return first + this->slot * Tiling::stage_bytes; }
    __device__ uint32_t weights(int half) const {
        return inputs() + Tiling::input_bytes + half * Tiling::half_bytes;
    }

    // Sums one or more steps into `early` and `late`, which take the two halves of each step's
    // columns and are usually the same array. `gathered` inputs came through copy_async.
    // Shorter arrays take only the first features. Each step calls `meanwhile` with the number
    // of steps left, counting itself.
    template <bool apart, bool gathered, int count, typename Meanwhile = do_nothing>
    __device__ __forceinline__ void multiply(float (&early)[count], float (&late)[count],
                                             int warpgroup, int32_t steps, int cluster_blocks,
                                             Meanwhile meanwhile = {}) {
        shared_barrier previous = {};
#pragma unroll 1
        for (int32_t step = 0; step < steps; step++) {
            this->await_filled();
            if (gathered) {
                publish_to_products();
            }
            uint64_t x = describe_panel(inputs() + warpgroup * warpgroup_rows * panel_row_bytes);
            uint64_t w = describe_panel(weights(0));
            begin_products();
            start_product(early, x, w, step > 0);
            start_product(early, x + 2, w + 2, true);
            start_product(late, x + 4, w + 4, step > 0 || !apart);
            start_product(late, x + 6, w + 6, true);
            commit_products();
            await_products<1>();
            if (step > 0) {
                previous.arrive_in_all(cluster_blocks);
            }
            previous = this->emptied();
            this->advance();
            meanwhile(steps - step);
        }
        await_products<0>();
        pin(early);
        pin(late);
        previous.arrive_in_all(cluster_blocks);
    }

    // For a warpgroup that has no rows in the tile.
    __device__ void skip(int32_t steps, int cluster_blocks) {
        for (int32_t step = 0; step < steps; step++) {
            this->await_filled();
            __syncwarp();
            this->emptied().arrive_in_all(cluster_blocks);
            this->advance();
        }
    }
};

// Calls epilogue.finish(first row, rows, values) for each pass over a warp's `rows`. The scales are
// those of the two rows that the lane has sums of.
template <typename Tiling, typename Epilogue>
__device__ __forceinline__ void finish_in_passes(char *shared, const float (&sums)[Tiling::half],
                                                 float2 scales, int32_t rows, Epilogue &epilogue) {
    float *values =
        reinterpret_cast<float *>(shared + Tiling::passes) + threadIdx.x / 32 * Tiling::pass_floats;
#pragma unroll 1
    for (int first = 0; first < rows; first += Tiling::pass_rows) {
        unsigned row = threadIdx.x % 32 / 4 - first % 8;
        auto stage = [&](int index, float scale) {
            float *to = values + row * Tiling::pass_stride + threadIdx.x % 4 * 2;
#pragma unroll
            for (int i = 0; i < Tiling::features / 8; i++) {
                *reinterpret_cast<float2 *>(to + 8 * i) = {sums[4 * i + index] * scale,
                                                           sums[4 * i + index + 1] * scale};
            }
        };
        __syncwarp();
        if (row < Tiling::pass_rows && first < 8) {
            stage(0, scales.x);
        } else if (row < Tiling::pass_rows) {
            stage(2, scales.y);
        }
        __syncwarp();
        epilogue.finish(first, rows, values);
    }
}

template <typename Tiling>
__device__ float4 quad_in_pass(const float *values, int k, int half) {
    return *reinterpret_cast<const float4 *>(values + Tiling::row_in_pass(k) * Tiling::pass_stride +
                                             half * Tiling::half + Tiling::quad_offset());
}

// Stores activation(first half) * second half or, without a gate, the activation of both.
template <typename Tiling>
struct activation_epilogue {
    char *starts[2]; // of this lane's quads in the warp's first row; null for one that is not kept
    size_t stride;
    fr_dtype type;
    fr_unary_function activation;
    bool gated;
    float4 biases[2];

    __device__ __forceinline__ void finish(int first, int32_t rows, const float *values) const {
#pragma unroll 1
        for (int half = 0; half < (gated ? 1 : 2); half++) {
            float4 y[4];
#pragma unroll
            for (int k = 0; k < 4; k++) {
                y[k] = quad_in_pass<Tiling>(values, k, half) + (half ? biases[1] : biases[0]);
            }
            activate_all(activation, y);
            char *start = half ? starts[1] : starts[0];
#pragma unroll
            for (int k = 0; k < 4; k++) {
                int row = first + Tiling::row_in_pass(k);
                y[k] = gated ? y[k] * (quad_in_pass<Tiling>(values, k, 1) + biases[1]) : y[k];
                if (start && row < rows) {
                    store_quad(start + row * stride, type, y[k]);
                }
            }
        }
    }
};

#endif
