/* Reading JSON documents. JSON's null is the null pointer, as in json-c. */
#ifndef FERRULE_SUPPORT_JSON_H
#define FERRULE_SUPPORT_JSON_H

#include <ferrule/host/buffer.h>
#include <json-c/json.h>
#include <stdbool.h>

/* Parses one object, after an optional byte-order mark. `origin` names it in an FR_BAD_FILE. The
 * caller releases the result with json_object_put. */
fr_status json_parse_object(const char *text, size_t size, const char *origin, json_object **object,
                            fr_error *error);

enum { JSON_OPTIONAL = 1 << 0, JSON_MAY_BE_LIST = 1 << 1 };

/* The same for a file in a model's folder, as path_inside finds it. An optional one that is absent
 * gives NULL. */
fr_status json_read(const char *folder, const char *name, int flags, json_object **object,
                    fr_error *error);

/* Follows a dotted path of keys and list indices, as in "rope_scaling.long_factor.3". NULL if
 * anything on the way is absent or null. */
json_object *json_find(json_object *root, const char *path);

/* These accept a number however it is spelled: 2.0 or 1e6 for an integer, and transformers'
 * {"__float__": "Infinity"}. */
bool json_as_real(json_object *value, double *real);
bool json_as_integer(json_object *value, int64_t *integer);

/* For json_object_object_add. False if memory ran out, and then the caller keeps the value. */
bool json_insert(json_object *map, const char *key, json_object *value);

/* These take over the value, even if they fail. NULL means that memory ran out in making it. */
fr_status json_add(json_object *map, const char *key, json_object *value, fr_error *error);
fr_status json_append(json_object *list, json_object *value, fr_error *error);
/* By a dotted path, whose maps and lists are made as needed. A list can only be appended to.
 */
fr_status json_set(json_object *root, const char *path, json_object *value, fr_error *error);

/* The value as JSON text, for a message. It lives as long as the value. */
const char *json_text(json_object *value);

/* The same, as a buffer for the host. */
fr_status json_export(json_object *value, fr_buffer *json, fr_error *error);

#endif
