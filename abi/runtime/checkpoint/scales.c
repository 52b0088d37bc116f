#include "checkpoint/scales.h"

#include <ferrule/kit/error.h>
#include <inttypes.h>
#include <stdlib.h>

static bool is_of_type(const stored_tensor *stored, const char *name) {
    return strcmp(stored->type_name, name) == 0;
}

/* Looks for the tensors whose names begin as that of one of a weight's matrices does. */
typedef struct family {
    tensor_table *table;
    const checkpoint *files;
    size_t weight;
    char name[MAX_STORED_NAME];
} family;

static const stored_tensor *find_named(const family *of, size_t kept, const char *ending) {
    char name[MAX_STORED_NAME];
    int length = snprintf(name, sizeof name, "%.*s%s", (int)kept, of->name, ending);
    return length < MAX_STORED_NAME ? tensor_table_find_stored(of->table, of->files, name) : NULL;
}

static const stored_tensor *find_suffixed(const family *of, const char *suffix) {
    return find_named(of, strlen(of->name), suffix);
}

static tensor *owner_of(const family *of) { return &of->table->tensors.items[of->weight]; }

static char *suffixed_name(const family *of, const char *suffix) {
    char *name;
    return asprintf(&name, "%s%s", owner_of(of)->name, suffix) < 0 ? NULL : name;
}

static int32_t blocks_in(int32_t size, int32_t block) { return size / block + (size % block != 0); }

static fr_status append(const family *of, const char *suffix, scales_kind kind, block_shape block,
                        fr_error *error) {
    const tensor *owner = owner_of(of);
    tensor added = {.name = suffixed_name(of, suffix),
                    .kind = TENSOR_WEIGHT,
                    .rows = blocks_in(owner->rows, block.rows),
                    .columns = blocks_in(owner->columns, block.columns),
                    .stacked = owner->stacked,
                    .scales = {kind, of->weight, owner->rows, owner->columns, block},
                    .stored_type = owner->type,
                    .type = owner->type};
    if (!added.name || !ARRAY_PUSH(&of->table->tensors, added)) {
        free(added.name);
        return FR_FAIL_MEMORY(error);
    }
    return FR_OK;
}

/* How many scales a matrix has, each way. ModelOpt puts a dimension of 1 after each of the two. */
static block_shape grid_of(const stored_tensor *stored, bool is_whole_stack) {
    int32_t first = is_whole_stack && stored->rank > 0;
    int32_t second = first + (stored->rank - first == 4 ? 2 : 1);
    int64_t rows = first < stored->rank ? stored->shape[first] : 1;
    int64_t columns = second < stored->rank ? stored->shape[second] : 1;
    return (block_shape){rows < INT32_MAX ? (int32_t)rows : 0,
                         columns < INT32_MAX ? (int32_t)columns : 0};
}

static fr_status attach_fp8(const family *of, fr_error *error) {
    tensor *owner = owner_of(of);
    const char *suffix = find_suffixed(of, "_scale_inv") ? "_scale_inv" : "_scale";
    const stored_tensor *stored = find_suffixed(of, suffix);
    block_shape grid = {1, 1}; /* of one that will be reported missing */
    if (stored) {
        grid = grid_of(stored, owner->stacked && !strchr(owner->name, '*'));
    }
    const block_shape choices[] = {
        {owner->rows, owner->columns}, {1, owner->columns}, of->table->fp8_block};
    for (size_t i = 0; i < COUNT_OF(choices); i++) {
        if (choices[i].rows && grid.rows == blocks_in(owner->rows, choices[i].rows) &&
            grid.columns == blocks_in(owner->columns, choices[i].columns)) {
            owner->stored_type = owner->type = grid.columns > 1 ? FRK_FP8_BLOCK : FRK_FP8_ROW;
            return append(of, suffix, SCALES_FACTORS, choices[i], error);
        }
    }
    return FR_FAIL(error, FR_BAD_FILE,
                   "the tensor %s has %d by %d scales, but a matrix of %d by %d needs one, one for "
                   "each row, or one for each block of %d by %d",
                   stored->name, grid.rows, grid.columns, owner->rows, owner->columns,
                   choices[2].rows, choices[2].columns);
}

static fr_status attach_nvfp4(const family *of, bool is_packed_by_name, fr_error *error) {
    enum { GROUP = 16 };
    tensor *owner = owner_of(of);
    if (owner->columns % GROUP != 0) {
        return FR_FAIL(error, FR_BAD_FILE, "%s has %d columns, but NVFP4 needs a multiple of %d",
                       owner->name, owner->columns, GROUP);
    }
    owner->stored_type = owner->type = FRK_NVFP4;
    block_shape whole = {owner->rows, owner->columns};
    weight_alias alias = {NULL, of->weight, owner->rows};
    FR_TRY(append(of, "_scale", SCALES_OF_UNITS, (block_shape){1, GROUP}, error));
    if (!is_packed_by_name) {
        return append(of, "_scale_2", SCALES_FACTORS, whole, error);
    }
    alias.name = suffixed_name(of, PACKED_SUFFIX);
    if (!alias.name || !ARRAY_PUSH(&of->table->aliases, alias)) {
        free(alias.name);
        return FR_FAIL_MEMORY(error);
    }
    return append(of, "_global_scale", SCALES_DIVISORS, whole, error);
}

bool stored_is_all_zeroes(const stored_tensor *stored) {
    return stored->bytes == 0 ||
           (stored->data[0] == 0 && !memcmp(stored->data, stored->data + 1, stored->bytes - 1));
}

/* A tensor beside the weight that changes its meaning, and that nothing here would apply. */
static const stored_tensor *find_unhonoured(const family *of, bool has_codes) {
    const char *dot = strrchr(of->name, '.');
    const stored_tensor *zero_point = find_suffixed(of, "_zero_point");
    const stored_tensor *found[] = {
        has_codes ? NULL : find_suffixed(of, "_scale"),
        has_codes ? NULL : find_suffixed(of, "_scale_inv"),
        zero_point && !stored_is_all_zeroes(zero_point) ? zero_point : NULL,
        find_suffixed(of, "_g_idx"),
        find_named(of, dot ? (size_t)(dot + 1 - of->name) : 0, "pre_quant_scale"),
    };
    for (size_t i = 0; i < COUNT_OF(found); i++) {
        if (found[i]) {
            return found[i];
        }
    }
    return NULL;
}

fr_status scales_check_beside(tensor_table *table, const checkpoint *files, size_t weight,
                              fr_error *error) {
    family of = {table, files, weight};
    const tensor *owner = owner_of(&of);
    size_t pieces = owner->stacked && strchr(owner->name, '*') ? (size_t)owner->stacked : 1;
    for (size_t i = 0; i < pieces; i++) {
        tensor_piece_name(owner, i, of.name);
        const stored_tensor *stored = tensor_table_find_stored(table, files, of.name);
        const stored_tensor *unhonoured = stored ? find_unhonoured(&of, !stored->type) : NULL;
        if (unhonoured) {
            return FR_FAIL(error, FR_UNSUPPORTED,
                           "the tensor %s cannot be applied to %s, which is %s", unhonoured->name,
                           stored->name, stored->type_name);
        }
    }
    return FR_OK;
}

fr_status scales_attach(tensor_table *table, const checkpoint *files, size_t weight,
                        const stored_tensor *stored, fr_error *error) {
    family of = {table, files, weight};
    const tensor *owner = owner_of(&of);
    tensor_piece_name(owner, 0, of.name);
    bool is_fp8 = is_of_type(stored, "F8_E4M3");
    bool is_packed_by_name = find_suffixed(&of, PACKED_SUFFIX) == stored;
    bool is_nvfp4 = is_of_type(stored, "U8") && (is_packed_by_name || find_suffixed(&of, "_scale"));
    FR_TRY(scales_check_beside(table, files, weight, error));
    if (!is_fp8 && !is_nvfp4) {
        return FR_OK;
    }
    if (!tensor_may_be_packed(owner) || owner->transposed) {
        return FR_FAIL(error, FR_UNSUPPORTED,
                       "the tensor %s is stored as %s, but this weight must be F32, F16 or BF16",
                       stored->name, stored->type_name);
    }
    return is_fp8 ? attach_fp8(&of, error) : attach_nvfp4(&of, is_packed_by_name, error);
}

fr_status scales_check_type(const tensor *wanted, const stored_tensor *stored, fr_error *error) {
    if (!wanted->scales.kind || wanted->scales.kind == SCALES_OF_UNITS) {
        const char *name = wanted->type == FRK_NVFP4 && !wanted->scales.kind ? "U8" : "F8_E4M3";
        return is_of_type(stored, name)
                   ? FR_OK
                   : FR_FAIL(error, FR_BAD_FILE,
                             "the tensor %s is %s, but the model keeps it in %s, for which it must "
                             "be %s",
                             stored->name, stored->type_name, format_name(wanted->type), name);
    }
    if ((!stored->type || frk_is_packed(stored->type)) && !is_of_type(stored, "F8_E8M0")) {
        return FR_FAIL(error, FR_UNSUPPORTED,
                       "the tensor %s is %s, but scales must be F32, F16, BF16 or F8_E8M0",
                       stored->name, stored->type_name);
    }
    /* A row of scales and a column of them differ only in a dimension of 1. */
    block_shape grid = grid_of(stored, wanted->stacked && !wanted->pieces);
    return grid.rows == wanted->rows && grid.columns == wanted->columns
               ? FR_OK
               : FR_FAIL(error, FR_BAD_FILE, "the tensor %s has %d by %d scales, not %d by %d",
                         stored->name, grid.rows, grid.columns, wanted->rows, wanted->columns);
}

static float stored_scale(const stored_tensor *stored, size_t index) {
    if (!stored->type) {
        uint8_t exponent = (uint8_t)stored->data[index];
        return exponent == UINT8_MAX ? NAN : ldexpf(1, exponent - 127);
    }
    float scale;
    frk_decode_row(stored->type, stored->data + index * frk_type_size(stored->type), 1, 0, 1,
                   &scale);
    return scale;
}

void scales_spread(const tensor *scales, const stored_tensor *stored, size_t matrix, float *to) {
    const weight_scales *of = &scales->scales;
    int32_t count = frk_factor_count(scales->type, of->columns);
    for (int32_t row = 0; row < of->rows; row++) {
        size_t grid_row = matrix * (size_t)scales->rows + (size_t)(row / of->block.rows);
        for (int32_t i = 0; i < count; i++) {
            size_t column = (size_t)(i * FRK_FP8_BLOCK_COLUMNS / of->block.columns);
            float scale = stored_scale(stored, grid_row * (size_t)scales->columns + column);
            *to++ = of->kind == SCALES_DIVISORS ? 1 / scale : scale;
        }
    }
}
