/* cpu_isa.multiply. Every output has one accumulator, whose lane l takes the columns l, l + LANES,
 * ... of a chunk in order. Tiles only choose which outputs are in registers together. */
#ifndef FERRULE_CPU_VECTOR_PRODUCT_H
#define FERRULE_CPU_VECTOR_PRODUCT_H

#include "lanes.h"

enum {
    TILE_ROWS = 3,
    TILE_OUTPUTS = REGISTERS / 4,
    MAX_TILE_OUTPUTS = 8, /* for a single row, which leaves registers to spare */
};

/* One chunk of the weights for outputs first, first + spacing, ... */
typedef struct weight_tile {
    const char *rows[MAX_TILE_OUTPUTS];
    int32_t first;
    int32_t spacing;
    int32_t column;
    size_t length;
} weight_tile;

/* Past the last row of weights, the tile repeats that row. */
INLINE weight_tile find_tile(const cpu_product *product, int32_t first, int32_t spacing,
                             int32_t column, int outputs) {
    const cpu_stored *weights = &product->weights;
    const char *start = weights->data + (size_t)column * frk_type_size(weights->type);
    size_t length = (size_t)cpu_min(product->chunk, weights->width - column);
    weight_tile tile = {.first = first, .spacing = spacing, .column = column, .length = length};
    UNROLL for (int i = 0; i < outputs; i++) {
        size_t row = (size_t)cpu_min(first + i * spacing, weights->count - 1);
        tile.rows[i] = start + row * weights->stride;
    }
    return tile;
}

INLINE void store_sums(const cpu_product *product, const weight_tile *tile, int32_t row,
                       const vec *lanes, int outputs) {
    size_t spacing = (size_t)tile->spacing;
    float *sums = cpu_row(product->sums, row) + tile->first;
    UNROLL for (int i = 0; i < outputs; i += 4, sums += 4 * spacing) {
        quad total = vec_sums(lanes[i], lanes[i + 1], lanes[i + 2], lanes[i + 3]);
        if (product->accumulate || tile->column > 0) {
            total += (quad){sums[0], sums[spacing], sums[2 * spacing], sums[3 * spacing]};
        }
        UNROLL for (size_t j = 0; j < 4; j++) { sums[j * spacing] = total[j]; }
    }
}

INLINE void prefetch_line(const weight_tile *tile, ptrdiff_t offset, int outputs) {
    UNROLL for (int i = 0; i < outputs; i++) { prefetch(tile->rows[i] + offset); }
}

/* Reads the weights from `widened` if the type is FR_DTYPE_DEFAULT, or else where they lie. */
INLINE void multiply_tile(const cpu_product *product, const weight_tile *tile, const vec *widened,
                          int32_t first_row, int rows, int outputs, fr_dtype type) {
    const float *inputs = cpu_row(product->inputs, first_row) + tile->column;
    vec lanes[TILE_ROWS][MAX_TILE_OUTPUTS];
    UNROLL for (int r = 0; r < rows; r++) {
        UNROLL for (int i = 0; i < outputs; i++) { lanes[r][i] = vec_splat(0.0F); }
    }
    size_t k = 0;
    do {
        size_t offset = k * frk_type_size(type);
        if (type != FR_DTYPE_DEFAULT && offset % LINE_BYTES == 0) {
            prefetch_line(tile, product->weights.ahead + (ptrdiff_t)offset, outputs);
        }
        vec input[TILE_ROWS];
        UNROLL for (int r = 0; r < rows; r++) {
            input[r] = vec_load(inputs + (size_t)r * product->inputs.stride + k);
        }
        UNROLL for (int i = 0; i < outputs; i++) {
            vec weight =
                type == FR_DTYPE_DEFAULT ? *widened++ : vec_widen(tile->rows[i] + offset, type);
            weight = vec_in_register(weight);
            UNROLL for (int r = 0; r < rows; r++) {
                lanes[r][i] = vec_multiply_add(weight, input[r], lanes[r][i]);
            }
        }
        k += LANES;
    } while (k < tile->length);
    UNROLL for (int r = 0; r < rows; r++) {
        store_sums(product, tile, first_row + r, lanes[r], outputs);
    }
}

/* Returns how many rows it took. */
INLINE int32_t multiply_next_rows(const cpu_product *product, const weight_tile *tile,
                                  const vec *widened, int32_t first_row, fr_dtype type) {
    int32_t rows = next_tile_rows(product->rows - first_row);
    if (rows == 3) {
        multiply_tile(product, tile, widened, first_row, 3, TILE_OUTPUTS, type);
    } else if (rows == 2) {
        multiply_tile(product, tile, widened, first_row, 2, TILE_OUTPUTS, type);
    } else {
        multiply_tile(product, tile, widened, first_row, 1, TILE_OUTPUTS, type);
    }
    return rows;
}

/* For few rows, where memory sets the pace. A tile's rows lie far apart, so that each reads on
 * along a stream of its own: a core keeps more reads in flight that way than along a single stream.
 */
INLINE void multiply_stored(const cpu_product *product, bool one_row, fr_dtype type) {
    int outputs = one_row ? MAX_TILE_OUTPUTS : TILE_OUTPUTS;
    int32_t spacing = cpu_divide_up(product->weights.count, outputs);
    for (int32_t first = 0; first < spacing; first++) {
        for (int32_t column = 0; column < product->weights.width; column += product->chunk) {
            weight_tile tile = find_tile(product, first, spacing, column, outputs);
            if (one_row) {
                multiply_tile(product, &tile, NULL, 0, 1, outputs, type);
            }
            for (int32_t row = 0; row < product->rows && !one_row;) {
                row += multiply_next_rows(product, &tile, NULL, row, type);
            }
        }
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
    if (k < tile->length) {
        UNROLL for (int i = 0; i < TILE_OUTPUTS; i++) {
            *widened++ = vec_widen_part(tile->rows[i] + k * size, tile->length - k, type);
        }
    }
}

static void unpack_tile(vec *widened, const cpu_product *product, const weight_tile *tile) {
    const cpu_stored *weights = &product->weights;
    for (int i = 0; i < TILE_OUTPUTS; i++) {
        float values[MAX_CHUNK] = {0};
        size_t row = (size_t)cpu_min(tile->first + i, weights->count - 1);
        frk_decode_row(weights->type, weights->data + row * weights->stride, product->columns,
                       product->first_column + tile->column, (int32_t)tile->length, values);
        for (size_t k = 0; k < tile->length; k += LANES) {
            widened[k / LANES * TILE_OUTPUTS + (size_t)i] = vec_load(values + k);
        }
    }
}

/* For many rows, where arithmetic sets the pace. Each tile is converted once, into the first-level
 * cache, and the next is prefetched a few lines at a time while the rows pass over this one. */
INLINE void multiply_widened(const cpu_product *product) {
    vec widened[MAX_CHUNK / LANES * TILE_OUTPUTS];
    size_t size = frk_type_size(product->weights.type);
    size_t bytes_per_row = (size_t)cpu_divide_up(product->chunk, product->rows) * size;
    for (int32_t first = 0; first < product->weights.count; first += TILE_OUTPUTS) {
        for (int32_t column = 0; column < product->weights.width; column += product->chunk) {
            weight_tile tile = find_tile(product, first, 1, column, TILE_OUTPUTS);
            if (frk_is_packed(product->weights.type)) {
                unpack_tile(widened, product, &tile);
            } else {
                WITH_STORED_TYPE(product->weights.type, widen_tile, widened, &tile);
            }
            size_t fetched = 0;
            for (int32_t row = 0; row < product->rows;) {
                size_t due = bytes_per_row * (size_t)(row + TILE_ROWS);
                for (; fetched < due && fetched < tile.length * size; fetched += LINE_BYTES) {
                    prefetch_line(&tile, product->weights.ahead + (ptrdiff_t)fetched, TILE_OUTPUTS);
                }
                row += multiply_next_rows(product, &tile, widened, row, FR_DTYPE_DEFAULT);
            }
        }
    }
}

static void multiply(const cpu_product *given) {
    cpu_product product = *given; /* which no store to the sums can alias */
    bool widen = product.rows > DIRECT_ROWS || product.weights.width % LANES != 0 ||
                 frk_is_packed(product.weights.type);
    if (product.weights.ahead == 0) {
        product.weights.ahead =
            widen ? TILE_OUTPUTS * (ptrdiff_t)product.weights.stride : STREAM_AHEAD;
    }
    if (widen) {
        multiply_widened(&product);
    } else if (product.rows == 1) {
        WITH_STORED_TYPE(product.weights.type, multiply_stored, &product, true);
    } else {
        WITH_STORED_TYPE(product.weights.type, multiply_stored, &product, false);
    }
}

#endif
