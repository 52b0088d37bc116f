/* Opening a model: from a folder or a GGUF file to a compiled program, with no device. */
#include "checkpoint/quantisation.h"
#include "step/model.h"
#include "support/boundary.h"

#include <dirent.h>
#include <fnmatch.h>
#include <stdlib.h>

static int is_gguf(const struct dirent *entry) { return fnmatch("*.gguf", entry->d_name, 0) == 0; }

/* A download of GGUF files leaves them in a folder, with no config. */
static fr_status point_to_gguf(const char *folder, fr_error *error) {
    struct dirent **entries = NULL;
    int count = scandir(folder, &entries, is_gguf, alphasort);
    name_list names = {0};
    for (int i = 0; i < count; i++) {
        name_list_add(&names, entries[i]->d_name);
        free(entries[i]);
    }
    free(entries);
    return count > 0 ? FR_FAIL(error, FR_NOT_FOUND,
                               "%s has no config.json; name one of its GGUF files instead: %s",
                               folder, names.text)
                     : FR_NOT_FOUND;
}

static fr_status read_folder(fr_model *model, const char *folder, fr_error *error) {
    /* Absolute, because the tokenizer is read later, when the host may have changed folder. */
    FR_TRY(path_resolve(folder, &model->named_folder, error));
    FR_TRY(pooler_find(model, error));
    fr_status status = json_read(model->folder, "config.json", 0, &model->config, error);
    return status == FR_NOT_FOUND ? point_to_gguf(folder, error) : status;
}

static fr_status read_gguf(fr_model *model, const char *path, fr_error *error) {
    FR_TRY(gguf_open(path, &model->gguf, error));
    if (!(model->named_folder = strdup(model->gguf.path))) {
        return FR_FAIL_MEMORY(error);
    }
    FR_TRY(pooler_find(model, error));
    gguf_translation translation = {0};
    fr_status status =
        gguf_translate(model->runtime, &model->gguf, &translation, &model->files, error);
    model->config = translation.config;
    model->unread_gguf_keys = translation.unread_keys;
    return blame_file(path, status, error);
}

static fr_status read_generation(fr_model *model, fr_error *error) {
    json_object *document = NULL;
    fr_status status = model->gguf.path
                           ? gguf_generation_config(model->runtime, &model->gguf, &document, error)
                           : generation_find(model->folder, &document, error);
    if (status == FR_OK) {
        status = generation_read(document, model->config, graph_config(&model->graph),
                                 model->vocabulary, &model->generation, error);
    }
    json_object_put(document);
    return status;
}

/* Without weights to read, the description has a warning instead. */
static fr_status read_quantisation(fr_model *model, fr_error *error) {
    return model->files.files.count > 0
               ? quantisation_read(model->folder, model->config, &model->table, error)
               : quantisation_is_declared(model->folder, model->config,
                                          &model->has_unread_quantisation, error);
}

static const char *named_type(json_object *config) {
    json_object *named = json_find(config, "dtype");
    return json_object_get_string(named ? named : json_find(config, "torch_dtype"));
}

static fr_dtype configured_type(const fr_model *model) {
    const char *name = named_type(model->config);
    name = name ? name : named_type(graph_config(&model->graph));
    for (fr_dtype type = FR_FLOAT32; name && type <= FR_BFLOAT16; type++) {
        if (strcmp(name, format_name(type)) == 0) {
            return type;
        }
    }
    return FR_FLOAT32;
}

static fr_status match_weights(fr_model *model, fr_error *error) {
    fr_dtype assumed = configured_type(model);
    for (size_t i = 0; i < model->table.tensors.count; i++) {
        model->table.tensors.items[i].stored_type = assumed;
    }
    return model->files.files.count == 0
               ? FR_OK
               : tensor_table_match(&model->table, &model->files, &model->unused_tensors, error);
}

static bool is_mostly_float32(const tensor_table *table) {
    size_t elements[2] = {0};
    for (size_t i = 0; i < table->tensors.count; i++) {
        const tensor *each = &table->tensors.items[i];
        if (each->kind == TENSOR_WEIGHT && each->rows) {
            elements[each->stored_type == FR_FLOAT32 && !frk_is_packed(each->type)] +=
                tensor_elements(each);
        }
    }
    return elements[true] >= elements[false];
}

static bool plugin_allows(fr_model *model, fr_dtype type) {
    const fr_dtypes_hook *hook = &model->architecture->hooks.dtypes;
    return !hook->allows || hook->allows(&model->graph.handle, type);
}

static fr_status choose_dtype(fr_model *model, fr_error *error) {
    fr_dtype type = model->settings.named_dtype;
    if (type == FR_DTYPE_DEFAULT) {
        type = is_mostly_float32(&model->table) ? FR_FLOAT32 : FR_BFLOAT16;
        if (!plugin_allows(model, type)) {
            type = type == FR_FLOAT32 ? FR_BFLOAT16 : FR_FLOAT32;
        }
    }
    bool allowed = plugin_allows(model, type);
    FR_TRY(graph_status(&model->graph, error));
    if (!allowed) {
        return FR_FAIL(error, FR_UNSUPPORTED,
                       "the plugin %s does not allow dtype %s for this model",
                       model->plugin->entry.name, format_name(type));
    }
    model->settings.backend.compute = type;
    return FR_OK;
}

static fr_status add_taps(fr_model *model, fr_error *error) {
    json_object *taps = model->settings.taps;
    for (size_t i = 0; taps && i < json_object_array_length(taps); i++) {
        FR_TRY(graph_add_tap(&model->graph, &model->architecture->hooks,
                             json_object_array_get_idx(taps, i), error));
    }
    return FR_OK;
}

static fr_status compile(fr_model *model, fr_error *error) {
    const model_settings *settings = &model->settings;
    const hook_set *hooks = &model->architecture->hooks;
    graph *g = &model->graph;
    graph_round_factors(g, settings->backend.compute);
    FR_TRY(graph_find_demand(g, error));
    FR_TRY(graph_assign_states(g, settings->state_group_layers, error));
    FR_TRY(graph_assign_groups(g, hooks, settings->backend.compute,
                               settings->named_dtype != FR_DTYPE_DEFAULT, error));
    FR_TRY(graph_fuse(g, settings->fuse, error));
    graph_number_sites(g);
    FR_TRY(adapters_open(model, error));
    return program_trace(&model->program, g, error);
}

/* Until the graph is built, they tell the plugin the layout in which a reload will bring them. */
static void drop_gguf_tensors(fr_model *model) {
    for (size_t i = 0; i < model->files.tensors.count; i++) {
        model->has_widened_gguf |= model->files.tensors.items[i].type != FR_FLOAT32;
    }
    checkpoint_close(&model->files);
}

static fr_status build_model(fr_model *model, fr_error *error) {
    FR_TRY(runtime_find_architecture(model->runtime, model->config, &model->plugin,
                                     &model->architecture, error));
    if (!model->settings.dummy_weights && !model->gguf.path) {
        FR_TRY(checkpoint_open(model->folder, &model->files, error));
    }
    FR_TRY(read_quantisation(model, error));
    model->graph = (graph){.runtime = model->runtime,
                           .config = model->config,
                           .config_name = "config.json",
                           .files = &model->files,
                           .requested_context = model->settings.max_context,
                           .embeds = pooler_is_wanted(model),
                           .table = &model->table};
    FR_TRY(graph_build(&model->graph, model->architecture, error));
    if (model->settings.dummy_weights) {
        drop_gguf_tensors(model);
    }
    model->vocabulary = model->graph.vocabulary;
    graph_mark_quantisable(&model->graph);
    FR_TRY(pooler_attach(model, error));
    FR_TRY(read_generation(model, error));
    FR_TRY(graph_apply_transforms(&model->graph, &model->architecture->hooks, error));
    FR_TRY(routing_open(model, error));
    FR_TRY(add_taps(model, error));
    FR_TRY(drafter_attach(model, error));
    FR_TRY(match_weights(model, error));
    FR_TRY(
        graph_choose_formats(&model->graph, model->settings.quantize, &model->left_plain, error));
    FR_TRY(choose_dtype(model, error));
    FR_TRY(rewriter_attach(model, error));
    return compile(model, error);
}

static fr_status open_model(fr_model *model, const char *path, const fr_buffer *options,
                            fr_error *error) {
    FR_TRY(settings_read(options, &model->settings, error));
    path_kind kind;
    FR_TRY(path_kind_of(path, &kind, error));
    if (kind == PATH_ABSENT) {
        return FR_FAIL(error, FR_NOT_FOUND, "%s is not a folder or a GGUF file", path);
    }
    FR_TRY(kind == PATH_FILE ? read_gguf(model, path, error) : read_folder(model, path, error));
    fr_status status = build_model(model, error);
    /* The plugin's messages speak of the files of a folder. */
    if (error && model->gguf.path && (status == FR_BAD_FILE || status == FR_UNSUPPORTED)) {
        fr_error cause = *error;
        return FR_FAIL(error, status, "%s, read as a model's folder: %s", path, cause.message);
    }
    return status;
}

fr_status fr_model_open(fr_runtime *runtime, const char *path, const fr_buffer *options,
                        fr_model **model, fr_error *error) {
    REQUIRE_ARGUMENT(runtime, error);
    REQUIRE_ARGUMENT(path, error);
    REQUIRE_ARGUMENT(model, error);
    fr_model *opening = calloc(1, sizeof *opening);
    if (!opening) {
        return FR_FAIL_MEMORY(error);
    }
    opening->runtime = runtime_retain(runtime);
    pthread_mutex_init(&opening->tokenizer_lock, NULL);
    pthread_mutex_init(&opening->adapters.lock, NULL);
    fr_status status = open_model(opening, path, options, error);
    if (status == FR_OK) {
        *model = opening;
    } else {
        fr_model_close(opening);
    }
    return status;
}

void fr_model_close(fr_model *model) {
    if (!model) {
        return;
    }
    model_unload(model);
    fr_tokenizer_close(model->tokenizer);
    pthread_mutex_destroy(&model->tokenizer_lock);
    adapters_close(model);
    pthread_mutex_destroy(&model->adapters.lock);
    routing_close(model);
    program_release(&model->program);
    graph_release(&model->graph);
    tensor_table_release(&model->table);
    checkpoint_close(&model->files);
    gguf_close(&model->gguf);
    generation_release(&model->generation);
    json_object_put(model->config);
    drafter_release(&model->drafter);
    rewriter_release(&model->rewriter);
    settings_release(&model->settings);
    free(model->folder);
    free(model->named_folder);
    fr_runtime_destroy(model->runtime);
    free(model);
}
