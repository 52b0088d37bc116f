// Device memory. Addresses are reserved apart from the memory behind them, so that memory can
// be given back and replaced without moving anything that a captured graph points to.
#include "device.cuh"

#include <ctime>

namespace {

constexpr int threads = 256;

CUmemAllocationProp allocation_properties(const frk_device *device) {
    CUmemAllocationProp properties = {};
    properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
    properties.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
    properties.location.id = device->handle;
    return properties;
}

size_t mapped_size(const frk_device *device, size_t bytes) {
    CUmemAllocationProp properties = allocation_properties(device);
    size_t granularity = 2 << 20;
    device->driver.granularity(&granularity, &properties, CU_MEM_ALLOC_GRANULARITY_RECOMMENDED);
    return frk_round_up(std::max<size_t>(bytes, 1), granularity);
}

CUresult commit(const frk_device *device, CUdeviceptr address, size_t size) {
    const driver_functions &driver = device->driver;
    CUmemAllocationProp properties = allocation_properties(device);
    CUmemGenericAllocationHandle memory;
    CUresult result = driver.create(&memory, size, &properties, 0);
    if (result != CUDA_SUCCESS) {
        return result;
    }
    result = driver.map(address, size, 0, memory, 0);
    driver.release(memory); // the mapping now holds it
    if (result == CUDA_SUCCESS) {
        CUmemAccessDesc access = {properties.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
        result = driver.set_access(address, size, &access, 1);
        if (result != CUDA_SUCCESS) {
            driver.unmap(address, size);
        }
    }
    return result;
}

fr_status check_allocation(const frk_device *device, CUresult result, size_t bytes,
                           fr_error *error) {
    if (result == CUDA_ERROR_OUT_OF_MEMORY) {
        size_t free_bytes = 0;
        size_t total_bytes;
        cudaMemGetInfo(&free_bytes, &total_bytes);
        return FR_FAIL(error, FR_OUT_OF_MEMORY,
                       "out of GPU memory: cannot allocate %.2f GB on %s, which has %.2f GB free",
                       bytes / 1e9, device->properties.name, free_bytes / 1e9);
    }
    return check_driver(device, result, "allocating memory", error);
}

fr_status allocate(frk_device *device, size_t bytes, void **address, fr_error *error) {
    context_scope scope(device);
    size_t size = mapped_size(device, bytes);
    CUdeviceptr reserved = 0;
    CUresult result = bytes <= device->properties.totalGlobalMem
                          ? device->driver.reserve(&reserved, size, 0, 0, 0)
                          : CUDA_ERROR_OUT_OF_MEMORY;
    if (result == CUDA_SUCCESS && (result = commit(device, reserved, size)) != CUDA_SUCCESS) {
        device->driver.unreserve(reserved, size);
    }
    FR_TRY(check_allocation(device, result, bytes, error));
    *address = reinterpret_cast<void *>(reserved);
    return FR_OK;
}

void decommit(frk_device *device, void *address, size_t bytes) {
    context_scope scope(device);
    cudaStreamSynchronize(device->stream);
    device->driver.unmap(reinterpret_cast<CUdeviceptr>(address), mapped_size(device, bytes));
}

fr_status commit_again(frk_device *device, void *address, size_t bytes, fr_error *error) {
    context_scope scope(device);
    CUresult result =
        commit(device, reinterpret_cast<CUdeviceptr>(address), mapped_size(device, bytes));
    return check_allocation(device, result, bytes, error);
}

// Unmapping what is already decommitted fails, and does no harm.
void release(frk_device *device, void *address, size_t bytes) {
    context_scope scope(device);
    decommit(device, address, bytes);
    device->driver.unreserve(reinterpret_cast<CUdeviceptr>(address), mapped_size(device, bytes));
}

fr_status allocate_shared(frk_device *device, size_t bytes, void **address, fr_error *error) {
    context_scope scope(device);
    CUDA_TRY(cudaHostAlloc(address, bytes, cudaHostAllocMapped));
    return FR_OK;
}

void release_shared(frk_device *device, void *address, size_t) {
    context_scope scope(device);
    cudaStreamSynchronize(device->stream);
    cudaFreeHost(address);
}

fr_status await_stream(frk_device *device, void *stream, const void *data, fr_error *error) {
    context_scope scope(device);
    cudaPointerAttributes where = {};
    CUDA_TRY(data ? cudaPointerGetAttributes(&where, data) : cudaSuccess);
    if (where.type == cudaMemoryTypeDevice && where.device != device->settings.ordinal) {
        return FR_FAIL(error, FR_INVALID_ARGUMENT,
                       "a tensor is on cuda:%d, but the model on cuda:%d", where.device,
                       device->settings.ordinal);
    }
    CUDA_TRY(cudaStreamSynchronize(static_cast<cudaStream_t>(stream)));
    return FR_OK;
}

fr_status transfer(frk_device *device, void *to, const void *from, size_t bytes, fr_error *error) {
    context_scope scope(device);
    CUDA_TRY(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, device->stream));
    CUDA_TRY(cudaStreamSynchronize(device->stream));
    return FR_OK;
}

fr_status copy(frk_device *device, void *to, const void *from, size_t bytes, fr_error *error) {
    context_scope scope(device);
    CUDA_TRY(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, device->stream));
    return FR_OK;
}

__global__ void random_kernel(void *to, fr_dtype type, size_t count, uint64_t seed, float centre,
                              float spread) {
    for (size_t i = blockIdx.x * threads + threadIdx.x; i < count; i += gridDim.x * threads) {
        frk_store(to, type, i, centre + spread * frk_random_weight(seed, i));
    }
}

int full_grid(const frk_device *device) { return device->properties.multiProcessorCount * 8; }

fr_status fill_random(frk_device *device, void *to, fr_dtype type, size_t count, uint64_t seed,
                      float centre, float spread, fr_error *error) {
    context_scope scope(device);
    random_kernel<<<full_grid(device), threads, 0, device->stream>>>(to, type, count, seed, centre,
                                                                     spread);
    CUDA_TRY(cudaGetLastError());
    return FR_OK;
}

__global__ void read_kernel(uint4 *data, size_t count) {
    uint32_t digest = 0;
#pragma unroll 4
    for (size_t i = blockIdx.x * threads + threadIdx.x; i < count; i += gridDim.x * threads) {
        uint4 words = __ldcs(data + i);
        digest += words.x ^ words.y ^ words.z ^ words.w;
    }
    if (digest == 1) { // all but never; it keeps the loads alive
        data->x = digest;
    }
}

fr_status time_reads(frk_device *device, void *data, size_t bytes, double *rate, fr_error *error) {
    FR_TRY(fill_random(device, data, FR_FLOAT32, bytes / sizeof(float), 0, 0, 1, error));
    CUDA_TRY(cudaStreamSynchronize(device->stream));
    constexpr int launches = 16;
    *rate = 0;
    for (int trial = 0; trial < 8; trial++) {
        timespec start;
        timespec end;
        clock_gettime(CLOCK_MONOTONIC, &start);
        for (int i = 0; i < launches; i++) {
            read_kernel<<<full_grid(device), threads, 0, device->stream>>>(
                static_cast<uint4 *>(data), bytes / sizeof(uint4));
        }
        CUDA_TRY(cudaGetLastError());
        CUDA_TRY(cudaStreamSynchronize(device->stream));
        clock_gettime(CLOCK_MONOTONIC, &end);
        double seconds = end.tv_sec - start.tv_sec + (end.tv_nsec - start.tv_nsec) / 1e9;
        *rate = std::max(*rate, launches * bytes / seconds);
    }
    return FR_OK;
}

fr_status measure_bandwidth(frk_device *device, double *bytes_per_second, fr_error *error) {
    context_scope scope(device);
    constexpr size_t bytes = size_t{1} << 30;
    void *data;
    FR_TRY(allocate(device, bytes, &data, error));
    fr_status status = time_reads(device, data, bytes, bytes_per_second, error);
    release(device, data, bytes);
    return status;
}

} // namespace

void add_memory_functions(frk_backend *backend) {
    backend->measure_bandwidth = measure_bandwidth;
    backend->allocate = allocate;
    backend->release = release;
    backend->decommit = decommit;
    backend->commit = commit_again;
    backend->await_stream = await_stream;
    backend->allocate_shared = allocate_shared;
    backend->release_shared = release_shared;
    backend->upload = transfer;
    backend->download = transfer;
    backend->copy = copy;
    backend->fill_random = fill_random;
}
