/* Bytes that cross the ABI. Options, descriptions and statistics are msgpack maps with string
 * keys. A host skips the keys it does not know; the library refuses an option it does not know. */
#ifndef FERRULE_HOST_BUFFER_H
#define FERRULE_HOST_BUFFER_H

#include <ferrule/base.h>

/* Never grows. As an argument it is borrowed. As a result it belongs to the caller, who passes it
 * to fr_buffer_free; a NUL byte that size does not count follows its data. */
typedef struct fr_buffer {
    void *data;
    uint64_t size; /* in bytes */
} fr_buffer;

/* [any] Frees a buffer that the library returned, and zeroes it. Cannot fail. */
FR_API void fr_buffer_free(fr_buffer *buffer);

/* [any] Converts a JSON object to msgpack, for hosts that have no msgpack library.
 * Errors: FR_INVALID_ARGUMENT for malformed JSON. */
FR_API fr_status fr_msgpack_from_json(const char *json, fr_buffer *msgpack, fr_error *error);

/* [any] Converts msgpack to JSON text on one line, with NaN and Infinity as bare words.
 * Errors: FR_INVALID_ARGUMENT for malformed msgpack, or a value that JSON cannot hold. */
FR_API fr_status fr_msgpack_to_json(const fr_buffer *msgpack, fr_buffer *json, fr_error *error);

#endif
