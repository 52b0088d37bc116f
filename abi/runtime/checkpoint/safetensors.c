/* The safetensors format: a little-endian length, a JSON header of that length, then the data. */
#include "checkpoint/checkpoint.h"
#include "checkpoint/element_type.h"
#include "support/json.h"

#include <ferrule/kit/error.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

/* Reads a list of at most `most` non-negative integers, and returns its length or -1. */
static int32_t read_counts(json_object *list, int64_t *counts, size_t most) {
    if (!json_object_is_type(list, json_type_array) || json_object_array_length(list) > most) {
        return -1;
    }
    size_t length = json_object_array_length(list);
    for (size_t i = 0; i < length; i++) {
        if (!json_as_integer(json_object_array_get_idx(list, i), &counts[i]) || counts[i] < 0) {
            return -1;
        }
    }
    return (int32_t)length;
}

static bool shape_fills(const stored_tensor *tensor, size_t element_size) {
    size_t bytes = element_size;
    for (int32_t i = 0; i < tensor->rank; i++) {
        if (__builtin_mul_overflow(bytes, (size_t)tensor->shape[i], &bytes)) {
            return false;
        }
    }
    return bytes == tensor->bytes;
}

static fr_status read_entry(const char *path, const char *name, json_object *entry,
                            mapped_file data, checkpoint *into, fr_error *error) {
    stored_tensor tensor = {0};
    int64_t span[2];
    json_object *type_name = json_find(entry, "dtype");
    tensor.rank = read_counts(json_find(entry, "shape"), tensor.shape, MAX_TENSOR_RANK);
    if (!json_object_is_type(type_name, json_type_string) || tensor.rank < 0 ||
        read_counts(json_find(entry, "data_offsets"), span, 2) != 2 || span[0] > span[1]) {
        return FR_FAIL(error, FR_BAD_FILE, "%s: the entry for %s is malformed: %.200s", path, name,
                       json_text(entry));
    }
    if ((uint64_t)span[1] > data.size) {
        return FR_FAIL(error, FR_BAD_FILE,
                       "%s is truncated: %s ends %" PRId64
                       " bytes into the data, but there are %zu",
                       path, name, span[1], data.size);
    }
    const element_type *type = element_type_named(json_object_get_string(type_name));
    tensor.type_name = type->name;
    tensor.type = type->size ? type->type : FR_DTYPE_DEFAULT;
    tensor.is_integer = type->is_integer;
    tensor.data = data.data + span[0];
    tensor.bytes = (size_t)(span[1] - span[0]);
    if (type->size && !shape_fills(&tensor, type->size)) {
        return FR_FAIL(error, FR_BAD_FILE, "%s: the shape of %s does not match its %zu bytes", path,
                       name, tensor.bytes);
    }
    tensor.name = strdup(name);
    if (!tensor.name || !ARRAY_PUSH(&into->tensors, tensor)) {
        free(tensor.name);
        return FR_FAIL_MEMORY(error);
    }
    return FR_OK;
}

static fr_status read_entries(const char *path, json_object *header, mapped_file data,
                              checkpoint *into, fr_error *error) {
    size_t first = into->tensors.count;
    json_object_iter entry;
    json_object_object_foreachC(header, entry) {
        if (strcmp(entry.key, "__metadata__") != 0) {
            FR_TRY(read_entry(path, entry.key, entry.val, data, into, error));
        }
    }
    return checkpoint_check_disjoint(path, into, first, error);
}

fr_status safetensors_read(const char *path, mapped_file file, checkpoint *into, fr_error *error) {
    uint64_t header_size = UINT64_MAX;
    if (file.size >= sizeof header_size) {
        memcpy(&header_size, file.data, sizeof header_size);
    }
    if (header_size == UINT64_MAX || header_size > file.size - sizeof header_size) {
        return FR_FAIL(error, FR_BAD_FILE,
                       "%s is truncated or is not safetensors: its %zu bytes hold no whole header",
                       path, file.size);
    }
    const char *text = file.data + sizeof header_size;
    json_object *header;
    FR_TRY(json_parse_object(text, header_size, path, &header, error));
    mapped_file data = {text + header_size, file.size - sizeof header_size - header_size};
    fr_status status = read_entries(path, header, data, into, error);
    json_object_put(header);
    return status;
}
