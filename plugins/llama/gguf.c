#include "gguf.h"

#include <ferrule/kit/gguf.h>

#define DECODER_TENSORS                                                                            \
    FR_KIT_GGUF_ENDS(0), FR_KIT_GGUF_LAYER("attn_norm", "input_layernorm", 0),                     \
        FR_KIT_GGUF_LAYER("ffn_norm", "post_attention_layernorm", 0), FR_KIT_GGUF_MLP("", "mlp")

static const fr_gguf_key keys[] = {FR_KIT_GGUF_UNIFORM_KEYS, {0}};

static const fr_gguf_key phi3_keys[] = {
    FR_KIT_GGUF_UNIFORM_KEYS, {"attention.sliding_window", "sliding_window"}, {0}};

static const fr_gguf_tensor llama_tensors[] = {
    DECODER_TENSORS, FR_KIT_GGUF_ATTENTION("self_attn", FR_GGUF_INTERLEAVED), {0}};

static const fr_gguf_tensor qwen_tensors[] = {
    DECODER_TENSORS,
    FR_KIT_GGUF_ATTENTION("self_attn", FR_GGUF_UNCHANGED),
    FR_KIT_GGUF_LAYER("attn_q_norm", "self_attn.q_norm", 0),
    FR_KIT_GGUF_LAYER("attn_k_norm", "self_attn.k_norm", 0),
    {0},
};

static const fr_gguf_tensor phi3_tensors[] = {
    FR_KIT_GGUF_LAYER("attn_qkv", "self_attn.qkv_proj", 0),
    FR_KIT_GGUF_LAYER("attn_output", "self_attn.o_proj", 0),
    FR_KIT_GGUF_LAYER("ffn_up", "mlp.gate_up_proj", 0),
    DECODER_TENSORS,
    {0},
};

static const char *const end_tokens[] = {FR_KIT_GGUF_END_TOKENS, "<|end|>", NULL};

/* Mistral's files say "llama" too, and so do Mixtral's. */
static void complete(fr_graph *file, const fr_gguf_config *config) {
    if (fr_config_real_or(file, "expert_count", 0) != 0) {
        fr_refuse(file, FR_UNSUPPORTED, "it has experts, which this architecture's plugin lacks");
    }
    fr_kit_gguf_complete(file, config);
}

void gguf_register(fr_registry *registry) {
    static const fr_gguf_hook families[] = {
        {.architecture = "llama", FR_KIT_GGUF_CONFIG("llama", "Llama", ""), keys, llama_tensors},
        {.architecture = "qwen2", FR_KIT_GGUF_CONFIG("qwen2", "Qwen2", ""), keys, qwen_tensors},
        {.architecture = "qwen3", FR_KIT_GGUF_CONFIG("qwen3", "Qwen3", ""), keys, qwen_tensors},
        {.architecture = "phi3", FR_KIT_GGUF_CONFIG("phi3", "Phi3", ""), phi3_keys, phi3_tensors},
    };
    for (size_t i = 0; i < sizeof families / sizeof families[0]; i++) {
        fr_gguf_hook hook = families[i];
        hook.end_tokens = end_tokens;
        hook.complete = complete;
        fr_kit_add_gguf(registry, hook);
    }
}
