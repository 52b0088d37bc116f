/* JSON trees, which hold the command's flags, the library's maps and the --json output. A key that
 * is missing, like a NULL tree, reads as zero or empty. */
#ifndef FERRULE_CLI_TREE_H
#define FERRULE_CLI_TREE_H

#include <ferrule/host.h>
#include <json-c/json.h>
#include <stdbool.h>

json_object *tree_get(const json_object *map, const char *key);
const char *tree_text(const json_object *map, const char *key);
int64_t tree_integer(const json_object *map, const char *key);
double tree_real(const json_object *map, const char *key);
bool tree_bool(const json_object *map, const char *key);
size_t tree_length(const json_object *list);
const char *tree_text_at(const json_object *list, size_t index);

/* The items with commas between them, or "none". The caller frees it. */
char *tree_join(const json_object *list);

json_object *tree_new_map(void);
json_object *tree_new_list(void);
/* JSON's null for a number that is not finite. */
json_object *tree_new_real(double value);

/* These take over the value. */
void tree_set(json_object *map, const char *key, json_object *value);
void tree_append(json_object *list, json_object *value);

void tree_set_text(json_object *map, const char *key, const char *value);
void tree_set_integer(json_object *map, const char *key, int64_t value);
void tree_set_bool(json_object *map, const char *key, bool value);

/* Writes one line of JSON to standard output. */
void tree_print(json_object *tree);

fr_status tree_to_msgpack(json_object *map, fr_buffer *msgpack, fr_error *error);

/* Frees the buffer. */
fr_status tree_from_msgpack(fr_buffer *msgpack, json_object **map, fr_error *error);

#endif
