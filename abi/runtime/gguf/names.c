/* From GGUF's names for tensors to a plugin's. */
#include "gguf/file.h"

#include <inttypes.h>
#include <stdlib.h>

typedef struct name_fit {
    span number; /* in the place of the "*" */
    const char *suffix;
} name_fit;

static bool fits(const char *pattern, const char *name, name_fit *fit) {
    fit->number = SPAN("");
    for (; *pattern; pattern++) {
        size_t length = *pattern == '*' ? strspn(name, "0123456789") : *pattern == *name;
        if (length == 0) {
            return false;
        }
        fit->number = *pattern == '*' ? (span){name, length} : fit->number;
        name += length;
    }
    fit->suffix = name;
    return !*name || strcmp(name, ".weight") == 0 || strcmp(name, ".bias") == 0;
}

static fr_status note_interleaving(stored_tensor *tensor, json_object *config, fr_error *error) {
    int64_t head = 0;
    json_as_integer(json_find(config, "head_dim"), &head);
    /* A vector's rows are its elements, which blocks would not let move. */
    bool has_rows = tensor->rank == 2 || (tensor->rank == 1 && !frk_is_packed(tensor->type));
    if (!has_rows || head < 2 || head % 2 != 0 || tensor->shape[0] % head != 0) {
        return FR_FAIL(error, FR_BAD_FILE,
                       "the rows of the tensor %s are not the pairs of whole heads of %" PRId64,
                       tensor->name, head);
    }
    tensor->change = FR_GGUF_INTERLEAVED;
    tensor->head_rows = (int32_t)head;
    return FR_OK;
}

static fr_status note_change(stored_tensor *tensor, fr_gguf_change change, json_object *config,
                             fr_error *error) {
    if (change == FR_GGUF_UNCHANGED) {
        return FR_OK;
    }
    if (change == FR_GGUF_INTERLEAVED) {
        return note_interleaving(tensor, config, error);
    }
    if (tensor->type != FR_FLOAT32) {
        return FR_FAIL(error, FR_UNSUPPORTED, "the tensor %s is stored as %s, but must be F32",
                       tensor->name, tensor->type_name);
    }
    tensor->rank = 1;
    tensor->shape[0] = (int64_t)(tensor->bytes / sizeof(float));
    tensor->change = change == FR_GGUF_RESHAPED ? FR_GGUF_UNCHANGED : change;
    return FR_OK;
}

static fr_status rename_one(const fr_gguf_tensor *entry, json_object *config, stored_tensor *tensor,
                            fr_error *error) {
    name_fit fit;
    while (entry->stored && !fits(entry->stored, tensor->name, &fit)) {
        entry++;
    }
    if (!entry->stored) {
        return FR_OK;
    }
    FR_TRY(note_change(tensor, entry->change, config, error));
    const char *star = strchrnul(entry->name, '*');
    char *name;
    if (asprintf(&name, "%.*s%.*s%s%s", (int)(star - entry->name), entry->name,
                 *star ? (int)fit.number.size : 0, fit.number.data, *star ? star + 1 : "",
                 fit.suffix) < 0) {
        return FR_FAIL_MEMORY(error);
    }
    free(tensor->name);
    tensor->name = name;
    return FR_OK;
}

fr_status gguf_rename(const fr_gguf_tensor *table, json_object *config, checkpoint *tensors,
                      fr_error *error) {
    for (size_t i = 0; i < tensors->tensors.count; i++) {
        FR_TRY(rename_one(table, config, &tensors->tensors.items[i], error));
    }
    return checkpoint_sort(tensors, error);
}
