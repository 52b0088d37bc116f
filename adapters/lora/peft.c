#include "lora.h"

#include <ferrule/kit/peft.h>
#include <ferrule/plugin.h>
#include <stdlib.h>

#define PREFIX "base_model.model"

static void refuse_config(fr_graph *g, const fr_error *cause) {
    fr_refuse(g, cause->status, "adapter_config.json: %s", cause->message);
}

static fr_peft_value value_of(fr_graph *g, const char *key) {
    fr_peft_value value = {fr_config_kind_of(g, key)};
    if (value.kind == FR_CONFIG_BOOL) {
        value.number = fr_config_bool_or(g, key, 0);
    } else if (value.kind == FR_CONFIG_NUMBER) {
        value.number = fr_config_real(g, key);
    } else if (value.kind == FR_CONFIG_STRING) {
        value.text = fr_config_string(g, key);
    } else if (value.kind > FR_CONFIG_STRING) {
        value.number = fr_config_length(g, key);
    }
    return value;
}

static void check_options(fr_graph *g) {
    if (fr_config_has(g, "last_context_token")) {
        fr_refuse(
            g, FR_UNSUPPORTED,
            "it is a Shadow Residual adapter, which `ferrule compose` must build into a model");
    }
    const char *key;
    for (int32_t i = 0; (key = fr_config_key(g, NULL, i)); i++) {
        fr_error cause;
        if (fr_peft_check_option(key, value_of(g, key), &cause) != FR_OK) {
            refuse_config(g, &cause);
        }
    }
}

static fr_peft_value read_option(void *graph, const char *option, int32_t index) {
    char item[64];
    (void)snprintf(item, sizeof item, "%s.%d", option, index);
    return value_of(graph, index == FR_PEFT_WHOLE ? option : item);
}

static void check_module(fr_graph *g, const char *module) {
    fr_error cause;
    if (fr_peft_check_targeted((fr_peft_config){read_option, g}, module, &cause) != FR_OK) {
        refuse_config(g, &cause);
    }
    /* PEFT would put it in the place of the model's weight, and it may have been trained. */
    if (fr_has_weight(g, "base_layer.weight")) {
        fr_refuse(g, FR_UNSUPPORTED,
                  "%s.base_layer.weight would replace a weight of the base model; if training left "
                  "that weight alone, save the adapter with save_embedding_layers=False",
                  module);
    }
}

/* Writes the path of the setting that applies to a module: the first of the patterns that matches
 * it, or else the general one. */
static void find_setting(fr_graph *g, const char *module, const char *patterns, const char *general,
                         char path[2 * FR_PEFT_MAX_PATTERN]) {
    const char *key = NULL;
    int32_t matches = 0;
    for (int32_t i = 0;
         !matches && fr_config_has(g, patterns) && (key = fr_config_key(g, patterns, i)); i++) {
        fr_error cause;
        if (fr_peft_key_matches(key, module, &matches, &cause) != FR_OK) {
            refuse_config(g, &cause);
        }
    }
    (void)snprintf(path, 2 * (size_t)FR_PEFT_MAX_PATTERN, "%s%s%s", matches ? patterns : general,
                   matches ? "." : "", matches ? key : "");
}

static void attach_to(fr_graph *g, const fr_transform_target *target, const fr_product *product) {
    char path[2 * FR_PEFT_MAX_PATTERN];
    find_setting(g, product->name, "rank_pattern", "r", path);
    int32_t rank = fr_config_size_or(g, path, FR_PEFT_DEFAULT);
    find_setting(g, product->name, "alpha_pattern", "lora_alpha", path);
    double alpha = fr_config_real_or(g, path, FR_PEFT_DEFAULT);
    fr_delta delta = {FR_SIZED(fr_delta), product->site, 1, .rank = rank};
    delta.scale = (float)fr_peft_scale(alpha, rank, fr_config_bool_or(g, "use_rslora", 0));
    delta.down = fr_matrix(g, "lora_A.weight", rank, product->inputs);
    delta.up = fr_matrix(g, "lora_B.weight", product->outputs, rank);
    target->attach(g, &delta);
}

static void read_invocation(fr_graph *g, const fr_transform_target *target) {
    const char *list = "alora_invocation_tokens";
    int32_t count = fr_config_has(g, list) ? fr_config_length(g, list) : 0;
    if (count == 0) {
        return;
    }
    int32_t *tokens = malloc((size_t)count * sizeof *tokens);
    if (!tokens) {
        fr_refuse(g, FR_OUT_OF_MEMORY, "out of host memory");
        return;
    }
    for (int32_t i = 0; i < count; i++) {
        char key[64];
        (void)snprintf(key, sizeof key, "%s.%d", list, i);
        tokens[i] = (int32_t)fr_config_integer(g, key, 0, INT32_MAX);
    }
    target->set_invocation(g, tokens, count);
    free(tokens);
}

void attach_peft(fr_graph *g, const fr_transform_target *target) {
    check_options(g);
    read_invocation(g, target);
    for (int32_t i = 0; i < target->product_count && fr_ok(g); i++) {
        fr_enter(g, PREFIX ".%s", target->products[i].name);
        if (fr_has_weight(g, "lora_A.weight") || fr_has_weight(g, "lora_B.weight")) {
            check_module(g, target->products[i].name);
            attach_to(g, target, &target->products[i]);
        }
        fr_leave(g);
    }
    /* What the model leaves out, such as a vision tower, cannot change its result. */
    for (const char *const *unused = target->ignored; *unused; unused++) {
        char pattern[2 * FR_MAX_NAME];
        (void)snprintf(pattern, sizeof pattern, PREFIX ".%s", *unused);
        fr_ignore(g, pattern);
    }
}
