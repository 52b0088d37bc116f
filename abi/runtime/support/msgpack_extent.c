#include "support/msgpack_extent.h"

#include <ferrule/kit/error.h>

enum { MAX_DEPTH = 32 };
enum { FIXED_MAP = 0x80, FIXED_LIST = 0x90, FIXED_STRING = 0xA0, NIL = 0xC0, NEGATIVE = 0xE0 };

/* What follows a value's first byte: a length, and then bytes and values by that length. */
typedef struct layout {
    uint8_t length_bytes;
    uint8_t fixed_bytes;
    uint8_t values_each; /* 0 if the length counts bytes */
} layout;

/* From NIL on, in the format's order. */
static const layout layouts[NEGATIVE - NIL] = {
    {0},       {0},       {0},    {0},             /* nil, unused, false, true */
    {1},       {2},       {4},                     /* binary */
    {1, 1},    {2, 1},    {4, 1},                  /* extension */
    {0, 4},    {0, 8},                             /* real */
    {0, 1},    {0, 2},    {0, 4}, {0, 8},          /* unsigned */
    {0, 1},    {0, 2},    {0, 4}, {0, 8},          /* signed */
    {0, 2},    {0, 3},    {0, 5}, {0, 9}, {0, 17}, /* extension of a fixed size */
    {1},       {2},       {4},                     /* string */
    {2, 0, 1}, {4, 0, 1},                          /* list */
    {2, 0, 2}, {4, 0, 2},                          /* map */
};

typedef struct cursor {
    const uint8_t *next;
    uint64_t left;
    fr_error *error;
} cursor;

static fr_status skip(cursor *in, uint64_t bytes) {
    if (bytes > in->left) {
        return FR_FAIL(in->error, FR_INVALID_ARGUMENT,
                       "the buffer is not one whole msgpack value: it ends early");
    }
    in->next += bytes;
    in->left -= bytes;
    return FR_OK;
}

static fr_status skip_value(cursor *in, int depth) {
    FR_TRY(skip(in, 1));
    uint8_t first = in->next[-1];
    layout kind = first >= NIL && first < NEGATIVE ? layouts[first - NIL] : (layout){0};
    uint64_t length = 0;
    if (first >= FIXED_MAP && first < NIL) {
        length = first & (first < FIXED_STRING ? 0x0F : 0x1F);
        kind.values_each = (uint8_t)((first < FIXED_LIST) + (first < FIXED_STRING));
    }
    for (int i = 0; i < kind.length_bytes; i++) {
        FR_TRY(skip(in, 1));
        length = length << 8 | in->next[-1];
    }
    if (!kind.values_each) {
        return skip(in, kind.fixed_bytes + length);
    }
    if (depth == MAX_DEPTH) {
        return FR_FAIL(in->error, FR_INVALID_ARGUMENT, "the msgpack is nested more than %d deep",
                       MAX_DEPTH);
    }
    for (uint64_t i = 0; i < length * kind.values_each; i++) {
        FR_TRY(skip_value(in, depth + 1));
    }
    return FR_OK;
}

fr_status msgpack_check_extent(const fr_buffer *msgpack, fr_error *error) {
    return skip_value(&(cursor){msgpack->data, msgpack->size, error}, 0);
}
