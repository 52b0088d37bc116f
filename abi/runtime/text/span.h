/* Length-counted text, which may hold NUL: borrowed as a span, or owned as a text_buffer. */
#ifndef FERRULE_TEXT_SPAN_H
#define FERRULE_TEXT_SPAN_H

#include "support/array.h"

#include <ferrule/kit/error.h>
#include <string.h>

/* data is never null, so that it can go to memcpy and memcmp. */
typedef struct span {
    const char *data;
    size_t size;
} span;

#define SPAN(literal) ((span){literal, sizeof(literal) - 1})

static inline span span_between(span text, size_t start, size_t end) {
    return (span){text.data + start, end - start};
}

static inline span span_from(span text, size_t start) {
    return span_between(text, start, text.size);
}

static inline bool span_starts_with(span text, span prefix) {
    return text.size >= prefix.size && memcmp(text.data, prefix.data, prefix.size) == 0;
}

static inline bool span_equals(span text, span other) {
    return text.size == other.size && span_starts_with(text, other);
}

typedef ARRAY(char) text_buffer;

static inline span buffer_span(const text_buffer *buffer) {
    return buffer->items ? (span){buffer->items, buffer->count} : SPAN("");
}

static inline fr_status buffer_append(text_buffer *buffer, span text, fr_error *error) {
    return ARRAY_APPEND(buffer, text.data, text.size) ? FR_OK : FR_FAIL_MEMORY(error);
}

#endif
