#include "tree.h"

#include "terminal.h"

#include <ferrule/kit/error.h>
#include <math.h>
#include <stdio.h>

json_object *tree_get(const json_object *map, const char *key) {
    return json_object_object_get(map, key);
}

static const char *text_of(json_object *value) {
    return value ? json_object_get_string(value) : "";
}

const char *tree_text(const json_object *map, const char *key) {
    return text_of(tree_get(map, key));
}

int64_t tree_integer(const json_object *map, const char *key) {
    return json_object_get_int64(tree_get(map, key));
}

double tree_real(const json_object *map, const char *key) {
    return json_object_get_double(tree_get(map, key));
}

bool tree_bool(const json_object *map, const char *key) {
    return json_object_get_boolean(tree_get(map, key));
}

size_t tree_length(const json_object *list) {
    return json_object_is_type(list, json_type_array) ? json_object_array_length(list) : 0;
}

const char *tree_text_at(const json_object *list, size_t index) {
    return text_of(json_object_array_get_idx(list, index));
}

char *tree_join(const json_object *list) {
    char *text = NULL;
    size_t size;
    FILE *stream = allocated(open_memstream(&text, &size));
    for (size_t i = 0; i < tree_length(list); i++) {
        (void)fprintf(stream, "%s%s", i ? ", " : "", tree_text_at(list, i));
    }
    (void)fputs(tree_length(list) ? "" : "none", stream);
    return allocated(fclose(stream) == 0 ? text : NULL);
}

json_object *tree_new_map(void) { return allocated(json_object_new_object()); }

json_object *tree_new_list(void) { return allocated(json_object_new_array()); }

json_object *tree_new_real(double value) {
    return isfinite(value) ? allocated(json_object_new_double(value)) : NULL;
}

void tree_set(json_object *map, const char *key, json_object *value) {
    allocated(json_object_object_add(map, key, value) == 0 ? map : NULL);
}

void tree_append(json_object *list, json_object *value) {
    allocated(json_object_array_add(list, value) == 0 ? list : NULL);
}

void tree_set_text(json_object *map, const char *key, const char *value) {
    tree_set(map, key, allocated(json_object_new_string(value)));
}

void tree_set_integer(json_object *map, const char *key, int64_t value) {
    tree_set(map, key, allocated(json_object_new_int64(value)));
}

void tree_set_bool(json_object *map, const char *key, bool value) {
    tree_set(map, key, allocated(json_object_new_boolean(value)));
}

static const char *serialise(json_object *tree) {
    return allocated((char *)json_object_to_json_string_ext(
        tree, JSON_C_TO_STRING_PLAIN | JSON_C_TO_STRING_NOSLASHESCAPE));
}

void tree_print(json_object *tree) { puts(serialise(tree)); }

fr_status tree_to_msgpack(json_object *map, fr_buffer *msgpack, fr_error *error) {
    return fr_msgpack_from_json(serialise(map), msgpack, error);
}

fr_status tree_from_msgpack(fr_buffer *msgpack, json_object **map, fr_error *error) {
    fr_buffer json = {0};
    fr_status status = fr_msgpack_to_json(msgpack, &json, error);
    fr_buffer_free(msgpack);
    FR_TRY(status);
    *map = allocated(json_tokener_parse(json.data));
    fr_buffer_free(&json);
    return FR_OK;
}
