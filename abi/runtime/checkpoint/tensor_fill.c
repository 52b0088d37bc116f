#include "checkpoint/tensor_fill.h"

#include "checkpoint/restore.h"
#include "checkpoint/scales.h"

#include <ferrule/kit/error.h>
#include <stdlib.h>
#include <xxhash.h>

enum { CHUNK_ELEMENTS = 1 << 20, TILE_COLUMNS = 16 };

static size_t least(size_t one, size_t other) { return one < other ? one : other; }

static fr_status reserve_chunk(tensor_filler *filler, size_t floats, fr_error *error) {
    if (filler->chunk_floats < floats) {
        free(filler->chunk);
        filler->chunk = malloc(floats * sizeof(float));
        filler->chunk_floats = filler->chunk ? floats : 0;
    }
    return filler->chunk ? FR_OK : FR_FAIL_MEMORY(error);
}

static void release_staging(tensor_filler *filler) {
    if (filler->staging) {
        filler->on.backend->release(filler->on.handle, filler->staging, filler->staging_bytes);
    }
    filler->staging = NULL;
    filler->staging_bytes = 0;
}

static fr_status reserve_staging(tensor_filler *filler, size_t bytes, fr_error *error) {
    if (filler->staging_bytes < bytes) {
        release_staging(filler);
        void *staging;
        FR_TRY(filler->on.backend->allocate(filler->on.handle, bytes, &staging, error));
        filler->staging = staging;
        filler->staging_bytes = bytes;
    }
    return FR_OK;
}

void tensor_filler_release(tensor_filler *filler) {
    release_staging(filler);
    free(filler->chunk);
    *filler = (tensor_filler){filler->on};
}

/* Some rows of a tensor, on their way. */
typedef struct row_run {
    char *to;
    const void *from;
    frk_format type;
    size_t rows;
} row_run;

static size_t chunk_rows(const tensor *each, size_t rows) {
    return least(rows, each->columns < CHUNK_ELEMENTS ? CHUNK_ELEMENTS / (size_t)each->columns : 1);
}

static fr_status pack(const tensor_filler *filler, const tensor *each, row_run run,
                      fr_error *error) {
    frk_conversion job = {run.to, each->type, run.from, run.type, (int32_t)run.rows, each->columns};
    return filler->on.backend->convert(filler->on.handle, &job, error);
}

/* The rows are in the tensor's own type, or in one that the backend can pack into that. */
static fr_status put_rows(tensor_filler *filler, const tensor *each, row_run run, fr_error *error) {
    device on = filler->on;
    size_t bytes = run.rows * frk_row_bytes(run.type, each->columns);
    if (!frk_is_packed(each->type)) {
        return on.backend->upload(on.handle, run.to, run.from, bytes, error);
    }
    if (!on.backend->uses_host_memory) {
        FR_TRY(reserve_staging(filler, bytes, error));
        FR_TRY(on.backend->upload(on.handle, filler->staging, run.from, bytes, error));
        run.from = filler->staging;
    }
    return pack(filler, each, run, error);
}

/* A matrix keeps the variance of its input. */
static fr_status fill_dummy(tensor_filler *filler, const tensor *each, fr_error *error) {
    device on = filler->on;
    uint64_t seed = XXH3_64bits(each->name, strlen(each->name));
    float centre = each->is_gain ? 1.0F : 0.0F;
    float spread = each->rows ? sqrtf(3.0F / (float)each->columns) : 0.25F;
    if (!frk_is_packed(each->type)) {
        return on.backend->fill_random(on.handle, each->data, each->type, tensor_elements(each),
                                       seed, centre, spread, error);
    }
    size_t columns = (size_t)each->columns;
    size_t rows = tensor_rows(each);
    size_t step = chunk_rows(each, rows);
    FR_TRY(reserve_staging(filler, step * columns * sizeof(float), error));
    for (size_t top = 0; top < rows; top += step) {
        row_run run = {each->data + top * each->row_bytes, filler->staging, each->stored_type,
                       least(rows - top, step)};
        FR_TRY(on.backend->fill_random(on.handle, filler->staging, run.type, run.rows * columns,
                                       seed + top * columns, centre, spread, error));
        FR_TRY(pack(filler, each, run, error));
    }
    return FR_OK;
}

/* Reads rows of a matrix from its stored transpose. It takes a few stored rows at a time, so that
 * each line of the processor's cache is fetched once. */
static void turn(const tensor *each, const stored_tensor *stored, size_t top, size_t height,
                 float *to) {
    int32_t rows = each->source_rows ? each->source_rows : each->rows;
    size_t stored_bytes = frk_row_bytes(stored->type, rows);
    size_t width = (size_t)each->columns;
    for (size_t left = 0; left < width; left += TILE_COLUMNS) {
        for (size_t row = 0; row < height; row++) {
            for (size_t column = left; column < least(left + TILE_COLUMNS, width); column++) {
                frk_decode_row(stored->type, stored->data + column * stored_bytes, rows,
                               (int32_t)(top + row), 1, to + row * width + column);
            }
        }
    }
}

/* Leaves rows in the chunk, in the type that it returns. */
static fr_dtype convert_on_host(const tensor *each, const stored_tensor *stored, size_t top,
                                size_t height, float *chunk) {
    size_t width = (size_t)each->columns;
    if (each->transposed) {
        turn(each, stored, top, height, chunk);
    }
    for (size_t row = 0; row < height && !each->transposed; row++) {
        const char *from = stored->data + (top + row) * frk_row_bytes(stored->type, each->columns);
        frk_decode_row(stored->type, from, each->columns, 0, each->columns, chunk + row * width);
    }
    for (size_t i = 0; each->kind == TENSOR_DERIVED && i < height * width; i++) {
        chunk[i] = (chunk[i] + each->offset) * each->factor;
    }
    if (each->type != FR_FLOAT16 && each->type != FR_BFLOAT16) {
        return FR_FLOAT32;
    }
    for (size_t i = 0; i < height * width; i++) {
        uint16_t half =
            each->type == FR_BFLOAT16 ? frk_to_bfloat16(chunk[i]) : frk_to_float16(chunk[i]);
        memcpy((char *)chunk + i * sizeof half, &half, sizeof half);
    }
    return each->type;
}

static void drop_pages(const stored_tensor *stored, const char *from, size_t bytes) {
    if (!stored->is_borrowed) {
        file_drop_pages(from, bytes);
    }
}

static bool is_converted_on_host(const tensor *each, const stored_tensor *stored) {
    return each->kind == TENSOR_DERIVED || each->transposed ||
           (stored->type != each->type && !frk_is_packed(each->type));
}

static fr_status fill_values(tensor_filler *filler, const tensor *each, const stored_tensor *stored,
                             char *to, size_t rows, fr_error *error) {
    size_t from_bytes = frk_row_bytes(stored->type, each->columns);
    size_t step = chunk_rows(each, rows);
    bool converts = is_converted_on_host(each, stored);
    FR_TRY(converts ? reserve_chunk(filler, step * (size_t)each->columns, error) : FR_OK);
    for (size_t top = 0; top < rows; top += step) {
        size_t first = top + (size_t)each->source_row;
        const char *from = stored->data + first * from_bytes;
        char *into = to + top * each->row_bytes;
        row_run run = {into, from, stored->type, least(rows - top, step)};
        if (converts) {
            run.type = convert_on_host(each, stored, first, run.rows, filler->chunk);
            run.from = filler->chunk;
        }
        FR_TRY(put_rows(filler, each, run, error));
        /* A transpose's pages are all needed until the end. */
        drop_pages(stored, from, each->transposed ? 0 : run.rows * from_bytes);
    }
    drop_pages(stored, stored->data, each->transposed ? stored->bytes : 0);
    return FR_OK;
}

static fr_status fill_restored(tensor_filler *filler, const tensor *each, stored_tensor stored,
                               char *to, size_t rows, fr_error *error) {
    void *copy;
    FR_TRY(stored_restore(&stored, &copy, error));
    fr_status status = fill_values(filler, each, &stored, to, rows, error);
    free(copy);
    return status;
}

/* The codes of a weight that is stored in planes, or the scales of NVFP4. */
static fr_status fill_plane(device on, const tensor *each, const stored_tensor *stored, char *to,
                            size_t rows, fr_error *error) {
    bool is_scales = each->scales.kind == SCALES_OF_UNITS;
    frk_planes at = frk_planes_of(each->type, is_scales ? each->scales.columns : each->columns);
    int32_t start = is_scales ? at.scales : at.codes;
    int32_t end = is_scales ? at.high_bits : at.end;
    char *into = to + start;
    frk_plane plane = {into,         each->row_bytes,      (size_t)(end - start),
                       stored->data, stored->bytes / rows, rows};
    FR_TRY(on.backend->upload_plane(on.handle, &plane, error));
    drop_pages(stored, stored->data, stored->bytes);
    return FR_OK;
}

static fr_status fill_factors(tensor_filler *filler, const tensor *each,
                              const stored_tensor *stored, char *to, size_t matrices,
                              fr_error *error) {
    size_t rows = (size_t)each->scales.rows;
    size_t count = (size_t)frk_factor_count(each->type, each->scales.columns);
    FR_TRY(reserve_chunk(filler, rows * count, error));
    for (size_t matrix = 0; matrix < matrices; matrix++) {
        scales_spread(each, stored, matrix, filler->chunk);
        char *into = to + matrix * rows * each->row_bytes;
        frk_plane plane = {into,          each->row_bytes,       count * sizeof(float),
                           filler->chunk, count * sizeof(float), rows};
        FR_TRY(filler->on.backend->upload_plane(filler->on.handle, &plane, error));
    }
    return FR_OK;
}

static bool holds_factors(const tensor *each) {
    return each->scales.kind == SCALES_FACTORS || each->scales.kind == SCALES_DIVISORS;
}

static fr_status fill_matrices(tensor_filler *filler, const tensor *each,
                               const stored_tensor *stored, char *to, size_t matrices,
                               fr_error *error) {
    size_t rows = matrices * (size_t)(each->rows ? each->rows : 1);
    if (holds_factors(each)) {
        return fill_factors(filler, each, stored, to, matrices, error);
    }
    if (stored->change) {
        return fill_restored(filler, each, *stored, to, rows, error);
    }
    return frk_is_in_planes(each->stored_type)
               ? fill_plane(filler->on, each, stored, to, rows, error)
               : fill_values(filler, each, stored, to, rows, error);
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
static fr_status fill_offsets(tensor_filler *filler, const tensor *each, fr_error *error) {
    size_t count = tensor_elements(each);
    FR_TRY(reserve_chunk(filler, count, error));
    for (size_t i = 0; i < count; i++) {
        int64_t offset = each->stored ? stored_integer(each, i) : 0;
        double token = (double)offset + (double)i;
        if (token < 0 || token >= each->offsets_within) {
            return FR_FAIL(
                error, FR_BAD_FILE,
                "the tensor %s leads from entry %zu to token %.0f, but the vocabulary has %d",
                each->name, i, token, each->offsets_within);
        }
        filler->chunk[i] = (float)offset;
    }
    return each->data
               ? put_rows(filler, each, (row_run){each->data, filler->chunk, FR_FLOAT32, 1}, error)
               : FR_OK;
}

static void note_zero_rows(const tensor *each) {
    size_t bytes = frk_row_bytes(each->stored->type, each->columns);
    size_t rows = (size_t)each->rows;
    for (size_t i = 0; i < tensor_rows(each); i++) {
        const char *row = each->pieces ? each->pieces[i / rows]->data + i % rows * bytes
                                       : each->stored->data + i * bytes;
        each->zero_rows[i] = row[0] == 0 && memcmp(row, row + 1, bytes - 1) == 0;
    }
}

bool tensor_is_read_by_host(const tensor *each) {
    return each->zero_rows || each->offsets_within || holds_factors(each) ||
           is_converted_on_host(each, each->stored);
}

fr_status tensor_fill(tensor_filler *filler, const tensor *each, fr_error *error) {
    if (each->zero_rows && each->stored) {
        note_zero_rows(each);
    }
    if (each->kind == TENSOR_CONSTANT) {
        row_run all = {each->data, each->elements, FR_FLOAT32, tensor_rows(each)};
        return put_rows(filler, each, all, error);
    }
    if (each->offsets_within) {
        return fill_offsets(filler, each, error);
    }
    if (each->mapped || each->expands) {
        return FR_OK;
    }
    if (!each->stored) {
        return fill_dummy(filler, each, error);
    }
    size_t matrices = each->stacked ? (size_t)each->stacked : 1;
    if (!each->pieces) {
        return fill_matrices(filler, each, each->stored, each->data, matrices, error);
    }
    for (size_t i = 0; i < matrices; i++) {
        char *to = tensor_row_data(each, i * (size_t)each->rows);
        FR_TRY(fill_matrices(filler, each, each->pieces[i], to, 1, error));
    }
    return FR_OK;
}

fr_status tensor_table_expand(const tensor_table *table, size_t weight, device on,
                              fr_error *error) {
    const tensor *source = &table->tensors.items[weight];
    for (size_t i = 0; source->is_expanded && i < table->tensors.count; i++) {
        const tensor *each = &table->tensors.items[i];
        if (each->expands == weight + 1) {
            frk_conversion job = {each->data,
                                  each->type,
                                  tensor_row_data(source, (size_t)each->source_row),
                                  source->type,
                                  (int32_t)tensor_rows(each),
                                  each->columns};
            FR_TRY(on.backend->convert(on.handle, &job, error));
        }
    }
    return FR_OK;
}
