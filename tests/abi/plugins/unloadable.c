/* Built once for each FAULT that must stop a plugin from loading. */
#include <ferrule/plugin.h>

enum { NO_ENTRY, NEWER_MINOR, NEWER_MAJOR, REQUIRED_HOOK, BAD_SIGNATURE };

static const int fault = FAULT;

static void build(fr_graph *g, const void *data) {
    (void)data;
    fr_refuse(g, FR_PLUGIN_ERROR, "a plugin that failed to load was used");
}

static const char *any_shape(fr_layer_shape *shape) {
    shape->output_width = 1;
    return NULL;
}

static void register_all(fr_registry *registry) {
    fr_add_architecture(registry, (fr_architecture){.model_type = "llama", .build = build});
    static const int32_t signature[] = {FR_ARG_OUTPUT, FR_ARG_INPUT(FR_MAX_LAYER_INPUTS)};
    if (fault == REQUIRED_HOOK) {
        fr_add_hook(registry, NULL, "example.org/telepathy/1", signature, FR_REQUIRED);
    } else if (fault == BAD_SIGNATURE) {
        fr_add_layer(registry, (fr_layer){.name = "test.unloadable",
                                          .shape = any_shape,
                                          .signature = signature,
                                          .signature_length = 2,
                                          .cpu = (fr_layer_function)build});
    }
}

const fr_plugin *fr_plugin_entry(void) {
    static const uint32_t newer_by[] = {
        [NEWER_MINOR] = 1, [NEWER_MAJOR] = 1 << 16, [BAD_SIGNATURE] = 0};
    static fr_plugin plugin = {sizeof plugin, 0, "unloadable", "1", register_all};
    plugin.abi_version = FR_ABI_VERSION + newer_by[FAULT];
    return &plugin;
}
