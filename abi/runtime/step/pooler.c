#include "step/model.h"

#include <ferrule/kit/error.h>
#include <stdlib.h>

static fr_status choose_hook(fr_model *model, fr_error *error) {
    for (size_t p = 0; p < model->runtime->plugins.count; p++) {
        const plugin *owner = &model->runtime->plugins.items[p];
        for (size_t i = 0; i < owner->poolers.count && !model->pooler.is_marked; i++) {
            bool is_marked;
            FR_TRY(folder_has_file(model->named_folder, owner->poolers.items[i].marker_file,
                                   &is_marked, error));
            if (is_marked || !model->pooler.plugin) {
                model->pooler = (model_pooler){owner, &owner->poolers.items[i], is_marked};
            }
        }
    }
    return FR_OK;
}

static fr_status locate(fr_model *model, fr_error *error) {
    tensor_table no_tensors = {0};
    checkpoint no_files = {0};
    graph asked = {.runtime = model->runtime,
                   .config_name = "",
                   .files = &no_files,
                   .table = &no_tensors,
                   .pooling = {model->pooler.hook, model->named_folder}};
    char *path = NULL;
    fr_status status = graph_locate_model(&asked, &path, error);
    graph_release(&asked);
    tensor_table_release(&no_tensors);
    if (status == FR_OK && (status = path_resolve(path, &model->folder, error)) == FR_NOT_FOUND) {
        status = FR_FAIL(error, FR_NOT_FOUND, "%s puts the model in %s, which does not exist",
                         model->pooler.hook->marker_file, path);
    }
    free(path);
    return status;
}

fr_status pooler_find(fr_model *model, fr_error *error) {
    if (model->settings.task != TASK_GENERATE) {
        FR_TRY(choose_hook(model, error));
    }
    if (model->pooler.is_marked && model->pooler.hook->locate) {
        return locate(model, error);
    }
    model->folder = strdup(model->named_folder);
    return model->folder ? FR_OK : FR_FAIL_MEMORY(error);
}

bool pooler_is_wanted(const fr_model *model) {
    return model->settings.task == TASK_EMBED || model->pooler.is_marked;
}

/* Why the model cannot embed as it was opened, or NULL. */
static const char *obstacle(const fr_model *model) {
    if (model->settings.task == TASK_GENERATE) {
        return "the task is generate, but the model has no logits: it can only embed";
    }
    if (!model->pooler.plugin) {
        return "the model is to embed, but no plugin has the capability " FR_POOLING_HOOK;
    }
    if (model->settings.draft) {
        return "a model that embeds cannot have a draft";
    }
    if (model->graph.transforms.count > 0) {
        return "a model that switches between adapters of its own cannot embed";
    }
    return NULL;
}

fr_status pooler_attach(fr_model *model, fr_error *error) {
    graph *g = &model->graph;
    if (!g->embeds) {
        return FR_OK;
    }
    if (obstacle(model)) {
        return FR_FAIL(error, FR_UNSUPPORTED, "%s", obstacle(model));
    }
    g->pooling = (pooling){model->pooler.hook, model->named_folder,
                           model->files.files.count > 0 ? &model->files : NULL};
    FR_TRY(graph_attach_pooler(g, error));
    int32_t rows = model->settings.max_batch_tokens;
    if (g->whole_sequences && rows && rows < g->context) {
        return FR_FAIL(error, FR_INVALID_ARGUMENT,
                       "max_batch_tokens is %d, but this model takes each text whole, and a text "
                       "may have %d tokens; raise it, or lower max_context",
                       rows, g->context);
    }
    return FR_OK;
}

fr_status model_check_generates(const fr_model *model, const char *action, fr_error *error) {
    return model->graph.embeds ? FR_FAIL(error, FR_UNSUPPORTED,
                                         "this is an embedding model, so it cannot %s", action)
                               : FR_OK;
}

void report_pooler(report *out, const fr_model *model) {
    const graph *g = &model->graph;
    report_string(out, "task", g->embeds ? "embed" : "generate");
    if (!g->embeds) {
        return;
    }
    const fr_pooler *made = &g->pooling.made;
    report_open_map(out, "embedding");
    report_string(out, "pooler", model->pooler.hook->name);
    report_string(out, "plugin_path", model->pooler.plugin->path);
    report_string(out, "model_folder", model->folder);
    report_string(out, "summary", made->summary);
    report_integer(out, "dimensions", graph_node(g, g->logits)->width);
    report_bool(out, "whole_sequences", g->whole_sequences);
    report_bool(out, "normalises", made->normalises);
    report_bool(out, "lowercases", made->lowercases);
    report_bool(out, "cuts_start", made->cuts_start > 0);
    report_bool(out, "skips_prompt", made->skips_prompt);
    report_string(out, "default_prompt", g->pooling.default_prompt);
    report_open_map(out, "prompts");
    json_object_iter prompt;
    json_object_object_foreachC(g->pooling.prompts, prompt) {
        report_string(out, prompt.key, json_object_get_string(prompt.val));
    }
    report_close(out);
    report_close(out);
}
