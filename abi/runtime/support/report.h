/* Writing the msgpack maps that go to hosts. A failed allocation sticks, and report_finish returns
 * it, so the calls between need no checks. */
#ifndef FERRULE_SUPPORT_REPORT_H
#define FERRULE_SUPPORT_REPORT_H

#include "support/json.h"

#include <ferrule/host/buffer.h>

enum { REPORT_MAX_DEPTH = 8 };

typedef struct report {
    json_object *open[REPORT_MAX_DEPTH];
    int depth;
    bool failed;
} report;

/* Opens the outermost map, with its "schema" number. */
void report_start(report *out);

/* Each adds to the innermost open map; in a list the key is NULL. */
void report_integer(report *out, const char *key, int64_t value);
void report_real(report *out, const char *key, double value);
void report_bool(report *out, const char *key, bool value);
void report_string(report *out, const char *key, const char *value); /* NULL gives nil */
void report_open_map(report *out, const char *key);
void report_open_list(report *out, const char *key);
void report_close(report *out);

fr_status report_finish(report *out, fr_buffer *msgpack, fr_error *error);

#endif
