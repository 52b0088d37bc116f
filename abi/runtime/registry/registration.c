/* The table that a plugin registers through. */
#include "registry/registry.h"
#include "support/boundary.h"

#include <string.h>

typedef struct registration {
    fr_registry handle;
    plugin *plugin;
    fr_status status;
    fr_error *error;
} registration;

static const struct known_hook {
    const char *id;
    size_t offset;
    size_t size;
} known_hooks[] = {
    {FR_DTYPES_HOOK, offsetof(hook_set, dtypes), sizeof(fr_dtypes_hook)},
    {FR_METADATA_HOOK, offsetof(hook_set, metadata), sizeof(fr_metadata_hook)},
    {FR_PROMPT_HOOK, offsetof(hook_set, prompt), sizeof(fr_prompt_hook)},
    {FR_ROUTING_HOOK, offsetof(hook_set, routing), sizeof(fr_routing_hook)},
    {FR_TAPS_HOOK, offsetof(hook_set, taps), sizeof(fr_taps_hook)},
};

static const struct known_hook *find_hook(const char *id) {
    for (size_t i = 0; id && i < COUNT_OF(known_hooks); i++) {
        if (strcmp(id, known_hooks[i].id) == 0) {
            return &known_hooks[i];
        }
    }
    return NULL;
}

static fr_status copy_name(char *to, const char *name, const char *what, fr_error *error) {
    if (!name || !*name || strlen(name) >= MAX_REGISTERED_NAME) {
        return FR_FAIL(error, FR_PLUGIN_ERROR, "%s must have 1 to %d bytes", what,
                       MAX_REGISTERED_NAME - 1);
    }
    memcpy(to, name, strlen(name) + 1);
    return FR_OK;
}

static fr_status register_architecture(plugin *owner, const fr_architecture *theirs,
                                       fr_error *error) {
    fr_architecture given;
    FR_TRY(import_struct(&given, sizeof given, theirs, "fr_architecture", error));
    architecture added = {.build = given.build, .data = given.data};
    FR_TRY(copy_name(added.model_type, given.model_type, "an architecture's model_type", error));
    if (given.class_name) {
        FR_TRY(copy_name(added.class_name, given.class_name, "a class_name", error));
    }
    if (!given.build) {
        return FR_FAIL(error, FR_PLUGIN_ERROR, "the architecture %s has no build function",
                       added.model_type);
    }
    return ARRAY_PUSH(&owner->architectures, added) ? FR_OK : FR_FAIL_MEMORY(error);
}

static bool is_parameter(int32_t code) {
    int32_t index = code & 0xFF;
    int32_t kind = code - index;
    if (kind == FR_ARG_INPUT(0) || kind == FR_ARG_WEIGHT(0) || kind == FR_ARG_INPUT_WIDTH(0)) {
        return index < FR_MAX_LAYER_INPUTS;
    }
    if (kind == FR_ARG_INTEGER(0) || kind == FR_ARG_REAL(0)) {
        return index < FR_MAX_LAYER_SETTINGS;
    }
    return code >= FR_ARG_OUTPUT && code <= FR_ARG_STATE_OFFSET;
}

static const char *layer_fault(const fr_layer *layer) {
    if (!layer->shape) {
        return "it has no shape rule";
    }
    if (!layer->cpu && !layer->cuda) {
        return "it has a function for no device";
    }
    if (layer->graph_capture < FR_CAPTURE_DEFAULT || layer->graph_capture > FR_CAPTURE_NEVER) {
        return "its graph_capture is unknown";
    }
    if (!layer->signature || layer->signature_length > FR_MAX_LAYER_PARAMETERS) {
        return "its signature is missing or too long";
    }
    bool writes = false;
    for (int32_t i = 0; i < layer->signature_length; i++) {
        if (!is_parameter(layer->signature[i])) {
            return "its signature has an unknown parameter";
        }
        writes |= layer->signature[i] == FR_ARG_OUTPUT;
    }
    return writes ? NULL : "its signature lacks FR_ARG_OUTPUT";
}

static fr_status register_layer(plugin *owner, const fr_layer *theirs, fr_error *error) {
    registered_layer added = {0};
    fr_layer *layer = &added.layer;
    FR_TRY(import_struct(layer, sizeof *layer, theirs, "fr_layer", error));
    FR_TRY(copy_name(added.name, layer->name, "a layer's name", error));
    const char *fault = layer_fault(layer);
    if (fault) {
        return FR_FAIL(error, FR_PLUGIN_ERROR, "the layer %s is refused: %s", added.name, fault);
    }
    memcpy(added.signature, layer->signature, (size_t)layer->signature_length * sizeof(int32_t));
    layer->name = NULL;
    layer->signature = NULL;
    if (layer->graph_capture == FR_CAPTURE_DEFAULT) {
        layer->graph_capture = FR_CAPTURE_NEVER;
    }
    return ARRAY_PUSH(&owner->layers, added) ? FR_OK : FR_FAIL_MEMORY(error);
}

static fr_status register_drafter(plugin *owner, const char *model_type, const void *table,
                                  fr_error *error) {
    fr_drafter_hook added;
    char name[MAX_REGISTERED_NAME];
    FR_TRY(import_struct(&added, sizeof added, table, "fr_drafter_hook", error));
    FR_TRY(copy_name(name, added.name, "a drafter's name", error));
    if (model_type || !added.build) {
        return FR_FAIL(error, FR_PLUGIN_ERROR,
                       "the drafter %s needs a build function, and no model_type", name);
    }
    return ARRAY_PUSH(&owner->drafters, added) ? FR_OK : FR_FAIL_MEMORY(error);
}

static fr_status register_transform(plugin *owner, const char *model_type, const void *table,
                                    fr_error *error) {
    fr_transform_hook added;
    char name[MAX_REGISTERED_NAME];
    FR_TRY(import_struct(&added, sizeof added, table, "fr_transform_hook", error));
    FR_TRY(copy_name(name, added.name, "a transform's name", error));
    if (model_type || !(added.load ? added.config_file && added.weights_file : !!added.apply)) {
        return FR_FAIL(error, FR_PLUGIN_ERROR,
                       "the transform %s needs apply, or load and its files, and no model_type",
                       name);
    }
    return ARRAY_PUSH(&owner->transforms, added) ? FR_OK : FR_FAIL_MEMORY(error);
}

static fr_status register_pooler(plugin *owner, const char *model_type, const void *table,
                                 fr_error *error) {
    fr_pooling_hook added;
    char name[MAX_REGISTERED_NAME];
    FR_TRY(import_struct(&added, sizeof added, table, "fr_pooling_hook", error));
    FR_TRY(copy_name(name, added.name, "a pooler's name", error));
    if (model_type || !added.build || !added.marker_file) {
        return FR_FAIL(error, FR_PLUGIN_ERROR,
                       "the pooler %s needs a build function and a marker file, and no model_type",
                       name);
    }
    return ARRAY_PUSH(&owner->poolers, added) ? FR_OK : FR_FAIL_MEMORY(error);
}

static bool has_known_entries(const fr_gguf_hook *hook) {
    for (const fr_gguf_key *key = hook->keys; key->stored; key++) {
        if (key->source < FR_GGUF_KEY || key->source > FR_GGUF_IF_ABSENT ||
            (key->source != FR_GGUF_KEY && !key->config_key)) {
            return false;
        }
    }
    for (const fr_gguf_tensor *each = hook->tensors; each->stored; each++) {
        if (!each->name || each->change < FR_GGUF_UNCHANGED || each->change > FR_GGUF_NEGATED_EXP) {
            return false;
        }
    }
    return true;
}

static fr_status register_gguf_family(plugin *owner, const char *model_type, const void *table,
                                      fr_error *error) {
    fr_gguf_hook added;
    char name[MAX_REGISTERED_NAME];
    FR_TRY(import_struct(&added, sizeof added, table, "fr_gguf_hook", error));
    FR_TRY(copy_name(name, added.architecture, "a GGUF architecture", error));
    if (model_type || !added.config || !added.keys || !added.tensors ||
        !has_known_entries(&added)) {
        return FR_FAIL(error, FR_PLUGIN_ERROR,
                       "the GGUF architecture %s needs a config, two tables whose entries are "
                       "whole and of known kinds, and no model_type",
                       name);
    }
    return ARRAY_PUSH(&owner->gguf_families, added) ? FR_OK : FR_FAIL_MEMORY(error);
}

static fr_status register_gguf_tokenizer(plugin *owner, const char *model_type, const void *table,
                                         fr_error *error) {
    fr_gguf_tokenizer_hook added;
    char name[MAX_REGISTERED_NAME];
    FR_TRY(import_struct(&added, sizeof added, table, "fr_gguf_tokenizer_hook", error));
    FR_TRY(copy_name(name, added.model, "a GGUF tokenizer's model", error));
    if (model_type || added.start_token < FR_GGUF_START_IF_SET ||
        added.start_token > FR_GGUF_START_ALWAYS) {
        return FR_FAIL(error, FR_PLUGIN_ERROR,
                       "the GGUF tokenizer %s needs a known start_token, and no model_type", name);
    }
    return ARRAY_PUSH(&owner->gguf_tokenizers, added) ? FR_OK : FR_FAIL_MEMORY(error);
}

/* Those that belong to no architecture. */
static const struct plugin_hook {
    const char *id;
    fr_status (*add)(plugin *owner, const char *model_type, const void *table, fr_error *error);
} plugin_hooks[] = {
    {FR_DRAFTER_HOOK, register_drafter},
    {FR_GGUF_HOOK, register_gguf_family},
    {FR_GGUF_TOKENIZER_HOOK, register_gguf_tokenizer},
    {FR_POOLING_HOOK, register_pooler},
    {FR_TRANSFORM_HOOK, register_transform},
};

static const struct plugin_hook *find_plugin_hook(const char *id) {
    for (size_t i = 0; id && i < COUNT_OF(plugin_hooks); i++) {
        if (strcmp(id, plugin_hooks[i].id) == 0) {
            return &plugin_hooks[i];
        }
    }
    return NULL;
}

void report_capabilities(report *out, const hook_set *hooks) {
    report_open_list(out, "capabilities");
    for (size_t i = 0; i < COUNT_OF(known_hooks); i++) {
        uint32_t struct_size = 1;
        if (hooks) {
            memcpy(&struct_size, (const char *)hooks + known_hooks[i].offset, sizeof struct_size);
        }
        if (struct_size) {
            report_string(out, NULL, known_hooks[i].id);
        }
    }
    for (size_t i = 0; !hooks && i < COUNT_OF(plugin_hooks); i++) {
        report_string(out, NULL, plugin_hooks[i].id);
    }
    report_close(out);
}

static fr_status register_hook(plugin *owner, const char *model_type, const char *id,
                               const void *table, fr_hook_need need, fr_error *error) {
    const struct plugin_hook *of_plugin = find_plugin_hook(id);
    if (of_plugin) {
        return of_plugin->add(owner, model_type, table, error);
    }
    const struct known_hook *hook = find_hook(id);
    if (!hook) {
        return need == FR_OPTIONAL
                   ? FR_OK
                   : FR_FAIL(error, FR_UNSUPPORTED,
                             "it requires the capability %s, which this runtime does not have",
                             id ? id : "(null)");
    }
    bool attached = false;
    for (size_t i = 0; i < owner->architectures.count; i++) {
        architecture *target = &owner->architectures.items[i];
        if (model_type && strcmp(model_type, target->model_type) != 0) {
            continue;
        }
        char *ours = (char *)&target->hooks + hook->offset;
        FR_TRY(import_struct(ours, hook->size, table, "hook table", error));
        const hook_set *hooks = &target->hooks;
        if ((hooks->dtypes.struct_size && !hooks->dtypes.allows) ||
            (hooks->metadata.struct_size && !hooks->metadata.override_group) ||
            (hooks->prompt.struct_size && !hooks->prompt.create) ||
            (hooks->routing.struct_size && !hooks->routing.create) ||
            (hooks->taps.struct_size && !hooks->taps.layer_input)) {
            return FR_FAIL(error, FR_PLUGIN_ERROR, "the hook %s has no function", id);
        }
        attached = true;
    }
    return attached ? FR_OK
                    : FR_FAIL(error, FR_PLUGIN_ERROR,
                              "the hook %s is for %s, but the plugin has not added that yet", id,
                              model_type ? model_type : "any architecture");
}

static void add_architecture(fr_registry *handle, const fr_architecture *given) {
    registration *r = (registration *)handle;
    if (r->status == FR_OK) {
        r->status = register_architecture(r->plugin, given, r->error);
    }
}

static void add_layer(fr_registry *handle, const fr_layer *given) {
    registration *r = (registration *)handle;
    if (r->status == FR_OK) {
        r->status = register_layer(r->plugin, given, r->error);
    }
}

static void add_hook(fr_registry *handle, const char *model_type, const char *id, const void *table,
                     fr_hook_need need) {
    registration *r = (registration *)handle;
    if (r->status == FR_OK) {
        r->status = register_hook(r->plugin, model_type, id, table, need, r->error);
    }
}

fr_status plugin_register(plugin *loading, fr_error *error) {
    static const fr_registry_api api = {sizeof api, FR_ABI_VERSION, add_architecture, add_layer,
                                        add_hook};
    fr_error cause;
    registration r = {{&api}, loading, FR_OK, &cause};
    loading->entry.register_all(&r.handle);
    if (r.status == FR_OK) {
        return FR_OK;
    }
    return FR_FAIL(error, r.status == FR_INVALID_ARGUMENT ? FR_PLUGIN_ERROR : r.status,
                   "cannot load the plugin %s: %s", loading->path, cause.message);
}
