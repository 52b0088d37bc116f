// Opening and closing a GPU, and the table that the runtime loads.
#include "blas.cuh"
#include "device.cuh"
#include "warpgroup.cuh"

#include <cstdlib>

fr_status check_cuda(cudaError_t result, const char *what, fr_error *error) {
    if (result == cudaSuccess) {
        return FR_OK;
    }
    cudaGetLastError(); // so that a later call does not report it again
    return FR_FAIL(error, result == cudaErrorMemoryAllocation ? FR_OUT_OF_MEMORY : FR_DEVICE_ERROR,
                   "CUDA: %s, in %.*s", cudaGetErrorString(result), (int)strcspn(what, "("), what);
}

fr_status check_driver(const frk_device *device, CUresult result, const char *what,
                       fr_error *error) {
    if (result == CUDA_SUCCESS) {
        return FR_OK;
    }
    const char *text = "unknown error";
    device->driver.error_string(result, &text);
    return FR_FAIL(error, result == CUDA_ERROR_OUT_OF_MEMORY ? FR_OUT_OF_MEMORY : FR_DEVICE_ERROR,
                   "CUDA: %s, while %s", text, what);
}

namespace {

fr_status load_driver(driver_functions &d, fr_error *error) {
    void *library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE);
    if (!library) {
        return FR_FAIL(error, FR_NOT_FOUND,
                       "no CUDA device can be used: there is no NVIDIA driver");
    }
    bool found = find_symbol(library, "cuInit", d.init) &&
                 find_symbol(library, "cuGetErrorString", d.error_string) &&
                 find_symbol(library, "cuDeviceGet", d.device) &&
                 find_symbol(library, "cuDevicePrimaryCtxRetain", d.retain_context) &&
                 find_symbol(library, "cuDevicePrimaryCtxRelease_v2", d.release_context) &&
                 find_symbol(library, "cuCtxPushCurrent_v2", d.push_context) &&
                 find_symbol(library, "cuCtxPopCurrent_v2", d.pop_context) &&
                 find_symbol(library, "cuMemGetAllocationGranularity", d.granularity) &&
                 find_symbol(library, "cuMemAddressReserve", d.reserve) &&
                 find_symbol(library, "cuMemAddressFree", d.unreserve) &&
                 find_symbol(library, "cuMemCreate", d.create) &&
                 find_symbol(library, "cuMemRelease", d.release) &&
                 find_symbol(library, "cuMemMap", d.map) &&
                 find_symbol(library, "cuMemUnmap", d.unmap) &&
                 find_symbol(library, "cuMemSetAccess", d.set_access) &&
                 find_symbol(library, "cuTensorMapEncodeTiled", d.encode_tensor_map);
    dlclose(library);
    return found ? FR_OK : FR_FAIL(error, FR_DEVICE_ERROR, "the NVIDIA driver is too old");
}

fr_status find_gpu(frk_device *device, fr_error *error) {
    FR_TRY(load_driver(device->driver, error));
    CUresult started = device->driver.init(0);
    if (started == CUDA_ERROR_NO_DEVICE || started == CUDA_ERROR_STUB_LIBRARY) {
        return FR_FAIL(error, FR_NOT_FOUND, "no CUDA device can be used: the driver sees no GPU");
    }
    if (started == CUDA_ERROR_NOT_INITIALIZED) {
        return FR_FAIL(error, FR_WRONG_STATE,
                       "CUDA cannot start, as happens in a process that was forked after its "
                       "parent had started CUDA; fork earlier, or use spawn");
    }
    FR_TRY(check_driver(device, started, "starting the driver", error));
    int count = 0;
    int ordinal = device->settings.ordinal;
    CUDA_TRY(cudaGetDeviceCount(&count));
    if (ordinal >= count) {
        return FR_FAIL(error, FR_NOT_FOUND, "there is no CUDA device %d: the driver sees %d",
                       ordinal, count);
    }
    const cudaDeviceProp &gpu = device->properties;
    CUDA_TRY(cudaGetDeviceProperties(&device->properties, ordinal));
    if (gpu.major < 8) {
        return FR_FAIL(error, FR_UNSUPPORTED, "%s is sm_%d%d, and CUDA needs sm_80 or later here",
                       gpu.name, gpu.major, gpu.minor);
    }
    return check_driver(device, device->driver.device(&device->handle, ordinal), "finding the GPU",
                        error);
}

// Its attributes tell which of the build's forms the driver chose.
__global__ __launch_bounds__(compiled_for_warpgroups ? warpgroup_threads : 1) void probe_kernel() {}

fr_status start(frk_device *device, fr_error *error) {
    FR_TRY(find_gpu(device, error));
    // The primary context is shared with the host process, so it is never reset.
    CUDA_TRY(cudaInitDevice(device->settings.ordinal, 0, 0));
    FR_TRY(check_driver(device, device->driver.retain_context(&device->context, device->handle),
                        "opening the GPU", error));
    context_scope scope(device);
    cudaFuncAttributes compiled;
    if (check_cuda(cudaFuncGetAttributes(&compiled, probe_kernel), "", nullptr) != FR_OK) {
        return FR_FAIL(error, FR_UNSUPPORTED,
                       "this build has no kernels for %s; add %d%d to FERRULE_CUDA_ARCHITECTURES",
                       device->properties.name, device->properties.major, device->properties.minor);
    }
    // Code that was compiled for an older GPU lacks the waits that make overlapping safe.
    bool portable = device->settings.portable_cuda;
    device->kernel_generation = portable ? 80 : compiled.ptxVersion;
    device->has_warpgroups = !portable && compiled.maxThreadsPerBlock == warpgroup_threads;
    CUDA_TRY(cudaStreamCreateWithFlags(&device->stream, cudaStreamNonBlocking));
    for (int slot = 0; slot < FRK_ALL_SLOTS; slot++) {
        CUDA_TRY(cudaEventCreateWithFlags(&device->finished[slot], cudaEventDisableTiming));
        CUDA_TRY(cudaEventCreateWithFlags(&device->staging_free[slot], cudaEventDisableTiming));
    }
    return FR_OK;
}

void close_device(frk_device *device) {
    if (device->context) {
        context_scope scope(device);
        if (device->stream) {
            cudaStreamSynchronize(device->stream);
            cudaStreamDestroy(device->stream);
        }
        forget_program(device);
        close_blas(device->blas);
        for (int slot = 0; slot < FRK_ALL_SLOTS; slot++) {
            for (cudaEvent_t event : {device->finished[slot], device->staging_free[slot]}) {
                if (event) {
                    cudaEventDestroy(event);
                }
            }
        }
    }
    if (device->context) {
        device->driver.release_context(device->handle);
    }
    free(device);
}

fr_status open_device(const frk_settings *settings, frk_device **opened, fr_error *error) {
    auto *device = static_cast<frk_device *>(calloc(1, sizeof(frk_device)));
    if (!device) {
        return FR_FAIL_MEMORY(error);
    }
    device->settings = *settings;
    fr_status status = start(device, error);
    if (status == FR_OK) {
        *opened = device;
    } else {
        close_device(device);
    }
    return status;
}

fr_status describe(frk_device *device, frk_device_info *info, fr_error *error) {
    context_scope scope(device);
    size_t free_bytes;
    size_t total_bytes;
    CUDA_TRY(cudaMemGetInfo(&free_bytes, &total_bytes));
    *info = {"", "", 1, total_bytes, free_bytes};
    snprintf(info->name, sizeof info->name, "%.127s", device->properties.name);
    snprintf(info->kernels, sizeof info->kernels, "sm_%d%s", device->kernel_generation,
             device->has_warpgroups ? "a" : "");
    return FR_OK;
}

frk_backend make_table() {
    frk_backend backend = {"cuda", FERRULE_VERSION};
    backend.narrows_activations = true;
    backend.open = open_device;
    backend.close = close_device;
    backend.describe = describe;
    add_memory_functions(&backend);
    add_conversion_functions(&backend);
    add_step_functions(&backend);
    return backend;
}

} // namespace

const frk_backend *frk_cuda_backend(void) {
    static const frk_backend backend = make_table();
    return &backend;
}
