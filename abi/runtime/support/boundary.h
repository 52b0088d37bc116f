/* Moving growable structs and buffers across the ABI. */
#ifndef FERRULE_SUPPORT_BOUNDARY_H
#define FERRULE_SUPPORT_BOUNDARY_H

#include <ferrule/host/buffer.h>
#include <ferrule/kit/error.h>

/* Copies the fields that both sides know, and zeroes the rest of ours. */
void copy_known_fields(void *ours, size_t our_size, const void *theirs, size_t their_size);

/* The same for a struct that starts with struct_size. `type` names it in an error. */
fr_status import_struct(void *ours, size_t our_size, const void *theirs, const char *type,
                        fr_error *error);

/* Fills the caller's struct, keeping its struct_size. */
fr_status export_struct(void *theirs, const void *ours, size_t our_size, const char *type,
                        fr_error *error);

/* A buffer for the caller, from malloc, holding a copy of the bytes and a final NUL. */
fr_status export_bytes(const void *data, size_t size, fr_buffer *buffer, fr_error *error);

/* Returns FR_INVALID_ARGUMENT from the enclosing function if a required pointer is null. */
#define REQUIRE_ARGUMENT(pointer, error)                                                           \
    do {                                                                                           \
        if (!(pointer)) {                                                                          \
            return FR_FAIL(error, FR_INVALID_ARGUMENT, "%s: %s is null", __func__, #pointer);      \
        }                                                                                          \
    } while (0)

#endif
