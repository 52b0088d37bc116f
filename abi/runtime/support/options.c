#include "support/options.h"

#include "support/msgpack_json.h"
#include "support/name_list.h"

#include <ferrule/kit/error.h>
#include <string.h>

void options_start(options_reader *reader, const fr_buffer *msgpack, fr_error *error) {
    *reader = (options_reader){.error = error};
    if (!msgpack || msgpack->size == 0) {
        return;
    }
    reader->status = msgpack_decode(msgpack, &reader->map, error);
    if (reader->status == FR_OK && !json_object_is_type(reader->map, json_type_object)) {
        reader->status = FR_FAIL(error, FR_INVALID_ARGUMENT, "the options are not a msgpack map");
    }
}

static json_object *ask(options_reader *reader, const char *key) {
    if (reader->known_count < OPTIONS_MAX_KNOWN) {
        reader->known[reader->known_count++] = key;
    }
    return reader->status == FR_OK ? json_object_object_get(reader->map, key) : NULL;
}

void options_reject(options_reader *reader, const char *key, const char *expected) {
    if (reader->status == FR_OK) {
        reader->status =
            FR_FAIL(reader->error, FR_INVALID_ARGUMENT, "option %s must be %s, not %s", key,
                    expected, json_text(json_object_object_get(reader->map, key)));
    }
}

static json_object *ask_typed(options_reader *reader, const char *key, json_type type,
                              const char *expected) {
    json_object *value = ask(reader, key);
    if (value && !json_object_is_type(value, type)) {
        options_reject(reader, key, expected);
        return NULL;
    }
    return value;
}

bool options_bool(options_reader *reader, const char *key, bool fallback) {
    json_object *value = ask_typed(reader, key, json_type_boolean, "true or false");
    return value ? json_object_get_boolean(value) : fallback;
}

int32_t options_integer(options_reader *reader, const char *key, int32_t least, int32_t most,
                        int32_t fallback) {
    json_object *value = ask(reader, key);
    int64_t integer = fallback;
    if (value && (!json_as_integer(value, &integer) || integer < least || integer > most)) {
        char expected[64];
        (void)snprintf(expected, sizeof expected, "an integer from %d to %d", least, most);
        options_reject(reader, key, expected);
        return fallback;
    }
    return (int32_t)integer;
}

double options_fraction(options_reader *reader, const char *key, double fallback) {
    json_object *value = ask(reader, key);
    double real = fallback;
    if (value && !(json_as_real(value, &real) && real > 0 && real <= 1)) {
        options_reject(reader, key, "a number above 0 and at most 1");
        return fallback;
    }
    return real;
}

const char *options_string(options_reader *reader, const char *key, const char *fallback) {
    json_object *value = ask_typed(reader, key, json_type_string, "a string");
    return value ? json_object_get_string(value) : fallback;
}

int options_choice(options_reader *reader, const char *key, const char *const *choices) {
    const char *word = options_string(reader, key, choices[0]);
    name_list expected = {"one of ", 0};
    for (int i = 0; choices[i]; i++) {
        if (strcmp(word, choices[i]) == 0) {
            return i;
        }
        name_list_add(&expected, choices[i]);
    }
    options_reject(reader, key, expected.text);
    return 0;
}

json_object *options_list(options_reader *reader, const char *key) {
    return ask_typed(reader, key, json_type_array, "a list");
}

json_object *options_map(options_reader *reader, const char *key) {
    return ask_typed(reader, key, json_type_object, "a map");
}

static fr_status check_known(const options_reader *reader, const char *key) {
    name_list known = {0};
    for (int i = 0; i < reader->known_count; i++) {
        if (strcmp(key, reader->known[i]) == 0) {
            return FR_OK;
        }
        name_list_add(&known, reader->known[i]);
    }
    return FR_FAIL(reader->error, FR_INVALID_ARGUMENT, "unknown option %s; the options are %s", key,
                   known.text);
}

fr_status options_finish(options_reader *reader) {
    if (reader->status == FR_OK && reader->map) {
        json_object_iter entry;
        json_object_object_foreachC(reader->map, entry) {
            if (reader->status == FR_OK) {
                reader->status = check_known(reader, entry.key);
            }
        }
    }
    json_object_put(reader->map);
    reader->map = NULL;
    return reader->status;
}
