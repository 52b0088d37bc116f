#ifndef FERRULE_CUDA_STEP_DATA_CUH
#define FERRULE_CUDA_STEP_DATA_CUH

#include "pass.cuh"

size_t most_step_bytes(const frk_program &program);

// Fills `to`, which lies in host memory, and the loads. Returns how many bytes of it matter.
size_t write_step(const frk_device *device, const frk_step &step, const step_data &to,
                  attention_load *loads);

#endif
