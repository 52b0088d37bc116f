/* The architecture "starter": so far a decoder like Llama. `build` computes nothing. It describes
 * the forward pass, which Ferrule compiles for the CPU and for CUDA. No call returns an error: the
 * first fault sticks to the graph, and fails the load with its cause. */
#include <ferrule/ext/taps.h>
#include <ferrule/kit/blocks.h>
#include <ferrule/kit/rope.h>
#include <ferrule/plugin.h>
#include <stdbool.h>

typedef struct settings {
    int32_t hidden;
    float epsilon;
    fr_kit_attention attention;
    fr_kit_mlp mlp;
} settings;

/* Read each key that changes the result, or turn it down with fr_refuse. */
static settings read_settings(fr_graph *g) {
    int32_t hidden = fr_config_size(g, "hidden_size");
    int32_t heads = fr_config_size(g, "num_attention_heads");
    int32_t head_size = fr_config_size_or(g, "head_dim", hidden / heads);
    fr_kit_rope rope = fr_kit_read_rope(g, head_size);
    fr_set_context(g, rope.context);
    return (settings){
        .hidden = hidden,
        .epsilon = (float)fr_config_real(g, "rms_norm_eps"),
        .attention = {.desc = {.head_size = head_size},
                      .rope = rope.desc,
                      .heads = heads,
                      .kv_heads = fr_config_size_or(g, "num_key_value_heads", heads)},
        .mlp = {.width = fr_config_size(g, "intermediate_size"),
                .activation = fr_kit_read_activation(g, "hidden_act", "silu")},
    };
}

/* The strings name the checkpoint's weights, within the scope that the caller entered. */
static fr_value layer(fr_graph *g, fr_value x, const settings *s) {
    fr_value h = fr_rms_norm(g, x, "input_layernorm", s->hidden, s->epsilon);
    x = fr_add(g, x, fr_kit_self_attention(g, h, "self_attn", &s->attention));
    h = fr_rms_norm(g, x, "post_attention_layernorm", s->hidden, s->epsilon);
    return fr_add(g, x, fr_kit_gated_mlp(g, h, "mlp", &s->mlp));
}

static void build(fr_graph *g, const void *data) {
    (void)data;
    settings s = read_settings(g);
    int32_t vocabulary = fr_config_size(g, "vocab_size");
    int32_t layers = fr_config_size(g, "num_hidden_layers");

    fr_value table = fr_matrix(g, "model.embed_tokens.weight", vocabulary, s.hidden);
    fr_value x = fr_embed(g, table, FR_BY_TOKEN);
    for (int32_t i = 0; i < layers && fr_ok(g); i++) {
        fr_enter(g, "model.layers.%d", i);
        x = layer(g, fr_name(g, x, "input"), &s);
        fr_leave(g);
    }
    x = fr_rms_norm(g, fr_name(g, x, "model.norm.input"), "model.norm", s.hidden, s.epsilon);
    fr_set_logits(g, fr_kit_head(g, x, table, vocabulary, false));
}

static void register_all(fr_registry *registry) {
    static const fr_architecture architecture = {.model_type = "starter", .build = build};
    fr_add_architecture(registry, architecture);

    /* Lets a host or a drafter read the residual stream by layer number. */
    static const fr_taps_hook taps = {FR_SIZED(fr_taps_hook), .layer_input = fr_kit_layer_input};
    fr_add_hook(registry, NULL, FR_TAPS_HOOK, &taps, FR_OPTIONAL);
}

FR_PLUGIN("starter", "0.1", register_all)
