/* Reading one object of tokenizer.json. The first fault sticks, and fields_finish returns it. A
 * null field counts as absent. A field that nothing asked for is refused: it might change the ids.
 */
#ifndef FERRULE_TEXT_FIELDS_H
#define FERRULE_TEXT_FIELDS_H

#include "support/json.h"
#include "text/span.h"

enum { FIELDS_MAX_KNOWN = 16, NO_FALLBACK = -1 };

typedef struct fields {
    json_object *object;
    const char *place; /* names the object in a message */
    const char *type;  /* follows the place, once fields_type has read it */
    const char *known[FIELDS_MAX_KNOWN];
    int known_count;
    fr_status status;
    fr_error *error;
} fields;

fields fields_start(json_object *object, const char *place, fr_error *error);

/* Accepts a field of any kind. NULL if it is absent. */
json_object *fields_any(fields *in, const char *key);
json_object *fields_optional(fields *in, const char *key, json_type type);
json_object *fields_required(fields *in, const char *key, json_type type);

/* Texts live as long as the object, and are empty after a fault. */
const char *fields_type(fields *in);
span fields_text(fields *in, const char *key);
span fields_character(fields *in, const char *key);

bool fields_bool(fields *in, const char *key, bool fallback);
bool fields_required_bool(fields *in, const char *key);
size_t fields_count(fields *in, const char *key);

/* The index of the field's word among the choices, which end with NULL. */
int fields_choice(fields *in, const char *key, const char *const *choices, int fallback);

/* Records a fault unless there is one already, and returns the first. */
__attribute__((format(printf, 3, 4))) fr_status fields_fail(fields *in, fr_status status,
                                                            const char *format, ...);

fr_status fields_finish(fields *in);

/* Empty for anything but a string. */
span json_span(json_object *string);

/* An absent list is empty. */
size_t json_list_size(json_object *list);

#endif
