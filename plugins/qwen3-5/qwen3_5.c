/* The text models of Qwen3.5. Each layer is gated DeltaNet or gated attention, and then an MLP or
 * experts. For text, the three positions of multimodal RoPE are equal, so it is plain RoPE. */
#include "deltanet.h"
#include "gating.h"

#include <ferrule/ext/taps.h>
#include <ferrule/kit/blocks.h>
#include <ferrule/kit/rope.h>
#include <stdbool.h>

#define COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))

/* With the defaults in which the two differ. */
typedef struct family {
    bool has_experts;
    int32_t layers;
    int32_t kv_heads;
} family;

static const family dense = {false, 32, 4};
static const family sparse = {true, 40, 2};

static void enter_text_config(fr_graph *g) {
    fr_config_section(g, fr_config_has(g, "text_config") ? "text_config" : NULL);
}

/* With no picture to put there, the reference embeds the placeholder itself. */
static void refuse_placeholder(fr_graph *g, const char *key, int32_t when_absent,
                               int32_t vocabulary, const char *reason) {
    int64_t id = fr_config_kind_of(g, key) == FR_CONFIG_ABSENT ? when_absent : -1;
    id = fr_config_has(g, key) ? fr_config_integer(g, key, -1, INT32_MAX) : id;
    if (id >= 0 && id < vocabulary) {
        fr_refuse_token(g, (int32_t)id, (int32_t)id, reason);
    }
}

static void refuse_other_designs(fr_graph *g) {
    static const char *const always_on[] = {"attn_output_gate", "norm_topk_prob", "is_causal"};
    for (size_t i = 0; i < COUNT_OF(always_on); i++) {
        if (!fr_config_bool_or(g, always_on[i], true)) {
            fr_refuse(g, FR_UNSUPPORTED, "config.json: %s must be true", always_on[i]);
        }
    }
    if (fr_kit_read_activation(g, "hidden_act", "silu") != FR_SILU) {
        fr_refuse(g, FR_UNSUPPORTED, "config.json: hidden_act must be silu");
    }
    if (fr_config_has(g, "mlp_only_layers") && fr_config_length(g, "mlp_only_layers") > 0) {
        fr_refuse(g, FR_UNSUPPORTED, "config.json: mlp_only_layers must be empty");
    }
}

static int32_t count_layers(fr_graph *g, const family *kind) {
    int32_t count = fr_config_size_or(g, "num_hidden_layers", kind->layers);
    if (fr_config_has(g, "layer_types") && fr_config_length(g, "layer_types") != count) {
        fr_refuse(g, FR_BAD_FILE,
                  "config.json: layer_types has %d layers, but num_hidden_layers is %d",
                  fr_config_length(g, "layer_types"), count);
    }
    return count;
}

static bool attends(fr_graph *g, int32_t layer) {
    if (!fr_config_has(g, "layer_types")) {
        return (layer + 1) % fr_config_size_or(g, "full_attention_interval", 4) == 0;
    }
    char key[32];
    (void)snprintf(key, sizeof key, "layer_types.%d", layer);
    const char *name = fr_config_string(g, key);
    if (strcmp(name, "full_attention") != 0 && strcmp(name, "linear_attention") != 0) {
        fr_refuse(g, FR_UNSUPPORTED,
                  "config.json: layer_types has the layer kind \"%s\", which is not supported",
                  name);
    }
    return strcmp(name, "full_attention") == 0;
}

static float read_epsilon(fr_graph *g) { return (float)fr_config_real_or(g, "rms_norm_eps", 1e-6); }

/* Its gain is stored less one. */
static fr_value norm(fr_graph *g, fr_value x, const char *name, int32_t size) {
    fr_enter(g, "%s", name);
    fr_value y = fr_norm(g, x,
                         (fr_norm_desc){.size = size,
                                        .epsilon = read_epsilon(g),
                                        .gain = fr_vector(g, "weight", size),
                                        .gain_offset = 1});
    fr_leave(g);
    return y;
}

static fr_value linear_attention(fr_graph *g, fr_value x) {
    deltanet_sizes s = {fr_config_integer_or(g, "linear_num_key_heads", 1, MAX_HEADS, 16),
                        fr_config_integer_or(g, "linear_num_value_heads", 1, MAX_HEADS, 32),
                        fr_config_integer_or(g, "linear_key_head_dim", 1, MAX_HEAD_SIZE, 128),
                        fr_config_integer_or(g, "linear_value_head_dim", 1, MAX_HEAD_SIZE, 128)};
    int32_t taps = fr_config_integer_or(g, "linear_conv_kernel_dim", 1, WINDOW + 1, 4);
    if (s.value_heads % s.key_heads != 0) {
        fr_refuse(g, FR_BAD_FILE,
                  "config.json: linear_num_value_heads is %d, not a multiple of the %d key heads",
                  s.value_heads, s.key_heads);
    }
    fr_call call = {.integers = {s.key_heads, s.value_heads, s.key_size, s.value_size},
                    .reals = {read_epsilon(g)}};
    fr_enter(g, "linear_attn");
    call.inputs[IN_QKV] = fr_linear(g, x, "in_proj_qkv", channel_count(s), false);
    call.inputs[IN_Z] = fr_linear(g, x, "in_proj_z", (int64_t)s.value_heads * s.value_size, false);
    call.inputs[IN_B] = fr_linear(g, x, "in_proj_b", s.value_heads, false);
    call.inputs[IN_A] = fr_linear(g, x, "in_proj_a", s.value_heads, false);
    call.inputs[IN_CONVOLUTION] = fr_matrix(g, "conv1d.weight", channel_count(s), taps);
    call.inputs[IN_LOG_DECAY] = fr_vector(g, "A_log", s.value_heads);
    call.inputs[IN_STEP_BIAS] = fr_vector(g, "dt_bias", s.value_heads);
    call.inputs[IN_GAIN] = fr_vector(g, "norm.weight", s.value_size);
    fr_value mixed = fr_name(g, fr_call_layer(g, DELTANET_LAYER, call), "norm");
    fr_value y = fr_linear(g, mixed, "out_proj", fr_width(g, x), false);
    fr_leave(g);
    return y;
}

static fr_value full_attention(fr_graph *g, fr_value x, const family *kind, fr_rope_desc rope) {
    int32_t size = rope.head_size;
    int64_t q_width = (int64_t)fr_config_size_or(g, "num_attention_heads", 16) * size;
    int64_t kv_width = (int64_t)fr_config_size_or(g, "num_key_value_heads", kind->kv_heads) * size;
    bool biased = fr_config_bool_or(g, "attention_bias", false);
    fr_enter(g, "self_attn");
    fr_value pairs = fr_linear(g, x, "q_proj", 2 * q_width, biased);
    fr_value k = fr_linear(g, x, "k_proj", kv_width, biased);
    fr_value v = fr_linear(g, x, "v_proj", kv_width, biased);
    fr_value q = fr_call_layer(g, QUERIES_LAYER, (fr_call){.inputs = {pairs}, .integers = {size}});
    q = fr_rope(g, norm(g, q, "q_norm", size), rope);
    k = fr_rope(g, norm(g, k, "k_norm", size), rope);
    fr_value mixed = fr_attention(g, q, k, v, (fr_attention_desc){.head_size = size});
    mixed = fr_call_layer(g, GATE_LAYER, (fr_call){.inputs = {pairs, mixed}, .integers = {size}});
    fr_value y = fr_linear(g, mixed, "o_proj", fr_width(g, x), biased);
    fr_leave(g);
    return y;
}

/* The shared expert's gate comes before its last product, which can then add the residual. */
static fr_value add_experts(fr_graph *g, fr_value residual, fr_value x) {
    fr_kit_experts block = {fr_config_size_or(g, "num_experts", 256),
                            fr_config_size_or(g, "moe_intermediate_size", 512), FR_SILU};
    fr_route_desc rule = {.chosen = fr_config_size_or(g, "num_experts_per_tok", 8),
                          .renormalise = true};
    int32_t shared_width = fr_config_size_or(g, "shared_expert_intermediate_size", 512);
    fr_enter(g, "mlp");
    fr_value routing = fr_route(g, fr_linear(g, x, "gate", block.count, false), rule);
    residual = fr_add(g, residual, fr_kit_gated_experts(g, x, routing, "experts", &block));
    fr_value share = fr_unary(g, FR_SIGMOID, fr_linear(g, x, "shared_expert_gate", 1, false), 0);
    fr_enter(g, "shared_expert");
    fr_value gate = fr_unary(g, FR_SILU, fr_linear(g, x, "gate_proj", shared_width, false), 0);
    fr_value inner = fr_multiply(g, gate, fr_linear(g, x, "up_proj", shared_width, false));
    fr_value y = fr_linear(g, fr_multiply(g, inner, share), "down_proj", fr_width(g, x), false);
    fr_leave(g);
    fr_leave(g);
    return fr_add(g, residual, y);
}

static fr_value decoder(fr_graph *g, fr_value x, const family *kind) {
    int32_t hidden = fr_width(g, x);
    int32_t layers = count_layers(g, kind);
    fr_kit_rope rope = fr_kit_read_rope_from(
        g, fr_config_size_or(g, "head_dim", 256),
        (fr_kit_rope_source){.type = "default",
                             .theta = fr_config_real_or(g, "rope_theta", 1e4),
                             .share = fr_config_real_or(g, "partial_rotary_factor", 0.25),
                             .context = fr_config_size_or(g, "max_position_embeddings", 32768)});
    fr_set_context(g, rope.context);
    for (int32_t i = 0; i < layers && fr_ok(g); i++) {
        fr_enter(g, "model.layers.%d", i);
        fr_value h = norm(g, fr_name(g, x, "input"), "input_layernorm", hidden);
        h = attends(g, i) ? full_attention(g, h, kind, rope.desc) : linear_attention(g, h);
        x = fr_add(g, x, h);
        h = norm(g, x, "post_attention_layernorm", hidden);
        if (kind->has_experts) {
            x = add_experts(g, x, h);
        } else {
            fr_kit_mlp mlp = {fr_config_size_or(g, "intermediate_size", 12288), FR_SILU};
            x = fr_add(g, x, fr_kit_gated_mlp(g, h, "mlp", &mlp));
        }
        fr_leave(g);
    }
    return norm(g, fr_name(g, x, "model.norm.input"), "model.norm", hidden);
}

static void build(fr_graph *g, const void *data) {
    fr_stored_prefix(g, "model.", "model.language_model.");
    fr_ignore(g, "model.visual.*");
    fr_ignore(g, "mtp.*");
    enter_text_config(g);
    int32_t vocabulary = fr_config_size_or(g, "vocab_size", 248320);
    bool text_ties_head = fr_config_bool_or(g, "tie_word_embeddings", false);

    fr_config_section(g, NULL);
    refuse_placeholder(g, "image_token_id", 248056, vocabulary,
                       "it stands for an image, and only text is supported");
    refuse_placeholder(g, "video_token_id", 248057, vocabulary,
                       "it stands for video, and only text is supported");

    enter_text_config(g);
    refuse_other_designs(g);
    fr_value table =
        fr_matrix(g, "model.embed_tokens.weight", vocabulary, fr_config_size(g, "hidden_size"));
    fr_value x = decoder(g, fr_embed(g, table, FR_BY_TOKEN), data);

    /* As in the reference, the top level decides whether the head is tied. */
    fr_config_section(g, NULL);
    fr_set_logits(g, fr_kit_head(g, x, table, vocabulary, text_ties_head));
    enter_text_config(g);
}

static void register_all(fr_registry *registry) {
    static const fr_architecture classes[] = {
        {.model_type = "qwen3_5", "Qwen3_5ForConditionalGeneration", build, &dense},
        {.model_type = "qwen3_5", "Qwen3_5ForCausalLM", build, &dense},
        {.model_type = "qwen3_5_text", "Qwen3_5ForCausalLM", build, &dense},
        {.model_type = "qwen3_5_moe", "Qwen3_5MoeForConditionalGeneration", build, &sparse},
        {.model_type = "qwen3_5_moe", "Qwen3_5MoeForCausalLM", build, &sparse},
        {.model_type = "qwen3_5_moe_text", "Qwen3_5MoeForCausalLM", build, &sparse},
    };
    static const fr_taps_hook taps = {FR_SIZED(fr_taps_hook), .layer_input = fr_kit_layer_input};
    add_deltanet_layer(registry);
    add_gating_layers(registry);
    for (size_t i = 0; i < COUNT_OF(classes); i++) {
        fr_add_architecture(registry, classes[i]);
    }
    fr_add_hook(registry, NULL, FR_TAPS_HOOK, &taps, FR_OPTIONAL);
}

FR_PLUGIN("qwen3-5", FERRULE_VERSION, register_all)
