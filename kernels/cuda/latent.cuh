// Latent attention.
#ifndef FERRULE_CUDA_LATENT_CUH
#define FERRULE_CUDA_LATENT_CUH

#include "pass.cuh"

inline void add_latent_needs(const frk_device *, const frk_program &, workspace_needs &) {}
inline cudaError_t configure_latent_kernels(const frk_device *) { return cudaSuccess; }
inline void enqueue_latent_store(pass &, const frk_latent_store &) {}
inline fr_status enqueue_latent_attention(pass &, const frk_latent_attention &, fr_error *) {
    return FR_OK;
}

#endif
