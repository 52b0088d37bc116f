#include "compose/layout.h"
#include "terminal.h"

#include <ferrule/kit/error.h>
#include <stdlib.h>

enum { BLOCK_SIZE = 1 << 20 };

/* A NULL tensor gives zeroes. */
static fr_status copy_range(const stored *tensor, uint64_t start, uint64_t end, output *out,
                            fr_error *error) {
    char *block = allocated(calloc(BLOCK_SIZE, 1));
    fr_status status = FR_OK;
    for (uint64_t at = start; at < end && status == FR_OK; at += BLOCK_SIZE) {
        size_t size = end - at < BLOCK_SIZE ? end - at : BLOCK_SIZE;
        status = tensor ? stored_read(tensor, at, size, block, error) : FR_OK;
        status = status == FR_OK ? output_write(out, block, size, error) : status;
    }
    free(block);
    return status;
}

fr_status write_parts(const composition *from, const planned *tensor, output *out,
                      fr_error *error) {
    (void)from;
    for (size_t i = 0; i < MAX_PARTS && tensor->parts[i]; i++) {
        FR_TRY(copy_range(tensor->parts[i], 0, tensor->parts[i]->size, out, error));
    }
    return FR_OK;
}

fr_status write_zeroes(const composition *from, const planned *tensor, output *out,
                       fr_error *error) {
    (void)from;
    return copy_range(NULL, 0, planned_size(tensor), out, error);
}

static fr_status mean_row(const stored *table, size_t first, size_t count, void *row,
                          fr_error *error) {
    size_t width = (size_t)table->shape.axes[1];
    size_t size = width * elements[table->type].size;
    double *sums = allocated(calloc(width, sizeof *sums));
    fr_status status = FR_OK;
    for (size_t i = first; i < first + count && status == FR_OK; i++) {
        status = stored_read(table, i * size, size, row, error);
        for (size_t k = 0; k < width; k++) {
            sums[k] += element_load(table->type, row, k);
        }
    }
    for (size_t k = 0; k < width; k++) {
        element_store(table->type, row, k, (float)(sums[k] / (double)count));
    }
    free(sums);
    return status;
}

/* A new token is as unlikely as one that training never saw, or else as the average token. */
fr_status write_token_rows(const composition *from, const planned *tensor, output *out,
                           fr_error *error) {
    const stored *table = tensor->parts[0];
    const token_set *tokens = &from->tokens;
    size_t size = (size_t)from->base.hidden * elements[table->type].size;
    size_t first = (size_t)tokens->first_added;
    size_t end = first + tree_length(tokens->added);
    FR_TRY(copy_range(table, 0, first * size, out, error));
    void *row = allocated(calloc(size, 1));
    fr_status status = tokens->unused < 0 ? mean_row(table, 0, first, row, error)
                                          : mean_row(table, (size_t)tokens->unused, 1, row, error);
    for (size_t i = first; i < end && status == FR_OK; i++) {
        status = output_write(out, row, size, error);
    }
    free(row);
    FR_TRY(status);
    return copy_range(table, end * size, table->size, out, error);
}

/* Scales rows of a matrix into the top left corner of one adapter's slot. */
static fr_status fill_slot(const planned *tensor, const stored *matrix, size_t first_row,
                           size_t rows, float scale, void *slot, fr_error *error) {
    size_t width = (size_t)matrix->shape.axes[1];
    size_t row_size = width * elements[matrix->type].size;
    void *values = allocated(malloc(rows * row_size));
    fr_status status = stored_read(matrix, first_row * row_size, rows * row_size, values, error);
    for (size_t i = 0; i < rows * width && status == FR_OK; i++) {
        size_t to = i / width * (size_t)tensor->shape.axes[3] + i % width;
        if (!element_store(tensor->type, slot, to, scale * element_load(matrix->type, values, i))) {
            status = FR_FAIL(error, FR_BAD_FILE, "%s: %s gives a value that is not finite in %s",
                             matrix->path, matrix->name, elements[tensor->type].config_name);
        }
    }
    free(values);
    return status;
}

static fr_status write_stack(const composition *from, const planned *tensor, bool is_b, output *out,
                             fr_error *error) {
    const projection *place = &from->base.sites[tensor->site];
    size_t size = planned_size(tensor) / from->adapter_count;
    fr_status status = FR_OK;
    for (size_t i = 0; i < from->adapter_count && status == FR_OK; i++) {
        const update *own = &from->adapters[i].updates[tensor->layer][tensor->site];
        void *slot = allocated(calloc(size, 1));
        if (own->rank) {
            status = is_b ? fill_slot(tensor, own->b, (size_t)place->first_row,
                                      (size_t)place->outputs, own->scale, slot, error)
                          : fill_slot(tensor, own->a, 0, (size_t)own->rank, 1, slot, error);
        }
        status = status == FR_OK ? output_write(out, slot, size, error) : status;
        free(slot);
    }
    return status;
}

fr_status write_stacked_a(const composition *from, const planned *tensor, output *out,
                          fr_error *error) {
    return write_stack(from, tensor, false, out, error);
}

fr_status write_stacked_b(const composition *from, const planned *tensor, output *out,
                          fr_error *error) {
    return write_stack(from, tensor, true, out, error);
}

fr_status write_substitutes(const composition *from, const planned *tensor, output *out,
                            fr_error *error) {
    for (int64_t id = 0; id < tensor->shape.axes[0]; id++) {
        int64_t index = id - from->controls[0].id;
        bool is_control = index >= 0 && index < (int64_t)from->control_count;
        int64_t substitute = is_control ? from->controls[index].substitute : -1;
        FR_TRY(output_write(out, &substitute, sizeof substitute, error));
    }
    return FR_OK;
}

/* granite-switch routes by attention over these near-orthogonal vectors: the Kerdock code of
 * length 64, as the Gray map of a linear code over Z4 (Hammons et al., 1994). */
fr_status write_codebook(const composition *from, const planned *tensor, output *out,
                         fr_error *error) {
    (void)from, (void)tensor;
    enum { DEGREE = 5, SYMBOLS = CODE_SIZE / 2 };
    /* The traces of the powers of a root of x^5 + 3x^2 + 2x + 3. */
    unsigned traces[SYMBOLS + DEGREE] = {1, 0, 0, 3, 0};
    for (size_t k = DEGREE; k < SYMBOLS + DEGREE; k++) {
        traces[k] = (traces[k - 3] + 2 * traces[k - 4] + traces[k - 5]) % 4;
    }
    for (unsigned address = 0; address < CODE_COUNT; address++) {
        float code[SYMBOLS][2];
        for (size_t k = 0; k < SYMBOLS; k++) {
            unsigned symbol = address >> 2 * DEGREE;
            for (size_t i = 0; k && i < DEGREE; i++) {
                symbol += (address >> 2 * i & 3) * traces[k - 1 + i];
            }
            code[k][0] = symbol & 2 ? -0.125f : 0.125f;
            code[k][1] = (symbol + 1) & 2 ? -0.125f : 0.125f;
        }
        FR_TRY(output_write(out, code, sizeof code, error));
    }
    return FR_OK;
}
