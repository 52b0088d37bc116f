#include "gguf.h"

#include <ferrule/kit/gguf.h>

static const fr_gguf_key keys[] = {
    FR_KIT_GGUF_DECODER_KEYS,
    {"attention.head_count_kv", "num_key_value_heads"},
    {"attention.layer_norm_epsilon", "layer_norm_epsilon"},
    {"attention.layer_norm_rms_epsilon", "layer_norm_epsilon"},
    {"blk.*.ffn_up*.bias", "mlp_bias", FR_GGUF_IF_PRESENT},
    {"ssm.conv_kernel", "conv_kernel", FR_GGUF_REQUIRED_KEY},
    {"ssm.state_size", "ssm_state_size", FR_GGUF_REQUIRED_KEY},
    {"ssm.group_count", "n_groups", FR_GGUF_REQUIRED_KEY},
    {"ssm.time_step_rank", "mamba_num_heads", FR_GGUF_REQUIRED_KEY},
    {"blk.*.ssm_conv1d.bias", "use_conv_bias", FR_GGUF_IF_PRESENT},
    {"blk.*.ssm_in.bias", "use_bias", FR_GGUF_IF_PRESENT},
    {"expert_count", "n_routed_experts"},
    {"expert_used_count", "num_experts_per_tok"},
    {"expert_feed_forward_length", "moe_intermediate_size"},
    {"expert_shared_feed_forward_length", "moe_shared_expert_intermediate_size"},
    {"expert_shared_count", "n_shared_experts"},
    {"expert_group_count", "n_group"},
    {"expert_group_used_count", "topk_group"},
    {"expert_weights_norm", "norm_topk_prob"},
    {"expert_weights_scale", "routed_scaling_factor"},
    {"moe_latent_size", "moe_latent_size"},
    /* The converter writes these, though nothing is turned. */
    {"rope.dimension_count"},
    {"rope.freq_base"},
    {"rope.scaling.finetuned"},
    {0},
};

static const fr_gguf_tensor tensors[] = {
    {"token_embd", "model.embeddings"},
    {"output_norm", "model.norm_f"},
    {"output", "lm_head"},
    FR_KIT_GGUF_LAYER("attn_norm", "norm", 0),
    FR_KIT_GGUF_ATTENTION("mixer", FR_GGUF_INTERLEAVED),
    FR_KIT_GGUF_MAMBA2("mixer"),
    FR_KIT_GGUF_MLP("", "mixer"),
    FR_KIT_GGUF_MLP("_shexp", "mixer.shared_experts"),
    FR_KIT_GGUF_EXPERTS("mixer.experts"),
    FR_KIT_GGUF_LAYER("ffn_gate_inp", "mixer.gate", 0),
    FR_KIT_GGUF_LAYER("exp_probs_b.bias", "mixer.gate.e_score_correction_bias", 0),
    FR_KIT_GGUF_LAYER("ffn_latent_down", "mixer.fc1_latent_proj", 0),
    FR_KIT_GGUF_LAYER("ffn_latent_up", "mixer.fc2_latent_proj", 0),
    {0},
};

/* The last layers of the file may be those that predict further tokens. */
static int32_t count_own_layers(fr_graph *file) {
    const char *key = "nextn_predict_layers";
    int32_t all = (int32_t)fr_config_integer(file, "block_count", 1, 1 << 16);
    int32_t own =
        all - (int32_t)(fr_config_has(file, key) ? fr_config_integer(file, key, 0, all) : 0);
    for (int32_t i = own; i < all; i++) {
        char pattern[32];
        (void)snprintf(pattern, sizeof pattern, "blk.%d.*", i);
        fr_ignore(file, pattern);
    }
    return own;
}

/* A layer's kind shows only in which of its sizes are zero. */
static void complete(fr_graph *file, const fr_gguf_config *config) {
    int32_t layers = count_own_layers(file);
    config->set_number(config, "num_hidden_layers", layers);
    config->set_number(config, "head_dim", fr_kit_gguf_head_size(file));
    config->set_number(config, "mamba_head_dim", fr_kit_gguf_state_head_size(file));
    for (int32_t i = 0, mlps = 0; i < layers && fr_ok(file); i++) {
        char name[64];
        (void)snprintf(name, sizeof name, "blk.%d.ffn_gate_inp.weight", i);
        int32_t width = fr_kit_gguf_layer_count(file, "feed_forward_length", i);
        const char *kind = fr_has_weight(file, name) ? "moe" : "mlp";
        if (width == 0) {
            kind =
                fr_kit_gguf_layer_count(file, "attention.head_count_kv", i) ? "attention" : "mamba";
        } else if (!fr_has_weight(file, name)) {
            (void)snprintf(name, sizeof name, "intermediate_size.%d", mlps++);
            config->set_number(config, name, width);
        }
        fr_kit_gguf_set_entry(config, "layers_block_type", i, kind);
    }
}

void gguf_register(fr_registry *registry) {
    static const char *const end_tokens[] = {FR_KIT_GGUF_END_TOKENS, "</s>", NULL};
    static const char start[] =
        FR_KIT_GGUF_CONFIG("nemotron_h", "NemotronH", ", \"norm_topk_prob\": false");
    static const char *const architectures[] = {"nemotron_h", "nemotron_h_moe"};
    for (size_t i = 0; i < sizeof architectures / sizeof architectures[0]; i++) {
        fr_kit_add_gguf(
            registry,
            (fr_gguf_hook){
                .architecture = architectures[i], start, keys, tensors, end_tokens, complete});
    }
}
