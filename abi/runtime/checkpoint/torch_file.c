/* The tensors of a state dictionary that torch.save wrote. */
#include "checkpoint/checkpoint.h"
#include "checkpoint/torch_container.h"
#include "checkpoint/torch_objects.h"
#include "text/utf8.h"

#include <stdlib.h>

/* A few bytes can name a tensor again or repeat an element without end, so both are bounded. */
enum { MAX_TENSORS = 1 << 17, COPIES_PER_FILE_BYTE = 2, SPARE_COPY_BYTES = 1 << 20 };

typedef struct reading {
    const torch_container *container;
    size_t copy_budget;
    checkpoint *into;
    fr_error *error;
} reading;

static fr_status place_data(reading *job, span name, const strided_view *view, span storage,
                            stored_tensor *tensor) {
    if (strided_is_contiguous(view)) {
        /* The offset of an empty tensor may lie anywhere. */
        tensor->data =
            storage.data + (tensor->bytes > 0 ? (size_t)view->offset * view->element_size : 0);
        return FR_OK;
    }
    if (tensor->bytes > job->copy_budget) {
        return FR_FAIL(job->error, FR_UNSUPPORTED,
                       "%.*s is not contiguous, and copies of such tensors would take over %d "
                       "times the file's size",
                       QUOTED(name), COPIES_PER_FILE_BYTE);
    }
    job->copy_budget -= tensor->bytes;
    if (!ARRAY_RESERVE(&job->into->files, 1)) {
        return FR_FAIL_MEMORY(job->error);
    }
    mapped_file copy;
    FR_TRY(strided_gather(view, storage.data, &copy, job->error));
    job->into->files.items[job->into->files.count++] = copy;
    tensor->data = copy.data;
    return FR_OK;
}

static fr_status add_tensor(reading *job, span name, const pickle_value *value) {
    torch_tensor saved;
    FR_TRY(torch_read_tensor(&job->container->saved, value, name, &saved, job->error));
    span storage;
    if (!torch_container_storage(job->container, saved.storage.key, &storage)) {
        return FR_FAIL(job->error, FR_BAD_FILE, "the storage of %.*s is missing", QUOTED(name));
    }
    if (storage.size != saved.storage.bytes) {
        return FR_FAIL(job->error, FR_BAD_FILE, "the storage of %.*s has %zu bytes instead of %zu",
                       QUOTED(name), storage.size, saved.storage.bytes);
    }
    const element_type *type = saved.storage.type;
    stored_tensor tensor = {.type_name = type->name,
                            .type = type->type,
                            .is_integer = type->is_integer,
                            .rank = saved.view.rank,
                            .bytes = strided_bytes(&saved.view)};
    memcpy(tensor.shape, saved.view.shape, sizeof tensor.shape);
    FR_TRY(place_data(job, name, &saved.view, storage, &tensor));
    tensor.name = strndup(name.data, name.size);
    if (!tensor.name || !ARRAY_PUSH(&job->into->tensors, tensor)) {
        free(tensor.name);
        return FR_FAIL_MEMORY(job->error);
    }
    return FR_OK;
}

static fr_status add_tensors(reading *job) {
    const pickle *saved = &job->container->saved;
    if (saved->root->kind != PICKLE_DICT) {
        return FR_FAIL(job->error, FR_UNSUPPORTED, "it does not hold a dictionary");
    }
    if (saved->root->count / 2 > MAX_TENSORS) {
        return FR_FAIL(job->error, FR_UNSUPPORTED, "it has more than %d entries", MAX_TENSORS);
    }
    for (pickle_cursor items = pickle_items(saved, saved->root, PICKLE_DICT); items.left > 0;) {
        const pickle_value *name = pickle_next(&items);
        if (name->kind != PICKLE_TEXT) {
            return FR_FAIL(job->error, FR_UNSUPPORTED, "a key of its dictionary is not a string");
        }
        FR_TRY(add_tensor(job, name->text, pickle_next(&items)));
    }
    return FR_OK;
}

fr_status torch_file_read(const char *path, mapped_file file, checkpoint *into, fr_error *error) {
    torch_container container;
    fr_error cause;
    reading job = {&container, COPIES_PER_FILE_BYTE * file.size + SPARE_COPY_BYTES, into, &cause};
    fr_status status = torch_container_read((span){file.data, file.size}, &container, &cause);
    if (status == FR_OK) {
        status = add_tensors(&job);
    }
    torch_container_release(&container);
    return status == FR_OK ? FR_OK : FR_FAIL(error, status, "%s: %s", path, cause.message);
}
