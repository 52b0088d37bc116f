/* GPT-NeoX, as docs/tutorial.md ports it. bfloat16 is too coarse for Pythia's last layers, so a
 * hook allows only float32. */
#include <ferrule/ext/dtypes.h>
#include <ferrule/kit/blocks.h>
#include <ferrule/kit/rope.h>
#include <ferrule/plugin.h>
#include <stdbool.h>

/* The queries (0), keys (1) or values (2) in the joined projection. */
static fr_value part(fr_graph *g, fr_value joined, int64_t which, int64_t head_size) {
    fr_value heads = fr_slice(g, joined, which * head_size, head_size);
    for (int64_t i = 1; 3 * i * head_size < fr_width(g, joined); i++) {
        heads = fr_concat(g, heads, fr_slice(g, joined, (3 * i + which) * head_size, head_size));
    }
    return heads;
}

static fr_value attention(fr_graph *g, fr_value x, fr_rope_desc rope) {
    int64_t hidden = fr_width(g, x);
    bool biased = fr_config_bool_or(g, "attention_bias", true);
    fr_value joined = fr_linear(g, x, "attention.query_key_value", 3 * hidden, biased);
    fr_value q = fr_rope(g, part(g, joined, 0, rope.head_size), rope);
    fr_value k = fr_rope(g, part(g, joined, 1, rope.head_size), rope);
    fr_value v = part(g, joined, 2, rope.head_size);
    fr_value mixed = fr_attention(g, q, k, v, (fr_attention_desc){.head_size = rope.head_size});
    return fr_linear(g, mixed, "attention.dense", hidden, biased);
}

static fr_value mlp(fr_graph *g, fr_value x) {
    int32_t inner = fr_config_size(g, "intermediate_size");
    fr_value h = fr_linear(g, x, "mlp.dense_h_to_4h", inner, true);
    h = fr_unary(g, fr_kit_read_activation(g, "hidden_act", "gelu"), h, 0);
    return fr_linear(g, h, "mlp.dense_4h_to_h", fr_width(g, x), true);
}

static fr_value norm(fr_graph *g, fr_value x, const char *name) {
    float epsilon = (float)fr_config_real_or(g, "layer_norm_eps", 1e-5);
    return fr_layer_norm(g, x, name, fr_width(g, x), epsilon, true);
}

static void build(fr_graph *g, const void *data) {
    (void)data;
    int32_t vocabulary = fr_config_size(g, "vocab_size");
    int32_t hidden = fr_config_size(g, "hidden_size");
    int32_t head_size = hidden / fr_config_size(g, "num_attention_heads");
    fr_kit_rope_source defaults = {.type = "default",
                                   .theta = fr_config_real_or(g, "rotary_emb_base", 10000),
                                   .share = fr_config_real_or(g, "rotary_pct", 0.25),
                                   .context = fr_config_size(g, "max_position_embeddings")};
    fr_kit_rope rope = fr_kit_read_rope_from(g, head_size, defaults);
    fr_set_context(g, rope.context);
    if (!fr_config_bool_or(g, "use_parallel_residual", true)) {
        fr_refuse(g, FR_UNSUPPORTED, "config.json: use_parallel_residual must be true");
    }

    fr_value table = fr_matrix(g, "gpt_neox.embed_in.weight", vocabulary, hidden);
    fr_value x = fr_embed(g, table, FR_BY_TOKEN);
    for (int32_t i = 0; i < fr_config_size(g, "num_hidden_layers") && fr_ok(g); i++) {
        fr_enter(g, "gpt_neox.layers.%d", i);
        fr_name(g, x, "input");
        fr_value y = fr_add(g, x, attention(g, norm(g, x, "input_layernorm"), rope.desc));
        x = fr_add(g, y, mlp(g, norm(g, x, "post_attention_layernorm")));
        fr_leave(g);
    }
    x = norm(g, x, "gpt_neox.final_layer_norm");
    fr_set_logits(g, fr_linear(g, x, "embed_out", vocabulary, false));

    /* Older checkpoints also store the causal mask and RoPE's frequencies. */
    fr_ignore(g, "*.attention.*bias");
    fr_ignore(g, "*.rotary_emb.inv_freq");
}

static int32_t allows(fr_graph *g, fr_dtype dtype) {
    (void)g;
    return dtype == FR_FLOAT32;
}

static void register_all(fr_registry *registry) {
    fr_add_architecture(registry, (fr_architecture){.model_type = "gpt_neox",
                                                    .class_name = "GPTNeoXForCausalLM",
                                                    .build = build});
    static const fr_dtypes_hook dtypes = {FR_SIZED(fr_dtypes_hook), .allows = allows};
    fr_add_hook(registry, NULL, FR_DTYPES_HOOK, &dtypes, FR_REQUIRED);
}

FR_PLUGIN("gpt_neox", "0.1", register_all)
