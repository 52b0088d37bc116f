/* Reading a host's options map. The first fault sticks and options_finish returns it. An absent or
 * nil option gives the fallback, and one that nothing asked for is a fault. */
#ifndef FERRULE_SUPPORT_OPTIONS_H
#define FERRULE_SUPPORT_OPTIONS_H

#include "support/json.h"

#include <ferrule/host/buffer.h>

enum { OPTIONS_MAX_KNOWN = 32 };

typedef struct options_reader {
    json_object *map;
    const char *known[OPTIONS_MAX_KNOWN];
    int known_count;
    fr_status status;
    fr_error *error;
} options_reader;

/* msgpack may be NULL or empty. Always pair this with options_finish. */
void options_start(options_reader *reader, const fr_buffer *msgpack, fr_error *error);

bool options_bool(options_reader *reader, const char *key, bool fallback);
int32_t options_integer(options_reader *reader, const char *key, int32_t least, int32_t most,
                        int32_t fallback);
/* Above 0 and at most 1. */
double options_fraction(options_reader *reader, const char *key, double fallback);
/* The index of the given word among the choices, which end with NULL. The first is the fallback. */
int options_choice(options_reader *reader, const char *key, const char *const *choices);

/* These results live until options_finish. An absent list or map is NULL. */
const char *options_string(options_reader *reader, const char *key, const char *fallback);
json_object *options_list(options_reader *reader, const char *key);
json_object *options_map(options_reader *reader, const char *key);

/* Records that the option's value is not what `expected` describes. */
void options_reject(options_reader *reader, const char *key, const char *expected);

fr_status options_finish(options_reader *reader);

#endif
