// DeltaNet on CUDA, a kernel for each stage. Grids depend on the counts of rows and runs alone, and
// blocks find their work in the runs on the device, so one captured graph serves any such step.
#include "deltanet.h"
#include "launch.cuh"

#include <cuda_pipeline.h>

namespace {

constexpr unsigned whole_warp = ~0U;

// Among the lanes whose numbers are equal modulo `apart`.
template <int apart = 1>
__device__ float sum_over_lanes(float x) {
#pragma unroll
    for (int distance = apart; distance < 32; distance *= 2) {
        x += __shfl_xor_sync(whole_warp, x, distance);
    }
    return x;
}

// Preparing: a block for each key head and piece of a run.

constexpr int piece_rows = 16;
constexpr int preparing_threads = 512;
static_assert(piece_rows >= WINDOW && preparing_threads == 32 * piece_rows);

struct piece {
    fr_run run;
    int32_t first_row, row_count;
};

// Run r's pieces are numbered from first_row / piece_rows + r, which gives no two the same number.
__device__ piece find_piece(const deltanet &d, int32_t number) {
    __shared__ piece found;
    if (threadIdx.x == 0) {
        found.row_count = 0;
    }
    __syncthreads();
    for (int32_t r = threadIdx.x; r < d.run_count; r += preparing_threads) {
        fr_run run = d.runs[r];
        int32_t skipped = (number - run.first_row / piece_rows - r) * piece_rows;
        if (skipped >= 0 && skipped < run.row_count) {
            found = {run, run.first_row + skipped, min(run.row_count - skipped, piece_rows)};
        }
    }
    __syncthreads();
    return found;
}

// Only a run's first piece reads the source's window, so only that may overwrite it here. The scan
// saves the windows of later rows.
__device__ void convolve(const deltanet &d, const piece &p, int32_t channel, float *to,
                         int32_t stride) {
    float inputs[piece_rows];
#pragma unroll
    for (int i = 0; i < piece_rows; i++) {
        inputs[i] = i < p.row_count ? input_at(&d, p.first_row + i, channel) : 0;
    }
    filter f = start_filter(&d, p.run, p.first_row, channel);
#pragma unroll
    for (int i = 0; i < piece_rows && i < p.row_count; i++) {
        float *target = p.first_row == p.run.first_row ? d.targets[p.first_row + i] : nullptr;
        to[i * stride] = advance_filter(&f, inputs[i]);
        if (target) {
            save_filter(&d, &f, channel, target);
        }
    }
}

// By one warp, from q and k as the convolution left them.
__device__ void complete_record(const deltanet &d, int32_t key_head, int32_t row, const float *q) {
    deltanet_sizes s = d.sizes;
    int lane = threadIdx.x % 32;
    int32_t size = padded(s.key_size);
    const float *k = q + size;
    float qq = 0, kk = 0, qk = 0;
    for (int32_t i = lane; i < size; i += 32) {
        qq = fmaf(q[i], q[i], qq);
        kk = fmaf(k[i], k[i], kk);
        qk = fmaf(q[i], k[i], qk);
    }
    float of_q = query_scale(s, sum_over_lanes(qq));
    float of_k = key_scale(sum_over_lanes(kk));
    float q_dot_k = sum_over_lanes(qk) * of_q * of_k;
    float *record = record_of(&d, key_head, row);
    for (int32_t i = lane; i < size; i += 32) {
        record[i] = q[i] * of_q;
        record[size + i] = k[i] * of_k;
    }
    for (int32_t member = lane; member < group_size(s); member += 32) {
        float *scalars = record + scalars_start(s, member);
        write_scalars(&d, row, key_head * group_size(s) + member, scalars);
        scalars[Q_DOT_K] = q_dot_k;
    }
}

__global__ __launch_bounds__(preparing_threads, 2) void prepare_kernel(const deltanet d) {
    __shared__ float queries_and_keys[piece_rows][2 * MAX_HEAD_SIZE];
    int32_t key_head = blockIdx.y;
    piece p = find_piece(d, blockIdx.x);
    if (p.row_count == 0) {
        return;
    }
    await_earlier_kernels();
    for (int32_t e = threadIdx.x; e < scalars_start(d.sizes, 0); e += preparing_threads) {
        bool is_value = e >= values_start(d.sizes, 0);
        float *to = (is_value ? record_of(&d, key_head, p.first_row) : queries_and_keys[0]) + e;
        int32_t stride = is_value ? record_floats(d.sizes) : 2 * MAX_HEAD_SIZE;
        int32_t channel = channel_of(d.sizes, key_head, e);
        if (channel >= 0) {
            convolve(d, p, channel, to, stride);
        }
        for (int i = 0; channel < 0 && i < p.row_count; i++) {
            to[i * stride] = 0;
        }
    }
    __syncthreads();
    if (int i = threadIdx.x / 32; i < p.row_count) {
        complete_record(d, key_head, p.first_row + i, queries_and_keys[i]);
    }
}

// Scanning: a block for each run and strip, which it holds in registers throughout. A thread has
// two columns, and every eighth quad of their rows.

constexpr int scanning_threads = 128;
constexpr int parts = 8;
constexpr int lanes_apart = 32 / parts; // of the threads that share a column
static_assert(scanning_threads / parts * 2 == STRIP && 4 * parts == STRIP && SCALARS == 4);

// What a strip needs of a record.
template <int quads>
struct operands {
    float4 q[quads][parts];
    float4 k[quads][parts];
    float2 v[STRIP / 2];
    float scalars[SCALARS];
};

__device__ void add_products(float2 &sums, float4 a, float4 b) {
    sums = {fmaf(a.z, b.z, fmaf(a.x, b.x, sums.x)), fmaf(a.w, b.w, fmaf(a.y, b.y, sums.y))};
}

template <int quads>
struct strip_share {
    int part = threadIdx.x % 32 / lanes_apart;
    int pair = threadIdx.x / 32 * lanes_apart + threadIdx.x % lanes_apart;
    float4 cells[2][quads] = {};

    // A strip is stored in the order in which threads hold it.
    __device__ void load(const float *from) {
#pragma unroll
        for (int i = 0; i < 2 * quads; i++) {
            cells[i / quads][i % quads] =
                reinterpret_cast<const float4 *>(from)[i * scanning_threads + threadIdx.x];
        }
    }

    __device__ void save(float *to) const {
#pragma unroll
        for (int i = 0; i < 2 * quads; i++) {
            reinterpret_cast<float4 *>(to)[i * scanning_threads + threadIdx.x] =
                cells[i / quads][i % quads];
        }
    }

    __device__ float2 times(const float4 (&vector)[quads][parts]) const {
        float2 sums[2] = {};
#pragma unroll
        for (int i = 0; i < quads; i++) {
            add_products(sums[0], cells[0][i], vector[i][part]);
            add_products(sums[1], cells[1][i], vector[i][part]);
        }
        return {sum_over_lanes<lanes_apart>(sums[0].x + sums[0].y),
                sum_over_lanes<lanes_apart>(sums[1].x + sums[1].y)};
    }

    // Returns o.
    __device__ float2 step(const operands<quads> &token) {
        float decay = token.scalars[DECAY];
        float2 with_k = times(token.k);
        float2 with_q = times(token.q);
        float u[2] = {token.scalars[STRENGTH] * fmaf(-decay, with_k.x, token.v[pair].x),
                      token.scalars[STRENGTH] * fmaf(-decay, with_k.y, token.v[pair].y)};
#pragma unroll
        for (int i = 0; i < 2 * quads; i++) {
            float4 k = token.k[i / 2][part];
            float4 &c = cells[i % 2][i / 2];
            c = {fmaf(k.x, u[i % 2], decay * c.x), fmaf(k.y, u[i % 2], decay * c.y),
                 fmaf(k.z, u[i % 2], decay * c.z), fmaf(k.w, u[i % 2], decay * c.w)};
        }
        return {fmaf(token.scalars[Q_DOT_K], u[0], decay * with_q.x),
                fmaf(token.scalars[Q_DOT_K], u[1], decay * with_q.y)};
    }
};

// Starts copying rows' operands from their records, given where v and the scalars lie in one.
template <int quads>
__device__ void fetch(operands<quads> *to, const float *records, int32_t count, int32_t stride,
                      int32_t values, int32_t scalars) {
    constexpr int of_keys = 2 * quads * STRIP;
    for (int i = 4 * threadIdx.x; i <= of_keys + STRIP; i += 4 * scanning_threads) {
        int32_t from = i < of_keys ? i : i < of_keys + STRIP ? values + i - of_keys : scalars;
        for (int32_t row = 0; row < count; row++) {
            __pipeline_memcpy_async(reinterpret_cast<float *>(to + row) + i,
                                    records + row * stride + from, sizeof(float4));
        }
    }
    __pipeline_commit();
}

// The window is the last rows of qkv as they lie. A run's blocks share the copy.
__device__ void save_window(const deltanet &d, int32_t row, float *target) {
    int32_t channels = channel_count(d.sizes);
    const float *from = d.qkv + (size_t)(row + 1 - WINDOW) * channels;
#pragma unroll 1
    for (int32_t i = (blockIdx.z * gridDim.y + blockIdx.y) * scanning_threads + threadIdx.x;
         i < WINDOW * channels; i += gridDim.y * gridDim.z * scanning_threads) {
        target[window_index(&d, 0, i)] = from[i];
    }
}

// As on the CPU, o takes the place of v in the record.
template <int quads>
__global__ __launch_bounds__(scanning_threads) void scan_kernel(const deltanet d) {
    constexpr int tile_rows = quads <= 4 ? 16 : 8;
    constexpr int together = 4;
    __shared__ operands<quads> tiles[2][tile_rows];
    fr_run run = d.runs[blockIdx.x];
    if (run.row_count == 0) {
        return;
    }
    deltanet_sizes s = d.sizes;
    int32_t value_head = blockIdx.z;
    int32_t start = d.state_offset + strip_start(s, value_head, blockIdx.y * STRIP);
    int32_t stride = record_floats(s);
    int32_t values = values_start(s, value_head % group_size(s)) + blockIdx.y * STRIP;
    int32_t scalars = scalars_start(s, value_head % group_size(s));
    float *records = record_of(&d, value_head / group_size(s), run.first_row);
    strip_share<quads> strip;
    if (run.source) {
        strip.load(run.source + start);
    }
    await_earlier_kernels();

    fetch(tiles[0], records, min(run.row_count, tile_rows), stride, values, scalars);
    for (int32_t done = 0; done < run.row_count; done += tile_rows) {
        int32_t count = min(run.row_count - done, tile_rows);
        const operands<quads> *tile = tiles[done / tile_rows % 2];
        __pipeline_wait_prior(0);
        __syncthreads();
        fetch(tiles[(done / tile_rows + 1) % 2], records + tile_rows * stride,
              min(run.row_count - done - count, tile_rows), stride, values, scalars);
        auto take = [&](int32_t i) {
            float2 o = strip.step(tile[i]);
            if (strip.part == 0) {
                reinterpret_cast<float2 *>(records + i * stride + values)[strip.pair] = o;
            }
        };
        // With no branch between them, one row's loads and shuffles overlap another's arithmetic.
        if (count == tile_rows &&
            !__any_sync(whole_warp, tile[threadIdx.x % tile_rows].scalars[HAS_TARGET] != 0)) {
#pragma unroll together
            for (int32_t i = 0; i < tile_rows; i++) {
                take(i);
            }
        } else {
#pragma unroll 1
            for (int32_t i = 0; i < count; i++) {
                float *target = d.targets[run.first_row + done + i];
                take(i);
                if (target) {
                    strip.save(target + start);
                }
                if (target && done + i >= piece_rows) {
                    save_window(d, run.first_row + done + i, target);
                }
            }
        }
        records += tile_rows * stride;
    }
}

// Finishing: a warp for each row and value head. What it makes of padding rows is never used.

constexpr int finishing_warps = 8;

__global__ __launch_bounds__(32 * finishing_warps) void finish_kernel(const deltanet d) {
    constexpr int most = MAX_HEAD_SIZE / 32;
    deltanet_sizes s = d.sizes;
    int32_t head = blockIdx.y * finishing_warps + threadIdx.x / 32;
    int lane = threadIdx.x % 32;
    await_earlier_kernels();
    if (head >= s.value_heads) {
        return;
    }
    const float *from =
        record_of(&d, head / group_size(s), blockIdx.x) + values_start(s, head % group_size(s));
    size_t start = head_start(s, blockIdx.x, head);
    float o[most] = {}, z[most] = {}, gain[most] = {};
#pragma unroll
    for (int j = 0; j < most; j++) {
        if (int i = 32 * j + lane; i < s.value_size) {
            o[j] = from[i];
            z[j] = d.z[start + i];
            gain[j] = d.gain[i];
        }
    }
    float squares = 0;
    for (float each : o) {
        squares = fmaf(each, each, squares);
    }
    float scale = rsqrtf(sum_over_lanes(squares) / s.value_size + d.epsilon);
#pragma unroll
    for (int j = 0; j < most; j++) {
        if (int i = 32 * j + lane; i < s.value_size) {
            d.out[start + i] = o[j] * scale * gain[j] * (z[j] * sigmoid(z[j]));
        }
    }
}

} // namespace

int32_t deltanet_on_cuda(const deltanet *d, void *stream) {
    static void (*const scan_kernels[MAX_HEAD_SIZE / STRIP])(deltanet) = {
        scan_kernel<1>, scan_kernel<2>, scan_kernel<3>, scan_kernel<4>,
        scan_kernel<5>, scan_kernel<6>, scan_kernel<7>, scan_kernel<8>};
    deltanet_sizes s = d->sizes;
    // Blocks that start early crowd wherever there is room, which a long scan would pay for.
    launcher on = {stream, d->rows <= piece_rows * d->run_count};
    on.launch(prepare_kernel, dim3((d->rows - 1) / piece_rows + d->run_count, s.key_heads),
              preparing_threads, *d);
    on.launch(scan_kernels[padded(s.key_size) / STRIP - 1],
              dim3(d->run_count, padded(s.value_size) / STRIP, s.value_heads), scanning_threads,
              *d);
    on.launch(finish_kernel, dim3(d->rows, (s.value_heads - 1) / finishing_warps + 1),
              32 * finishing_warps, *d);
    return on.failure;
}
