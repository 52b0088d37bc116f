/* Finding what the plugins registered. */
#include "registry/registry.h"
#include "support/name_list.h"

#include <ferrule/kit/error.h>
#include <string.h>

static bool lists(json_object *classes, const char *class_name) {
    for (size_t i = 0; i < json_object_array_length(classes); i++) {
        const char *listed = json_object_get_string(json_object_array_get_idx(classes, i));
        if (listed && strcmp(listed, class_name) == 0) {
            return true;
        }
    }
    return false;
}

/* A config may leave out the type or the classes, but whichever it gives must agree. */
static bool matches(const architecture *candidate, const char *model_type, json_object *classes) {
    bool has_class = classes && candidate->class_name[0];
    if (has_class && !lists(classes, candidate->class_name)) {
        return false;
    }
    return model_type ? strcmp(model_type, candidate->model_type) == 0 : has_class;
}

/* The classes of this type, or with NULL, each type once. */
static name_list list_known(const fr_runtime *runtime, const char *model_type) {
    name_list known = {0};
    for (size_t p = 0; p < runtime->plugins.count; p++) {
        const architecture *offered = runtime->plugins.items[p].architectures.items;
        for (size_t a = 0; a < runtime->plugins.items[p].architectures.count; a++) {
            const char *type = offered[a].model_type;
            char name[2 * MAX_REGISTERED_NAME + 4];
            (void)snprintf(name, sizeof name, "%s (%s)", type, offered[a].class_name);
            if (model_type ? strcmp(type, model_type) == 0
                           : a == 0 || strcmp(type, offered[a - 1].model_type) != 0) {
                name_list_add(&known, model_type ? name : type);
            }
        }
    }
    return known;
}

static fr_status refuse_unknown(const fr_runtime *runtime, const char *model_type,
                                json_object *classes, fr_error *error) {
    name_list known = list_known(runtime, model_type);
    if (known.count == 0) {
        known = list_known(runtime, NULL);
    }
    name_list skipped = {0};
    for (size_t i = 0; i < runtime->skipped.count; i++) {
        name_list_add(&skipped, runtime->skipped.items[i].reason);
    }
    return FR_FAIL(error, FR_UNSUPPORTED,
                   "unknown architecture: no plugin runs model_type \"%s\"%s%s. The known ones "
                   "are: %s%s%s",
                   model_type ? model_type : "", classes ? " as " : "",
                   classes ? json_text(classes) : "", known.count ? known.text : "none",
                   skipped.count ? ". Some plugin files were skipped: " : "", skipped.text);
}

fr_status runtime_find_architecture(const fr_runtime *runtime, json_object *config,
                                    const plugin **owner, const architecture **found,
                                    fr_error *error) {
    const char *model_type = json_object_get_string(json_find(config, "model_type"));
    json_object *classes = json_find(config, "architectures");
    if (classes && !json_object_is_type(classes, json_type_array)) {
        return FR_FAIL(error, FR_BAD_FILE, "config.json: architectures must be a list, not %s",
                       json_text(classes));
    }
    if (classes && json_object_array_length(classes) == 0) {
        classes = NULL;
    }
    for (size_t p = 0; p < runtime->plugins.count; p++) {
        *owner = &runtime->plugins.items[p];
        for (size_t a = 0; a < (*owner)->architectures.count; a++) {
            *found = &(*owner)->architectures.items[a];
            if (matches(*found, model_type, classes)) {
                return FR_OK;
            }
        }
    }
    return refuse_unknown(runtime, model_type, classes, error);
}

const registered_layer *runtime_find_layer(const fr_runtime *runtime, const char *name) {
    for (size_t p = 0; p < runtime->plugins.count; p++) {
        const plugin *owner = &runtime->plugins.items[p];
        for (size_t i = 0; i < owner->layers.count; i++) {
            if (strcmp(owner->layers.items[i].name, name) == 0) {
                return &owner->layers.items[i];
            }
        }
    }
    return NULL;
}

const fr_transform_hook *runtime_find_transform(const fr_runtime *runtime, const char *name) {
    for (size_t p = 0; p < runtime->plugins.count; p++) {
        const plugin *owner = &runtime->plugins.items[p];
        for (size_t i = 0; i < owner->transforms.count; i++) {
            const fr_transform_hook *each = &owner->transforms.items[i];
            if (each->apply && strcmp(each->name, name) == 0) {
                return each;
            }
        }
    }
    return NULL;
}
