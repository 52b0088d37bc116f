#include "checkpoint/missing_rows.h"

#include <ferrule/kit/error.h>
#include <stdlib.h>

fr_status missing_rows_init(missing_rows *missing, const tensor_table *table, fr_error *error) {
    size_t *starts = missing->starts = calloc(table->tensors.count + 1, sizeof *starts);
    if (!starts) {
        return FR_FAIL_MEMORY(error);
    }
    for (size_t i = 0; i < table->tensors.count; i++) {
        const tensor *each = &table->tensors.items[i];
        starts[i + 1] = starts[i] + (each->kind == TENSOR_WEIGHT ? tensor_rows(each) : 0);
    }
    missing->flags = calloc(starts[table->tensors.count] + 1, sizeof *missing->flags);
    return missing->flags ? FR_OK : FR_FAIL_MEMORY(error);
}

void missing_rows_release(missing_rows *missing) {
    free(missing->starts);
    free(missing->flags);
    missing->starts = NULL;
    missing->flags = NULL;
    missing->weights = 0;
}

static size_t rows_of(const missing_rows *missing, size_t weight) {
    return missing->starts[weight + 1] - missing->starts[weight];
}

static bool lacks_any(const missing_rows *missing, size_t weight) {
    return memchr(missing->flags + missing->starts[weight], true, rows_of(missing, weight));
}

void missing_rows_set(missing_rows *missing, size_t weight, size_t first, size_t count,
                      bool are_missing) {
    bool lacked = lacks_any(missing, weight);
    memset(missing->flags + missing->starts[weight] + first, are_missing, count);
    missing->weights += lacks_any(missing, weight) - lacked;
}

void missing_rows_set_all(missing_rows *missing, const tensor_table *table) {
    for (size_t i = 0; i < table->tensors.count; i++) {
        missing_rows_set(missing, i, 0, rows_of(missing, i), true);
    }
}

/* A stack that arrives in pieces is named by the first one that it lacks. */
static void add_name(name_list *names, const tensor *weight, size_t row) {
    char name[MAX_STORED_NAME];
    tensor_piece_name(weight, weight->stacked ? row / (size_t)weight->rows : 0, name);
    name_list_add(names, name);
}

name_list missing_rows_names(const missing_rows *missing, const tensor_table *table) {
    name_list names = {0};
    for (size_t i = 0; i < table->tensors.count; i++) {
        const bool *flags = missing->flags + missing->starts[i];
        const bool *first = memchr(flags, true, rows_of(missing, i));
        if (first) {
            add_name(&names, &table->tensors.items[i], (size_t)(first - flags));
        }
    }
    return names;
}
