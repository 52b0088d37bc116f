#include "switch.h"

#include <ferrule/plugin.h>
#include <stdlib.h>
#include <string.h>

/* Upstream routes with two attention heads, and counts their caches among the layers. */
enum { SWITCH_HEADS = 2, MAX_ADAPTERS = 1024 };

typedef struct key_text {
    char text[64];
} key_text;

static key_text item(const char *list, int32_t index) {
    key_text key;
    (void)snprintf(key.text, sizeof key.text, "%s.%d", list, index);
    return key;
}

static int32_t count_adapters(fr_graph *g) {
    const char *key = "num_adapters";
    return fr_config_integer_or(g, key, 0, MAX_ADAPTERS, 0);
}

static bool lists(fr_graph *g, const char *list, const char *wanted) {
    for (int32_t i = 0; fr_config_has(g, list) && i < fr_config_length(g, list); i++) {
        if (strcmp(fr_config_string(g, item(list, i).text), wanted) == 0) {
            return true;
        }
    }
    return false;
}

static const char *superseded_format(fr_graph *g) {
    if (fr_config_bool_or(g, "unfused_qkv", false) ||
        lists(g, "architectures", "SRSwitchForCausalLM")) {
        return "the unfused Shadow Residual layout";
    }
    if (count_adapters(g) == 0) {
        return NULL;
    }
    if (!fr_config_has(g, "adapter_substitute_token_ids")) {
        return "format F0 (hidden control tokens, and no adapter_substitute_token_ids)";
    }
    const char *implied = fr_config_has(g, "ms_code_m") ? "multi" : "single";
    const char *type = fr_config_string_or(g, "switch_type", implied);
    if (strcmp(type, "multi") != 0 && strcmp(type, "single") != 0) {
        fr_refuse(g, FR_UNSUPPORTED, "config.json: the switch_type \"%s\" is not supported", type);
    }
    return strcmp(type, "single") == 0 ? "format F1 (the single switch)" : NULL;
}

static void require_lora_entries(fr_graph *g, const char *list, const char *member) {
    for (int32_t i = 0; fr_config_has(g, list) && i < fr_config_length(g, list); i++) {
        char key[80];
        (void)snprintf(key, sizeof key, "%s%s", item(list, i).text, member);
        if (strcmp(fr_config_string(g, key), "lora") != 0) {
            fr_refuse(g, FR_UNSUPPORTED, "config.json: %s is \"%s\"; only \"lora\" is supported",
                      key, fr_config_string(g, key));
        }
    }
}

static void check_format(fr_graph *g) {
    const char *superseded = superseded_format(g);
    if (superseded) {
        fr_refuse(g, FR_UNSUPPORTED,
                  "this Granite Switch checkpoint has %s, which format F2 has superseded. Download "
                  "the model's latest revision, or compose it again from its base and adapters, "
                  "with `ferrule compose` or granite-switch 0.1.1",
                  superseded);
    }
    if (fr_config_has(g, "architectures") && fr_config_length(g, "architectures") > 0 &&
        !lists(g, "architectures", "GraniteSwitchForCausalLM")) {
        fr_refuse(g, FR_UNSUPPORTED, "config.json: architectures lacks GraniteSwitchForCausalLM");
    }
    if (fr_config_bool_or(g, "qk_norm", false) || fr_config_has(g, "sliding_window")) {
        fr_refuse(g, FR_UNSUPPORTED, "config.json: qk_norm and sliding_window are not supported");
    }
    require_lora_entries(g, "streams", ".type");
    require_lora_entries(g, "adapter_kinds", "");
}

/* One for each adapter, after one that returns to the base if the checkpoint has that. */
static int32_t count_control_tokens(fr_graph *g, int32_t adapters) {
    int32_t count = fr_config_length(g, "adapter_token_ids");
    if ((count != adapters && count != adapters + 1) ||
        fr_config_length(g, "adapter_substitute_token_ids") != count) {
        fr_refuse(g, FR_BAD_FILE,
                  "config.json: adapter_token_ids and adapter_substitute_token_ids must both have "
                  "%d entries, or both %d",
                  adapters, adapters + 1);
    }
    return fr_ok(g) ? count : adapters;
}

static int32_t token_in(fr_graph *g, const char *list, int32_t index) {
    return (int32_t)fr_config_integer(g, item(list, index).text, 0,
                                      fr_config_size(g, "vocab_size") - 1);
}

static void add_adapters(fr_graph *g, int32_t adapters) {
    int32_t first_token = count_control_tokens(g, adapters) - adapters;
    bool named = fr_config_has(g, "adapter_names");
    for (int32_t i = 0; i < adapters && fr_ok(g); i++) {
        key_text unnamed = item("adapter", i + 1);
        fr_declare_adapter(
            g, named ? fr_config_string(g, item("adapter_names", i).text) : unnamed.text,
            token_in(g, "adapter_token_ids", first_token + i));
    }
    fr_request_transform(g, "lora");
    if (fr_config_bool_or(g, "dual_stream", false)) {
        fr_request_transform(g, "shadow-residual");
    } else if (fr_config_has(g, "cross_stream_rank")) {
        fr_refuse(g, FR_BAD_FILE, "config.json has a cross_stream_rank, but no dual_stream");
    }
}

int32_t switch_declare(fr_graph *g) {
    check_format(g);
    int32_t adapters = count_adapters(g);
    int32_t heads = adapters ? SWITCH_HEADS : 0;
    int32_t layers =
        (int32_t)fr_config_integer(g, "num_hidden_layers", heads + 1, INT32_MAX) - heads;
    if (adapters) {
        add_adapters(g, adapters);
    }
    char beyond[64];
    (void)snprintf(beyond, sizeof beyond, "model.layers.%d.input_layernorm.weight", layers);
    if (fr_has_weight(g, beyond)) {
        fr_refuse(g, FR_BAD_FILE, "num_hidden_layers implies %d layers, but the checkpoint has %s",
                  layers, beyond);
    }
    fr_ignore(g, "model.switch.*");
    fr_ignore(g, "model.adapter_token_ids");
    return layers;
}

fr_value switch_linear(fr_graph *g, fr_value x, const char *name, const char *group,
                       int64_t outputs, bool biased) {
    const char *targets = "lora_target_modules";
    if (fr_config_has(g, targets) ? !lists(g, targets, group) : count_adapters(g) == 0) {
        return fr_linear(g, x, name, outputs, biased);
    }
    char wrapped[FR_MAX_NAME];
    (void)snprintf(wrapped, sizeof wrapped, "%s.base_layer", name);
    return fr_name(g, fr_linear(g, x, wrapped, outputs, biased), name);
}

typedef struct control_token {
    int32_t id;
    int32_t substitute;
    int32_t adapter;
} control_token;

typedef struct control_table {
    bool caches_only_the_base;
    size_t count;
    control_token tokens[]; /* in order of id */
} control_table;

static int by_id(const void *left, const void *right) {
    return ((const control_token *)left)->id - ((const control_token *)right)->id;
}

/* The carry is the adapter that is switched on. */
static fr_routed_token route(const void *data, uint64_t carry, int32_t token) {
    const control_table *table = data;
    const control_token *control =
        bsearch(&(control_token){token}, table->tokens, table->count, sizeof *control, by_id);
    if (!control) {
        return (fr_routed_token){carry, token, (int32_t)carry, token};
    }
    return (fr_routed_token){(uint64_t)control->adapter, control->substitute, control->adapter,
                             table->caches_only_the_base ? control->substitute : token};
}

void switch_router(fr_graph *g, fr_token_router *router) {
    int32_t adapters = count_adapters(g);
    if (adapters == 0) {
        return;
    }
    int32_t count = count_control_tokens(g, adapters);
    control_table *table = malloc(sizeof *table + (size_t)count * sizeof(control_token));
    if (!table) {
        fr_refuse(g, FR_OUT_OF_MEMORY, "out of host memory");
        return;
    }
    router->route = route;
    router->data = table;
    router->release = free;
    table->caches_only_the_base = fr_config_bool_or(g, "dual_stream", false);
    table->count = (size_t)count;
    for (int32_t i = 0; i < count; i++) {
        table->tokens[i] = (control_token){token_in(g, "adapter_token_ids", i),
                                           token_in(g, "adapter_substitute_token_ids", i),
                                           i + 1 + adapters - count};
    }
    qsort(table->tokens, table->count, sizeof(control_token), by_id);
    for (int32_t i = 1; i < count; i++) {
        if (table->tokens[i].id == table->tokens[i - 1].id) {
            fr_refuse(g, FR_BAD_FILE, "config.json: adapter_token_ids has %d twice",
                      table->tokens[i].id);
        }
    }
}
