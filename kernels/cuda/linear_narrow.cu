// The product of up to eight rows on sm_90, where the time between kernels counts as much as that
// of reading the matrix.
//
// A cluster takes a unit. Each of its blocks takes a tile over some of the columns, and sends its
// sums to the first block's shared memory, so nothing passes through global memory on the way to
// the epilogue. Each warp streams 16 features through a ring of its own. Blocks are small, so those
// of the next kernel fit beside them, and fill their rings while they wait.
#include "cluster_sums.cuh"
#include "narrow_codes.cuh"

namespace {

constexpr int warps = linear_threads / 32;
constexpr int most_stages = 6;
constexpr int32_t reserved_bytes = 1024 + 256; // of a block's shared memory

// In bytes. The inputs come first.
struct narrow_layout {
    int32_t stages;
    int32_t warp_header_bytes;
    int32_t headers, rings, sums, end;
};

// A warp's part in the product. Warps may run different formats' code, so none of this has a
// barrier of the block.
template <typename Stream>
class warp_product {
  public:
    __device__ warp_product(const linear_arguments &a, const narrow_layout &layout, char *shared,
                            feature_place own)
        : steps{(int32_t)blockIdx.x * a.steps_per_block,
                min(a.steps_per_block, a.steps_per_tile - (int32_t)blockIdx.x * a.steps_per_block)},
          a(a), layout(layout), shared(shared), own(own) {}

    __device__ __forceinline__ void fill_ring() const {
        open([&](const auto &stream) {
            stream.fetch_headers();
#pragma unroll 1
            for (int stage = 0; stage < layout.stages; stage++) {
                fetch(stream, stage, stage);
            }
        });
    }

    __device__ __forceinline__ void multiply(float (&sums)[4]) const {
        open([&](auto stream) {
#pragma unroll 1
            for (int32_t step = 0, stage = 0; step < steps.count; step++) {
                await_all_copies_but<most_stages - 1>(layout.stages - 1);
                __syncwarp();
                stream.add_step(stage_at(stage), steps.first + step,
                                shared + step * Stream::input_bytes(a.row_count), a.row_count,
                                sums);
                __syncwarp();
                fetch(stream, stage, step + layout.stages);
                stage = stage + 1 == layout.stages ? 0 : stage + 1;
            }
            stream.finish(sums);
        });
    }

    step_range steps;

  private:
    template <typename Run>
    __device__ __forceinline__ void open(Run run) const {
        Stream::open(a.segments[own.segment].weight, own.feature, steps,
                     shared + layout.headers + threadIdx.x / 32 * layout.warp_header_bytes, run);
    }

    __device__ const char *stage_at(int stage) const {
        return shared + layout.rings + (stage * warps + threadIdx.x / 32) * a.warp_stage_bytes;
    }

    template <typename Opened>
    __device__ __forceinline__ void fetch(const Opened &stream, int stage, int32_t step) const {
        if (step < steps.count) {
            stream.fetch(shared_address(stage_at(stage)), steps.first + step);
        }
        commit_copies();
    }

    const linear_arguments &a;
    const narrow_layout &layout;
    char *shared;
    feature_place own;
};

// Into sums[row][feature] of the cluster's first block.
__device__ void send_sums(const linear_arguments &a, const float (&values)[4], float *sums,
                          bool is_first, shared_barrier arrived) {
#pragma unroll
    for (int i = 0; i < 4; i++) {
        int row = threadIdx.x % 4 * 2 + i % 2;
        float *to = sums + row * (a.unit_features + sum_padding) + threadIdx.x % 32 / 4 + i / 2 * 8;
        if (row < a.row_count && is_first) {
            *to = values[i];
        } else if (row < a.row_count) {
            send_to_block(0, shared_address(to), values[i], arrived);
        }
    }
}

template <typename Stream>
__global__ __launch_bounds__(linear_threads, 3) void narrow_product_kernel(
    const __grid_constant__ linear_arguments a, const __grid_constant__ narrow_layout layout) {
    if constexpr (compiled_for_warpgroups) {
        extern __shared__ __align__(128) char shared[];
        __shared__ row_facts facts[narrow_rows];
        __shared__ uint64_t barrier;
        shared_barrier arrived = {shared_address(&barrier)};
        let_next_kernel_start();

        // The cluster is [tile of the unit][split].
        bool is_first = blockIdx.x == 0 && blockIdx.y == 0;
        int32_t senders = gridDim.x * gridDim.y - 1;
        work_unit unit = find_unit(a, blockIdx.z, 0, narrow_rows);
        int32_t offset = blockIdx.y * tile_features + threadIdx.x / 32 * stream_rows;
        warp_product<Stream> product(a, layout, shared, place_in_unit(a, unit, offset));
        product.fill_ring();
        if (senders > 0) {
            if (is_first && threadIdx.x == 0) {
                arrived.initialise(1);
                arrived.arrive_expecting(senders * a.row_count * tile_features * sizeof(float));
                publish_barriers();
            }
            arrive_in_cluster();
        }
        if (is_first) {
            find_row_places(a, unit, facts);
            prefetch_vectors(a, blockIdx.z == 0);
        }
        if (senders > 0) {
            await_cluster();
        }
        wait_for_earlier_kernels();

        Stream::fetch_inputs(a, product.steps, shared);
        epilogue_inputs<1> ahead;
        if (is_first && Stream::has_spare_registers) {
            ahead.load(a, unit);
        }
        if (is_first && threadIdx.x < 4 * narrow_rows) {
            compute_row_scales(a, unit, facts);
        }
        await_copies<0>();
        __syncthreads();
        float values[4] = {};
        product.multiply(values);

        float *sums = reinterpret_cast<float *>(shared + layout.sums);
        int32_t split_floats = a.row_count * (a.unit_features + sum_padding);
        send_sums(a, values, sums + blockIdx.x * split_floats + offset, is_first, arrived);
        if (!is_first) {
            return;
        }
        if (!Stream::has_spare_registers) {
            ahead.load(a, unit);
        }
        if (senders > 0) {
            __syncthreads();
            arrived.await(0);
            add_splits(a, sums, a.row_count);
        }
        finish_unit<1, 1>(a, unit, sums, facts, true, &ahead, nullptr);
    }
}

int32_t shared_allowance(const frk_device *device, int resident_blocks) {
    return device->properties.sharedMemPerMultiprocessor / resident_blocks - reserved_bytes;
}

// With as many stages as fit.
template <typename Stream>
narrow_layout lay_out(linear_arguments &a, int32_t splits, int32_t allowance) {
    a.steps_per_tile = divide_up(a.in.width, Stream::columns);
    a.steps_per_block = divide_up(a.steps_per_tile, splits);
    a.splits = divide_up(a.steps_per_tile, a.steps_per_block);
    narrow_layout layout = {};
    for (int32_t s = 0; s < a.segment_count; s++) {
        frk_format format = a.segments[s].weight.type;
        a.warp_stage_bytes = std::max(a.warp_stage_bytes, Stream::stage_bytes(format));
        layout.warp_header_bytes =
            std::max(layout.warp_header_bytes, Stream::header_bytes(format, a.steps_per_block));
    }
    int32_t stage_bytes = warps * a.warp_stage_bytes;
    int32_t sum_bytes = a.splits * a.row_count * (a.unit_features + sum_padding) * sizeof(float);
    layout.headers =
        (int32_t)frk_round_up(a.steps_per_block * Stream::input_bytes(a.row_count), 128);
    layout.rings = layout.headers + warps * layout.warp_header_bytes;
    layout.stages = std::min(
        {(allowance - layout.rings - sum_bytes) / stage_bytes, a.steps_per_block, most_stages});
    layout.sums = layout.rings + layout.stages * stage_bytes;
    layout.end = layout.sums + sum_bytes;
    return layout;
}

// Blocks go wherever there is room, and a crowded multiprocessor holds up the whole. So a launch
// either fills the GPU with three blocks to each, or has large ones that fill three quarters of it.
template <typename Stream>
bool try_stream(pass &p, linear_arguments a, int least_stages) {
    constexpr bool is_plain = std::is_same_v<Stream, plain_stream>;
    int32_t processors = p.device->properties.multiProcessorCount;
    int32_t unit_tiles = a.unit_features / tile_features;
    int32_t tiles = a.units * unit_tiles;
    int32_t most_splits = most_cluster_blocks / unit_tiles;
    bool has_large_blocks = 2 * tiles <= processors;
    int32_t blocks = has_large_blocks ? 3 * processors / 2 : 3 * processors;
    int32_t allowance = shared_allowance(p.device, has_large_blocks ? 2 : 3);
    int32_t splits = std::min(std::max(blocks / tiles, 1), most_splits);
    bool is_short = a.in.width <= 2 * most_splits * Stream::columns; // so blocks stay small anyway
    splits = is_short && tiles * most_splits <= 2 * processors ? most_splits : splits;
    for (; splits > 0 && splits <= most_splits; splits++) {
        narrow_layout layout = lay_out<Stream>(a, splits, allowance);
        if (layout.stages >= std::min(least_stages, a.steps_per_block)) {
            p.launch_in_clusters(dim3(a.splits, unit_tiles), narrow_product_kernel<Stream>,
                                 dim3(a.splits, unit_tiles, a.units), linear_threads, layout.end, a,
                                 layout);
            return true;
        }
        if (is_plain && a.row_count > 1) { // the kernel for more rows is then as quick
            return false;
        }
    }
    return false;
}

} // namespace

cudaError_t configure_narrow_products(const frk_device *device) {
    cudaError_t result = cudaSuccess;
    for (auto kernel : {narrow_product_kernel<plain_stream>, narrow_product_kernel<packed_stream>,
                        narrow_product_kernel<packed_code_stream>}) {
        result = result == cudaSuccess ? allow_shared(kernel, shared_allowance(device, 2)) : result;
    }
    return result;
}

bool try_narrow_product(pass &p, const linear_arguments &a) {
    if (a.units > p.device->properties.maxGridSize[2]) {
        return false;
    }
    if (!frk_is_packed(a.segments[0].weight.type)) {
        return try_stream<plain_stream>(p, a, 4);
    }
    return a.row_count == 1 ? try_stream<packed_code_stream>(p, a, 2)
                            : try_stream<packed_stream>(p, a, 2);
}
