#include "gguf.h"

#include <ferrule/kit/gguf.h>
#include <stdbool.h>

#define WINDOW_KEY "attention.sliding_window"
#define PATTERN_KEY "attention.sliding_window_pattern"

static const fr_gguf_key early_keys[] = {
    FR_KIT_GGUF_UNIFORM_KEYS,
    {WINDOW_KEY, "sliding_window"},
    {"rope.freq_base_swa", "rope_local_base_freq"},
    {"attn_logit_softcapping", "attn_logit_softcapping"},
    {"final_logit_softcapping", "final_logit_softcapping"},
    {0},
};

/* A key without "_swa" describes the full layers. */
static const fr_gguf_key gemma4_keys[] = {
    FR_KIT_GGUF_DECODER_KEYS,
    {"attention.layer_norm_rms_epsilon", "rms_norm_eps", FR_GGUF_REQUIRED_KEY},
    {"attention.key_length", "global_head_dim", FR_GGUF_REQUIRED_KEY},
    {"attention.key_length_swa", "head_dim", FR_GGUF_REQUIRED_KEY},
    {"attention.value_length_swa"},
    {"attention.shared_kv_layers", "num_kv_shared_layers"},
    {WINDOW_KEY, "sliding_window", FR_GGUF_REQUIRED_KEY},
    {"final_logit_softcapping", "final_logit_softcapping"},
    {"rope.freq_base", "rope_parameters.full_attention.rope_theta", FR_GGUF_REQUIRED_KEY},
    {"rope.freq_base_swa", "rope_parameters.sliding_attention.rope_theta"},
    {"rope_freqs.weight", "rope_parameters.full_attention.frequency_divisors", FR_GGUF_ELEMENTS},
    {"embedding_length_per_layer_input", "hidden_size_per_layer_input"},
    {"per_layer_token_embd.weight", "vocab_size_per_layer_input", FR_GGUF_ROWS},
    {"blk.*.ffn_gate_inp.weight", "enable_moe_block", FR_GGUF_IF_PRESENT},
    {"expert_count", "num_experts"},
    {"expert_used_count", "top_k_experts"},
    {"expert_feed_forward_length", "moe_intermediate_size"},
    {0},
};

#define DECODER_TENSORS(norm_change)                                                               \
    FR_KIT_GGUF_ENDS(norm_change), FR_KIT_GGUF_ATTENTION("self_attn", FR_GGUF_UNCHANGED),          \
        FR_KIT_GGUF_MLP("", "mlp"),                                                                \
        FR_KIT_GGUF_LAYER("attn_norm", "input_layernorm", norm_change),                            \
        FR_KIT_GGUF_LAYER("attn_q_norm", "self_attn.q_norm", norm_change),                         \
        FR_KIT_GGUF_LAYER("attn_k_norm", "self_attn.k_norm", norm_change),                         \
        FR_KIT_GGUF_LAYER("post_attention_norm", "post_attention_layernorm", norm_change),         \
        FR_KIT_GGUF_LAYER("ffn_norm", "pre_feedforward_layernorm", norm_change),                   \
        FR_KIT_GGUF_LAYER("post_ffw_norm", "post_feedforward_layernorm", norm_change)

static const fr_gguf_tensor early_tensors[] = {DECODER_TENSORS(FR_GGUF_PLUS_ONE), {0}};

static const fr_gguf_tensor gemma4_tensors[] = {
    DECODER_TENSORS(FR_GGUF_UNCHANGED),
    FR_KIT_GGUF_LAYER("layer_output_scale.weight", "layer_scalar", 0),
    FR_KIT_GGUF_EXPERTS("experts"),
    FR_KIT_GGUF_LAYER("ffn_gate_inp", "router.proj", 0),
    FR_KIT_GGUF_LAYER("ffn_gate_inp.scale", "router.scale", 0),
    FR_KIT_GGUF_LAYER("ffn_down_exps.scale", "router.per_expert_scale", 0),
    FR_KIT_GGUF_LAYER("pre_ffw_norm_2", "pre_feedforward_layernorm_2", 0),
    FR_KIT_GGUF_LAYER("post_ffw_norm_1", "post_feedforward_layernorm_1", 0),
    FR_KIT_GGUF_LAYER("post_ffw_norm_2", "post_feedforward_layernorm_2", 0),
    FR_KIT_GGUF_LAYER("inp_gate", "per_layer_input_gate", 0),
    FR_KIT_GGUF_LAYER("proj", "per_layer_projection", 0),
    FR_KIT_GGUF_LAYER("post_norm", "post_per_layer_input_norm", 0),
    {"per_layer_token_embd", "model.embed_tokens_per_layer"},
    {"per_layer_model_proj", "model.per_layer_model_projection"},
    {"per_layer_proj_norm", "model.per_layer_projection_norm"},
    {0},
};

enum { MAX_LAYERS = 1 << 16 };

static int32_t count_layers(fr_graph *file) {
    return (int32_t)fr_config_integer(file, "block_count", 1, MAX_LAYERS);
}

/* The pattern is a list, or the period of the full layers. */
static bool slides(fr_graph *file, int32_t layer, int32_t default_period) {
    if (fr_config_kind_of(file, PATTERN_KEY) != FR_CONFIG_LIST) {
        return (layer + 1) % fr_config_size_or(file, PATTERN_KEY, default_period) != 0;
    }
    char entry[64];
    (void)snprintf(entry, sizeof entry, PATTERN_KEY ".%d", layer);
    return fr_config_kind_of(file, entry) == FR_CONFIG_BOOL
               ? fr_config_bool_or(file, entry, false)
               : fr_config_integer(file, entry, 0, 1) == 1;
}

static void list_layer_types(fr_graph *file, const fr_gguf_config *config, int32_t default_period) {
    for (int32_t i = 0; i < count_layers(file) && fr_ok(file); i++) {
        fr_kit_gguf_set_entry(config, "layer_types", i,
                              slides(file, i, default_period) ? "sliding_attention"
                                                              : "full_attention");
    }
}

/* The scale of the scores is not stored. Only the 27B models have one of their own. */
static void complete_early(fr_graph *file, const fr_gguf_config *config, int32_t layers_of_27b) {
    int32_t divisor = count_layers(file) == layers_of_27b
                          ? fr_config_size(file, "embedding_length") /
                                fr_kit_gguf_count(file, "attention.head_count")
                          : fr_kit_gguf_head_size(file);
    config->set_number(config, "query_pre_attn_scalar", divisor);
    fr_kit_gguf_complete(file, config);
}

static void complete_gemma2(fr_graph *file, const fr_gguf_config *config) {
    complete_early(file, config, 46);
    list_layer_types(file, config, 2);
}

static void complete_gemma3(fr_graph *file, const fr_gguf_config *config) {
    complete_early(file, config, 62);
    list_layer_types(file, config, fr_config_real_or(file, WINDOW_KEY, 0) != 0 ? 6 : 1);
}

static void check_whole_heads_turn(fr_graph *file, const char *turned_key, const char *size_key) {
    int32_t size = fr_config_size(file, size_key);
    if (fr_config_size_or(file, turned_key, size) != size) {
        fr_refuse(file, FR_UNSUPPORTED, "%s must equal %s", turned_key, size_key);
    }
}

/* The first layer of each type speaks for the rest, whose tensors must have the shapes to match. */
static void complete_gemma4(fr_graph *file, const fr_gguf_config *config) {
    int32_t last = count_layers(file) - 1;
    list_layer_types(file, config, 6);
    if (slides(file, last, 6)) {
        fr_refuse(file, FR_UNSUPPORTED, "its last layer must not have a window");
    }
    for (int32_t i = last; i >= 0 && fr_ok(file); i--) {
        int32_t kv_heads = fr_kit_gguf_layer_count(file, "attention.head_count_kv", i);
        if (slides(file, i, 6) || i == last) {
            config->set_number(config, "num_key_value_heads", kv_heads);
        }
        if (!slides(file, i, 6)) {
            char values[64];
            (void)snprintf(values, sizeof values, "blk.%d.attn_v.weight", i);
            config->set_number(config, "num_global_key_value_heads", kv_heads);
            config->set_bool(config, "attention_k_eq_v", !fr_has_weight(file, values));
        }
    }
    int32_t width = fr_kit_gguf_layer_count(file, "feed_forward_length", 0);
    config->set_number(config, "intermediate_size", width);
    config->set_bool(config, "use_double_wide_mlp",
                     fr_kit_gguf_layer_count(file, "feed_forward_length", last) != width);
    check_whole_heads_turn(file, "rope.dimension_count", "attention.key_length");
    check_whole_heads_turn(file, "rope.dimension_count_swa", "attention.key_length_swa");
}

void gguf_register(fr_registry *registry) {
    static const char *const end_tokens[] = {
        FR_KIT_GGUF_END_TOKENS, "<eos>", "<end_of_turn>", "<turn|>", "<|tool_response>", NULL};
    static const fr_gguf_hook families[] = {
        {.architecture = "gemma2",
         FR_KIT_GGUF_CONFIG("gemma2", "Gemma2", ""),
         early_keys,
         early_tensors,
         end_tokens,
         complete_gemma2},
        {.architecture = "gemma3",
         FR_KIT_GGUF_CONFIG("gemma3_text", "Gemma3", ""),
         early_keys,
         early_tensors,
         end_tokens,
         complete_gemma3},
        {.architecture = "gemma4",
         FR_KIT_GGUF_CONFIG(
             "gemma4_text", "Gemma4",
             ", \"hidden_size_per_layer_input\": 0,"
             " \"rope_parameters\": {\"sliding_attention\": {\"rope_theta\": 10000}}"),
         gemma4_keys,
         gemma4_tensors,
         end_tokens,
         complete_gemma4},
    };
    for (size_t i = 0; i < sizeof families / sizeof families[0]; i++) {
        fr_kit_add_gguf(registry, families[i]);
    }
}
