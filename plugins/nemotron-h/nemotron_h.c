/* Nemotron-H. Each layer is one mixer: Mamba-2, attention, an MLP or experts.
 *
 * It has no positional embedding. Some configs carry rope_theta all the same, and nothing reads it.
 * Likewise time_step_min is for initialising; only time_step_limit bounds a step. */
#include "gguf.h"

#include <ferrule/ext/taps.h>
#include <ferrule/kit/blocks.h>
#include <ferrule/kit/mamba2.h>
#include <ferrule/plugin.h>
#include <stdbool.h>

typedef enum layer_kind { MAMBA = 'M', ATTENTION = '*', MLP = '-', EXPERTS = 'E' } layer_kind;

static const char list_key[] = "layers_block_type";
static const char pattern_key[] = "hybrid_override_pattern";

/* Where a config has both spellings of a key, the first wins, as in the reference. */
static const char *either(fr_graph *g, const char *key, const char *other) {
    return fr_config_has(g, key) ? key : other;
}

static int32_t count_layers(fr_graph *g) {
    bool listed = fr_config_has(g, list_key);
    size_t count =
        listed ? (size_t)fr_config_length(g, list_key) : strlen(fr_config_string(g, pattern_key));
    if (count == 0 || count != (size_t)fr_config_size_or(g, "num_hidden_layers", (int32_t)count)) {
        fr_refuse(g, FR_BAD_FILE,
                  "config.json: %s has %zu layers, which is none or not num_hidden_layers",
                  listed ? list_key : pattern_key, count);
    }
    return (int32_t)count;
}

static layer_kind kind_of_layer(fr_graph *g, int32_t layer) {
    static const struct {
        const char *name;
        layer_kind kind;
    } known[] = {{"mamba", MAMBA},
                 {"linear_attention", MAMBA},
                 {"attention", ATTENTION},
                 {"full_attention", ATTENTION},
                 {"mlp", MLP},
                 {"moe", EXPERTS}};
    bool listed = fr_config_has(g, list_key);
    char key[48];
    (void)snprintf(key, sizeof key, "%s.%d", list_key, layer);
    const char *name = listed ? fr_config_string(g, key) : fr_config_string(g, pattern_key) + layer;
    for (size_t i = 0; i < sizeof known / sizeof known[0]; i++) {
        if (listed ? strcmp(name, known[i].name) == 0 : *name == (char)known[i].kind) {
            return known[i].kind;
        }
    }
    fr_refuse(g, FR_UNSUPPORTED,
              "config.json: %s has the layer kind \"%.*s\", which is not supported",
              listed ? list_key : pattern_key, listed || (*name & 0x80) ? 64 : 1, name);
    return MLP;
}

static fr_value mamba(fr_graph *g, fr_value x, float epsilon) {
    if (fr_kit_read_activation(g, "mamba_hidden_act", "silu") != FR_SILU) {
        fr_refuse(g, FR_UNSUPPORTED, "config.json: mamba_hidden_act must be silu");
    }
    const char *groups = either(g, "mamba_n_groups", either(g, "n_groups", "mamba_num_groups"));
    fr_kit_mamba2 block = {
        .desc = {.heads = fr_config_size_or(g, "mamba_num_heads", 128),
                 .head_size = fr_config_size_or(g, "mamba_head_dim", 64),
                 .state_size =
                     fr_config_size_or(g, either(g, "ssm_state_size", "mamba_state_dim"), 128),
                 .groups = fr_config_size_or(g, groups, 8),
                 .norm_per_group = true,
                 .epsilon = epsilon},
        .taps = fr_config_size_or(g, either(g, "mamba_d_conv", "conv_kernel"), 4),
        .convolution_bias =
            fr_config_bool_or(g, either(g, "mamba_conv_bias", "use_conv_bias"), true),
        .projection_bias = fr_config_bool_or(g, "use_bias", false)};
    fr_kit_read_step_limits(g, either(g, "mamba_dt_limit", "time_step_limit"), &block.desc);
    return fr_kit_mamba2_mixer(g, x, "mixer", &block);
}

static fr_value attention(fr_graph *g, fr_value x) {
    if (fr_config_has(g, "sliding_window")) {
        fr_refuse(g, FR_UNSUPPORTED, "config.json: sliding_window is not supported");
    }
    if (!fr_config_bool_or(g, "is_causal", true)) {
        fr_refuse(g, FR_UNSUPPORTED, "config.json: is_causal is false, which is not supported");
    }
    const char *kv_key = "num_key_value_heads";
    int32_t heads = fr_config_size_or(g, "num_attention_heads", 32);
    bool biased = fr_config_bool_or(g, "attention_bias", false);
    fr_kit_attention block = {.desc = {.head_size = fr_config_size_or(
                                           g, either(g, "head_dim", "attention_head_dim"), 128)},
                              .heads = heads,
                              .kv_heads = fr_config_kind_of(g, kv_key) == FR_CONFIG_NULL
                                              ? heads
                                              : fr_config_size_or(g, kv_key, 8),
                              .input_bias = biased,
                              .output_bias = biased};
    return fr_kit_self_attention(g, x, "mixer", &block);
}

static fr_kit_mlp mlp_of_width(fr_graph *g, int32_t width) {
    return (fr_kit_mlp){.width = width,
                        .activation = fr_kit_read_activation(g, "mlp_hidden_act", "relu2"),
                        .bias = fr_config_bool_or(g, "mlp_bias", false)};
}

/* The width may be a list: of one for all, or of one for each MLP. */
static fr_value mlp(fr_graph *g, fr_value x, int32_t ordinal) {
    char key[48] = "intermediate_size";
    if (fr_config_kind_of(g, key) == FR_CONFIG_LIST) {
        int32_t index = fr_config_length(g, key) == 1 ? 0 : ordinal;
        (void)snprintf(key, sizeof key, "intermediate_size.%d", index);
    }
    fr_kit_mlp block = mlp_of_width(g, fr_config_size(g, key));
    return fr_kit_plain_mlp(g, x, "mixer", &block);
}

static fr_value routed_experts(fr_graph *g, fr_value x, fr_value routing, int32_t count,
                               const fr_kit_mlp *block) {
    fr_enter(g, "experts");
    bool apart = fr_has_weight(g, "0.up_proj.weight");
    int32_t hidden = fr_width(g, x);
    fr_experts_desc desc = {.activation = block->activation};
    desc.up = fr_stack(g, apart ? "*.up_proj.weight" : "up_proj", count, block->width, hidden);
    desc.down =
        fr_stack(g, apart ? "*.down_proj.weight" : "down_proj", count, hidden, block->width);
    fr_alias(g, desc.up, apart ? "up_proj" : "*.up_proj.weight");
    fr_alias(g, desc.down, apart ? "down_proj" : "*.down_proj.weight");
    fr_value y = fr_experts(g, x, routing, desc);
    fr_leave(g);
    return y;
}

/* Latent experts work at a narrower width. The router and the shared expert see the whole. */
static fr_value add_experts(fr_graph *g, fr_value residual, fr_value x) {
    int32_t count = fr_config_size_or(g, either(g, "num_local_experts", "n_routed_experts"), 8);
    int32_t latent = fr_config_size_or(g, "moe_latent_size", 0);
    fr_kit_mlp block = mlp_of_width(g, fr_config_size_or(g, "moe_intermediate_size", 7688));
    fr_route_desc rule = fr_kit_read_sigmoid_routing(
        g, (fr_route_desc){
               .chosen = 2, .renormalise = true, .factor = 1, .groups = 1, .kept_groups = 1});
    if (fr_config_size_or(g, "n_shared_experts", 1) != 1) {
        fr_refuse(g, FR_UNSUPPORTED, "config.json: n_shared_experts must be 1");
    }
    fr_enter(g, "mixer");
    fr_value routing = fr_kit_sigmoid_router(g, x, "gate", count, rule);
    fr_value y = latent ? fr_linear(g, x, "fc1_latent_proj", latent, block.bias) : x;
    y = routed_experts(g, y, routing, count, &block);
    y = latent ? fr_linear(g, y, "fc2_latent_proj", fr_width(g, x), block.bias) : y;
    residual = fr_add(g, residual, y);
    block.width = fr_config_size_or(g, "moe_shared_expert_intermediate_size", 7688);
    residual = fr_add(g, residual, fr_kit_plain_mlp(g, x, "shared_experts", &block));
    fr_leave(g);
    return residual;
}

static void build(fr_graph *g, const void *data) {
    (void)data;
    int32_t vocabulary = fr_config_size(g, "vocab_size");
    int32_t hidden = fr_config_size(g, "hidden_size");
    int32_t layers = count_layers(g);
    float epsilon = (float)fr_config_real_or(g, "layer_norm_epsilon", 1e-5);
    fr_set_context(g, fr_config_size_or(g, "max_position_embeddings", 4096));
    fr_stored_prefix(g, "model.", "backbone.");

    fr_value table = fr_matrix(g, "model.embeddings.weight", vocabulary, hidden);
    fr_value x = fr_embed(g, table, FR_BY_TOKEN);
    for (int32_t i = 0, mlps = 0; i < layers && fr_ok(g); i++) {
        layer_kind kind = kind_of_layer(g, i);
        fr_enter(g, "model.layers.%d", i);
        fr_value h = fr_rms_norm(g, fr_name(g, x, "input"), "norm", hidden, epsilon);
        if (kind == EXPERTS) {
            x = add_experts(g, x, h);
        } else if (kind == MLP) {
            x = fr_add(g, x, mlp(g, h, mlps++));
        } else {
            x = fr_add(g, x, kind == MAMBA ? mamba(g, h, epsilon) : attention(g, h));
        }
        fr_leave(g);
    }
    x = fr_rms_norm(g, fr_name(g, x, "model.norm.input"), "model.norm_f", hidden, epsilon);
    fr_set_logits(g, fr_kit_head(g, x, table, vocabulary, false));
    fr_ignore(g, "mtp.*");
}

static void register_all(fr_registry *registry) {
    static const fr_taps_hook taps = {FR_SIZED(fr_taps_hook), .layer_input = fr_kit_layer_input};
    fr_add_architecture(registry, (fr_architecture){.model_type = "nemotron_h",
                                                    .class_name = "NemotronHForCausalLM",
                                                    .build = build});
    fr_add_hook(registry, NULL, FR_TAPS_HOOK, &taps, FR_OPTIONAL);
    gguf_register(registry);
}

FR_PLUGIN("nemotron-h", FERRULE_VERSION, register_all)
