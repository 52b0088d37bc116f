// Launching a kernel so that it can start while the one before it ends.
#ifndef QWEN3_5_LAUNCH_CUH
#define QWEN3_5_LAUNCH_CUH

#include <cuda_runtime.h>

// Every kernel calls this before it reads an input or the scratch, and before it writes anything.
__device__ inline void await_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

struct launcher {
    void *stream;
    bool starts_early;
    cudaError_t failure = cudaSuccess; // the first

    template <typename... Arguments>
    void launch(void (*kernel)(Arguments...), dim3 grid, int threads, Arguments... arguments) {
        cudaFuncAttributes compiled = {};
        note(cudaFuncGetAttributes(&compiled, kernel));
        // Kernels can share a multiprocessor only if they divide its memory alike.
        note(cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout,
                                  cudaSharedmemCarveoutMaxShared));
        cudaLaunchAttribute early = {cudaLaunchAttributeProgrammaticStreamSerialization};
        early.val.programmaticStreamSerializationAllowed = 1;
        // Code that was compiled for an older GPU lacks the wait.
        unsigned attributes = starts_early && compiled.ptxVersion >= 90;
        cudaLaunchConfig_t config = {grid,   dim3(threads), 0, static_cast<cudaStream_t>(stream),
                                     &early, attributes};
        note(cudaLaunchKernelEx(&config, kernel, arguments...));
    }

    void note(cudaError_t result) { failure = failure == cudaSuccess ? result : failure; }
};

#endif
