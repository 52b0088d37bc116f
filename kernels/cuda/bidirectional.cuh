// Attention within whole sequences, straight from the views of their keys and values.
#ifndef FERRULE_CUDA_BIDIRECTIONAL_CUH
#define FERRULE_CUDA_BIDIRECTIONAL_CUH

#include "pass.cuh"

cudaError_t configure_bidirectional_kernels(const frk_device *device);
void enqueue_bidirectional(pass &p, const frk_bidirectional &op);

#endif
