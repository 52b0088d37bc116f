#include "validate/subject.h"

#include "hub/files.h"
#include "hub/hub.h"
#include "terminal.h"

#include <ferrule/kit/error.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>

#define COPY_TEXT(array, text) (void)snprintf(array, sizeof(array), "%s", text)

fr_status subject_describe_plugin(const subject *self, json_object **plugin, fr_error *error) {
    json_object *runtime = NULL;
    FR_TRY(describe_runtime(&self->line, &runtime, error));
    /* It was named first, and a named file loads or fails the runtime. */
    *plugin = json_object_get(json_object_array_get_idx(tree_get(runtime, "plugins"), 0));
    json_object_put(runtime);
    return FR_OK;
}

static bool calls_layer(const json_object *model, const char *layer) {
    json_object *operations = tree_get(model, "operations");
    for (size_t i = 0; i < tree_length(operations); i++) {
        if (strcmp(tree_text(json_object_array_get_idx(operations, i), "kind"), layer) == 0) {
            return true;
        }
    }
    return false;
}

json_object *list_layers(const json_object *plugin, const json_object *model, bool called) {
    json_object *layers = tree_get(plugin, "layers");
    json_object *names = tree_new_list();
    for (size_t i = 0; i < tree_length(layers); i++) {
        json_object *layer = json_object_array_get_idx(layers, i);
        if (calls_layer(model, tree_text(layer, "name")) == called) {
            tree_append(names, json_object_get(tree_get(layer, "name")));
        }
    }
    return names;
}

bool subject_drafts(const subject *self, const json_object *model) {
    return strcmp(tree_text(tree_get(model, "drafter"), "plugin_path"), self->plugin) == 0;
}

bool subject_pools(const subject *self, const json_object *model) {
    return strcmp(tree_text(tree_get(model, "embedding"), "plugin_path"), self->plugin) == 0;
}

static bool uses_transform(const json_object *model, const char *name) {
    json_object *applied = tree_get(model, "transforms");
    json_object *adapters = tree_get(model, "adapters");
    bool used = false;
    for (size_t i = 0; i < tree_length(applied); i++) {
        used |= strcmp(tree_text_at(applied, i), name) == 0;
    }
    for (size_t i = 0; i < tree_length(adapters); i++) {
        used |= strcmp(tree_text(json_object_array_get_idx(adapters, i), "transform"), name) == 0;
    }
    return used;
}

static fr_status require_use(const subject *self, const json_object *model, outcome *out) {
    if (strcmp(tree_text(model, "plugin_path"), self->plugin) == 0 || subject_drafts(self, model) ||
        subject_pools(self, model)) {
        return FR_OK;
    }
    json_object *plugin = NULL;
    FR_TRY(subject_describe_plugin(self, &plugin, &out->result));
    json_object *layers = list_layers(plugin, model, true);
    size_t called = tree_length(layers);
    json_object *transforms = tree_get(plugin, "transforms");
    for (size_t i = 0; i < tree_length(transforms); i++) {
        called += uses_transform(model, tree_text_at(transforms, i));
    }
    bool has_transform = tree_length(transforms) > 0;
    bool has_drafter = tree_length(tree_get(plugin, "drafters")) > 0;
    json_object_put(layers);
    json_object_put(plugin);
    if (called > 0) {
        return FR_OK;
    }
    return outcome_fail(
        out,
        has_drafter
            ? "A drafter is used only if --draft gives its name, or a head that it recognises."
        : has_transform
            ? "A transform is used only if the architecture asks for it, or it reads --adapter."
            : "The plugin's model_type or class_name is not the one in config.json. "
              "`ferrule plugins --plugin PLUGIN.so` lists what it registers.",
        "the model does not use this plugin: %s runs model_type \"%s\", and calls "
        "none of its layers",
        tree_text(model, "plugin_path"), tree_text(model, "model_type"));
}

fr_status subject_open(const subject *self, session *opened, outcome *out) {
    outcome_announce(out, "loading the plugins and opening the model");
    FR_TRY(session_open(opened, &self->line, true, &out->result));
    return require_use(self, opened->description, out);
}

static fr_status load_on(session *opened, const char *device, outcome *out) {
    outcome_announce(out, "loading the model on %s", device);
    tree_set_text(opened->model_options, "device", device);
    FR_TRY(session_reopen(opened, &out->result));
    return session_load(opened, &out->result);
}

/* Does what "auto" does, but keeps the reason for passing over CUDA. */
static fr_status choose_device(const char *asked, session *opened, survey *found, outcome *out) {
    if (*asked && strcmp(asked, "auto") != 0) {
        COPY_TEXT(found->why_no_cuda, strcmp(asked, "cpu") == 0 ? "--device is cpu" : "");
        return load_on(opened, asked, out);
    }
    if (load_on(opened, "cuda", out) == FR_OK) {
        return FR_OK;
    }
    COPY_TEXT(found->why_no_cuda, out->result.message);
    return load_on(opened, "cpu", out);
}

static fr_status look_at(const subject *self, session *opened, survey *found, outcome *out) {
    FR_TRY(subject_open(self, opened, out));
    found->opens = true;
    if (json_object_object_length(opened->engine_options) > 0) {
        return FR_FAIL(&out->result, USAGE_ERROR,
                       "validate starts no engine, so it cannot apply %s",
                       json_object_to_json_string(opened->engine_options));
    }
    if (strcmp(tree_text(opened->description, "weights"), "absent") == 0) {
        print_notice("%s holds no weights, so random ones are used", opened->folder);
        tree_set_bool(opened->model_options, "dummy_weights", true);
    }
    FR_TRY(choose_device(tree_text(self->line.model_flags, "device"), opened, found, out));
    const json_object *model = opened->description;
    COPY_TEXT(found->model_type, tree_text(model, "model_type"));
    COPY_TEXT(found->dtype, tree_text(model, "dtype"));
    COPY_TEXT(found->weights, tree_text(model, "weights"));
    COPY_TEXT(found->graph_capture, tree_text(model, "graph_capture"));
    COPY_TEXT(found->device_kind, tree_text(tree_get(model, "device"), "kind"));
    COPY_TEXT(found->device_name, tree_text(tree_get(model, "device"), "name"));
    found->context = (int32_t)tree_integer(model, "max_context");
    return FR_OK;
}

typedef struct survey_job {
    const subject *tested;
    survey *found;
} survey_job;

static fr_status survey_in_child(const void *context, outcome *out) {
    const survey_job *job = context;
    session opened = {0};
    fr_status status = look_at(job->tested, &opened, job->found, out);
    session_end(&opened);
    return status;
}

static fr_status run_survey(subject *self, double time_limit, fr_error *error) {
    survey_job job = {self, new_shared_memory(sizeof(survey))};
    fr_status status = run_isolated(survey_in_child, &job, time_limit, &self->start, error);
    self->found = *job.found;
    munmap(job.found, sizeof(survey));
    FR_TRY(status);
    status = self->start.result.status;
    /* Past the opening no code of the plugin's runs, so a fault is the machine's or the user's. */
    if (status != FR_OK && (self->found.opens || status == FR_INVALID_ARGUMENT)) {
        return FR_FAIL(error, status, "%s", self->start.result.message);
    }
    return FR_OK;
}

/* So that each check runs where and as the survey did. */
static void pin_options(const survey *found, json_object *options) {
    const char *asked = tree_text(options, "device");
    if (found->opens && (!*asked || strcmp(asked, "auto") == 0)) {
        tree_set_text(options, "device", found->device_kind);
    }
    if (strcmp(found->weights, "dummy") == 0) {
        tree_set_bool(options, "dummy_weights", true);
    }
}

static void merge_options(json_object *from, json_object *options) {
    json_object_iter entry;
    json_object_object_foreachC(from, entry) {
        if (strcmp(entry.key, "option") != 0) {
            tree_set(options, entry.key, json_object_get(entry.val));
        }
    }
}

static fr_status read_options(const command_line *line, json_object *options, fr_error *error) {
    static const char *const ours[] = {"exact",         "graphs",      "max_batch_tokens",
                                       "max_sequences", "max_outputs", "draft_adapts",
                                       "poison_cache"};
    json_object *extra = tree_get(line->model_flags, "option");
    for (size_t i = 0; i < sizeof ours / sizeof *ours; i++) {
        if (tree_get(extra, ours[i])) {
            return FR_FAIL(error, USAGE_ERROR, "validate sets the option %s itself", ours[i]);
        }
    }
    if (extra) {
        merge_options(extra, options);
    }
    merge_options(line->model_flags, options);
    tree_set_bool(options, "exact", true);
    return FR_OK;
}

static fr_status find_plugins(subject *self, const command_line *line, fr_error *error) {
    const char *named = tree_text_at(line->operands, 0);
    struct stat file;
    if (!realpath(named, self->plugin) || stat(self->plugin, &file) != 0) {
        return fail_with_errno("find the plugin", named, error);
    }
    if (!S_ISREG(file.st_mode)) {
        return FR_FAIL(error, USAGE_ERROR, "%s is not a file: the plugin comes first", named);
    }
    json_object *plugins = tree_new_list();
    tree_append(plugins, allocated(json_object_new_string(self->plugin)));
    json_object *others = tree_get(line->flags, "plugin");
    for (size_t i = 0; i < tree_length(others); i++) {
        tree_append(plugins, json_object_get(json_object_array_get_idx(others, i)));
    }
    tree_set(self->line.flags, "plugin", plugins);
    return FR_OK;
}

fr_status subject_prepare(subject *self, const command_line *line, double time_limit,
                          fr_error *error) {
    self->line = (command_line){tree_new_list(), tree_new_map(), tree_new_map()};
    json_object *options = self->line.model_flags;
    FR_TRY(read_options(line, options, error));
    FR_TRY(find_plugins(self, line, error));
    char folder[PATH_MAX];
    FR_TRY(hub_resolve(tree_text_at(line->operands, 1), !tree_bool(options, "dummy_weights"),
                       folder, error));
    FR_TRY(resolve_draft(options, !tree_bool(options, "dummy_weights"), error));
    tree_append(self->line.operands, allocated(json_object_new_string(folder)));
    if (tree_get(line->flags, "adapter")) {
        tree_set_text(self->line.flags, "adapter", tree_text(line->flags, "adapter"));
    }
    FR_TRY(run_survey(self, time_limit, error));
    pin_options(&self->found, options);
    return FR_OK;
}

void subject_end(subject *self) {
    json_object_put(self->line.operands);
    json_object_put(self->line.flags);
    json_object_put(self->line.model_flags);
}
