/* Reading small files, such as the configs of a model or an adapter. */
#ifndef FERRULE_CLI_INPUT_H
#define FERRULE_CLI_INPUT_H

#include "tree.h"

bool has_file(const char *folder, const char *name);

/* The caller frees the data, which a NUL follows. */
fr_status read_file(const char *folder, const char *name, char **data, size_t *size,
                    fr_error *error);

/* `where` names the text in a message. The caller puts the map. */
fr_status parse_map(const char *text, size_t size, const char *where, json_object **map,
                    fr_error *error);

fr_status read_map(const char *folder, const char *name, json_object **map, fr_error *error);

/* After the byte order mark that Windows editors write. */
const char *skip_mark(const char *text);

/* A folder's own name. The caller frees it. */
char *last_part(const char *folder);

bool is_map(const json_object *value);
bool is_list(const json_object *value);
bool is_text(const json_object *value);
bool is_integer_in(const json_object *value, int64_t least, int64_t most);

/* Puts "WHERE: " before the message of a failure, and returns the status. */
fr_status located(fr_status status, const char *where, fr_error *error);

#endif
