/* Reading small files, such as the configs of a model or an adapter. */
#ifndef FERRULE_CLI_INPUT_H
#define FERRULE_CLI_INPUT_H

#include "tree.h"

#include <limits.h>

bool has_file(const char *folder, const char *name);

/* "folder/name", for a file of a model or an adapter. As in the library, it is an error if a link
 * leads out of the folder, unless to a blob of a Hugging Face cache. */
fr_status find_inside(const char *folder, const char *name, char path[PATH_MAX], fr_error *error);

/* The caller frees the data, which a NUL follows. */
fr_status read_path(const char *path, char **data, size_t *size, fr_error *error);

/* The same, after find_inside. */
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
