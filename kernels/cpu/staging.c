#include "staging.h"

#include <stdalign.h>

typedef enum input_form { FLOATS, PAIRS, TILES, BYTES } input_form;

/* It depends on the weights and never on the rows, so neither do a row's bits. */
static input_form form_for(const frk_device *device, frk_format format, int32_t width) {
    if (!device->rounds_inputs) {
        return FLOATS;
    }
    if (format == FR_BFLOAT16 && device->isa->pairs && width % 2 == 0) {
        return PAIRS;
    }
    if (format == FR_BFLOAT16 && device->isa->tiles && width % (2 * CPU_TILE_SIDE) == 0) {
        return TILES;
    }
    return frk_is_in_blocks(format) ? BYTES : FLOATS;
}

static input_form form_of(const cpu_staged *staged) {
    return form_for(staged->run->device, staged->format, staged->linear->in.width);
}

int32_t cpu_most_staged_rows(const frk_device *device, const frk_matrix *weight) {
    bool in_bytes = form_for(device, weight->type, weight->columns) == BYTES;
    return in_bytes ? CPU_BLOCK_ROWS : CPU_TALL_BLOCK_ROWS;
}

/* How the room is laid out for a cpu_byte_product. */
typedef struct staged_bytes {
    cpu_byte_unit *inputs;
    cpu_byte_unit *remainders;
    uint64_t *refined_rows;
} staged_bytes;

_Static_assert(CPU_BLOCK_ROWS <= 64, "refined_rows has a bit for each row");
_Static_assert(2 * sizeof(cpu_byte_unit) + sizeof(uint64_t) <= FRK_UNIT * sizeof(float),
               "bytes fit the room for floats");

static staged_bytes bytes_in(const cpu_staged *staged) {
    cpu_byte_unit *inputs = (cpu_byte_unit *)staged->data;
    size_t count = (size_t)(staged->linear->in.width / FRK_UNIT) * (size_t)staged->rows;
    return (staged_bytes){inputs, inputs + count, (uint64_t *)(inputs + 2 * count)};
}

/* Columns of the product, of which a pair is one. */
static int32_t product_width(const cpu_staged *staged) {
    return staged->linear->in.width / (form_of(staged) == PAIRS ? 2 : 1);
}

/* The spare line keeps the rows out of each other's cache sets. */
static cpu_rows floats_in(const cpu_staged *staged) {
    return (cpu_rows){staged->data, cpu_staged_floats(1, product_width(staged))};
}

/* Row 0 must come first. */
static void stage_bytes(const cpu_staged *staged, int32_t r, int32_t column, const float *in,
                        int32_t count) {
    staged_bytes bytes = bytes_in(staged);
    size_t first = (size_t)column / FRK_UNIT;
    size_t units = (size_t)count / FRK_UNIT;
    size_t at = first * (size_t)staged->rows + (size_t)r;
    uint64_t refined = staged->run->device->isa->bytes->quantise(
        bytes.inputs + at, bytes.remainders + at, (size_t)staged->rows, in, units, staged->format);
    for (size_t u = 0; u < units; u++) {
        uint64_t *rows = &bytes.refined_rows[first + u];
        *rows = (r > 0 ? *rows : 0) | (refined >> u & 1) << r;
    }
}

/* Pairs take half the room of floats, which leaves enough to fill the last tile of rows. */
static void stage_tiles(const cpu_staged *staged, int32_t r, int32_t column, const float *in,
                        int32_t count) {
    size_t lanes = cpu_tile_lanes(staged->rows);
    size_t lane = (size_t)r % lanes;
    size_t pairs = (size_t)staged->linear->in.width / 2;
    float *out = staged->data + ((size_t)r - lane) * pairs + (size_t)column / 2 * lanes + lane;
    staged->run->device->isa->tiles->round(out, lanes, in, (size_t)count / 2);
}

float cpu_norm_factor(const cpu_run *run, const frk_linear *linear, int32_t row) {
    const float *in = cpu_view_row(run, &linear->in, row);
    return cpu_inverse_rms(in, linear->in.width, 0.0F, linear->norm.epsilon);
}

static void pad_line(float *end, int32_t floats) {
    memset(end, 0, (cpu_whole_lines(floats) - (size_t)floats) * sizeof *end);
}

void cpu_stage_piece(const cpu_staged *staged, const float *factors, int32_t piece) {
    const frk_linear *linear = staged->linear;
    const cpu_isa *isa = staged->run->device->isa;
    const float *gain = linear->norm.gain;
    input_form form = form_of(staged);
    cpu_rows rows = floats_in(staged);
    int32_t column = piece * CPU_PIECE_COLUMNS;
    int32_t count = cpu_min(CPU_PIECE_COLUMNS, linear->in.width - column);
    for (int32_t r = 0; r < staged->rows; r++) {
        alignas(CPU_LINE_FLOATS * sizeof(float)) float normalised[CPU_PIECE_COLUMNS];
        const float *in = cpu_view_row(staged->run, &linear->in, staged->first_row + r) + column;
        if (linear->norm.size > 0) {
            cpu_scale(staged->run, normalised, in, count, factors[r], gain ? gain + column : NULL);
            in = normalised;
        }
        if (form == BYTES) {
            stage_bytes(staged, r, column, in, count);
        } else if (form == TILES) {
            stage_tiles(staged, r, column, in, count);
        } else if (form == PAIRS) {
            float *out = cpu_row(rows, r) + column / 2;
            isa->pairs->round(out, in, (size_t)count / 2);
            pad_line(out + count / 2, count / 2);
        } else {
            float *out = memcpy(cpu_row(rows, r) + column, in, (size_t)count * sizeof *in);
            pad_line(out + count, count);
        }
    }
}

/* Rows that do not fit the second-level cache at their full width go a chunk at a time. */
static void multiply_in_spans(const cpu_staged *staged, cpu_stored weights, cpu_rows sums) {
    const cpu_isa *isa = staged->run->device->isa;
    bool packed = frk_is_packed(weights.type);
    int32_t width = product_width(staged);
    int32_t chunk = packed ? CPU_PACKED_SPAN : cpu_chunk(isa, width);
    bool fits = (int64_t)staged->rows * width <= (int64_t)CPU_BLOCK_ROWS * isa->max_chunk;
    int32_t span = fits ? width : chunk;
    size_t column_bytes = packed ? 0 : weights.stride / (size_t)width;
    for (int32_t column = 0; column < width; column += span) {
        cpu_product product = {weights, floats_in(staged), sums,   staged->rows,
                               chunk,   column > 0,        column, width};
        product.inputs.data += column;
        product.weights.data += (size_t)column * column_bytes;
        product.weights.width = cpu_min(span, width - column);
        (form_of(staged) == PAIRS ? isa->pairs->multiply : isa->multiply)(&product);
    }
}

void cpu_multiply_staged(const cpu_staged *staged, const frk_matrix *weight, int32_t first,
                         int32_t outputs, cpu_rows sums) {
    size_t stride = frk_row_bytes(weight->type, weight->columns);
    cpu_stored weights = {(const char *)weight->data + (size_t)first * stride, stride, outputs,
                          weight->columns, weight->type};
    const cpu_isa *isa = staged->run->device->isa;
    if (form_of(staged) == TILES) {
        isa->tiles->multiply(&(cpu_tile_product){weights, staged->data, sums, staged->rows});
    } else if (form_of(staged) == BYTES) {
        staged_bytes bytes = bytes_in(staged);
        isa->bytes->multiply(&(cpu_byte_product){weights, bytes.inputs, bytes.remainders,
                                                 bytes.refined_rows, sums, staged->rows});
    } else {
        multiply_in_spans(staged, weights, sums);
    }
}
