// A cross for a few rows on sm_90, where latency is all. A cluster takes one row, and each of its
// blocks some of the features, for both halves of the delta. They meet once, in shared memory.
#include "linear_epilogue.cuh"

namespace {

constexpr int cluster_blocks = 8;
constexpr int warps = linear_threads / 32;
constexpr int most_tiles = 4; // of a block
constexpr int most_rows = 16;
constexpr int staged_rank = 64;
constexpr int lanes_per_feature = 8;
constexpr int features_per_pass = linear_threads / lanes_per_feature;

struct cluster_arguments {
    view value;
    const int32_t *bases;
    const frk_delta *const *adapters;
    const uint8_t *adapter_of_row;
    int32_t site;
    int32_t features; // of a block
    handover next;
};

constexpr size_t staged_bytes(int32_t features) {
    return (size_t)2 * staged_rank * features * sizeof(uint16_t);
}

#if __CUDA_ARCH__ >= 900
#define IN_CLUSTERS __cluster_dims__(cluster_blocks, 1, 1)
#else
#define IN_CLUSTERS
#endif

// Each block's share of down x. A share shows its own arrival, which saves a barrier's fences.
using share_table = uint4[cluster_blocks][staged_rank / 4];
constexpr uint32_t awaited = 0xFFFFFFFF; // a NaN that no arithmetic gives

// By the whole cluster, before any block sends one.
__device__ void expect_shares(share_table &shares) {
    if (threadIdx.x < sizeof shares / sizeof(uint4)) {
        (&shares[0][0])[threadIdx.x] = {awaited, awaited, awaited, awaited};
    }
#if __CUDA_ARCH__ >= 900
    asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
#endif
}

__device__ void send_share(share_table &shares, int32_t rank, int block, float share) {
#if __CUDA_ARCH__ >= 900
    uint32_t to = shared_address(shares[blockIdx.x]) + rank * sizeof share;
    asm volatile("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(to) : "r"(block));
    asm volatile("st.relaxed.cluster.shared::cluster.f32 [%0], %1;" ::"r"(to), "f"(share)
                 : "memory");
#endif
}

// The totals of four ranks.
__device__ float4 await_shares(share_table &shares, int32_t rank) {
    for (;;) {
        float4 sum = {};
        bool whole = true;
#pragma unroll
        for (int block = 0; block < cluster_blocks; block++) {
            uint4 s;
            asm volatile("ld.volatile.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
                         : "=r"(s.x), "=r"(s.y), "=r"(s.z), "=r"(s.w)
                         : "r"(shared_address(&shares[block][rank / 4])));
            whole &= max(max(s.x, s.y), max(s.z, s.w)) != awaited;
            sum = sum + float4{__uint_as_float(s.x), __uint_as_float(s.y), __uint_as_float(s.z),
                               __uint_as_float(s.w)};
        }
        if (whole) {
            return sum;
        }
    }
}

__device__ float dot(float4 a, float4 b, float sum) {
    return fmaf(a.w, b.w, fmaf(a.z, b.z, fmaf(a.y, b.y, fmaf(a.x, b.x, sum))));
}

// A block's part of a delta, wherever and however it is stored. Features count from the block's.
struct stored_weights {
    const frk_delta &delta;
    int32_t width, first;

    __device__ float4 down(int32_t rank, int32_t feature) const {
        const char *row = static_cast<const char *>(delta.down) +
                          (size_t)rank * width * frk_type_size(delta.down_type);
        return load_four(row, delta.down_type, first + feature, 4);
    }

    __device__ float4 up(int32_t feature, int32_t rank) const {
        return load_four(delta.up, delta.up_type, (first + feature) * delta.up_stride + rank,
                         delta.rank - rank);
    }
};

// The same for the usual delta, which is fetched while the kernel before this one ends.
struct staged_weights {
    uint16_t *downs, *ups;
    int32_t features, ranks;

    __device__ static bool suit(const frk_delta &delta) {
        return delta.down_type == FR_BFLOAT16 && delta.up_type == FR_BFLOAT16 &&
               delta.rank <= staged_rank && delta.rank % 8 == 0 && delta.up_stride % 8 == 0 &&
               is_aligned(delta.down, 16) && is_aligned(delta.up, 16);
    }

    __device__ void fetch(const stored_weights &from) const {
        const uint16_t *down = static_cast<const uint16_t *>(from.delta.down) + from.first;
        const uint16_t *up = static_cast<const uint16_t *>(from.delta.up);
        for (int32_t i = 8 * threadIdx.x; i < ranks * features; i += 8 * linear_threads) {
            copy_async(shared_address(downs + i), down + i / features * from.width + i % features,
                       true);
            copy_async(shared_address(ups + i),
                       up + (from.first + i / ranks) * from.delta.up_stride + i % ranks, true);
        }
        commit_copies();
    }

    __device__ float4 down(int32_t rank, int32_t feature) const {
        return unpack_bfloat16(*reinterpret_cast<const uint2 *>(downs + rank * features + feature));
    }

    __device__ float4 up(int32_t feature, int32_t rank) const {
        return unpack_bfloat16(*reinterpret_cast<const uint2 *>(ups + feature * ranks + rank));
    }
};

// Leaves up (down x) for the block's features in `changes`. A lane brings a quad of each tile of x.
template <typename Weights>
__device__ void compute_changes(const Weights &weights, const float4 (&x)[most_tiles],
                                int32_t ranks, int32_t features, share_table &shares,
                                float *changes) {
    constexpr int together = 4;
    int lane = threadIdx.x % 32;
    float sums[most_tiles * tile_features / features_per_pass] = {};
    for (int32_t first = 0; first < ranks; first += staged_rank) {
        int32_t count = min(staged_rank, ranks - first);
        if (first > 0) {
            __syncthreads();
            expect_shares(shares);
        }
        for (int32_t r = threadIdx.x / 32 * together; r < count; r += warps * together) {
            float4 parts = {};
#pragma unroll
            for (int t = 0; t < most_tiles; t++) {
                int32_t feature = t * tile_features + 4 * lane;
                auto part = [&](int i, float sum) {
                    return feature < features && r + i < count
                               ? dot(weights.down(first + r + i, feature), x[t], sum)
                               : sum;
                };
                parts = {part(0, parts.x), part(1, parts.y), part(2, parts.z), part(3, parts.w)};
            }
            parts = {warp_reduce(parts.x, add()), warp_reduce(parts.y, add()),
                     warp_reduce(parts.z, add()), warp_reduce(parts.w, add())};
            int i = lane % together;
            send_share(shares, r + i, lane / together,
                       i == 0   ? parts.x
                       : i == 1 ? parts.y
                       : i == 2 ? parts.z
                                : parts.w);
        }
        for (int32_t r = threadIdx.x % lanes_per_feature * 4; r < count;
             r += 4 * lanes_per_feature) {
            float4 lowered = await_shares(shares, r);
#pragma unroll
            for (int pass = 0; pass < most_tiles * tile_features / features_per_pass; pass++) {
                int32_t feature = pass * features_per_pass + threadIdx.x / lanes_per_feature;
                sums[pass] = feature < features
                                 ? dot(weights.up(feature, first + r), lowered, sums[pass])
                                 : 0;
            }
        }
    }
#pragma unroll
    for (int pass = 0; pass < most_tiles * tile_features / features_per_pass; pass++) {
        float sum = warp_reduce<lanes_per_feature>(sums[pass], add());
        if (threadIdx.x % lanes_per_feature == 0) {
            changes[pass * features_per_pass + threadIdx.x / lanes_per_feature] = sum;
        }
    }
    __syncthreads();
}

__global__ IN_CLUSTERS __launch_bounds__(linear_threads, 2) void cluster_cross_kernel(
    const __grid_constant__ cluster_arguments a) {
    extern __shared__ __align__(16) uint16_t staging[];
    __shared__ __align__(16) float changes[most_tiles * tile_features];
    __shared__ share_table shares;
    let_next_kernel_start();
    int32_t row = gridDim.y - 1 - blockIdx.y; // shadows come last, and should start first
    int lane = threadIdx.x % 32;
    int32_t base = a.bases[row];
    uint8_t adapter = a.adapter_of_row[row];
    auto deltas = reinterpret_cast<const frk_delta *>(__shfl_sync(
        whole_warp, reinterpret_cast<unsigned long long>(a.adapters[lane]), adapter % 32));
    frk_delta delta = base >= 0 && adapter != no_row ? deltas[a.site] : frk_delta{};
    if (delta.rank == 0) {
        if (row == 0 && blockIdx.x == 0) {
            wait_for_earlier_kernels();
        }
        return;
    }
    int32_t width = a.value.width;
    int32_t first = blockIdx.x * a.features;
    int32_t features = max(min(a.features, width - first), 0);
    stored_weights stored = {delta, width, first};
    staged_weights staged = {staging, staging + delta.rank * features, features, delta.rank};
    if (staged_weights::suit(delta)) {
        staged.fetch(stored);
    }
    // A warp finishes each tile.
    int32_t mine = 4 * threadIdx.x;
    bool scales = a.next.gain && mine < features;
    float4 gain = scales ? load_four(a.next.gain, FR_FLOAT32, first + mine, 4) : float4{1, 1, 1, 1};
    expect_shares(shares);
    wait_for_earlier_kernels();

    auto quad_of = [&](int32_t of_row, int32_t feature) {
        const char *from = a.value.data + of_row * a.value.stride;
        return feature < features ? reinterpret_cast<const float4 *>(from)[(first + feature) / 4]
                                  : float4{};
    };
    float4 x[most_tiles];
#pragma unroll
    for (int t = 0; t < most_tiles; t++) {
        x[t] = quad_of(base, t * tile_features + 4 * lane);
    }
    float4 y = quad_of(row, mine);
    await_copies<0>();
    __syncthreads();
    if (staged_weights::suit(delta)) {
        compute_changes(staged, x, delta.rank, features, shares, changes);
    } else {
        compute_changes(stored, x, delta.rank, features, shares, changes);
    }
    if (mine - 4 * lane < features) {
        y = y + *reinterpret_cast<const float4 *>(changes + mine) * delta.scale;
        store_four(a.value.row(row), FR_FLOAT32, first + mine, features - mine, y);
        if (a.next.input) {
            hand_over_quad(a.next, row, width, first + mine, y, gain);
        }
    }
}

bool has_clusters(const frk_device *device) {
    return device->kernel_generation >= 90 && staged_bytes(most_tiles * tile_features) + 8192 <=
                                                  device->properties.sharedMemPerBlockOptin;
}

} // namespace

cudaError_t configure_cluster_cross_kernel(const frk_device *device) {
    return has_clusters(device)
               ? allow_shared(cluster_cross_kernel, staged_bytes(most_tiles * tile_features))
               : cudaSuccess;
}

bool try_cluster_cross(pass &p, const frk_cross &op, const handover &next) {
    view value = p.resolve(op.value);
    int32_t tiles = divide_up(value.width, cluster_blocks * tile_features);
    if (!has_clusters(p.device) || p.device->settings.exact || op.site == 0 ||
        p.rows() > most_rows || tiles > most_tiles || value.width % 8 != 0 ||
        !starts_on_16_bytes(value.data) || value.stride % 16 != 0) {
        return false;
    }
    const adapted_rows &rows = p.data.adapted[p.set];
    cluster_arguments a = {
        value, rows.bases, rows.adapters, rows.adapter_of_row, op.site, tiles * tile_features,
        next};
    p.launch(cluster_cross_kernel, dim3(cluster_blocks, p.rows()), linear_threads,
             staged_bytes(a.features), a);
    return true;
}
