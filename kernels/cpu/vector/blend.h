/* cpu_isa.blend. Every element of the sums has one accumulator, which takes the values in order, so
 * it makes no difference how they are divided among calls. */
#ifndef FERRULE_CPU_VECTOR_BLEND_H
#define FERRULE_CPU_VECTOR_BLEND_H

#include "lanes.h"

enum { BLEND_VECTORS = 4, MAX_BLEND_ROWS = 6 };

/* A `part` other than zero is the number of elements in a last, short vector. */
INLINE void blend_tile(const cpu_blend *job, int32_t first_row, int rows, size_t column,
                       size_t vectors, size_t part, fr_dtype type) {
    size_t size = frk_type_size(type);
    vec sums[MAX_BLEND_ROWS][BLEND_VECTORS];
    UNROLL for (int r = 0; r < rows; r++) {
        UNROLL for (size_t v = 0; v < vectors; v++) {
            sums[r][v] = vec_load(cpu_row(job->sums, first_row + r) + column + v * LANES);
        }
    }
    const char *stored = job->values.data + column * size;
    /* Between them, the tiles of a row prefetch the next values in order of address. */
    const char *next =
        job->values.data + job->values.ahead + column * size * (size_t)job->values.count;
    for (int32_t i = 0; i < job->values.count; i++, stored += job->values.stride) {
        vec shares[MAX_BLEND_ROWS];
        UNROLL for (int r = 0; r < rows; r++) {
            shares[r] = vec_splat(cpu_row(job->shares, first_row + r)[i]);
        }
        UNROLL for (size_t v = 0; v < vectors; v++) {
            size_t at = v * LANES * size;
            vec value = part ? vec_widen_part(stored, part, type) : vec_widen(stored + at, type);
            value = vec_in_register(value);
            UNROLL for (int r = 0; r < rows; r++) {
                sums[r][v] = vec_multiply_add(value, shares[r], sums[r][v]);
            }
            if (at % LINE_BYTES == 0) {
                prefetch(next + (size_t)i * vectors * LANES * size + at);
            }
        }
    }
    UNROLL for (int r = 0; r < rows; r++) {
        UNROLL for (size_t v = 0; v < vectors; v++) {
            vec_store(cpu_row(job->sums, first_row + r) + column + v * LANES, sums[r][v]);
        }
    }
}

INLINE void blend_rows(const cpu_blend *job, int32_t first_row, int rows, fr_dtype type) {
    size_t vectors = (size_t)job->values.width / LANES;
    size_t done = 0;
    for (; done + BLEND_VECTORS <= vectors; done += BLEND_VECTORS) {
        blend_tile(job, first_row, rows, done * LANES, BLEND_VECTORS, 0, type);
    }
    if (done + 2 <= vectors) {
        blend_tile(job, first_row, rows, done * LANES, 2, 0, type);
        done += 2;
    }
    if (done < vectors) {
        blend_tile(job, first_row, rows, done * LANES, 1, 0, type);
    }
    /* Heads are multiples of eight, so only a wider vector can be left part full. */
    if (LANES > 8 && job->values.width % LANES != 0) {
        blend_tile(job, first_row, rows, vectors * LANES, 1, 8, type);
    }
}

INLINE void blend_stored(const cpu_blend *job, fr_dtype type) {
    for (int32_t row = 0, rows = 0; row < job->rows; row += rows) {
        int32_t left = job->rows - row;
        rows = REGISTERS >= 32 && left >= MAX_BLEND_ROWS ? MAX_BLEND_ROWS : next_tile_rows(left);
        if (rows == MAX_BLEND_ROWS) {
            blend_rows(job, row, MAX_BLEND_ROWS, type);
        } else if (rows == 3) {
            blend_rows(job, row, 3, type);
        } else if (rows == 2) {
            blend_rows(job, row, 2, type);
        } else {
            blend_rows(job, row, 1, type);
        }
    }
}

static void blend(const cpu_blend *job) {
    const cpu_blend copy = *job; /* which no store to the sums can alias */
    WITH_STORED_TYPE(copy.values.type, blend_stored, &copy);
}

#endif
