#include "text/fields.h"

#include "text/utf8.h"

fr_status fields_fail(fields *in, fr_status status, const char *format, ...) {
    if (in->status != FR_OK) {
        return in->status;
    }
    char reason[sizeof in->error->message];
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(reason, sizeof reason, format, arguments);
    va_end(arguments);
    in->status = FR_FAIL(in->error, status, "%s%s%.200s: %s", in->place, *in->type ? " " : "",
                         in->type, reason);
    return status;
}

fields fields_start(json_object *object, const char *place, fr_error *error) {
    fields in = {.object = object, .place = place, .type = "", .error = error};
    if (!json_object_is_type(object, json_type_object)) {
        fields_fail(&in, FR_BAD_FILE, "expected a JSON object");
    }
    return in;
}

static bool is_known(const fields *in, const char *key) {
    for (int i = 0; i < in->known_count; i++) {
        if (strcmp(in->known[i], key) == 0) {
            return true;
        }
    }
    return false;
}

json_object *fields_any(fields *in, const char *key) {
    if (in->known_count < FIELDS_MAX_KNOWN) {
        in->known[in->known_count++] = key;
    }
    return in->status == FR_OK ? json_object_object_get(in->object, key) : NULL;
}

json_object *fields_optional(fields *in, const char *key, json_type type) {
    json_object *value = fields_any(in, key);
    if (value && !json_object_is_type(value, type)) {
        fields_fail(in, FR_BAD_FILE, "%s has type %s; expected %s", key,
                    json_type_to_name(json_object_get_type(value)), json_type_to_name(type));
        return NULL;
    }
    return value;
}

json_object *fields_required(fields *in, const char *key, json_type type) {
    json_object *value = fields_optional(in, key, type);
    if (!value) {
        fields_fail(in, FR_BAD_FILE, "%s is missing", key);
    }
    return value;
}

span json_span(json_object *string) {
    if (!json_object_is_type(string, json_type_string)) {
        return SPAN("");
    }
    return (span){json_object_get_string(string), (size_t)json_object_get_string_len(string)};
}

span fields_text(fields *in, const char *key) {
    return json_span(fields_required(in, key, json_type_string));
}

const char *fields_type(fields *in) {
    in->type = fields_text(in, "type").data;
    return in->type;
}

span fields_character(fields *in, const char *key) {
    span text = fields_text(in, key);
    if (!utf8_is_one_character(text)) {
        fields_fail(in, FR_BAD_FILE, "%s is \"%.*s\"; expected one character", key, QUOTED(text));
    }
    return text;
}

bool fields_bool(fields *in, const char *key, bool fallback) {
    json_object *value = fields_optional(in, key, json_type_boolean);
    return value ? json_object_get_boolean(value) != 0 : fallback;
}

bool fields_required_bool(fields *in, const char *key) {
    return json_object_get_boolean(fields_required(in, key, json_type_boolean)) != 0;
}

size_t fields_count(fields *in, const char *key) {
    int64_t count = json_object_get_int64(fields_required(in, key, json_type_int));
    if (count < 0) {
        fields_fail(in, FR_BAD_FILE, "%s is negative", key);
        return 0;
    }
    return (size_t)count;
}

int fields_choice(fields *in, const char *key, const char *const *choices, int fallback) {
    json_object *value = fallback == NO_FALLBACK ? fields_required(in, key, json_type_string)
                                                 : fields_optional(in, key, json_type_string);
    if (!value) {
        return fallback == NO_FALLBACK ? 0 : fallback;
    }
    span word = json_span(value);
    for (int i = 0; choices[i]; i++) {
        if (strcmp(choices[i], word.data) == 0) {
            return i;
        }
    }
    fields_fail(in, FR_UNSUPPORTED, "%s \"%.*s\" is not supported", key, QUOTED(word));
    return 0;
}

fr_status fields_finish(fields *in) {
    FR_TRY(in->status);
    json_object_iter field;
    json_object_object_foreachC(in->object, field) {
        if (field.val && !is_known(in, field.key)) {
            return fields_fail(in, FR_UNSUPPORTED, "the field \"%.200s\" is not supported",
                               field.key);
        }
    }
    return FR_OK;
}

size_t json_list_size(json_object *list) { return list ? json_object_array_length(list) : 0; }
