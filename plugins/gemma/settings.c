#include "settings.h"

#include <ferrule/kit/blocks.h>
#include <ferrule/kit/rope.h>

enum { MAX_KEY = 64, MAX_LAYER_DIGITS = 6 };

static bool is_absent(fr_graph *g, const char *key) {
    return fr_config_kind_of(g, key) == FR_CONFIG_ABSENT;
}

/* Null is a fault, as it is to the reference. */
static int32_t size_unless_absent(fr_graph *g, const char *key, int32_t fallback) {
    return is_absent(g, key) ? fallback : fr_config_size(g, key);
}

static float positive(fr_graph *g, const char *key) {
    double value = fr_config_real(g, key);
    if (!(value > 1e-30 && value < 1e30)) {
        fr_refuse(g, FR_BAD_FILE, "config.json: %s must be positive, not %g", key, value);
        return 1;
    }
    return (float)value;
}

/* Leaving a cap out gives the default, but null switches it off. */
static float read_cap(fr_graph *g, const char *key, float when_absent) {
    if (is_absent(g, key)) {
        return when_absent;
    }
    return fr_config_has(g, key) ? positive(g, key) : 0;
}

float read_logit_cap(fr_graph *g, const settings *s) {
    return read_cap(g, "final_logit_softcapping", s->family->generation == 2 ? 30 : 0);
}

/* "vision" leaves text causal. */
bool is_bidirectional(fr_graph *g) {
    const char *key = "use_bidirectional_attention";
    bool both_ways = fr_config_kind_of(g, key) == FR_CONFIG_STRING
                         ? strcmp(fr_config_string(g, key), "vision") != 0
                         : fr_config_bool_or(g, key, false);
    return both_ways || !fr_config_bool_or(g, "is_causal", true);
}

void allow_bidirectional(fr_graph *g, settings *s) {
    s->bidirectional = fr_config_bool_or(g, "use_bidirectional_attention", false);
    int32_t width = size_unless_absent(g, "sliding_window", s->family->window);
    if (s->bidirectional && width % 2 == 1) {
        fr_warn(g,
                "config.json: sliding_window is %d, which looks as if an old transformers had "
                "halved %lld in saving it. It is halved again here, as transformers does",
                width, 2 * ((long long)width - 1));
    }
}

/* Finds the layer's entry in per_layer_config, whose keys are padded with zeros to the widest. */
static bool find_overrides(fr_graph *g, int32_t layer, char entry[MAX_KEY]) {
    for (int digits = 1; digits <= MAX_LAYER_DIGITS; digits++) {
        (void)snprintf(entry, MAX_KEY, "per_layer_config.%0*d", digits, layer);
        if (fr_config_has(g, entry)) {
            return true;
        }
    }
    return false;
}

static void check_lists(fr_graph *g, const settings *s) {
    if (fr_config_has(g, "layer_types") && fr_config_length(g, "layer_types") != s->layers) {
        fr_refuse(g, FR_BAD_FILE, "config.json: layer_types must list %d layers", s->layers);
    }
    if (s->family->generation < 4 && fr_config_has(g, "per_layer_config") &&
        fr_config_length(g, "per_layer_config") > 0) {
        fr_refuse(g, FR_UNSUPPORTED, "config.json: only Gemma 4 can have a per_layer_config");
    }
}

static void read_extras(fr_graph *g, settings *s) {
    s->per_layer_width =
        fr_config_integer_or(g, "hidden_size_per_layer_input", 0, INT32_MAX,
                             is_absent(g, "hidden_size_per_layer_input") ? 256 : 0);
    if (fr_config_bool_or(g, "enable_moe_block", false)) {
        const char *key = "moe_intermediate_size";
        const char *old_key = "expert_intermediate_size";
        s->experts = fr_config_size(g, "num_experts");
        s->chosen_experts = (int32_t)fr_config_integer(g, "top_k_experts", 1, s->experts);
        s->expert_width =
            fr_config_size(g, fr_config_has(g, old_key) && !fr_config_has(g, key) ? old_key : key);
    }
}

settings read_settings(fr_graph *g, const family *f) {
    settings s = {
        .family = f,
        .vocabulary = size_unless_absent(g, "vocab_size", f->vocabulary),
        .hidden = size_unless_absent(g, "hidden_size", 2304),
        .layers = size_unless_absent(g, "num_hidden_layers", f->layers),
        .heads = size_unless_absent(g, "num_attention_heads", 8),
        .context = size_unless_absent(g, "max_position_embeddings", f->context),
        .attention_bias = fr_config_bool_or(g, "attention_bias", false),
        .activation = fr_kit_read_activation(g, "hidden_activation", "gelu_pytorch_tanh"),
        .epsilon = (float)fr_config_real_or(g, "rms_norm_eps", 1e-6),
        .score_scale = 1,
        .score_cap = f->generation == 2 ? read_cap(g, "attn_logit_softcapping", 50) : 0,
    };
    s.caching_layers = s.layers;
    if (f->generation < 4) {
        const char *key = "query_pre_attn_scalar";
        s.score_scale = 1 / sqrtf(is_absent(g, key) ? 256 : positive(g, key));
    } else {
        s.caching_layers -= fr_config_integer_or(g, "num_kv_shared_layers", 0, s.layers - 1, 0);
    }
    if (f->has_extras) {
        read_extras(g, &s);
    }
    check_lists(g, &s);
    return s;
}

static layer_type read_layer_type(fr_graph *g, const settings *s, int32_t layer) {
    int32_t generation = s->family->generation;
    if (generation == 4 && layer == s->layers - 1) {
        return FULL;
    }
    if (!fr_config_has(g, "layer_types")) {
        int32_t period = generation == 2 ? 2 : 6;
        if (generation == 3) {
            period = fr_config_size_or(g, "sliding_window_pattern", period);
        }
        return (layer + 1) % period == 0 ? FULL : SLIDING;
    }
    char key[MAX_KEY];
    (void)snprintf(key, sizeof key, "layer_types.%d", layer);
    const char *type = fr_config_string(g, key);
    if (strcmp(type, "sliding_attention") == 0) {
        return SLIDING;
    }
    if (strcmp(type, "full_attention") != 0) {
        fr_refuse(g, FR_UNSUPPORTED, "config.json: the layer type \"%s\" is not supported", type);
    }
    return FULL;
}

/* Returns whether the entry has that key. */
static bool override_size(fr_graph *g, const char *entry, const char *name, int32_t *size) {
    char key[2 * MAX_KEY];
    (void)snprintf(key, sizeof key, "%s.%s", entry, name);
    *size = size_unless_absent(g, key, *size);
    return !is_absent(g, key);
}

/* Google's files describe all full layers at once; transformers saves each layer that differs. */
static void read_own_heads(fr_graph *g, int32_t layer, layer_shape *shape) {
    char entry[MAX_KEY];
    if (is_absent(g, "per_layer_config") && shape->type == FULL) {
        shape->head_size = size_unless_absent(g, "global_head_dim", 512);
        if (shape->values_from_keys) {
            shape->kv_heads = fr_config_size_or(g, "num_global_key_value_heads", shape->kv_heads);
        }
    } else if (find_overrides(g, layer, entry)) {
        int32_t known = override_size(g, entry, "head_dim", &shape->head_size);
        known += override_size(g, entry, "num_key_value_heads", &shape->kv_heads);
        if (known != fr_config_length(g, entry)) {
            fr_refuse(g, FR_UNSUPPORTED,
                      "config.json: %s can set only head_dim and num_key_value_heads", entry);
        }
    }
}

layer_shape read_layer_shape(fr_graph *g, const settings *s, int32_t layer) {
    layer_shape shape = {
        .type = read_layer_type(g, s, layer),
        .head_size = size_unless_absent(g, "head_dim", 256),
        .kv_heads = size_unless_absent(g, "num_key_value_heads", 4),
        .mlp_width = is_absent(g, "intermediate_size")
                         ? 9216
                         : (int32_t)fr_config_integer(g, "intermediate_size", 1, INT32_MAX / 2),
        .shares_cache = layer >= s->caching_layers,
    };
    if (shape.type == SLIDING) {
        shape.window = size_unless_absent(g, "sliding_window", s->family->window);
        /* Then the config gives the width of both sides together. */
        shape.window = s->bidirectional ? shape.window / 2 + 1 : shape.window;
    }
    if (s->family->generation == 4) {
        shape.values_from_keys =
            shape.type == FULL && fr_config_bool_or(g, "attention_k_eq_v", false);
        if (shape.shares_cache && fr_config_bool_or(g, "use_double_wide_mlp", false)) {
            shape.mlp_width *= 2;
        }
        read_own_heads(g, layer, &shape);
    }
    return shape;
}

static fr_kit_rope_source rope_source(fr_graph *g, const settings *s, layer_type type) {
    static const char *const sections[] = {
        [SLIDING] = "rope_parameters.sliding_attention", [FULL] = "rope_parameters.full_attention"};
    fr_kit_rope_source source = {sections[type], "default", type == FULL ? 1e6 : 1e4, 1,
                                 s->context};
    if (s->family->generation == 2) {
        source.section = NULL;
        source.theta = fr_config_real_or(g, "rope_theta", 1e4);
    } else if (s->family->generation == 3 && type == SLIDING) {
        source.theta = fr_config_real_or(g, "rope_local_base_freq", source.theta);
    } else if (s->family->generation == 3) {
        source.theta = fr_config_real_or(g, "rope_parameters.full_attention.rope_theta",
                                         fr_config_real_or(g, "rope_theta", source.theta));
        source.section = fr_kit_has_rope_scaling(g) ? "rope_scaling" : source.section;
    } else if (fr_kit_has_rope_scaling(g)) {
        fr_refuse(g, FR_UNSUPPORTED, "config.json: Gemma 4 has rope_parameters, not rope_scaling");
    } else if (fr_config_has(g, "rope_parameters")) {
        source.theta = 0;
    } else if (type == FULL) {
        source.type = "proportional";
        source.share = 0.25;
    }
    return source;
}

fr_rope_desc read_rope(fr_graph *g, const settings *s, const layer_shape *shape) {
    if (s->family->generation > 2 && (fr_config_has(g, "rope_parameters.rope_type") ||
                                      fr_config_has(g, "rope_parameters.rope_theta"))) {
        fr_refuse(g, FR_BAD_FILE,
                  "config.json: rope_parameters must have an object for each layer type");
    }
    /* transformers merges these into the sections, key by key. */
    if (fr_config_real_or(g, "partial_rotary_factor", 1) != 1) {
        fr_refuse(g, FR_UNSUPPORTED,
                  "config.json: move partial_rotary_factor into rope_parameters.full_attention");
    }
    const char *type =
        fr_config_string_or(g, "rope_parameters.full_attention.rope_type", "default");
    if (fr_kit_has_rope_scaling(g) && strcmp(type, "default") != 0) {
        fr_refuse(g, FR_UNSUPPORTED,
                  "config.json: rope_scaling and rope_parameters both scale RoPE; keep one");
    }
    fr_kit_rope rope = fr_kit_read_rope_from(g, shape->head_size, rope_source(g, s, shape->type));
    if (2 * fr_width(g, rope.desc.frequencies) != shape->head_size) {
        fr_refuse(g, FR_UNSUPPORTED,
                  "config.json: only proportional RoPE can have a partial_rotary_factor");
    }
    /* Gemma's max_position_embeddings already includes any scaling, so only LongRoPE changes it. */
    if (rope.context < s->context) {
        fr_set_context(g, rope.context);
    }
    return rope.desc;
}
