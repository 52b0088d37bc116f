// The products with each head's own rows of the expansion: absorbing the queries before attention,
// and expanding the blends after it. Every sum runs through its terms in one order, so a row's bits
// do not depend on how many rows there are.
#include "latent.cuh"

namespace {

constexpr int threads = 128;
constexpr int pass_rows = threads / 32 * 16;
constexpr int32_t few_rows = 256;

// Vectors of one type, such as a head's part of each row.
struct head_vectors {
    view rows;
    int32_t first;
    int32_t size;

    __device__ char *of(int32_t row) const {
        return rows.row(row) + first * frk_type_size(rows.type);
    }
};

struct head_product {
    head_vectors in, out;
    const char *weights; // rows of latent_size
};

template <bool absorbs>
__device__ head_product product_of(const latent_arguments &a, int32_t head) {
    size_t row_bytes = (size_t)a.heads * a.entry_size * frk_type_size(a.vector_type);
    head_vectors latents = {
        {a.vectors, row_bytes, nullptr, 0, a.vector_type}, head * a.entry_size, a.latent_size};
    size_t first_row = (size_t)head * (a.key_size + a.value_size) + (absorbs ? 0 : a.key_size);
    const char *weights = static_cast<const char *>(a.expansion.data) +
                          first_row * a.latent_size * frk_type_size(a.expansion.type);
    if (absorbs) {
        return {
            {a.queries, head * (a.key_size + a.rotation.head_size), a.key_size}, latents, weights};
    }
    return {latents, {a.out, head * a.value_size, a.value_size}, weights};
}

// The rotary part follows the other, in a query and in its absorbed form.
__device__ void turn_pair(const latent_arguments &a, const head_product &product, int32_t row,
                          int32_t pair) {
    const frk_rope &rope = a.rotation.rope;
    int32_t one = rope.interleaved ? 2 * pair : pair;
    int32_t other = one + (rope.interleaved ? 1 : rope.pairs);
    float x = frk_load(product.in.of(row), a.queries.type, a.key_size + one);
    float y = frk_load(product.in.of(row), a.queries.type, a.key_size + other);
    a.rotation.turn(x, y, a.rotation.positions[row], rope.frequencies[pair]);
    frk_store(product.out.of(row), a.vector_type, a.latent_size + one, x);
    frk_store(product.out.of(row), a.vector_type, a.latent_size + other, y);
}

// In float32, for any types. A block takes one head of one row.
__global__
__launch_bounds__(threads) void general_absorb_kernel(const __grid_constant__ latent_arguments a) {
    static_assert(4 * threads >= FRK_MAX_HEAD_SIZE);
    let_next_kernel_start();
    wait_for_earlier_kernels();
    head_product product = product_of<true>(a, blockIdx.y);
    const char *query = product.in.of(blockIdx.x);
    int32_t first = 4 * threadIdx.x;
    int32_t left = a.latent_size - first;
    float4 sum = {};
#pragma unroll 4
    for (int32_t i = 0; i < a.key_size; i++) {
        sum = sum + load_four(product.weights, a.expansion.type, i * a.latent_size + first, left) *
                        frk_load(query, a.queries.type, i);
    }
    store_four(product.out.of(blockIdx.x), a.vector_type, first, left, sum);
    if ((int32_t)threadIdx.x < a.rotation.rope.pairs) {
        turn_pair(a, product, blockIdx.x, threadIdx.x);
    }
}

__global__
__launch_bounds__(threads) void general_expand_kernel(const __grid_constant__ latent_arguments a) {
    let_next_kernel_start();
    wait_for_earlier_kernels();
    head_product product = product_of<false>(a, blockIdx.y);
    const char *blend = product.in.of(blockIdx.x);
    for (int32_t feature = threadIdx.x / 32; feature < a.value_size; feature += threads / 32) {
        float4 sum = {};
        for (int32_t i = threadIdx.x % 32 * 4; i < a.latent_size; i += 128) {
            sum =
                sum + load_four(product.weights, a.expansion.type, feature * a.latent_size + i, 4) *
                          load_four(blend, a.vector_type, i, 4);
        }
        float total = warp_reduce(sum.x + sum.y + sum.z + sum.w, add());
        if (threadIdx.x % 32 == 0) {
            frk_store(product.out.of(blockIdx.x), a.out.type, feature, total);
        }
    }
}

// A block's part of the expansion in shared memory. Absorbing sums down its columns, and expanding
// along its rows. Rows are padded by 16 bytes, which spreads eight of them over all the banks.
template <bool absorbs, int features>
struct weight_slice {
    static constexpr int most_depth = absorbs ? FRK_MAX_EXPANDED_SIZE : FRK_MAX_HEAD_SIZE;
    static constexpr int rows = absorbs ? most_depth : features;
    static constexpr int columns = absorbs ? features : most_depth;
    static constexpr int row_bytes = columns * 2 + 16;
    static constexpr int bytes = rows * row_bytes;

    uint32_t base;

    // Zeroes stand in for what lies past the head's matrix.
    __device__ void fetch(const head_product &product, int32_t first_feature) const {
        int32_t height = absorbs ? product.in.size : product.out.size;
        int32_t width = absorbs ? product.out.size : product.in.size;
        int32_t used_rows = absorbs ? divide_up(height, 16) * 16 : rows;
        for (int i = threadIdx.x; i < used_rows * (columns / 8); i += threads) {
            int32_t row = i / (columns / 8) + (absorbs ? 0 : first_feature);
            int32_t column = i % (columns / 8) * 8 + (absorbs ? first_feature : 0);
            copy_async(base + i / (columns / 8) * row_bytes + i % (columns / 8) * 16,
                       product.weights +
                           (min(row, height - 1) * width + min(column, width - 8)) * 2,
                       row < height && column < width);
        }
        commit_copies();
    }

    // The right operands for 16 terms of two runs of 8 features.
    __device__ uint4 operands(int term, int feature) const {
        int lane = threadIdx.x % 32;
        return absorbs ? load_matrices_transposed(base + (term + lane % 16) * row_bytes +
                                                  (feature + lane / 16 * 8) * 2)
                       : load_matrices(base + (feature + lane / 16 * 8 + lane % 8) * row_bytes +
                                       (term + lane / 8 % 2 * 8) * 2);
    }
};

// A warp's left operands for 16 rows, in one trip to memory if they are aligned bfloat16.
template <int steps, typename LoadPair>
__device__ void load_inputs(uint4 (&inputs)[steps], int32_t depth, LoadPair load_pair) {
#pragma unroll
    for (int step = 0; step < steps; step++) {
        auto pair = [&](int half, int term) {
            return term < depth ? load_pair(half, term + threadIdx.x % 4 * 2) : 0;
        };
        inputs[step] = {pair(0, 16 * step), pair(1, 16 * step), pair(0, 16 * step + 8),
                        pair(1, 16 * step + 8)};
    }
}

__device__ __noinline__ uint32_t load_any_pair(const char *vector, fr_dtype type, int32_t first) {
    return pack_bfloat16(frk_load(vector, type, first), frk_load(vector, type, first + 1));
}

// A block takes some features of one head for `block_rows` rows, 16 at a time to a warp.
template <bool absorbs, int features, bool aligned>
__global__
__launch_bounds__(threads) void head_product_kernel(const __grid_constant__ latent_arguments a,
                                                    int32_t block_rows) {
    using slice = weight_slice<absorbs, features>;
    constexpr int steps = slice::most_depth / 16;
    extern __shared__ __align__(128) char shared[];
    let_next_kernel_start();
    head_product product = product_of<absorbs>(a, blockIdx.y);
    int32_t first_feature = blockIdx.x * features;
    slice weights = {shared_address(shared)};
    weights.fetch(product, first_feature);
    await_copies<0>();
    __syncthreads();
    wait_for_earlier_kernels();

    int32_t first_row = blockIdx.z * block_rows;
    int32_t end = min(first_row + block_rows, a.rows);
    int lane = threadIdx.x % 32;
    for (int32_t top = first_row + threadIdx.x / 32 * 16; top < end; top += pass_rows) {
        int32_t rows[2] = {top + lane / 4, top + lane / 4 + 8};
        const char *from[2] = {product.in.of(min(rows[0], end - 1)),
                               product.in.of(min(rows[1], end - 1))};
        uint4 inputs[steps];
        load_inputs(inputs, product.in.size, [&](int half, int32_t first) {
            return aligned ? *reinterpret_cast<const uint32_t *>(from[half] + first * 2)
                           : load_any_pair(from[half], product.in.rows.type, first);
        });
        float sums[features / 8][4] = {};
#pragma unroll
        for (int step = 0; step < steps; step++) {
#pragma unroll
            for (int i = 0; 16 * step < product.in.size && i < features / 8; i += 2) {
                uint4 w = weights.operands(16 * step, 8 * i);
                multiply_add(sums[i], inputs[step], w.x, w.y);
                multiply_add(sums[i + 1], inputs[step], w.z, w.w);
            }
        }
#pragma unroll
        for (int half = 0; half < 2; half++) {
            char *to = product.out.of(min(rows[half], end - 1));
#pragma unroll
            for (int i = 0; i < features / 8; i++) {
                int32_t feature = first_feature + 8 * i + lane % 4 * 2;
                if (rows[half] >= end || feature >= product.out.size) {
                    continue;
                }
                if (aligned) {
                    *reinterpret_cast<uint32_t *>(to + feature * 2) =
                        pack_bfloat16(sums[i][2 * half], sums[i][2 * half + 1]);
                } else {
                    frk_store(to, product.out.rows.type, feature, sums[i][2 * half]);
                    frk_store(to, product.out.rows.type, feature + 1, sums[i][2 * half + 1]);
                }
            }
        }
    }
    // From the last thread down, since with few rows the last warps have had nothing to do.
    int32_t pairs = a.rotation.rope.pairs;
    for (int32_t i = (threads - 1 - threadIdx.x) / 32 * 32 * gridDim.x + blockIdx.x * 32 + lane;
         absorbs && i < (end - first_row) * pairs; i += gridDim.x * threads) {
        turn_pair(a, product, first_row + i / pairs, i % pairs);
    }
}

struct variant {
    void (*kernel)(latent_arguments, int32_t);
    int features;
    size_t shared_bytes;
};

template <bool absorbs, int features, bool aligned>
constexpr variant make_variant() {
    return {head_product_kernel<absorbs, features, aligned>, features,
            weight_slice<absorbs, features>::bytes};
}

enum { ANY_VIEW, FEW_ROWS, MANY_ROWS };

// Narrow slices spread the weights over more multiprocessors; wide ones read the inputs less often.
const variant variants[2][3] = {{make_variant<false, 16, false>(), make_variant<false, 16, true>(),
                                 make_variant<false, 64, true>()},
                                {make_variant<true, 64, false>(), make_variant<true, 64, true>(),
                                 make_variant<true, 64, true>()}};

void launch_product(pass &p, const latent_arguments &a, bool absorbs) {
    if (a.vector_type != FR_BFLOAT16 || a.expansion.type != FR_BFLOAT16 ||
        !starts_on_16_bytes(a.expansion.data)) {
        p.launch(absorbs ? general_absorb_kernel : general_expand_kernel, dim3(a.rows, a.heads),
                 threads, 0, a);
        return;
    }
    const view &outer = absorbs ? a.queries : a.out;
    bool aligned =
        outer.type == FR_BFLOAT16 && starts_on_16_bytes(outer.data) && outer.stride % 16 == 0;
    bool few = a.rows <= few_rows;
    const variant &chosen = variants[absorbs][!aligned ? ANY_VIEW : few ? FEW_ROWS : MANY_ROWS];
    int32_t block_rows = few ? pass_rows : 2 * pass_rows;
    dim3 grid(divide_up(absorbs ? a.latent_size : a.value_size, chosen.features), a.heads,
              divide_up(a.rows, block_rows));
    p.launch(chosen.kernel, grid, threads, chosen.shared_bytes, a, block_rows);
}

} // namespace

cudaError_t configure_latent_products() {
    cudaError_t result = cudaSuccess;
    for (const auto &of_product : variants) {
        for (const variant &each : of_product) {
            result = result == cudaSuccess ? allow_shared(each.kernel, each.shared_bytes) : result;
        }
    }
    return result;
}

void launch_absorb(pass &p, const latent_arguments &a) { launch_product(p, a, true); }

void launch_expand(pass &p, const latent_arguments &a) { launch_product(p, a, false); }
