/* The product of plain or FP8 weights. Every output has one accumulator, whose lane l takes the
 * columns l, l + LANES, ... of a chunk in order. Tiles only choose which outputs are in registers
 * together. */
#ifndef FERRULE_CPU_VECTOR_PRODUCT_H
#define FERRULE_CPU_VECTOR_PRODUCT_H

#include "lanes.h"

#ifndef ADD_PRODUCTS
#define ADD_PRODUCTS vec_multiply_add
#endif

enum {
    ANY_FP8 = FRK_FP8_ROW, /* the two formats share their templates */
    BAND_TILES = 16,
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
    ptrdiff_t factors; /* in FP8, the bytes from `rows` to their first factor */
    /* For each line that is read, the prefetches move on by `step` bytes from `ahead`. */
    ptrdiff_t ahead;
    size_t step;
} weight_tile;

INLINE size_t element_bytes(frk_format type) { return type == ANY_FP8 ? 1 : frk_type_size(type); }

/* Past the last row of weights, the tile repeats that row. */
INLINE weight_tile find_tile(const cpu_product *product, int32_t first, int32_t spacing,
                             int32_t column, int outputs, frk_format type) {
    const cpu_stored *weights = &product->weights;
    const char *start = weights->data + (size_t)column * element_bytes(type);
    size_t length = (size_t)cpu_min(product->chunk, weights->width - column);
    weight_tile tile = {.first = first, .spacing = spacing, .column = column, .length = length};
    tile.ahead = weights->ahead ? weights->ahead : STREAM_AHEAD;
    tile.step = LINE_BYTES;
    if (type == ANY_FP8) {
        start += frk_planes_of(weights->type, product->columns).codes + product->first_column;
        tile.factors = weights->data - start;
    }
    UNROLL for (int i = 0; i < outputs; i++) {
        size_t row = (size_t)cpu_min(first + i * spacing, weights->count - 1);
        tile.rows[i] = start + row * weights->stride;
    }
    return tile;
}

/* Of the tile's row i, from column k of its chunk. */
INLINE vec read_weights(const cpu_product *product, const weight_tile *tile, int i, size_t k,
                        frk_format type) {
    if (type != ANY_FP8) {
        return vec_widen(tile->rows[i] + k * frk_type_size(type), type);
    }
    size_t block = ((size_t)(product->first_column + tile->column) + k) / FRK_FP8_BLOCK_COLUMNS;
    float factor;
    block *= product->weights.type == FRK_FP8_BLOCK;
    memcpy(&factor, tile->rows[i] + (tile->factors + (ptrdiff_t)(block * sizeof factor)),
           sizeof factor);
    return vec_from_e4m3(vec_extend_bytes(tile->rows[i] + k)) * factor;
}

INLINE void store_sums(const cpu_product *product, const weight_tile *tile, int32_t row,
                       const vec *lanes, int outputs) {
    size_t spacing = (size_t)tile->spacing;
    float *sums = cpu_row(product->sums, row) + tile->first;
    UNROLL for (int i = 0; i < outputs; i += 4, sums += 4 * spacing) {
        quad total = vec_sums(lanes[i], lanes[i + 1], lanes[i + 2], lanes[i + 3]);
        if (frk_is_fp8(product->weights.type)) {
            total *= E4M3_GAIN;
        }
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
                          int32_t first_row, int rows, int outputs, frk_format type) {
    const float *inputs = cpu_row(product->inputs, first_row) + tile->column;
    vec lanes[TILE_ROWS][MAX_TILE_OUTPUTS];
    UNROLL for (int r = 0; r < rows; r++) {
        UNROLL for (int i = 0; i < outputs; i++) { lanes[r][i] = vec_splat(0.0F); }
    }
    size_t k = 0;
    do {
        size_t offset = k * element_bytes(type);
        if (type != FR_DTYPE_DEFAULT && offset % LINE_BYTES == 0) {
            prefetch_line(tile, tile->ahead + (ptrdiff_t)(offset / LINE_BYTES * tile->step),
                          outputs);
        }
        vec input[TILE_ROWS];
        UNROLL for (int r = 0; r < rows; r++) {
            input[r] = vec_load(inputs + (size_t)r * product->inputs.stride + k);
        }
        UNROLL for (int i = 0; i < outputs; i++) {
            vec weight =
                type == FR_DTYPE_DEFAULT ? *widened++ : read_weights(product, tile, i, k, type);
            weight = vec_in_register(weight);
            UNROLL for (int r = 0; r < rows; r++) {
                lanes[r][i] = ADD_PRODUCTS(weight, input[r], lanes[r][i]);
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
                                  const vec *widened, int32_t first_row, frk_format type) {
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

/* The passes share the prefetching of the next tile, `to_next` bytes on, so memory never rests. */
INLINE void pass_over_stored(const cpu_product *product, weight_tile tile, ptrdiff_t to_next,
                             frk_format type) {
    size_t passes = (size_t)cpu_divide_up(product->rows, TILE_ROWS);
    size_t share = 0;
    if (product->weights.ahead == 0 && passes > 1) {
        tile.ahead = to_next;
        tile.step = (LINE_BYTES + passes - 1) / passes;
        share = tile.length * element_bytes(type) / passes;
    }
    for (int32_t row = 0; row < product->rows; tile.ahead += (ptrdiff_t)share) {
        row += multiply_next_rows(product, &tile, NULL, row, type);
    }
}

/* For few rows, where memory sets the pace. A tile's rows lie far apart, so that each reads on
 * along a stream of its own: a core keeps more reads in flight that way than along a single stream.
 * With several passes, a band of tiles shares each chunk of the inputs, which would otherwise come
 * back to the first-level cache behind the weights' reads. */
INLINE void multiply_stored(const cpu_product *product, bool one_row, frk_format type) {
    int outputs = one_row ? MAX_TILE_OUTPUTS : TILE_OUTPUTS;
    int32_t spacing = cpu_divide_up(product->weights.count, outputs);
    int32_t width = product->weights.width;
    int32_t band =
        !one_row && product->rows > TILE_ROWS && product->weights.ahead == 0 ? BAND_TILES : 1;
    ptrdiff_t stride = (ptrdiff_t)product->weights.stride;
    for (int32_t top = 0; top < spacing; top += band) {
        int32_t last = cpu_min(top + band, spacing) - 1;
        for (int32_t column = 0; column < width; column += product->chunk) {
            ptrdiff_t to_top = column + product->chunk < width ? (top - last) * stride : 0;
            for (int32_t first = top; first <= last; first++) {
                weight_tile tile = find_tile(product, first, spacing, column, outputs, type);
                ptrdiff_t bytes = (ptrdiff_t)(tile.length * element_bytes(type));
                if (one_row) {
                    multiply_tile(product, &tile, NULL, 0, 1, outputs, type);
                } else {
                    pass_over_stored(product, tile, first < last ? stride : to_top + bytes, type);
                }
            }
        }
    }
}

/* Interleaves the rows, and pads them with zeroes to whole vectors, as FP8's already are. */
INLINE void widen_tile(vec *widened, const cpu_product *product, const weight_tile *tile,
                       frk_format type) {
    size_t k = 0;
    for (; k + (type == ANY_FP8 ? 1 : LANES) <= tile->length; k += LANES) {
        UNROLL for (int i = 0; i < TILE_OUTPUTS; i++) {
            *widened++ = read_weights(product, tile, i, k, type);
        }
    }
    for (int i = 0; i < TILE_OUTPUTS && k < tile->length; i++) {
        *widened++ =
            vec_widen_part(tile->rows[i] + k * frk_type_size(type), tile->length - k, type);
    }
}

/* Prefetches the next tile a few lines at a time, while the rows pass over this one. */
static __attribute__((noinline)) void pass_over_widened(const cpu_product *given,
                                                        const weight_tile *tile, const vec *widened,
                                                        size_t row_bytes) {
    const cpu_product product = *given;
    size_t bytes_per_row = row_bytes / (size_t)product.rows + 1;
    size_t fetched = 0;
    for (int32_t row = 0; row < product.rows;) {
        size_t due = bytes_per_row * (size_t)(row + TILE_ROWS);
        for (; fetched < due && fetched < row_bytes; fetched += LINE_BYTES) {
            prefetch_line(tile, product.weights.ahead + (ptrdiff_t)fetched, TILE_OUTPUTS);
        }
        row += multiply_next_rows(&product, tile, widened, row, FR_DTYPE_DEFAULT);
    }
}

/* For many rows, where arithmetic sets the pace. Each tile is converted once, into the first-level
 * cache. */
INLINE void multiply_widened(const cpu_product *product, frk_format type) {
    vec widened[MAX_CHUNK / LANES * TILE_OUTPUTS];
    for (int32_t first = 0; first < product->weights.count; first += TILE_OUTPUTS) {
        for (int32_t column = 0; column < product->weights.width; column += product->chunk) {
            weight_tile tile = find_tile(product, first, 1, column, TILE_OUTPUTS, type);
            widen_tile(widened, product, &tile, type);
            pass_over_widened(product, &tile, widened, tile.length * element_bytes(type));
        }
    }
}

INLINE void multiply_in_chunks(const cpu_product *given, frk_format type) {
    cpu_product product = *given; /* which no store to the sums can alias */
    bool widen = product.rows > (type == ANY_FP8 ? TILE_ROWS : DIRECT_ROWS) ||
                 product.weights.width % LANES != 0;
    if (widen) {
        if (product.weights.ahead == 0) {
            product.weights.ahead = TILE_OUTPUTS * (ptrdiff_t)product.weights.stride;
        }
        const cpu_product shared = product;
        multiply_widened(&shared, type);
    } else if (product.rows == 1) {
        multiply_stored(&product, true, type);
    } else {
        multiply_stored(&product, false, type);
    }
}

#endif
