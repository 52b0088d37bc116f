#include "support/msgpack_json.h"

#include "support/boundary.h"
#include "support/msgpack_extent.h"

#include <msgpack.h>
#include <string.h>

/* Both readers bound the depth of a tree at 32, and so the recursion here. */

static bool pack_string(msgpack_packer *packer, const char *text, size_t size) {
    return msgpack_pack_str(packer, size) == 0 && msgpack_pack_str_body(packer, text, size) == 0;
}

static bool pack(msgpack_packer *packer, json_object *value) {
    bool packed = true;
    switch (json_object_get_type(value)) {
    case json_type_boolean:
        return (json_object_get_boolean(value) ? msgpack_pack_true(packer)
                                               : msgpack_pack_false(packer)) == 0;
    case json_type_int:
        return (json_object_get_int64(value) < 0
                    ? msgpack_pack_int64(packer, json_object_get_int64(value))
                    : msgpack_pack_uint64(packer, json_object_get_uint64(value))) == 0;
    case json_type_double:
        return msgpack_pack_double(packer, json_object_get_double(value)) == 0;
    case json_type_string:
        return pack_string(packer, json_object_get_string(value),
                           (size_t)json_object_get_string_len(value));
    case json_type_array:
        packed = msgpack_pack_array(packer, json_object_array_length(value)) == 0;
        for (size_t i = 0; packed && i < json_object_array_length(value); i++) {
            packed = pack(packer, json_object_array_get_idx(value, i));
        }
        return packed;
    case json_type_object:
        packed = msgpack_pack_map(packer, (size_t)json_object_object_length(value)) == 0;
        json_object_iter entry;
        json_object_object_foreachC(value, entry) {
            packed = packed && pack_string(packer, entry.key, strlen(entry.key)) &&
                     pack(packer, entry.val);
        }
        return packed;
    default:
        return msgpack_pack_nil(packer) == 0;
    }
}

fr_status msgpack_encode(json_object *tree, fr_buffer *msgpack, fr_error *error) {
    msgpack_sbuffer bytes;
    msgpack_packer packer;
    msgpack_sbuffer_init(&bytes);
    msgpack_packer_init(&packer, &bytes, msgpack_sbuffer_write);
    fr_status status = pack(&packer, tree) ? export_bytes(bytes.data, bytes.size, msgpack, error)
                                           : FR_FAIL_MEMORY(error);
    msgpack_sbuffer_destroy(&bytes);
    return status;
}

static fr_status convert(const msgpack_object *value, json_object **tree, fr_error *error);

/* Converts the value and adds it to a list, or under a key to a map. */
static fr_status add_converted(json_object *parent, const char *key, const msgpack_object *value,
                               fr_error *error) {
    json_object *item = NULL;
    fr_status status = convert(value, &item, error);
    if (status == FR_OK &&
        (key ? !json_insert(parent, key, item) : json_object_array_add(parent, item))) {
        status = FR_FAIL_MEMORY(error);
    }
    if (status != FR_OK) {
        json_object_put(item);
    }
    return status;
}

static fr_status add_entry(json_object *map, const msgpack_object_kv *entry, fr_error *error) {
    const msgpack_object_str *name = &entry->key.via.str;
    if (entry->key.type != MSGPACK_OBJECT_STR || name->size == 0 ||
        memchr(name->ptr, 0, name->size)) {
        return FR_FAIL(error, FR_INVALID_ARGUMENT, "a msgpack map has a key that is not a name");
    }
    char *key = strndup(name->ptr, name->size);
    fr_status status = key ? add_converted(map, key, &entry->val, error) : FR_FAIL_MEMORY(error);
    free(key);
    return status;
}

static fr_status convert_children(const msgpack_object *value, json_object *tree, fr_error *error) {
    for (size_t i = 0; value->type == MSGPACK_OBJECT_ARRAY && i < value->via.array.size; i++) {
        FR_TRY(add_converted(tree, NULL, &value->via.array.ptr[i], error));
    }
    for (size_t i = 0; value->type == MSGPACK_OBJECT_MAP && i < value->via.map.size; i++) {
        FR_TRY(add_entry(tree, &value->via.map.ptr[i], error));
    }
    return FR_OK;
}

/* On failure the tree holds what was converted so far. */
static fr_status convert(const msgpack_object *value, json_object **tree, fr_error *error) {
    switch (value->type) {
    case MSGPACK_OBJECT_NIL:
        return FR_OK;
    case MSGPACK_OBJECT_BOOLEAN:
        *tree = json_object_new_boolean(value->via.boolean);
        break;
    case MSGPACK_OBJECT_POSITIVE_INTEGER:
        *tree = json_object_new_uint64(value->via.u64);
        break;
    case MSGPACK_OBJECT_NEGATIVE_INTEGER:
        *tree = json_object_new_int64(value->via.i64);
        break;
    case MSGPACK_OBJECT_FLOAT32:
    case MSGPACK_OBJECT_FLOAT64:
        *tree = json_object_new_double(value->via.f64);
        break;
    case MSGPACK_OBJECT_STR:
        /* Options are used as C strings, which would silently end there. */
        if (value->via.str.size && memchr(value->via.str.ptr, 0, value->via.str.size)) {
            return FR_FAIL(error, FR_INVALID_ARGUMENT, "a msgpack string holds a NUL");
        }
        *tree = json_object_new_string_len(value->via.str.size ? value->via.str.ptr : "",
                                           (int)value->via.str.size);
        break;
    case MSGPACK_OBJECT_ARRAY:
        *tree = json_object_new_array();
        break;
    case MSGPACK_OBJECT_MAP:
        *tree = json_object_new_object();
        break;
    default:
        return FR_FAIL(error, FR_INVALID_ARGUMENT,
                       "msgpack binary and extension values are not accepted; use strings");
    }
    return *tree ? convert_children(value, *tree, error) : FR_FAIL_MEMORY(error);
}

fr_status msgpack_decode(const fr_buffer *msgpack, json_object **tree, fr_error *error) {
    REQUIRE_ARGUMENT(msgpack->data, error);
    FR_TRY(msgpack_check_extent(msgpack, error));
    msgpack_unpacked unpacked;
    msgpack_unpacked_init(&unpacked);
    size_t used = 0;
    json_object *converted = NULL;
    msgpack_unpack_return result =
        msgpack_unpack_next(&unpacked, msgpack->data, msgpack->size, &used);
    fr_status status;
    if (result == MSGPACK_UNPACK_NOMEM_ERROR) {
        status = FR_FAIL_MEMORY(error);
    } else if (result != MSGPACK_UNPACK_SUCCESS || used != msgpack->size) {
        status = FR_FAIL(error, FR_INVALID_ARGUMENT, "the buffer is not one whole msgpack value");
    } else {
        status = convert(&unpacked.data, &converted, error);
    }
    msgpack_unpacked_destroy(&unpacked);
    if (status == FR_OK) {
        *tree = converted;
    } else {
        json_object_put(converted);
    }
    return status;
}

fr_status fr_msgpack_from_json(const char *json, fr_buffer *msgpack, fr_error *error) {
    REQUIRE_ARGUMENT(json, error);
    REQUIRE_ARGUMENT(msgpack, error);
    json_object *tree;
    fr_status status = json_parse_object(json, strlen(json), "the text", &tree, error);
    if (status == FR_BAD_FILE || status == FR_UNSUPPORTED) {
        status = FR_INVALID_ARGUMENT;
        if (error) {
            error->status = status;
        }
    }
    FR_TRY(status);
    status = msgpack_encode(tree, msgpack, error);
    json_object_put(tree);
    return status;
}

fr_status fr_msgpack_to_json(const fr_buffer *msgpack, fr_buffer *json, fr_error *error) {
    REQUIRE_ARGUMENT(msgpack, error);
    REQUIRE_ARGUMENT(json, error);
    json_object *tree;
    FR_TRY(msgpack_decode(msgpack, &tree, error));
    fr_status status = json_export(tree, json, error);
    json_object_put(tree);
    return status;
}
