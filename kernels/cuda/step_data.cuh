#ifndef FERRULE_CUDA_STEP_DATA_CUH
#define FERRULE_CUDA_STEP_DATA_CUH

#include "pass.cuh"

size_t most_step_bytes(const frk_program &program);

step_kind kind_of(const frk_step &step);

// Fills `to`, which lies in host memory, and what the device notes of the step being submitted.
// Returns how many bytes of `to` matter.
size_t write_step(frk_device *device, const frk_step &step, const step_data &to);

#endif
