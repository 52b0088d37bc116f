#include "checkpoint/restore.h"

#include <ferrule/kit/error.h>
#include <stdlib.h>
#include <string.h>

static void separate_halves(const stored_tensor *stored, char *to) {
    size_t rows = (size_t)stored->shape[0];
    size_t row_bytes = stored->bytes / rows;
    size_t head = (size_t)stored->head_rows;
    for (size_t row = 0; row < rows; row++) {
        size_t within = row % head;
        size_t place = row - within + within % 2 * (head / 2) + within / 2;
        memcpy(to + place * row_bytes, stored->data + row * row_bytes, row_bytes);
    }
}

static void invert_values(const stored_tensor *stored, float *to) {
    memcpy(to, stored->data, stored->bytes);
    for (size_t i = 0; i < stored->bytes / sizeof *to; i++) {
        to[i] = stored->change == FR_GGUF_PLUS_ONE ? to[i] - 1 : (float)log(-(double)to[i]);
    }
}

fr_status stored_restore(stored_tensor *stored, void **copy, fr_error *error) {
    if (!(*copy = malloc(stored->bytes))) {
        return FR_FAIL_MEMORY(error);
    }
    if (stored->change == FR_GGUF_INTERLEAVED) {
        separate_halves(stored, *copy);
    } else {
        invert_values(stored, *copy);
    }
    file_drop_pages(stored->data, stored->bytes);
    stored->data = *copy;
    stored->is_borrowed = true;
    stored->change = FR_GGUF_UNCHANGED;
    return FR_OK;
}
