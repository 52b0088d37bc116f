/* cpu_isa.multiply. Every output has one accumulator, whose lane l takes the columns l, l + LANES,
 * ... of a chunk in order. Tiles only choose which outputs are in registers together. */
#ifndef FERRULE_CPU_VECTOR_PRODUCT_H
#define FERRULE_CPU_VECTOR_PRODUCT_H

#include "lanes.h"

enum {
    TILE_ROWS = 3,
    TILE_OUTPUTS = REGISTERS / 4,
    /* With more rows, converting the weights once costs less than converting them for each tile. */
    MAX_DIRECT_ROWS = 2 * TILE_ROWS,
};

/* One chunk of TILE_OUTPUTS rows of weights. */
typedef struct weight_tile {
    const char *rows[TILE_OUTPUTS];
    const char *ahead; /* as many bytes as the tile has are prefetched from here */
    int32_t output;
    int32_t column;
    size_t length;
} weight_tile;

INLINE void store_sums(float *sums, const vec lanes[TILE_OUTPUTS], bool accumulate) {
    UNROLL for (int i = 0; i < TILE_OUTPUTS; i += 4) {
        quad total = vec_sums(lanes[i], lanes[i + 1], lanes[i + 2], lanes[i + 3]);
        if (accumulate) {
            quad earlier;
            memcpy(&earlier, sums + i, sizeof earlier);
            total += earlier;
        }
        memcpy(sums + i, &total, sizeof total);
    }
}

/* Reads the weights from `widened` if that is given, and otherwise where they are stored. */
INLINE void multiply_tile(const cpu_product *product, const weight_tile *tile, const vec *widened,
                          int32_t first_row, int rows, fr_dtype type) {
    const float *inputs = cpu_row(product->inputs, first_row) + tile->column;
    size_t size = frk_type_size(type);
    vec lanes[TILE_ROWS][TILE_OUTPUTS];
    UNROLL for (int r = 0; r < rows; r++) {
        UNROLL for (int i = 0; i < TILE_OUTPUTS; i++) { lanes[r][i] = vec_splat(0.0F); }
    }
    size_t k = 0;
    do {
        vec input[TILE_ROWS];
        UNROLL for (int r = 0; r < rows; r++) {
            input[r] = vec_load(inputs + (size_t)r * product->inputs.stride + k);
        }
        UNROLL for (int i = 0; i < TILE_OUTPUTS; i++) {
            vec weight = widened ? widened[k / LANES * TILE_OUTPUTS + (size_t)i]
                                 : vec_widen(tile->rows[i] + k * size, type);
            UNROLL for (int r = 0; r < rows; r++) {
                lanes[r][i] = vec_multiply_add(weight, input[r], lanes[r][i]);
            }
        }
        if (!widened) {
            UNROLL for (size_t at = 0; at < size * TILE_OUTPUTS * LANES; at += LINE_BYTES) {
                prefetch(tile->ahead + k * size * TILE_OUTPUTS + at);
            }
        }
        k += LANES;
    } while (k < tile->length);
    UNROLL for (int r = 0; r < rows; r++) {
        store_sums(cpu_row(product->sums, first_row + r) + tile->output, lanes[r],
                   product->accumulate || tile->column > 0);
    }
}

/* Returns how many rows it took. */
INLINE int32_t multiply_next_rows(const cpu_product *product, const weight_tile *tile,
                                  const vec *widened, int32_t first_row, fr_dtype type) {
    int32_t rows = next_tile_rows(product->rows - first_row);
    if (rows == 3) {
        multiply_tile(product, tile, widened, first_row, 3, type);
    } else if (rows == 2) {
        multiply_tile(product, tile, widened, first_row, 2, type);
    } else {
        multiply_tile(product, tile, widened, first_row, 1, type);
    }
    return rows;
}

INLINE void multiply_stored(const cpu_product *product, const weight_tile *tile, fr_dtype type) {
    for (int32_t row = 0; row < product->rows;) {
        row += multiply_next_rows(product, tile, NULL, row, type);
    }
}

/* Interleaves the rows, and pads them with zeroes to whole vectors. */
INLINE void widen_tile(vec *widened, const weight_tile *tile, fr_dtype type) {
    size_t size = frk_type_size(type);
    size_t k = 0;
    for (; k + LANES <= tile->length; k += LANES) {
        UNROLL for (int i = 0; i < TILE_OUTPUTS; i++) {
            *widened++ = vec_widen(tile->rows[i] + k * size, type);
        }
    }
    for (int i = 0; i < TILE_OUTPUTS && k < tile->length; i++) {
        *widened++ = vec_widen_part(tile->rows[i] + k * size, tile->length - k, type);
    }
}

/* Prefetches the next weights a few lines at a time, so that waiting for them overlaps the work. */
static void multiply_widened(const cpu_product *product, const weight_tile *tile) {
    vec widened[MAX_CHUNK / LANES * TILE_OUTPUTS];
    WITH_STORED_TYPE(product->weights.type, widen_tile, widened, tile);
    size_t bytes = tile->length * frk_type_size(product->weights.type);
    size_t bytes_per_row = bytes / (size_t)product->rows + 1;
    size_t fetched = 0;
    for (int32_t row = 0; row < product->rows;) {
        size_t due = bytes_per_row * (size_t)(row + TILE_ROWS);
        for (; fetched < due && fetched < bytes; fetched += LINE_BYTES) {
            UNROLL for (int i = 0; i < TILE_OUTPUTS; i++) {
                prefetch(tile->rows[i] + product->weights.ahead + fetched);
            }
        }
        row += multiply_next_rows(product, tile, widened, row, FR_FLOAT32);
    }
}

/* Past the last row of weights, the tile repeats that row. */
INLINE weight_tile find_tile(const cpu_product *product, int32_t output, int32_t column) {
    const cpu_stored *weights = &product->weights;
    size_t offset = (size_t)column * frk_type_size(weights->type);
    const char *first = weights->data + (size_t)output * weights->stride;
    weight_tile tile = {
        .ahead = first + weights->ahead + offset * TILE_OUTPUTS,
        .output = output,
        .column = column,
        .length = (size_t)cpu_min(product->chunk, weights->width - column),
    };
    UNROLL for (int i = 0; i < TILE_OUTPUTS; i++) {
        size_t row = (size_t)cpu_min(i, weights->count - 1 - output);
        tile.rows[i] = first + row * weights->stride + offset;
    }
    return tile;
}

static void multiply(const cpu_product *product) {
    for (int32_t output = 0; output < product->weights.count; output += TILE_OUTPUTS) {
        for (int32_t column = 0; column < product->weights.width; column += product->chunk) {
            weight_tile tile = find_tile(product, output, column);
            if (product->rows > MAX_DIRECT_ROWS || tile.length % LANES != 0) {
                multiply_widened(product, &tile);
            } else {
                WITH_STORED_TYPE(product->weights.type, multiply_stored, product, &tile);
            }
        }
    }
}

#endif
