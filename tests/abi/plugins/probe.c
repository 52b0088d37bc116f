/* A model that uses what the bundled ones do not: the general layers, another plugin's layer, and
 * the hooks. Its config says what to override. probe_model.py computes the same in torch. */
#include <ferrule/ext/dtypes.h>
#include <ferrule/ext/metadata.h>
#include <ferrule/plugin.h>
#include <string.h>

enum { VOCABULARY = 97, CONTEXT = 256, WIDTH = 64, HEAD = 16, HALF = WIDTH / 2 };

static fr_value attend(fr_graph *g, fr_value x, const char *label) {
    static const float frequencies[] = {1.0F, 0.3F, 0.05F, 0.0F, 0.01F};
    fr_enter(g, "%s", label);
    fr_value h = fr_norm(g, x,
                         (fr_norm_desc){.epsilon = 1e-3F,
                                        .centred = 1,
                                        .gain = fr_vector(g, "gain", WIDTH),
                                        .bias = fr_vector(g, "bias", WIDTH),
                                        .gain_offset = 1});
    fr_rope_desc rope = {
        .head_size = HEAD, .frequencies = fr_constant(g, frequencies, 5), .interleaved = 1};
    fr_value q = fr_rope(g, fr_linear(g, h, "q", WIDTH, 1), rope);
    fr_value kv = fr_linear(g, h, "kv", HEAD, 0);
    fr_value mixed = fr_attention(
        g, q, fr_rope(g, kv, rope), fr_norm(g, kv, (fr_norm_desc){.epsilon = 1e-3F}),
        (fr_attention_desc){.head_size = HEAD, .scale = 0.4F, .soft_cap = 3, .label = label});
    x = fr_add(g, x, fr_scale(g, fr_linear(g, mixed, "o", WIDTH, 1), 0.7F));
    fr_leave(g);
    return x;
}

static void build(fr_graph *g, const void *data) {
    (void)data;
    fr_set_context(g, CONTEXT);
    fr_value x = fr_add(g, fr_embed(g, fr_matrix(g, "tokens", VOCABULARY, WIDTH), FR_BY_TOKEN),
                        fr_embed(g, fr_matrix(g, "positions", CONTEXT, WIDTH), FR_BY_POSITION));
    x = fr_name(g, attend(g, x, "plain"), "middle");
    x = attend(g, x, "tuned");

    fr_value left = fr_unary(g, FR_GELU_TANH, fr_linear(g, x, "left", HALF, 1), 0);
    fr_value right = fr_call_layer(
        g, fr_config_string_or(g, "layer", "test.twist"),
        (fr_call){.inputs = {fr_slice(g, x, 3, HALF),
                             fr_vector(g, "twist", fr_config_size_or(g, "twist_width", HALF))},
                  .integers = {(int32_t)fr_config_integer(g, "shift", -9, 9)},
                  .reals = {0.01F}});
    x = fr_concat(g, left, right);
    x = fr_binary(g, FR_SUBTRACT, x, fr_reduce(g, FR_REDUCE_MAX, x, 1));
    x = fr_multiply(g, x, fr_vector(g, "scalar", 1));
    fr_set_logits(g, fr_unary(g, FR_SOFT_CAP, fr_linear(g, x, "head", VOCABULARY, 0), 8));
}

static int32_t setting(fr_graph *g, const char *key) {
    return fr_config_integer_or(g, key, INT32_MIN, INT32_MAX, 0);
}

static void override_group(fr_graph *g, const fr_group_info *group, fr_group_override *changes) {
    if (strcmp(group->label, "tuned") == 0) {
        changes->block_size = setting(g, "block_size");
        changes->cache_dtype = setting(g, "cache_dtype");
        changes->split_tokens = setting(g, "split_tokens");
        changes->heads_per_task = setting(g, "heads_per_task");
        changes->graph_capture = setting(g, "graph_capture");
    }
}

static int32_t allows(fr_graph *g, fr_dtype dtype) { return dtype != setting(g, "bad_dtype"); }

static void register_all(fr_registry *registry) {
    static const fr_metadata_hook metadata = {FR_SIZED(fr_metadata_hook), 0, override_group};
    static const fr_dtypes_hook dtypes = {FR_SIZED(fr_dtypes_hook), 0, allows};
    fr_add_architecture(registry, (fr_architecture){.model_type = "probe", .build = build});
    fr_add_hook(registry, "probe", FR_METADATA_HOOK, &metadata, FR_REQUIRED);
    fr_add_hook(registry, "probe", "example.org/telepathy/1", &metadata, FR_OPTIONAL);
    fr_add_hook(registry, "probe", "dtypes/999", &metadata, FR_OPTIONAL);
    fr_add_hook(registry, "probe", FR_DTYPES_HOOK, &dtypes, FR_REQUIRED);
}

FR_PLUGIN("probe", "1", register_all)
