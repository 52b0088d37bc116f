#include "compose/layout.h"
#include "terminal.h"

#include <ferrule/kit/error.h>

uint64_t planned_size(const planned *tensor) {
    return shape_elements(tensor->shape) * elements[tensor->type].size;
}

/* A tensor above the limit has a shard to itself. */
static size_t shard_end(const layout *self, size_t first, uint64_t limit) {
    size_t end = first + 1;
    uint64_t size = planned_size(&self->tensors[first]);
    while (end < self->count && (size += planned_size(&self->tensors[end])) <= limit) {
        end++;
    }
    return end;
}

static json_object *integer_list(const int64_t *values, int count) {
    json_object *list = tree_new_list();
    for (int i = 0; i < count; i++) {
        tree_append(list, allocated(json_object_new_int64(values[i])));
    }
    return list;
}

static json_object *describe_shard(const planned *tensors, size_t count) {
    json_object *header = tree_new_map();
    tree_set(header, "__metadata__", tree_new_map());
    tree_set_text(tree_get(header, "__metadata__"), "format", "pt");
    int64_t range[2] = {0};
    for (const planned *tensor = tensors; tensor < tensors + count; tensor++) {
        json_object *entry = tree_new_map();
        range[0] = range[1];
        range[1] += (int64_t)planned_size(tensor);
        tree_set_text(entry, "dtype", elements[tensor->type].name);
        tree_set(entry, "shape", integer_list(tensor->shape.axes, shape_length(tensor->shape)));
        tree_set(entry, "data_offsets", integer_list(range, 2));
        tree_set(header, tensor->name, entry);
    }
    return header;
}

static fr_status write_header(json_object *header, output *out, fr_error *error) {
    size_t length = 0;
    const char *text = allocated(
        (char *)json_object_to_json_string_length(header, JSON_C_TO_STRING_PLAIN, &length));
    uint64_t padded = (length + 7) / 8 * 8;
    FR_TRY(output_write(out, &padded, sizeof padded, error));
    FR_TRY(output_write(out, text, length, error));
    return output_write(out, "       ", padded - length, error);
}

static fr_status write_shard(const composition *from, const char *name, const planned *tensors,
                             size_t count, output *out, fr_error *error) {
    FR_TRY(output_open(out, name, error));
    json_object *header = describe_shard(tensors, count);
    fr_status status = write_header(header, out, error);
    json_object_put(header);
    FR_TRY(status);
    for (size_t i = 0; i < count; i++) {
        FR_TRY(tensors[i].write(from, &tensors[i], out, error));
    }
    return output_close(out, error);
}

fr_status write_shards(const layout *self, const composition *from, output *out, fr_error *error) {
    int count = 0;
    for (size_t at = 0; at < self->count; at = shard_end(self, at, from->shard_size)) {
        count++;
    }
    if (count == 1) {
        return write_shard(from, "model.safetensors", self->tensors, self->count, out, error);
    }
    json_object *index = tree_new_map();
    tree_set(index, "metadata", tree_new_map());
    tree_set(index, "weight_map", tree_new_map());
    fr_status status = FR_OK;
    uint64_t total = 0;
    size_t at = 0;
    for (int number = 1; number <= count && status == FR_OK; number++) {
        char name[64];
        size_t end = shard_end(self, at, from->shard_size);
        (void)snprintf(name, sizeof name, "model-%05d-of-%05d.safetensors", number, count);
        status = write_shard(from, name, self->tensors + at, end - at, out, error);
        for (; at < end; at++) {
            tree_set_text(tree_get(index, "weight_map"), self->tensors[at].name, name);
            total += planned_size(&self->tensors[at]);
        }
    }
    tree_set_integer(tree_get(index, "metadata"), "total_size", (int64_t)total);
    if (status != FR_OK) {
        json_object_put(index);
        return status;
    }
    return output_json(out, "model.safetensors.index.json", index, error);
}
