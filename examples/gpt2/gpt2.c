/* GPT-2, as a plugin from outside Ferrule's tree. It needs only the installed headers:
 *
 *     cc -shared -fPIC -fvisibility=hidden -I"$(ferrule path include)" gpt2.c -lm -o gpt2.so
 *     ferrule run openai-community/gpt2 "Once upon a time" --plugin gpt2.so
 */
#include <ferrule/ext/taps.h>
#include <ferrule/kit/blocks.h>
#include <ferrule/plugin.h>
#include <math.h>
#include <stdbool.h>

/* Define both to serve the same architecture under another name, which the plugin takes too. */
#ifndef GPT2_MODEL_TYPE
#define GPT2_MODEL_TYPE "gpt2"
#define GPT2_CLASS_NAME "GPT2LMHeadModel"
#endif

/* The reference also accepts the key that most other families use, and prefers it. */
static int32_t read_size(fr_graph *g, const char *key, const char *usual_key, int32_t fallback) {
    return fr_config_size_or(g, fr_config_has(g, usual_key) ? usual_key : key, fallback);
}

static int32_t read_layers(fr_graph *g) { return read_size(g, "n_layer", "num_hidden_layers", 12); }

static int32_t read_head_size(fr_graph *g, int32_t hidden) {
    int32_t heads = read_size(g, "n_head", "num_attention_heads", 12);
    if (hidden % heads != 0) {
        fr_refuse(g, FR_BAD_FILE, "config.json: n_embd is %d, which n_head, %d, does not divide",
                  hidden, heads);
    }
    return hidden / heads;
}

/* reorder_and_upcast_attn needs nothing: attention's sums are always float32. */
static float read_attention_scale(fr_graph *g, int32_t head_size, int32_t layer) {
    double scale = fr_config_bool_or(g, "scale_attn_weights", true) ? 1 / sqrt(head_size) : 1;
    if (fr_config_bool_or(g, "scale_attn_by_inverse_layer_idx", false)) {
        scale /= layer + 1;
    }
    return (float)scale;
}

static void refuse_other_variants(fr_graph *g) {
    if (fr_config_bool_or(g, "add_cross_attention", false)) {
        fr_refuse(g, FR_UNSUPPORTED, "config.json: add_cross_attention is not supported");
    }
    if (!fr_config_bool_or(g, "is_causal", true)) {
        fr_refuse(g, FR_UNSUPPORTED, "config.json: is_causal is false, which is not supported");
    }
    if (fr_config_has(g, "pruned_heads") && fr_config_length(g, "pruned_heads") > 0) {
        fr_refuse(g, FR_UNSUPPORTED, "config.json: pruned_heads is not supported");
    }
}

static fr_value self_attention(fr_graph *g, fr_value x, fr_attention_desc desc) {
    int64_t hidden = fr_width(g, x);
    fr_enter(g, "attn");
    fr_value all = fr_transposed_linear(g, x, "c_attn", 3 * hidden, true);
    fr_value q = fr_slice(g, all, 0, hidden);
    fr_value k = fr_slice(g, all, hidden, hidden);
    fr_value v = fr_slice(g, all, 2 * hidden, hidden);
    fr_value y = fr_transposed_linear(g, fr_attention(g, q, k, v, desc), "c_proj", hidden, true);
    fr_leave(g);
    return y;
}

static fr_value mlp(fr_graph *g, fr_value x, int64_t inner, fr_unary_function activation) {
    fr_value h = fr_unary(g, activation, fr_transposed_linear(g, x, "mlp.c_fc", inner, true), 0);
    return fr_transposed_linear(g, h, "mlp.c_proj", fr_width(g, x), true);
}

static void build(fr_graph *g, const void *data) {
    (void)data;
    refuse_other_variants(g);
    int32_t vocabulary = fr_config_size_or(g, "vocab_size", 50257);
    int32_t context = read_size(g, "n_positions", "max_position_embeddings", 1024);
    int32_t hidden = read_size(g, "n_embd", "hidden_size", 768);
    int32_t layers = read_layers(g);
    int64_t inner =
        fr_config_has(g, "n_inner") ? fr_config_size(g, "n_inner") : 4 * (int64_t)hidden;
    float epsilon = (float)fr_config_real_or(g, "layer_norm_epsilon", 1e-5);
    fr_unary_function activation = fr_kit_read_activation(g, "activation_function", "gelu_new");
    fr_attention_desc attention = {.head_size = read_head_size(g, hidden)};
    fr_set_context(g, context);

    fr_optional_prefix(g, "transformer.");
    fr_value tokens = fr_matrix(g, "transformer.wte.weight", vocabulary, hidden);
    fr_value positions = fr_matrix(g, "transformer.wpe.weight", context, hidden);
    fr_value x = fr_embed(g, tokens, FR_BY_TOKEN);
    x = fr_add(g, x, fr_embed(g, positions, FR_BY_POSITION));
    for (int32_t i = 0; i < layers && fr_ok(g); i++) {
        fr_enter(g, "transformer.h.%d", i);
        fr_name(g, x, "input");
        attention.scale = read_attention_scale(g, attention.head_size, i);
        fr_value h = fr_layer_norm(g, x, "ln_1", hidden, epsilon, true);
        x = fr_add(g, x, self_attention(g, h, attention));
        h = fr_layer_norm(g, x, "ln_2", hidden, epsilon, true);
        x = fr_add(g, x, mlp(g, h, inner, activation));
        fr_leave(g);
    }
    fr_name(g, x, "transformer.ln_f.input");
    x = fr_layer_norm(g, x, "transformer.ln_f", hidden, epsilon, true);
    fr_set_logits(g, fr_kit_head(g, x, tokens, vocabulary, true));

    /* Older checkpoints store the causal mask. */
    fr_ignore(g, "transformer.h.*.attn.bias");
    fr_ignore(g, "transformer.h.*.attn.masked_bias");
}

static fr_value layer_input(fr_graph *g, int32_t layer) {
    return layer == read_layers(g) ? fr_find(g, "transformer.ln_f.input")
                                   : fr_find(g, "transformer.h.%d.input", layer);
}

static void register_all(fr_registry *registry) {
    fr_add_architecture(registry, (fr_architecture){.model_type = GPT2_MODEL_TYPE,
                                                    .class_name = GPT2_CLASS_NAME,
                                                    .build = build});
    static const fr_taps_hook taps = {FR_SIZED(fr_taps_hook), .layer_input = layer_input};
    fr_add_hook(registry, NULL, FR_TAPS_HOOK, &taps, FR_OPTIONAL);
}

FR_PLUGIN(GPT2_MODEL_TYPE, "1.0", register_all)
