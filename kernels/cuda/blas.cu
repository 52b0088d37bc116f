#include "blas.cuh"

#include <cstdlib>
#include <cublasLt.h>

#define TEXT_OF(number) #number
#define LIBRARY_FOR(major) "libcublasLt.so." TEXT_OF(major)

struct blas_library {
    cublasLtHandle_t handle;
    decltype(&cublasLtCreate) create;
    decltype(&cublasLtDestroy) destroy;
    decltype(&cublasLtGetStatusString) status_text;
    decltype(&cublasLtMatmulDescInit_internal) init_operation;
    decltype(&cublasLtMatmulDescSetAttribute) set_operation;
    decltype(&cublasLtMatrixLayoutInit_internal) init_layout;
    decltype(&cublasLtMatmulPreferenceInit_internal) init_preference;
    decltype(&cublasLtMatmulPreferenceSetAttribute) set_preference;
    decltype(&cublasLtMatmulAlgoGetHeuristic) choose;
    decltype(&cublasLtMatmul) multiply;
};

static bool open_blas(blas_library &b) {
    void *library = dlopen(LIBRARY_FOR(CUBLAS_VER_MAJOR), RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE);
    if (!library) {
        return false;
    }
    bool found = find_symbol(library, "cublasLtCreate", b.create) &&
                 find_symbol(library, "cublasLtDestroy", b.destroy) &&
                 find_symbol(library, "cublasLtGetStatusString", b.status_text) &&
                 find_symbol(library, "cublasLtMatmulDescInit_internal", b.init_operation) &&
                 find_symbol(library, "cublasLtMatmulDescSetAttribute", b.set_operation) &&
                 find_symbol(library, "cublasLtMatrixLayoutInit_internal", b.init_layout) &&
                 find_symbol(library, "cublasLtMatmulPreferenceInit_internal", b.init_preference) &&
                 find_symbol(library, "cublasLtMatmulPreferenceSetAttribute", b.set_preference) &&
                 find_symbol(library, "cublasLtMatmulAlgoGetHeuristic", b.choose) &&
                 find_symbol(library, "cublasLtMatmul", b.multiply);
    dlclose(library);
    return found && b.create(&b.handle) == CUBLAS_STATUS_SUCCESS;
}

bool find_blas(frk_device *device) {
    if (!device->blas_tried && device->workspace.blas) {
        device->blas_tried = true;
        device->blas = static_cast<blas_library *>(malloc(sizeof(blas_library)));
        if (device->blas && !open_blas(*device->blas)) {
            free(device->blas);
            device->blas = nullptr;
        }
    }
    return device->blas && device->workspace.blas;
}

void close_blas(blas_library *library) {
    if (library) {
        library->destroy(library->handle);
        free(library);
    }
}

static uint32_t alignment_of(const void *address) {
    uintptr_t bits = reinterpret_cast<uintptr_t>(address) | 256;
    return (uint32_t)(bits & -bits);
}

// The library is column-major, so it sees the transpose of each of our matrices.
fr_status run_blas(frk_device *device, const blas_product &product, fr_error *error) {
    const blas_library &b = *device->blas;
    cublasStatus_t status = CUBLAS_STATUS_SUCCESS;
    auto note = [&](cublasStatus_t result) { status = status ? status : result; };

    cublasLtMatmulDescOpaque_t operation;
    cublasOperation_t transpose = CUBLAS_OP_T;
    note(b.init_operation(&operation, sizeof operation, CUBLAS_COMPUTE_32F, CUDA_R_32F));
    note(b.set_operation(&operation, CUBLASLT_MATMUL_DESC_TRANSA, &transpose, sizeof transpose));

    const frk_matrix &w = product.weight;
    cublasLtMatrixLayoutOpaque_t weight;
    cublasLtMatrixLayoutOpaque_t in;
    cublasLtMatrixLayoutOpaque_t out;
    note(b.init_layout(&weight, sizeof weight, CUDA_R_16BF, w.columns, w.rows, w.columns));
    note(b.init_layout(&in, sizeof in, CUDA_R_16BF, w.columns, product.rows, product.in_stride));
    note(b.init_layout(&out, sizeof out, product.out_type == FR_FLOAT32 ? CUDA_R_32F : CUDA_R_16BF,
                       w.rows, product.rows, product.out_stride));

    cublasLtMatmulPreferenceOpaque_t preference;
    note(b.init_preference(&preference, sizeof preference));
    auto prefer = [&](cublasLtMatmulPreferenceAttributes_t key, auto value) {
        note(b.set_preference(&preference, key, &value, sizeof value));
    };
    prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, uint64_t{blas_workspace_bytes});
    // Splits are added in float32 and in order, so the same call gives the same bits.
    prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
           uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, alignment_of(w.data));
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, alignment_of(product.in));
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, alignment_of(product.out));
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, alignment_of(product.out));

    cublasLtMatmulHeuristicResult_t best;
    int found = 0;
    note(b.choose(b.handle, &operation, &weight, &in, &out, &out, &preference, 1, &best, &found));
    note(found ? CUBLAS_STATUS_SUCCESS : CUBLAS_STATUS_NOT_SUPPORTED);
    if (status == CUBLAS_STATUS_SUCCESS) {
        const float one = 1;
        const float zero = 0;
        status = b.multiply(b.handle, &operation, &one, w.data, &weight, product.in, &in, &zero,
                            product.out, &out, product.out, &out, &best.algo,
                            device->workspace.blas, blas_workspace_bytes, device->stream);
    }
    if (status == CUBLAS_STATUS_SUCCESS) {
        return FR_OK;
    }
    return FR_FAIL(error, status == CUBLAS_STATUS_NOT_SUPPORTED ? FR_UNSUPPORTED : FR_DEVICE_ERROR,
                   "cuBLASLt: %s, for %d rows by [%d, %d]", b.status_text(status), product.rows,
                   w.rows, w.columns);
}
