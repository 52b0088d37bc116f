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
    if (!hooks) {
        report_string(out, NULL, FR_DRAFTER_HOOK);
        report_string(out, NULL, FR_POOLING_HOOK);
        report_string(out, NULL, FR_TRANSFORM_HOOK);
    }
    report_close(out);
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

static bool is_hook(const char *id, const char *known) { return id && strcmp(id, known) == 0; }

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

static fr_status register_hook(plugin *owner, const char *model_type, const char *id,
                               const void *table, fr_hook_need need, fr_error *error) {
    if (is_hook(id, FR_DRAFTER_HOOK)) {
        return register_drafter(owner, model_type, table, error);
    }
    if (is_hook(id, FR_TRANSFORM_HOOK)) {
        return register_transform(owner, model_type, table, error);
    }
    if (is_hook(id, FR_POOLING_HOOK)) {
        return register_pooler(owner, model_type, table, error);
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

static int32_t supports(fr_registry *handle, const char *id) {
    (void)handle;
    return find_hook(id) || is_hook(id, FR_DRAFTER_HOOK) || is_hook(id, FR_TRANSFORM_HOOK) ||
           is_hook(id, FR_POOLING_HOOK);
}

fr_status plugin_register(plugin *loading, fr_error *error) {
    static const fr_registry_api api = {sizeof api, FR_ABI_VERSION, add_architecture,
                                        add_layer,  add_hook,       supports};
    fr_error cause;
    registration r = {{&api}, loading, FR_OK, &cause};
    loading->entry.register_all(&r.handle);
    if (r.status == FR_OK) {
        return FR_OK;
    }
    return FR_FAIL(error, r.status == FR_INVALID_ARGUMENT ? FR_PLUGIN_ERROR : r.status,
                   "cannot load the plugin %s: %s", loading->path, cause.message);
}
