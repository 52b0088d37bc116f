// cuBLASLt, for products with many rows. It is large, so it is opened on first need; where it is
// not installed, our own kernel does its work more slowly.
#ifndef FERRULE_CUDA_BLAS_CUH
#define FERRULE_CUDA_BLAS_CUH

#include "device.cuh"

constexpr size_t blas_workspace_bytes = size_t{32} << 20;

// out[row][feature] = in[row] . weight[feature], from bfloat16. Strides are in elements.
struct blas_product {
    frk_matrix weight;
    const void *in;
    int64_t in_stride;
    int32_t rows;
    void *out;
    int64_t out_stride;
    fr_dtype out_type;
};

// It chooses its order of summation by the row count, so exact mode goes without.
inline bool may_use_blas(const frk_device *device) {
    return device->settings.compute == FR_BFLOAT16 && !device->settings.exact;
}

// Whether the program has a use for the library, and it is installed.
bool find_blas(frk_device *device);

// FR_UNSUPPORTED if the library has no kernel for the shape.
fr_status run_blas(frk_device *device, const blas_product &product, fr_error *error);
void close_blas(blas_library *library);

#endif
