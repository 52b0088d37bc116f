// Attention for a long run of one sequence's rows, on any GPU, with one running softmax.
#include "attention_tiles.cuh"

namespace {

template <typename Tiling>
__device__ void stage_queries(const prefill_job &job, char *shared) {
    for (int i = threadIdx.x; i < prefill_tile_pairs * Tiling::size / 8; i += threads) {
        int index = i / (Tiling::size / 8);
        int element = i % (Tiling::size / 8) * 8;
        *reinterpret_cast<uint4 *>(shared + index * Tiling::key_row + element * 2) =
            job.query_chunk(index, element);
    }
}

template <typename Tiling>
__global__
__launch_bounds__(threads) void prefill_kernel(const __grid_constant__ attention_arguments a) {
    constexpr int tile_keys = Tiling::tile_keys;
    extern __shared__ __align__(128) char shared[];
    let_next_kernel_start();
    wait_for_earlier_kernels();
    prefill_job job(a, blockIdx.x, prefill_tile_pairs);
    uint32_t base = shared_address(shared);
    auto find = [&](int32_t tile) {
        return find_key<Tiling>(job, [&](int sweep) { return tile + 16 * sweep; });
    };
    const char *found = find(job.begin);
    auto fetch = [&](int32_t tile, int stage) {
        fetch_keys<Tiling>(job, base, stage, found);
        found = find(tile + tile_keys);
    };
    fetch(job.begin, 0);
    stage_queries<Tiling>(job, shared);

    int lane = threadIdx.x % 32;
    int first_index = threadIdx.x / 32 * 16;
    running_softmax softmax(job, first_index);
    float sums[Tiling::value_size / 2] = {};
    for (int32_t tile = job.begin, stage = 0; tile < job.end; tile += tile_keys, stage ^= 1) {
        await_copies<0>();
        __syncthreads();
        if (tile + tile_keys < job.end) {
            fetch(tile + tile_keys, stage ^ 1);
        }
        uint32_t keys = base + Tiling::keys_in(stage);
        float scores[tile_keys / 2] = {};
#pragma unroll
        for (int element = 0; element < Tiling::size; element += 16) {
            uint4 q = load_matrices(base + (first_index + lane % 16) * Tiling::key_row +
                                    (element + lane / 16 * 8) * 2);
#pragma unroll
            for (int key = 0; key < tile_keys; key += 16) {
                uint4 k = load_matrices(keys + (key + lane / 16 * 8 + lane % 8) * Tiling::key_row +
                                        (element + lane / 8 % 2 * 8) * 2);
                multiply_add_at(scores + key / 2, q, k.x, k.y);
                multiply_add_at(scores + key / 2 + 4, q, k.z, k.w);
            }
        }
        softmax.weigh(scores, tile);
        softmax.rescale(sums);
#pragma unroll
        for (int key = 0; key < tile_keys; key += 16) {
            blend<Tiling>(sums, rounded_weights(scores + key / 2),
                          base + Tiling::values_in(stage) + key * Tiling::value_row);
        }
    }
#pragma unroll
    for (int half = 0; half < 2; half++) {
        job.store(sums, softmax.mask.index_of(half), half, blockIdx.y * Tiling::value_size,
                  softmax.final_scale(half));
    }
}

template <int size, int tile_keys, typename Tiling = tiling<size, tile_keys, false>>
constexpr variant variant_of = {prefill_kernel<Tiling>, Tiling::value_size, Tiling::shared_bytes};

const variant variants[] = {variant_of<64, 64>, variant_of<128, 64>, variant_of<256, 32>,
                            variant_of<512, 32>};

} // namespace

bool prefill_fits(const frk_device *device, int32_t head_size) {
    return variants[size_class(head_size)].fits(device);
}

cudaError_t configure_prefill_kernels(const frk_device *device) {
    return configure_variants(device, variants);
}

void launch_prefill(pass &p, const attention_arguments &a, int32_t items) {
    variants[size_class(a.head_size)].launch(p, a, items);
}
