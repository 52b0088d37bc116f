// Each kernel has one block for each run, and one thread for each element.
#include "state_layers.h"

#include <cuda_runtime.h>

namespace {

constexpr int32_t most_runs = 256;

__device__ float *last_targets[most_runs];

__global__ void echo(float *out, const float *x, int32_t width, const fr_run *runs,
                     float *const *targets, int32_t offset) {
    fr_run run = runs[blockIdx.x];
    int32_t index = offset + threadIdx.x;
    bool has_state = run.row_count > 0 && run.source;
    float sum = has_state ? run.source[index] : 0;
    float last = has_state ? run.source[index + width] : 0;
    for (int32_t row = run.first_row; row < run.first_row + run.row_count; row++) {
        size_t element = (size_t)row * width + threadIdx.x;
        out[element] = x[element] + (sum + last) / 2;
        sum = ECHO_FADE * sum + x[element];
        last = x[element];
        if (float *target = targets[row]) {
            target[index] = sum;
            target[index + width] = last;
        }
    }
}

__global__ void clear_for_padding(const fr_run *runs, float *const *targets, int32_t offset) {
    fr_run run = runs[blockIdx.x];
    if (run.row_count > 0) {
        last_targets[blockIdx.x] = targets[run.first_row + run.row_count - 1];
    } else if (float *stale = last_targets[blockIdx.x]) {
        stale[offset + threadIdx.x] = 0;
    }
}

} // namespace

int32_t echo_on_cuda(ECHO_PARAMETERS) {
    echo<<<run_count, width, 0, static_cast<cudaStream_t>(stream)>>>(out, x, width, runs, targets,
                                                                     offset);
    return cudaGetLastError();
}

// A table of targets is refreshed only for real runs, and padding stores its zero state through it.
int32_t padding_writes_state(ECHO_PARAMETERS) {
    if (run_count > most_runs) {
        return -1;
    }
    clear_for_padding<<<run_count, width, 0, static_cast<cudaStream_t>(stream)>>>(runs, targets,
                                                                                  offset);
    return echo_on_cuda(out, x, width, runs, run_count, targets, offset, stream);
}
