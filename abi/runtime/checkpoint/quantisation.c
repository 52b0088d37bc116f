#include "checkpoint/quantisation.h"

#include <ferrule/kit/error.h>
#include <stdlib.h>
#include <strings.h>

#define SIDE_FILE "hf_quant_config.json"

typedef struct reading {
    const char *file;
    tensor_table *table;
    bool has_block;
} reading;

static bool is_among(json_object *value, const char *const *words) {
    for (; json_object_is_type(value, json_type_string) && *words; words++) {
        if (strcasecmp(json_object_get_string(value), *words) == 0) {
            return true;
        }
    }
    return false;
}

#define IS(value, ...) is_among(value, (const char *const[]){__VA_ARGS__, NULL})

static fr_status refuse(const reading *r, const char *key, json_object *value, fr_error *error) {
    return FR_FAIL(error, FR_UNSUPPORTED,
                   "%s quantises with %s %.200s, which is not supported; FP8 and NVFP4 are",
                   r->file, key, json_text(value));
}

static int64_t integer_at(json_object *section, const char *path) {
    int64_t value;
    return json_as_integer(json_find(section, path), &value) ? value : 0;
}

static fr_status set_block(reading *r, int64_t rows, int64_t columns, fr_error *error) {
    block_shape *block = &r->table->fp8_block;
    if (rows < 1 || rows > INT32_MAX || columns < 1 || columns > INT32_MAX ||
        columns % FRK_FP8_BLOCK_COLUMNS != 0 ||
        (r->has_block && (block->rows != rows || block->columns != columns))) {
        return FR_FAIL(error, FR_UNSUPPORTED,
                       "%s has FP8 blocks of %lld by %lld; all must have one shape, with a "
                       "multiple of %d columns",
                       r->file, (long long)rows, (long long)columns, FRK_FP8_BLOCK_COLUMNS);
    }
    *block = (block_shape){(int32_t)rows, (int32_t)columns};
    r->has_block = true;
    return FR_OK;
}

static fr_status read_block(reading *r, json_object *pair, fr_error *error) {
    return pair ? set_block(r, integer_at(pair, "0"), integer_at(pair, "1"), error) : FR_OK;
}

static bool has_entries(json_object *value) {
    return json_object_is_type(value, json_type_object) && json_object_object_length(value) > 0;
}

static fr_status read_scheme(reading *r, json_object *weights, fr_error *error) {
    int64_t bits = integer_at(weights, "num_bits");
    int64_t group = integer_at(weights, "group_size");
    if (!IS(json_find(weights, "type"), "float") || (bits != 8 && (bits != 4 || group != 16))) {
        return refuse(r, "the weights", weights, error);
    }
    return bits == 8 && group > 0 ? set_block(r, 1, group, error)
                                  : read_block(r, json_find(weights, "block_structure"), error);
}

static fr_status read_compressed_tensors(reading *r, json_object *section, fr_error *error) {
    json_object *transforms = json_find(section, "transform_config");
    json_object *sparsity = json_find(section, "sparsity_config.format");
    if (has_entries(transforms)) {
        return refuse(r, "the transform_config", transforms, error);
    }
    if (sparsity && !IS(sparsity, "dense")) {
        return refuse(r, "the sparsity format", sparsity, error);
    }
    json_object *groups = json_find(section, "config_groups");
    if (has_entries(groups)) {
        json_object_iter group;
        json_object_object_foreachC(groups, group) {
            json_object *weights = json_find(group.val, "weights");
            FR_TRY(weights ? read_scheme(r, weights, error) : FR_OK);
        }
    }
    return FR_OK;
}

static fr_status read_modelopt(reading *r, json_object *section, fr_error *error) {
    json_object *algorithm = json_find(section, "quant_algo");
    if (algorithm && !IS(algorithm, "FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "NVFP4",
                         "W4A16_NVFP4", "MIXED_PRECISION")) {
        return refuse(r, "the quant_algo", algorithm, error);
    }
    json_object *layers = json_find(section, "quantized_layers");
    if (has_entries(layers)) {
        json_object_iter layer;
        json_object_object_foreachC(layers, layer) {
            FR_TRY(read_modelopt(r, layer.val, error));
        }
    }
    return FR_OK;
}

static fr_status read_section(reading *r, json_object *section, fr_error *error) {
    json_object *method = json_find(section, "quant_method");
    if (IS(method, "fp8")) {
        return read_block(r, json_find(section, "weight_block_size"), error);
    }
    if (IS(method, "compressed-tensors")) {
        return read_compressed_tensors(r, section, error);
    }
    return IS(method, "modelopt", "modelopt_fp8", "modelopt_fp4", "modelopt_mixed") ||
                   (!method && json_find(section, "quant_algo"))
               ? read_modelopt(r, section, error)
               : refuse(r, "the method", method, error);
}

static fr_status ignore_other_scales(tensor_table *table, fr_error *error) {
    static const char *const patterns[] = {
        "*[._]input_scale", "*.input_global_scale", "*[._]activation_scale", "*.output_scale",
        "*.[qkv]_scale",    "*.kv_scale",           "*.prob_scale",          "*_zero_point",
    };
    for (size_t i = 0; i < COUNT_OF(patterns); i++) {
        char *copy = strdup(patterns[i]);
        if (!copy || !ARRAY_PUSH(&table->ignored_patterns, copy)) {
            free(copy);
            return FR_FAIL_MEMORY(error);
        }
    }
    return FR_OK;
}

/* ModelOpt's older exports say nothing in config.json. */
static fr_status read_side_file(reading *r, const char *folder, bool *has_file, fr_error *error) {
    json_object *document;
    r->file = SIDE_FILE;
    FR_TRY(json_read(folder, SIDE_FILE, JSON_OPTIONAL, &document, error));
    *has_file = document != NULL;
    json_object *inner = json_find(document, "quantization");
    fr_status status = read_modelopt(r, inner ? inner : document, error);
    json_object_put(document);
    return status;
}

static json_object *quantisation_section(json_object *config) {
    json_object *section = json_find(config, "quantization_config");
    return section ? section : json_find(config, "text_config.quantization_config");
}

fr_status quantisation_read(const char *folder, json_object *config, tensor_table *table,
                            fr_error *error) {
    table->fp8_block = (block_shape){FRK_FP8_BLOCK_COLUMNS, FRK_FP8_BLOCK_COLUMNS};
    reading r = {"config.json", table};
    json_object *section = quantisation_section(config);
    FR_TRY(section ? read_section(&r, section, error) : FR_OK);
    bool has_file;
    FR_TRY(read_side_file(&r, folder, &has_file, error));
    return section || has_file ? ignore_other_scales(table, error) : FR_OK;
}

fr_status quantisation_check(const char *folder, const tensor_table *loaded, fr_error *error) {
    json_object *config;
    FR_TRY(json_read(folder, "config.json", JSON_OPTIONAL, &config, error));
    tensor_table other = {0};
    fr_status status = quantisation_read(folder, config, &other, error);
    block_shape ours = loaded->fp8_block;
    block_shape theirs = other.fp8_block;
    if (status == FR_OK && quantisation_section(config) && ours.rows &&
        (ours.rows != theirs.rows || ours.columns != theirs.columns)) {
        status = FR_FAIL(error, FR_UNSUPPORTED,
                         "config.json has FP8 blocks of %d by %d, but the model's are %d by %d",
                         theirs.rows, theirs.columns, ours.rows, ours.columns);
    }
    tensor_table_release(&other);
    json_object_put(config);
    return status;
}

fr_status quantisation_is_declared(const char *folder, json_object *config, bool *is_declared,
                                   fr_error *error) {
    *is_declared = quantisation_section(config) != NULL;
    return *is_declared ? FR_OK : folder_has_file(folder, SIDE_FILE, is_declared, error);
}
