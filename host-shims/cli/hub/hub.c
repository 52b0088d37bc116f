#include "hub/hub.h"

#include "hub/files.h"
#include "hub/gguf.h"
#include "hub/repository.h"
#include "input.h"
#include "terminal.h"
#include "tree.h"

#include <ferrule/kit/error.h>
#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>

/* Only the first that a repository has is fetched. */
static const struct {
    const char *single_file;
    const char *index_file;
} formats[] = {
    {"model.safetensors", "model.safetensors.index.json"},
    {"pytorch_model.bin", "pytorch_model.bin.index.json"},
};

/* A folder of a repository. */
typedef struct place {
    const repository *source;
    const char *folder; /* empty for the root */
} place;

static fr_status name_in(place where, const char *file, char name[PATH_MAX], fr_error *error) {
    return format_path(name, error, "%s%s%s", where.folder, *where.folder ? "/" : "", file);
}

static fr_status fetch(place where, const char *file, bool *found, fr_error *error) {
    char name[PATH_MAX];
    FR_TRY(name_in(where, file, name, error));
    return repository_fetch(where.source, name, found, error);
}

/* A file that has been fetched; NULL if it is not JSON. */
static json_object *read_json(place where, const char *file) {
    char name[PATH_MAX];
    char path[PATH_MAX];
    char *text = NULL;
    size_t size;
    json_object *content = NULL;
    if (name_in(where, file, name, NULL) == FR_OK &&
        repository_path(where.source, name, path, NULL) == FR_OK &&
        read_path(path, &text, &size, NULL) == FR_OK) {
        content = json_tokener_parse(skip_mark(text));
    }
    free(text);
    return content;
}

static fr_status fail_missing(place where, const char *what, fr_error *error) {
    return FR_FAIL(error, FR_NOT_FOUND, "%s has no %s%s%s", repository_copy_name(where.source),
                   what, *where.folder ? " in " : "", where.folder);
}

static fr_status fetch_required(place where, const char *file, fr_error *error) {
    bool found;
    FR_TRY(fetch(where, file, &found, error));
    return found ? FR_OK : fail_missing(where, file, error);
}

static fr_status fetch_listed(place where, const char *index_file, json_object *weight_map,
                              fr_error *error) {
    if (!json_object_is_type(weight_map, json_type_object)) {
        return FR_FAIL(error, FR_BAD_FILE, "%s holds no weight_map", index_file);
    }
    json_object_iter entry;
    json_object_object_foreachC(weight_map, entry) {
        FR_TRY(fetch_required(where, tree_text(weight_map, entry.key), error));
    }
    return FR_OK;
}

static fr_status fetch_shards(place where, const char *index_file, fr_error *error) {
    json_object *index = read_json(where, index_file);
    fr_status status = fetch_listed(where, index_file, tree_get(index, "weight_map"), error);
    json_object_put(index);
    return status;
}

static fr_status fetch_weights(place where, fr_error *error) {
    for (size_t i = 0; i < sizeof formats / sizeof *formats; i++) {
        bool found;
        FR_TRY(fetch(where, formats[i].single_file, &found, error));
        if (found) {
            return FR_OK;
        }
        FR_TRY(fetch(where, formats[i].index_file, &found, error));
        if (found) {
            return fetch_shards(where, formats[i].index_file, error);
        }
    }
    return fail_missing(where, "weights in model.safetensors, pytorch_model.bin or their shards",
                        error);
}

static fr_status fetch_model(place where, bool weights, fr_error *error) {
    static const char *const optional[] = {"generation_config.json", "tokenizer.json",
                                           "tokenizer_config.json",  "special_tokens_map.json",
                                           "chat_template.jinja",    "adapter_index.json",
                                           "hf_quant_config.json"};
    FR_TRY(fetch_required(where, "config.json", error));
    for (size_t i = 0; i < sizeof optional / sizeof *optional; i++) {
        bool found;
        FR_TRY(fetch(where, optional[i], &found, error));
    }
    for (const char *const *file = where.source->extra_files; file && *file; file++) {
        bool found;
        FR_TRY(fetch(where, *file, &found, error));
    }
    return weights ? fetch_weights(where, error) : FR_OK;
}

/* The model of a sentence-transformers pipeline, with whichever name its settings have. */
static fr_status fetch_first_module(place where, bool weights, fr_error *error) {
    static const char *const families[] = {"bert",   "roberta",     "distilbert", "camembert",
                                           "albert", "xlm-roberta", "xlnet"};
    bool found = false;
    for (size_t i = 0; !found && i < sizeof families / sizeof *families; i++) {
        char file[NAME_MAX];
        (void)snprintf(file, sizeof file, "sentence_%s_config.json", families[i]);
        FR_TRY(fetch(where, file, &found, error));
    }
    FR_TRY(fetch(where, "adapter_config.json", &found, error)); /* for the runtime to refuse */
    return fetch_model(where, weights, error);
}

/* Fetches no more of an unknown module than the runtime needs to refuse it. */
static fr_status fetch_modules(const repository *source, const json_object *modules, bool weights,
                               fr_error *error) {
    bool found;
    FR_TRY(fetch((place){source, ""}, "config_sentence_transformers.json", &found, error));
    for (size_t i = 0; i < tree_length(modules); i++) {
        json_object *module = json_object_array_get_idx(modules, i);
        place where = {source, tree_text(module, "path")};
        const char *dot = strrchr(tree_text(module, "type"), '.');
        const char *class_name = dot ? dot + 1 : "";
        if (strcmp(class_name, "Transformer") == 0) {
            FR_TRY(fetch_first_module(where, weights, error));
            continue;
        }
        FR_TRY(fetch(where, "config.json", &found, error));
        if (weights && (strcmp(class_name, "Dense") == 0 || strcmp(class_name, "LayerNorm") == 0)) {
            FR_TRY(fetch_weights(where, error));
        }
    }
    return FR_OK;
}

static fr_status fetch_files(const repository *source, bool weights, fr_error *error) {
    place root = {source, ""};
    bool has_modules;
    bool has_config;
    FR_TRY(fetch(root, "config.json", &has_config, error));
    FR_TRY(fetch(root, "modules.json", &has_modules, error));
    if (!has_modules && !has_config) {
        return fail_missing(root, "config.json (to choose a GGUF file, add a tag such as :Q4_K_M)",
                            error);
    }
    if (!has_modules) {
        return fetch_model(root, weights, error);
    }
    json_object *modules = read_json(root, "modules.json");
    fr_status status = json_object_is_type(modules, json_type_array)
                           ? fetch_modules(source, modules, weights, error)
                           : FR_FAIL(error, FR_BAD_FILE, "modules.json is not a list of modules");
    json_object_put(modules);
    return status;
}

/* Makes the snapshot complete, or without a client checks that it is. */
static fr_status assemble(repository *source, bool weights, fr_error *error) {
    FR_TRY(repository_find_commit(source, error));
    return *source->tag ? gguf_fetch(source, error) : fetch_files(source, weights, error);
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
    if (fnmatch("*.gguf", model, FNM_PATHNAME) == 0 && !strchr(model, ':')) {
        return FR_FAIL(error, FR_NOT_FOUND, "%s: no such file", model);
    }
    hub_settings settings;
    repository source = {.settings = &settings, .extra_files = extra_files};
    if (!repository_parse(&source, model)) {
        return FR_FAIL(error, FR_NOT_FOUND,
                       "%s: no such folder or file, and it is not a Hugging Face name", model);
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
    return repository_path(&source, source.file, folder, error);
}
