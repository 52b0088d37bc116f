// What happens to one head after its projection: norm, rotation, and a store.
#ifndef FERRULE_CUDA_HEADS_CUH
#define FERRULE_CUDA_HEADS_CUH

#include "pass.cuh"

// A cache group in one step, seen from one layer's keys or values.
struct cache_view {
    char *first_head; // in block 0
    size_t page_bytes;
    size_t head_bytes; // of one head in one block
    int32_t token_bytes;
    int32_t block_size;
    const int32_t *blocks;
    fr_dtype type;

    __device__ int32_t block_of(int32_t table_start, int32_t position) const {
        return blocks[table_start + (int32_t)((uint32_t)position / (uint32_t)block_size)];
    }

    // These two count from first_head.
    __device__ size_t offset_in(int32_t block, int32_t position) const {
        return block * page_bytes +
               (size_t)((uint32_t)position % (uint32_t)block_size) * token_bytes;
    }

    __device__ size_t offset(int32_t table_start, int32_t position) const {
        return offset_in(block_of(table_start, position), position);
    }
};

inline cache_view view_of_cache(const pass &p, frk_cache_layer place, bool values) {
    const frk_cache_group &group = p.device->program->groups[place.group];
    int32_t token_bytes = group.head_size * (int32_t)frk_type_size(group.type);
    return {group.pages + frk_head_offset(&group, place.layer, values, 0),
            group.page_bytes,
            (size_t)group.block_size * token_bytes,
            token_bytes,
            group.block_size,
            p.data.blocks,
            group.type};
}

struct row_place {
    int32_t position; // below zero if the row's heads are dropped
    int32_t block;
};

struct head_steps {
    int32_t head_size;
    frk_norm norm;
    frk_rope rope;
    const int32_t *positions;
    const int32_t *table_starts; // null if the heads go to a view
    cache_view cache;

    // Reads only the step's data.
    __device__ row_place place_of(int32_t row) const {
        return place_at(positions[row], table_starts ? table_starts[row] : 0);
    }

    __device__ row_place place_at(int32_t position, int32_t table_start) const {
        return {position,
                table_starts && position >= 0 ? cache.block_of(table_start, position) : 0};
    }

    __device__ fr_dtype stored_type(const view &out) const {
        return table_starts ? cache.type : out.type;
    }

    __device__ size_t head_distance(const view &out) const {
        return table_starts ? cache.head_bytes : head_size * frk_type_size(out.type);
    }

    __device__ char *destination(const view &out, int32_t row, row_place place,
                                 int32_t head) const {
        return (table_starts ? cache.first_head + cache.offset_in(place.block, place.position)
                             : out.row(row)) +
               head * head_distance(out);
    }

    // Whole turns come off the angle exactly. The quick sine is then within 6e-7.
    __device__ void turn(float &a, float &b, int32_t position, float frequency) const {
        float angle = (float)position * frequency;
        float turns = rintf(angle * 0.15915494F);
        angle = fmaf(turns, 1.7484555e-7F, fmaf(turns, -6.2831855F, angle));
        float sine;
        float cosine;
        __sincosf(angle, &sine, &cosine);
        float turned_a = (a * cosine - b * sine) * rope.magnitude;
        b = (b * cosine + a * sine) * rope.magnitude;
        a = turned_a;
    }
};

inline head_steps resolve_head_steps(const pass &p, const frk_head_steps &steps) {
    head_steps resolved = {steps.head_size, steps.norm, steps.rope, p.positions()};
    if (steps.destination != FRK_TO_VIEW) {
        resolved.positions = p.data.cache_positions[p.set];
        resolved.table_starts =
            group_in_step(*p.device->program, p.data, steps.cache.group, p.set).table_starts;
        resolved.cache = view_of_cache(p, steps.cache, steps.destination == FRK_TO_VALUES);
    }
    return resolved;
}

// Run by one warp, for any shape of head. element(i) gives element i of the head.
template <typename Element>
__device__ void finish_head(const head_steps &steps, const view &out, int32_t row, row_place place,
                            int32_t head, Element element) {
    if (place.position < 0) {
        return;
    }
    fr_dtype type = steps.stored_type(out);
    char *to = steps.destination(out, row, place, head);
    int lane = threadIdx.x % 32;
    float scale = 1;
    if (steps.norm.size) {
        float squares = 0;
        for (int i = lane; i < steps.head_size; i += 32) {
            float x = element(i);
            squares = fmaf(x, x, squares);
        }
        scale = rsqrtf(warp_reduce(squares, add()) / steps.head_size + steps.norm.epsilon);
    }
    const frk_rope &rope = steps.rope;
    for (int pair = lane; pair < steps.head_size / 2; pair += 32) {
        bool turns = pair < rope.pairs;
        bool halves = turns && !rope.interleaved;
        int first = halves ? pair : 2 * pair;
        int second = first + (halves ? rope.pairs : 1);
        float a = element(first) * scale;
        float b = element(second) * scale;
        if (steps.norm.size && steps.norm.gain) {
            a *= steps.norm.gain[first];
            b *= steps.norm.gain[second];
        }
        if (turns) {
            steps.turn(a, b, place.position, rope.frequencies[pair]);
        }
        frk_store(to, type, first, a);
        frk_store(to, type, second, b);
    }
}

// The same for the usual shapes, four pairs to a thread. It keeps its place in the head from row to
// row, and so reads the vectors once.
class head_quads {
  public:
    __host__ __device__ static bool suit(const head_steps &steps) {
        int32_t size = steps.head_size;
        return size >= 8 && size <= 256 && (size & (size - 1)) == 0 && steps.rope.pairs % 4 == 0;
    }

    // Consecutive lanes share a head, each with its `index` in it.
    __device__ head_quads(const head_steps &steps, int index)
        : steps(steps), index(index), turns(4 * index < steps.rope.pairs),
          halves(turns && !steps.rope.interleaved), first(halves ? 4 * index : 8 * index),
          second(first + (halves ? steps.rope.pairs : 4)) {}

    // Where this thread's five quads start: two of the head's bias, two of gain, and frequencies.
    __device__ void find_vectors(const float *bias, const float **starts) const {
        const float *gain = steps.norm.size ? steps.norm.gain : nullptr;
        starts[0] = offset_or_null(bias, first);
        starts[1] = offset_or_null(bias, second);
        starts[2] = offset_or_null(gain, first);
        starts[3] = offset_or_null(gain, second);
        starts[4] = turns ? steps.rope.frequencies + 4 * index : nullptr;
    }

    struct row {
        const float *sums; // of the head, which is sums * scale + bias
        float scale;
        int32_t position;
        char *to; // null drops it
    };

    // By whole warps. Each branch covers all the rows, so that their arithmetic overlaps.
    template <int count>
    __device__ __forceinline__ void finish(const float4 *vectors, const row (&rows)[count],
                                           fr_dtype type) const {
        float4 a[count], b[count];
        auto for_each_row = [&](auto visit) {
#pragma unroll
            for (int r = 0; r < count; r++) {
                visit(r);
            }
        };
        for_each_row([&](int r) {
            a[r] = *reinterpret_cast<const float4 *>(rows[r].sums + first) * rows[r].scale +
                   vectors[0];
            b[r] = *reinterpret_cast<const float4 *>(rows[r].sums + second) * rows[r].scale +
                   vectors[1];
        });
        if (steps.norm.size) {
            float squares[count];
            for_each_row([&](int r) { squares[r] = sum_of_squares(a[r]) + sum_of_squares(b[r]); });
#pragma unroll 1
            for (int distance = steps.head_size / 16; distance > 0; distance /= 2) {
                for_each_row([&](int r) {
                    squares[r] += __shfl_xor_sync(whole_warp, squares[r], distance);
                });
            }
            float share = __fdividef(1, steps.head_size); // exact for a power of two
            for_each_row([&](int r) {
                float unit = rsqrtf(squares[r] * share + steps.norm.epsilon);
                a[r] = a[r] * unit * vectors[2];
                b[r] = b[r] * unit * vectors[3];
            });
        }
        if (halves) {
            for_each_row([&](int r) {
                steps.turn(a[r].x, b[r].x, rows[r].position, vectors[4].x);
                steps.turn(a[r].y, b[r].y, rows[r].position, vectors[4].y);
                steps.turn(a[r].z, b[r].z, rows[r].position, vectors[4].z);
                steps.turn(a[r].w, b[r].w, rows[r].position, vectors[4].w);
            });
        } else if (turns) {
            for_each_row([&](int r) {
                steps.turn(a[r].x, a[r].y, rows[r].position, vectors[4].x);
                steps.turn(a[r].z, a[r].w, rows[r].position, vectors[4].y);
                steps.turn(b[r].x, b[r].y, rows[r].position, vectors[4].z);
                steps.turn(b[r].z, b[r].w, rows[r].position, vectors[4].w);
            });
        }
        for_each_row([&](int r) {
            if (rows[r].to) {
                store_four(rows[r].to, type, first, 4, a[r]);
                store_four(rows[r].to, type, second, 4, b[r]);
            }
        });
    }

  private:
    const head_steps &steps;
    int index;
    bool turns, halves;
    int first, second;
};

#endif
