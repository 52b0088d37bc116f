/* DiffLlama, whose attention subtracts one half of its heads from the other. No layer is built in
 * for that. The general ones express it, so it runs on every device with no kernel of its own. */
#include <ferrule/kit/blocks.h>
#include <ferrule/kit/rope.h>
#include <ferrule/plugin.h>
#include <math.h>
#include <stdbool.h>

static fr_value half(fr_graph *g, fr_value x, int64_t which) {
    int64_t width = fr_width(g, x) / 2;
    return fr_slice(g, x, which * width, width);
}

/* exp(a . b), for two weights. */
static fr_value exp_of_dot(fr_graph *g, const char *a, const char *b, int32_t size) {
    fr_value products = fr_multiply(g, fr_vector(g, a, size), fr_vector(g, b, size));
    return fr_unary(g, FR_EXP, fr_reduce(g, FR_REDUCE_SUM, products, 1), 0);
}

/* One head from each in turn. */
static fr_value interleave(fr_graph *g, const fr_value parts[2], int64_t size) {
    fr_value all = fr_slice(g, parts[0], 0, size);
    for (int64_t i = 1; i < 2 * (fr_width(g, parts[0]) / size) && fr_ok(g); i++) {
        all = fr_concat(g, all, fr_slice(g, parts[i % 2], i / 2 * size, size));
    }
    return all;
}

static fr_value attention(fr_graph *g, fr_value x, const fr_kit_attention *block, int32_t layer) {
    int32_t size = block->desc.head_size;
    int64_t kv_width = (int64_t)block->kv_heads * size;
    fr_enter(g, "self_attn");
    fr_value q = fr_linear(g, x, "q_proj", (int64_t)block->heads * size, block->input_bias);
    q = fr_rope(g, q, block->rope);
    fr_value k = fr_rope(g, fr_linear(g, x, "k_proj", kv_width, block->input_bias), block->rope);
    fr_value v = fr_linear(g, x, "v_proj", kv_width, block->input_bias);

    float start = (float)(0.8 - 0.6 * exp(-0.3 * layer));
    fr_value first = exp_of_dot(g, "lambda_q1", "lambda_k1", size);
    fr_value second = exp_of_dot(g, "lambda_q2", "lambda_k2", size);
    fr_value lambda = fr_unary(g, FR_SHIFT, fr_binary(g, FR_SUBTRACT, first, second), start);

    /* A value is twice as long as a key, so each half is attended, and cached, on its own. */
    fr_value parts[2];
    for (int i = 0; i < 2; i++) {
        fr_value values = half(g, v, i);
        fr_value mixed = fr_attention(g, q, k, fr_concat(g, values, values), block->desc);
        fr_value noise = fr_multiply(g, half(g, mixed, 1), lambda);
        parts[i] = fr_binary(g, FR_SUBTRACT, half(g, mixed, 0), noise);
    }
    fr_enter(g, "groupnorm");
    fr_norm_desc norm = {.size = fr_ok(g) ? 2 * size : 0, .epsilon = block->epsilon};
    fr_value y = fr_norm(g, interleave(g, parts, size), norm);
    fr_leave(g);
    y = fr_linear(g, fr_scale(g, y, 1 - start), "o_proj", fr_width(g, x), block->input_bias);
    fr_leave(g);
    return y;
}

static void build(fr_graph *g, const void *data) {
    (void)data;
    int32_t vocabulary = fr_config_size(g, "vocab_size");
    int32_t hidden = fr_config_size(g, "hidden_size");
    fr_kit_mlp mlp = {.width = fr_config_size(g, "intermediate_size"),
                      .activation = fr_kit_read_activation(g, "hidden_act", "silu")};
    fr_kit_attention block = {.heads = fr_config_size(g, "num_attention_heads"),
                              .input_bias = fr_config_bool_or(g, "attention_bias", false),
                              .epsilon = (float)fr_config_real(g, "rms_norm_eps")};
    block.desc.head_size = fr_config_size_or(g, "head_dim", hidden / block.heads);
    block.kv_heads = fr_config_size_or(g, "num_key_value_heads", block.heads);
    if (block.kv_heads % 2) {
        fr_refuse(g, FR_BAD_FILE, "config.json: num_key_value_heads must be even");
    }
    fr_kit_rope rope = fr_kit_read_rope(g, block.desc.head_size);
    block.rope = rope.desc;
    fr_set_context(g, rope.context);

    fr_value table = fr_matrix(g, "model.embed_tokens.weight", vocabulary, hidden);
    fr_value x = fr_embed(g, table, FR_BY_TOKEN);
    for (int32_t i = 0; i < fr_config_size(g, "num_hidden_layers") && fr_ok(g); i++) {
        fr_enter(g, "model.layers.%d", i);
        fr_value h = fr_rms_norm(g, x, "input_layernorm", hidden, block.epsilon);
        x = fr_add(g, x, attention(g, h, &block, i));
        h = fr_rms_norm(g, x, "post_attention_layernorm", hidden, block.epsilon);
        x = fr_add(g, x, fr_kit_gated_mlp(g, h, "mlp", &mlp));
        fr_leave(g);
    }
    x = fr_rms_norm(g, x, "model.norm", hidden, block.epsilon);
    fr_set_logits(g, fr_kit_head(g, x, table, vocabulary, false));
}

static void register_all(fr_registry *registry) {
    fr_add_architecture(registry, (fr_architecture){.model_type = "diffllama",
                                                    .class_name = "DiffLlamaForCausalLM",
                                                    .build = build});
}

FR_PLUGIN("diffllama", "1.0", register_all)
