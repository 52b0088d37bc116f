/* A decoder with a windowed and a full layer, and the layer toy.wave, whose functions the build
 * names in ON_CPU and ON_CUDA. With ECHO_ON_CPU it also has two layers of toy.echo. Its config has
 * only optional keys. */
#include "layers.h"
#include "state_layers.h"

#include <ferrule/ext/dtypes.h>
#include <ferrule/ext/metadata.h>
#include <ferrule/ext/routing.h>
#include <ferrule/kit/blocks.h>
#include <ferrule/plugin.h>
#include <signal.h>

#ifndef ON_CPU
#define ON_CPU NULL
#endif
#ifndef ON_CUDA
#define ON_CUDA NULL
#endif
#ifndef ECHO_ON_CPU
#define ECHO_ON_CPU NULL
#endif
#ifndef ECHO_ON_CUDA
#define ECHO_ON_CUDA NULL
#endif

static echo_function *const echo_cpu_function = ECHO_ON_CPU;

enum { VOCABULARY = 211, WIDTH = 64, HEAD = 16 };

static fr_value wave_if(fr_graph *g, const char *key, fr_value x) {
    return fr_config_bool_or(g, key, 1) ? fr_call_layer(g, "toy.wave", (fr_call){.inputs = {x}})
                                        : x;
}

static void build(fr_graph *g, const void *data) {
    (void)data;
    if (fr_config_bool_or(g, "crash", 0)) {
        (void)raise(SIGSEGV);
    }
    fr_set_context(g, fr_config_size_or(g, "context", 1024));
    fr_value x = fr_embed(g, fr_matrix(g, "tokens", VOCABULARY, WIDTH), FR_BY_TOKEN);
    x = wave_if(g, "wave_at_input", x);
    for (int32_t i = 0; i < 2 && echo_cpu_function; i++) {
        x = fr_call_layer(g, "toy.echo", (fr_call){.inputs = {x}});
    }
    for (int32_t i = 0; i < 2 && fr_config_bool_or(g, "attends", 1); i++) {
        int32_t window = i == 0 ? fr_config_size_or(g, "window", 24) : 0;
        fr_kit_attention attention = {
            .desc = {.head_size = HEAD, .window = window}, .heads = 4, .kv_heads = 2};
        fr_enter(g, "layers.%d", i);
        fr_value h = fr_rms_norm(g, x, "norm", WIDTH, 1e-5F);
        x = fr_add(g, x, fr_kit_self_attention(g, h, "attention", &attention));
        fr_leave(g);
    }
    x = fr_rms_norm(g, wave_if(g, "wave_at_head", x), "norm", WIDTH, 1e-5F);
    fr_set_logits(g, fr_linear(g, x, "head", VOCABULARY, 0));
}

static void override_group(fr_graph *g, const fr_group_info *group, fr_group_override *changes) {
    if (group->window) {
        changes->block_size = fr_config_size_or(g, "block_size", 0);
        changes->graph_capture = fr_config_size_or(g, "graph_capture", 0);
    }
}

static int32_t allows(fr_graph *g, fr_dtype dtype) {
    return dtype != FR_FLOAT32 || fr_config_bool_or(g, "allows_float32", 1);
}

/* Tokens 1 to 9 count as token 0 in the cache. The data says whether they are embedded so too. */
static fr_routed_token route(const void *data, uint64_t carry, int32_t token) {
    int32_t key = token < 10 ? 0 : token;
    return (fr_routed_token){carry, data ? key : token, 0, key};
}

static void create_router(fr_graph *g, fr_token_router *router) {
    static char embeds_the_key;
    if (fr_config_has(g, "keys_are_right")) {
        router->route = route;
        router->data = fr_config_bool_or(g, "keys_are_right", 0) ? &embeds_the_key : NULL;
    }
}

static const char *wave_shape(fr_layer_shape *shape) {
    shape->output_width = shape->input_widths[0];
    shape->scratch_bytes_per_row = sizeof(float);
    return NULL;
}

static const char *echo_shape(fr_layer_shape *shape) {
    shape->output_width = shape->input_widths[0];
    shape->state_floats = 2 * shape->input_widths[0];
    return NULL;
}

static void register_echo(fr_registry *registry) {
    static const int32_t signature[] = {FR_ARG_OUTPUT,       FR_ARG_INPUT(0),  FR_ARG_OUTPUT_WIDTH,
                                        FR_ARG_RUNS,         FR_ARG_RUN_COUNT, FR_ARG_TARGETS,
                                        FR_ARG_STATE_OFFSET, FR_ARG_STREAM};
    fr_add_layer(registry, (fr_layer){.name = "toy.echo",
                                      .shape = echo_shape,
                                      .signature = signature,
                                      .signature_length = sizeof signature / sizeof signature[0],
                                      .graph_capture = FR_CAPTURE_ALWAYS,
                                      .cpu = (fr_layer_function)echo_cpu_function,
                                      .cuda = (fr_layer_function)ECHO_ON_CUDA});
}

static void register_all(fr_registry *registry) {
    static const int32_t signature[] = {FR_ARG_OUTPUT,       FR_ARG_INPUT(0),  FR_ARG_ROWS,
                                        FR_ARG_OUTPUT_WIDTH, FR_ARG_POSITIONS, FR_ARG_SCRATCH,
                                        FR_ARG_STREAM};
    static const fr_metadata_hook metadata = {FR_SIZED(fr_metadata_hook), 0, override_group};
    static const fr_dtypes_hook dtypes = {FR_SIZED(fr_dtypes_hook), 0, allows};
    static const fr_routing_hook routing = {FR_SIZED(fr_routing_hook), 0, create_router};
    fr_add_layer(registry, (fr_layer){.name = "toy.wave",
                                      .shape = wave_shape,
                                      .signature = signature,
                                      .signature_length = sizeof signature / sizeof signature[0],
                                      .graph_capture = FR_CAPTURE_ALWAYS,
                                      .cpu = (fr_layer_function)ON_CPU,
                                      .cuda = (fr_layer_function)ON_CUDA});
    if (echo_cpu_function) {
        register_echo(registry);
    }
    fr_add_architecture(registry, (fr_architecture){.model_type = "toy", .build = build});
    fr_add_hook(registry, NULL, FR_METADATA_HOOK, &metadata, FR_REQUIRED);
    fr_add_hook(registry, NULL, FR_DTYPES_HOOK, &dtypes, FR_REQUIRED);
    fr_add_hook(registry, NULL, FR_ROUTING_HOOK, &routing, FR_REQUIRED);
}

FR_PLUGIN("toy", "1", register_all)
