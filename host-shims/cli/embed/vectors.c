#include "embed/vectors.h"

#include "embed/destination.h"
#include "hub/files.h"

#include <ferrule/kit/error.h>
#include <inttypes.h>
#include <math.h>
#include <string.h>

static fr_status fail_to_write(const vector_writer *self, fr_error *error) {
    return fail_with_errno("write", self->path ? self->path : "the output", error);
}

/* It has one size for any number of rows, so it can be written again at the end. */
static fr_status write_header(const vector_writer *self, fr_error *error) {
    enum { TEXT_BYTES = 118 };
    static const unsigned char start[] = {0x93, 'N', 'U', 'M', 'P', 'Y', 1, 0, TEXT_BYTES, 0};
    char text[TEXT_BYTES];
    (void)snprintf(text, sizeof text,
                   "{'descr': '<f4', 'fortran_order': False, 'shape': (%" PRId64 ", %zu), }",
                   self->rows, self->dimensions);
    bool written = fseek(self->file, 0, SEEK_SET) == 0 &&
                   fwrite(start, sizeof start, 1, self->file) == 1 &&
                   fprintf(self->file, "%-*s\n", TEXT_BYTES - 1, text) == TEXT_BYTES;
    return written ? FR_OK : fail_to_write(self, error);
}

fr_status vectors_open(vector_writer *self, const char *path, size_t dimensions, bool has_details,
                       fr_error *error) {
    *self = (vector_writer){stdout, .has_details = has_details, .dimensions = dimensions};
    if (!path || strcmp(path, "-") == 0) {
        return FR_OK;
    }
    const char *ending = strrchr(path, '.');
    self->path = path;
    self->is_array = ending && strcasecmp(ending, ".npy") == 0;
    self->file = NULL;
    FR_TRY(destination_open(path, &self->file, error));
    return self->is_array ? write_header(self, error) : FR_OK;
}

static void write_line(const vector_writer *self, const fr_embed_request *done, size_t row) {
    const float *vector = done->vectors + row * self->dimensions;
    (void)fputs(self->has_details ? "{\"embedding\":[" : "[", self->file);
    for (size_t i = 0; i < self->dimensions; i++) {
        if (isfinite(vector[i])) {
            (void)fprintf(self->file, "%s%.9g", i ? "," : "", (double)vector[i]);
        } else {
            (void)fprintf(self->file, "%snull", i ? "," : "");
        }
    }
    if (self->has_details) {
        (void)fprintf(self->file, "],\"tokens\":%d,\"truncated\":%s}\n", done->token_counts[row],
                      done->truncated[row] ? "true" : "false");
    } else {
        (void)fputs("]\n", self->file);
    }
}

fr_status vectors_write(vector_writer *self, const fr_embed_request *done, fr_error *error) {
    size_t rows = (size_t)done->count;
    if (self->is_array) {
        (void)fwrite(done->vectors, self->dimensions * sizeof(float), rows, self->file);
    }
    for (size_t row = 0; !self->is_array && row < rows; row++) {
        write_line(self, done, row);
    }
    self->rows += done->count;
    return fflush(self->file) == 0 && !ferror(self->file) ? FR_OK : fail_to_write(self, error);
}

fr_status vectors_close(vector_writer *self, fr_status status, fr_error *error) {
    if (!self->path || !self->file) {
        return status;
    }
    if (status == FR_OK && self->is_array) {
        status = write_header(self, error);
    }
    return destination_close(self->path, self->file, status, error);
}
