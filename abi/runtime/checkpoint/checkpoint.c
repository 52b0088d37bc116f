#include "checkpoint/checkpoint.h"

#include "support/json.h"

#include <ferrule/kit/error.h>
#include <stdlib.h>
#include <string.h>

typedef struct weight_format {
    const char *single_file;
    const char *index_file;
    format_reader *read;
} weight_format;

/* The first that a folder has is used. */
static const weight_format formats[] = {
    {"model.safetensors", "model.safetensors.index.json", safetensors_read},
    {"pytorch_model.bin", "pytorch_model.bin.index.json", torch_file_read},
};

fr_status checkpoint_refuse_lfs_pointer(const char *path, mapped_file file, fr_error *error) {
    static const char lfs_pointer[] = "version https://git-lfs";
    if (file.size >= sizeof lfs_pointer && !memcmp(file.data, lfs_pointer, strlen(lfs_pointer))) {
        return FR_FAIL(error, FR_BAD_FILE, "%s is a Git LFS pointer; run `git lfs pull`", path);
    }
    return FR_OK;
}

fr_status checkpoint_map(checkpoint *into, const char *path, mapped_file *file, fr_error *error) {
    if (!ARRAY_RESERVE(&into->files, 1)) {
        return FR_FAIL_MEMORY(error);
    }
    FR_TRY(file_map(path, file, error));
    into->files.items[into->files.count++] = *file;
    return checkpoint_refuse_lfs_pointer(path, *file, error);
}

static fr_status read_file(const char *path, format_reader *read, checkpoint *into,
                           fr_error *error) {
    mapped_file file;
    FR_TRY(checkpoint_map(into, path, &file, error));
    return read(path, file, into, error);
}

static fr_status read_shard(const char *folder, const char *name, format_reader *read,
                            checkpoint *into, fr_error *error) {
    char *path;
    fr_status status = path_inside(folder, name, &path, NULL, error);
    if (status == FR_OK) {
        status = read_file(path, read, into, error);
    }
    free(path);
    return status;
}

/* `seen` is the set of the shards that have been read. */
static fr_status read_listed_shards(const char *folder, const char *index_name, json_object *index,
                                    json_object *seen, format_reader *read, checkpoint *into,
                                    fr_error *error) {
    json_object *weight_map = json_find(index, "weight_map");
    if (!json_object_is_type(weight_map, json_type_object) ||
        json_object_object_length(weight_map) == 0) {
        return FR_FAIL(error, FR_BAD_FILE, "%s/%s has no weight_map", folder, index_name);
    }
    json_object_iter entry;
    json_object_object_foreachC(weight_map, entry) {
        const char *shard = json_object_get_string(entry.val);
        if (!json_object_is_type(entry.val, json_type_string) || strchr(shard, '/')) {
            return FR_FAIL(error, FR_BAD_FILE, "%s/%s: %s is not the name of a file in that folder",
                           folder, index_name, json_text(entry.val));
        }
        if (!json_object_object_get_ex(seen, shard, NULL)) {
            if (!json_insert(seen, shard, NULL)) {
                return FR_FAIL_MEMORY(error);
            }
            FR_TRY(read_shard(folder, shard, read, into, error));
        }
    }
    return FR_OK;
}

static fr_status read_sharded(const char *folder, const char *index_name, format_reader *read,
                              checkpoint *into, fr_error *error) {
    json_object *index;
    FR_TRY(json_read(folder, index_name, JSON_OPTIONAL, &index, error));
    if (!index) {
        return FR_OK;
    }
    json_object *seen = json_object_new_object();
    fr_status status = seen ? read_listed_shards(folder, index_name, index, seen, read, into, error)
                            : FR_FAIL_MEMORY(error);
    json_object_put(seen);
    json_object_put(index);
    return status;
}

static int by_address(const void *left, const void *right) {
    const stored_tensor *a = left;
    const stored_tensor *b = right;
    if (a->data != b->data) {
        return a->data < b->data ? -1 : 1;
    }
    return (a->bytes > b->bytes) - (a->bytes < b->bytes);
}

fr_status checkpoint_check_disjoint(const char *path, checkpoint *opened, size_t first,
                                    fr_error *error) {
    size_t count = opened->tensors.count - first;
    if (count == 0) {
        return FR_OK;
    }
    stored_tensor *tensors = opened->tensors.items + first;
    qsort(tensors, count, sizeof *tensors, by_address);
    for (size_t i = 1; i < count; i++) {
        if (tensors[i - 1].data + tensors[i - 1].bytes > tensors[i].data) {
            return FR_FAIL(error, FR_BAD_FILE, "%s: the data of %s and %s overlap", path,
                           tensors[i - 1].name, tensors[i].name);
        }
    }
    return FR_OK;
}

static int by_name(const void *left, const void *right) {
    return strcmp(((const stored_tensor *)left)->name, ((const stored_tensor *)right)->name);
}

fr_status checkpoint_sort(checkpoint *opened, fr_error *error) {
    stored_tensor *tensors = opened->tensors.items;
    if (opened->tensors.count > 1) {
        qsort(tensors, opened->tensors.count, sizeof *tensors, by_name);
    }
    for (size_t i = 1; i < opened->tensors.count; i++) {
        if (by_name(&tensors[i - 1], &tensors[i]) == 0) {
            return FR_FAIL(error, FR_BAD_FILE, "the tensor %s is in two shards, or twice in one",
                           tensors[i].name);
        }
    }
    return FR_OK;
}

static fr_status read_if_present(const char *folder, const weight_format *format,
                                 checkpoint *opened, fr_error *error) {
    bool is_single;
    FR_TRY(folder_has_file(folder, format->single_file, &is_single, error));
    return is_single ? read_shard(folder, format->single_file, format->read, opened, error)
                     : read_sharded(folder, format->index_file, format->read, opened, error);
}

static fr_status read_folder(const char *folder, checkpoint *opened, fr_error *error) {
    size_t earlier_files = opened->files.count;
    for (size_t i = 0; i < COUNT_OF(formats) && opened->files.count == earlier_files; i++) {
        FR_TRY(read_if_present(folder, &formats[i], opened, error));
    }
    return FR_OK;
}

fr_status checkpoint_open(const char *folder, checkpoint *opened, fr_error *error) {
    *opened = (checkpoint){0};
    FR_TRY(read_folder(folder, opened, error));
    return checkpoint_sort(opened, error);
}

fr_status checkpoint_open_file(const char *folder, const char *name, checkpoint *opened,
                               fr_error *error) {
    *opened = (checkpoint){0};
    FR_TRY(read_shard(folder, name, safetensors_read, opened, error));
    return checkpoint_sort(opened, error);
}

fr_status checkpoint_attach(checkpoint *into, const char *folder, const char *prefix,
                            fr_error *error) {
    size_t first = into->tensors.count;
    FR_TRY(read_folder(folder, into, error));
    if (into->tensors.count == first) {
        return FR_FAIL(error, FR_NOT_FOUND,
                       "%s has no weights: neither model.safetensors nor "
                       "pytorch_model.bin is there, whole or in shards",
                       folder);
    }
    for (size_t i = first; i < into->tensors.count; i++) {
        char *longer;
        if (asprintf(&longer, "%s%s", prefix, into->tensors.items[i].name) < 0) {
            return FR_FAIL_MEMORY(error);
        }
        free(into->tensors.items[i].name);
        into->tensors.items[i].name = longer;
    }
    return checkpoint_sort(into, error);
}

void checkpoint_close(checkpoint *opened) {
    for (size_t i = 0; i < opened->tensors.count; i++) {
        free(opened->tensors.items[i].name);
    }
    for (size_t i = 0; i < opened->files.count; i++) {
        file_unmap(&opened->files.items[i]);
    }
    free(opened->tensors.items);
    free(opened->files.items);
    *opened = (checkpoint){0};
}

const stored_tensor *checkpoint_find(const checkpoint *opened, const char *name) {
    stored_tensor key = {.name = (char *)name};
    return opened->tensors.count
               ? bsearch(&key, opened->tensors.items, opened->tensors.count, sizeof key, by_name)
               : NULL;
}
