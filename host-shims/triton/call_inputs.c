#include "call.h"
#include "errors.h"

#include <stdlib.h>
#include <string.h>

static fr_status gather(triton_input *input, uint32_t pieces, bytes *whole, fr_error *error) {
    size_t filled = 0;
    for (uint32_t i = 0; i < pieces; i++) {
        const void *data;
        uint64_t size;
        int memory = TRITON_HOST_MEMORY;
        int64_t device = 0;
        TRITON_TRY(TRITONBACKEND_InputBuffer(input, i, &data, &size, &memory, &device), error);
        if (memory == TRITON_GPU_MEMORY) {
            return REFUSE(error, "it must be in host memory");
        }
        if (size > whole->size - filled) {
            return REFUSE(error, "it has more bytes than it declares");
        }
        if (size > 0) {
            memcpy(whole->data + filled, data, size);
            filled += size;
        }
    }
    return FR_OK;
}

/* A string comes after its size. */
static fr_status keep_one_element(bytes *content, int type, fr_error *error) {
    uint32_t size = 1;
    size_t start = type == TRITON_BYTES ? sizeof size : 0;
    if (content->size >= start) {
        memcpy(&size, content->data, start);
    }
    if (content->size != start + size) {
        return REFUSE(error, "it must have one element");
    }
    memmove(content->data, content->data + start, size);
    content->size = size;
    return FR_OK;
}

static fr_status read_input(call *self, uint32_t index, fr_error *error) {
    triton_input *input;
    const char *name;
    int type;
    uint64_t size;
    uint32_t pieces;
    TRITON_TRY(TRITONBACKEND_RequestInputByIndex(self->request, index, &input), error);
    TRITON_TRY(TRITONBACKEND_InputProperties(input, &name, &type, NULL, NULL, &size, &pieces),
               error);
    int id = tensor_find(input_tensors, name);
    if (id == IMAGE && size == 0) {
        return FR_OK;
    }
    if (id < 0 || id == IMAGE) {
        return REFUSE(error, "Ferrule does not support the input %s", name);
    }
    bytes *content = &self->inputs[id];
    *content = (bytes){calloc(size + 1, 1), size};
    if (!content->data) {
        return FR_FAIL_MEMORY(error);
    }
    if (gather(input, pieces, content, error) != FR_OK ||
        keep_one_element(content, type, error) != FR_OK) {
        return blame(error, name);
    }
    return FR_OK;
}

/* If the client names no output, the server names them all. */
static fr_status read_wants(call *self, fr_error *error) {
    uint32_t count;
    TRITON_TRY(TRITONBACKEND_RequestOutputCount(self->request, &count), error);
    for (uint32_t i = 0; i < count; i++) {
        const char *name;
        TRITON_TRY(TRITONBACKEND_RequestOutputName(self->request, i, &name), error);
        int id = tensor_find(output_tensors, name);
        if (id >= 0) {
            self->wants[id] = id == TEXT_OUTPUT || call_flag(self, output_tensors[id].asked_by);
        }
    }
    return FR_OK;
}

fr_status call_open(call *self, triton_instance *instance, triton_request *request,
                    fr_error *error) {
    uint64_t now = monotonic_nanoseconds();
    *self = (call){.instance = instance, .request = request, .taken_at = now, .started_at = now};
    uint32_t count;
    TRITON_TRY(TRITONBACKEND_RequestInputCount(request, &count), error);
    for (uint32_t i = 0; i < count; i++) {
        FR_TRY(read_input(self, i, error));
    }
    return read_wants(self, error);
}

bool call_flag(const call *self, input_id id) {
    return self->inputs[id].data && self->inputs[id].data[0];
}

static fr_status add_parameter(json_object *settings, const char *name, int type, const void *value,
                               fr_error *error) {
    json_object *converted;
    switch (type) {
    case TRITON_TEXT_PARAMETER:
        converted = json_object_new_string(value);
        break;
    case TRITON_INTEGER_PARAMETER:
        converted = json_object_new_int64(*(const int64_t *)value);
        break;
    case TRITON_BOOL_PARAMETER:
        converted = json_object_new_boolean(*(const bool *)value);
        break;
    case TRITON_REAL_PARAMETER:
        converted = json_object_new_double(*(const double *)value);
        break;
    default:
        return REFUSE(error, "the parameter %.200s must be text, a number or a boolean", name);
    }
    return map_set(settings, name, converted) ? FR_OK : FR_FAIL_MEMORY(error);
}

fr_status call_read_settings(const call *self, input_id id, bool (*is_setting)(const char *name),
                             json_object **settings, fr_error *error) {
    static const char servers_own[] = "triton_";
    bytes json = self->inputs[id].data ? self->inputs[id] : (bytes){"{}", 2};
    FR_TRY(map_parse(json.data, json.size, input_tensors[id].name, settings, error));
    uint32_t count;
    TRITON_TRY(TRITONBACKEND_RequestParameterCount(self->request, &count), error);
    for (uint32_t i = 0; i < count; i++) {
        const char *name;
        int type;
        const void *value;
        TRITON_TRY(TRITONBACKEND_RequestParameter(self->request, i, &name, &type, &value), error);
        if (strncmp(name, servers_own, sizeof servers_own - 1) == 0 ||
            (self->inputs[id].data && !is_setting(name))) {
            continue;
        }
        if (map_get(*settings, name)) {
            return REFUSE(error, "%.200s is given twice", name);
        }
        FR_TRY(add_parameter(*settings, name, type, value, error));
    }
    return FR_OK;
}

bool call_is_cancelled(const call *self) {
    bool cancelled = false;
    log_failure(TRITONBACKEND_RequestIsCancelled(self->request, &cancelled));
    return cancelled;
}
