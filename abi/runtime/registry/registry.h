/* The plugins of one runtime, and what they registered. Nothing changes once it is created. */
#ifndef FERRULE_REGISTRY_REGISTRY_H
#define FERRULE_REGISTRY_REGISTRY_H

#include "support/array.h"
#include "support/json.h"
#include "support/report.h"

#include <ferrule/ext/drafter.h>
#include <ferrule/ext/dtypes.h>
#include <ferrule/ext/gguf.h>
#include <ferrule/ext/metadata.h>
#include <ferrule/ext/pooling.h>
#include <ferrule/ext/prompt.h>
#include <ferrule/ext/routing.h>
#include <ferrule/ext/taps.h>
#include <ferrule/ext/transform.h>
#include <ferrule/host/model.h>
#include <ferrule/plugin/registration.h>
#include <stdatomic.h>

#define BUNDLED_PLUGINS "ferrule/plugins" /* in the library's folder */

enum { MAX_REGISTERED_NAME = 128 };

/* A hook that was not offered has struct_size 0. */
typedef struct hook_set {
    fr_dtypes_hook dtypes;
    fr_metadata_hook metadata;
    fr_prompt_hook prompt;
    fr_routing_hook routing;
    fr_taps_hook taps;
} hook_set;

typedef struct architecture {
    char model_type[MAX_REGISTERED_NAME];
    char class_name[MAX_REGISTERED_NAME]; /* may be empty */
    void (*build)(fr_graph *graph, const void *data);
    const void *data;
    hook_set hooks;
} architecture;

typedef struct registered_layer {
    char name[MAX_REGISTERED_NAME];
    int32_t signature[FR_MAX_LAYER_PARAMETERS];
    fr_layer layer; /* without its name and signature, which are above */
} registered_layer;

typedef struct plugin {
    char *path;
    fr_plugin entry;
    ARRAY(architecture) architectures;
    ARRAY(registered_layer) layers;
    ARRAY(fr_drafter_hook) drafters;
    ARRAY(fr_transform_hook) transforms;
    ARRAY(fr_pooling_hook) poolers;
    ARRAY(fr_gguf_hook) gguf_families;
    ARRAY(fr_gguf_tokenizer_hook) gguf_tokenizers;
} plugin;

typedef struct skipped_file {
    char *path;
    char *reason;
} skipped_file;

struct fr_runtime {
    atomic_int references;
    char *library_folder;
    ARRAY(plugin) plugins; /* in order of precedence */
    ARRAY(skipped_file) skipped;
};

fr_runtime *runtime_retain(fr_runtime *runtime);

fr_status runtime_find_architecture(const fr_runtime *runtime, json_object *config,
                                    const plugin **owner, const architecture **found,
                                    fr_error *error);

/* NULL if no plugin has it. */
const registered_layer *runtime_find_layer(const fr_runtime *runtime, const char *name);

/* The one of this name that has `apply`, or NULL. */
const fr_transform_hook *runtime_find_transform(const fr_runtime *runtime, const char *name);

/* Loads the library and runs its registration. On success the caller releases the plugin. */
fr_status plugin_load(const char *path, plugin *loaded, fr_error *error);
fr_status plugin_register(plugin *loading, fr_error *error);
void plugin_release(plugin *loaded);

/* FR_UNSUPPORTED, naming both versions, unless this runtime serves `who`. */
fr_status check_abi_version(uint32_t needed, const char *who, fr_error *error);

/* Adds the list "capabilities": the ids of these hooks, or with NULL, of all that are known. */
void report_capabilities(report *out, const hook_set *hooks);

#endif
