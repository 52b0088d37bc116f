#include "config.h"

#include "errors.h"
#include "tensors.h"
#include "values.h"

#include <string.h>

static const char policy_key[] = "model_transaction_policy";

static const char *const type_names[] = {
    [TRITON_BOOL] = "TYPE_BOOL",
    [TRITON_UINT32] = "TYPE_UINT32",
    [TRITON_FP32] = "TYPE_FP32",
    [TRITON_BYTES] = "TYPE_STRING",
};

static fr_status read_config(triton_model *model, json_object **config, fr_error *error) {
    triton_message *message;
    const char *json;
    size_t size;
    TRITON_TRY(TRITONBACKEND_ModelConfig(model, TRITON_CONFIG_VERSION, &message), error);
    fr_status status =
        from_triton(TRITONSERVER_MessageSerializeToJson(message, &json, &size), error);
    if (status == FR_OK) {
        status = map_parse(json, size, "the model's config", config, error);
    }
    log_failure(TRITONSERVER_MessageDelete(message));
    return status;
}

static fr_status write_config(triton_model *model, json_object *config, fr_error *error) {
    triton_message *message;
    const char *json = value_json(config);
    if (!json) {
        return FR_FAIL_MEMORY(error);
    }
    TRITON_TRY(TRITONSERVER_MessageNewFromSerializedJson(&message, json, strlen(json)), error);
    fr_status status =
        from_triton(TRITONBACKEND_ModelSetConfig(model, TRITON_CONFIG_VERSION, message), error);
    log_failure(TRITONSERVER_MessageDelete(message));
    return status;
}

/* `side` is "input" or "output". Sets a bit in `declared` for each tensor that the config has. */
static fr_status check_tensors(json_object *config, const char *side, const tensor *tensors,
                               unsigned *declared, fr_error *error) {
    json_object *list = map_get(config, side);
    for (size_t i = 0; i < list_length(list); i++) {
        json_object *entry = json_object_array_get_idx(list, i);
        const char *name = map_text(entry, "name");
        int id = tensor_find(tensors, name);
        if (id < 0) {
            fr_error_format(error, FR_INVALID_ARGUMENT, "there is no %s %.200s; the %ss are", side,
                            name, side);
            for (const tensor *each = tensors; each->name; each++) {
                append_name(error, each->name, each == tensors);
            }
            return FR_INVALID_ARGUMENT;
        }
        const char *type = type_names[tensors[id].type];
        if (strcmp(map_text(entry, "data_type"), type) != 0 ||
            list_length(map_get(entry, "dims")) != 1 || map_get(entry, "reshape")) {
            return REFUSE(error, "the %s %s must be %s, of rank 1 and not reshaped", side, name,
                          type);
        }
        *declared |= 1U << id;
    }
    return FR_OK;
}

static fr_status add_tensors(json_object *config, const char *side, const tensor *tensors,
                             unsigned declared, fr_error *error) {
    for (int id = 0; tensors[id].name; id++) {
        char entry[256];
        (void)snprintf(entry, sizeof entry,
                       "{\"name\": \"%s\", \"data_type\": \"%s\", \"dims\": [%d]%s}",
                       tensors[id].name, type_names[tensors[id].type], tensors[id].length,
                       tensors == input_tensors ? ", \"optional\": true" : "");
        if (!(declared & 1U << id) &&
            !list_append(map_get(config, side), json_tokener_parse(entry))) {
            return FR_FAIL_MEMORY(error);
        }
    }
    return FR_OK;
}

static fr_status complete(triton_model *model, json_object *config, fr_error *error) {
    if (json_object_get_int(map_get(config, "max_batch_size")) != 0) {
        return REFUSE(error, "max_batch_size must be 0, since Ferrule does the batching");
    }
    if (map_get(config, "sequence_batching")) {
        return REFUSE(error, "sequence_batching is not supported, since requests share no state");
    }
    unsigned inputs = 0;
    unsigned outputs = 0;
    FR_TRY(check_tensors(config, "input", input_tensors, &inputs, error));
    FR_TRY(check_tensors(config, "output", output_tensors, &outputs, error));
    bool allowed;
    TRITON_TRY(TRITONBACKEND_ModelAutoCompleteConfig(model, &allowed), error);
    if (!allowed) {
        return inputs && (outputs & 1U << TEXT_OUTPUT)
                   ? FR_OK
                   : REFUSE(error, "with --disable-auto-complete-config, it must list the inputs "
                                   "and outputs");
    }
    FR_TRY(add_tensors(config, "input", input_tensors, inputs, error));
    FR_TRY(add_tensors(config, "output", output_tensors, outputs, error));
    if (!map_get(config, policy_key) &&
        !map_set(config, policy_key, json_tokener_parse("{\"decoupled\": true}"))) {
        return FR_FAIL_MEMORY(error);
    }
    return write_config(model, config, error);
}

fr_status config_complete(triton_model *model, bool *decoupled, fr_error *error) {
    json_object *config = NULL;
    FR_TRY(read_config(model, &config, error));
    fr_status status = complete(model, config, error);
    *decoupled = json_object_get_boolean(map_get(map_get(config, policy_key), "decoupled"));
    json_object_put(config);
    return status == FR_OK ? FR_OK : blame(error, "config.pbtxt");
}
