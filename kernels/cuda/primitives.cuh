// Device-side building blocks: views, reductions, asynchronous copies and tensor-core instructions.
#ifndef FERRULE_CUDA_PRIMITIVES_CUH
#define FERRULE_CUDA_PRIMITIVES_CUH

#include "backend.h"

#include <cuda_bf16.h>

constexpr unsigned whole_warp = 0xFFFFFFFF;

// A kernel may start while the one before it still runs. Until it has called this, it reads only
// weights and the step's data, and writes only its own delta_progress. Every kernel has a block
// that calls it, so the wait covers all earlier kernels too. No pointer is __restrict__, which
// would let loads cross it. The experts' kernels may read more; expert_product::start says why.
__device__ inline void wait_for_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

__device__ inline void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// An frk_view in one step.
struct view {
    char *data;
    size_t stride;
    const int32_t *gather;
    int32_t width;
    fr_dtype type;

    __device__ char *row(int32_t index) const {
        return data + (gather ? gather[index] : index) * stride;
    }

    bool has_whole_quads() const {
        size_t quad = 4 * frk_type_size(type);
        return width % 4 == 0 && reinterpret_cast<uintptr_t>(data) % quad == 0 &&
               stride % quad == 0;
    }
};

__device__ inline uint32_t pack_bfloat16(float low, float high) {
    __nv_bfloat162 pair = __floats2bfloat162_rn(low, high);
    return *reinterpret_cast<uint32_t *>(&pair);
}

__device__ inline float4 unpack_bfloat16(uint2 words) {
    return {__uint_as_float(words.x << 16), __uint_as_float(words.x & 0xFFFF0000),
            __uint_as_float(words.y << 16), __uint_as_float(words.y & 0xFFFF0000)};
}

__device__ inline bool is_aligned(const void *address, size_t bytes) {
    return reinterpret_cast<uintptr_t>(address) % bytes == 0;
}

// Four consecutive elements of a row, of which `count` exist. The others read as zero.
__device__ inline float4 load_four(const void *row, fr_dtype type, int32_t first, int32_t count) {
    const char *start = static_cast<const char *>(row) + first * frk_type_size(type);
    if (count >= 4 && type == FR_FLOAT32 && is_aligned(start, 16)) {
        return *reinterpret_cast<const float4 *>(start);
    }
    if (count >= 4 && type == FR_BFLOAT16 && is_aligned(start, 8)) {
        return unpack_bfloat16(*reinterpret_cast<const uint2 *>(start));
    }
    float4 values = {};
#pragma unroll 1
    for (int i = min(count, 4) - 1; i >= 0; i--) {
        values = {frk_load(start, type, i), values.x, values.y, values.z};
    }
    return values;
}

// Several quads of float32 in one trip to memory. A null start leaves its quad as it is.
template <int n>
__device__ void load_together(const float *const (&starts)[n], int32_t count, float4 (&quads)[n]) {
    bool whole = count >= 4;
#pragma unroll
    for (int i = 0; i < n; i++) {
        whole = whole && is_aligned(starts[i], 16);
    }
    if (whole) {
#pragma unroll
        for (int i = 0; i < n; i++) {
            quads[i] = starts[i] ? *reinterpret_cast<const float4 *>(starts[i]) : quads[i];
        }
        return;
    }
#pragma unroll
    for (int i = 0; i < n; i++) {
        auto element = [&](int e) { return e < count ? starts[i][e] : 0; };
        quads[i] = starts[i] ? float4{element(0), element(1), element(2), element(3)} : quads[i];
    }
}

__device__ inline const float *offset_or_null(const float *vector, int32_t offset) {
    return vector ? vector + offset : nullptr;
}

__device__ inline void store_four(void *row, fr_dtype type, int32_t first, int32_t count,
                                  float4 values) {
    char *start = static_cast<char *>(row) + first * frk_type_size(type);
    if (count >= 4 && type == FR_FLOAT32 && is_aligned(start, 16)) {
        *reinterpret_cast<float4 *>(start) = values;
    } else if (count >= 4 && type == FR_BFLOAT16 && is_aligned(start, 8)) {
        *reinterpret_cast<uint2 *>(start) = {pack_bfloat16(values.x, values.y),
                                             pack_bfloat16(values.z, values.w)};
    } else {
#pragma unroll 1
        for (int i = 0; i < min(count, 4); i++) {
            frk_store(start, type, i, values.x);
            values = {values.y, values.z, values.w, 0};
        }
    }
}

// To an address that is aligned to the quad.
__device__ inline void store_quad(void *to, fr_dtype type, float4 values) {
    if (type == FR_FLOAT32) {
        *static_cast<float4 *>(to) = values;
    } else {
        *static_cast<uint2 *>(to) = {pack_bfloat16(values.x, values.y),
                                     pack_bfloat16(values.z, values.w)};
    }
}

__device__ inline float4 operator+(float4 a, float4 b) {
    return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w};
}

__device__ inline float4 operator*(float4 a, float4 b) {
    return {a.x * b.x, a.y * b.y, a.z * b.z, a.w * b.w};
}

__device__ inline float4 operator*(float4 a, float b) { return a * float4{b, b, b, b}; }

__device__ inline float sum_of_squares(float4 a) {
    return fmaf(a.w, a.w, fmaf(a.z, a.z, fmaf(a.y, a.y, a.x * a.x)));
}

struct add {
    template <typename T>
    __device__ T operator()(T a, T b) const {
        return a + b;
    }
};

struct larger {
    template <typename T>
    __device__ T operator()(T a, T b) const {
        return max(a, b);
    }
};

// Over each aligned run of `lanes` lanes, in a fixed order. Every lane gets the result.
template <int lanes = 32, typename T, typename Combine>
__device__ T warp_reduce(T value, Combine combine) {
#pragma unroll
    for (int distance = lanes / 2; distance > 0; distance /= 2) {
        value = combine(value, __shfl_xor_sync(whole_warp, value, distance));
    }
    return value;
}

template <int threads, typename T, typename Combine>
__device__ T block_reduce(T value, Combine combine) {
    __shared__ T of_warp[threads / 32];
    value = warp_reduce(value, combine);
    __syncthreads();
    if (threadIdx.x % 32 == 0) {
        of_warp[threadIdx.x / 32] = value;
    }
    __syncthreads();
    return warp_reduce<threads / 32>(of_warp[threadIdx.x % (threads / 32)], combine);
}

// What an RMS norm over the whole of this row of the view multiplies by. Run by a whole block.
template <int threads>
__device__ float norm_scale(const char *row, const view &in, const frk_norm &norm) {
    if (!norm.size) {
        return 1;
    }
    float squares = 0;
#pragma unroll 4
    for (int32_t i = 4 * threadIdx.x; i < in.width; i += 4 * threads) {
        squares += sum_of_squares(load_four(row, in.type, i, in.width - i));
    }
    return rsqrtf(block_reduce<threads>(squares, add()) / in.width + norm.epsilon);
}

__device__ inline float4 normalised_four(const char *row, const view &in, const frk_norm &norm,
                                         float scale, int32_t first) {
    int32_t count = in.width - first;
    float4 x = load_four(row, in.type, first, count) * scale;
    return norm.size && norm.gain ? x * load_four(norm.gain, FR_FLOAT32, first, count) : x;
}

// True in the block whose share completes the whole, which then sees what all the others wrote. The
// counter is left at zero.
__device__ inline bool arrives_last(uint32_t *counter, uint32_t share, uint32_t whole) {
    __syncthreads();
    bool last = false;
    if (threadIdx.x == 0) {
        uint32_t before;
        asm volatile("atom.acq_rel.gpu.global.add.u32 %0, [%1], %2;"
                     : "=r"(before)
                     : "l"(counter), "r"(share)
                     : "memory");
        last = before + share == whole;
        if (last) {
            *counter = 0;
        }
    }
    return __syncthreads_or(last);
}

// A thread that loads the new count sees what this block wrote before its last barrier.
__device__ inline void add_releasing(int32_t *counter, int32_t amount) {
    asm volatile("red.release.gpu.global.add.s32 [%0], %1;" ::"l"(counter), "r"(amount) : "memory");
}

__device__ inline int32_t load_acquiring(const int32_t *counter) {
    int32_t count;
    asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(count) : "l"(counter) : "memory");
    return count;
}

__device__ inline uint32_t shared_address(const void *pointer) {
    return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Copies 16 bytes, or writes zeroes if they do not exist.
__device__ inline void copy_async(uint32_t to, const void *from, bool exists) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
                 "r"(exists ? 16 : 0)
                 : "memory");
}

__device__ inline void copy_eight_async(void *to, const void *from) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 8;" ::"r"(shared_address(to)), "l"(from)
                 : "memory");
}

// For data that is read once, which should not push activations out of the L2 cache.
__device__ inline uint64_t streaming_policy() {
    uint64_t policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
    return policy;
}

__device__ inline void stream_async(uint32_t to, const void *from, bool exists, uint64_t policy) {
    asm volatile(
        "cp.async.cg.shared.global.L2::cache_hint.L2::256B [%0], [%1], 16, %2, %3;" ::"r"(to),
        "l"(from), "r"(exists ? 16 : 0), "l"(policy)
        : "memory");
}

__device__ inline void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int still_pending>
__device__ void await_copies() {
    asm volatile("cp.async.wait_group %0;" ::"n"(still_pending) : "memory");
}

// The instruction takes only a constant.
template <int most>
__device__ void await_all_copies_but(int pending) {
    if constexpr (most > 0) {
        if (pending < most) {
            return await_all_copies_but<most - 1>(pending);
        }
    }
    await_copies<most>();
}

// A hint, which GPUs before sm_90 ignore: they cannot start a kernel early to make use of it.
__device__ inline void prefetch_to_l2(const void *address, int32_t bytes) {
#if __CUDA_ARCH__ >= 900
    if (address && bytes >= 16 && is_aligned(address, 16)) {
        asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes & ~15));
    }
#endif
}

__device__ inline void prefetch_line(const void *address) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// Four 8 by 8 matrices of bfloat16. Lanes 8i to 8i + 7 give the addresses of matrix i's rows.
__device__ inline uint4 load_matrices(uint32_t row) {
    uint4 m;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
                 : "r"(row));
    return m;
}

__device__ inline uint4 load_matrices_transposed(uint32_t row) {
    uint4 m;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
                 : "r"(row));
    return m;
}

// c[16][8] += a[16][16] * b[16][8]. With g = lane / 4 and t = lane % 4, a lane holds of a the rows
// g and g + 8 at columns 2t and 2t + 1, then at those plus 8; of b, column g at those same indices;
// and of c, columns 2t and 2t + 1 of row g, then of row g + 8.
__device__ inline void multiply_add(float (&c)[4], uint4 a, uint32_t b_low, uint32_t b_high) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
        "{%8, %9}, {%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b_low), "r"(b_high));
}

#endif
