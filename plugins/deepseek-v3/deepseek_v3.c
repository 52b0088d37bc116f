/* DeepSeek-V3 and Moonlight: latent attention, then an MLP in the first layers and routed and
 * shared experts in the rest. A key that is absent has the reference's default. */
#include <ferrule/ext/taps.h>
#include <ferrule/kit/blocks.h>
#include <ferrule/kit/rope.h>
#include <ferrule/plugin.h>
#include <stdbool.h>

/* The reference's two norms inside attention take no notice of rms_norm_eps. */
static const float latent_epsilon = 1e-6F;

typedef struct attention_settings {
    fr_latent_attention_desc desc; /* without a layer's weights */
    int32_t heads;
    int32_t query_rank; /* 0 is one plain q_proj */
    int32_t latent_size;
    int32_t rotary_size;
    bool biased;
} attention_settings;

typedef struct mixture_settings {
    fr_kit_experts experts;
    fr_route_desc routing;
    fr_kit_mlp shared; /* of width 0 if there is none */
} mixture_settings;

/* For these keys, null switches off what leaving them out would give. */
static bool is_null(fr_graph *g, const char *key) {
    return fr_config_kind_of(g, key) == FR_CONFIG_NULL;
}

static int32_t count_or(fr_graph *g, const char *key, int32_t when_absent) {
    return fr_config_kind_of(g, key) == FR_CONFIG_ABSENT ? when_absent
           : is_null(g, key)                             ? 0
                             : (int32_t)fr_config_integer(g, key, 0, INT32_MAX);
}

static void require_string(fr_graph *g, const char *key, const char *supported) {
    const char *given = fr_config_string_or(g, key, supported);
    if (strcmp(given, supported) != 0) {
        fr_refuse(g, FR_UNSUPPORTED, "config.json: %s is \"%.64s\", and only \"%s\" is supported",
                  key, given, supported);
    }
}

static int32_t head_part(fr_graph *g, const char *key, int32_t fallback, int32_t most) {
    int32_t size = fr_config_size_or(g, key, fallback);
    if (size % 8 != 0 || size > most) {
        fr_refuse(g, FR_UNSUPPORTED, "config.json: %s is %d; it must be a multiple of 8, up to %d",
                  key, size, most);
        return fallback;
    }
    return size;
}

/* Scaled RoPE with mscale_all_dim sharpens whole scores, and not only their rotary part. */
static double score_gain(fr_graph *g) {
    fr_kit_rope_reader r = {.g = g, .section = fr_kit_rope_shared_section(g)};
    const char *old_type = fr_config_string_or(g, fr_kit_rope_key(&r, "type"), "default");
    const char *type = fr_config_string_or(g, fr_kit_rope_key(&r, "rope_type"), old_type);
    double weight = fr_config_real_or(g, fr_kit_rope_key(&r, "mscale_all_dim"), 0);
    if (strcmp(type, "default") == 0 || weight == 0) {
        return 1;
    }
    return pow(fr_kit_yarn_gain(fr_kit_rope_number(&r, "factor", 0), weight), 2);
}

static attention_settings read_attention(fr_graph *g) {
    attention_settings s = {
        .desc = {.key_size = head_part(g, "qk_nope_head_dim", 128, 256),
                 .value_size = head_part(g, "v_head_dim", 128, 256),
                 .epsilon = latent_epsilon,
                 .interleaved =
                     fr_config_bool_or(g, "rope_interleave", !is_null(g, "rope_interleave"))},
        .heads = fr_config_size(g, "num_attention_heads"),
        .query_rank = count_or(g, "q_lora_rank", 1536),
        .latent_size = head_part(g, "kv_lora_rank", 512, 512),
        .rotary_size = head_part(g, "qk_rope_head_dim", 64, 64),
        .biased = fr_config_bool_or(g, "attention_bias", false),
    };
    if (fr_config_size_or(g, "num_key_value_heads", s.heads) != s.heads) {
        fr_refuse(g, FR_BAD_FILE, "config.json: num_key_value_heads must be num_attention_heads");
    }
    fr_kit_rope rope = fr_kit_read_rope(g, s.rotary_size);
    if (2 * fr_width(g, rope.desc.frequencies) != s.rotary_size) {
        fr_refuse(g, FR_UNSUPPORTED, "config.json: partial_rotary_factor is not supported");
    }
    if (!fr_config_bool_or(g, "is_causal", true)) {
        fr_refuse(g, FR_UNSUPPORTED, "config.json: is_causal is false, which is not supported");
    }
    fr_set_context(g, rope.context);
    s.desc.frequencies = rope.desc.frequencies;
    s.desc.magnitude = rope.desc.magnitude;
    s.desc.scale = (float)(score_gain(g) / sqrt(s.desc.key_size + s.rotary_size));
    return s;
}

static mixture_settings read_mixture(fr_graph *g, fr_unary_function activation) {
    require_string(g, "scoring_func", "sigmoid");
    require_string(g, "topk_method", "noaux_tc");
    if (fr_config_size_or(g, "moe_layer_freq", 1) != 1) {
        fr_refuse(g, FR_UNSUPPORTED, "config.json: only a moe_layer_freq of 1 is supported");
    }
    const char *count_key =
        fr_config_has(g, "num_local_experts") ? "num_local_experts" : "n_routed_experts";
    int32_t width = fr_config_size_or(g, "moe_intermediate_size", 2048);
    int64_t shared_width = (int64_t)width * count_or(g, "n_shared_experts", 1);
    if (shared_width > INT32_MAX) {
        fr_refuse(g, FR_BAD_FILE, "config.json: n_shared_experts is too large");
    }
    fr_route_desc defaults = {.chosen = 8,
                              .renormalise = !is_null(g, "norm_topk_prob"),
                              .factor = 2.5F,
                              .groups = 8,
                              .kept_groups = 4};
    return (mixture_settings){{fr_config_size_or(g, count_key, 256), width, activation},
                              fr_kit_read_sigmoid_routing(g, defaults),
                              {(int32_t)shared_width, activation}};
}

static fr_value queries(fr_graph *g, fr_value x, const attention_settings *s) {
    int64_t width = (int64_t)s->heads * (s->desc.key_size + s->rotary_size);
    if (s->query_rank == 0) {
        return fr_linear(g, x, "q_proj", width, false);
    }
    fr_value low = fr_linear(g, x, "q_a_proj", s->query_rank, s->biased);
    low = fr_rms_norm(g, low, "q_a_layernorm", s->query_rank, latent_epsilon);
    return fr_linear(g, low, "q_b_proj", width, false);
}

static fr_value attention(fr_graph *g, fr_value x, const attention_settings *s) {
    fr_enter(g, "self_attn");
    fr_value compressed =
        fr_linear(g, x, "kv_a_proj_with_mqa", s->latent_size + s->rotary_size, s->biased);
    fr_value q = queries(g, x, s);
    fr_latent_attention_desc desc = s->desc;
    desc.gain = fr_vector(g, "kv_a_layernorm.weight", s->latent_size);
    desc.expansion =
        fr_matrix(g, "kv_b_proj.weight", (int64_t)s->heads * (desc.key_size + desc.value_size),
                  s->latent_size);
    fr_value mixed = fr_latent_attention(g, q, compressed, desc);
    fr_value y = fr_linear(g, mixed, "o_proj", fr_width(g, x), s->biased);
    fr_leave(g);
    return y;
}

static fr_value add_mixture(fr_graph *g, fr_value residual, fr_value x, const mixture_settings *s) {
    fr_enter(g, "mlp");
    fr_value routing = fr_kit_sigmoid_router(g, x, "gate", s->experts.count, s->routing);
    residual = fr_add(g, residual, fr_kit_gated_experts(g, x, routing, "experts", &s->experts));
    if (s->shared.width > 0) {
        residual = fr_add(g, residual, fr_kit_gated_mlp(g, x, "shared_experts", &s->shared));
    }
    fr_leave(g);
    return residual;
}

/* The layers that predict further tokens are numbered on from the model's own. */
static void ignore_prediction_layers(fr_graph *g, int32_t layers) {
    enum { MOST = 64 };
    const char *key = fr_config_has(g, "num_nextn_predict_layers") ? "num_nextn_predict_layers"
                                                                   : "num_mtp_layers";
    int64_t count = fr_config_has(g, key) ? fr_config_integer(g, key, 0, MOST) : 1;
    for (long long i = layers; i < layers + count; i++) {
        char pattern[48];
        (void)snprintf(pattern, sizeof pattern, "model.layers.%lld.*", i);
        fr_ignore(g, pattern);
    }
}

static void build(fr_graph *g, const void *data) {
    (void)data;
    int32_t vocabulary = fr_config_size(g, "vocab_size");
    int32_t hidden = fr_config_size(g, "hidden_size");
    int32_t layers = fr_config_size(g, "num_hidden_layers");
    int32_t dense_layers = count_or(g, "first_k_dense_replace", 3);
    float epsilon = (float)fr_config_real_or(g, "rms_norm_eps", 1e-6);
    attention_settings latent = read_attention(g);
    fr_kit_mlp mlp = {.width = fr_config_size_or(g, "intermediate_size", 18432),
                      .activation = fr_kit_read_activation(g, "hidden_act", "silu")};
    mixture_settings mixture = read_mixture(g, mlp.activation);

    fr_value table = fr_matrix(g, "model.embed_tokens.weight", vocabulary, hidden);
    fr_value x = fr_embed(g, table, FR_BY_TOKEN);
    for (int32_t i = 0; i < layers && fr_ok(g); i++) {
        fr_enter(g, "model.layers.%d", i);
        fr_value h = fr_rms_norm(g, fr_name(g, x, "input"), "input_layernorm", hidden, epsilon);
        x = fr_add(g, x, attention(g, h, &latent));
        h = fr_rms_norm(g, x, "post_attention_layernorm", hidden, epsilon);
        x = i < dense_layers ? fr_add(g, x, fr_kit_gated_mlp(g, h, "mlp", &mlp))
                             : add_mixture(g, x, h, &mixture);
        fr_leave(g);
    }
    x = fr_rms_norm(g, fr_name(g, x, "model.norm.input"), "model.norm", hidden, epsilon);
    fr_set_logits(g, fr_kit_head(g, x, table, vocabulary, false));
    fr_ignore(g, "*.rotary_emb.inv_freq");
    ignore_prediction_layers(g, layers);
}

static void register_all(fr_registry *registry) {
    static const fr_taps_hook taps = {FR_SIZED(fr_taps_hook), .layer_input = fr_kit_layer_input};
    fr_add_architecture(registry, (fr_architecture){.model_type = "deepseek_v3",
                                                    .class_name = "DeepseekV3ForCausalLM",
                                                    .build = build});
    fr_add_hook(registry, NULL, FR_TAPS_HOOK, &taps, FR_OPTIONAL);
}

FR_PLUGIN("deepseek-v3", FERRULE_VERSION, register_all)
