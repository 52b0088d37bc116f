#include "layers.h"

#include <cuda_runtime.h>

static __global__ void twist(float *out, const float *x, const float *gain, int32_t width,
                             int32_t shift, float slope, const int32_t *positions, float *scratch) {
    size_t row = (size_t)blockIdx.x * width;
    for (int32_t i = threadIdx.x; i < width; i += blockDim.x) {
        scratch[row + i] = x[row + (i + shift) % width];
        out[row + i] = scratch[row + i] * gain[i] + slope * positions[blockIdx.x];
    }
}

int32_t twist_on_cuda(float *out, const float *x, const float *gain, int32_t rows, int32_t width,
                      int32_t shift, float slope, const int32_t *positions, void *scratch,
                      void *stream) {
    if (shift < 0) {
        return -shift;
    }
    twist<<<rows, 64, 0, static_cast<cudaStream_t>(stream)>>>(
        out, x, gain, width, shift, slope, positions, static_cast<float *>(scratch));
    return cudaGetLastError();
}
