/* SmolLM3, in which some layers have no RoPE. This plugin labels those, which makes them a cache
 * group of their own, and overrides how that group is cached and scheduled. `ferrule inspect` shows
 * the result. The model needs no override: the values here are only an illustration. */
#include <ferrule/ext/metadata.h>
#include <ferrule/kit/blocks.h>
#include <ferrule/kit/rope.h>
#include <ferrule/plugin.h>
#include <stdbool.h>

#define UNROTATED "unrotated"

/* Called for each group. A field that it leaves zero keeps what the runtime derived. */
static void override_group(fr_graph *g, const fr_group_info *group, fr_group_override *changes) {
    (void)g;
    if (strcmp(group->label, UNROTATED) == 0) {
        changes->block_size = 64;
        changes->cache_dtype = FR_FLOAT32;
        changes->split_tokens = 64;
        changes->heads_per_task = 1;
        changes->graph_capture = FR_CAPTURE_UNIFORM_DECODE;
    }
}

/* The key's name is the wrong way round: 1 marks a layer that has RoPE. */
static bool has_rope(fr_graph *g, int32_t layer) {
    if (!fr_config_has(g, "no_rope_layers")) {
        return (layer + 1) % fr_config_size_or(g, "no_rope_layer_interval", 4) != 0;
    }
    char key[32];
    (void)snprintf(key, sizeof key, "no_rope_layers.%d", layer);
    return fr_config_integer(g, key, 0, 1);
}

static void refuse_other_variants(fr_graph *g) {
    static const char *const keys[] = {"use_sliding_window", "attention_bias", "mlp_bias"};
    for (size_t i = 0; i < sizeof keys / sizeof keys[0]; i++) {
        if (fr_config_bool_or(g, keys[i], false)) {
            fr_refuse(g, FR_UNSUPPORTED, "config.json: %s is not supported", keys[i]);
        }
    }
}

static void build(fr_graph *g, const void *data) {
    (void)data;
    refuse_other_variants(g);
    int32_t vocabulary = fr_config_size(g, "vocab_size");
    int32_t hidden = fr_config_size(g, "hidden_size");
    int32_t heads = fr_config_size(g, "num_attention_heads");
    int32_t head_size = fr_config_size_or(g, "head_dim", hidden / heads);
    float epsilon = (float)fr_config_real(g, "rms_norm_eps");
    fr_kit_mlp mlp = {.width = fr_config_size(g, "intermediate_size"),
                      .activation = fr_kit_read_activation(g, "hidden_act", "silu")};
    fr_kit_rope rope = fr_kit_read_rope(g, head_size);
    fr_set_context(g, rope.context);

    fr_kit_attention rotated = {.desc = {.head_size = head_size},
                                .heads = heads,
                                .kv_heads = fr_config_size(g, "num_key_value_heads")};
    fr_kit_attention unrotated = rotated;
    rotated.rope = rope.desc;
    unrotated.desc.label = UNROTATED;

    fr_value table = fr_matrix(g, "model.embed_tokens.weight", vocabulary, hidden);
    fr_value x = fr_embed(g, table, FR_BY_TOKEN);
    for (int32_t i = 0; i < fr_config_size(g, "num_hidden_layers") && fr_ok(g); i++) {
        const fr_kit_attention *attention = has_rope(g, i) ? &rotated : &unrotated;
        fr_enter(g, "model.layers.%d", i);
        fr_value h = fr_rms_norm(g, x, "input_layernorm", hidden, epsilon);
        x = fr_add(g, x, fr_kit_self_attention(g, h, "self_attn", attention));
        h = fr_rms_norm(g, x, "post_attention_layernorm", hidden, epsilon);
        x = fr_add(g, x, fr_kit_gated_mlp(g, h, "mlp", &mlp));
        fr_leave(g);
    }
    x = fr_rms_norm(g, x, "model.norm", hidden, epsilon);
    fr_set_logits(g, fr_kit_head(g, x, table, vocabulary, true));
}

static void register_all(fr_registry *registry) {
    fr_add_architecture(registry, (fr_architecture){.model_type = "smollm3",
                                                    .class_name = "SmolLM3ForCausalLM",
                                                    .build = build});
    /* Required, so that a runtime without the hook refuses the plugin and does not ignore it. */
    static const fr_metadata_hook hook = {FR_SIZED(fr_metadata_hook),
                                          .override_group = override_group};
    fr_add_hook(registry, "smollm3", FR_METADATA_HOOK, &hook, FR_REQUIRED);
}

FR_PLUGIN("smollm3", "1.0", register_all)
