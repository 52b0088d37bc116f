/* Reading and writing JSON values. NULL is JSON's null, and a key that is missing. */
#ifndef FERRULE_TRITON_VALUES_H
#define FERRULE_TRITON_VALUES_H

#include <ferrule/host.h>
#include <json-c/json.h>
#include <stdbool.h>
#include <stdio.h>

/* `origin` names the text in a message. The caller puts the map. */
fr_status map_parse(const char *text, size_t size, const char *origin, json_object **map,
                    fr_error *error);
fr_status map_read_file(const char *path, json_object **map, fr_error *error);
fr_status map_read_stream(FILE *stream, const char *origin, json_object **map, fr_error *error);
fr_status map_to_msgpack(json_object *map, fr_buffer *msgpack, fr_error *error);
/* Frees the buffer. */
fr_status map_from_msgpack(fr_buffer *msgpack, json_object **map, fr_error *error);

json_object *map_get(const json_object *map, const char *key);
/* Empty for a missing key. */
const char *map_text(const json_object *map, const char *key);
/* 0 for what is no list. */
size_t list_length(const json_object *list);

/* The items of a list; any other value is its own one item. */
size_t items_count(const json_object *value);
json_object *items_at(json_object *value, size_t index);

/* These take over a new value, and return false if it or its container is missing for lack of
 * memory. */
bool map_set(json_object *map, const char *key, json_object *value);
bool list_append(json_object *list, json_object *value);

/* It is written with the fewest digits that tell every float apart. */
json_object *value_new_float(float number);

/* As JSON on one line, which lives as long as the value. NULL for lack of memory. */
const char *value_json(json_object *value);

/* The content of a string, or the JSON of anything else. Empty if it holds NUL. */
const char *value_spelling(json_object *value);

fr_status value_refuse(const char *name, const char *expected, json_object *value, fr_error *error);

/* A string without NUL. */
fr_status value_read_text(const char *name, json_object *value, const char **text, fr_error *error);

/* These also take a string that spells the value, which is how NVIDIA's clients send them. */
fr_status value_read_bool(const char *name, json_object *value, bool *truth, fr_error *error);
fr_status value_read_float(const char *name, json_object *value, float *number, fr_error *error);
fr_status value_read_integer(const char *name, json_object *value, int32_t least, int32_t most,
                             int32_t *integer, fr_error *error);

#endif
