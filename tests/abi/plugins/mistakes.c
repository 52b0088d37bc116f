/* An architecture that makes the mistake which its config names. */
#include <ferrule/ext/dtypes.h>
#include <ferrule/plugin.h>
#include <string.h>

static int32_t makes(fr_graph *g, const char *mistake) {
    return strcmp(fr_config_string(g, "mistake"), mistake) == 0;
}

static fr_value misuse_experts(fr_graph *g, fr_value x, fr_value table) {
    fr_value stack = fr_stack(g, "stack", 4, 16, 16);
    fr_value scores = fr_slice(g, x, 0, makes(g, "other experts") ? 5 : 4);
    fr_route_desc choice = {.chosen = 2};
    fr_experts_desc experts = {.up = stack, .down = makes(g, "matrix as stack") ? table : stack};
    if (makes(g, "stack as matrix")) {
        return fr_matmul(g, x, stack, (fr_value){0});
    }
    if (makes(g, "expert scales")) {
        choice.expert_scales = fr_vector(g, "scales", 3);
    }
    if (makes(g, "narrow gate")) {
        experts.gate = fr_stack(g, "gate", 4, 8, 16);
    }
    return fr_experts(g, x,
                      makes(g, "odd routing") ? fr_slice(g, x, 0, 3) : fr_route(g, scores, choice),
                      experts);
}

static fr_value misuse(fr_graph *g, fr_value x, fr_value table) {
    if (makes(g, "widths")) {
        return fr_add(g, x, fr_vector(g, "short", 3));
    }
    if (makes(g, "slice")) {
        return fr_slice(g, x, 9, 8);
    }
    if (makes(g, "invented value")) {
        return fr_add(g, x, (fr_value){12345});
    }
    if (makes(g, "matrix as value")) {
        return fr_add(g, x, table);
    }
    if (makes(g, "value as matrix")) {
        return fr_matmul(g, x, x, (fr_value){0});
    }
    if (makes(g, "two shapes")) {
        return fr_vector(g, "table", 16);
    }
    if (makes(g, "both ways round")) {
        return fr_embed(g, fr_transposed_matrix(g, "table", 20, 16), FR_BY_TOKEN);
    }
    if (makes(g, "late prefix")) {
        fr_optional_prefix(g, "model.");
    }
    if (makes(g, "late refusal")) {
        fr_refuse_token(g, 3, 0, "it is too late");
    }
    if (makes(g, "nothing to share")) {
        return fr_shared_attention(g, x, x);
    }
    if (makes(g, "head size")) {
        return fr_attention(g, x, x, x, (fr_attention_desc){.head_size = 4});
    }
    if (makes(g, "small table")) {
        return fr_embed(g, table, FR_BY_POSITION);
    }
    if (makes(g, "value as weight") || makes(g, "matrix as gain")) {
        fr_value gain = makes(g, "matrix as gain") ? table : x;
        return fr_call_layer(g, "test.twist", (fr_call){.inputs = {x, gain}});
    }
    while (makes(g, "endless") && fr_ok(g)) {
        x = fr_scale(g, x, 2);
    }
    return misuse_experts(g, x, table);
}

static void build(fr_graph *g, const void *data) {
    (void)data;
    fr_value table = fr_matrix(g, "table", 20, 16);
    fr_value x = misuse(g, fr_embed(g, table, FR_BY_TOKEN), table);
    if (makes(g, "open scope")) {
        fr_enter(g, "block");
    }
    if (!makes(g, "no context")) {
        fr_set_context(g, 32);
    }
    if (!makes(g, "no logits")) {
        fr_set_logits(g, fr_matmul(g, x, table, (fr_value){0}));
    }
}

static int32_t allows(fr_graph *g, fr_dtype dtype) {
    if (makes(g, "late context")) {
        fr_set_context(g, 4096);
    }
    return dtype == FR_FLOAT32;
}

static void register_all(fr_registry *registry) {
    static const fr_dtypes_hook dtypes = {FR_SIZED(fr_dtypes_hook), 0, allows};
    fr_add_architecture(registry, (fr_architecture){.model_type = "mistakes", .build = build});
    fr_add_hook(registry, NULL, FR_DTYPES_HOOK, &dtypes, FR_REQUIRED);
}

FR_PLUGIN("mistakes", "1", register_all)
