/* The functions that Triton calls. It finalises a model or an instance even if initialising failed.
 */
#include "errors.h"
#include "instance.h"
#include "settings.h"

#include <stdlib.h>

static fr_status start_backend(triton_backend *backend, fr_error *error) {
    uint32_t major;
    uint32_t minor;
    TRITON_TRY(TRITONBACKEND_ApiVersion(&major, &minor), error);
    if (major != TRITON_API_MAJOR || minor < TRITON_API_MINOR) {
        return FR_FAIL(error, FR_UNSUPPORTED,
                       "this server has backend API %u.%u, and Ferrule needs %d.%d or a later %d.x",
                       major, minor, TRITON_API_MAJOR, TRITON_API_MINOR, TRITON_API_MAJOR);
    }
    return metrics_register(backend, error);
}

triton_error *TRITONBACKEND_Initialize(triton_backend *backend) {
    fr_error error;
    return start_backend(backend, &error) == FR_OK ? NULL : to_triton(&error);
}

triton_error *TRITONBACKEND_Finalize(triton_backend *backend) {
    metrics_unregister(backend);
    return NULL;
}

/* Left to itself, Triton would load a copy on every GPU, whatever model.json says. */
triton_error *TRITONBACKEND_GetBackendAttribute(triton_backend *backend,
                                                triton_attributes *attributes) {
    (void)backend;
    return TRITONBACKEND_BackendAttributeAddPreferredInstanceGroup(attributes, TRITON_KIND_MODEL, 1,
                                                                   NULL, 0);
}

static fr_status start_model(triton_model *model, fr_error *error) {
    settings *state = calloc(1, sizeof *state);
    if (!state) {
        return FR_FAIL_MEMORY(error);
    }
    TRITON_TRY(TRITONBACKEND_ModelSetState(model, state), error);
    return settings_read(state, model, error);
}

triton_error *TRITONBACKEND_ModelInitialize(triton_model *model) {
    fr_error error;
    return start_model(model, &error) == FR_OK ? NULL : to_triton(&error);
}

triton_error *TRITONBACKEND_ModelFinalize(triton_model *model) {
    void *state = NULL;
    triton_error *failure = TRITONBACKEND_ModelState(model, &state);
    if (state) {
        settings_free(state);
        free(state);
    }
    return failure;
}

static fr_status start_instance(triton_instance *handle, fr_error *error) {
    instance *state = calloc(1, sizeof *state);
    if (!state) {
        return FR_FAIL_MEMORY(error);
    }
    TRITON_TRY(TRITONBACKEND_ModelInstanceSetState(handle, state), error);
    return instance_start(state, handle, error);
}

triton_error *TRITONBACKEND_ModelInstanceInitialize(triton_instance *handle) {
    fr_error error;
    return start_instance(handle, &error) == FR_OK ? NULL : to_triton(&error);
}

triton_error *TRITONBACKEND_ModelInstanceFinalize(triton_instance *handle) {
    void *state = NULL;
    triton_error *failure = TRITONBACKEND_ModelInstanceState(handle, &state);
    if (state) {
        instance_stop(state);
        free(state);
    }
    return failure;
}

triton_error *TRITONBACKEND_ModelInstanceExecute(triton_instance *handle, triton_request **requests,
                                                 uint32_t count) {
    void *state;
    triton_error *failure = TRITONBACKEND_ModelInstanceState(handle, &state);
    for (uint32_t i = 0; !failure && i < count; i++) {
        instance_serve(state, requests[i]);
    }
    return failure;
}
