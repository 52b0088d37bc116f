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

    // From first_head.
    __device__ size_t offset(int32_t table_start, int32_t position) const {
        uint32_t column = (uint32_t)position / (uint32_t)block_size;
        return blocks[table_start + (int32_t)column] * page_bytes +
               (size_t)(position - column * block_size) * token_bytes;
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

struct head_steps {
    int32_t head_size;
    frk_norm norm;
    frk_rope rope;
    const int32_t *positions;
    const int32_t *table_starts; // null if the heads go to a view
    cache_view cache;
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

// Run by one warp. element(i) gives element i of the head.
template <typename Element>
__device__ void finish_head(const head_steps &steps, const view &out, int32_t row, int32_t head,
                            Element element) {
    int32_t position = steps.positions[row];
    if (position < 0) {
        return;
    }
    const cache_view &cache = steps.cache;
    fr_dtype type = steps.table_starts ? cache.type : out.type;
    char *to = steps.table_starts ? cache.first_head + head * cache.head_bytes +
                                        cache.offset(steps.table_starts[row], position)
                                  : out.row(row) + head * steps.head_size * frk_type_size(type);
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
            float sine;
            float cosine;
            sincosf((float)position * rope.frequencies[pair], &sine, &cosine);
            float turned_a = (a * cosine - b * sine) * rope.magnitude;
            b = (b * cosine + a * sine) * rope.magnitude;
            a = turned_a;
        }
        frk_store(to, type, first, a);
        frk_store(to, type, second, b);
    }
}

#endif
