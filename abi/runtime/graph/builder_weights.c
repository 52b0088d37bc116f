/* The slots that declare tensors. */
#include "graph/builder.h"

#include <inttypes.h>
#include <stdlib.h>

/* Takes over the tensor's name and elements, of which it has at least one unless memory ran out. */
static fr_value add_tensor(graph *g, tensor added) {
    fr_value value = {0};
    if ((!added.name && !added.elements) || !ARRAY_RESERVE(&g->table->tensors, 1)) {
        builder_fail_memory(g);
    } else {
        value =
            builder_add(g, (node){NODE_TENSOR, added.columns, .tensor = g->table->tensors.count});
    }
    if (value.id) {
        added.needs_float32 = added.rows == 0 || added.kind == TENSOR_CONSTANT;
        g->table->tensors.items[g->table->tensors.count++] = added;
    } else {
        free(added.name);
        free(added.elements);
    }
    return value;
}

static bool check_dimension(graph *g, const char *name, int64_t size) {
    if (size < 1 || size > MAX_WIDTH) {
        builder_fail(g, FR_BAD_FILE,
                     "%s would have a dimension of %" PRId64 "; the range is 1 to %d", name, size,
                     MAX_WIDTH);
    }
    return builder_ok(g);
}

/* `shape` holds the dimensions, which the caller has checked, and which way round they are. */
static fr_value declare(graph *g, const char *full_name, tensor shape) {
    fr_value value = builder_recall(g->weights_by_name, full_name);
    if (value.id) {
        const tensor *earlier = graph_tensor(g, value.id);
        return earlier->rows == shape.rows && earlier->columns == shape.columns &&
                       earlier->transposed == shape.transposed && earlier->stacked == shape.stacked
                   ? value
                   : builder_fail(g, FR_PLUGIN_ERROR, "%s is declared in two shapes", full_name);
    }
    shape.name = strdup(full_name);
    shape.kind = TENSOR_WEIGHT;
    value = add_tensor(g, shape);
    if (value.id) {
        builder_remember(g, g->weights_by_name, full_name, value);
    }
    return value;
}

static fr_value declare_matrix(graph *g, const char *name, int64_t rows, int64_t columns,
                               bool transposed) {
    char full[FR_MAX_NAME];
    if (!builder_full_name(g, name, full) || !check_dimension(g, full, rows) ||
        !check_dimension(g, full, columns)) {
        return (fr_value){0};
    }
    return declare(
        g, full,
        (tensor){.rows = (int32_t)rows, .columns = (int32_t)columns, .transposed = transposed});
}

static int32_t has_weight(fr_graph *handle, const char *name) {
    graph *g = graph_of(handle);
    char full[FR_MAX_NAME];
    return builder_full_name(g, name, full) && tensor_table_find_stored(g->table, g->files, full);
}

static fr_value matrix(fr_graph *handle, const char *name, int64_t rows, int64_t columns) {
    return declare_matrix(graph_of(handle), name, rows, columns, false);
}

static fr_value transposed_matrix(fr_graph *handle, const char *name, int64_t rows,
                                  int64_t columns) {
    return declare_matrix(graph_of(handle), name, rows, columns, true);
}

static fr_value vector(fr_graph *handle, const char *name, int64_t size) {
    graph *g = graph_of(handle);
    char full[FR_MAX_NAME];
    return builder_full_name(g, name, full) && check_dimension(g, full, size)
               ? declare(g, full, (tensor){.columns = (int32_t)size})
               : (fr_value){0};
}

static fr_value stack(fr_graph *handle, const char *name, int64_t count, int64_t rows,
                      int64_t columns) {
    graph *g = graph_of(handle);
    char full[FR_MAX_NAME];
    if (!builder_full_name(g, name, full) || !check_dimension(g, full, rows) ||
        !check_dimension(g, full, columns)) {
        return (fr_value){0};
    }
    if (count < 1 || count > FRK_MAX_EXPERTS) {
        return builder_fail(g, FR_UNSUPPORTED,
                            "%s would have %" PRId64 " experts; the range is 1 to %d", full, count,
                            FRK_MAX_EXPERTS);
    }
    return declare(
        g, full,
        (tensor){.rows = (int32_t)rows, .columns = (int32_t)columns, .stacked = (int32_t)count});
}

static fr_value add_constant(graph *g, const float *elements, int32_t size, float offset,
                             float factor) {
    float *copy = malloc((size_t)size * sizeof *copy);
    for (int32_t i = 0; copy && i < size; i++) {
        copy[i] = (elements[i] + offset) * factor;
    }
    return add_tensor(g, (tensor){NULL, TENSOR_CONSTANT, 0, size, .elements = copy});
}

static fr_value constant(fr_graph *handle, const float *elements, int64_t size) {
    graph *g = graph_of(handle);
    if (!elements) {
        builder_fail(g, FR_PLUGIN_ERROR, "fr_constant was given no elements");
    }
    return elements && check_dimension(g, "a constant", size)
               ? add_constant(g, elements, (int32_t)size, 0, 1)
               : (fr_value){0};
}

fr_value builder_derive(graph *g, fr_value vector_value, float offset, float factor) {
    const tensor *source = graph_tensor(g, vector_value.id);
    if (source->kind == TENSOR_CONSTANT) {
        return add_constant(g, source->elements, source->columns, offset, factor);
    }
    return add_tensor(g, (tensor){strdup(source->name), TENSOR_DERIVED, 0, source->columns,
                                  .offset = offset, .factor = factor});
}

fr_value builder_derive_row(graph *g, fr_value matrix_value, int32_t row) {
    const tensor *source = graph_tensor(g, matrix_value.id);
    return add_tensor(g, (tensor){strdup(source->name), TENSOR_DERIVED, 0, source->columns,
                                  source->transposed, .factor = 1, .source_rows = source->rows,
                                  .source_row = row});
}

static fr_value row(fr_graph *handle, fr_value matrix_value, int64_t index) {
    graph *g = graph_of(handle);
    const tensor *source = builder_tensor(g, matrix_value, true, "fr_row's matrix");
    if (source && (index < 0 || index >= source->rows)) {
        builder_fail(g, FR_BAD_FILE, "%s has no row %" PRId64, source->name, index);
    }
    return builder_ok(g) ? builder_derive_row(g, matrix_value, (int32_t)index) : (fr_value){0};
}

fr_value builder_constant_matrix(graph *g, float *elements, int32_t rows, int32_t columns) {
    return add_tensor(g, (tensor){NULL, TENSOR_CONSTANT, rows, columns, .elements = elements});
}

static void alias(fr_graph *handle, fr_value weight, const char *name, int64_t rows,
                  int64_t first_row) {
    graph *g = graph_of(handle);
    char full[FR_MAX_NAME];
    if (!builder_full_name(g, name, full) || !builder_ok(g)) {
        return;
    }
    bool is_tensor = weight.id > 0 && (size_t)weight.id < g->nodes.count &&
                     graph_node(g, weight.id)->kind == NODE_TENSOR;
    const tensor *named = is_tensor ? graph_tensor(g, weight.id) : NULL;
    if (!named || named->kind != TENSOR_WEIGHT ||
        (!named->stacked && (rows || strchr(full, '*')))) {
        builder_fail(g, FR_PLUGIN_ERROR,
                     "the alias %s needs a weight, and a stack if it has rows or a *", full);
        return;
    }
    rows = rows ? rows : named->rows;
    if (rows < 0 || rows > INT32_MAX || first_row < 0 || first_row > llabs(rows - named->rows)) {
        builder_fail(g, FR_PLUGIN_ERROR, "the rows of the alias %s do not fit those of %s", full,
                     named->name);
        return;
    }
    weight_alias added = {strdup(full), graph_node(g, weight.id)->tensor, (int32_t)rows,
                          (int32_t)first_row};
    if (!added.name || !ARRAY_PUSH(&g->table->aliases, added)) {
        free(added.name);
        builder_fail_memory(g);
    }
}

static void ignore(fr_graph *handle, const char *pattern) {
    graph *g = graph_of(handle);
    char *copy = strdup(pattern ? pattern : "");
    if (!copy || !ARRAY_PUSH(&g->table->ignored_patterns, copy)) {
        free(copy);
        builder_fail_memory(g);
    }
}

/* Codes whose scales lie elsewhere have no type, and never count. */
static bool is_copy(const stored_tensor *one, const stored_tensor *other) {
    if (!other || !one->type || one->type != other->type || one->bytes != other->bytes) {
        return false;
    }
    bool is_equal = memcmp(one->data, other->data, one->bytes) == 0;
    file_drop_pages(one->data, one->is_borrowed ? 0 : one->bytes);
    return is_equal;
}

static int32_t tie(fr_graph *handle, fr_value matrix, const char *name) {
    graph *g = graph_of(handle);
    char full[FR_MAX_NAME];
    alias(handle, matrix, name, 0, 0);
    if (!builder_ok(g) || !builder_full_name(g, name, full)) {
        return false;
    }
    const stored_tensor *stored = tensor_table_find_stored(g->table, g->files, full);
    const char *original = graph_tensor(g, matrix.id)->name;
    if (stored && !is_copy(stored, tensor_table_find_stored(g->table, g->files, original))) {
        free(g->table->aliases.items[--g->table->aliases.count].name);
        return false;
    }
    ignore(handle, full);
    return true;
}

static void stored_prefix(fr_graph *handle, const char *prefix, const char *stored) {
    graph *g = graph_of(handle);
    if (!prefix || !stored || json_object_object_length(g->weights_by_name)) {
        builder_fail(g, FR_PLUGIN_ERROR,
                     "fr_optional_prefix and fr_stored_prefix take prefixes, before any weight");
        return;
    }
    spelling added = {strdup(prefix), strdup(stored)};
    if (!added.prefix || !added.stored || !ARRAY_PUSH(&g->table->spellings, added)) {
        free(added.prefix);
        free(added.stored);
        builder_fail_memory(g);
    }
}

void add_weight_slots(fr_graph_api *api) {
    api->has_weight = has_weight;
    api->matrix = matrix;
    api->vector = vector;
    api->stack = stack;
    api->row = row;
    api->constant = constant;
    api->ignore = ignore;
    api->alias = alias;
    api->tie = tie;
    api->transposed_matrix = transposed_matrix;
    api->stored_prefix = stored_prefix;
}
