/* Placing the table's tensors on a device and filling them. */
#include "checkpoint/tensor_table.h"

#include <ferrule/kit/error.h>
#include <stdlib.h>
#include <xxhash.h>

enum { ALIGNMENT = 256, CHUNK_ELEMENTS = 1 << 20, TILE_COLUMNS = 16 };

static size_t least(size_t one, size_t other) { return one < other ? one : other; }

static size_t device_bytes(const tensor *each) {
    return tensor_elements(each) * frk_type_size(each->type);
}

static fr_dtype device_type(const tensor *each, device on, fr_dtype compute) {
    if (each->needs_float32) {
        return FR_FLOAT32;
    }
    return compute == FR_BFLOAT16 && !on.backend->uses_host_memory ? FR_BFLOAT16
                                                                   : each->stored_type;
}

bool tensor_is_stored_as_needed(const tensor *each) {
    return each->stored && each->type == each->stored_type && each->kind == TENSOR_WEIGHT &&
           !each->transposed && !each->offsets_within;
}

static bool is_used_in_place(const tensor *each, device on) {
    return on.backend->uses_host_memory && tensor_is_stored_as_needed(each) && !each->pieces &&
           !each->copied && (uintptr_t)each->stored->data % frk_type_size(each->type) == 0;
}

/* Sets each tensor's address within its region, as far as the region exists, and adds up the sizes.
 * Matrices come first and in order, so that those of one fused product lie end to end. */
static void lay_out(tensor_table *table, device on, size_t sizes[TENSOR_CLASS_COUNT]) {
    for (int vectors = 0; vectors < 2; vectors++) {
        for (size_t i = 0; i < table->tensors.count; i++) {
            tensor *each = &table->tensors.items[i];
            if ((each->rows == 0) == vectors && !is_used_in_place(each, on)) {
                char *base = table->regions[each->kind].base;
                each->data = base ? base + sizes[each->kind] : NULL;
                sizes[each->kind] += frk_round_up(device_bytes(each), ALIGNMENT);
            }
        }
    }
}

static fr_status fill_dummy(const tensor *each, device on, fr_error *error) {
    /* A matrix keeps the variance of its input. */
    float spread = each->rows ? sqrtf(3.0F / (float)each->columns) : 0.25F;
    return on.backend->fill_random(on.handle, each->data, each->type, tensor_elements(each),
                                   XXH3_64bits(each->name, strlen(each->name)),
                                   each->is_gain ? 1.0F : 0.0F, spread, error);
}

/* Reads every `stride`th element. */
static void convert(const tensor *each, const char *from, size_t stride, void *to, size_t count) {
    size_t size = frk_type_size(each->stored_type);
    for (size_t i = 0; i < count; i++) {
        union {
            float single;
            uint16_t half;
        } aligned;
        memcpy(&aligned, from + i * stride * size, size == 4 ? 4 : 2);
        float value = frk_load(&aligned, each->stored_type, 0);
        frk_store(to, each->type, i,
                  each->kind == TENSOR_DERIVED ? (value + each->offset) * each->factor : value);
    }
}

static fr_status copy_from_file(const tensor *each, const stored_tensor *stored, char *to,
                                device on, void *chunk, fr_error *error) {
    size_t from_size = frk_type_size(each->stored_type);
    size_t elements = stored->bytes / from_size;
    size_t to_size = frk_type_size(each->type);
    for (size_t done = 0; done < elements; done += CHUNK_ELEMENTS) {
        size_t count = least(elements - done, CHUNK_ELEMENTS);
        const char *from = stored->data + done * from_size;
        const void *ready = from;
        if (!tensor_is_stored_as_needed(each)) {
            convert(each, from, 1, chunk, count);
            ready = chunk;
        }
        FR_TRY(on.backend->upload(on.handle, to + done * to_size, ready, count * to_size, error));
        if (!stored->is_borrowed) {
            file_drop_pages(from, count * from_size);
        }
    }
    return FR_OK;
}

static fr_status fill_from_file(const tensor *each, device on, void *chunk, fr_error *error) {
    if (!each->pieces) {
        return copy_from_file(each, each->stored, each->data, on, chunk, error);
    }
    size_t piece_bytes = device_bytes(each) / (size_t)each->stacked;
    for (size_t i = 0; i < (size_t)each->stacked; i++) {
        FR_TRY(
            copy_from_file(each, each->pieces[i], each->data + i * piece_bytes, on, chunk, error));
    }
    return FR_OK;
}

/* Makes a block of the matrix from its stored transpose. It takes a few stored rows at a time, so
 * that each line of the processor's cache is fetched once. */
static void turn(const tensor *each, size_t top, size_t left, size_t height, size_t width,
                 char *to) {
    size_t stride = (size_t)each->rows;
    size_t from_size = frk_type_size(each->stored_type);
    size_t to_size = frk_type_size(each->type);
    const char *from = each->stored->data + (left * stride + top) * from_size;
    for (size_t column = 0; column < width; column += TILE_COLUMNS) {
        for (size_t row = 0; row < height; row++) {
            convert(each, from + (column * stride + row) * from_size, stride,
                    to + (row * width + column) * to_size, least(width - column, TILE_COLUMNS));
        }
    }
}

/* A chunk is whole rows, or a part of one. Each reads from all over the stored matrix, whose pages
 * are therefore dropped only at the end. */
static fr_status fill_transposed(const tensor *each, device on, void *chunk, fr_error *error) {
    size_t rows = (size_t)each->rows;
    size_t columns = (size_t)each->columns;
    size_t size = frk_type_size(each->type);
    size_t chunk_rows = CHUNK_ELEMENTS / least(columns, CHUNK_ELEMENTS);
    for (size_t top = 0; top < rows; top += chunk_rows) {
        for (size_t left = 0; left < columns; left += CHUNK_ELEMENTS) {
            size_t height = least(rows - top, chunk_rows);
            size_t width = least(columns - left, CHUNK_ELEMENTS);
            turn(each, top, left, height, width, chunk);
            FR_TRY(on.backend->upload(on.handle, each->data + (top * columns + left) * size, chunk,
                                      height * width * size, error));
        }
    }
    if (!each->stored->is_borrowed) {
        file_drop_pages(each->stored->data, each->stored->bytes);
    }
    return FR_OK;
}

static fr_status fill_row(const tensor *each, device on, void *chunk, fr_error *error) {
    size_t columns = (size_t)each->columns;
    size_t stride = each->transposed ? (size_t)each->source_rows : 1;
    size_t first = (size_t)each->source_row * (each->transposed ? 1 : columns);
    size_t size = frk_type_size(each->stored_type);
    for (size_t done = 0; done < columns; done += CHUNK_ELEMENTS) {
        size_t count = least(columns - done, CHUNK_ELEMENTS);
        convert(each, each->stored->data + (first + done * stride) * size, stride, chunk, count);
        FR_TRY(on.backend->upload(on.handle, each->data + done * sizeof(float), chunk,
                                  count * sizeof(float), error));
    }
    return FR_OK;
}

static int64_t stored_integer(const tensor *each, size_t index) {
    int64_t wide;
    int32_t narrow;
    if (each->stored->bytes == tensor_elements(each) * sizeof narrow) {
        memcpy(&narrow, each->stored->data + index * sizeof narrow, sizeof narrow);
        return narrow;
    }
    memcpy(&wide, each->stored->data + index * sizeof wide, sizeof wide);
    return wide;
}

/* Dummy offsets are zero. */
static fr_status fill_offsets(const tensor *each, device on, float *chunk, fr_error *error) {
    size_t elements = tensor_elements(each);
    for (size_t done = 0; done < elements; done += CHUNK_ELEMENTS) {
        size_t count = least(elements - done, CHUNK_ELEMENTS);
        for (size_t i = 0; i < count; i++) {
            int64_t offset = each->stored ? stored_integer(each, done + i) : 0;
            double token = (double)offset + (double)(done + i);
            if (token < 0 || token >= each->offsets_within) {
                return FR_FAIL(
                    error, FR_BAD_FILE,
                    "the tensor %s leads from entry %zu to token %.0f, but the vocabulary has %d",
                    each->name, done + i, token, each->offsets_within);
            }
            chunk[i] = (float)offset;
        }
        if (each->data) {
            FR_TRY(on.backend->upload(on.handle, each->data + done * sizeof *chunk, chunk,
                                      count * sizeof *chunk, error));
        }
    }
    return FR_OK;
}

static void note_zero_rows(const tensor *each) {
    size_t bytes = (size_t)each->columns * frk_type_size(each->stored_type);
    size_t rows = (size_t)each->rows;
    for (size_t i = 0; each->zero_rows && each->stored && i < tensor_rows(each); i++) {
        const char *row = each->pieces ? each->pieces[i / rows]->data + i % rows * bytes
                                       : each->stored->data + i * bytes;
        each->zero_rows[i] = row[0] == 0 && memcmp(row, row + 1, bytes - 1) == 0;
    }
}

static fr_status fill(const tensor *each, device on, void *chunk, fr_error *error) {
    note_zero_rows(each);
    if (each->kind == TENSOR_CONSTANT) {
        return on.backend->upload(on.handle, each->data, each->elements, device_bytes(each), error);
    }
    if (each->offsets_within) {
        return fill_offsets(each, on, chunk, error);
    }
    if (each->mapped) {
        return FR_OK;
    }
    if (!each->stored) {
        return fill_dummy(each, on, error);
    }
    if (each->source_rows) {
        return fill_row(each, on, chunk, error);
    }
    return each->transposed ? fill_transposed(each, on, chunk, error)
                            : fill_from_file(each, on, chunk, error);
}

fr_status tensor_fill(const tensor *each, device on, fr_error *error) {
    void *chunk = malloc(least(tensor_elements(each), CHUNK_ELEMENTS) * sizeof(float));
    fr_status status = chunk ? fill(each, on, chunk, error) : FR_FAIL_MEMORY(error);
    free(chunk);
    return status;
}

fr_status tensor_table_load(tensor_table *table, device on, fr_dtype compute, fr_error *error) {
    for (size_t i = 0; i < table->tensors.count; i++) {
        table->tensors.items[i].type = device_type(&table->tensors.items[i], on, compute);
    }
    size_t sizes[TENSOR_CLASS_COUNT] = {0};
    lay_out(table, on, sizes);
    for (int kind = TENSOR_WEIGHT; kind <= TENSOR_DERIVED; kind++) {
        FR_TRY(tensor_table_resize(table, on, (tensor_class)kind, sizes[kind], error));
        sizes[kind] = 0;
    }
    lay_out(table, on, sizes);

    void *chunk = malloc(CHUNK_ELEMENTS * sizeof(float));
    fr_status status = chunk ? FR_OK : FR_FAIL_MEMORY(error);
    for (size_t i = 0; status == FR_OK && i < table->tensors.count; i++) {
        tensor *each = &table->tensors.items[i];
        each->mapped = is_used_in_place(each, on);
        if (each->mapped) {
            each->data = (char *)each->stored->data;
            table->mapped_bytes += each->stored->bytes;
        }
        status = fill(each, on, chunk, error);
    }
    free(chunk);
    return status;
}
