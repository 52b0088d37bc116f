/* Running yajl over a file, in little memory and without its habit of trusting malloc. */
#ifndef FERRULE_TEXT_JSON_EVENTS_H
#define FERRULE_TEXT_JSON_EVENTS_H

#include "support/file.h"

#include <yajl/yajl_parse.h>

/* A callback stops the parse by returning 0. That gives FR_OK, since only it knows the reason. */
fr_status json_events_parse(const mapped_file *file, const yajl_callbacks *callbacks, void *context,
                            fr_error *error);

#endif
