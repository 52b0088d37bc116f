/* Python's pickle format, read as data. Nothing is imported or called: a call is only recorded,
 * and a global or an opcode that a state dictionary does not need is refused. */
#ifndef FERRULE_CHECKPOINT_PICKLE_H
#define FERRULE_CHECKPOINT_PICKLE_H

#include "checkpoint/byte_reader.h"

typedef enum pickle_kind {
    PICKLE_NONE,
    PICKLE_INTEGER, /* or a bool */
    PICKLE_NUMBER,  /* a float, or an integer of over 64 bits; `text` has its bytes */
    PICKLE_TEXT,    /* UTF-8 without NUL */
    PICKLE_GLOBAL,
    PICKLE_TUPLE,
    PICKLE_LIST,
    PICKLE_DICT,       /* or an OrderedDict; its items are key, value, key, value... */
    PICKLE_CALL,       /* its items are the global and the tuple of arguments */
    PICKLE_PERSISTENT, /* its item is the id of something stored outside the pickle */
} pickle_kind;

typedef struct pickle_value {
    pickle_kind kind;
    uint32_t count; /* of items */
    union {
        int64_t integer; /* for a global, the number that pickle_allow_list gave it */
        span text;       /* points into the file */
        struct {
            uint32_t first_link;
            uint32_t last_link;
        };
    };
} pickle_value;

/* Values refer to each other by index and may form cycles. No function here recurses. */
typedef struct pickle {
    ARRAY(pickle_value) values;
    ARRAY(struct pickle_link) links;
    const pickle_value *root;
} pickle;

/* A global's number, which is not negative, or -1 to refuse it. OrderedDict is always allowed. */
typedef int pickle_allow_list(span module, span name);

/* Reads one pickle, and leaves the reader after it. Release the result even after a failure. */
fr_status pickle_read(byte_reader *in, pickle_allow_list *allowed, pickle *result, fr_error *error);
void pickle_release(pickle *result);

typedef struct pickle_cursor {
    const pickle *source;
    uint32_t link;
    uint32_t left;
} pickle_cursor;

/* A value of any other kind has no items. */
pickle_cursor pickle_items(const pickle *source, const pickle_value *value, pickle_kind kind);

/* After the last item, this gives None. */
const pickle_value *pickle_next(pickle_cursor *items);

#endif
