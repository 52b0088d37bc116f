// Building blocks that only sm_90 has: products by a warpgroup, the tensor copy engine, and the
// barriers in shared memory that join them. Kernels that use these are empty in other builds.
#ifndef FERRULE_CUDA_WARPGROUP_CUH
#define FERRULE_CUDA_WARPGROUP_CUH

#include "pass.cuh"

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
constexpr bool compiled_for_warpgroups = true;
#else
constexpr bool compiled_for_warpgroups = false;
#endif

// A block has two warpgroups that compute, and then one that fetches for them.
constexpr int warpgroup_threads = 128;
constexpr int computing_threads = 2 * warpgroup_threads;
constexpr int specialised_threads = computing_threads + warpgroup_threads;
constexpr int warpgroup_rows = 64;

// A panel has 64 columns of bfloat16, starts on 1,024 bytes, and is swizzled by eight rows.
constexpr int panel_columns = 64;
constexpr int panel_row_bytes = panel_columns * 2;

__device__ inline uint32_t offset_in_panel(int row, int chunk) {
    return row * panel_row_bytes + (chunk ^ row % 8) * 16;
}

// Through a shuffle, so that the compiler knows it to be the same in every lane.
__device__ inline int warpgroup_index() {
    return __shfl_sync(whole_warp, threadIdx.x / warpgroup_threads, 0);
}

template <int of_fetching>
struct register_shares {
    static constexpr int of_computing = (504 - of_fetching) / 2;

    __device__ static void take_for_fetching() {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(of_fetching));
    }
    __device__ static void take_for_computing() {
        asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(of_computing));
    }
};

struct shared_barrier {
    uint32_t address;

    __device__ void initialise(int arrivals) const {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(arrivals));
    }

    __device__ void arrive() const {
        asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address) : "memory");
    }

    __device__ void arrive_as(int threads) const {
        asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(threads)
                     : "memory");
    }

    // By a warp, once in each block of its cluster.
    __device__ void arrive_in_all(int cluster_blocks) const {
        if (threadIdx.x % 32 < cluster_blocks) {
            asm volatile("{ .reg .b32 there; mapa.shared::cluster.u32 there, %0, %1;"
                         "mbarrier.arrive.shared::cluster.b64 _, [there]; }" ::"r"(address),
                         "r"(threadIdx.x % 32)
                         : "memory");
        }
    }

    __device__ void arrive_expecting(int bytes) const {
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address),
                     "r"(bytes)
                     : "memory");
    }

    // Once this thread's calls of copy_async so far have landed.
    __device__ void arrive_after_copies() const {
        asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address)
                     : "memory");
    }

    __device__ void await(int phase) const {
        asm volatile("{ .reg .pred over; again:"
                     "mbarrier.try_wait.parity.shared::cta.b64 over, [%0], %1;"
                     "@!over bra again; }" ::"r"(address),
                     "r"(phase)
                     : "memory");
    }
};

// Between initialising barriers and a barrier of the cluster.
__device__ inline void publish_barriers() {
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

// These two order nothing but what publish_barriers does. By whole warps.
__device__ inline void arrive_in_cluster() {
    asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
}

__device__ inline void await_cluster() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

// By whole blocks, after one thread of each has initialised its barriers.
__device__ inline void await_barriers_of_cluster() {
    __syncthreads();
    arrive_in_cluster();
    await_cluster();
}

// One side's place in a ring of slots, each with a barrier for "filled" and one for "emptied".
template <int slots>
class slot_ring {
  public:
    static constexpr int barrier_bytes = slots * 16;

    __device__ explicit slot_ring(uint32_t barriers) : barriers(barriers) {}

    // By one thread, before a barrier of all that will use the ring.
    __device__ void initialise(int fillers, int emptiers) const {
        for (slot_ring each = *this; each.phase == 0; each.advance()) {
            each.filled().initialise(fillers);
            each.emptied().initialise(emptiers);
        }
        publish_barriers();
    }

    __device__ shared_barrier filled() const { return {barriers + slot * 16}; }
    __device__ shared_barrier emptied() const { return {barriers + slot * 16 + 8}; }
    __device__ void await_filled() const { filled().await(phase); }
    __device__ void await_emptied() const { emptied().await(phase ^ 1); }

    // So that the block outlives the copies that it started, and other blocks' arrivals.
    __device__ void await_all_emptied() {
        for (int i = 0; i < slots; i++, advance()) {
            await_emptied();
        }
    }

    __device__ void advance() {
        phase ^= slot == slots - 1;
        slot = slot == slots - 1 ? 0 : slot + 1;
    }

    int slot = 0;

  private:
    uint32_t barriers;
    int phase = 0;
};

// Between ordinary writes to shared memory, copy_async's too, and a warpgroup's product of them.
__device__ inline void publish_to_products() {
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// Copies a box of one matrix of a stack into a panel. What lies outside the matrix reads as zero.
__device__ inline void copy_box(uint32_t to, const CUtensorMap &map, int32_t column, int32_t row,
                                int32_t matrix, shared_barrier landed) {
    asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes "
                 "[%0], [%1, {%2, %3, %4}], [%5];" ::"r"(to),
                 "l"(&map), "r"(column), "r"(row), "r"(matrix), "r"(landed.address)
                 : "memory");
}

// To the same place in both blocks of a cluster.
__device__ inline void copy_box_to_pair(uint32_t to, const CUtensorMap &map, int32_t column,
                                        int32_t row, int32_t matrix, shared_barrier landed) {
    asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 ".multicast::cluster [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(to),
                 "l"(&map), "r"(column), "r"(row), "r"(matrix), "r"(landed.address),
                 "h"(uint16_t{3})
                 : "memory");
}

// For boxes of `box_rows` rows from a stack of `count` bfloat16 matrices.
inline CUtensorMap map_matrices(pass &p, const frk_matrix &first, size_t row_stride, int32_t count,
                                size_t matrix_stride, int box_rows) {
    CUtensorMap map = {};
    cuuint64_t sizes[] = {(cuuint64_t)first.columns, (cuuint64_t)first.rows, (cuuint64_t)count};
    cuuint64_t strides[] = {row_stride, count > 1 ? matrix_stride : row_stride * first.rows};
    cuuint32_t box[] = {panel_columns, (cuuint32_t)box_rows, 1};
    cuuint32_t every_element[] = {1, 1, 1};
    CUresult result = p.device->driver.encode_tensor_map(
        &map, CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, 3, const_cast<void *>(first.data), sizes, strides,
        box, every_element, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
        CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
    if (result != CUDA_SUCCESS && p.failure == cudaSuccess) {
        p.failure = cudaErrorInvalidValue;
    }
    return map;
}

// Describes rows of a panel to a product. Only a transposed operand spans several panels.
__device__ inline uint64_t describe_panel(uint32_t address, int bytes_to_next_panel = 16) {
    constexpr uint64_t swizzled_by_eight_rows = uint64_t{1} << 62 | uint64_t{1024 / 16} << 32;
    return swizzled_by_eight_rows | (uint32_t)bytes_to_next_panel / 16 << 16 |
           (address & 0x3FFFF) / 16;
}

__device__ inline void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

__device__ inline void commit_products() {
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int still_pending>
__device__ void await_products() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(still_pending) : "memory");
}

// Keeps the compiler from moving a use of these registers across a product's start or end.
template <int count>
__device__ void pin(float (&values)[count]) {
#pragma unroll
    for (int i = 0; i < count; i++) {
        asm volatile("" : "+f"(values[i])::"memory");
    }
}

#define TEN(t)                                                                                     \
    "%" #t "0, %" #t "1, %" #t "2, %" #t "3, %" #t "4, %" #t "5, %" #t "6, %" #t "7, %" #t         \
    "8, %" #t "9, "
#define FIRST_30 TEN() TEN(1) TEN(2)
#define FIRST_60 FIRST_30 TEN(3) TEN(4) TEN(5)
#define NAMES_16 "{" TEN() "%10, %11, %12, %13, %14, %15}, "
#define NAMES_32 "{" FIRST_30 "%30, %31}, "
#define NAMES_64 "{" FIRST_60 "%60, %61, %62, %63}, "
#define NAMES_128                                                                                  \
    "{" FIRST_60 TEN(6) TEN(7) TEN(8) TEN(9) TEN(10)                                               \
        TEN(11) "%120, %121, %122, %123, %124, %125, %126, %127}, "
#define SUMS_4(i) "+f"(c[i]), "+f"(c[i + 1]), "+f"(c[i + 2]), "+f"(c[i + 3])
#define SUMS_16(i) SUMS_4(i), SUMS_4(i + 4), SUMS_4(i + 8), SUMS_4(i + 12)
#define SUMS_32(i) SUMS_16(i), SUMS_16(i + 16)
#define SUMS_64(i) SUMS_32(i), SUMS_32(i + 32)
#define SUMS_128(i) SUMS_64(i), SUMS_64(i + 64)
#define PRODUCT(n, count, adds, operands, ...)                                                     \
    asm volatile("{ .reg .pred adds; setp.ne.b32 adds, " adds ", 0;"                               \
                 "wgmma.mma_async.sync.aligned.m64n" #n                                            \
                 "k16.f32.bf16.bf16 " NAMES_##count operands "; }"                                 \
                 : SUMS_##count(0)                                                                 \
                 : __VA_ARGS__)

// c[64][n] = a[64][16] * b[n][16], plus c if it `adds`. Each warp has 16 rows of c, as n / 8
// results of multiply_add in a row.
template <int count>
__device__ void start_product(float (&c)[count], uint64_t a, uint64_t b, int adds) {
    if constexpr (count == 16) {
        PRODUCT(32, 16, "%18", "%16, %17, adds, 1, 1, 0, 0", "l"(a), "l"(b), "r"(adds));
    } else if constexpr (count == 32) {
        PRODUCT(64, 32, "%34", "%32, %33, adds, 1, 1, 0, 0", "l"(a), "l"(b), "r"(adds));
    } else if constexpr (count == 64) {
        PRODUCT(128, 64, "%66", "%64, %65, adds, 1, 1, 0, 0", "l"(a), "l"(b), "r"(adds));
    } else {
        static_assert(count == 128);
        PRODUCT(256, 128, "%130", "%128, %129, adds, 1, 1, 0, 0", "l"(a), "l"(b), "r"(adds));
    }
}

// The same with a in registers, as multiply_add takes it, and with b[16][n].
template <int count>
__device__ void start_transposed_product(float (&c)[count], uint4 a, uint64_t b, int adds) {
#define INPUTS "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b), "r"(adds)
    if constexpr (count == 32) {
        PRODUCT(64, 32, "%37", "{%32, %33, %34, %35}, %36, adds, 1, 1, 1", INPUTS);
    } else if constexpr (count == 64) {
        PRODUCT(128, 64, "%69", "{%64, %65, %66, %67}, %68, adds, 1, 1, 1", INPUTS);
    } else {
        static_assert(count == 128);
        PRODUCT(256, 128, "%133", "{%128, %129, %130, %131}, %132, adds, 1, 1, 1", INPUTS);
    }
#undef INPUTS
}

#undef PRODUCT
#undef TEN

#endif
