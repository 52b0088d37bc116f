#include "pass.cuh"
inline void add_mamba2_needs(const frk_device *, const frk_program &, workspace_needs &) {}
inline cudaError_t configure_mamba2_kernels() { return cudaSuccess; }
inline void enqueue_mamba2(pass &, const frk_mamba2 &) {}
