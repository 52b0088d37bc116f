/* Granite decoders, dense, with experts and with Mamba-2 layers, and the decoder of Granite Switch.
 */
#include "audio.h"
#include "gguf.h"
#include "switch.h"

#include <ferrule/ext/taps.h>
#include <ferrule/kit/blocks.h>
#include <ferrule/kit/mamba2.h>
#include <ferrule/kit/rope.h>
#include <ferrule/plugin.h>

typedef enum family_kind { DENSE, EXPERTS, EXPERTS_AND_SHARED, HYBRID, SWITCH } family_kind;

typedef struct family {
    const char *model_type;
    const char *class_name;
    family_kind kind;
} family;

static const family families[] = {
    {"granite", "GraniteForCausalLM", DENSE},
    {"granitemoe", "GraniteMoeForCausalLM", EXPERTS},
    {"granitemoeshared", "GraniteMoeSharedForCausalLM", EXPERTS_AND_SHARED},
    {"granitemoehybrid", "GraniteMoeHybridForCausalLM", HYBRID},
    {SWITCH_MODEL_TYPE, NULL, SWITCH}, /* it checks the class itself, to explain the old ones */
};

typedef struct decoder {
    family_kind kind;
    int32_t hidden;
    float epsilon;
    float residual_factor;
    fr_kit_attention attention;
    fr_kit_mlp mlp; /* its width is 0 if there is none */
    fr_kit_experts experts;
    int32_t chosen_experts;
} decoder;

static int32_t count_or(fr_graph *g, const char *key, int32_t fallback) {
    return fr_config_integer_or(g, key, 0, INT32_MAX, fallback);
}

static float multiplier(fr_graph *g, const char *key) {
    float value = (float)fr_config_real_or(g, key, 1);
    if (!(value > 0) || isinf(value)) {
        fr_refuse(g, FR_BAD_FILE, "config.json: %s must be positive, not %g", key, (double)value);
    }
    return value;
}

static bool has_rope(fr_graph *g, family_kind kind) {
    const char *key = "position_embedding_type";
    if (kind != HYBRID && (kind != SWITCH || fr_config_kind_of(g, key) == FR_CONFIG_ABSENT)) {
        return true;
    }
    return strcmp(fr_config_string_or(g, key, ""), "rope") == 0;
}

static fr_kit_attention read_attention(fr_graph *g, family_kind kind, int32_t hidden) {
    int32_t heads = fr_config_size(g, "num_attention_heads");
    int32_t head_size = fr_config_size_or(g, "head_dim", hidden / heads);
    bool biased = fr_config_bool_or(g, "attention_bias", false);
    fr_kit_rope rope = {.context = fr_config_size(g, "max_position_embeddings")};
    if (has_rope(g, kind)) {
        rope = fr_kit_read_rope(g, head_size);
        if (2 * fr_width(g, rope.desc.frequencies) != head_size) {
            fr_refuse(g, FR_UNSUPPORTED, "config.json: Granite has no partial_rotary_factor");
        }
    }
    if (!fr_config_bool_or(g, "is_causal", true)) {
        fr_refuse(g, FR_UNSUPPORTED, "config.json: is_causal is false, which is not supported");
    }
    fr_set_context(g, rope.context);
    return (fr_kit_attention){
        .desc = {.head_size = head_size, .scale = multiplier(g, "attention_multiplier")},
        .rope = rope.desc,
        .heads = heads,
        .kv_heads = fr_config_size_or(g, "num_key_value_heads", heads),
        .input_bias = biased,
        .output_bias = biased,
    };
}

static int32_t read_mlp_width(fr_graph *g, family_kind kind, const fr_kit_experts *experts) {
    const char *key = "shared_intermediate_size";
    switch (kind) {
    case DENSE:
        return experts->width;
    case EXPERTS:
        return 0;
    case EXPERTS_AND_SHARED:
        return count_or(g, key, 0);
    case HYBRID:
        return count_or(g, key, 1024);
    default:
        return count_or(g, key, experts->count ? 0 : experts->width);
    }
}

static decoder read_decoder(fr_graph *g, family_kind kind) {
    decoder d = {kind, fr_config_size(g, "hidden_size")};
    d.epsilon = (float)fr_config_real_or(g, "rms_norm_eps", 1e-6);
    d.residual_factor = multiplier(g, "residual_multiplier");
    d.attention = read_attention(g, kind, d.hidden);
    d.experts.count = kind == DENSE ? 0 : count_or(g, "num_local_experts", kind == SWITCH ? 0 : 8);
    d.experts.width = fr_config_size(g, "intermediate_size");
    d.experts.activation = d.mlp.activation = fr_kit_read_activation(g, "hidden_act", "silu");
    d.chosen_experts = d.experts.count ? fr_config_size_or(g, "num_experts_per_tok", 2) : 0;
    d.mlp.width = read_mlp_width(g, kind, &d.experts);
    d.mlp.bias = kind == DENSE && fr_config_bool_or(g, "mlp_bias", false);
    if (!d.mlp.width && !d.experts.count) {
        fr_refuse(g, FR_BAD_FILE, "config.json: the layers have neither experts nor an MLP");
    }
    return d;
}

static bool is_recurrent(fr_graph *g, family_kind kind, int32_t layer) {
    char key[32];
    (void)snprintf(key, sizeof key, "layer_types.%d", layer);
    const char *unlisted = kind == HYBRID ? "mamba" : "attention";
    const char *type = fr_config_has(g, "layer_types") && kind == HYBRID
                           ? fr_config_string(g, key)
                           : fr_config_string_or(g, key, unlisted);
    if (kind == HYBRID && (strcmp(type, "mamba") == 0 || strcmp(type, "linear_attention") == 0)) {
        return true;
    }
    if (strcmp(type, "attention") != 0 && strcmp(type, "full_attention") != 0) {
        fr_refuse(g, FR_UNSUPPORTED, "config.json: the layer type \"%s\" is not supported", type);
    }
    return false;
}

static fr_kit_mamba2 read_mamba2(fr_graph *g, const decoder *d) {
    int32_t heads = fr_config_size_or(g, "mamba_n_heads", 128);
    int64_t width = (int64_t)fr_config_size_or(g, "mamba_expand", 2) * d->hidden;
    int32_t head_size = fr_config_kind_of(g, "mamba_d_head") == FR_CONFIG_NUMBER
                            ? fr_config_size(g, "mamba_d_head")
                            : (int32_t)(width / heads % INT32_MAX);
    if ((int64_t)heads * head_size != width) {
        fr_refuse(g, FR_BAD_FILE,
                  "config.json: mamba_n_heads times mamba_d_head is not mamba_expand times "
                  "hidden_size");
    }
    if (d->mlp.activation != FR_SILU) {
        fr_refuse(g, FR_UNSUPPORTED, "config.json: Mamba-2 layers need the hidden_act silu");
    }
    fr_kit_mamba2 block = {.desc = {.heads = heads,
                                    .head_size = head_size,
                                    .state_size = fr_config_size_or(g, "mamba_d_state", 256),
                                    .groups = fr_config_size_or(g, "mamba_n_groups", 1),
                                    .epsilon = d->epsilon},
                           .taps = fr_config_size_or(g, "mamba_d_conv", 4),
                           .convolution_bias = fr_config_bool_or(g, "mamba_conv_bias", true),
                           .projection_bias = fr_config_bool_or(g, "mamba_proj_bias", false)};
    fr_kit_read_step_limits(g, "time_step_limit", &block.desc);
    return block;
}

/* The slices have the names of a plain checkpoint's modules, by which adapters find them. */
static fr_value joined_attention(fr_graph *g, fr_value x, const fr_kit_attention *block) {
    int64_t q_width = (int64_t)block->heads * block->desc.head_size;
    int64_t kv_width = (int64_t)block->kv_heads * block->desc.head_size;
    if (q_width > INT32_MAX || kv_width > INT32_MAX) {
        fr_refuse(g, FR_BAD_FILE, "config.json: there are too many heads");
        return x;
    }
    fr_enter(g, "self_attn");
    fr_value all =
        switch_linear(g, x, "qkv_proj", "qkv_proj", q_width + 2 * kv_width, block->input_bias);
    fr_value q = fr_name(g, fr_slice(g, all, 0, q_width), "q_proj");
    fr_value k = fr_name(g, fr_slice(g, all, q_width, kv_width), "k_proj");
    fr_value v = fr_name(g, fr_slice(g, all, q_width + kv_width, kv_width), "v_proj");
    if (block->rope.frequencies.id) {
        q = fr_rope(g, q, block->rope);
        k = fr_rope(g, k, block->rope);
    }
    fr_value mixed = fr_attention(g, q, k, v, block->desc);
    fr_value y = switch_linear(g, mixed, "o_proj", "o_proj", fr_width(g, x), block->output_bias);
    fr_leave(g);
    return y;
}

static fr_value shared_mlp(fr_graph *g, fr_value x, const fr_kit_mlp *block) {
    fr_value both = switch_linear(g, x, "shared_mlp.input_linear", "shared_input_linear",
                                  2 * (int64_t)block->width, false);
    fr_value gate = fr_name(g, fr_slice(g, both, 0, block->width), "mlp.gate_proj");
    fr_value up = fr_name(g, fr_slice(g, both, block->width, block->width), "mlp.up_proj");
    fr_value gated = fr_multiply(g, fr_unary(g, block->activation, gate, 0), up);
    fr_value y = switch_linear(g, gated, "shared_mlp.output_linear", "shared_output_linear",
                               fr_width(g, x), false);
    return fr_name(g, y, "mlp.down_proj");
}

/* Published checkpoints have the old names, transformers the new, and GGUF splits gate from up. */
static fr_experts_desc stacked_experts(fr_graph *g, const fr_kit_experts *block, int32_t hidden) {
    static const char *const joined[] = {"experts.gate_up_proj", "input_linear.weight"};
    static const char *const down[] = {"experts.down_proj", "output_linear.weight"};
    static const char *const halves[] = {"experts.gate_proj", "experts.up_proj"};
    static const char *const pieces[] = {"experts.*.gate_proj.weight", "experts.*.up_proj.weight"};
    int64_t width = block->width;
    bool is_old = fr_has_weight(g, joined[1]);
    fr_experts_desc desc = {.activation = block->activation};
    if (fr_has_weight(g, halves[0])) {
        fr_value *stacks[] = {&desc.gate, &desc.up};
        for (int i = 0; i < 2; i++) {
            *stacks[i] = fr_stack(g, halves[i], block->count, width, hidden);
            fr_alias(g, *stacks[i], pieces[i]);
            fr_alias_rows(g, *stacks[i], joined[0], 2 * width, i * width);
            fr_alias_rows(g, *stacks[i], joined[1], 2 * width, i * width);
        }
    } else {
        desc.gate_up = fr_stack(g, joined[is_old], block->count, 2 * width, hidden);
        fr_alias(g, desc.gate_up, joined[!is_old]);
        for (int i = 0; i < 2; i++) {
            fr_alias_rows(g, desc.gate_up, halves[i], width, i * width);
            fr_alias_rows(g, desc.gate_up, pieces[i], width, i * width);
        }
    }
    desc.down = fr_stack(g, down[is_old], block->count, hidden, width);
    fr_alias(g, desc.down, down[!is_old]);
    fr_alias(g, desc.down, "experts.*.down_proj.weight");
    return desc;
}

static fr_value experts(fr_graph *g, fr_value x, const decoder *d) {
    const fr_kit_experts *block = &d->experts;
    fr_enter(g, "block_sparse_moe");
    bool has_layer = fr_has_weight(g, "router.layer.weight");
    fr_value scores = fr_linear(g, x, has_layer ? "router.layer" : "router", block->count, false);
    fr_value router =
        fr_matrix(g, has_layer ? "router.layer.weight" : "router.weight", block->count, d->hidden);
    fr_alias(g, router, has_layer ? "router.weight" : "router.layer.weight");
    fr_value routing =
        fr_route(g, scores, (fr_route_desc){.chosen = d->chosen_experts, .renormalise = true});
    fr_value y = fr_has_weight(g, "experts.0.gate_proj.weight")
                     ? fr_kit_gated_experts(g, x, routing, "experts", block)
                     : fr_experts(g, x, routing, stacked_experts(g, block, d->hidden));
    fr_leave(g);
    return y;
}

static fr_value add_branch(fr_graph *g, fr_value x, fr_value branch, const decoder *d) {
    return fr_add(g, x, fr_scale(g, branch, d->residual_factor));
}

static fr_value mix_tokens(fr_graph *g, fr_value x, const decoder *d, int32_t index) {
    if (is_recurrent(g, d->kind, index)) {
        fr_kit_mamba2 block = read_mamba2(g, d);
        return fr_kit_mamba2_mixer(g, x, "mamba", &block);
    }
    return d->kind == SWITCH ? joined_attention(g, x, &d->attention)
                             : fr_kit_self_attention(g, x, "self_attn", &d->attention);
}

static fr_value layer(fr_graph *g, fr_value x, const decoder *d, int32_t index) {
    fr_value h = fr_rms_norm(g, x, "input_layernorm", d->hidden, d->epsilon);
    x = add_branch(g, x, mix_tokens(g, h, d, index), d);
    h = fr_rms_norm(g, x, "post_attention_layernorm", d->hidden, d->epsilon);
    if (d->experts.count) {
        x = add_branch(g, x, experts(g, h, d), d);
    }
    if (d->mlp.width) {
        bool is_split = d->kind == DENSE || fr_has_weight(g, "mlp.gate_proj.weight");
        fr_value mixed =
            is_split ? fr_kit_gated_mlp(g, h, "mlp", &d->mlp) : shared_mlp(g, h, &d->mlp);
        x = add_branch(g, x, mixed, d);
    }
    return x;
}

static void build(fr_graph *g, const void *data) {
    family_kind kind = ((const family *)data)->kind;
    int32_t layers = kind == SWITCH ? switch_declare(g) : fr_config_size(g, "num_hidden_layers");
    int32_t vocabulary = fr_config_size(g, "vocab_size");
    decoder d = read_decoder(g, kind);

    fr_value table = fr_matrix(g, "model.embed_tokens.weight", vocabulary, d.hidden);
    fr_value x = fr_embed(g, table, FR_BY_TOKEN);
    x = fr_scale(g, x, multiplier(g, "embedding_multiplier"));
    for (int32_t i = 0; i < layers && fr_ok(g); i++) {
        fr_enter(g, "model.layers.%d", i);
        x = layer(g, fr_name(g, x, "input"), &d, i);
        fr_leave(g);
    }
    x = fr_rms_norm(g, fr_name(g, x, "model.norm.input"), "model.norm", d.hidden, d.epsilon);
    x = fr_kit_head(g, x, table, vocabulary, false);
    fr_set_logits(g, fr_scale(g, x, 1 / multiplier(g, "logits_scaling")));
    fr_ignore(g, "*.rotary_emb.inv_freq");
}

static void register_all(fr_registry *registry) {
    for (size_t i = 0; i < sizeof families / sizeof families[0]; i++) {
        fr_add_architecture(registry, (fr_architecture){.model_type = families[i].model_type,
                                                        .class_name = families[i].class_name,
                                                        .build = build,
                                                        .data = &families[i]});
    }
    static const fr_taps_hook taps = {FR_SIZED(fr_taps_hook), .layer_input = fr_kit_layer_input};
    static const fr_routing_hook routing = {FR_SIZED(fr_routing_hook), .create = switch_router};
    fr_add_hook(registry, NULL, FR_TAPS_HOOK, &taps, FR_OPTIONAL);
    fr_add_hook(registry, SWITCH_MODEL_TYPE, FR_ROUTING_HOOK, &routing, FR_REQUIRED);
    audio_register(registry, SWITCH_MODEL_TYPE);
    gguf_register(registry);
}

FR_PLUGIN("granite", FERRULE_VERSION, register_all)
