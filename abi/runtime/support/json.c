#include "support/json.h"

#include "support/file.h"

#include <ferrule/kit/error.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_JSON_BYTES = 100 << 20, MAX_KEY_BYTES = 256 };

static bool is_blank(const char *text, size_t size) {
    for (size_t i = 0; i < size; i++) {
        if (!strchr(" \t\r\n", text[i])) {
            return false;
        }
    }
    return true;
}

static fr_status parse(const char *text, size_t size, const char *origin, bool may_be_list,
                       json_object **object, fr_error *error) {
    if (size > MAX_JSON_BYTES) {
        return FR_FAIL(error, FR_BAD_FILE, "%s has %zu bytes of JSON; the limit is %d", origin,
                       size, MAX_JSON_BYTES);
    }
    if (size >= 3 && memcmp(text, "\xEF\xBB\xBF", 3) == 0) {
        text += 3;
        size -= 3;
    }
    json_tokener *parser = json_tokener_new();
    if (!parser) {
        return FR_FAIL_MEMORY(error);
    }
    json_object *parsed = json_tokener_parse_ex(parser, text, (int)size);
    enum json_tokener_error problem = json_tokener_get_error(parser);
    size_t end = json_tokener_get_parse_end(parser);
    json_tokener_free(parser);

    const char *reason = NULL;
    if (problem == json_tokener_continue) {
        reason = "it ends early";
    } else if (problem != json_tokener_success) {
        reason = json_tokener_error_desc(problem);
    } else if (!json_object_is_type(parsed, json_type_object) &&
               !(may_be_list && json_object_is_type(parsed, json_type_array))) {
        reason = "it is another kind of value";
    } else if (!is_blank(text + end, size - end)) {
        reason = "more text follows it";
    }
    if (reason) {
        json_object_put(parsed);
        return FR_FAIL(error, FR_BAD_FILE, "%s is not a JSON object%s: %s (at byte %zu)", origin,
                       may_be_list ? " or list" : "", reason, end);
    }
    *object = parsed;
    return FR_OK;
}

fr_status json_parse_object(const char *text, size_t size, const char *origin, json_object **object,
                            fr_error *error) {
    return parse(text, size, origin, false, object, error);
}

static fr_status read_file(const char *path, bool may_be_list, json_object **object,
                           fr_error *error) {
    mapped_file file;
    FR_TRY(file_map(path, &file, error));
    fr_status status = parse(file.data, file.size, path, may_be_list, object, error);
    file_unmap(&file);
    return status;
}

fr_status json_read_object(const char *path, json_object **object, fr_error *error) {
    return read_file(path, false, object, error);
}

fr_status json_read_object_or_list(const char *path, json_object **value, fr_error *error) {
    return read_file(path, true, value, error);
}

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

fr_status json_add(json_object *map, const char *key, json_object *value, fr_error *error) {
    if (!value || json_object_object_add(map, key, value) != 0) {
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

const char *json_text(json_object *value) {
    const char *text = json_object_to_json_string_ext(value, JSON_C_TO_STRING_PLAIN |
                                                                 JSON_C_TO_STRING_NOSLASHESCAPE);
    return text ? text : "?";
}
