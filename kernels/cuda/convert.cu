// Changing the format of rows, as frk_conversion says.
#include "linear.cuh"
#include "packed.cuh"
#include "quantise.h"

namespace {

constexpr int threads = 128;

// Zero past the row's end.
__device__ void load_unit(const frk_conversion &job, const char *row, int32_t unit,
                          float (&values)[FRK_UNIT]) {
#pragma unroll
    for (int i = 0; i < FRK_UNIT; i += 4) {
        int32_t column = unit * FRK_UNIT + i;
        float4 quad = load_four(row, job.from_type, column, job.columns - column);
        memcpy(values + i, &quad, sizeof quad);
    }
}

__device__ float farthest_in_row(const frk_conversion &job, const char *row) {
    uint32_t size = 0; // whose bits order as the sizes do, with NaN last
    for (int32_t i = threadIdx.x; i < job.columns; i += threads) {
        size = max(size, __float_as_uint(frk_load(row, job.from_type, i)) & 0x7FFFFFFF);
    }
    return __uint_as_float(block_reduce<threads>(size, larger()));
}

// A block takes a row, and a thread a unit.
__global__ __launch_bounds__(threads) void pack_kernel(frk_conversion job) {
    const char *from = static_cast<const char *>(job.from) +
                       blockIdx.x * frk_row_bytes(job.from_type, job.columns);
    uint8_t *to =
        static_cast<uint8_t *>(job.to) + blockIdx.x * device_row_bytes(job.to_type, job.columns);
    float farthest = job.to_type == FRK_FP8_ROW ? farthest_in_row(job, from) : 0;
    for (int32_t index = threadIdx.x; index < frk_unit_count(job.columns); index += threads) {
        frk_unit unit;
        if (job.from_type == job.to_type) {
            frk_read_unit(job.from_type, from, job.columns, index, &unit);
        } else {
            float values[FRK_UNIT];
            load_unit(job, from, index, values);
            frk_quantise_unit(job.to_type, values, farthest, &unit);
        }
        frk_write_planar_unit(job.to_type, to, job.columns, index, &unit);
    }
}

// A block takes a row.
__global__ __launch_bounds__(threads) void expand_kernel(frk_matrix from, char *to, fr_dtype type) {
    let_next_kernel_start();
    packed_reader reader(from.type, from.columns);
    const char *row = matrix_row(from, blockIdx.x);
    to += (size_t)blockIdx.x * from.columns * frk_type_size(type);
    bool in_chunks = type == FR_BFLOAT16 && from.columns % 8 == 0 && is_aligned(to, 16);
    wait_for_earlier_kernels();
    for (int32_t first = threadIdx.x * 8; first < from.columns; first += threads * 8) {
        octet values = reader.read(row, first / 8);
        if (in_chunks) {
            reinterpret_cast<uint4 *>(to)[first / 8] = values.rounded();
        } else {
            store_four(to, type, first, from.columns - first, values.low);
            store_four(to, type, first + 4, from.columns - first - 4, values.high);
        }
    }
}

fr_status convert(frk_device *device, const frk_conversion *job, fr_error *error) {
    context_scope scope(device);
    if (frk_is_packed(job->to_type)) {
        pack_kernel<<<job->rows, threads, 0, device->stream>>>(*job);
    } else {
        frk_matrix from = {job->from, job->rows, job->columns, job->from_type};
        expand_kernel<<<job->rows, threads, 0, device->stream>>>(from, static_cast<char *>(job->to),
                                                                 job->to_type);
    }
    CUDA_TRY(cudaGetLastError());
    return FR_OK;
}

fr_status upload_plane(frk_device *device, const frk_plane *plane, fr_error *error) {
    context_scope scope(device);
    if (plane->to_bytes > plane->from_bytes) {
        CUDA_TRY(cudaMemset2DAsync(plane->to + plane->from_bytes, plane->to_stride, 0,
                                   plane->to_bytes - plane->from_bytes, plane->rows,
                                   device->stream));
    }
    CUDA_TRY(cudaMemcpy2DAsync(plane->to, plane->to_stride, plane->from, plane->from_bytes,
                               plane->from_bytes, plane->rows, cudaMemcpyDefault, device->stream));
    CUDA_TRY(cudaStreamSynchronize(device->stream));
    return FR_OK;
}

} // namespace

void launch_expansion(pass &p, const frk_matrix &packed, void *to) {
    p.launch(expand_kernel, packed.rows, threads, 0, packed, static_cast<char *>(to), FR_BFLOAT16);
}

void add_conversion_functions(frk_backend *backend) {
    backend->row_bytes = device_row_bytes;
    backend->convert = convert;
    backend->upload_plane = upload_plane;
}
