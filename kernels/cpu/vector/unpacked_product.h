/* The product of float32 inputs and the formats of units.h. The weights are decoded on their side,
 * into the first-level cache, and blended: every output takes its columns in order. */
#ifndef FERRULE_CPU_VECTOR_UNPACKED_PRODUCT_H
#define FERRULE_CPU_VECTOR_UNPACKED_PRODUCT_H

#include "blend.h"
#include "units.h"

enum { UNPACKED_OUTPUTS = BLEND_VECTORS * LANES, UNPACKED_COLUMNS = 1024 / LANES };

/* Its columns go BLEND_VECTORS apart. */
INLINE void unpack_unit(vec *out, const lane_unit *unit, frk_format format) {
    float bias = (float)frk_packing_of(format).code_bias;
    UNROLL for (int w = 0; w < UNIT_WORDS; w++) {
        vec scale = unit->scales[w / 4];
        vec offset = has_offset(format) ? unit->offset : scale * -bias;
        UNROLL for (int byte = 0; byte < 4; byte++) {
            int column = format == FRK_NVFP4 ? w / 2 * 8 + 2 * byte + w % 2 : 4 * w + byte;
            out[(size_t)column * BLEND_VECTORS] =
                has_signed_codes(format)
                    ? signed_byte(unit->codes[w], byte) * scale
                    : vec_multiply_add(unsigned_byte(unit->codes[w], byte), scale, offset);
        }
    }
}

/* The weights of LANES outputs, between one stretch of their columns and the next. */
typedef struct unpacker {
    const char *first;
    size_t fetched;
    lane_block block;
} unpacker;

INLINE void unpack_units(vec *out, const cpu_product *product, unpacker *state, int32_t first,
                         int32_t end, frk_format format) {
    size_t stride = product->weights.stride;
    int32_t units = units_per_block(format);
    frk_planes at = frk_planes_of(format, product->columns);
    for (int32_t index = first; index < end; index++, out += (size_t)FRK_UNIT * BLEND_VECTORS) {
        size_t offset = (size_t)(index / units) * (size_t)frk_packing_of(format).block_bytes;
        lane_rows rows = rows_from(state->first + offset, stride);
        lane_unit unit;
        if (format == FRK_NVFP4) {
            read_nvfp4_unit(&rows, at, index, &unit);
        } else {
            read_unit(&rows, index % units, &state->block, &unit, format);
        }
        unpack_unit(out, &unit, format);
    }
}

/* For outputs that do not fill the lanes. */
static void unpack_slowly(vec *out, const cpu_product *product, const char *first, int32_t outputs,
                          int32_t column, int32_t count) {
    for (int32_t lane = 0; lane < LANES; lane++) {
        float row[UNPACKED_COLUMNS] = {0};
        if (lane < outputs) {
            frk_decode_row(product->weights.type, first + (size_t)lane * product->weights.stride,
                           product->columns, column, count, row);
        }
        for (size_t i = 0; i < (size_t)count; i++) {
            out[i * BLEND_VECTORS][lane] = row[i];
        }
    }
}

static void unpack(vec *out, const cpu_product *product, unpacker *state, int32_t column,
                   int32_t count) {
    size_t stride = product->weights.stride;
    int32_t first = column / FRK_UNIT;
    int32_t end = frk_unit_count(column + count);
    prefetch_rows(state->first + UNPACKED_OUTPUTS * stride, stride, &state->fetched,
                  stride * (size_t)(column + count) / (size_t)product->columns);
    if (product->weights.type == FRK_NVFP4) {
        unpack_units(out, product, state, first, end, FRK_NVFP4);
    } else {
        WITH_BLOCK_FORMAT(product->weights.type, unpack_units, out, product, state, first, end);
    }
}

static void multiply_unpacked_tile(const cpu_product *product, int32_t first) {
    const cpu_stored *weights = &product->weights;
    int32_t outputs = cpu_min(UNPACKED_OUTPUTS, weights->count - first);
    int32_t vectors = cpu_divide_up(outputs, LANES);
    unpacker states[BLEND_VECTORS];
    for (int32_t v = 0; v < vectors; v++) {
        states[v].first = weights->data + (size_t)(first + v * LANES) * weights->stride;
        states[v].fetched =
            weights->stride * (size_t)product->first_column / (size_t)product->columns;
    }
    for (int32_t column = 0; column < weights->width; column += UNPACKED_COLUMNS) {
        vec values[UNPACKED_COLUMNS * BLEND_VECTORS];
        int32_t count = cpu_min(UNPACKED_COLUMNS, weights->width - column);
        int32_t in_row = product->first_column + column;
        for (int32_t v = 0; v < vectors; v++) {
            if ((v + 1) * LANES <= outputs) {
                unpack(values + v, product, &states[v], in_row, count);
            } else {
                unpack_slowly(values + v, product, states[v].first, outputs % LANES, in_row, count);
            }
        }
        blend(&(cpu_blend){
            .values = {(const char *)values, BLEND_VECTORS * sizeof(vec), count, vectors * LANES,
                       FR_FLOAT32},
            .shares = {product->inputs.data + column, product->inputs.stride},
            .sums = {product->sums.data + first, product->sums.stride},
            .rows = product->rows,
        });
    }
}

static void multiply_unpacked(const cpu_product *product) {
    size_t bytes = cpu_whole_lines(product->weights.count) * sizeof(float);
    for (int32_t r = 0; r < product->rows && !product->accumulate; r++) {
        memset(cpu_row(product->sums, r), 0, bytes);
    }
    for (int32_t first = 0; first < product->weights.count; first += UNPACKED_OUTPUTS) {
        multiply_unpacked_tile(product, first);
    }
}

#endif
