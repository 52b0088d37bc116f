#include "gguf/header.h"

#include "text/fields.h"
#include "text/utf8.h"

#include <inttypes.h>
#include <stdlib.h>

enum { MAX_KEYS = 1 << 16, MAX_TEXT_BYTES = 1 << 28, MAX_COPIED_ENTRIES = 1 << 16 };

enum { U8, I8, U16, I16, U32, I32, F32, BOOL, STRING, LIST, U64, I64, F64, TYPE_COUNT };

/* For a string, that of its length. */
static const uint8_t sizes[TYPE_COUNT] = {1, 1, 2, 2, 4, 4, 4, 1, 8, 0, 8, 8, 8};

static span read_text(byte_reader *in) { return read_bytes(in, read_unsigned(in, 8)); }

static int64_t read_integer(byte_reader *in, uint32_t type) {
    uint64_t bits = read_unsigned(in, sizes[type]);
    if (type == I8 || type == I16 || type == I32 || type == I64) {
        uint64_t sign = (uint64_t)1 << (8 * sizes[type] - 1);
        return (int64_t)((bits ^ sign) - sign);
    }
    return bits > INT64_MAX ? INT64_MAX : (int64_t)bits;
}

static double read_number(byte_reader *in, uint32_t type) {
    if (type != F32 && type != F64) {
        return (double)read_integer(in, type);
    }
    uint64_t bits = read_unsigned(in, sizes[type]);
    float narrow;
    double wide;
    memcpy(&narrow, &bits, sizeof narrow);
    memcpy(&wide, &bits, sizeof wide);
    return type == F32 ? narrow : wide;
}

static fr_status read_single(byte_reader *in, uint32_t type, const char *key, json_object **value,
                             fr_error *error) {
    if (type == STRING) {
        span text = read_text(in);
        if (text.size > MAX_TEXT_BYTES) {
            return FR_FAIL(error, FR_UNSUPPORTED, "%s has %zu bytes; the limit is %d", key,
                           text.size, MAX_TEXT_BYTES);
        }
        *value = json_object_new_string_len(text.data, (int)text.size);
    } else if (type == BOOL) {
        *value = json_object_new_boolean(read_integer(in, type) != 0);
    } else if (type == F32 || type == F64) {
        *value = json_object_new_double(read_number(in, type));
    } else {
        *value = json_object_new_int64(read_integer(in, type));
    }
    return *value ? FR_OK : FR_FAIL_MEMORY(error);
}

static fr_status fail_cut_short(const char *place, fr_error *error) {
    return FR_FAIL(error, FR_BAD_FILE, "it is truncated or damaged: it ends within %s", place);
}

static fr_status read_type(byte_reader *in, const char *key, uint32_t *type, fr_error *error) {
    *type = (uint32_t)read_unsigned(in, 4);
    return *type < TYPE_COUNT
               ? FR_OK
               : FR_FAIL(error, FR_BAD_FILE, "%s has the unknown value type %u", key, *type);
}

static fr_status read_list(byte_reader *in, const char *key, gguf_header *header, fr_error *error) {
    gguf_list list = {0};
    FR_TRY(read_type(in, key, &list.type, error));
    if (list.type == LIST) {
        return FR_FAIL(error, FR_UNSUPPORTED, "%s is a list of lists", key);
    }
    list.count = read_unsigned(in, 8);
    if (list.count > in->rest.size / sizes[list.type]) {
        return fail_cut_short(key, error);
    }
    list.entries = *in;
    for (size_t i = 0; list.type == STRING && i < list.count && !in->overran; i++) {
        read_text(in);
    }
    read_bytes(in, list.type == STRING ? 0 : list.count * sizes[list.type]);
    if (!(list.key = strdup(key)) || !ARRAY_PUSH(&header->lists, list)) {
        free(list.key);
        return FR_FAIL_MEMORY(error);
    }
    return FR_OK;
}

fr_status gguf_read_name(byte_reader *in, const char *what, char name[GGUF_MAX_NAME + 1],
                         fr_error *error) {
    span text = read_text(in);
    if (in->overran) {
        return fail_cut_short(what, error);
    }
    if (text.size == 0 || text.size > GGUF_MAX_NAME || memchr(text.data, 0, text.size) ||
        utf8_valid_size(text) != text.size) {
        return FR_FAIL(error, FR_BAD_FILE, "%s is not 1 to %d bytes of UTF-8 without NUL", what,
                       GGUF_MAX_NAME);
    }
    memcpy(name, text.data, text.size);
    name[text.size] = '\0';
    return FR_OK;
}

static fr_status read_key(byte_reader *in, gguf_header *header, fr_error *error) {
    char key[GGUF_MAX_NAME + 1];
    uint32_t type;
    json_object *value = NULL;
    FR_TRY(gguf_read_name(in, "a key", key, error));
    if (json_object_object_get_ex(header->values, key, NULL)) {
        return FR_FAIL(error, FR_BAD_FILE, "the key %s appears twice", key);
    }
    FR_TRY(read_type(in, key, &type, error));
    FR_TRY(type == LIST ? read_list(in, key, header, error)
                        : read_single(in, type, key, &value, error));
    if (!json_insert(header->values, key, value)) {
        json_object_put(value);
        return FR_FAIL_MEMORY(error);
    }
    return in->overran ? fail_cut_short(key, error) : FR_OK;
}

static int by_key(const void *one, const void *other) {
    return strcmp(((const gguf_list *)one)->key, ((const gguf_list *)other)->key);
}

bool gguf_has_magic(mapped_file file) {
    return span_starts_with((span){file.data, file.size}, SPAN("GGUF"));
}

fr_status gguf_header_read(mapped_file file, gguf_header *header, fr_error *error) {
    *header = (gguf_header){json_object_new_object()};
    if (!header->values) {
        return FR_FAIL_MEMORY(error);
    }
    if (!gguf_has_magic(file)) {
        return FR_FAIL(error, FR_BAD_FILE, "it is not a folder, and not a GGUF file");
    }
    byte_reader in = reader_at((span){file.data, file.size}, 4);
    uint32_t version = (uint32_t)read_unsigned(&in, 4);
    header->tensor_count = read_unsigned(&in, 8);
    uint64_t key_count = read_unsigned(&in, 8);
    if (in.overran) {
        return fail_cut_short("its header", error);
    }
    if (version != 0 && (version & 0xFFFF) == 0) {
        return FR_FAIL(error, FR_UNSUPPORTED, "it is big-endian");
    }
    if (version != 2 && version != 3) {
        return FR_FAIL(error, FR_UNSUPPORTED, "it is GGUF version %u; 2 and 3 can be read",
                       version);
    }
    if (key_count > MAX_KEYS) {
        return FR_FAIL(error, FR_BAD_FILE, "it has %" PRIu64 " keys; the limit is %d", key_count,
                       MAX_KEYS);
    }
    for (uint64_t i = 0; i < key_count; i++) {
        FR_TRY(read_key(&in, header, error));
    }
    if (header->lists.count > 1) {
        qsort(header->lists.items, header->lists.count, sizeof(gguf_list), by_key);
    }
    header->records = in;
    return FR_OK;
}

void gguf_header_release(gguf_header *header) {
    for (size_t i = 0; i < header->lists.count; i++) {
        free(header->lists.items[i].key);
    }
    free(header->lists.items);
    json_object_put(header->values);
    *header = (gguf_header){0};
}

fr_status gguf_text(const gguf_header *header, const char *key, const char **text,
                    fr_error *error) {
    json_object *value;
    if (!json_object_object_get_ex(header->values, key, &value)) {
        return FR_OK;
    }
    span found = json_span(value);
    if (!json_object_is_type(value, json_type_string) || utf8_valid_size(found) != found.size ||
        memchr(found.data, 0, found.size)) {
        return FR_FAIL(error, FR_BAD_FILE, "%s must be a text in UTF-8 without NUL", key);
    }
    *text = found.data;
    return FR_OK;
}

fr_status gguf_integer(const gguf_header *header, const char *key, int64_t most, int64_t *integer,
                       fr_error *error) {
    json_object *value;
    if (json_object_object_get_ex(header->values, key, &value) &&
        !(json_as_integer(value, integer) && *integer >= 0 && *integer <= most)) {
        return FR_FAIL(error, FR_BAD_FILE, "%s must be an integer from 0 to %" PRId64, key, most);
    }
    return FR_OK;
}

fr_status gguf_bool(const gguf_header *header, const char *key, bool *value, fr_error *error) {
    json_object *found;
    if (!json_object_object_get_ex(header->values, key, &found)) {
        return FR_OK;
    }
    *value = json_object_get_boolean(found);
    return json_object_is_type(found, json_type_boolean)
               ? FR_OK
               : FR_FAIL(error, FR_BAD_FILE, "%s must be true or false", key);
}

static gguf_list find_list(const gguf_header *header, const char *key) {
    const gguf_list *found = header->lists.count
                                 ? bsearch(&(gguf_list){(char *)key}, header->lists.items,
                                           header->lists.count, sizeof(gguf_list), by_key)
                                 : NULL;
    return found ? *found : (gguf_list){.entries = {SPAN("")}};
}

static fr_status typed_list(const gguf_header *header, const char *key, bool of_texts,
                            gguf_list *list, fr_error *error) {
    *list = find_list(header, key);
    if (json_object_object_get(header->values, key) ||
        (list->count && (list->type == STRING) != of_texts)) {
        return FR_FAIL(error, FR_BAD_FILE, "%s must be a list of %s", key,
                       of_texts ? "texts" : "numbers");
    }
    return FR_OK;
}

fr_status gguf_texts(const gguf_header *header, const char *key, gguf_list *list, fr_error *error) {
    return typed_list(header, key, true, list, error);
}

fr_status gguf_numbers(const gguf_header *header, const char *key, gguf_list *list,
                       fr_error *error) {
    return typed_list(header, key, false, list, error);
}

span gguf_next_text(gguf_list *list) { return read_text(&list->entries); }

double gguf_next_number(gguf_list *list) { return read_number(&list->entries, list->type); }

static fr_status copy_entries(gguf_list list, json_object *copy, fr_error *error) {
    if (list.count > MAX_COPIED_ENTRIES) {
        return FR_FAIL(error, FR_UNSUPPORTED, "%s has %zu entries; the limit is %d", list.key,
                       list.count, MAX_COPIED_ENTRIES);
    }
    for (size_t i = 0; i < list.count; i++) {
        json_object *entry;
        FR_TRY(read_single(&list.entries, list.type, list.key, &entry, error));
        FR_TRY(json_append(copy, entry, error));
    }
    return FR_OK;
}

fr_status gguf_value(const gguf_header *header, const char *key, json_object **value,
                     fr_error *error) {
    if (!json_object_object_get_ex(header->values, key, value) || json_object_get(*value)) {
        return FR_OK;
    }
    *value = json_object_new_array();
    fr_status status =
        *value ? copy_entries(find_list(header, key), *value, error) : FR_FAIL_MEMORY(error);
    if (status != FR_OK) {
        json_object_put(*value);
        *value = NULL;
    }
    return status;
}
