#include "support/boundary.h"

#include <stdlib.h>
#include <string.h>

void copy_known_fields(void *ours, size_t our_size, const void *theirs, size_t their_size) {
    size_t shared = their_size < our_size ? their_size : our_size;
    memcpy(ours, theirs, shared);
    memset((char *)ours + shared, 0, our_size - shared);
}

static fr_status read_size(const void *theirs, const char *type, uint32_t *size, fr_error *error) {
    if (!theirs) {
        return FR_FAIL(error, FR_INVALID_ARGUMENT, "the %s is null", type);
    }
    memcpy(size, theirs, sizeof *size);
    if (*size < 2 * sizeof *size) {
        return FR_FAIL(error, FR_INVALID_ARGUMENT,
                       "the %s has struct_size %u; initialise it with FR_SIZED(%s)", type, *size,
                       type);
    }
    return FR_OK;
}

fr_status import_struct(void *ours, size_t our_size, const void *theirs, const char *type,
                        fr_error *error) {
    uint32_t size;
    FR_TRY(read_size(theirs, type, &size, error));
    copy_known_fields(ours, our_size, theirs, size);
    size = (uint32_t)our_size;
    memcpy(ours, &size, sizeof size);
    return FR_OK;
}

fr_status export_struct(void *theirs, const void *ours, size_t our_size, const char *type,
                        fr_error *error) {
    uint32_t size;
    FR_TRY(read_size(theirs, type, &size, error));
    copy_known_fields(theirs, size, ours, our_size);
    memcpy(theirs, &size, sizeof size);
    return FR_OK;
}

fr_status export_bytes(const void *data, size_t size, fr_buffer *buffer, fr_error *error) {
    char *copy = malloc(size + 1);
    if (!copy) {
        return FR_FAIL_MEMORY(error);
    }
    if (size > 0) {
        memcpy(copy, data, size);
    }
    copy[size] = '\0';
    *buffer = (fr_buffer){copy, size};
    return FR_OK;
}

void fr_buffer_free(fr_buffer *buffer) {
    if (buffer) {
        free(buffer->data);
        *buffer = (fr_buffer){0};
    }
}
