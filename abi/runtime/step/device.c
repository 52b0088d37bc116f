/* Choosing and opening a model's device. */
#include "step/model.h"

#include <dlfcn.h>
#include <ferrule/kit/error.h>
#include <stdlib.h>

#define CUDA_LIBRARY "libferrule-cuda.so"

static fr_status load_cuda_backend(const char *path, const frk_backend **backend, fr_error *error) {
    path_kind kind;
    FR_TRY(path_kind_of(path, &kind, error));
    if (kind != PATH_FILE) {
        return FR_FAIL(
            error, FR_NOT_FOUND,
            "no CUDA device can be used: Ferrule was built without nvcc (there is no %s)", path);
    }
    void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE);
    void *symbol = library ? dlsym(library, "frk_cuda_backend") : NULL;
    if (!symbol) {
        return FR_FAIL(error, FR_DEVICE_ERROR, "cannot load the CUDA backend: %s", dlerror());
    }
    dlclose(library);
    const frk_backend *(*entry)(void);
    memcpy(&entry, &symbol, sizeof symbol);
    *backend = entry();
    if (strcmp((*backend)->build, FERRULE_VERSION) != 0) {
        return FR_FAIL(error, FR_DEVICE_ERROR,
                       "%s is from Ferrule %s, but this is " FERRULE_VERSION, path,
                       (*backend)->build);
    }
    return FR_OK;
}

static fr_status open_backend(fr_model *model, const frk_backend *backend, fr_error *error) {
    frk_device *handle;
    FR_TRY(backend->open(&model->settings.backend, &handle, error));
    model->device = (device){backend, handle};
    return FR_OK;
}

static fr_status check_layers(const fr_model *model, bool on_cuda, fr_error *error) {
    const char *layer = graph_missing_layer(&model->graph, on_cuda);
    return layer ? FR_FAIL(error, FR_UNSUPPORTED, "the layer %s has no function for %s", layer,
                           on_cuda ? "CUDA" : "the CPU")
                 : FR_OK;
}

static fr_status open_cpu(fr_model *model, fr_error *error) {
    FR_TRY(check_layers(model, false, error));
    return open_backend(model, frk_cpu_backend(), error);
}

/* FR_NOT_FOUND means that this machine or build has no GPU to offer. */
static fr_status open_cuda(fr_model *model, fr_error *error) {
    FR_TRY(check_layers(model, true, error));
    const frk_backend *backend;
    char *path = path_join(model->runtime->library_folder, CUDA_LIBRARY);
    fr_status status = path ? load_cuda_backend(path, &backend, error) : FR_FAIL_MEMORY(error);
    free(path);
    return status == FR_OK ? open_backend(model, backend, error) : status;
}

fr_status model_open_device(fr_model *model, fr_error *error) {
    device_choice choice = model->settings.device;
    model->device_warning[0] = '\0';
    if (choice == DEVICE_CPU) {
        return open_cpu(model, error);
    }
    fr_error cause;
    fr_status status = open_cuda(model, &cause);
    if (status == FR_OK) {
        return FR_OK;
    }
    if (choice == DEVICE_CUDA) {
        return FR_FAIL(error, status == FR_NOT_FOUND ? FR_DEVICE_ERROR : status, "%s",
                       cause.message);
    }
    if (status != FR_NOT_FOUND) {
        (void)snprintf(model->device_warning, sizeof model->device_warning,
                       "running on the CPU, because %s", cause.message);
    }
    return open_cpu(model, error);
}
