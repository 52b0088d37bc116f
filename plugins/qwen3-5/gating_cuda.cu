#include "gating.h"
#include "launch.cuh"

namespace {

constexpr int threads = 256;
constexpr int per_thread = 4;

// Without x, it takes the queries.
__global__ void gating_kernel(float *out, const float *pairs, const float *x, int32_t width,
                              int32_t head_size) {
    await_earlier_kernels();
    size_t row = (size_t)blockIdx.x * width;
    float results[per_thread];
#pragma unroll
    for (int j = 0; j < per_thread; j++) {
        int32_t i = min((blockIdx.y * per_thread + j) * threads + threadIdx.x, width - 1);
        const float *query = pairs + 2 * row + i / head_size * head_size + i;
        results[j] = x ? x[row + i] * sigmoid(query[head_size]) : *query;
    }
#pragma unroll
    for (int j = 0; j < per_thread; j++) {
        if (int32_t i = (blockIdx.y * per_thread + j) * threads + threadIdx.x; i < width) {
            out[row + i] = results[j];
        }
    }
}

} // namespace

int32_t gate_on_cuda(float *out, const float *pairs, const float *x, int32_t rows, int32_t width,
                     int32_t head_size, void *stream) {
    launcher on = {stream, true};
    on.launch(gating_kernel, dim3(rows, (width - 1) / (threads * per_thread) + 1), threads, out,
              pairs, x, width, head_size);
    return on.failure;
}

int32_t queries_on_cuda(float *out, const float *pairs, int32_t rows, int32_t width,
                        int32_t head_size, void *stream) {
    return gate_on_cuda(out, pairs, nullptr, rows, width, head_size, stream);
}
