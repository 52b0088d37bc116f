/* The entries of ext/gguf.h's tables that decoders with Hugging Face's names share. */
#ifndef FERRULE_KIT_GGUF_H
#define FERRULE_KIT_GGUF_H

#include <ferrule/ext/gguf.h>
#include <ferrule/plugin.h>
#include <string.h>

/* clang-format off */
/* The class makes a model that embeds pool its last token, as it does from its folder. `defaults`
 * is empty, or further members that each follow a comma. */
#define FR_KIT_GGUF_CONFIG(model_type, class_stem, defaults)                                       \
    "{\"model_type\": \"" model_type "\","                                                         \
    " \"architectures\": [\"" class_stem "ForCausalLM\"]" defaults "}"

#define FR_KIT_GGUF_DECODER_KEYS                                                                   \
    {"block_count", "num_hidden_layers", FR_GGUF_REQUIRED_KEY},                                    \
    {"context_length", "max_position_embeddings", FR_GGUF_REQUIRED_KEY},                           \
    {"embedding_length", "hidden_size", FR_GGUF_REQUIRED_KEY},                                     \
    {"attention.head_count", "num_attention_heads", FR_GGUF_REQUIRED_KEY},                         \
    {"attention.causal", "is_causal"},                                                             \
    {"attention.value_length"},                                                                    \
    {"vocab_size"},                                                                                \
    {"token_embd.weight", "vocab_size", FR_GGUF_ROWS},                                             \
    {"output.weight", "tie_word_embeddings", FR_GGUF_IF_ABSENT},                                   \
    {"blk.*.attn_q.bias", "attention_bias", FR_GGUF_IF_PRESENT}

/* For layers that are all alike. fr_kit_gguf_complete goes with these. */
#define FR_KIT_GGUF_UNIFORM_KEYS                                                                   \
    FR_KIT_GGUF_DECODER_KEYS,                                                                      \
    {"feed_forward_length", "intermediate_size", FR_GGUF_REQUIRED_KEY},                            \
    {"attention.head_count_kv", "num_key_value_heads"},                                            \
    {"attention.layer_norm_rms_epsilon", "rms_norm_eps", FR_GGUF_REQUIRED_KEY},                    \
    {"blk.*.ffn_up.bias", "mlp_bias", FR_GGUF_IF_PRESENT},                                         \
    {"rope.freq_base", "rope_theta"},                                                              \
    {"rope.scale_linear", "rope_scaling.factor"},                                                  \
    {"rope.scaling.factor", "rope_scaling.factor"},                                                \
    {"rope.scaling.original_context_length", "rope_scaling.original_max_position_embeddings"},     \
    {"rope.scaling.attn_factor", "rope_scaling.attention_factor"},                                 \
    {"rope.scaling.yarn_beta_fast", "rope_scaling.beta_fast"},                                     \
    {"rope.scaling.yarn_beta_slow", "rope_scaling.beta_slow"},                                     \
    {"rope.scaling.yarn_truncate", "rope_scaling.truncate"},                                       \
    {"rope.scaling.finetuned"},                                                                    \
    {"rope_freqs.weight", "rope_scaling.frequency_divisors", FR_GGUF_ELEMENTS},                    \
    {"rope_factors_short.weight", "rope_scaling.short_factor", FR_GGUF_ELEMENTS},                  \
    {"rope_factors_long.weight", "rope_scaling.long_factor", FR_GGUF_ELEMENTS}

#define FR_KIT_GGUF_LAYER(stored, name, change)                                                    \
    {"blk.*." stored, "model.layers.*." name, change}

#define FR_KIT_GGUF_ENDS(norm_change)                                                              \
    {"token_embd", "model.embed_tokens"},                                                          \
    {"output_norm", "model.norm", norm_change},                                                    \
    {"output", "lm_head"}

#define FR_KIT_GGUF_ATTENTION(name, query_and_key_change)                                          \
    FR_KIT_GGUF_LAYER("attn_q", name ".q_proj", query_and_key_change),                             \
    FR_KIT_GGUF_LAYER("attn_k", name ".k_proj", query_and_key_change),                             \
    FR_KIT_GGUF_LAYER("attn_v", name ".v_proj", 0),                                                \
    FR_KIT_GGUF_LAYER("attn_output", name ".o_proj", 0)

/* The suffix is "", or "_shexp" for a shared expert. */
#define FR_KIT_GGUF_MLP(suffix, name)                                                              \
    FR_KIT_GGUF_LAYER("ffn_gate" suffix, name ".gate_proj", 0),                                    \
    FR_KIT_GGUF_LAYER("ffn_up" suffix, name ".up_proj", 0),                                        \
    FR_KIT_GGUF_LAYER("ffn_down" suffix, name ".down_proj", 0)

#define FR_KIT_GGUF_EXPERTS(name)                                                                  \
    FR_KIT_GGUF_LAYER("ffn_gate_up_exps.weight", name ".gate_up_proj", 0),                         \
    FR_KIT_GGUF_LAYER("ffn_gate_exps.weight", name ".gate_proj", 0),                               \
    FR_KIT_GGUF_LAYER("ffn_up_exps.weight", name ".up_proj", 0),                                   \
    FR_KIT_GGUF_LAYER("ffn_down_exps.weight", name ".down_proj", 0)

#define FR_KIT_GGUF_MAMBA2(name)                                                                   \
    FR_KIT_GGUF_LAYER("ssm_in", name ".in_proj", 0),                                               \
    FR_KIT_GGUF_LAYER("ssm_conv1d", name ".conv1d", 0),                                            \
    FR_KIT_GGUF_LAYER("ssm_dt.bias", name ".dt_bias", 0),                                          \
    FR_KIT_GGUF_LAYER("ssm_a", name ".A_log", FR_GGUF_NEGATED_EXP),                                \
    FR_KIT_GGUF_LAYER("ssm_d", name ".D", FR_GGUF_RESHAPED),                                       \
    FR_KIT_GGUF_LAYER("ssm_norm", name ".norm", FR_GGUF_RESHAPED),                                 \
    FR_KIT_GGUF_LAYER("ssm_out", name ".out_proj", 0)

/* Those of the chat formats that models of any family are tuned to. */
#define FR_KIT_GGUF_END_TOKENS                                                                     \
    "<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>"
/* clang-format on */

/* The rest are [build], for fr_gguf_hook.complete. */

/* One layer's value of a count that is stored for each layer, or once for all. */
static inline int32_t fr_kit_gguf_layer_count(fr_graph *file, const char *key, int32_t layer) {
    char entry[FR_MAX_NAME];
    (void)snprintf(entry, sizeof entry, "%s.%d", key, layer);
    int32_t is_listed = fr_config_kind_of(file, key) == FR_CONFIG_LIST;
    return (int32_t)fr_config_integer(file, is_listed ? entry : key, 0, INT32_MAX);
}

/* The first that is not zero. */
static inline int32_t fr_kit_gguf_count(fr_graph *file, const char *key) {
    int32_t layers =
        fr_config_kind_of(file, key) == FR_CONFIG_LIST ? fr_config_length(file, key) : 0;
    for (int32_t i = 0; i < layers; i++) {
        if (fr_kit_gguf_layer_count(file, key, i)) {
            return fr_kit_gguf_layer_count(file, key, i);
        }
    }
    return fr_config_size(file, key);
}

static inline void fr_kit_gguf_set_entry(const fr_gguf_config *config, const char *list,
                                         int32_t index, const char *value) {
    char entry[FR_MAX_NAME];
    (void)snprintf(entry, sizeof entry, "%s.%d", list, index);
    config->set_string(config, entry, value);
}

static inline int32_t fr_kit_gguf_head_size(fr_graph *file) {
    int32_t heads = fr_kit_gguf_count(file, "attention.head_count");
    return fr_config_size_or(file, "attention.key_length",
                             fr_config_size(file, "embedding_length") / heads);
}

/* Of a Mamba-2 layer. */
static inline double fr_kit_gguf_state_head_size(fr_graph *file) {
    return fr_config_real(file, "ssm.inner_size") / fr_config_size(file, "ssm.time_step_rank");
}

/* NULL if RoPE is not scaled. A factor without a type is linear. */
static inline const char *fr_kit_gguf_rope_type(fr_graph *file) {
    if (fr_has_weight(file, "rope_factors_long.weight")) {
        fr_config_has(file, "rope.scaling.type"); /* which only some converters write for it */
        return "longrope";
    }
    double old_factor = fr_config_real_or(file, "rope.scale_linear", 0);
    int32_t has_factor = fr_config_real_or(file, "rope.scaling.factor", old_factor) != 0;
    const char *type = fr_config_string_or(file, "rope.scaling.type", "linear");
    return strcmp(type, "none") == 0 || (strcmp(type, "linear") == 0 && !has_factor) ? NULL : type;
}

/* The size of a head, the share of it that RoPE turns, and the type of RoPE. */
static inline void fr_kit_gguf_complete(fr_graph *file, const fr_gguf_config *config) {
    int32_t head_size = fr_kit_gguf_head_size(file);
    int32_t turned = fr_config_size_or(file, "rope.dimension_count", head_size);
    const char *type = fr_kit_gguf_rope_type(file);
    config->set_number(config, "head_dim", head_size);
    if (!fr_config_has(file, "attention.head_count_kv")) {
        config->set_number(config, "num_key_value_heads",
                           fr_kit_gguf_count(file, "attention.head_count"));
    }
    if (turned != head_size) {
        /* Its product with the head's size is rounded down. */
        config->set_number(config, "partial_rotary_factor", (turned + 1e-6) / head_size);
    }
    if (type) {
        config->set_string(config, "rope_scaling.rope_type", type);
    }
}

static inline void fr_kit_add_gguf(fr_registry *registry, fr_gguf_hook hook) {
    hook.struct_size = sizeof hook;
    fr_add_hook(registry, NULL, FR_GGUF_HOOK, &hook, FR_OPTIONAL);
}

#endif
