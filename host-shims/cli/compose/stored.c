#include "compose/stored.h"

#include "hub/files.h"
#include "input.h"
#include "terminal.h"

#include <fcntl.h>
#include <ferrule/kit/error.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum { MAX_HEADER_SIZE = 100000000 }; /* the format's own limit */

int shape_length(shape of) {
    int length = 0;
    while (length < MAX_AXES && of.axes[length]) {
        length++;
    }
    return length;
}

uint64_t shape_elements(shape of) {
    uint64_t count = 1;
    for (int i = 0; i < shape_length(of); i++) {
        count *= (uint64_t)of.axes[i];
    }
    return count;
}

static fr_status read_range(const char *path, uint64_t start, size_t size, char *data,
                            fr_error *error) {
    int file = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (file < 0) {
        return fail_with_errno("read", path, error);
    }
    fr_status status = FR_OK;
    for (size_t done = 0; done < size && status == FR_OK;) {
        ssize_t count = pread(file, data + done, size - done, (off_t)(start + done));
        status = count < 0    ? fail_with_errno("read", path, error)
                 : count == 0 ? FR_FAIL(error, FR_BAD_FILE, "%s is cut short", path)
                              : FR_OK;
        done += (size_t)count;
    }
    close(file);
    return status;
}

fr_status stored_read(const stored *tensor, uint64_t start, size_t size, void *data,
                      fr_error *error) {
    return read_range(tensor->path, tensor->offset + start, size, data, error);
}

/* Also gives the size that the shape implies. */
static bool read_shape(json_object *axes, stored *tensor) {
    tensor->size = elements[tensor->type].size;
    for (size_t i = 0; i < tree_length(axes); i++) {
        json_object *axis = json_object_array_get_idx(axes, i);
        if (i == MAX_AXES || !is_integer_in(axis, 0, INT32_MAX) ||
            __builtin_mul_overflow(tensor->size, json_object_get_uint64(axis), &tensor->size)) {
            return false;
        }
        tensor->shape.axes[i] = json_object_get_int64(axis);
    }
    return is_list(axes);
}

static fr_status read_entry(const char *name, json_object *entry, int64_t data_size, stored *tensor,
                            fr_error *error) {
    while (tensor->type < I64 &&
           strcmp(tree_text(entry, "dtype"), elements[tensor->type].name) != 0) {
        tensor->type++;
    }
    if (tensor->type == I64) {
        return FR_FAIL(error, FR_UNSUPPORTED, "%s has the type \"%s\", not F32, F16 or BF16", name,
                       tree_text(entry, "dtype"));
    }
    json_object *range = tree_get(entry, "data_offsets");
    json_object *start = tree_length(range) == 2 ? json_object_array_get_idx(range, 0) : NULL;
    json_object *end = start ? json_object_array_get_idx(range, 1) : NULL;
    if (!read_shape(tree_get(entry, "shape"), tensor) || !is_integer_in(start, 0, INT64_MAX) ||
        !is_integer_in(end, json_object_get_int64(start), INT64_MAX) ||
        json_object_get_uint64(end) - json_object_get_uint64(start) != tensor->size) {
        return FR_FAIL(error, FR_BAD_FILE, "the shape or offsets of %s are damaged", name);
    }
    if (json_object_get_int64(end) > data_size) {
        return FR_FAIL(error, FR_BAD_FILE, "the file is cut short before the end of %s", name);
    }
    tensor->offset += json_object_get_uint64(start);
    return FR_OK;
}

static fr_status add_entries(store *self, const char *path, json_object *header, uint64_t start,
                             int64_t data_size, fr_error *error) {
    size_t most = self->count + (size_t)json_object_object_length(header) + 1;
    self->tensors = allocated(reallocarray(self->tensors, most, sizeof *self->tensors));
    json_object_iter entry;
    json_object_object_foreachC(header, entry) {
        stored tensor = {.offset = start};
        if (strcmp(entry.key, "__metadata__") != 0) {
            FR_TRY(
                located(read_entry(entry.key, entry.val, data_size, &tensor, error), path, error));
        }
        if (tensor.size) {
            tensor.name = allocated(strdup(entry.key));
            tensor.path = allocated(strdup(path));
            self->tensors[self->count++] = tensor;
        }
    }
    return FR_OK;
}

static fr_status add_file(store *self, const char *folder, const char *name, fr_error *error) {
    char path[PATH_MAX];
    uint64_t size = 0;
    struct stat facts;
    FR_TRY(find_inside(folder, name, path, error));
    FR_TRY(read_range(path, 0, sizeof size, (char *)&size, error));
    if (stat(path, &facts) != 0) {
        return fail_with_errno("read", path, error);
    }
    if (size > MAX_HEADER_SIZE) {
        bool pointer = memcmp(&size, "version ", sizeof size) == 0;
        return FR_FAIL(error, FR_BAD_FILE, "%s is not a safetensors file%s", path,
                       pointer ? " but a Git LFS pointer; run git lfs pull" : "");
    }
    char *text = allocated(calloc(size + 1, 1));
    json_object *header = NULL;
    uint64_t start = sizeof size + size;
    fr_status status = read_range(path, sizeof size, size, text, error);
    if (status == FR_OK) {
        status = located(parse_map(text, size, "its header", &header, error), path, error);
    }
    if (status == FR_OK) {
        status = add_entries(self, path, header, start, facts.st_size - (int64_t)start, error);
    }
    json_object_put(header);
    free(text);
    return status;
}

static fr_status add_listed(store *self, const char *folder, json_object *weight_map,
                            json_object *seen, fr_error *error) {
    if (!is_map(weight_map)) {
        return FR_FAIL(error, FR_BAD_FILE, "the index of shards in %s holds no weight_map", folder);
    }
    json_object_iter entry;
    json_object_object_foreachC(weight_map, entry) {
        const char *file = tree_text(weight_map, entry.key);
        if (!is_inner_path(file)) {
            return FR_FAIL(error, FR_BAD_FILE, "the shard \"%s\" leads out of %s", file, folder);
        }
        if (!tree_bool(seen, file)) {
            tree_set_bool(seen, file, true);
            FR_TRY(add_file(self, folder, file, error));
        }
    }
    return FR_OK;
}

static fr_status add_files(store *self, const char *folder, const char *stem, fr_error *error) {
    char name[PATH_MAX];
    FR_TRY(format_path(name, error, "%s.safetensors", stem));
    if (has_file(folder, name)) {
        return add_file(self, folder, name, error);
    }
    FR_TRY(format_path(name, error, "%s.safetensors.index.json", stem));
    if (!has_file(folder, name)) {
        FR_TRY(format_path(name, error, "%s%s.bin", strcmp(stem, "model") ? "" : "pytorch_", stem));
        return has_file(folder, name)
                   ? FR_FAIL(error, FR_UNSUPPORTED,
                             "%s/%s is a pickle, which is not read; save it as %s.safetensors",
                             folder, name, stem)
                   : FR_FAIL(error, FR_NOT_FOUND, "%s has no %s.safetensors", folder, stem);
    }
    json_object *index = NULL;
    json_object *seen = tree_new_map();
    fr_status status = read_map(folder, name, &index, error);
    if (status == FR_OK) {
        status = add_listed(self, folder, tree_get(index, "weight_map"), seen, error);
    }
    json_object_put(index);
    json_object_put(seen);
    return status;
}

static int by_name(const void *a, const void *b) {
    return strcmp(((const stored *)a)->name, ((const stored *)b)->name);
}

fr_status store_open(store *self, const char *folder, const char *stem, fr_error *error) {
    FR_TRY(add_files(self, folder, stem, error));
    if (!self->count) {
        return FR_FAIL(error, FR_BAD_FILE, "%s holds no tensors", folder);
    }
    qsort(self->tensors, self->count, sizeof *self->tensors, by_name);
    for (size_t i = 1; i < self->count; i++) {
        if (by_name(&self->tensors[i - 1], &self->tensors[i]) == 0) {
            return FR_FAIL(error, FR_BAD_FILE, "%s is in two shards of %s", self->tensors[i].name,
                           folder);
        }
    }
    return FR_OK;
}

void store_close(store *self) {
    for (size_t i = 0; i < self->count; i++) {
        free(self->tensors[i].name);
        free(self->tensors[i].path);
    }
    free(self->tensors);
}

stored *store_find(const store *self, const char *name) {
    stored key = {.name = (char *)name};
    return bsearch(&key, self->tensors, self->count, sizeof key, by_name);
}

static const char *format_shape(shape of, char text[96]) {
    int at = 0;
    text[0] = '\0';
    for (int i = 0; i < shape_length(of); i++) {
        at += snprintf(text + at, (size_t)(96 - at), "%s%" PRId64, i ? ", " : "", of.axes[i]);
    }
    return text;
}

fr_status stored_expect(const stored *tensor, shape expected, fr_error *error) {
    char texts[2][96];
    return memcmp(&tensor->shape, &expected, sizeof expected) == 0
               ? FR_OK
               : FR_FAIL(error, FR_BAD_FILE, "%s has the shape [%s], but the configs imply [%s]",
                         tensor->name, format_shape(tensor->shape, texts[0]),
                         format_shape(expected, texts[1]));
}
