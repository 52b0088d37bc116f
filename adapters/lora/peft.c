#include "lora.h"

#include <ferrule/kit/peft.h>
#include <ferrule/plugin.h>
#include <stdbool.h>
#include <stdlib.h>

#define PREFIX "base_model.model"

static void refuse_config(fr_graph *g, const fr_error *cause) {
    fr_refuse(g, cause->status, "adapter_config.json: %s", cause->message);
}

static fr_kit_peft_value value_of(fr_graph *g, const char *key) {
    fr_kit_peft_value value = {fr_config_kind_of(g, key)};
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
        if (fr_kit_peft_check_option(key, value_of(g, key), &cause) != FR_OK) {
            refuse_config(g, &cause);
        }
    }
}

static fr_kit_peft_value read_option(void *graph, const char *option, int32_t index) {
    char item[64];
    (void)snprintf(item, sizeof item, "%s.%d", option, index);
    return value_of(graph, index == FR_KIT_PEFT_WHOLE ? option : item);
}

static void check_module(fr_graph *g, const char *module) {
    fr_error cause;
    if (fr_kit_peft_check_targeted((fr_kit_peft_config){read_option, g}, module, &cause) != FR_OK) {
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

/* A setting that may differ between modules, by the keys of a map. */
typedef struct setting {
    const char *general;
    const char *map;
    int32_t count;
    struct pattern {
        const char *key;
        size_t plain_length; /* 0 for a regular expression */
    } * patterns;
} setting;

static setting read_setting(fr_graph *g, const char *general, const char *map) {
    setting result = {general, map};
    int32_t count =
        fr_config_has(g, map) && fr_config_key(g, map, 0) ? fr_config_length(g, map) : 0;
    result.patterns = calloc((size_t)count + 1, sizeof *result.patterns);
    if (!result.patterns) {
        fr_refuse(g, FR_OUT_OF_MEMORY, "out of host memory");
    }
    for (; result.patterns && result.count < count; result.count++) {
        const char *key = fr_config_key(g, map, result.count);
        size_t length = strspn(key, FR_KIT_PEFT_WORD ".");
        result.patterns[result.count] = (struct pattern){key, key[length] ? 0 : length};
    }
    return result;
}

/* A config can have a plain key for each module, so most pairs have to be told apart at a glance.
 */
static bool may_match(struct pattern pattern, const char *module, size_t length) {
    for (size_t back = 1; back <= pattern.plain_length; back++) {
        char wanted = pattern.key[pattern.plain_length - back];
        if (back > length || (wanted != '.' && wanted != module[length - back])) {
            return false;
        }
    }
    return true;
}

/* Writes the path of the value that applies to a module: that of the first pattern that matches it,
 * or else the general one. */
static void find_value(fr_graph *g, const char *module, const setting *from,
                       char path[2 * FR_KIT_PEFT_MAX_PATTERN]) {
    size_t length = strlen(module);
    const char *key = NULL;
    int32_t matches = 0;
    for (int32_t i = 0; !matches && i < from->count; i++) {
        fr_error cause;
        key = from->patterns[i].key;
        if (may_match(from->patterns[i], module, length) &&
            fr_kit_peft_key_matches(key, module, &matches, &cause) != FR_OK) {
            refuse_config(g, &cause);
        }
    }
    (void)snprintf(path, 2 * (size_t)FR_KIT_PEFT_MAX_PATTERN, "%s%s%s",
                   matches ? from->map : from->general, matches ? "." : "", matches ? key : "");
}

static void attach_to(fr_graph *g, const fr_transform_target *target, const fr_product *product,
                      const setting *ranks, const setting *alphas) {
    char path[2 * FR_KIT_PEFT_MAX_PATTERN];
    find_value(g, product->name, ranks, path);
    int32_t rank = fr_config_size_or(g, path, FR_KIT_PEFT_DEFAULT);
    find_value(g, product->name, alphas, path);
    double alpha = fr_config_real_or(g, path, FR_KIT_PEFT_DEFAULT);
    fr_delta delta = {FR_SIZED(fr_delta), product->site, 1, .rank = rank};
    delta.scale = (float)fr_kit_peft_scale(alpha, rank, fr_config_bool_or(g, "use_rslora", 0));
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
    setting ranks = read_setting(g, "r", "rank_pattern");
    setting alphas = read_setting(g, "lora_alpha", "alpha_pattern");
    for (int32_t i = 0; i < target->product_count && fr_ok(g); i++) {
        fr_enter(g, PREFIX ".%s", target->products[i].name);
        if (fr_has_weight(g, "lora_A.weight") || fr_has_weight(g, "lora_B.weight")) {
            check_module(g, target->products[i].name);
            attach_to(g, target, &target->products[i], &ranks, &alphas);
        }
        fr_leave(g);
    }
    free(ranks.patterns);
    free(alphas.patterns);
    /* What the model leaves out, such as a vision tower, cannot change its result. */
    for (const char *const *unused = target->ignored; *unused; unused++) {
        char pattern[2 * FR_MAX_NAME];
        (void)snprintf(pattern, sizeof pattern, PREFIX ".%s", *unused);
        fr_ignore(g, pattern);
    }
}
