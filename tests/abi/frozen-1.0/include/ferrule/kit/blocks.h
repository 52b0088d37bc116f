/* The attention, MLP and head of a decoder, with Hugging Face's weight names. [build]; faults
 * stick to the graph. */
#ifndef FERRULE_KIT_BLOCKS_H
#define FERRULE_KIT_BLOCKS_H

#include <ferrule/plugin.h>
#include <string.h>

/* The activation that a config key names. */
static inline fr_unary_function fr_kit_read_activation(fr_graph *g, const char *key,
                                                       const char *fallback) {
    static const struct {
        const char *name;
        fr_unary_function function;
    } known[] = {
        {"silu", FR_SILU},          {"swish", FR_SILU},
        {"gelu", FR_GELU},          {"gelu_new", FR_GELU_TANH},
        {"relu", FR_RELU},          {"gelu_pytorch_tanh", FR_GELU_TANH},
        {"relu2", FR_RELU_SQUARED}, {"gelu_fast", FR_GELU_TANH},
    };
    const char *name = fr_config_string_or(g, key, fallback);
    for (size_t i = 0; i < sizeof known / sizeof known[0]; i++) {
        if (strcmp(name, known[i].name) == 0) {
            return known[i].function;
        }
    }
    fr_refuse(g, FR_UNSUPPORTED, "config.json: the activation \"%s\" is not supported", name);
    return FR_IDENTITY;
}

typedef struct fr_kit_attention {
    fr_attention_desc desc;
    fr_rope_desc rope; /* without frequencies, nothing is turned */
    int32_t heads;
    int32_t kv_heads;
    int32_t joined;     /* one qkv_proj instead of q_proj, k_proj and v_proj */
    int32_t input_bias; /* on those */
    int32_t output_bias;
    int32_t head_norms; /* q_norm and k_norm, before RoPE */
    float epsilon;
    int32_t output_width; /* 0 is the input's */
} fr_kit_attention;

static inline fr_value fr_kit_self_attention(fr_graph *g, fr_value x, const char *name,
                                             const fr_kit_attention *block) {
    int32_t head_size = block->desc.head_size;
    int64_t q_width = (int64_t)block->heads * head_size;
    int64_t kv_width = (int64_t)block->kv_heads * head_size;
    fr_value q;
    fr_value k;
    fr_value v;
    fr_enter(g, "%s", name);
    if (block->joined && q_width <= INT32_MAX && kv_width <= INT32_MAX) {
        fr_value all = fr_linear(g, x, "qkv_proj", q_width + 2 * kv_width, block->input_bias);
        q = fr_slice(g, all, 0, q_width);
        k = fr_slice(g, all, q_width, kv_width);
        v = fr_slice(g, all, q_width + kv_width, kv_width);
    } else {
        q = fr_linear(g, x, "q_proj", q_width, block->input_bias);
        k = fr_linear(g, x, "k_proj", kv_width, block->input_bias);
        v = fr_linear(g, x, "v_proj", kv_width, block->input_bias);
    }
    if (block->head_norms) {
        q = fr_rms_norm(g, q, "q_norm", head_size, block->epsilon);
        k = fr_rms_norm(g, k, "k_norm", head_size, block->epsilon);
    }
    if (block->rope.frequencies.id) {
        q = fr_rope(g, q, block->rope);
        k = fr_rope(g, k, block->rope);
    }
    fr_value mixed = fr_attention(g, q, k, v, block->desc);
    fr_value y =
        fr_linear(g, mixed, "o_proj", block->output_width ? block->output_width : fr_width(g, x),
                  block->output_bias);
    fr_leave(g);
    return y;
}

typedef struct fr_kit_mlp {
    int32_t width;
    fr_unary_function activation;
    int32_t joined; /* one gate_up_proj instead of gate_proj and up_proj */
    int32_t bias;
} fr_kit_mlp;

static inline fr_value fr_kit_gated_mlp(fr_graph *g, fr_value x, const char *name,
                                        const fr_kit_mlp *block) {
    fr_value gate;
    fr_value up;
    fr_enter(g, "%s", name);
    if (block->joined) {
        fr_value both = fr_linear(g, x, "gate_up_proj", 2 * (int64_t)block->width, block->bias);
        gate = fr_slice(g, both, 0, block->width);
        up = fr_slice(g, both, block->width, block->width);
    } else {
        gate = fr_linear(g, x, "gate_proj", block->width, block->bias);
        up = fr_linear(g, x, "up_proj", block->width, block->bias);
    }
    fr_value gated = fr_multiply(g, fr_unary(g, block->activation, gate, 0), up);
    fr_value y = fr_linear(g, gated, "down_proj", fr_width(g, x), block->bias);
    fr_leave(g);
    return y;
}

/* down_proj(activation(up_proj x)) */
static inline fr_value fr_kit_plain_mlp(fr_graph *g, fr_value x, const char *name,
                                        const fr_kit_mlp *block) {
    fr_enter(g, "%s", name);
    fr_value up = fr_linear(g, x, "up_proj", block->width, block->bias);
    fr_value y = fr_linear(g, fr_unary(g, block->activation, up, 0), "down_proj", fr_width(g, x),
                           block->bias);
    fr_leave(g);
    return y;
}

/* Routing by sigmoid, from the keys num_experts_per_tok, n_group, topk_group, norm_topk_prob and
 * routed_scaling_factor. `defaults` stands in for those that are absent. */
static inline fr_route_desc fr_kit_read_sigmoid_routing(fr_graph *g, fr_route_desc defaults) {
    fr_route_desc desc = defaults;
    desc.sigmoid = 1;
    desc.chosen = fr_config_size_or(g, "num_experts_per_tok", defaults.chosen);
    desc.groups = fr_config_size_or(g, "n_group", defaults.groups);
    desc.kept_groups = fr_config_size_or(g, "topk_group", defaults.kept_groups);
    desc.renormalise = fr_config_bool_or(g, "norm_topk_prob", defaults.renormalise);
    desc.factor = (float)fr_config_real_or(g, "routed_scaling_factor", (double)defaults.factor);
    if (!(desc.factor > 0)) {
        fr_refuse(g, FR_BAD_FILE, "config.json: routed_scaling_factor must be positive");
    }
    return desc;
}

/* Such a routing, by NAME.weight and NAME.e_score_correction_bias. */
static inline fr_value fr_kit_sigmoid_router(fr_graph *g, fr_value x, const char *name,
                                             int32_t experts, fr_route_desc desc) {
    fr_value scores = fr_linear(g, x, name, experts, 0);
    fr_enter(g, "%s", name);
    desc.choice_bias = fr_vector(g, "e_score_correction_bias", experts);
    fr_value routing = fr_route(g, scores, desc);
    fr_leave(g);
    return routing;
}

typedef struct fr_kit_experts {
    int32_t count;
    int32_t width;
    fr_unary_function activation;
} fr_kit_experts;

/* Gated experts, stored as the stacks gate_up_proj and down_proj, as three stacks, or each as an
 * MLP of its own. */
static inline fr_value fr_kit_gated_experts(fr_graph *g, fr_value x, fr_value routing,
                                            const char *name, const fr_kit_experts *block) {
    static const char *const names[2][3] = {
        {"gate_proj", "up_proj", "down_proj"},
        {"*.gate_proj.weight", "*.up_proj.weight", "*.down_proj.weight"}};
    int32_t hidden = fr_width(g, x);
    fr_experts_desc desc;
    memset(&desc, 0, sizeof desc);
    desc.activation = block->activation;
    fr_enter(g, "%s", name);
    int32_t apart = fr_has_weight(g, "0.gate_proj.weight") != 0;
    if (apart || fr_has_weight(g, "gate_proj")) {
        desc.gate = fr_stack(g, names[apart][0], block->count, block->width, hidden);
        desc.up = fr_stack(g, names[apart][1], block->count, block->width, hidden);
        desc.down = fr_stack(g, names[apart][2], block->count, hidden, block->width);
        fr_alias_rows(g, desc.gate, "gate_up_proj", 2 * (int64_t)block->width, 0);
        fr_alias_rows(g, desc.up, "gate_up_proj", 2 * (int64_t)block->width, block->width);
        fr_alias(g, desc.gate, names[!apart][0]);
        fr_alias(g, desc.up, names[!apart][1]);
        fr_alias(g, desc.down, names[!apart][2]);
    } else {
        desc.gate_up = fr_stack(g, "gate_up_proj", block->count, 2 * (int64_t)block->width, hidden);
        desc.down = fr_stack(g, "down_proj", block->count, hidden, block->width);
        for (int i = 0; i < 2; i++) {
            fr_alias_rows(g, desc.gate_up, names[i][0], block->width, 0);
            fr_alias_rows(g, desc.gate_up, names[i][1], block->width, block->width);
        }
        fr_alias(g, desc.down, "*.down_proj.weight");
    }
    fr_value y = fr_experts(g, x, routing, desc);
    fr_leave(g);
    return y;
}

/* The logits: by lm_head.weight, or by the embedding table if tie_word_embeddings says so. */
static inline fr_value fr_kit_head(fr_graph *g, fr_value x, fr_value table, int32_t vocabulary,
                                   int32_t tied_by_default) {
    if (fr_config_bool_or(g, "tie_word_embeddings", tied_by_default) &&
        fr_tie(g, table, "lm_head.weight")) {
        fr_value no_bias = {0};
        return fr_name(g, fr_matmul(g, x, table, no_bias), "lm_head");
    }
    return fr_linear(g, x, "lm_head", vocabulary, 0);
}

/* For ext/taps.h, in a decoder that names its values model.layers.N.input and model.norm.input. */
static inline fr_value fr_kit_layer_input(fr_graph *g, int32_t layer) {
    fr_value input = fr_find(g, "model.layers.%d.input", layer);
    int32_t follows_last = !input.id && fr_find(g, "model.layers.%d.input", layer - 1).id;
    return follows_last ? fr_find(g, "model.norm.input") : input;
}

#endif
