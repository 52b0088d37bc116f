#include "support/report.h"

#include "support/msgpack_json.h"

#include <ferrule/kit/error.h>

enum { SCHEMA = 1 };

static bool attach(report *out, const char *key, json_object *value) {
    if (!out->failed) {
        json_object *parent = out->open[out->depth - 1];
        out->failed =
            key ? !json_insert(parent, key, value) : json_object_array_add(parent, value) != 0;
    }
    if (out->failed) {
        json_object_put(value);
    }
    return !out->failed;
}

static bool attach_new(report *out, const char *key, json_object *value) {
    out->failed |= !value;
    return attach(out, key, value);
}

static void open_container(report *out, const char *key, json_object *container) {
    out->failed |= out->depth >= REPORT_MAX_DEPTH;
    if (attach_new(out, key, container)) {
        out->open[out->depth] = container;
    }
    out->depth++;
}

void report_start(report *out) {
    *out = (report){.open = {json_object_new_object()}, .depth = 1};
    out->failed = !out->open[0];
    report_integer(out, "schema", SCHEMA);
}

void report_integer(report *out, const char *key, int64_t value) {
    attach_new(out, key, json_object_new_int64(value));
}

void report_real(report *out, const char *key, double value) {
    attach_new(out, key, json_object_new_double(value));
}

void report_bool(report *out, const char *key, bool value) {
    attach_new(out, key, json_object_new_boolean(value));
}

void report_string(report *out, const char *key, const char *value) {
    if (value) {
        attach_new(out, key, json_object_new_string(value));
    } else {
        attach(out, key, NULL);
    }
}

void report_open_map(report *out, const char *key) {
    open_container(out, key, json_object_new_object());
}

void report_open_list(report *out, const char *key) {
    open_container(out, key, json_object_new_array());
}

void report_close(report *out) { out->depth--; }

fr_status report_finish(report *out, fr_buffer *msgpack, fr_error *error) {
    fr_status status =
        out->failed ? FR_FAIL_MEMORY(error) : msgpack_encode(out->open[0], msgpack, error);
    json_object_put(out->open[0]);
    return status;
}
