#include "compose/adapter.h"

#include "hub/files.h"
#include "input.h"
#include "terminal.h"

#include <ferrule/ext/transform.h>
#include <ferrule/kit/peft.h>
#include <stdlib.h>

enum { MAX_NAME = 200, MAX_MODULE = 128 };

const char *const adapter_kind_names[SHADOW + 1] = {"lora", "alora", "sr"};

/* A name becomes a folder's name, and the text between "<|" and "|>". */
static fr_status read_operand(adapter *self, const char *operand, fr_error *error) {
    const char *equals = path_exists(operand) ? NULL : strchr(operand, '=');
    self->folder = equals ? equals + 1 : operand;
    self->name =
        equals ? allocated(strndup(operand, (size_t)(equals - operand))) : last_part(operand);
    if (!path_exists(self->folder)) {
        return FR_FAIL(error, FR_NOT_FOUND, "%s: no such folder", self->folder);
    }
    bool good = is_inner_path(self->name) && strlen(self->name) <= MAX_NAME;
    for (const unsigned char *byte = (unsigned char *)self->name; *byte; byte++) {
        good = good && *byte >= ' ' && !strchr("/|\x7f", *byte);
    }
    return good ? FR_OK
                : FR_FAIL(error, FR_INVALID_ARGUMENT,
                          "\"%.300s\" cannot name an adapter: write NAME=DIR, with a name of 1 to "
                          "%d bytes that is not . or .. and has no /, | or control character",
                          self->name, MAX_NAME);
}

static fr_kit_peft_value peft_value(json_object *value) {
    switch (json_object_get_type(value)) {
    case json_type_null:
        return (fr_kit_peft_value){FR_CONFIG_NULL};
    case json_type_boolean:
        return (fr_kit_peft_value){FR_CONFIG_BOOL, json_object_get_boolean(value)};
    case json_type_string:
        return (fr_kit_peft_value){FR_CONFIG_STRING, 0, json_object_get_string(value)};
    case json_type_array:
        return (fr_kit_peft_value){FR_CONFIG_LIST, (double)tree_length(value)};
    case json_type_object:
        return (fr_kit_peft_value){FR_CONFIG_MAP, json_object_object_length(value)};
    default:
        return (fr_kit_peft_value){FR_CONFIG_NUMBER, json_object_get_double(value)};
    }
}

static fr_status check_options(const adapter *self, fr_error *error) {
    json_object_iter option;
    json_object_object_foreachC(self->config, option) {
        if (!fr_kit_peft_among(option.key, " last_context_token last_context_token_id ")) {
            FR_TRY(fr_kit_peft_check_option(option.key, peft_value(option.val), error));
        }
    }
    return FR_OK;
}

/* Leaves the value as it is unless a key of the pattern matches the module. */
static fr_status apply_pattern(const adapter *self, const char *option, const char *module,
                               int32_t (*is_valid)(fr_kit_peft_value), double *value,
                               fr_error *error) {
    json_object *pattern = tree_get(self->config, option);
    if (!pattern) {
        return FR_OK;
    }
    json_object_iter entry;
    json_object_object_foreachC(pattern, entry) {
        int32_t matches = 0;
        FR_TRY(located(fr_kit_peft_key_matches(entry.key, module, &matches, error), option, error));
        if (!is_valid(peft_value(entry.val))) {
            return FR_FAIL(error, FR_BAD_FILE, "%s has a bad value for \"%s\"", option, entry.key);
        }
        if (matches) {
            *value = json_object_get_double(entry.val);
            break;
        }
    }
    return FR_OK;
}

/* PEFT matches such a key with nothing, and granite-switch with every layer. */
static fr_status check_cross_alpha(const adapter *self, fr_error *error) {
    json_object *pattern = tree_get(self->config, "alpha_pattern");
    if (!pattern) {
        return FR_OK;
    }
    json_object_iter entry;
    json_object_object_foreachC(pattern, entry) {
        if (strstr(entry.key, "base_model.") == entry.key && strstr(entry.key, ".cross_stream")) {
            return FR_FAIL(error, FR_UNSUPPORTED,
                           "alpha_pattern: \"%s\" is ambiguous; write \"cross_stream\" for every "
                           "layer, or \"layers.N.cross_stream\" for one",
                           entry.key);
        }
    }
    return FR_OK;
}

static fr_kit_peft_value read_option(void *config, const char *option, int32_t index) {
    json_object *value = tree_get(config, option);
    return peft_value(index == FR_KIT_PEFT_WHOLE ? value
                                                 : json_object_array_get_idx(value, (size_t)index));
}

static double number_or_default(const adapter *self, const char *key) {
    return tree_get(self->config, key) ? tree_real(self->config, key) : FR_KIT_PEFT_DEFAULT;
}

static stored *take_matrix(const adapter *self, const char *module, char matrix) {
    char name[2 * MAX_MODULE];
    (void)snprintf(name, sizeof name, "base_model.model.%s.lora_%c.weight", module, matrix);
    stored *tensor = store_find(&self->weights, name);
    if (tensor) {
        tensor->taken = true;
    }
    return tensor;
}

static fr_status read_update(adapter *self, const projection *place, int64_t layer, site where,
                             fr_error *error) {
    char module[MAX_MODULE];
    (void)snprintf(module, sizeof module, "model.layers.%d.%s", (int)layer, place->module);
    const stored *a = take_matrix(self, module, 'A');
    const stored *b = take_matrix(self, module, 'B');
    if (!a || !b) {
        return a || b ? FR_FAIL(error, FR_BAD_FILE, "%s has no lora_%c", module, a ? 'B' : 'A')
                      : FR_OK;
    }
    /* A Shadow Residual need not record the rank of its cross stream. */
    double rank = where == CROSS ? fmax(1, (double)a->shape.axes[0]) : number_or_default(self, "r");
    double alpha = number_or_default(self, "lora_alpha");
    fr_kit_peft_config config = {read_option, self->config};
    FR_TRY(where == CROSS ? FR_OK : fr_kit_peft_check_targeted(config, module, error));
    FR_TRY(apply_pattern(self, "rank_pattern", module, fr_kit_peft_is_rank, &rank, error));
    FR_TRY(apply_pattern(self, "alpha_pattern", module, fr_kit_peft_is_alpha, &alpha, error));
    if (rank > FR_MAX_RANK) {
        return FR_FAIL(error, FR_UNSUPPORTED, "%s has the rank %.0f, but Ferrule loads at most %d",
                       module, rank, FR_MAX_RANK);
    }
    update found = {a, b, (int32_t)rank};
    FR_TRY(stored_expect(a, (shape){{found.rank, place->inputs}}, error));
    FR_TRY(stored_expect(b, (shape){{place->module_outputs, found.rank}}, error));
    found.scale =
        (float)fr_kit_peft_scale(alpha, found.rank, tree_bool(self->config, "use_rslora"));
    self->updates[layer][where] = found;
    self->ranks[where] = found.rank > self->ranks[where] ? found.rank : self->ranks[where];
    self->rank = where != CROSS && found.rank > self->rank ? found.rank : self->rank;
    return FR_OK;
}

static fr_status read_updates(adapter *self, const base_model *base, fr_error *error) {
    self->rank = 1;
    self->updates = allocated(calloc((size_t)base->layers, sizeof *self->updates));
    for (int64_t layer = 0; layer < base->layers; layer++) {
        for (site where = 0; where < SITE_COUNT; where++) {
            if (base->sites[where].module) {
                FR_TRY(read_update(self, &base->sites[where], layer, where, error));
            }
        }
    }
    for (size_t i = 0; i < self->weights.count; i++) {
        if (!self->weights.tensors[i].taken) {
            return FR_FAIL(error, FR_UNSUPPORTED,
                           "%s has no place: only the attention and dense MLP of this base's %d "
                           "layers take lora_A and lora_B",
                           self->weights.tensors[i].name, (int)base->layers);
        }
    }
    return FR_OK;
}

static fr_status read_kind(adapter *self, fr_error *error) {
    bool invoked = tree_length(tree_get(self->config, "alora_invocation_tokens"));
    bool anchored = *tree_text(self->config, "last_context_token");
    const char *fault = NULL;
    self->kind = self->ranks[CROSS] ? SHADOW : invoked ? ACTIVATED : LORA;
    if (self->kind != SHADOW) {
        fault = anchored ? "with last_context_token needs cross_stream tensors" : NULL;
    } else if (invoked || !anchored) {
        fault = "needs last_context_token, and no alora_invocation_tokens";
    } else if (self->ranks[KEY] || self->ranks[VALUE]) {
        fault = "reads the base's keys and values, so it cannot adapt k_proj or v_proj";
    }
    return fault ? FR_FAIL(error, FR_UNSUPPORTED, "a Shadow Residual adapter %s", fault)
                 : check_cross_alpha(self, error);
}

fr_status adapter_open(adapter *self, const char *operand, const base_model *base,
                       fr_error *error) {
    FR_TRY(read_operand(self, operand, error));
    FR_TRY(read_map(self->folder, "adapter_config.json", &self->config, error));
    FR_TRY(located(check_options(self, error), self->folder, error));
    FR_TRY(store_open(&self->weights, self->folder, "adapter_model", error));
    FR_TRY(located(read_updates(self, base, error), self->folder, error));
    return located(read_kind(self, error), self->folder, error);
}

void adapter_close(adapter *self) {
    free(self->name);
    free(self->updates);
    json_object_put(self->config);
    store_close(&self->weights);
}
