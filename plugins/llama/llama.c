/* Llama and the decoders that differ from it only in details: Mistral, Qwen2, Qwen3 and Phi-3. */
#include "gguf.h"

#include <ferrule/ext/taps.h>
#include <ferrule/kit/blocks.h>
#include <ferrule/kit/rope.h>
#include <ferrule/plugin.h>
#include <stdbool.h>

typedef enum window_rule {
    NO_WINDOW,
    WINDOW_IN_EVERY_LAYER,
    WINDOW_UNLESS_LISTED, /* in every layer, or as layer_types says */
    WINDOW_IF_ENABLED,    /* by use_sliding_window, and then layer_types or max_window_layers */
} window_rule;

/* What a family's config does not say. A family ignores the keys that only others read, as its
 * reference does. Defaults of zero are derived from the other sizes. */
typedef struct family {
    const char *model_type;
    const char *class_stem; /* before "ForCausalLM", or "Model" for a checkpoint with no head */
    bool reads_attention_bias;
    bool reads_mlp_bias;
    bool qkv_bias;
    bool head_norms;
    bool joined_projections;
    bool partial_rope;
    window_rule windows;
    int32_t default_window;
    int32_t default_kv_heads;
    int32_t default_head_size;
    double default_epsilon;
} family;

static const family families[] = {
    {"llama", "Llama", .reads_attention_bias = true, .reads_mlp_bias = true,
     .default_epsilon = 1e-6},
    {"mistral", "Mistral", .windows = WINDOW_UNLESS_LISTED, .default_window = 4096,
     .default_kv_heads = 8, .default_epsilon = 1e-6},
    {"qwen2", "Qwen2", .qkv_bias = true, .windows = WINDOW_IF_ENABLED, .default_window = 4096,
     .default_kv_heads = 32, .default_epsilon = 1e-6},
    {"qwen3", "Qwen3", .reads_attention_bias = true, .head_norms = true,
     .windows = WINDOW_IF_ENABLED, .default_window = 4096, .default_kv_heads = 32,
     .default_head_size = 128, .default_epsilon = 1e-6},
    {"phi3", "Phi3", .joined_projections = true, .partial_rope = true,
     .windows = WINDOW_IN_EVERY_LAYER, .default_epsilon = 1e-5},
};

/* For these keys, leaving one out gives the family's default, but null switches it off. */
static int32_t nullable_size(fr_graph *g, const char *key, int32_t when_absent) {
    return fr_config_kind_of(g, key) == FR_CONFIG_ABSENT ? when_absent
                                                         : fr_config_size_or(g, key, 0);
}

static bool is_listed_as_sliding(fr_graph *g, int32_t layer) {
    char key[32];
    (void)snprintf(key, sizeof key, "layer_types.%d", layer);
    const char *type = fr_config_string(g, key);
    bool slides = strcmp(type, "sliding_attention") == 0;
    if (!slides && strcmp(type, "full_attention") != 0) {
        fr_refuse(g, FR_UNSUPPORTED, "config.json: the layer type \"%s\" is not supported", type);
    }
    return slides;
}

static bool layer_slides(fr_graph *g, window_rule rule, int32_t layer) {
    bool listed = fr_config_has(g, "layer_types");
    if (rule == WINDOW_UNLESS_LISTED && listed) {
        return is_listed_as_sliding(g, layer);
    }
    if (rule != WINDOW_IF_ENABLED) {
        return rule != NO_WINDOW;
    }
    bool enabled = fr_config_bool_or(g, "use_sliding_window", false);
    if (!listed) {
        const char *key = "max_window_layers";
        return enabled &&
               layer >= (fr_config_has(g, key) ? fr_config_integer(g, key, 0, INT32_MAX) : 28);
    }
    bool slides = is_listed_as_sliding(g, layer);
    if (slides && !enabled) {
        fr_refuse(g, FR_BAD_FILE, "config.json: layer_types slides, but use_sliding_window is off");
    }
    return slides;
}

static int32_t layer_window(fr_graph *g, const family *f, int32_t layer) {
    return layer_slides(g, f->windows, layer)
               ? nullable_size(g, "sliding_window", f->default_window)
               : 0;
}

static fr_kit_attention read_attention(fr_graph *g, const family *f, int32_t hidden) {
    int32_t heads = fr_config_size(g, "num_attention_heads");
    int32_t kv_heads = nullable_size(g, "num_key_value_heads", f->default_kv_heads);
    int32_t head_size = fr_config_size_or(
        g, "head_dim", f->default_head_size ? f->default_head_size : hidden / heads);
    bool biased = f->reads_attention_bias && fr_config_bool_or(g, "attention_bias", false);
    fr_kit_rope rope = fr_kit_read_rope(g, head_size);
    fr_set_context(g, rope.context);
    if (!f->partial_rope && 2 * fr_width(g, rope.desc.frequencies) != head_size) {
        fr_refuse(g, FR_UNSUPPORTED, "config.json: %s has no partial_rotary_factor", f->model_type);
    }
    if (!fr_config_bool_or(g, "is_causal", true)) {
        fr_refuse(g, FR_UNSUPPORTED, "config.json: is_causal is false, which is not supported");
    }
    return (fr_kit_attention){
        .desc = {.head_size = head_size},
        .rope = rope.desc,
        .heads = heads,
        .kv_heads = kv_heads ? kv_heads : heads,
        .joined = f->joined_projections,
        .input_bias = biased || f->qkv_bias,
        .output_bias = biased,
        .head_norms = f->head_norms,
        .epsilon = (float)fr_config_real_or(g, "rms_norm_eps", f->default_epsilon),
    };
}

static void describe(fr_graph *g, const family *f, bool has_head) {
    if (!has_head) {
        fr_optional_prefix(g, "model.");
        fr_ignore(g, "lm_head.weight");
    }
    int32_t vocabulary = fr_config_size(g, "vocab_size");
    int32_t hidden = fr_config_size(g, "hidden_size");
    int32_t layers = fr_config_size(g, "num_hidden_layers");
    fr_kit_attention attention = read_attention(g, f, hidden);
    float epsilon = attention.epsilon;
    fr_kit_mlp mlp = {
        .width = fr_config_size(g, "intermediate_size"),
        .activation = fr_kit_read_activation(g, "hidden_act", "silu"),
        .joined = f->joined_projections,
        .bias = f->reads_mlp_bias && fr_config_bool_or(g, "mlp_bias", false),
    };

    fr_value table = fr_matrix(g, "model.embed_tokens.weight", vocabulary, hidden);
    fr_value x = fr_embed(g, table, FR_BY_TOKEN);
    for (int32_t i = 0; i < layers && fr_ok(g); i++) {
        fr_enter(g, "model.layers.%d", i);
        fr_name(g, x, "input");
        attention.desc.window = layer_window(g, f, i);
        fr_value h = fr_rms_norm(g, x, "input_layernorm", hidden, epsilon);
        x = fr_add(g, x, fr_kit_self_attention(g, h, "self_attn", &attention));
        h = fr_rms_norm(g, x, "post_attention_layernorm", hidden, epsilon);
        x = fr_add(g, x, fr_kit_gated_mlp(g, h, "mlp", &mlp));
        fr_leave(g);
    }
    x = fr_rms_norm(g, fr_name(g, x, "model.norm.input"), "model.norm", hidden, epsilon);
    if (has_head) {
        fr_set_logits(g, fr_kit_head(g, x, table, vocabulary, false));
    } else {
        fr_set_hidden(g, x, vocabulary);
    }
    fr_ignore(g, "*.rotary_emb.inv_freq");
}

static void build(fr_graph *g, const void *data) { describe(g, data, !fr_wants_embeddings(g)); }

static void build_headless(fr_graph *g, const void *data) { describe(g, data, false); }

static void register_all(fr_registry *registry) {
    for (size_t i = 0; i < 2 * sizeof families / sizeof families[0]; i++) {
        const family *f = &families[i / 2];
        char name[64];
        (void)snprintf(name, sizeof name, "%s%s", f->class_stem, i % 2 ? "Model" : "ForCausalLM");
        fr_add_architecture(registry, (fr_architecture){.model_type = f->model_type,
                                                        .class_name = name,
                                                        .build = i % 2 ? build_headless : build,
                                                        .data = f});
    }
    static const fr_taps_hook taps = {FR_SIZED(fr_taps_hook), .layer_input = fr_kit_layer_input};
    fr_add_hook(registry, NULL, FR_TAPS_HOOK, &taps, FR_OPTIONAL);
    gguf_register(registry);
}

FR_PLUGIN("llama", FERRULE_VERSION, register_all)
