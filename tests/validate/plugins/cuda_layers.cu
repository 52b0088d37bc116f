// Each kernel has one block for each row.
#include "layers.h"

#include <cuda_runtime.h>

namespace {

constexpr int threads = 64;
constexpr int32_t tile_rows = 4;
constexpr int32_t table_rows = 4096;

template <bool cosine = false>
__device__ void wave_row(float *out, const float *x, int32_t width, int32_t position) {
    size_t row = (size_t)blockIdx.x * width;
    for (int32_t i = threadIdx.x; i < width; i += threads) {
        float angle = (float)position / (float)(i + 1);
        out[row + i] = x[row + i] + (cosine ? cosf(angle) : sinf(angle)) / 2;
    }
}

template <bool cosine>
__global__ void wave(float *out, const float *x, int32_t width, const int32_t *positions) {
    wave_row<cosine>(out, x, width, positions[blockIdx.x]);
}

__global__ void wave_in_tiles(float *out, const float *x, int32_t width, const int32_t *positions) {
    int32_t last_of_tile = min((int32_t)blockIdx.x | (tile_rows - 1), (int32_t)gridDim.x - 1);
    if (positions[last_of_tile] >= 0) {
        wave_row(out, x, width, positions[blockIdx.x]);
        return;
    }
    for (int32_t i = threadIdx.x; i < width; i += threads) {
        out[(size_t)blockIdx.x * width + i] = 0;
    }
}

__device__ int32_t table_positions[table_rows];
__device__ int32_t table_calls[table_rows];

__global__ void wave_from_table(float *out, const float *x, int32_t width, const int32_t *positions,
                                int32_t call) {
    if (threadIdx.x == 0 && table_calls[blockIdx.x] < call) {
        table_calls[blockIdx.x] = call;
        table_positions[blockIdx.x] = positions[blockIdx.x];
    }
    __syncthreads();
    wave_row(out, x, width, table_positions[blockIdx.x]);
}

cudaStream_t as_stream(void *stream) { return static_cast<cudaStream_t>(stream); }

} // namespace

int32_t sound_on_cuda(WAVE_PARAMETERS) {
    wave<false><<<rows, threads, 0, as_stream(stream)>>>(out, x, width, positions);
    return cudaGetLastError();
}

// Takes a tile that ends in padding to be all padding.
int32_t skips_tiles(WAVE_PARAMETERS) {
    wave_in_tiles<<<rows, threads, 0, as_stream(stream)>>>(out, x, width, positions);
    return cudaGetLastError();
}

// A count of calls tells the kernel when its table is out of date, and a graph freezes the count.
int32_t counts_on_host(WAVE_PARAMETERS) {
    static int32_t calls;
    if (rows > table_rows) {
        return -1;
    }
    wave_from_table<<<rows, threads, 0, as_stream(stream)>>>(out, x, width, positions, ++calls);
    return cudaGetLastError();
}

// A wait that was left in from debugging, which no capture survives.
int32_t waits_for_device(WAVE_PARAMETERS) {
    wave<false><<<rows, threads, 0, as_stream(stream)>>>(out, x, width, positions);
    cudaStreamSynchronize(as_stream(stream));
    return cudaGetLastError();
}

// Agrees with itself in every batch, but not with the CPU.
int32_t takes_cosine(WAVE_PARAMETERS) {
    wave<true><<<rows, threads, 0, as_stream(stream)>>>(out, x, width, positions);
    return cudaGetLastError();
}
