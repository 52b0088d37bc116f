#include "layer.h"

#include <ferrule/kit/blocks.h>
#include <math.h>

fr_value gemma_norm(fr_graph *g, const settings *s, fr_value x, const char *name, int32_t size) {
    fr_enter(g, "%s", name);
    fr_value y = fr_norm(g, x,
                         (fr_norm_desc){.size = size,
                                        .epsilon = s->epsilon,
                                        .gain = fr_vector(g, "weight", size),
                                        .gain_offset = s->family->generation < 4 ? 1 : 0});
    fr_leave(g);
    return y;
}

static fr_value stream_norm(fr_graph *g, const settings *s, fr_value x, const char *name) {
    return gemma_norm(g, s, x, name, s->hidden);
}

static fr_value head_norm(fr_graph *g, const settings *s, fr_value x, const char *name,
                          int32_t head_size) {
    return s->family->generation > 2 ? gemma_norm(g, s, x, name, head_size) : x;
}

static fr_value attend_and_store(fr_graph *g, const settings *s, const layer_shape *shape,
                                 fr_value x, fr_value q, fr_rope_desc rope) {
    int64_t width = (int64_t)shape->kv_heads * shape->head_size;
    fr_value k = fr_linear(g, x, "k_proj", width, s->attention_bias);
    /* A second product with k_proj fuses with the first, where a second use of its result cannot.
     */
    fr_value v =
        fr_linear(g, x, shape->values_from_keys ? "k_proj" : "v_proj", width, s->attention_bias);
    k = fr_rope(g, head_norm(g, s, k, "k_norm", shape->head_size), rope);
    if (s->family->generation == 4) {
        v = fr_norm(g, v, (fr_norm_desc){.size = shape->head_size, .epsilon = s->epsilon});
    }
    if (s->bidirectional) {
        return fr_bidirectional_attention(g, q, k, v,
                                          (fr_bidirectional_desc){.head_size = shape->head_size,
                                                                  .window = shape->window,
                                                                  .scale = s->score_scale});
    }
    return fr_attention(g, q, k, v,
                        (fr_attention_desc){.head_size = shape->head_size,
                                            .window = shape->window,
                                            .scale = s->score_scale,
                                            .soft_cap = s->score_cap});
}

static fr_value attend_to_shared(fr_graph *g, fr_value q, fr_value source) {
    if (!source.id) {
        fr_refuse(g, FR_BAD_FILE,
                  "config.json: num_kv_shared_layers leaves no layer of this type with a cache");
    }
    return fr_shared_attention(g, q, source);
}

static fr_value attention(fr_graph *g, const settings *s, const layer_shape *shape, fr_value x,
                          layer_history *history) {
    fr_rope_desc *rope = &history->rope[shape->type];
    fr_value *source = &history->attention[shape->type];
    if (rope->head_size != shape->head_size) {
        *rope = read_rope(g, s, shape);
    }
    fr_enter(g, "self_attn");
    fr_value q = fr_linear(g, x, "q_proj", (int64_t)s->heads * shape->head_size, s->attention_bias);
    q = fr_rope(g, head_norm(g, s, q, "q_norm", shape->head_size), *rope);
    if (!shape->shares_cache) {
        *source = attend_and_store(g, s, shape, x, q, *rope);
    }
    fr_value mixed = shape->shares_cache ? attend_to_shared(g, q, *source) : *source;
    fr_value y = fr_linear(g, mixed, "o_proj", s->hidden, s->attention_bias);
    fr_leave(g);
    return y;
}

static fr_value routing(fr_graph *g, const settings *s, fr_value x) {
    fr_enter(g, "router");
    fr_value h = fr_norm(g, x,
                         (fr_norm_desc){.epsilon = s->epsilon,
                                        .gain = fr_vector(g, "scale", s->hidden),
                                        .gain_factor = 1 / sqrtf((float)s->hidden)});
    fr_value scores = fr_linear(g, h, "proj", s->experts, false);
    fr_value chosen =
        fr_route(g, scores,
                 (fr_route_desc){.chosen = s->chosen_experts,
                                 .renormalise = true,
                                 .expert_scales = fr_vector(g, "per_expert_scale", s->experts)});
    fr_name(g, chosen, "routing");
    fr_leave(g);
    return chosen;
}

/* The experts run beside the dense MLP, and each has its own norms. */
static fr_value feed_forward(fr_graph *g, const settings *s, const layer_shape *shape, fr_value x) {
    fr_kit_mlp mlp = {shape->mlp_width, s->activation};
    fr_value dense =
        fr_kit_gated_mlp(g, stream_norm(g, s, x, "pre_feedforward_layernorm"), "mlp", &mlp);
    if (!s->experts) {
        return dense;
    }
    dense = stream_norm(g, s, dense, "post_feedforward_layernorm_1");
    fr_kit_experts experts = {s->experts, s->expert_width, s->activation};
    fr_value chosen = routing(g, s, x);
    fr_value h = stream_norm(g, s, x, "pre_feedforward_layernorm_2");
    h = fr_kit_gated_experts(g, h, chosen, "experts", &experts);
    return fr_add(g, dense, stream_norm(g, s, h, "post_feedforward_layernorm_2"));
}

static fr_value gated_embedding(fr_graph *g, const settings *s, fr_value x, fr_value embedding) {
    fr_value gate = fr_linear(g, x, "per_layer_input_gate", s->per_layer_width, false);
    fr_value gated = fr_multiply(g, fr_unary(g, s->activation, gate, 0), embedding);
    return fr_linear(g, gated, "per_layer_projection", s->hidden, false);
}

fr_value gemma_layer(fr_graph *g, const settings *s, int32_t layer, fr_value x, fr_value embedding,
                     layer_history *history) {
    layer_shape shape = read_layer_shape(g, s, layer);
    if (shape.shares_cache) {
        char unused[FR_MAX_NAME];
        (void)snprintf(unused, sizeof unused, "model.layers.%d.self_attn.[kv]_*", layer);
        fr_ignore(g, unused);
    }
    fr_value h = attention(g, s, &shape, stream_norm(g, s, x, "input_layernorm"), history);
    x = fr_add(g, x, stream_norm(g, s, h, "post_attention_layernorm"));
    h = feed_forward(g, s, &shape, x);
    x = fr_add(g, x, stream_norm(g, s, h, "post_feedforward_layernorm"));
    if (embedding.id) {
        h = gated_embedding(g, s, x, embedding);
        x = fr_add(g, x, stream_norm(g, s, h, "post_per_layer_input_norm"));
    }
    return s->family->generation == 4 ? fr_multiply(g, x, fr_vector(g, "layer_scalar", 1)) : x;
}
