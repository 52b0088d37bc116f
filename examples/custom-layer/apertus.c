/* Apertus, whose activation xIELU is not built in, and so is a layer of this plugin's own. That
 * layer has a function for the CPU alone: CUDA refuses the model and names the layer. */
#include <ferrule/kit/blocks.h>
#include <ferrule/kit/rope.h>
#include <ferrule/plugin.h>
#include <math.h>
#include <stdbool.h>

#define XIELU "example.xielu"

static float softplus(float x) { return fmaxf(x, 0) + log1pf(expf(-fabsf(x))); }

/* Rows come from many sequences, so each row's result may depend on that row alone. */
static int32_t xielu_on_cpu(float *out, const float *x, int32_t rows, int32_t width,
                            const float *alpha_p, const float *alpha_n, const float *beta,
                            const float *epsilon) {
    float above = softplus(*alpha_p);
    float below = softplus(*alpha_n) + *beta;
    for (int64_t i = 0; i < (int64_t)rows * width; i++) {
        float bend =
            x[i] > 0 ? above * x[i] * x[i] : below * (expm1f(fminf(x[i], *epsilon)) - x[i]);
        out[i] = bend + *beta * x[i];
    }
    return 0;
}

/* That function's parameters, in order. The indices are those of fr_call.inputs. */
static const int32_t xielu_signature[] = {
    FR_ARG_OUTPUT,    FR_ARG_INPUT(0),  FR_ARG_ROWS,      FR_ARG_OUTPUT_WIDTH,
    FR_ARG_WEIGHT(1), FR_ARG_WEIGHT(2), FR_ARG_WEIGHT(3), FR_ARG_WEIGHT(4),
};

/* Other plugins can use the layer too, so it checks what it is given. */
static const char *xielu_shape(fr_layer_shape *shape) {
    for (int32_t i = 1; i < shape->input_count; i++) {
        if (shape->input_widths[i] != 1) {
            return "each input after the first must be one number";
        }
    }
    shape->output_width = shape->input_widths[0];
    return NULL;
}

static fr_value xielu(fr_graph *g, fr_value x, const char *name) {
    static const char *const weights[] = {"alpha_p", "alpha_n", "beta", "eps"};
    fr_call call = {.inputs = {x}};
    fr_enter(g, "%s", name);
    for (size_t i = 0; i < sizeof weights / sizeof weights[0]; i++) {
        call.inputs[1 + i] = fr_vector(g, weights[i], 1);
    }
    fr_value y = fr_call_layer(g, XIELU, call);
    fr_leave(g);
    return fr_name(g, y, name);
}

static fr_kit_attention read_attention(fr_graph *g, int32_t hidden) {
    int32_t heads = fr_config_size(g, "num_attention_heads");
    int32_t head_size = fr_config_size_or(g, "head_dim", hidden / heads);
    bool biased = fr_config_bool_or(g, "attention_bias", false);
    fr_kit_rope rope = fr_kit_read_rope(g, head_size);
    fr_set_context(g, rope.context);
    return (fr_kit_attention){.desc = {.head_size = head_size},
                              .rope = rope.desc,
                              .heads = heads,
                              .kv_heads = fr_config_size_or(g, "num_key_value_heads", heads),
                              .input_bias = biased,
                              .output_bias = biased,
                              .head_norms = true,
                              .epsilon = (float)fr_config_real(g, "rms_norm_eps")};
}

static void build(fr_graph *g, const void *data) {
    (void)data;
    if (strcmp(fr_config_string_or(g, "hidden_act", "xielu"), "xielu") != 0) {
        fr_refuse(g, FR_UNSUPPORTED, "config.json: hidden_act must be xielu");
    }
    int32_t vocabulary = fr_config_size(g, "vocab_size");
    int32_t hidden = fr_config_size(g, "hidden_size");
    int32_t inner = fr_config_size(g, "intermediate_size");
    fr_kit_attention attention = read_attention(g, hidden);

    fr_value table = fr_matrix(g, "model.embed_tokens.weight", vocabulary, hidden);
    fr_value x = fr_embed(g, table, FR_BY_TOKEN);
    for (int32_t i = 0; i < fr_config_size(g, "num_hidden_layers") && fr_ok(g); i++) {
        fr_enter(g, "model.layers.%d", i);
        fr_value h = fr_rms_norm(g, x, "attention_layernorm", hidden, attention.epsilon);
        x = fr_add(g, x, fr_kit_self_attention(g, h, "self_attn", &attention));
        h = fr_rms_norm(g, x, "feedforward_layernorm", hidden, attention.epsilon);
        h = xielu(g, fr_linear(g, h, "mlp.up_proj", inner, false), "mlp.act_fn");
        x = fr_add(g, x, fr_linear(g, h, "mlp.down_proj", hidden, false));
        fr_leave(g);
    }
    x = fr_rms_norm(g, x, "model.norm", hidden, attention.epsilon);
    fr_set_logits(g, fr_kit_head(g, x, table, vocabulary, false));
}

static void register_all(fr_registry *registry) {
    fr_add_layer(registry,
                 (fr_layer){.name = XIELU,
                            .shape = xielu_shape,
                            .signature = xielu_signature,
                            .signature_length = sizeof xielu_signature / sizeof xielu_signature[0],
                            .cpu = (fr_layer_function)xielu_on_cpu});
    fr_add_architecture(registry, (fr_architecture){.model_type = "apertus",
                                                    .class_name = "ApertusForCausalLM",
                                                    .build = build});
}

FR_PLUGIN("apertus", "1.0", register_all)
