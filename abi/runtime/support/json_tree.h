/* Building a json-c tree from a parser's events, within the limits on depth and count. */
#ifndef FERRULE_SUPPORT_JSON_TREE_H
#define FERRULE_SUPPORT_JSON_TREE_H

#include "support/json.h"
#include "text/span.h"

enum { JSON_MAX_DEPTH = 32, JSON_MAX_VALUES = 1 << 21 };

/* All zeroes is empty. The owner releases `root` and frees `key`. */
typedef struct json_tree {
    json_object *root;
    json_object *open[JSON_MAX_DEPTH];
    int depth;
    size_t count;
    text_buffer key; /* the latest one, with a NUL after it */
} json_tree;

fr_status json_tree_set_key(json_tree *tree, span key, fr_error *error);

/* Counts one more value. */
fr_status json_tree_count(json_tree *tree, fr_error *error);

/* Adds to the innermost open list, or under the key. Takes over the value, even if it fails. */
fr_status json_tree_add(json_tree *tree, json_object *value, fr_error *error);

/* Makes a list or map that was just added the innermost. Lower `depth` to close it. */
fr_status json_tree_open(json_tree *tree, json_object *container, fr_error *error);

#endif
