/* For code that both the C compiler and nvcc read. */
#ifndef QWEN3_5_PORTABLE_H
#define QWEN3_5_PORTABLE_H

#include <math.h>
#include <stddef.h>

#ifdef __CUDACC__
#define PORTABLE __host__ __device__ inline
#define EXTERN_C extern "C"
#else
#define PORTABLE static inline
#define EXTERN_C
#endif

/* The build defines WITH_CUDA if it has nvcc. Otherwise the runtime refuses the layers on CUDA. */
#ifdef WITH_CUDA
#define IF_BUILT_WITH_CUDA(function) ((fr_layer_function)(function))
#else
#define IF_BUILT_WITH_CUDA(function) NULL
#endif

PORTABLE float sigmoid(float x) {
#ifdef __CUDA_ARCH__
    return __fdividef(1, 1 + __expf(-x));
#else
    return 1 / (1 + expf(-x));
#endif
}

#endif
