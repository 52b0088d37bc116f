/* Matching the table with a checkpoint, and its regions. tensor_load.c fills them. */
#include "checkpoint/tensor_table.h"

#include <ferrule/kit/error.h>
#include <fnmatch.h>
#include <inttypes.h>
#include <stdlib.h>

const char *dtype_name(fr_dtype type) {
    static const char *const names[] = {"auto", "float32", "float16", "bfloat16"};
    return names[type];
}

size_t tensor_rows(const tensor *each) {
    return (size_t)(each->stacked ? each->stacked : 1) * (size_t)(each->rows ? each->rows : 1);
}

size_t tensor_elements(const tensor *each) { return tensor_rows(each) * (size_t)each->columns; }

/* Writes "[2, 3]", with the dimensions of size 1 only if asked. */
static name_list shape_text(const int64_t *shape, int32_t rank, bool with_ones) {
    name_list text = {"[", 0};
    for (int32_t i = 0; i < rank; i++) {
        char number[24];
        (void)snprintf(number, sizeof number, "%" PRId64, shape[i]);
        if (with_ones || shape[i] != 1) {
            name_list_add(&text, number);
        }
    }
    text.count = 0;
    name_list_add(&text, "]");
    return text;
}

fr_status tensor_check_stored(const tensor *wanted, const stored_tensor *stored, fr_error *error) {
    int32_t rows = wanted->source_rows ? wanted->source_rows : wanted->rows;
    const int64_t all[] = {wanted->stacked, wanted->transposed ? wanted->columns : rows,
                           wanted->transposed ? rows : wanted->columns};
    int32_t rank = 1 + (rows != 0) + (wanted->stacked && !wanted->pieces);
    const int64_t *shape = all + 3 - rank;
    name_list ours = shape_text(shape, rank, false);
    name_list theirs = shape_text(stored->shape, stored->rank, false);
    if (strcmp(ours.text, theirs.text) != 0) {
        ours = shape_text(shape, rank, true);
        theirs = shape_text(stored->shape, stored->rank, true);
        return FR_FAIL(error, FR_BAD_FILE, "the tensor %s has shape %s, but the config implies %s",
                       stored->name, theirs.text, ours.text);
    }
    if (wanted->offsets_within) {
        return stored->is_integer ? FR_OK
                                  : FR_FAIL(error, FR_BAD_FILE,
                                            "the tensor %s is stored as %s, but must be I64 or I32",
                                            stored->name, stored->type_name);
    }
    if (stored->type == FR_DTYPE_DEFAULT) {
        return FR_FAIL(error, FR_UNSUPPORTED,
                       "the tensor %s is stored as %s; F32, F16 and BF16 can be loaded",
                       stored->name, stored->type_name);
    }
    return FR_OK;
}

bool respell(const spelling *how, const char *name, char out[MAX_STORED_NAME]) {
    size_t length = strlen(how->prefix);
    return strncmp(name, how->prefix, length) == 0 &&
           snprintf(out, MAX_STORED_NAME, "%s%s", how->stored, name + length) < MAX_STORED_NAME;
}

const stored_tensor *tensor_table_find_stored(const tensor_table *table, const checkpoint *files,
                                              const char *name) {
    const stored_tensor *found = checkpoint_find(files, name);
    for (size_t i = 0; !found && i < table->spellings.count; i++) {
        char other[MAX_STORED_NAME];
        if (respell(&table->spellings.items[i], name, other)) {
            found = checkpoint_find(files, other);
        }
    }
    return found;
}

/* A stack whose name has a "*" in the place of each matrix's index. */
static fr_status match_pieces(const tensor_table *table, const checkpoint *files, tensor *stack,
                              bool *used, name_list *missing, fr_error *error) {
    free(stack->pieces);
    stack->pieces = calloc((size_t)stack->stacked, sizeof(const stored_tensor *));
    if (!stack->pieces) {
        return FR_FAIL_MEMORY(error);
    }
    const char *star = strchr(stack->name, '*');
    stack->stored = NULL;
    for (int32_t i = 0; i < stack->stacked; i++) {
        char name[MAX_STORED_NAME];
        (void)snprintf(name, sizeof name, "%.*s%d%s", (int)(star - stack->name), stack->name, i,
                       star + 1);
        const stored_tensor *piece = stack->pieces[i] =
            tensor_table_find_stored(table, files, name);
        if (!piece) {
            name_list_add(missing, name);
            continue;
        }
        FR_TRY(tensor_check_stored(stack, piece, error));
        stack->stored = stack->stored ? stack->stored : piece;
        if (piece->type != stack->stored->type) {
            return FR_FAIL(error, FR_UNSUPPORTED, "the tensor %s is stored as %s, but %s as %s",
                           piece->name, piece->type_name, stack->stored->name,
                           stack->stored->type_name);
        }
        stack->stored_type = piece->type;
        used[piece - files->tensors.items] = true;
    }
    return FR_OK;
}

static fr_status match_weights(tensor_table *table, const checkpoint *files, bool *used,
                               fr_error *error) {
    name_list missing = {0};
    for (size_t i = 0; i < table->tensors.count; i++) {
        tensor *each = &table->tensors.items[i];
        if (each->stacked && strchr(each->name, '*')) {
            FR_TRY(match_pieces(table, files, each, used, &missing, error));
            continue;
        }
        each->stored = each->name ? tensor_table_find_stored(table, files, each->name) : NULL;
        if (each->stored) {
            FR_TRY(tensor_check_stored(each, each->stored, error));
            each->stored_type = each->offsets_within ? FR_FLOAT32 : each->stored->type;
            used[each->stored - files->tensors.items] = true;
        } else if (each->kind == TENSOR_WEIGHT) {
            name_list_add(&missing, each->name);
        }
    }
    if (missing.count) {
        return FR_FAIL(error, FR_BAD_FILE, "the checkpoint is missing %d tensor%s: %s",
                       missing.count, missing.count == 1 ? "" : "s", missing.text);
    }
    return FR_OK;
}

static bool fits(const tensor_table *table, const char *pattern, const char *name) {
    for (size_t i = 0; i < table->spellings.count; i++) {
        char other[MAX_STORED_NAME];
        if (respell(&table->spellings.items[i], pattern, other) && fnmatch(other, name, 0) == 0) {
            return true;
        }
    }
    return fnmatch(pattern, name, 0) == 0;
}

bool tensor_table_ignores(const tensor_table *table, const char *name) {
    for (size_t i = 0; i < table->ignored_patterns.count; i++) {
        if (fits(table, table->ignored_patterns.items[i], name)) {
            return true;
        }
    }
    return false;
}

fr_status tensor_table_match(tensor_table *table, const checkpoint *files, name_list *unused,
                             fr_error *error) {
    bool *used = calloc(files->tensors.count + 1, sizeof *used);
    if (!used) {
        return FR_FAIL_MEMORY(error);
    }
    fr_status status = match_weights(table, files, used, error);
    for (size_t i = 0; i < files->tensors.count; i++) {
        if (!used[i] && !tensor_table_ignores(table, files->tensors.items[i].name)) {
            name_list_add(unused, files->tensors.items[i].name);
        }
    }
    free(used);
    return status;
}

void tensor_region_drop_backup(tensor_region *region, device on) {
    if (region->backup) {
        on.backend->release_shared(on.handle, region->backup, region->bytes);
        region->backup = NULL;
    }
}

fr_status tensor_table_resize(tensor_table *table, device on, tensor_class kind, size_t bytes,
                              fr_error *error) {
    tensor_region *region = &table->regions[kind];
    tensor_region_drop_backup(region, on);
    if (region->base) {
        on.backend->release(on.handle, region->base, region->bytes);
    }
    *region = (tensor_region){0};
    if (bytes > 0) {
        void *base;
        FR_TRY(on.backend->allocate(on.handle, bytes, &base, error));
        *region = (tensor_region){base, bytes};
    }
    return FR_OK;
}

void tensor_table_forget_files(tensor_table *table) {
    for (size_t i = 0; i < table->tensors.count; i++) {
        tensor *each = &table->tensors.items[i];
        free(each->pieces);
        each->pieces = NULL;
        each->stored = NULL;
    }
}

void tensor_table_unload(tensor_table *table, device on) {
    for (int kind = 0; kind < TENSOR_CLASS_COUNT; kind++) {
        tensor_table_resize(table, on, (tensor_class)kind, 0, NULL);
    }
    table->mapped_bytes = 0;
}

void tensor_table_release(tensor_table *table) {
    for (size_t i = 0; i < table->tensors.count; i++) {
        free(table->tensors.items[i].name);
        free(table->tensors.items[i].elements);
        free(table->tensors.items[i].pieces);
        free(table->tensors.items[i].zero_rows);
    }
    for (size_t i = 0; i < table->aliases.count; i++) {
        free(table->aliases.items[i].name);
    }
    free(table->aliases.items);
    for (size_t i = 0; i < table->ignored_patterns.count; i++) {
        free(table->ignored_patterns.items[i]);
    }
    for (size_t i = 0; i < table->spellings.count; i++) {
        free(table->spellings.items[i].prefix);
        free(table->spellings.items[i].stored);
    }
    free(table->tensors.items);
    free(table->ignored_patterns.items);
    free(table->spellings.items);
}
