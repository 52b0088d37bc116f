/* The entry point, and the registering of architectures, layers and capability hooks.
 *
 * Every call here is [register]. Each copies its struct or hook table, and the strings and
 * signature of an architecture or layer. Functions, `data` and all that a hook table points to must
 * stay valid for the life of the process. None returns an error: a fault sticks to the registry and
 * fails the plugin's load, with nothing of it registered. */
#ifndef FERRULE_PLUGIN_REGISTRATION_H
#define FERRULE_PLUGIN_REGISTRATION_H

#include <ferrule/base.h>
#include <ferrule/plugin/graph_api.h>
#include <ferrule/plugin/layer.h>

typedef struct fr_registry fr_registry;

typedef struct fr_plugin {
    uint32_t struct_size;
    uint32_t abi_version; /* the oldest that it needs: any later minor of that major loads it */
    const char *name;
    const char *version;
    void (*register_all)(fr_registry *registry);
} fr_plugin;

/* The plugin's one export. Returns a static object, and may be called any number of times. */
FR_API const fr_plugin *fr_plugin_entry(void);

/* Defines fr_plugin_entry. */
#define FR_PLUGIN(name, version, register_all)                                                     \
    const fr_plugin *fr_plugin_entry(void) {                                                       \
        static const fr_plugin plugin = {sizeof(fr_plugin), FR_ABI_VERSION, name, version,         \
                                         register_all};                                            \
        return &plugin;                                                                            \
    }

typedef struct fr_architecture {
    uint32_t struct_size;
    uint32_t reserved;      /* zero */
    const char *model_type; /* as config.json has it */
    /* If set, a config that lists "architectures" must list this one, so that a classifier is never
     * run as a language model. */
    const char *class_name;
    /* [build] Describes the forward pass. The graph handle lives for the call. */
    void (*build)(fr_graph *graph, const void *data);
    const void *data;
} fr_architecture;

typedef int32_t fr_hook_need;
enum {
    FR_OPTIONAL = 0, /* a runtime that does not know the id leaves the hook out */
    FR_REQUIRED = 1, /* such a runtime refuses the plugin */
};

typedef struct fr_registry_api {
    uint32_t struct_size;
    uint32_t abi_version; /* the runtime's */
    void (*add_architecture)(fr_registry *registry, const fr_architecture *architecture);
    void (*add_layer)(fr_registry *registry, const fr_layer *layer);
    void (*add_hook)(fr_registry *registry, const char *model_type, const char *id,
                     const void *table, fr_hook_need need);
} fr_registry_api;

/* Lives for the call to register_all. The runtime's own state follows this member. */
struct fr_registry {
    const fr_registry_api *api;
};

static inline void fr_add_architecture(fr_registry *registry, fr_architecture architecture) {
    architecture.struct_size = sizeof architecture;
    registry->api->add_architecture(registry, &architecture);
}

/* Any plugin in the same runtime can then use the layer by name. */
static inline void fr_add_layer(fr_registry *registry, fr_layer layer) {
    layer.struct_size = sizeof layer;
    registry->api->add_layer(registry, &layer);
}

/* Gives a capability to an architecture that this plugin has already added, or with a NULL
 * model_type to all of those. The id is "name/revision"; ext/ defines the ids and their tables. */
static inline void fr_add_hook(fr_registry *registry, const char *model_type, const char *id,
                               const void *table, fr_hook_need need) {
    registry->api->add_hook(registry, model_type, id, table, need);
}

#endif
