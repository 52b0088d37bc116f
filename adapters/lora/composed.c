#include "lora.h"

#include <ferrule/kit/deltas.h>
#include <stdbool.h>
#include <string.h>

/* A layer's products, and the modules that hold their deltas. Joined modules have a pair of tensors
 * for each slice. */
static const struct place {
    const char *product;
    const char *module;
    const char *suffix;
    bool feeds_cache;
} places[] = {
    {"self_attn.q_proj", "self_attn.qkv_proj", "_slices.0"},
    {"self_attn.k_proj", "self_attn.qkv_proj", "_slices.1", true},
    {"self_attn.v_proj", "self_attn.qkv_proj", "_slices.2", true},
    {"self_attn.o_proj", "self_attn.o_proj", ""},
    {"mlp.gate_proj", "shared_mlp.input_linear", "_slices.0"},
    {"mlp.up_proj", "shared_mlp.input_linear", "_slices.1"},
    {"mlp.down_proj", "shared_mlp.output_linear", ""},
};

static void attach_at(fr_graph *g, const fr_transform_target *target, fr_product product,
                      const struct place *place) {
    int layer = (int)strlen(product.name) - (int)strlen(place->product);
    if (layer < 1 || product.name[layer - 1] != '.' ||
        strcmp(product.name + layer, place->product) != 0 ||
        !fr_find(g, "%.*s%s.base_layer", layer, product.name, place->module).id) {
        return;
    }
    if (place->feeds_cache && fr_config_bool_or(g, "dual_stream", false)) {
        /* Only the base stream writes the cache. */
        char pattern[FR_MAX_NAME];
        (void)snprintf(pattern, sizeof pattern, "%.*s%s.lora_?%s", layer, product.name,
                       place->module, place->suffix);
        fr_ignore(g, pattern);
        return;
    }
    fr_enter(g, "%.*s%s", layer, product.name, place->module);
    fr_kit_attach_stacked(g, target, product,
                          (fr_kit_stacked_deltas){place->suffix,
                                                  fr_config_size_or(g, "max_lora_rank", 8),
                                                  "adapter_ranks"});
    fr_leave(g);
}

void attach_composed(fr_graph *g, const fr_transform_target *target) {
    if (fr_config_length(g, "adapter_ranks") != target->adapter_count) {
        fr_refuse(g, FR_BAD_FILE, "config.json: adapter_ranks must have %d entries",
                  target->adapter_count);
    }
    for (int32_t i = 0; i < target->product_count; i++) {
        for (size_t p = 0; p < sizeof places / sizeof places[0]; p++) {
            attach_at(g, target, target->products[i], &places[p]);
        }
    }
}
