// How the tensor-core products keep one step's columns of some rows in shared memory.
#ifndef FERRULE_CUDA_SWIZZLE_CUH
#define FERRULE_CUDA_SWIZZLE_CUH

#include "linear.cuh"

constexpr int chunks = step_columns / 8; // of 16 bytes, in a row of a step
constexpr int row_bytes = step_columns * 2;

// Swizzled, so that eight rows at one column fall in different banks. Inputs follow weights.
__device__ inline uint32_t offset_in_stage(int row, int chunk) {
    return row * row_bytes + (chunk ^ row % 8) * 16;
}

#endif
