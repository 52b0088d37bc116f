#include "hub/hub.h"

#include "hub/files.h"
#include "hub/repository.h"
#include "terminal.h"
#include "tree.h"

#include <ferrule/kit/error.h>
#include <string.h>

/* Only the first that a repository has is fetched. */
static const struct {
    const char *single_file;
    const char *index_file;
} formats[] = {
    {"model.safetensors", "model.safetensors.index.json"},
    {"pytorch_model.bin", "pytorch_model.bin.index.json"},
};

static fr_status fail_missing(const repository *source, const char *what, fr_error *error) {
    return FR_FAIL(error, FR_NOT_FOUND, "%s has no %s",
                   source->client ? "the hub's copy" : "the cached copy", what);
}

static fr_status fetch_required(const repository *source, const char *file, fr_error *error) {
    bool found;
    FR_TRY(repository_fetch(source, file, &found, error));
    return found ? FR_OK : fail_missing(source, file, error);
}

static fr_status fetch_listed(const repository *source, const char *index_file,
                              json_object *weight_map, fr_error *error) {
    if (!json_object_is_type(weight_map, json_type_object)) {
        return FR_FAIL(error, FR_BAD_FILE, "%s holds no weight_map", index_file);
    }
    json_object_iter entry;
    json_object_object_foreachC(weight_map, entry) {
        FR_TRY(fetch_required(source, tree_text(weight_map, entry.key), error));
    }
    return FR_OK;
}

static fr_status fetch_shards(const repository *source, const char *index_file, fr_error *error) {
    char path[PATH_MAX];
    FR_TRY(repository_path(source, index_file, path, error));
    json_object *index = json_object_from_file(path);
    fr_status status = fetch_listed(source, index_file, tree_get(index, "weight_map"), error);
    json_object_put(index);
    return status;
}

static fr_status fetch_weights(const repository *source, fr_error *error) {
    for (size_t i = 0; i < sizeof formats / sizeof *formats; i++) {
        bool found;
        FR_TRY(repository_fetch(source, formats[i].single_file, &found, error));
        if (found) {
            return FR_OK;
        }
        FR_TRY(repository_fetch(source, formats[i].index_file, &found, error));
        if (found) {
            return fetch_shards(source, formats[i].index_file, error);
        }
    }
    return fail_missing(source, "weights in model.safetensors, pytorch_model.bin or their shards",
                        error);
}

static fr_status fetch_files(const repository *source, bool weights, fr_error *error) {
    static const char *const optional[] = {"generation_config.json", "tokenizer.json",
                                           "tokenizer_config.json",  "special_tokens_map.json",
                                           "chat_template.jinja",    "adapter_index.json"};
    FR_TRY(fetch_required(source, "config.json", error));
    for (size_t i = 0; i < sizeof optional / sizeof *optional; i++) {
        bool found;
        FR_TRY(repository_fetch(source, optional[i], &found, error));
    }
    for (const char *const *file = source->extra_files; file && *file; file++) {
        bool found;
        FR_TRY(repository_fetch(source, *file, &found, error));
    }
    return weights ? fetch_weights(source, error) : FR_OK;
}

/* Makes the snapshot complete, or without a client checks that it is. */
static fr_status assemble(repository *source, bool weights, fr_error *error) {
    FR_TRY(repository_find_commit(source, error));
    return fetch_files(source, weights, error);
}

static fr_status use_hub(repository *source, bool weights, fr_error *error) {
    source->client = http_open(source->settings);
    fr_status status = assemble(source, weights, error);
    http_close(source->client);
    source->client = NULL;
    if (status == FR_OK) {
        /* Last, and only with weights, so that the copy which works offline is never given up for
         * a partial one. */
        repository_save_commit(source, weights);
    } else if (assemble(source, weights, NULL) == FR_OK) {
        print_notice("warning: using the cached %s: %s", source->name, error->message);
        return FR_OK;
    }
    return status;
}

fr_status hub_resolve(const char *model, bool weights, char folder[PATH_MAX], fr_error *error) {
    return hub_resolve_with(model, weights, NULL, folder, error);
}

fr_status hub_resolve_with(const char *model, bool weights, const char *const *extra_files,
                           char folder[PATH_MAX], fr_error *error) {
    if (path_exists(model)) {
        return format_path(folder, error, "%s", model);
    }
    hub_settings settings;
    repository source = {.settings = &settings, .extra_files = extra_files};
    if (!repository_parse(&source, model)) {
        return FR_FAIL(error, FR_NOT_FOUND, "%s: no such folder, and it is not a Hugging Face name",
                       model);
    }
    FR_TRY(hub_settings_read(&settings, error));
    fr_error cause = {0};
    fr_status status =
        settings.offline ? assemble(&source, weights, &cause) : use_hub(&source, weights, &cause);
    if (status != FR_OK) {
        return FR_FAIL(error, status, "%s is not a folder, and %s: %s", model,
                       settings.offline ? "HF_HUB_OFFLINE is set" : "its download failed",
                       cause.message);
    }
    return repository_path(&source, "", folder, error);
}
