/* Setting up a model's prompt rewriter, and describing it. */
#include "step/model.h"
#include "text/plain.h"

#include <ferrule/kit/error.h>
#include <stdlib.h>
#include <string.h>

/* A copy, because describing may run on several threads, and json-c's counts are not atomic. */
static bool put_copy(json_object *map, const char *key, json_object *value) {
    json_object *copy = NULL;
    if (json_object_deep_copy(value, &copy, NULL) == 0 && json_insert(map, key, copy)) {
        return true;
    }
    json_object_put(copy);
    return false;
}

static fr_status gather_settings(model_rewriter *self, json_object *config, fr_error *error) {
    const char *defaults = self->plugin.default_settings ? self->plugin.default_settings : "{}";
    const char *prefix = self->plugin.settings_prefix;
    FR_TRY(json_parse_object(defaults, strlen(defaults), "the plugin's default_settings",
                             &self->settings, error));
    if (!prefix || !json_object_is_type(config, json_type_object)) {
        return FR_OK;
    }
    json_object_iter entry;
    json_object_object_foreachC(config, entry) {
        if (entry.val && strncmp(entry.key, prefix, strlen(prefix)) == 0 &&
            !put_copy(self->settings, entry.key, entry.val)) {
            return FR_FAIL_MEMORY(error);
        }
    }
    return FR_OK;
}

static fr_status find_marker(fr_model *model, fr_error *error) {
    const char *text = model->rewriter.plugin.marker;
    const fr_tokenizer *tokenizer;
    FR_TRY(fr_model_tokenizer(model, &tokenizer, error));
    int32_t id = tokenizer_added_token(tokenizer, text);
    if (id < 0 || id >= model->vocabulary) {
        return FR_FAIL(
            error, FR_BAD_FILE, "config.json turns audio on, but its marker %s is %s", text,
            id < 0 ? "not an added token of tokenizer.json" : "beyond the model's vocabulary");
    }
    model->rewriter.marker = id;
    return FR_OK;
}

static fr_status refuse_marker(graph *g, const model_rewriter *self, fr_error *error) {
    char reason[256];
    (void)snprintf(reason, sizeof reason, "%s marks an audio clip, and none has taken its place",
                   self->plugin.marker);
    refused_token added = {self->marker, self->marker, strdup(reason)};
    if (!added.reason || !ARRAY_PUSH(&g->refused_tokens, added)) {
        free(added.reason);
        return FR_FAIL_MEMORY(error);
    }
    return FR_OK;
}

fr_status rewriter_attach(fr_model *model, fr_error *error) {
    const fr_prompt_hook *hook = &model->architecture->hooks.prompt;
    model_rewriter *self = &model->rewriter;
    if (!hook->create) {
        return FR_OK;
    }
    self->plugin.struct_size = sizeof self->plugin;
    hook->create(&model->graph.handle, &self->plugin);
    FR_TRY(graph_status(&model->graph, error));
    if (!self->plugin.rewrite) {
        return FR_OK;
    }
    if (!self->plugin.marker || self->plugin.max_clips < 1) {
        return FR_FAIL(error, FR_PLUGIN_ERROR, "a prompt rewriter needs a marker and max_clips");
    }
    fr_error cause;
    fr_status status = find_marker(model, &cause);
    if (status == FR_NOT_FOUND) {
        self->plugin.rewrite = NULL;
        self->warning = "this model takes no audio, because it has no tokenizer.json";
        return FR_OK;
    }
    if (status != FR_OK) {
        return FR_FAIL(error, status, "%s", cause.message);
    }
    FR_TRY(gather_settings(self, graph_config(&model->graph), error));
    return refuse_marker(&model->graph, self, error);
}

const model_rewriter *rewriter_of(const fr_model *model) { return &model->rewriter; }

void rewriter_release(model_rewriter *rewriter) {
    if (rewriter->plugin.release) {
        rewriter->plugin.release(rewriter->plugin.data);
    }
    json_object_put(rewriter->settings);
}

void report_rewriter(report *out, const model_rewriter *rewriter) {
    if (!rewriter->plugin.rewrite) {
        return;
    }
    report_open_map(out, "audio");
    report_string(out, "marker", rewriter->plugin.marker);
    report_integer(out, "marker_token", rewriter->marker);
    report_integer(out, "max_clips", rewriter->plugin.max_clips);
    out->failed =
        out->failed || !put_copy(out->open[out->depth - 1], "recogniser", rewriter->settings);
    report_close(out);
}
