// An open GPU, and the host-side functions that the backend's files share.
#ifndef FERRULE_CUDA_DEVICE_CUH
#define FERRULE_CUDA_DEVICE_CUH

#include "backend.h"

#include <algorithm>
#include <cuda.h>
#include <cuda_runtime.h>
#include <dlfcn.h>
#include <ferrule/kit/error.h>

struct driver_functions {
    decltype(&cuInit) init;
    decltype(&cuGetErrorString) error_string;
    decltype(&cuDeviceGet) device;
    decltype(&cuDevicePrimaryCtxRetain) retain_context;
    decltype(&cuDevicePrimaryCtxRelease) release_context;
    decltype(&cuCtxPushCurrent) push_context;
    decltype(&cuCtxPopCurrent) pop_context;
    decltype(&cuMemGetAllocationGranularity) granularity;
    decltype(&cuMemAddressReserve) reserve;
    decltype(&cuMemAddressFree) unreserve;
    decltype(&cuMemCreate) create;
    decltype(&cuMemRelease) release;
    decltype(&cuMemMap) map;
    decltype(&cuMemUnmap) unmap;
    decltype(&cuMemSetAccess) set_access;
    decltype(&cuTensorMapEncodeTiled) encode_tensor_map;
};

struct blas_library;
struct attention_load;

// The parts of the workspace. The counters are zero between kernels.
struct workspace_parts {
    char *step_data;
    int32_t *sampled_tokens; // [slot][output row]
    uint32_t *counters;
    char *partials; // of products, attention and experts, which never run at once
    size_t partial_bytes;
    uint16_t *staged_inputs[2]; // a product's input, times its gain; they take turns
    float *square_sums[2];      // likewise
    char *lowered;              // the first halves of one operation's deltas
    char *blas;                 // null if no product would use cuBLASLt
    uint16_t *expanded;         // a part of a packed matrix, for cuBLASLt
    float *adjusted_logits;
    unsigned long long *likeliest_tokens; // of each stretch of a row
};

// The most of each part that any operation needs.
struct workspace_needs {
    size_t counters, partial_bytes, staged_elements, square_sums, lowered_bytes, expanded_elements;
    bool blas;
};

inline void raise_to(size_t &need, size_t amount) { need = std::max(need, amount); }

// Each kind can do the work of those before it.
enum step_kind { plain_step, adapted_step, shadowed_step };

// All that a step's layout, and so its graph, depends on.
struct step_shape {
    int32_t rows[FRK_ROW_SET_COUNT]; // padding included
    step_kind kind;
};

struct captured_graph {
    int32_t slot;
    step_shape shape;
    cudaGraphExec_t executable; // null if no capture has succeeded
    int failures;
    uint64_t last_use;
};

constexpr int max_graphs = 256;

struct frk_device {
    frk_settings settings;
    driver_functions driver;
    CUdevice handle;
    CUcontext context;
    cudaDeviceProp properties;
    int kernel_generation; // the newest whose features may be used
    bool has_warpgroups;   // the kernels that only sm_90 runs
    cudaStream_t stream;
    cudaEvent_t finished[FRK_ALL_SLOTS];
    cudaEvent_t staging_free[FRK_ALL_SLOTS];
    blas_library *blas;
    bool blas_tried;

    // From prepare on.
    const frk_program *program;
    workspace_parts workspace;
    attention_load *attention_loads;               // of the step being submitted
    int32_t first_adapted_rows[FRK_ROW_SET_COUNT]; // likewise; earlier rows are plain
    int32_t run_count, longest_run;                // likewise, in a program with state
    char *staging[FRK_ALL_SLOTS]; // pinned; a step's data on its way to workspace.step_data
    captured_graph graphs[max_graphs];
    int graph_count;
    uint64_t graph_uses;
};

// Makes the device's context current for a scope, and leaves the thread as it was.
class context_scope {
  public:
    explicit context_scope(const frk_device *device) : driver(device->driver) {
        driver.push_context(device->context);
    }
    ~context_scope() {
        CUcontext popped;
        driver.pop_context(&popped);
    }
    context_scope(const context_scope &) = delete;

  private:
    const driver_functions &driver;
};

fr_status check_cuda(cudaError_t result, const char *what, fr_error *error);
fr_status check_driver(const frk_device *device, CUresult result, const char *what,
                       fr_error *error);

template <typename Function>
bool find_symbol(void *library, const char *name, Function &function) {
    function = reinterpret_cast<Function>(dlsym(library, name));
    return function != nullptr;
}

#define CUDA_TRY(call) FR_TRY(check_cuda((call), #call, error))

__host__ __device__ constexpr int32_t divide_up(int32_t value, int32_t divisor) {
    return (value + divisor - 1) / divisor;
}

inline bool starts_on_16_bytes(const void *address) {
    return reinterpret_cast<uintptr_t>(address) % 16 == 0;
}

// Hands out consecutive aligned pieces of a block, or only adds up their sizes if it is null.
struct carver {
    char *base;
    size_t used;

    template <typename T>
    T *take(size_t count) {
        T *start = base ? reinterpret_cast<T *>(base + used) : nullptr;
        used += frk_round_up(count * sizeof(T), 256);
        return start;
    }
};

void add_memory_functions(frk_backend *backend);
void add_conversion_functions(frk_backend *backend);
void add_step_functions(frk_backend *backend);
void forget_program(frk_device *device);

constexpr int max_sampling_blocks = 128;
fr_status submit_sampling(frk_device *device, const frk_sampling *sampling, fr_error *error);

#endif
