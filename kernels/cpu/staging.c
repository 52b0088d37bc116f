#include "staging.h"

enum {
    WHOLE_ROWS = 6,      /* so many rows are always staged at their full width */
    PIECE_COLUMNS = 512, /* that are normalised at once, on their way to being rounded */
};

typedef enum input_form { FLOATS, PAIRS, BYTES } input_form;

/* It depends on the weights and never on the rows, so neither do a row's bits. */
static input_form form_for(const frk_device *device, const frk_matrix *weight) {
    if (!device->rounds_inputs) {
        return FLOATS;
    }
    if (weight->type == FR_BFLOAT16 && device->isa->pairs && weight->columns % 2 == 0) {
        return PAIRS;
    }
    return frk_is_in_blocks(weight->type) ? BYTES : FLOATS;
}

static size_t span_floats(const cpu_isa *isa, int32_t width) {
    size_t chunks = CPU_BLOCK_ROWS * (size_t)isa->max_chunk;
    size_t whole = WHOLE_ROWS * cpu_whole_lines(width);
    return chunks > whole ? chunks : whole;
}

size_t cpu_staging_floats(const cpu_isa *isa, int32_t width) {
    size_t unit_bytes = sizeof(cpu_byte_unit) * 2 * CPU_BLOCK_ROWS + sizeof(uint64_t);
    size_t units = cpu_whole_lines(width / FRK_UNIT * (int32_t)(unit_bytes / sizeof(float)));
    return units > span_floats(isa, width) ? units : span_floats(isa, width);
}

/* How the scratch is laid out for a cpu_byte_product. */
typedef struct staged_bytes {
    cpu_byte_unit *inputs;
    cpu_byte_unit *remainders;
    uint64_t *refined_rows;
} staged_bytes;

_Static_assert(CPU_BLOCK_ROWS <= 64, "refined_rows has a bit for each row");

static staged_bytes bytes_in(const cpu_staging *staged, const frk_matrix *weight) {
    cpu_byte_unit *inputs = (cpu_byte_unit *)staged->scratch;
    size_t count = (size_t)(weight->columns / FRK_UNIT) * (size_t)staged->rows;
    return (staged_bytes){inputs, inputs + count, (uint64_t *)(inputs + 2 * count)};
}

/* Row 0 must come first. */
static void stage_bytes(const cpu_staging *staged, const frk_matrix *weight, int32_t r,
                        int32_t column, const float *in, int32_t count) {
    staged_bytes bytes = bytes_in(staged, weight);
    size_t first = (size_t)column / FRK_UNIT;
    size_t units = (size_t)count / FRK_UNIT;
    size_t at = first * (size_t)staged->rows + (size_t)r;
    uint64_t refined = staged->run->device->isa->bytes->quantise(
        bytes.inputs + at, bytes.remainders + at, (size_t)staged->rows, in, units, weight->type);
    for (size_t u = 0; u < units; u++) {
        uint64_t *rows = &bytes.refined_rows[first + u];
        *rows = (r > 0 ? *rows : 0) | (refined >> u & 1) << r;
    }
}

void cpu_stage_rows(cpu_staging *staged, int32_t first_row, int32_t rows) {
    const frk_linear *linear = staged->linear;
    staged->first_row = first_row;
    staged->rows = rows;
    staged->column = -1;
    for (int32_t r = 0; r < rows && linear->norm.size > 0; r++) {
        const float *in = cpu_view_row(staged->run, &linear->in, first_row + r);
        staged->factors[r] = cpu_inverse_rms(in, linear->in.width, 0.0F, linear->norm.epsilon);
    }
}

/* Returns the inputs themselves if there is no norm, or else `space`. */
static const float *normalised(const cpu_staging *staged, int32_t r, int32_t column, int32_t count,
                               float *space) {
    const frk_norm *norm = &staged->linear->norm;
    const float *in =
        cpu_view_row(staged->run, &staged->linear->in, staged->first_row + r) + column;
    if (norm->size == 0) {
        return in;
    }
    cpu_scale(space, in, count, staged->factors[r], norm->gain ? norm->gain + column : NULL);
    return space;
}

/* Stages `width` inputs from `column`, unless they are there already. Bytes take no stride. */
static void stage(cpu_staging *staged, const frk_matrix *weight, int32_t column, int32_t width,
                  size_t stride) {
    if (staged->column == column && staged->format == weight->type) {
        return;
    }
    const cpu_isa *isa = staged->run->device->isa;
    input_form form = form_for(staged->run->device, weight);
    for (int32_t r = 0; r < staged->rows; r++) {
        float *row = staged->scratch + (size_t)r * stride;
        for (int32_t at = 0; at < width; at += PIECE_COLUMNS) {
            float space[PIECE_COLUMNS];
            int32_t count = cpu_min(PIECE_COLUMNS, width - at);
            const float *in =
                normalised(staged, r, column + at, count, form == FLOATS ? row + at : space);
            if (form == BYTES) {
                stage_bytes(staged, weight, r, at, in, count);
            } else if (form == PAIRS) {
                isa->pairs->round(row + at / 2, in, (size_t)count / 2);
            } else if (in != row + at) {
                memcpy(row + at, in, (size_t)count * sizeof *row);
            }
        }
        if (form != BYTES) {
            int32_t floats = form == PAIRS ? width / 2 : width;
            memset(row + floats, 0, (cpu_whole_lines(floats) - (size_t)floats) * sizeof *row);
        }
    }
    staged->column = column;
    staged->format = weight->type;
}

static cpu_stored stored_rows(const frk_matrix *weight, int32_t first, int32_t outputs) {
    size_t stride = frk_row_bytes(weight->type, weight->columns);
    return (cpu_stored){(const char *)weight->data + (size_t)first * stride, stride, outputs,
                        weight->columns, weight->type};
}

/* For segments of one format. Rows that do not fit at their full width go a chunk at a time. */
static void multiply_in_spans(cpu_staging *staged, const frk_segment *segments, int32_t count,
                              int32_t first, int32_t outputs, const cpu_rows *sums) {
    const cpu_isa *isa = staged->run->device->isa;
    const frk_matrix *weight = &segments->weight;
    bool packed = frk_is_packed(weight->type);
    bool paired = form_for(staged->run->device, weight) == PAIRS;
    int32_t each = paired ? 2 : 1; /* inputs in a column of the product */
    int32_t width = weight->columns / each;
    int32_t chunk = packed ? CPU_PACKED_SPAN : cpu_chunk(isa, width);
    bool fits = (size_t)staged->rows * cpu_whole_lines(width) <= span_floats(isa, weight->columns);
    int32_t span = fits ? width : chunk;
    cpu_product product = {.inputs = {staged->scratch, cpu_whole_lines(span)},
                           .rows = staged->rows,
                           .chunk = chunk,
                           .columns = width};
    for (int32_t column = 0; column < width; column += span) {
        int32_t columns = cpu_min(span, width - column);
        stage(staged, weight, column * each, columns * each, product.inputs.stride);
        product.accumulate = column > 0;
        product.first_column = column;
        for (int32_t i = 0; i < count; i++) {
            product.weights = stored_rows(&segments[i].weight, first, outputs);
            product.weights.data += packed ? 0 : frk_row_bytes(weight->type, column * each);
            product.weights.width = columns;
            product.sums = sums[i];
            (paired ? isa->pairs->multiply : isa->multiply)(&product);
        }
    }
}

void cpu_multiply_staged(cpu_staging *staged, const frk_segment *segments, int32_t count,
                         int32_t first, int32_t outputs, const cpu_rows *sums) {
    const frk_device *device = staged->run->device;
    for (int32_t i = 0, taken = 1; i < count; i += taken) {
        const frk_matrix *weight = &segments[i].weight;
        if (form_for(device, weight) == BYTES) {
            stage(staged, weight, 0, weight->columns, 0);
            staged_bytes bytes = bytes_in(staged, weight);
            device->isa->bytes->multiply(
                &(cpu_byte_product){stored_rows(weight, first, outputs), bytes.inputs,
                                    bytes.remainders, bytes.refined_rows, sums[i], staged->rows});
        } else {
            taken = i + 1 < count && segments[i + 1].weight.type == weight->type ? 2 : 1;
            multiply_in_spans(staged, segments + i, taken, first, outputs, sums + i);
        }
    }
}
