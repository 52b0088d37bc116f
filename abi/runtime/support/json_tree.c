#include "support/json_tree.h"

fr_status json_tree_set_key(json_tree *tree, span key, fr_error *error) {
    tree->key.count = 0;
    FR_TRY(buffer_append(&tree->key, key, error));
    FR_TRY(buffer_append(&tree->key, SPAN("\0"), error));
    tree->key.count--;
    return FR_OK;
}

fr_status json_tree_count(json_tree *tree, fr_error *error) {
    return ++tree->count <= JSON_MAX_VALUES
               ? FR_OK
               : FR_FAIL(error, FR_BAD_FILE, "it has more than %d values", JSON_MAX_VALUES);
}

static fr_status attach(json_tree *tree, json_object *value, fr_error *error) {
    FR_TRY(json_tree_count(tree, error));
    if (tree->depth == 0) {
        tree->root = value;
        return FR_OK;
    }
    json_object *parent = tree->open[tree->depth - 1];
    if (json_object_is_type(parent, json_type_array)) {
        return json_object_array_add(parent, value) ? FR_FAIL_MEMORY(error) : FR_OK;
    }
    const char *key = tree->key.items;
    if (strlen(key) != tree->key.count) {
        return FR_FAIL(error, FR_UNSUPPORTED, "the key that starts \"%.200s\" holds NUL", key);
    }
    return json_insert(parent, key, value) ? FR_OK : FR_FAIL_MEMORY(error);
}

fr_status json_tree_add(json_tree *tree, json_object *value, fr_error *error) {
    fr_status status = attach(tree, value, error);
    if (status != FR_OK) {
        json_object_put(value);
    }
    return status;
}

fr_status json_tree_open(json_tree *tree, json_object *container, fr_error *error) {
    if (tree->depth == JSON_MAX_DEPTH) {
        return FR_FAIL(error, FR_BAD_FILE, "values are nested more than %d deep", JSON_MAX_DEPTH);
    }
    tree->open[tree->depth++] = container;
    return FR_OK;
}
