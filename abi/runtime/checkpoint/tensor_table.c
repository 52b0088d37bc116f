/* Matching the table with a checkpoint, and its regions. tensor_load.c fills them. */
#include "checkpoint/tensor_table.h"

#include "checkpoint/scales.h"

#include <ferrule/kit/error.h>
#include <fnmatch.h>
#include <inttypes.h>
#include <stdlib.h>

const char *format_name(frk_format format) {
    static const char *const names[FRK_FORMAT_COUNT] = {
        "auto",   "float32", "float16", "bfloat16", "q8_0",   "q4_0", "q4_1",      "q5_0", "q5_1",
        "iq4_nl", "q4_k",    "q5_k",    "q6_k",     "iq4_xs", "fp8",  "fp8_block", "nvfp4"};
    return names[format];
}

size_t tensor_rows(const tensor *each) {
    return (size_t)(each->stacked ? each->stacked : 1) * (size_t)(each->rows ? each->rows : 1);
}

size_t tensor_elements(const tensor *each) { return tensor_rows(each) * (size_t)each->columns; }

size_t tensor_nominal_row_bytes(const tensor *each) {
    return frk_row_bytes(each->type ? each->type : each->stored_type, each->columns);
}

char *tensor_row_data(const tensor *each, size_t row) {
    row = each->scales.kind ? row / (size_t)each->rows * (size_t)each->scales.rows : row;
    return each->data ? each->data + row * each->row_bytes : NULL;
}

bool tensor_may_be_packed(const tensor *each) {
    return each->kind == TENSOR_WEIGHT && !each->needs_float32 && !each->zero_rows;
}

void tensor_piece_name(const tensor *each, size_t piece, char name[MAX_STORED_NAME]) {
    const char *star = each->stacked ? strchr(each->name, '*') : NULL;
    if (star) {
        (void)snprintf(name, MAX_STORED_NAME, "%.*s%zu%s", (int)(star - each->name), each->name,
                       piece, star + 1);
    } else {
        (void)snprintf(name, MAX_STORED_NAME, "%s", each->name);
    }
}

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

static fr_status check_type(const tensor *wanted, const stored_tensor *stored, fr_error *error) {
    if (frk_is_in_planes(wanted->stored_type)) {
        return scales_check_type(wanted, stored, error);
    }
    if (wanted->offsets_within) {
        return stored->is_integer ? FR_OK
                                  : FR_FAIL(error, FR_BAD_FILE,
                                            "the tensor %s is stored as %s, but must be I64 or I32",
                                            stored->name, stored->type_name);
    }
    bool must_be_plain = wanted->transposed || wanted->zero_rows;
    if (stored->type == FR_DTYPE_DEFAULT || (must_be_plain && frk_is_packed(stored->type))) {
        return FR_FAIL(error, FR_UNSUPPORTED,
                       "the tensor %s is stored as %s, but this weight takes F32, F16 or BF16",
                       stored->name, stored->type_name);
    }
    return FR_OK;
}

fr_status tensor_check_stored(const tensor *wanted, const stored_tensor *stored, fr_error *error) {
    FR_TRY(check_type(wanted, stored, error));
    int32_t rows = wanted->source_rows ? wanted->source_rows : wanted->rows;
    bool has_pairs = wanted->stored_type == FRK_NVFP4 && !wanted->scales.kind;
    int32_t columns = has_pairs ? wanted->columns / 2 : wanted->columns;
    const int64_t all[] = {wanted->stacked, wanted->transposed ? columns : rows,
                           wanted->transposed ? rows : columns};
    int32_t rank = 1 + (rows != 0) + (wanted->stacked && !wanted->pieces);
    const int64_t *shape = all + 3 - rank;
    /* Blocks run along the last dimension, so a 1 may not stand in for that. */
    bool blocks_fit = !frk_is_packed(stored->type) || stored->shape[stored->rank - 1] == columns;
    name_list ours = shape_text(shape, rank, false);
    name_list theirs = shape_text(stored->shape, stored->rank, false);
    if (strcmp(ours.text, theirs.text) != 0 || !blocks_fit) {
        ours = shape_text(shape, rank, true);
        theirs = shape_text(stored->shape, stored->rank, true);
        return FR_FAIL(error, FR_BAD_FILE, "the tensor %s has shape %s, but the config implies %s",
                       stored->name, theirs.text, ours.text);
    }
    return FR_OK;
}

bool respell(const spelling *how, const char *name, char out[MAX_STORED_NAME]) {
    size_t length = strlen(how->prefix);
    return strncmp(name, how->prefix, length) == 0 &&
           snprintf(out, MAX_STORED_NAME, "%s%s", how->stored, name + length) < MAX_STORED_NAME;
}

static const stored_tensor *find_in_any_spelling(const tensor_table *table, const checkpoint *files,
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

const stored_tensor *tensor_table_find_stored(const tensor_table *table, const checkpoint *files,
                                              const char *name) {
    const stored_tensor *found = find_in_any_spelling(table, files, name);
    char packed[MAX_STORED_NAME];
    if (!found && snprintf(packed, sizeof packed, "%s" PACKED_SUFFIX, name) < MAX_STORED_NAME) {
        found = find_in_any_spelling(table, files, packed);
    }
    return found;
}

typedef struct matching {
    tensor_table *table;
    const checkpoint *files;
    bool *used;
    name_list missing;
} matching;

static const stored_tensor *find_piece(const matching *m, const tensor *each, size_t piece) {
    char name[MAX_STORED_NAME];
    tensor_piece_name(each, piece, name);
    return tensor_table_find_stored(m->table, m->files, name);
}

/* The whole of a tensor, or one matrix of a stack that has pieces. */
static fr_status match_piece(matching *m, tensor *each, size_t piece, fr_error *error) {
    const stored_tensor *stored = find_piece(m, each, piece);
    if (each->pieces) {
        each->pieces[piece] = stored;
    }
    if (!stored) {
        char name[MAX_STORED_NAME];
        tensor_piece_name(each, piece, name);
        if (each->kind == TENSOR_WEIGHT) {
            name_list_add(&m->missing, name);
        }
        return FR_OK;
    }
    each->stored = each->stored ? each->stored : stored;
    if (strcmp(stored->type_name, each->stored->type_name) != 0) {
        return FR_FAIL(error, FR_UNSUPPORTED, "the tensor %s is stored as %s, but %s as %s",
                       stored->name, stored->type_name, each->stored->name,
                       each->stored->type_name);
    }
    FR_TRY(tensor_check_stored(each, stored, error));
    m->used[stored - m->files->tensors.items] = true;
    if (!frk_is_in_planes(each->stored_type)) {
        each->stored_type = each->offsets_within ? FR_FLOAT32 : stored->type;
        each->type = frk_is_packed(stored->type) && tensor_may_be_packed(each) ? stored->type : 0;
    }
    return FR_OK;
}

/* A row of a matrix whose codes and scales may arrive apart is taken from the device's copy. */
static bool match_row_of_codes(tensor_table *table, size_t index) {
    tensor *row = &table->tensors.items[index];
    for (size_t i = 0; row->source_rows && i < index; i++) {
        const tensor *source = &table->tensors.items[i];
        if (frk_is_in_planes(source->type) && strcmp(source->name, row->name) == 0) {
            row->expands = i + 1;
            table->tensors.items[i].is_expanded = true;
        }
    }
    return row->expands;
}

static fr_status match_tensor(matching *m, size_t index, fr_error *error) {
    tensor *each = &m->table->tensors.items[index];
    if (!each->name || match_row_of_codes(m->table, index)) {
        return FR_OK;
    }
    const stored_tensor *first = find_piece(m, each, 0);
    if (first && each->kind == TENSOR_WEIGHT && each->rows && !each->scales.kind) {
        FR_TRY(scales_attach(m->table, m->files, index, first, error));
        each = &m->table->tensors.items[index];
    }
    if (each->stacked && strchr(each->name, '*') &&
        !(each->pieces = calloc((size_t)each->stacked, sizeof(const stored_tensor *)))) {
        return FR_FAIL_MEMORY(error);
    }
    for (size_t i = 0; i < (each->pieces ? (size_t)each->stacked : 1); i++) {
        FR_TRY(match_piece(m, each, i, error));
    }
    return FR_OK;
}

/* The table grows by the scales that are found. */
static fr_status match_weights(matching *m, fr_error *error) {
    for (size_t i = 0; i < m->table->tensors.count; i++) {
        FR_TRY(match_tensor(m, i, error));
    }
    if (m->missing.count) {
        return FR_FAIL(error, FR_BAD_FILE, "the checkpoint is missing %d tensor%s: %s",
                       m->missing.count, m->missing.count == 1 ? "" : "s", m->missing.text);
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
    fr_status status = match_weights(&(matching){table, files, used}, error);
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
