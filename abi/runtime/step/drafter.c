/* Finding a model's drafter, attaching it, and giving it memory. */
#include "step/model.h"

#include <ferrule/kit/error.h>
#include <stdlib.h>

/* A step's time for its weights over its time for one more row, rounded from measurements of an
 * H200 and of two AVX2 cores. */
enum { GPU_BALANCED_ROWS = 200, CPU_BALANCED_ROWS = 6 };

/* `members` may be NULL. */
static fr_status add_members(json_object *map, json_object *members, fr_error *error) {
    if (members) {
        json_object_object_foreach(members, key, value) {
            if (!json_insert(map, key, value)) {
                return FR_FAIL_MEMORY(error);
            }
            json_object_get(value);
        }
    }
    return FR_OK;
}

static fr_status read_config(fr_model *model, bool has_folder, fr_error *error) {
    json_object **config = &model->drafter.config;
    if (has_folder) {
        FR_TRY(json_read(model->settings.draft, "config.json", 0, config, error));
    } else if (!(*config = json_object_new_object())) {
        return FR_FAIL_MEMORY(error);
    }
    return add_members(*config, model->settings.draft_config, error);
}

static bool is_wanted(fr_model *model, const fr_drafter_hook *hook, bool has_folder) {
    if (!hook->recognises) {
        return !has_folder && strcmp(hook->name, model->settings.draft) == 0;
    }
    return has_folder && graph_drafter_recognises(&model->graph, hook, model->drafter.config);
}

static fr_status find_hook(fr_model *model, bool has_folder, fr_error *error) {
    name_list known = {0};
    for (size_t p = 0; p < model->runtime->plugins.count; p++) {
        const plugin *owner = &model->runtime->plugins.items[p];
        for (size_t i = 0; i < owner->drafters.count; i++) {
            const fr_drafter_hook *hook = &owner->drafters.items[i];
            if (is_wanted(model, hook, has_folder)) {
                model->drafter.plugin = owner;
                model->drafter.hook = hook;
                return FR_OK;
            }
            char name[MAX_REGISTERED_NAME + 16];
            (void)snprintf(name, sizeof name, "%s%s", hook->name,
                           hook->recognises ? " (a folder)" : "");
            name_list_add(&known, name);
        }
    }
    return FR_FAIL(error, has_folder ? FR_UNSUPPORTED : FR_NOT_FOUND,
                   "the draft %s is %s. The known drafters are: %s", model->settings.draft,
                   has_folder ? "not a checkpoint that any drafter recognises"
                              : "neither a folder nor a drafter's name",
                   known.count ? known.text : "none");
}

static bool names_a_drafter(fr_model *model) {
    for (size_t p = 0; p < model->runtime->plugins.count; p++) {
        const plugin *owner = &model->runtime->plugins.items[p];
        for (size_t i = 0; i < owner->drafters.count; i++) {
            if (is_wanted(model, &owner->drafters.items[i], false)) {
                return true;
            }
        }
    }
    return false;
}

static fr_status attach(fr_model *model, fr_error *error) {
    const model_settings *settings = &model->settings;
    model_drafter *drafter = &model->drafter;
    /* A drafter's name wins over a folder that happens to have it. */
    path_kind kind = PATH_ABSENT;
    FR_TRY(names_a_drafter(model) ? FR_OK : path_kind_of(settings->draft, &kind, error));
    bool has_folder = kind == PATH_FOLDER;
    FR_TRY(read_config(model, has_folder, error));
    FR_TRY(find_hook(model, has_folder, error));
    FR_TRY(has_folder ? path_resolve(settings->draft, &drafter->folder, error) : FR_OK);
    if (has_folder && model->files.files.count > 0) {
        FR_TRY(checkpoint_attach(&model->files, settings->draft, DRAFTER_SCOPE ".", error));
    }
    fr_error cause;
    fr_status status = graph_attach_drafter(&model->graph, &model->architecture->hooks,
                                            drafter->hook, drafter->config, &drafter->made, &cause);
    if (status != FR_OK) {
        return FR_FAIL(error, status, "cannot draft with %s: %s", settings->draft, cause.message);
    }
    drafter->max_drafts = settings->draft_tokens ? settings->draft_tokens : drafter->made.drafts;
    return FR_OK;
}

fr_status drafter_attach(fr_model *model, fr_error *error) {
    const model_settings *settings = &model->settings;
    if (!settings->draft) {
        return settings->draft_tokens || settings->draft_config
                   ? FR_FAIL(error, FR_INVALID_ARGUMENT, "draft_tokens and draft_config need draft")
                   : FR_OK;
    }
    json_object *unread = json_object_new_object();
    fr_status status =
        unread ? add_members(unread, settings->draft_config, error) : FR_FAIL_MEMORY(error);
    model->graph.unread_keys = unread;
    if (status == FR_OK) {
        status = attach(model, error);
    }
    model->graph.unread_keys = NULL;
    if (status == FR_OK && json_object_object_length(unread) > 0) {
        status =
            FR_FAIL(error, FR_INVALID_ARGUMENT, "the drafter %s does not read %s of draft_config",
                    model->drafter.hook->name, json_text(unread));
    }
    json_object_put(unread);
    return status;
}

void drafter_release(model_drafter *drafter) {
    if (drafter->made.release) {
        drafter->made.release(drafter->made.data);
    }
    json_object_put(drafter->config);
    free(drafter->folder);
}

static bool allocate_arrays(model_drafter *drafter, size_t rows, size_t sequences) {
    draft_batch *batch = &drafter->batch;
    batch->tokens = calloc(rows, sizeof *batch->tokens);
    batch->states = calloc(rows, sizeof *batch->states);
    batch->starts = calloc(4 * sequences, sizeof *batch->starts);
    batch->rows[FRK_ALL_ROWS] = calloc(rows + sequences, sizeof(frk_row));
    drafter->sequences = calloc(sequences, sizeof *drafter->sequences);
    drafter->counts = calloc((1 + FR_MAX_DRAFTS) * sequences, sizeof *drafter->counts);
    if (!batch->tokens || !batch->states || !batch->starts || !batch->rows[FRK_ALL_ROWS] ||
        !drafter->sequences || !drafter->counts) {
        return false;
    }
    batch->counts = batch->starts + sequences;
    batch->outputs = batch->counts + sequences;
    batch->table_rows = batch->outputs + sequences;
    batch->rows[FRK_OUTPUT_ROWS] = batch->rows[FRK_ALL_ROWS] + rows;
    drafter->drafts = drafter->counts + sequences;
    return true;
}

fr_status drafter_load(fr_model *model, fr_error *error) {
    model_drafter *drafter = &model->drafter;
    size_t sequences = (size_t)model->max_sequences;
    if (!drafter->plugin) {
        return FR_OK;
    }
    if (!allocate_arrays(drafter, (size_t)model->max_rows[FRK_ALL_ROWS], sequences)) {
        return FR_FAIL_MEMORY(error);
    }
    device on = model->device;
    drafter->shared_bytes = sequences * (sizeof(frk_sample_row) + FR_MAX_DRAFTS * sizeof(int32_t));
    FR_TRY(on.backend->allocate_shared(on.handle, drafter->shared_bytes, &drafter->shared, error));
    drafter->greedy_rows = drafter->shared;
    drafter->sampled = (int32_t *)(drafter->greedy_rows + sequences);
    for (size_t i = 0; i < sequences; i++) {
        drafter->greedy_rows[i] =
            (frk_sample_row){.given_token = FR_NO_TOKEN, .top_p = 1, .top_logprobs = -1};
    }
    weight_traffic of_model = graph_traffic(&model->graph, false);
    weight_traffic of_drafter = graph_traffic(&model->graph, true);
    drafter->length.costs = (draft_costs){
        .shared = (double)of_model.shared,
        .experts = (double)of_model.experts,
        .experts_of_row = (double)of_model.experts_of_row,
        .drafter = (double)(of_drafter.shared + of_drafter.experts_of_row),
        .balanced_rows = on.backend->uses_host_memory ? CPU_BALANCED_ROWS : GPU_BALANCED_ROWS,
    };
    return FR_OK;
}

void drafter_unload(fr_model *model) {
    model_drafter *drafter = &model->drafter;
    if (drafter->shared) {
        model->device.backend->release_shared(model->device.handle, drafter->shared,
                                              drafter->shared_bytes);
    }
    free(drafter->batch.tokens);
    free((void *)drafter->batch.states);
    free(drafter->batch.starts);
    free(drafter->batch.rows[FRK_ALL_ROWS]);
    free(drafter->sequences);
    free(drafter->counts);
    drafter->batch = (draft_batch){0};
    drafter->sequences = NULL;
    drafter->counts = NULL;
    drafter->shared = NULL;
}

void report_drafter(report *out, const fr_model *model) {
    const model_drafter *drafter = &model->drafter;
    if (!drafter->plugin) {
        return;
    }
    report_open_map(out, "drafter");
    report_string(out, "name", drafter->hook->name);
    report_string(out, "plugin_path", drafter->plugin->path);
    report_string(out, "summary", drafter->made.summary);
    report_integer(out, "vocabulary", model->program.draft_logits.width);
    report_integer(out, "max_drafts", drafter->max_drafts);
    report_bool(out, "adapts", model->settings.draft_adapts);
    report_close(out);
}
