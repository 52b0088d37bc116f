// Finishing one unit of a product for up to tile_rows rows, by one block.
#ifndef FERRULE_CUDA_LINEAR_EPILOGUE_CUH
#define FERRULE_CUDA_LINEAR_EPILOGUE_CUH

#include "delta_up.cuh"
#include "linear.cuh"

constexpr int sum_padding = 4;
constexpr int sum_capacity = tile_rows * (tile_features + sum_padding);  // floats of shared memory
static_assert(down_scratch_floats <= 8 * (tile_features + sum_padding)); // the fewest sums

// The rows and features that a block works on.
struct work_unit {
    int32_t first_row; // within the launch
    int32_t row_count;
    int32_t segment;
    int32_t first_feature;
    int32_t first_tile;
};

__device__ inline work_unit find_unit(const linear_arguments &a, int32_t index, int32_t first_row,
                                      int32_t most_rows) {
    int32_t row_count = min(most_rows, a.row_count - first_row);
    if (a.epilogue == FRK_GATED) {
        return {first_row, row_count, 0, index * (tile_features / 2), index};
    }
    int32_t s = a.segment_count - 1;
    while (index < a.segments[s].first_unit) {
        s--;
    }
    return {first_row, row_count, s, (index - a.segments[s].first_unit) * a.unit_features,
            index * (a.unit_features / tile_features)};
}

__device__ inline int32_t first_block_of(const linear_arguments &a, int32_t tile) {
    return tile * a.steps_per_tile / a.steps_per_block;
}

__device__ inline int32_t splits_of(const linear_arguments &a, int32_t tile) {
    return a.steps_per_block ? ((tile + 1) * a.steps_per_tile - 1) / a.steps_per_block -
                                   first_block_of(a, tile) + 1
                             : a.splits;
}

__device__ inline feature_place place_in_unit(const linear_arguments &a, const work_unit &unit,
                                              int32_t offset) {
    constexpr int half = tile_features / 2;
    return a.epilogue == FRK_GATED
               ? feature_place{offset / half, unit.first_feature + offset % half}
               : feature_place{unit.segment, unit.first_feature + offset};
}

// The column among the partial sums, or -1 past the end of the matrix.
__device__ inline int32_t partial_column(const linear_arguments &a, const work_unit &unit,
                                         int32_t offset) {
    feature_place place = place_in_unit(a, unit, offset);
    const segment_arguments &segment = a.segments[place.segment];
    return place.feature < segment.weight.rows ? segment.first_partial + place.feature : -1;
}

// What the epilogue needs to know of each row, gathered ahead of it. Lives in shared memory.
struct row_facts {
    float scale;
    row_place places[FRK_MAX_SEGMENTS];
};

// Reads only the step's data. Valid after the next barrier.
__device__ inline void find_row_places(const linear_arguments &a, const work_unit &unit,
                                       row_facts *facts) {
    int32_t r = threadIdx.x % tile_rows;
    int32_t s = threadIdx.x / tile_rows;
    if (a.epilogue == FRK_HEADS && r < unit.row_count && s < a.segment_count) {
        facts[r].places[s] = a.segments[s].heads.place_of(a.first_row + unit.first_row + r);
    }
}

// The norm's scale for each row, from four threads a row. Valid after the next barrier.
__device__ inline void compute_row_scales(const linear_arguments &a, const work_unit &unit,
                                          row_facts *facts) {
    int32_t r = threadIdx.x / 4;
    float squares = 0;
    if (a.square_sums && r < unit.row_count) {
        const float *sums =
            a.square_sums + (size_t)(a.first_row + unit.first_row + r) * a.sums_per_row;
#pragma unroll 8
        for (int32_t i = threadIdx.x % 4; i < a.sums_per_row; i += 4) {
            squares += sums[i];
        }
    }
    squares = warp_reduce<4>(squares, add());
    if (threadIdx.x % 4 == 0) {
        facts[r].scale = a.square_sums ? rsqrtf(squares / a.in.width + a.epsilon) : 1;
    }
}

// Adds up the splits into sums[row][unit_features + sum_padding]. A thread takes one quad of
// several rows and several splits at once, so that the loads overlap.
template <int together, int splits_together>
__device__ void gather_partials(const linear_arguments &a, const work_unit &unit, float *sums) {
    constexpr int warps = linear_threads / 32;
    size_t split_stride = (size_t)a.row_count * a.partial_stride;
    for (int32_t offset = threadIdx.x % 32 * 4; offset < a.unit_features; offset += tile_features) {
        int32_t column = partial_column(a, unit, offset);
        int32_t splits = column < 0 ? 0 : splits_of(a, unit.first_tile + offset / tile_features);
        for (int32_t first = threadIdx.x / 32; first < unit.row_count; first += together * warps) {
            size_t start = (size_t)(unit.first_row + first) * a.partial_stride + column;
            auto exists = [&](int k, int32_t split) {
                return first + k * warps < unit.row_count && split < splits;
            };
            float4 total[together] = {};
            if (a.partial_type == FR_BFLOAT16) {
                const uint16_t *from = static_cast<const uint16_t *>(a.partials) + start;
#pragma unroll
                for (int k = 0; k < together; k++) {
                    const uint2 *quad =
                        reinterpret_cast<const uint2 *>(from + k * warps * a.partial_stride);
                    total[k] = unpack_bfloat16(exists(k, 0) ? *quad : uint2{});
                }
            }
            for (int32_t s = 0; a.partial_type == FR_FLOAT32 && s < splits; s += splits_together) {
                const float *from =
                    static_cast<const float *>(a.partials) + start + s * split_stride;
                float4 parts[splits_together * together];
#pragma unroll
                for (int i = 0; i < splits_together * together; i++) {
                    const float *quad = from + i / together * split_stride +
                                        i % together * warps * a.partial_stride;
                    parts[i] = exists(i % together, s + i / together)
                                   ? __ldcg(reinterpret_cast<const float4 *>(quad))
                                   : float4{};
                }
#pragma unroll
                for (int i = 0; i < splits_together * together; i++) {
                    total[i % together] = total[i % together] + parts[i];
                }
            }
#pragma unroll
            for (int k = 0; k < together; k++) {
                if (first + k * warps < unit.row_count) {
                    float *row = sums + (first + k * warps) * (a.unit_features + sum_padding);
                    *reinterpret_cast<float4 *>(row + offset) = total[k];
                }
            }
        }
    }
}

__device__ inline float4 activate(fr_unary_function function, float4 y) {
    if (function == FR_SILU) {
        auto silu = [](float x) { return __fdividef(x, 1 + __expf(fminf(-x, 80))); };
        return {silu(y.x), silu(y.y), silu(y.z), silu(y.w)};
    }
#pragma unroll 1
    for (int i = 0; function != FR_IDENTITY && i < 4; i++) {
        y = {y.y, y.z, y.w, frk_apply_unary(function, y.x, 0)};
    }
    return y;
}

__device__ inline void finish_any_heads(const linear_arguments &a, const work_unit &unit,
                                        const float *sums, const row_facts *facts) {
    const segment_arguments &segment = a.segments[unit.segment];
    int32_t head_size = segment.heads.head_size;
    int32_t heads = min(a.unit_features, segment.weight.rows - unit.first_feature) / head_size;
    for (int32_t i = threadIdx.x / 32; i < unit.row_count * heads; i += linear_threads / 32) {
        int32_t r = i / heads;
        int32_t offset = i % heads * head_size;
        int32_t feature = unit.first_feature + offset;
        const float *from = sums + r * (a.unit_features + sum_padding) + offset;
        finish_head(segment.heads, segment.out, a.first_row + unit.first_row + r,
                    facts[r].places[unit.segment], feature / head_size, [&](int e) {
                        float y = from[e] * facts[r].scale;
                        return segment.bias ? y + segment.bias[feature + e] : y;
                    });
    }
}

__device__ inline void finish_heads(const linear_arguments &a, const work_unit &unit,
                                    const float *sums, const row_facts *facts) {
    const segment_arguments &segment = a.segments[unit.segment];
    const head_steps &steps = segment.heads;
    if (!head_quads::suit(steps)) {
        return finish_any_heads(a, unit, sums, facts);
    }
    int32_t threads_per_row = a.unit_features / 8;
    int32_t element = threadIdx.x % threads_per_row * 8;
    int32_t offset = element & -steps.head_size;
    int32_t feature = unit.first_feature + offset;
    bool exists = feature < segment.weight.rows;
    int32_t head = feature / steps.head_size;
    head_quads quads(steps, (element - offset) / 8,
                     exists ? offset_or_null(segment.bias, feature) : nullptr);
    int32_t rows_at_once = linear_threads / threads_per_row;
    int32_t first_of_warp = threadIdx.x / 32 * 32 / threads_per_row;
    int32_t in_warp = threadIdx.x % 32 / threads_per_row;
#pragma unroll 1
    for (int32_t first = first_of_warp; first < unit.row_count; first += rows_at_once) {
        int32_t r = min(first + in_warp, unit.row_count - 1);
        row_place place = facts[r].places[unit.segment];
        bool kept = exists && r == first + in_warp && place.position >= 0;
        char *to =
            kept ? steps.destination(segment.out, a.first_row + unit.first_row + r, place, head)
                 : nullptr;
        quads.finish(sums + r * (a.unit_features + sum_padding) + offset, facts[r].scale,
                     place.position, to, steps.stored_type(segment.out));
    }
}

// By a warp that holds one tile of a row. The next product takes only widths that are whole quads.
__device__ inline void hand_over_quad(const handover &next, int32_t row, int32_t width,
                                      int32_t feature, float4 y, float4 gain) {
    int32_t count = width - feature;
    store_four(next.input + (size_t)row * width, FR_BFLOAT16, feature, count, y * gain);
    float squares = warp_reduce(count > 0 ? sum_of_squares(y) : 0, add());
    if (threadIdx.x % 32 == 0) {
        next.square_sums[(size_t)row * divide_up(width, tile_features) + feature / tile_features] =
            squares;
    }
}

// Every epilogue but FRK_HEADS. A thread takes four features; without a gate, a warp takes a row.
template <int together>
__device__ void finish_features(const linear_arguments &a, const work_unit &unit, const float *sums,
                                const row_facts *facts) {
    const segment_arguments &first = a.segments[0];
    bool gated = a.epilogue == FRK_GATED;
    int32_t quads = (gated ? tile_features / 2 : tile_features) / 4;
    int32_t rows_at_once = linear_threads / quads;
    int32_t offset = threadIdx.x % quads * 4;
    int32_t feature = unit.first_feature + offset;
    int32_t count = first.weight.rows - feature;
    int32_t first_row = a.first_row + unit.first_row;
#pragma unroll 1
    for (int32_t start = threadIdx.x / quads; start < unit.row_count;
         start += together * rows_at_once) {
        enum { bias, up_bias, next_gain, residuals };
        const float *starts[residuals + together] = {
            offset_or_null(first.bias, feature),
            offset_or_null(gated ? a.segments[1].bias : nullptr, feature),
            offset_or_null(a.next.gain, feature)};
#pragma unroll
        for (int k = 0; k < together; k++) {
            int32_t r = start + k * rows_at_once;
            if (a.epilogue == FRK_RESIDUAL && r < unit.row_count) {
                starts[residuals + k] =
                    reinterpret_cast<const float *>(a.residual.row(first_row + r)) + feature;
            }
        }
        float4 loaded[residuals + together] = {{}, {}, {1, 1, 1, 1}};
        load_together(starts, count, loaded);
#pragma unroll 1
        for (int32_t k = 0, r = start; k < together && r < unit.row_count; k++, r += rows_at_once) {
            const float4 *from =
                reinterpret_cast<const float4 *>(sums + r * (tile_features + sum_padding) + offset);
            float4 y = from[0] * facts[r].scale + loaded[bias];
            y = a.epilogue == FRK_RESIDUAL ? loaded[residuals] + y * a.scale
                                           : activate(a.activation, y);
            if (gated) {
                y = y * (from[quads] * facts[r].scale + loaded[up_bias]);
            }
            store_four(first.out.row(first_row + r), first.out.type, feature, count, y);
            if (a.next.input) {
                hand_over_quad(a.next, first_row + r, first.weight.rows, feature, y,
                               loaded[next_gain]);
            }
            // An index that varies would move the array out of the registers.
#pragma unroll
            for (int i = residuals; i + 1 < residuals + together; i++) {
                loaded[i] = loaded[i + 1];
            }
        }
    }
}

// With `gathered`, the sums are already in shared memory, and the unit is one tile. With a plan, it
// adds that plan's deltas.
template <int rows_together, int splits_together>
__device__ void finish_unit(const linear_arguments &a, work_unit unit, float *sums,
                            const row_facts *facts, bool gathered,
                            const delta_plan *plan = nullptr) {
    for (int32_t left = unit.row_count; left > 0; left -= a.sum_rows) {
        unit.row_count = min(left, a.sum_rows);
        if (!gathered) {
            __syncthreads();
            gather_partials<rows_together, splits_together>(a, unit, sums);
        }
        if (plan) {
            await_jobs(a.deltas, *plan);
        }
        __syncthreads();
        if (plan) {
            sum_block block = {sums, a.unit_features + sum_padding, a.first_row + unit.first_row,
                               unit.row_count, a.unit_features};
            add_deltas<32>(a.deltas, *plan, block,
                           [&](int32_t offset) { return place_in_unit(a, unit, offset); });
        }
        if (a.epilogue == FRK_HEADS) {
            finish_heads(a, unit, sums, facts);
        } else {
            finish_features<rows_together>(a, unit, sums, facts);
        }
        unit.first_row += a.sum_rows;
        facts += a.sum_rows;
    }
}

#endif
