#include "endings.h"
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

/* The options that may have an entry for each module. */
enum { RANKS, ALPHAS, TARGETS, EXCLUSIONS, LISTING_COUNT };
static const char *const listing_names[LISTING_COUNT] = {"rank_pattern", "alpha_pattern",
                                                         "target_modules", "exclude_modules"};

typedef struct reader {
    fr_graph *g;
    endings listings[LISTING_COUNT]; /* each searched for the module at hand */
} reader;

static fr_kit_peft_value item_of(fr_graph *g, const char *list, int32_t index) {
    char item[64];
    (void)snprintf(item, sizeof item, "%s.%d", list, index);
    return value_of(g, item);
}

/* Of a map's keys, or a list's strings. */
static void read_listing(fr_graph *g, const char *option, endings *listing) {
    fr_kit_peft_value whole = value_of(g, option);
    int32_t count = whole.kind > FR_CONFIG_STRING ? (int32_t)whole.number : 0;
    bool has_room = endings_reserve(listing, count);
    for (int32_t i = 0; i < count && has_room; i++) {
        const char *text =
            whole.kind == FR_CONFIG_MAP ? fr_config_key(g, option, i) : item_of(g, option, i).text;
        has_room = !text || endings_add(listing, text);
    }
    if (!has_room) {
        fr_refuse(g, FR_OUT_OF_MEMORY, "out of host memory");
    }
}

/* A list of modules shows only the items that can name the one at hand. */
static fr_kit_peft_value read_option(void *data, const char *option, int32_t index) {
    const reader *self = data;
    for (int i = TARGETS; i <= EXCLUSIONS; i++) {
        const endings *listing = &self->listings[i];
        if (strcmp(option, listing_names[i]) == 0 &&
            fr_config_kind_of(self->g, option) == FR_CONFIG_LIST) {
            return index == FR_KIT_PEFT_WHOLE
                       ? (fr_kit_peft_value){FR_CONFIG_LIST, listing->found_count}
                       : (fr_kit_peft_value){FR_CONFIG_STRING, 0, listing->found[index].pattern};
        }
    }
    return index == FR_KIT_PEFT_WHOLE ? value_of(self->g, option) : item_of(self->g, option, index);
}

static void check_module(reader *self, const char *module) {
    fr_graph *g = self->g;
    fr_error cause;
    if (fr_kit_peft_check_targeted((fr_kit_peft_config){read_option, self}, module, &cause) !=
        FR_OK) {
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

/* Writes the path of the value that applies to a module: that of the first key of the map that
 * matches it, or else the general one. */
static void find_value(const reader *self, const char *module, int map, const char *general,
                       char path[2 * FR_KIT_MAX_PATTERN]) {
    const endings *keys = &self->listings[map];
    const char *key = NULL;
    int32_t matches = 0;
    for (int32_t i = 0; !matches && i < keys->found_count; i++) {
        fr_error cause;
        key = keys->found[i].pattern;
        if (fr_kit_peft_key_matches(key, module, &matches, &cause) != FR_OK) {
            refuse_config(self->g, &cause);
        }
    }
    (void)snprintf(path, 2 * (size_t)FR_KIT_MAX_PATTERN, "%s%s%s",
                   matches ? listing_names[map] : general, matches ? "." : "", matches ? key : "");
}

static void attach_to(reader *self, const fr_transform_target *target, const fr_product *product) {
    fr_graph *g = self->g;
    for (int i = 0; i < LISTING_COUNT; i++) {
        endings_search(&self->listings[i], product->name);
    }
    check_module(self, product->name);
    char path[2 * FR_KIT_MAX_PATTERN];
    find_value(self, product->name, RANKS, "r", path);
    int32_t rank = fr_config_size_or(g, path, FR_KIT_PEFT_DEFAULT);
    find_value(self, product->name, ALPHAS, "lora_alpha", path);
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
    reader self = {g};
    for (int i = 0; i < LISTING_COUNT; i++) {
        read_listing(g, listing_names[i], &self.listings[i]);
    }
    for (int32_t i = 0; i < target->product_count && fr_ok(g); i++) {
        fr_enter(g, PREFIX ".%s", target->products[i].name);
        if (fr_has_weight(g, "lora_A.weight") || fr_has_weight(g, "lora_B.weight")) {
            attach_to(&self, target, &target->products[i]);
        }
        fr_leave(g);
    }
    for (int i = 0; i < LISTING_COUNT; i++) {
        endings_free(&self.listings[i]);
    }
    /* What the model leaves out, such as a vision tower, cannot change its result. */
    for (const char *const *unused = target->ignored; *unused; unused++) {
        char pattern[2 * FR_MAX_NAME];
        (void)snprintf(pattern, sizeof pattern, PREFIX ".%s", *unused);
        fr_ignore(g, pattern);
    }
}
