#include "session.h"

#include "common/engine_options.h"
#include "hub/hub.h"
#include "terminal.h"

#include <ferrule/kit/error.h>
#include <string.h>

static void sort_options(session *self, json_object *options) {
    json_object_iter entry;
    json_object_object_foreachC(options, entry) {
        if (strcmp(entry.key, "option") != 0) {
            tree_set(is_engine_option(entry.key) ? self->engine_options : self->model_options,
                     entry.key, json_object_get(entry.val));
        }
    }
}

static fr_status create_runtime(const command_line *line, fr_runtime **runtime, fr_error *error) {
    json_object *options = tree_new_map();
    tree_set(options, "plugins", json_object_get(tree_get(line->flags, "plugin")));
    fr_buffer msgpack = {0};
    fr_status status = tree_to_msgpack(options, &msgpack, error);
    json_object_put(options);
    FR_TRY(status);
    status = fr_runtime_create(FR_ABI_VERSION, &msgpack, runtime, error);
    fr_buffer_free(&msgpack);
    return status;
}

fr_status describe_runtime(const command_line *line, json_object **description, fr_error *error) {
    fr_runtime *runtime = NULL;
    FR_TRY(create_runtime(line, &runtime, error));
    fr_buffer msgpack = {0};
    fr_status status = fr_runtime_describe(runtime, &msgpack, error);
    fr_runtime_destroy(runtime);
    FR_TRY(status);
    return tree_from_msgpack(&msgpack, description, error);
}

static fr_status describe_model(session *self, fr_error *error) {
    json_object_put(self->description);
    self->description = NULL;
    fr_buffer msgpack = {0};
    FR_TRY(fr_model_describe(self->model, &msgpack, error));
    return tree_from_msgpack(&msgpack, &self->description, error);
}

fr_status resolve_draft(json_object *options, bool needs_weights, fr_error *error) {
    const char *draft = tree_text(options, "draft");
    if (json_object_is_type(tree_get(options, "draft"), json_type_string) && strchr(draft, '/')) {
        char folder[PATH_MAX];
        FR_TRY(hub_resolve(draft, needs_weights, folder, error));
        tree_set_text(options, "draft", folder);
    }
    return FR_OK;
}

static bool is_listed(const json_object *refused, int32_t token) {
    for (size_t i = 0; i < tree_length(refused); i++) {
        if (tree_integer(json_object_array_get_idx(refused, i), "id") == token) {
            return true;
        }
    }
    return false;
}

int32_t allowed_token(const json_object *model, int32_t token) {
    const json_object *refused = tree_get(model, "refused_tokens");
    for (size_t tries = tree_length(refused); tries > 0 && is_listed(refused, token); tries--) {
        token = (int32_t)((token + 1) % tree_integer(model, "vocabulary"));
    }
    return token;
}

fr_status session_open(session *self, const command_line *line, bool needs_weights,
                       fr_error *error) {
    self->model_options = tree_new_map();
    self->engine_options = tree_new_map();
    if (tree_get(line->model_flags, "option")) {
        sort_options(self, tree_get(line->model_flags, "option"));
    }
    sort_options(self, line->model_flags);
    FR_TRY(create_runtime(line, &self->runtime, error));

    bool reads_weights = needs_weights && !tree_bool(self->model_options, "dummy_weights");
    FR_TRY(hub_resolve(tree_text_at(line->operands, 0), reads_weights, self->folder, error));
    FR_TRY(resolve_draft(self->model_options, reads_weights, error));
    self->adapter = json_object_get_string(tree_get(line->flags, "adapter"));
    return session_reopen(self, error);
}

fr_status session_reopen(session *self, fr_error *error) {
    fr_model_close(self->model);
    self->model = NULL;
    fr_buffer options = {0};
    FR_TRY(tree_to_msgpack(self->model_options, &options, error));
    fr_status status = fr_model_open(self->runtime, self->folder, &options, &self->model, error);
    fr_buffer_free(&options);
    if (status != FR_OK) {
        name_engine_options(error);
        return status;
    }
    if (self->adapter) {
        FR_TRY(fr_model_load_adapter(self->model, self->adapter, self->adapter, error));
    }
    return describe_model(self, error);
}

fr_status session_load(session *self, fr_error *error) {
    FR_TRY(fr_model_load(self->model, error));
    FR_TRY(describe_model(self, error));
    json_object *warnings = tree_get(self->description, "warnings");
    for (size_t i = 0; i < tree_length(warnings); i++) {
        print_notice("warning: %s", tree_text_at(warnings, i));
    }
    return FR_OK;
}

fr_status session_start_engine(session *self, fr_error *error) {
    fr_buffer options = {0};
    FR_TRY(tree_to_msgpack(self->engine_options, &options, error));
    fr_status status = fr_engine_create(self->model, &options, &self->engine, error);
    fr_buffer_free(&options);
    FR_TRY(status);
    return describe_model(self, error);
}

fr_status engine_statistics(fr_engine *engine, json_object **statistics, fr_error *error) {
    fr_buffer msgpack = {0};
    FR_TRY(fr_engine_statistics(engine, &msgpack, error));
    return tree_from_msgpack(&msgpack, statistics, error);
}

void session_end(session *self) {
    fr_engine_destroy(self->engine);
    fr_model_close(self->model);
    fr_runtime_destroy(self->runtime);
    json_object_put(self->description);
    json_object_put(self->model_options);
    json_object_put(self->engine_options);
}
