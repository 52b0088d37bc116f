#include "values.h"

#include "errors.h"

#include <errno.h>
#include <limits.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

fr_status map_parse(const char *text, size_t size, const char *origin, json_object **map,
                    fr_error *error) {
    if (size > INT_MAX) {
        return REFUSE(error, "%s is too long, at %zu bytes", origin, size);
    }
    json_tokener *parser = json_tokener_new();
    if (!parser) {
        return FR_FAIL_MEMORY(error);
    }
    json_tokener_set_flags(parser, JSON_TOKENER_STRICT);
    json_object *parsed = json_tokener_parse_ex(parser, text, (int)size);
    enum json_tokener_error problem = json_tokener_get_error(parser);
    size_t end = json_tokener_get_parse_end(parser);
    json_tokener_free(parser);
    if (json_object_is_type(parsed, json_type_object) && end == size) {
        *map = parsed;
        return FR_OK;
    }
    json_object_put(parsed);
    if (problem == json_tokener_success || problem == json_tokener_continue) {
        return REFUSE(error, "%s is not one whole JSON object", origin);
    }
    return REFUSE(error, "%s is not JSON: %s at byte %zu", origin, json_tokener_error_desc(problem),
                  end);
}

fr_status map_read_file(const char *path, json_object **map, fr_error *error) {
    FILE *file = fopen(path, "re");
    if (!file) {
        return FR_FAIL(error, FR_NOT_FOUND, "cannot read %s: %s", path, strerror(errno));
    }
    fr_status status = map_read_stream(file, path, map, error);
    (void)fclose(file);
    return status;
}

fr_status map_read_stream(FILE *stream, const char *origin, json_object **map, fr_error *error) {
    char *text = NULL;
    size_t capacity = 0;
    ssize_t size = getdelim(&text, &capacity, '\0', stream);
    size_t mark = size > 0 && strncmp(text, "\xEF\xBB\xBF", 3) == 0 ? 3 : 0;
    fr_status status = size > 0 ? map_parse(text + mark, (size_t)size - mark, origin, map, error)
                                : REFUSE(error, "nothing can be read from %s", origin);
    free(text);
    return status;
}

fr_status map_to_msgpack(json_object *map, fr_buffer *msgpack, fr_error *error) {
    const char *json = value_json(map);
    return json ? fr_msgpack_from_json(json, msgpack, error) : FR_FAIL_MEMORY(error);
}

fr_status map_from_msgpack(fr_buffer *msgpack, json_object **map, fr_error *error) {
    fr_buffer json = {0};
    fr_status status = fr_msgpack_to_json(msgpack, &json, error);
    if (status == FR_OK) {
        status = map_parse(json.data, json.size, "the library's reply", map, error);
    }
    fr_buffer_free(&json);
    fr_buffer_free(msgpack);
    return status;
}

json_object *map_get(const json_object *map, const char *key) {
    return json_object_object_get(map, key);
}

const char *map_text(const json_object *map, const char *key) {
    const char *text = json_object_get_string(map_get(map, key));
    return text ? text : "";
}

size_t list_length(const json_object *list) {
    return json_object_is_type(list, json_type_array) ? json_object_array_length(list) : 0;
}

size_t items_count(const json_object *value) {
    return json_object_is_type(value, json_type_array) ? json_object_array_length(value) : 1;
}

json_object *items_at(json_object *value, size_t index) {
    return json_object_is_type(value, json_type_array) ? json_object_array_get_idx(value, index)
                                                       : value;
}

bool map_set(json_object *map, const char *key, json_object *value) {
    if (map && value && json_object_object_add(map, key, value) == 0) {
        return true;
    }
    json_object_put(value);
    return false;
}

bool list_append(json_object *list, json_object *value) {
    if (list && value && json_object_array_add(list, value) == 0) {
        return true;
    }
    json_object_put(value);
    return false;
}

json_object *value_new_float(float number) {
    json_object *value = json_object_new_double(number);
    if (value) {
        json_object_set_serializer(value, json_object_double_to_json_string, "%.9g", NULL);
    }
    return value;
}

const char *value_json(json_object *value) {
    return json_object_to_json_string_ext(value,
                                          JSON_C_TO_STRING_PLAIN | JSON_C_TO_STRING_NOSLASHESCAPE);
}

fr_status value_refuse(const char *name, const char *expected, json_object *value,
                       fr_error *error) {
    const char *json = value_json(value);
    return json ? REFUSE(error, "%s must be %s, not %.200s", name, expected, json)
                : FR_FAIL_MEMORY(error);
}

static bool holds_nul(json_object *value) {
    return json_object_is_type(value, json_type_string) &&
           strlen(json_object_get_string(value)) != (size_t)json_object_get_string_len(value);
}

const char *value_spelling(json_object *value) {
    const char *text = json_object_is_type(value, json_type_string) ? json_object_get_string(value)
                                                                    : value_json(value);
    return text && !holds_nul(value) ? text : "";
}

fr_status value_read_text(const char *name, json_object *value, const char **text,
                          fr_error *error) {
    if (!json_object_is_type(value, json_type_string) || holds_nul(value)) {
        return value_refuse(name, holds_nul(value) ? "free of NUL" : "a string", value, error);
    }
    *text = json_object_get_string(value);
    return FR_OK;
}

fr_status value_read_bool(const char *name, json_object *value, bool *truth, fr_error *error) {
    const char *word = value_spelling(value);
    *truth = strcasecmp(word, "true") == 0;
    return *truth || strcasecmp(word, "false") == 0
               ? FR_OK
               : value_refuse(name, "true or false", value, error);
}

/* NaN for what is no number. */
static double as_number(json_object *value) {
    const char *text = value_spelling(value);
    char *end;
    double number = strtod(text, &end);
    return end == text || *end ? NAN : number;
}

fr_status value_read_float(const char *name, json_object *value, float *number, fr_error *error) {
    *number = (float)as_number(value);
    return isnan(*number) ? value_refuse(name, "a number", value, error) : FR_OK;
}

fr_status value_read_integer(const char *name, json_object *value, int32_t least, int32_t most,
                             int32_t *integer, fr_error *error) {
    double number = as_number(value);
    if (!(number >= least && number <= most && number == floor(number))) {
        char expected[64];
        (void)snprintf(expected, sizeof expected, "an integer from %d to %d", least, most);
        return value_refuse(name, expected, value, error);
    }
    *integer = (int32_t)number;
    return FR_OK;
}
