/* The value of a JSON number, in any locale. */
#ifndef FERRULE_TEXT_JSON_NUMBER_H
#define FERRULE_TEXT_JSON_NUMBER_H

#include "text/span.h"

typedef struct json_number {
    bool is_integer; /* however it is spelled */
    int64_t integer;
    double real; /* set for an integer too */
} json_number;

/* The text must have a number's syntax. FR_BAD_FILE if the value is out of range. */
fr_status json_number_read(span text, json_number *number, fr_error *error);

#endif
