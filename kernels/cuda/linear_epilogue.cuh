// Finishing one unit of a product for up to tile_rows rows, by one block.
#ifndef FERRULE_CUDA_LINEAR_EPILOGUE_CUH
#define FERRULE_CUDA_LINEAR_EPILOGUE_CUH

#include "activation.cuh"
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

// The epilogue would otherwise wait for each of these in turn to come from memory.
__device__ inline void prefetch_vectors(const linear_arguments &a, bool by_this_block) {
    if (by_this_block && threadIdx.x < a.segment_count) {
        const segment_arguments &segment = a.segments[threadIdx.x];
        prefetch_to_l2(segment.bias, segment.weight.rows * sizeof(float));
        prefetch_to_l2(a.next.gain, segment.weight.rows * sizeof(float));
        prefetch_to_l2(segment.heads.norm.gain, segment.heads.head_size * sizeof(float));
    }
}

// The norm's scale of a row, from four neighbouring threads. Making one only starts its loads.
class row_scale {
  public:
    __device__ row_scale(const linear_arguments &a, int32_t row, bool wanted)
        : sums(wanted && a.square_sums ? a.square_sums + (size_t)row * a.sums_per_row : nullptr) {
#pragma unroll
        for (int i = 0; i < together; i++) {
            int32_t index = 4 * i + threadIdx.x % 4;
            first[i] = sums && index < a.sums_per_row ? sums[index] : 0;
        }
    }

    // By whole warps.
    __device__ float value(const linear_arguments &a) const {
        float squares = 0;
#pragma unroll
        for (float sum : first) {
            squares += sum;
        }
#pragma unroll 4
        for (int32_t i = 4 * together + threadIdx.x % 4; sums && i < a.sums_per_row; i += 4) {
            squares += sums[i];
        }
        squares = warp_reduce<4>(squares, add());
        return sums ? rsqrtf(squares / a.in.width + a.epsilon) : 1;
    }

  private:
    static constexpr int together = 8;
    const float *sums;
    float first[together];
};

// Valid after the next barrier.
__device__ inline void compute_row_scales(const linear_arguments &a, const work_unit &unit,
                                          row_facts *facts) {
    int32_t r = threadIdx.x / 4;
    float scale = row_scale(a, a.first_row + unit.first_row + r, r < unit.row_count).value(a);
    if (threadIdx.x % 4 == 0) {
        facts[r].scale = scale;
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

// One thread's part in a unit of heads that suit head_quads.
struct head_share {
    int32_t threads_per_row;
    int32_t offset; // of its head in the unit
    int32_t feature;
    bool exists;
    head_quads quads;

    __device__ head_share(const linear_arguments &a, const work_unit &unit)
        : threads_per_row(a.unit_features / 8),
          offset(element() & -a.segments[unit.segment].heads.head_size),
          feature(unit.first_feature + offset),
          exists(feature < a.segments[unit.segment].weight.rows),
          quads(a.segments[unit.segment].heads, (element() - offset) / 8) {}

    __device__ int32_t element() const { return (threadIdx.x & (threads_per_row - 1)) * 8; }
};

// Likewise for the other epilogues: four features of every rows_at_once-th row. Without a gate, a
// warp takes a row.
struct feature_share {
    int32_t quads, rows_at_once, first_row, offset, feature;

    __device__ feature_share(const linear_arguments &a, const work_unit &unit)
        : quads(a.epilogue == FRK_GATED ? tile_features / 8 : tile_features / 4),
          rows_at_once(linear_threads / quads), first_row(threadIdx.x / quads),
          offset(threadIdx.x % quads * 4), feature(unit.first_feature + offset) {}
};

// All that a thread reads from memory, besides the sums, to finish its first `together` rows of a
// unit. It makes one trip, which can begin before the sums exist.
template <int together>
struct epilogue_inputs {
    enum { bias, up_bias, next_gain, residuals = 4 }; // or as head_quads has them
    float4 quads[residuals + together] = {{}, {}, {1, 1, 1, 1}, {1, 1, 1, 1}};

    __device__ void load(const linear_arguments &a, const work_unit &unit) {
        const segment_arguments &segment = a.segments[unit.segment];
        const float *starts[residuals + together] = {};
        int32_t count = 4;
        if (a.epilogue != FRK_HEADS) {
            feature_share share(a, unit);
            count = segment.weight.rows - share.feature;
            starts[bias] = offset_or_null(segment.bias, share.feature);
            starts[up_bias] = offset_or_null(a.segments[1].bias, share.feature);
            starts[next_gain] = offset_or_null(a.next.gain, share.feature);
#pragma unroll
            for (int k = 0; k < together; k++) {
                int32_t r = share.first_row + k * share.rows_at_once;
                if (a.epilogue == FRK_RESIDUAL && r < unit.row_count) {
                    const char *row = a.residual.row(a.first_row + unit.first_row + r);
                    starts[residuals + k] = reinterpret_cast<const float *>(row) + share.feature;
                }
            }
        } else if (head_quads::suit(segment.heads)) {
            head_share share(a, unit);
            share.quads.find_vectors(
                share.exists ? offset_or_null(segment.bias, share.feature) : nullptr, starts);
        }
        load_together(starts, count, quads);
    }
};

__device__ inline void finish_heads(const linear_arguments &a, const work_unit &unit,
                                    const float *sums, const row_facts *facts,
                                    const float4 *vectors) {
    const segment_arguments &segment = a.segments[unit.segment];
    const head_steps &steps = segment.heads;
    if (!head_quads::suit(steps)) {
        return finish_any_heads(a, unit, sums, facts);
    }
    auto [threads_per_row, offset, feature, exists, quads] = head_share(a, unit);
    int32_t head = feature / steps.head_size;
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
        head_quads::row only[] = {{sums + r * (a.unit_features + sum_padding) + offset,
                                   facts[r].scale, place.position, to}};
        quads.finish(vectors, only, steps.stored_type(segment.out));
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

// Every epilogue but FRK_HEADS, for as many rows as the inputs cover.
template <int together>
__device__ void finish_features(const linear_arguments &a, const work_unit &unit, const float *sums,
                                const row_facts *facts, epilogue_inputs<together> in) {
    const segment_arguments &first = a.segments[0];
    auto [quads, rows_at_once, first_row, offset, feature] = feature_share(a, unit);
#pragma unroll 1
    for (int32_t r = first_row; r < unit.row_count; r += rows_at_once) {
        int32_t row = a.first_row + unit.first_row + r;
        const float4 *from =
            reinterpret_cast<const float4 *>(sums + r * (tile_features + sum_padding) + offset);
        float4 y = from[0] * facts[r].scale + in.quads[in.bias];
        y = a.epilogue == FRK_RESIDUAL ? in.quads[in.residuals] + y * a.scale
                                       : activate(a.activation, y);
        if (a.epilogue == FRK_GATED) {
            y = y * (from[quads] * facts[r].scale + in.quads[in.up_bias]);
        }
        store_four(first.out.row(row), first.out.type, feature, first.weight.rows - feature, y);
        if (a.next.input) {
            hand_over_quad(a.next, row, first.weight.rows, feature, y, in.quads[in.next_gain]);
        }
        // An index that varies would move the array out of the registers.
#pragma unroll
        for (int i = in.residuals; i + 1 < in.residuals + together; i++) {
            in.quads[i] = in.quads[i + 1];
        }
    }
}

// With `gathered`, the sums are already in shared memory. `loaded` may
// bring the inputs of a unit of few rows, and `plan` its deltas.
template <int together, int splits_together>
__device__ void finish_unit(const linear_arguments &a, work_unit unit, float *sums,
                            const row_facts *facts, bool gathered,
                            const epilogue_inputs<together> *loaded, const delta_plan *plan) {
    int32_t rows_at_once = min(a.sum_rows, together * linear_threads / 32);
    for (int32_t left = unit.row_count; left > 0; left -= rows_at_once) {
        unit.row_count = min(left, rows_at_once);
        if (!gathered) {
            __syncthreads();
            gather_partials<together, splits_together>(a, unit, sums);
        }
        epilogue_inputs<together> inputs;
        if (loaded) {
            inputs = *loaded;
        } else if (!plan) {
            inputs.load(a, unit);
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
            inputs.load(a, unit);
        }
        if (a.epilogue == FRK_HEADS) {
            finish_heads(a, unit, sums, facts, inputs.quads);
        } else {
            finish_features(a, unit, sums, facts, inputs);
        }
        unit.first_row += rows_at_once;
        facts += rows_at_once;
        sums += gathered ? rows_at_once * (a.unit_features + sum_padding) : 0;
    }
}

#endif
