// What the portable and the faithful kernels for long runs share. A block takes 64 (row, query
// head) pairs of one key head, 16 to a warp, and streams the keys and values past them through
// shared memory.
#ifndef FERRULE_CUDA_ATTENTION_TILES_CUH
#define FERRULE_CUDA_ATTENTION_TILES_CUH

#include "attention_prefill.cuh"

namespace {

constexpr int threads = prefill_tile_pairs / 16 * 32;

// Where a head's sums would not fit in registers, several blocks each take some of its elements.
template <int size_, int tile_keys_, bool faithful>
struct tiling {
    static constexpr int size = size_;
    static constexpr int tile_keys = tile_keys_;
    static constexpr int value_size = std::min(size, faithful ? 128 : 256);
    // Rows are padded to spread those that are read together over all the banks.
    static constexpr int key_row = size * 2 + (faithful ? 64 : 16);
    static constexpr int value_row = value_size * 2 + 16;
    static constexpr int query_bytes = prefill_tile_pairs * key_row;
    static constexpr int stage_bytes = tile_keys * (key_row + value_row);
    static constexpr int shared_bytes = query_bytes + 2 * stage_bytes;

    __device__ static int keys_in(int stage) { return query_bytes + stage * stage_bytes; }
    __device__ static int values_in(int stage) { return keys_in(stage) + tile_keys * key_row; }
};

// Eight lanes fetch a key, and a sweep 16 keys, of which first_key(sweep) names the first. Each
// lane finds one of its warp's keys, a stage before they are fetched.
template <typename Tiling, typename FirstKey>
__device__ const char *find_key(const prefill_job &job, FirstKey first_key) {
    int32_t mine = 0;
#pragma unroll
    for (int sweep = 0; sweep < Tiling::tile_keys / 16; sweep++) {
        int32_t first = first_key(sweep);
        mine = threadIdx.x % 8 == sweep ? first : mine;
    }
    return job.key_at(mine + threadIdx.x / 8);
}

template <typename Tiling>
__device__ void fetch_keys(const prefill_job &job, uint32_t base, int stage, const char *found) {
    int32_t mine = threadIdx.x % 8 * 8;
    int32_t first_element = Tiling::value_size < Tiling::size ? blockIdx.y * Tiling::value_size : 0;
#pragma unroll
    for (int sweep = 0; sweep < Tiling::tile_keys / 16; sweep++) {
        int row = sweep * 16 + threadIdx.x / 8;
        auto key = (const char *)__shfl_sync(whole_warp, (uintptr_t)found, sweep, 8) + mine * 2;
        const char *value = key + job.a.to_values + first_element * 2;
#pragma unroll
        for (int first = 0; first < Tiling::size; first += 64) {
            int element = first + mine;
            copy_async(base + Tiling::keys_in(stage) + row * Tiling::key_row + element * 2,
                       key + first * 2, element < job.a.head_size);
            if (first < Tiling::value_size) {
                copy_async(base + Tiling::values_in(stage) + row * Tiling::value_row + element * 2,
                           value + first * 2, first_element + element < job.a.head_size);
            }
        }
    }
    commit_copies();
}

__device__ void multiply_add_at(float *c, uint4 a, uint32_t b_low, uint32_t b_high) {
    multiply_add(*reinterpret_cast<float(*)[4]>(c), a, b_low, b_high);
}

// For the 16 keys whose values start at this address.
template <typename Tiling>
__device__ __forceinline__ void blend(float (&sums)[Tiling::value_size / 2], uint4 weights,
                                      uint32_t values) {
    int lane = threadIdx.x % 32;
#pragma unroll
    for (int element = 0; element < Tiling::value_size; element += 16) {
        uint4 v = load_matrices_transposed(values + lane % 16 * Tiling::value_row +
                                           (element + lane / 16 * 8) * 2);
        multiply_add_at(sums + element / 2, weights, v.x, v.y);
        multiply_add_at(sums + element / 2 + 4, weights, v.z, v.w);
    }
}

struct variant {
    void (*kernel)(attention_arguments);
    int value_size;
    size_t shared_bytes;

    bool fits(const frk_device *device) const {
        return shared_bytes <= device->properties.sharedMemPerBlockOptin;
    }

    void launch(pass &p, const attention_arguments &a, int32_t items) const {
        dim3 grid(items * (a.heads / a.group_heads), divide_up(a.head_size, value_size));
        p.launch(kernel, grid, threads, shared_bytes, a);
    }
};

template <size_t count>
cudaError_t configure_variants(const frk_device *device, const variant (&variants)[count]) {
    cudaError_t result = cudaSuccess;
    for (const variant &each : variants) {
        if (result == cudaSuccess && each.fits(device)) {
            result = allow_shared(each.kernel, each.shared_bytes);
        }
    }
    return result;
}

} // namespace

#endif
