#include "instance.h"

#include "common/engine_options.h"
#include "errors.h"
#include "settings.h"

#include <string.h>

/* KIND_MODEL leaves the device to model.json. The other kinds choose it, and it must not disagree.
 */
static fr_status choose_device(const instance *self, json_object *options, fr_error *error) {
    int kind;
    int32_t index;
    TRITON_TRY(TRITONBACKEND_ModelInstanceKind(self->handle, &kind), error);
    TRITON_TRY(TRITONBACKEND_ModelInstanceDeviceId(self->handle, &index), error);
    if (kind == TRITON_KIND_MODEL) {
        return FR_OK;
    }
    char device[24] = "cpu";
    if (kind == TRITON_KIND_GPU) {
        (void)snprintf(device, sizeof device, "cuda:%d", index);
    }
    const char *asked = map_get(options, "device") ? map_text(options, "device") : "auto";
    if (strcmp(asked, "auto") != 0 && strcmp(asked, device) != 0 &&
        !(kind == TRITON_KIND_GPU && strcmp(asked, "cuda") == 0)) {
        return REFUSE(
            error,
            "the device is %.200s in model.json, but %s by the instance_group in config.pbtxt",
            asked, device);
    }
    return map_set(options, "device", json_object_new_string(device)) ? FR_OK
                                                                      : FR_FAIL_MEMORY(error);
}

static fr_status open_model(instance *self, const settings *shared, fr_error *error) {
    json_object *options = NULL;
    fr_buffer msgpack = {0};
    fr_status status = json_object_deep_copy(shared->model_options, &options, NULL) == 0
                           ? choose_device(self, options, error)
                           : FR_FAIL_MEMORY(error);
    if (status == FR_OK) {
        status = map_to_msgpack(options, &msgpack, error);
    }
    if (status == FR_OK) {
        status = fr_model_open(shared->runtime, shared->folder, &msgpack, &self->model, error);
    }
    if (status != FR_OK) {
        name_engine_options(error);
    }
    fr_buffer_free(&msgpack);
    json_object_put(options);
    return status;
}

static fr_status load_model(instance *self, const settings *shared, fr_error *error) {
    FR_TRY(open_model(self, shared, error));
    /* Every request is text, so a model without a tokenizer must not report that it is ready. */
    FR_TRY(fr_model_tokenizer(self->model, &(const fr_tokenizer *){NULL}, error));
    if (shared->adapters) {
        json_object_iter entry;
        json_object_object_foreachC(shared->adapters, entry) {
            FR_TRY(fr_model_load_adapter(self->model, entry.key, json_object_get_string(entry.val),
                                         error));
        }
    }
    FR_TRY(fr_model_load(self->model, error));
    fr_buffer msgpack;
    FR_TRY(fr_model_describe(self->model, &msgpack, error));
    return map_from_msgpack(&msgpack, &self->description, error);
}

static fr_status check_can_embed(const settings *shared, fr_error *error) {
    if (shared->adapters) {
        return REFUSE(error, "an embedding model takes no adapters, so enable_lora must be false");
    }
    json_object_iter entry;
    json_object_object_foreachC(shared->engine_options, entry) {
        if (strcmp(entry.key, "prefix_cache") != 0) {
            return REFUSE(error, "%s is an option of the engine, and an embedding model has none",
                          entry.key);
        }
    }
    return FR_OK;
}

static void log_start(const char *name, const json_object *description) {
    log_line(TRITON_LOG_INFO, "%s: Ferrule runs %s from %s, in %s on %s", name,
             map_text(description, "model_type"), map_text(description, "plugin_path"),
             map_text(description, "dtype"), map_text(map_get(description, "device"), "name"));
    json_object *warnings = map_get(description, "warnings");
    for (size_t i = 0; i < list_length(warnings); i++) {
        log_line(TRITON_LOG_WARNING, "%s: %s", name, value_spelling(items_at(warnings, i)));
    }
}

fr_status instance_start(instance *self, triton_instance *handle, fr_error *error) {
    triton_model *owner;
    const char *name;
    void *state;
    TRITON_TRY(TRITONBACKEND_ModelInstanceModel(handle, &owner), error);
    TRITON_TRY(TRITONBACKEND_ModelName(owner, &name), error);
    TRITON_TRY(TRITONBACKEND_ModelState(owner, &state), error);
    const settings *shared = state;
    self->handle = handle;
    self->decoupled = shared->decoupled;
    FR_TRY(load_model(self, shared, error));
    if (map_get(self->description, "embedding")) {
        FR_TRY(check_can_embed(shared, error));
        FR_TRY(embedder_start(&self->embedder, self->model, self->description, error));
    } else {
        FR_TRY(
            generator_start(&self->generator, owner, self->model, shared->engine_options, error));
    }
    log_start(name, self->description);
    return FR_OK;
}

static fr_status hand_over(instance *self, const call *opened, fr_error *error) {
    if (call_flag(opened, STREAM) && !self->decoupled) {
        return REFUSE(error,
                      "stream needs a decoupled model, and config.pbtxt does not make it one");
    }
    return self->embedder.handle ? embedder_add(&self->embedder, opened, error)
                                 : generator_add(&self->generator, opened, error);
}

void instance_serve(instance *self, triton_request *request) {
    call opened;
    fr_error error;
    if (call_open(&opened, self->handle, request, &error) != FR_OK ||
        hand_over(self, &opened, &error) != FR_OK) {
        call_fail(&opened, &error);
    }
}

void instance_stop(instance *self) {
    generator_stop(&self->generator);
    embedder_stop(&self->embedder);
    fr_model_close(self->model);
    json_object_put(self->description);
}
