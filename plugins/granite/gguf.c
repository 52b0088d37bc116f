#include "gguf.h"

#include <ferrule/kit/gguf.h>
#include <math.h>
#include <stdbool.h>

/* It says whether the model has RoPE at all. */
#define ROPE_KEY "rope.scaling.finetuned"

static const fr_gguf_key keys[] = {
    FR_KIT_GGUF_UNIFORM_KEYS,
    {"attention.scale", "attention_multiplier"},
    {"embedding_scale", "embedding_multiplier"},
    {"residual_scale", "residual_multiplier"},
    {"logit_scale", "logits_scaling"},
    {"expert_count", "num_local_experts"},
    {"expert_used_count", "num_experts_per_tok"},
    {"expert_shared_feed_forward_length", "shared_intermediate_size"},
    {"blk.0.ffn_up.weight", "shared_intermediate_size", FR_GGUF_ROWS},
    /* A model with no Mamba-2 layer may have these all the same. */
    {"ssm.conv_kernel", "mamba_d_conv"},
    {"ssm.state_size", "mamba_d_state"},
    {"ssm.group_count", "mamba_n_groups"},
    {"ssm.time_step_rank", "mamba_n_heads"},
    {"ssm.inner_size"},
    {"blk.*.ssm_conv1d.bias", "mamba_conv_bias", FR_GGUF_IF_PRESENT},
    {"blk.*.ssm_in.bias", "mamba_proj_bias", FR_GGUF_IF_PRESENT},
    {0},
};

static const fr_gguf_tensor tensors[] = {
    FR_KIT_GGUF_ENDS(0),
    FR_KIT_GGUF_LAYER("attn_norm", "input_layernorm", 0),
    FR_KIT_GGUF_LAYER("ffn_norm", "post_attention_layernorm", 0),
    FR_KIT_GGUF_ATTENTION("self_attn", FR_GGUF_INTERLEAVED),
    FR_KIT_GGUF_MAMBA2("mamba"),
    FR_KIT_GGUF_MLP("", "mlp"),
    FR_KIT_GGUF_MLP("_shexp", "mlp"),
    FR_KIT_GGUF_LAYER("ffn_gate_inp", "block_sparse_moe.router.layer", 0),
    FR_KIT_GGUF_EXPERTS("block_sparse_moe.experts"),
    {0},
};

static void complete_attention(fr_graph *file, const fr_gguf_config *config) {
    fr_kit_gguf_complete(file, config);
    if (fr_config_real_or(file, "attention.scale", 0) == 0) {
        config->set_number(config, "attention_multiplier", 1 / sqrt(fr_kit_gguf_head_size(file)));
    }
}

static void complete_plain(fr_graph *file, const fr_gguf_config *config) {
    complete_attention(file, config);
    if (!fr_config_bool_or(file, ROPE_KEY, true)) {
        fr_refuse(file, FR_UNSUPPORTED, ROPE_KEY " is false, which only a hybrid can have");
    }
}

static void complete_hybrid(fr_graph *file, const fr_gguf_config *config) {
    const char *kv_key = "attention.head_count_kv";
    complete_attention(file, config);
    config->set_string(config, "position_embedding_type",
                       fr_config_bool_or(file, ROPE_KEY, true) ? "rope" : "nope");
    config->set_number(config, "mamba_d_head", fr_kit_gguf_state_head_size(file));
    config->set_number(config, "mamba_expand",
                       fr_config_real(file, "ssm.inner_size") /
                           fr_config_size(file, "embedding_length"));
    for (int32_t i = 0; i < fr_config_length(file, kv_key) && fr_ok(file); i++) {
        fr_kit_gguf_set_entry(config, "layer_types", i,
                              fr_kit_gguf_layer_count(file, kv_key, i) ? "attention" : "mamba");
    }
}

#define NO_EXPERTS ", \"num_local_experts\": 0, \"shared_intermediate_size\": 0"

void gguf_register(fr_registry *registry) {
    static const char *const end_tokens[] = {FR_KIT_GGUF_END_TOKENS, NULL};
    static const fr_gguf_hook families[] = {
        {.architecture = "granite",
         FR_KIT_GGUF_CONFIG("granite", "Granite", ""),
         keys,
         tensors,
         end_tokens,
         complete_plain},
        {.architecture = "granitemoe",
         FR_KIT_GGUF_CONFIG("granitemoeshared", "GraniteMoeShared", NO_EXPERTS),
         keys,
         tensors,
         end_tokens,
         complete_plain},
        {.architecture = "granitehybrid",
         FR_KIT_GGUF_CONFIG("granitemoehybrid", "GraniteMoeHybrid", NO_EXPERTS),
         keys,
         tensors,
         end_tokens,
         complete_hybrid},
    };
    for (size_t i = 0; i < sizeof families / sizeof families[0]; i++) {
        fr_kit_add_gguf(registry, families[i]);
    }
}
