#include "support/json.h"

#include "support/boundary.h"

#include <errno.h>
#include <json-c/linkhash.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_KEY_BYTES = 256, TEXT_STYLE = JSON_C_TO_STRING_PLAIN | JSON_C_TO_STRING_NOSLASHESCAPE };

static bool is_index(const char *path) { return *path >= '0' && *path <= '9'; }

static json_object *child(json_object *parent, const char *key) {
    if (json_object_is_type(parent, json_type_array)) {
        char *end;
        unsigned long index = strtoul(key, &end, 10);
        return end == key || *end ? NULL : json_object_array_get_idx(parent, index);
    }
    return json_object_object_get(parent, key);
}

json_object *json_find(json_object *root, const char *path) {
    while (root) {
        json_object *dotted;
        if (json_object_object_get_ex(root, path, &dotted)) {
            return dotted;
        }
        char key[MAX_KEY_BYTES];
        const char *last_dot = strrchr(path, '.');
        if (last_dot && is_index(last_dot + 1)) {
            (void)snprintf(key, sizeof key, "%.*s", (int)(last_dot - path), path);
            if (json_object_object_get_ex(root, key, &dotted)) {
                return child(dotted, last_dot + 1);
            }
        }
        size_t length = strcspn(path, ".");
        if (length >= sizeof key) {
            return NULL;
        }
        memcpy(key, path, length);
        key[length] = '\0';
        root = child(root, key);
        if (path[length] == '\0') {
            break;
        }
        path += length + 1;
    }
    return root;
}

bool json_as_real(json_object *value, double *real) {
    if (json_object_is_type(value, json_type_int) || json_object_is_type(value, json_type_double)) {
        *real = json_object_get_double(value);
        return true;
    }
    const char *word = json_object_get_string(json_object_object_get(value, "__float__"));
    if (!word) {
        return false;
    }
    if (strcmp(word, "NaN") == 0) {
        *real = NAN;
        return true;
    }
    *real = word[0] == '-' ? -INFINITY : INFINITY;
    return strcmp(word + (word[0] == '-'), "Infinity") == 0;
}

bool json_as_integer(json_object *value, int64_t *integer) {
    if (json_object_is_type(value, json_type_int)) {
        *integer = json_object_get_int64(value);
        return true;
    }
    double real;
    if (!json_as_real(value, &real) || real != floor(real) || fabs(real) > 0x1p53) {
        return false;
    }
    *integer = (int64_t)real;
    return true;
}

/* json-c leaks its copy of the key if it cannot grow the map, so the map grows first. */
bool json_insert(json_object *map, const char *key, json_object *value) {
    struct lh_table *table = json_object_get_object(map);
    bool is_full = table->count >= table->size * LH_LOAD_FACTOR;
    return (!is_full || lh_table_resize(table, 2 * table->size) == 0) &&
           json_object_object_add(map, key, value) == 0;
}

fr_status json_add(json_object *map, const char *key, json_object *value, fr_error *error) {
    if (!value || !json_insert(map, key, value)) {
        json_object_put(value);
        return FR_FAIL_MEMORY(error);
    }
    return FR_OK;
}

fr_status json_append(json_object *list, json_object *value, fr_error *error) {
    if (!value || json_object_array_add(list, value) != 0) {
        json_object_put(value);
        return FR_FAIL_MEMORY(error);
    }
    return FR_OK;
}

static fr_status set_child(json_object *parent, const char *key, json_object *value,
                           fr_error *error) {
    if (json_object_is_type(parent, json_type_object)) {
        return json_add(parent, key, value, error);
    }
    if (json_object_is_type(parent, json_type_array) && is_index(key) &&
        strtoul(key, NULL, 10) == json_object_array_length(parent)) {
        return json_append(parent, value, error);
    }
    json_object_put(value);
    return FR_FAIL(error, FR_PLUGIN_ERROR, "%s cannot be set in %.200s", key, json_text(parent));
}

fr_status json_set(json_object *root, const char *path, json_object *value, fr_error *error) {
    for (const char *dot; (dot = strchr(path, '.')); path = dot + 1) {
        char key[MAX_KEY_BYTES];
        (void)snprintf(key, sizeof key, "%.*s", (int)(dot - path), path);
        json_object *next = child(root, key);
        if (!next) {
            next = is_index(dot + 1) ? json_object_new_array() : json_object_new_object();
            fr_status status = set_child(root, key, next, error);
            if (status != FR_OK) {
                json_object_put(value);
                return status;
            }
        }
        root = next;
    }
    return set_child(root, path, value, error);
}

/* json-c leaves out what it has no memory for, and only errno shows that. */
static const char *whole_text(json_object *value, size_t *size) {
    errno = 0;
    const char *text = json_object_to_json_string_length(value, TEXT_STYLE, size);
    return errno == ENOMEM ? NULL : text;
}

const char *json_text(json_object *value) {
    const char *text = whole_text(value, NULL);
    return text ? text : "?";
}

fr_status json_export(json_object *value, fr_buffer *json, fr_error *error) {
    size_t size;
    const char *text = whole_text(value, &size);
    return text ? export_bytes(text, size, json, error) : FR_FAIL_MEMORY(error);
}
