/* Running yajl, without its habit of trusting malloc. */
#ifndef FERRULE_SUPPORT_JSON_EVENTS_H
#define FERRULE_SUPPORT_JSON_EVENTS_H

#include "text/span.h"

#include <yajl/yajl_parse.h>

/* Gives what is to be parsed for the start of `rest`: at least one byte, and as many as it stands
 * for. The previous piece has been parsed by then. */
typedef span json_feeder(void *context, span rest);

/* Passes over a byte-order mark, and does not check that strings are UTF-8. A callback stops the
 * parse by returning 0. That gives FR_OK, since only it knows the reason. */
fr_status json_events_parse(span text, json_feeder *feeder, const yajl_callbacks *callbacks,
                            void *context, fr_error *error);

#endif
