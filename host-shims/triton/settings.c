#include "settings.h"

#include "common/engine_options.h"
#include "config.h"
#include "errors.h"
#include "hub.h"

#include <inttypes.h>
#include <string.h>
#include <unistd.h>

static fr_status join(const char *folder, const char *name, char path[PATH_MAX], fr_error *error) {
    return snprintf(path, PATH_MAX, "%s%s%s", folder, *folder ? "/" : "", name) < PATH_MAX
               ? FR_OK
               : REFUSE(error, "the path %.200s... is too long", name);
}

/* A relative path is taken from the version's folder if it is there, or else left as it is. */
static fr_status locate(const char *home, const char *key, json_object *value, char path[PATH_MAX],
                        fr_error *error) {
    const char *given = "";
    FR_TRY(value_read_text(key, value, &given, error));
    if (!*given) {
        return REFUSE(error, "%s is empty", key);
    }
    FR_TRY(join(home, given, path, error));
    return *given != '/' && access(path, F_OK) == 0 ? FR_OK : join("", given, path, error);
}

static fr_status list_plugins(const char *home, json_object *given, json_object *options,
                              fr_error *error) {
    json_object *list = json_object_new_array();
    if (!map_set(options, "plugins", list)) {
        return FR_FAIL_MEMORY(error);
    }
    for (size_t i = 0; given && i < items_count(given); i++) {
        char path[PATH_MAX];
        FR_TRY(locate(home, "plugins", items_at(given, i), path, error));
        if (!list_append(list, json_object_new_string(path))) {
            return FR_FAIL_MEMORY(error);
        }
    }
    return FR_OK;
}

static fr_status create_runtime(settings *self, const char *home, json_object *plugins,
                                fr_error *error) {
    json_object *options = json_object_new_object();
    fr_buffer msgpack = {0};
    fr_status status = list_plugins(home, plugins, options, error);
    if (status == FR_OK) {
        status = map_to_msgpack(options, &msgpack, error);
    }
    if (status == FR_OK) {
        status = fr_runtime_create(FR_ABI_VERSION, &msgpack, &self->runtime, error);
    }
    fr_buffer_free(&msgpack);
    json_object_put(options);
    return status;
}

static fr_status sort_options(settings *self, json_object *file, fr_error *error) {
    self->model_options = json_object_new_object();
    self->engine_options = json_object_new_object();
    if (!self->model_options || !self->engine_options) {
        return FR_FAIL_MEMORY(error);
    }
    json_object_iter entry;
    json_object_object_foreachC(file, entry) {
        bool is_ours = strcmp(entry.key, "model") == 0 || strcmp(entry.key, "plugins") == 0 ||
                       strcmp(entry.key, "enable_lora") == 0;
        json_object *options =
            is_engine_option(entry.key) ? self->engine_options : self->model_options;
        if (entry.val && !is_ours && !map_set(options, entry.key, json_object_get(entry.val))) {
            return FR_FAIL_MEMORY(error);
        }
    }
    return FR_OK;
}

/* Replaces what is not an existing path with the hub's model of that name. */
static fr_status fetch_if_missing(const settings *self, char path[PATH_MAX], fr_error *error) {
    if (access(path, F_OK) == 0) {
        return FR_OK;
    }
    char name[PATH_MAX];
    FR_TRY(join("", path, name, error));
    bool weights = !json_object_get_boolean(map_get(self->model_options, "dummy_weights"));
    return hub_download(self->runtime, name, weights, path, error);
}

/* A name without a slash is left to the library, since it may be a drafter's own. */
static fr_status find_drafter(settings *self, const char *home, fr_error *error) {
    json_object *draft = map_get(self->model_options, "draft");
    if (!draft) {
        return FR_OK;
    }
    char path[PATH_MAX];
    FR_TRY(locate(home, "draft", draft, path, error));
    if (strchr(path, '/')) {
        FR_TRY(fetch_if_missing(self, path, error));
    }
    return map_set(self->model_options, "draft", json_object_new_string(path))
               ? FR_OK
               : FR_FAIL_MEMORY(error);
}

static fr_status find_adapters(settings *self, const char *home, json_object *enable,
                               fr_error *error) {
    bool enabled = false;
    if (enable) {
        FR_TRY(value_read_bool("enable_lora", enable, &enabled, error));
    }
    if (!enabled) {
        return FR_OK;
    }
    char path[PATH_MAX];
    FR_TRY(join(home, "multi_lora.json", path, error));
    FR_TRY(map_read_file(path, &self->adapters, error));
    json_object_iter entry;
    json_object_object_foreachC(self->adapters, entry) {
        if (locate(home, entry.key, entry.val, path, error) != FR_OK) {
            return blame(error, "multi_lora.json");
        }
        if (!json_object_set_string(entry.val, path)) {
            return FR_FAIL_MEMORY(error);
        }
    }
    return FR_OK;
}

static fr_status apply(settings *self, const char *home, json_object *file, fr_error *error) {
    if (!map_get(file, "model")) {
        return REFUSE(error, "model.json must name the model: {\"model\": FOLDER or HUB NAME}");
    }
    FR_TRY(sort_options(self, file, error));
    FR_TRY(find_adapters(self, home, map_get(file, "enable_lora"), error));
    FR_TRY(create_runtime(self, home, map_get(file, "plugins"), error));
    FR_TRY(locate(home, "model", map_get(file, "model"), self->folder, error));
    FR_TRY(fetch_if_missing(self, self->folder, error));
    return find_drafter(self, home, error);
}

static fr_status find_version_folder(triton_model *model, char home[PATH_MAX], fr_error *error) {
    int kind;
    const char *folder;
    uint64_t version;
    TRITON_TRY(TRITONBACKEND_ModelRepository(model, &kind, &folder), error);
    TRITON_TRY(TRITONBACKEND_ModelVersion(model, &version), error);
    char name[24];
    (void)snprintf(name, sizeof name, "%" PRIu64, version);
    return join(folder, name, home, error);
}

fr_status settings_read(settings *self, triton_model *model, fr_error *error) {
    FR_TRY(config_complete(model, &self->decoupled, error));
    char home[PATH_MAX];
    char path[PATH_MAX];
    json_object *file = NULL;
    FR_TRY(find_version_folder(model, home, error));
    FR_TRY(join(home, "model.json", path, error));
    FR_TRY(map_read_file(path, &file, error));
    fr_status status = apply(self, home, file, error);
    json_object_put(file);
    return status;
}

void settings_free(settings *self) {
    fr_runtime_destroy(self->runtime);
    json_object_put(self->model_options);
    json_object_put(self->engine_options);
    json_object_put(self->adapters);
}
