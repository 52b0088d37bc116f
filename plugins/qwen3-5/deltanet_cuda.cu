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

// A channel's filter, with the inputs that it holds. The newest of each is last.
struct filter {
    float weights[WINDOW + 1];
    float inputs[WINDOW];
};

__device__ float input_at(const deltanet *d, int32_t row, int32_t channel) {
    return inputs_of(d, row)[channel];
}

// As it stands before the run's first row, or before one that is at least WINDOW rows later.
__device__ filter start_filter(const deltanet *d, fr_run run, int32_t row, int32_t channel) {
    filter f = {{0}, {0}};
    for (int32_t i = 0; i <= WINDOW; i++) {
        f.weights[i] = weight_at(d, i, channel);
    }
    for (int32_t i = 0; i < WINDOW; i++) {
        if (row > run.first_row) {
            f.inputs[i] = input_at(d, row - WINDOW + i, channel);
        } else if (run.source) {
            f.inputs[i] = run.source[window_index(d, i, channel)];
        }
    }
    return f;
}

__device__ float advance_filter(filter *f, float input) {
    float sum = f->weights[WINDOW] * input;
    for (int32_t i = 0; i < WINDOW; i++) {
        sum += f->weights[i] * f->inputs[i];
        f->inputs[i] = i + 1 < WINDOW ? f->inputs[i + 1] : input;
    }
    return sum * sigmoid(sum);
}

__device__ void save_filter(const deltanet *d, const filter *f, int32_t channel, float *target) {
    for (int32_t i = 0; i < WINDOW; i++) {
        target[window_index(d, i, channel)] = f->inputs[i];
    }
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

// Scanning: a block for each run and strip, which it holds in registers throughout.

// What a strip needs of a record.
template <int key_size>
struct operands {
    float4 q[key_size / 4];
    float4 k[key_size / 4];
    float v[STRIP];
    float scalars[SCALARS];
};

// One thread's share of a strip: some columns, and of their rows every parts-th quad.
template <int key_size>
struct strip_share {
    static constexpr int parts = 8;
    static constexpr int columns = 2;
    static constexpr int quads = key_size / 4 / parts;
    static constexpr int threads = STRIP / columns * parts;
    static constexpr int lanes_apart = 32 / parts; // of the threads that share a column

    struct alignas(columns * sizeof(float)) by_column {
        float of[columns];
    };

    int part = threadIdx.x % 32 / lanes_apart;
    int first_column = (threadIdx.x / 32 * lanes_apart + threadIdx.x % lanes_apart) * columns;
    float4 cells[quads][columns] = {};

    // A strip is stored in the order in which threads hold it.
    __device__ void load(const float *from) {
#pragma unroll
        for (int i = 0; i < quads * columns; i++) {
            cells[i / columns][i % columns] =
                reinterpret_cast<const float4 *>(from)[i * threads + threadIdx.x];
        }
    }

    __device__ void save(float *to) const {
#pragma unroll
        for (int i = 0; i < quads * columns; i++) {
            reinterpret_cast<float4 *>(to)[i * threads + threadIdx.x] =
                cells[i / columns][i % columns];
        }
    }

    __device__ float column_times(int column, const float4 *vector) const {
        float even = 0, odd = 0;
#pragma unroll
        for (int i = 0; i < quads; i++) {
            float4 c = cells[i][column], x = vector[i * parts + part];
            even = fmaf(c.z, x.z, fmaf(c.x, x.x, even));
            odd = fmaf(c.w, x.w, fmaf(c.y, x.y, odd));
        }
        return sum_over_lanes<lanes_apart>(even + odd);
    }

    // Returns o.
    __device__ by_column step(const operands<key_size> &token) {
        float decay = token.scalars[DECAY];
        by_column u = *reinterpret_cast<const by_column *>(token.v + first_column);
        by_column o;
#pragma unroll
        for (int j = 0; j < columns; j++) {
            u.of[j] = token.scalars[STRENGTH] * fmaf(-decay, column_times(j, token.k), u.of[j]);
        }
#pragma unroll
        for (int j = 0; j < columns; j++) {
            o.of[j] = fmaf(token.scalars[Q_DOT_K], u.of[j], decay * column_times(j, token.q));
#pragma unroll
            for (int i = 0; i < quads; i++) {
                float4 &c = cells[i][j], k = token.k[i * parts + part];
                c = {fmaf(k.x, u.of[j], decay * c.x), fmaf(k.y, u.of[j], decay * c.y),
                     fmaf(k.z, u.of[j], decay * c.z), fmaf(k.w, u.of[j], decay * c.w)};
            }
        }
        return o;
    }
};

// Starts copying rows' operands from their records, given where v and the scalars lie in one.
template <int key_size>
__device__ void fetch(operands<key_size> *to, const float *records, int32_t count, int32_t stride,
                      int32_t values, int32_t scalars) {
    constexpr int of_keys = 2 * key_size;
    constexpr int warps = strip_share<key_size>::threads / 32;
    static_assert(SCALARS * sizeof(float) == sizeof(float4));
    for (int32_t row = threadIdx.x / 32; row < count; row += warps) {
#pragma unroll
        for (int first = 0; first <= of_keys + STRIP; first += 4 * 32) {
            int i = first + threadIdx.x % 32 * 4;
            int32_t from = i < of_keys ? i : i < of_keys + STRIP ? values + i - of_keys : scalars;
            if (i <= of_keys + STRIP) {
                __pipeline_memcpy_async(reinterpret_cast<float *>(to + row) + i,
                                        records + row * stride + from, sizeof(float4));
            }
        }
    }
    __pipeline_commit();
}

// The window is the last rows of qkv as they lie. A run's blocks share the copy.
__device__ void save_window(const deltanet &d, int32_t row, float *target) {
    int32_t channels = channel_count(d.sizes);
    const float *from = d.qkv + (size_t)(row + 1 - WINDOW) * channels;
#pragma unroll 1
    for (int32_t i = (blockIdx.z * gridDim.y + blockIdx.y) * blockDim.x + threadIdx.x;
         i < WINDOW * channels; i += gridDim.y * gridDim.z * blockDim.x) {
        target[window_index(&d, 0, i)] = from[i];
    }
}

// As on the CPU, o takes the place of v in the record. Asking for few blocks on a multiprocessor
// lets the compiler spend registers on hiding latency.
template <int key_size>
__global__ __launch_bounds__(strip_share<key_size>::threads,
                             key_size <= 128 ? 3 : 1) void scan_kernel(const deltanet d) {
    constexpr int tile_rows = key_size <= 128 ? 16 : 8;
    constexpr int together = key_size <= 128 ? 8 : 2;
    __shared__ operands<key_size> tiles[2][tile_rows];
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
    strip_share<key_size> strip;
    float *result = records + values + strip.first_column;
    if (run.source) {
        strip.load(run.source + start);
    }
    await_earlier_kernels();

    fetch(tiles[0], records, min(run.row_count, tile_rows), stride, values, scalars);
    for (int32_t done = 0; done < run.row_count; done += tile_rows) {
        int32_t count = min(run.row_count - done, tile_rows);
        const operands<key_size> *tile = tiles[done / tile_rows % 2];
        __pipeline_wait_prior(0);
        __syncthreads();
        fetch(tiles[(done / tile_rows + 1) % 2], records + tile_rows * stride,
              min(run.row_count - done - count, tile_rows), stride, values, scalars);
        // All the threads of a column store its o, since a branch would cost more.
        auto take = [&](int32_t i) {
            auto o = strip.step(tile[i]);
            *reinterpret_cast<decltype(o) *>(result) = o;
            result += stride;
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

// The registers that a strip takes must be known when compiling, so each key size has a kernel.
template <int key_size = STRIP>
void launch_scan(launcher &on, const deltanet &d) {
    if constexpr (key_size < MAX_HEAD_SIZE) {
        if (d.sizes.key_size > key_size) {
            return launch_scan<key_size + STRIP>(on, d);
        }
    }
    dim3 grid(d.run_count, padded(d.sizes.value_size) / STRIP, d.sizes.value_heads);
    on.launch(scan_kernel<key_size>, grid, strip_share<key_size>::threads, d);
}

} // namespace

int32_t deltanet_on_cuda(const deltanet *d, void *stream) {
    deltanet_sizes s = d->sizes;
    // Blocks that start early crowd wherever there is room, which a long scan would pay for.
    launcher on = {stream, d->rows <= piece_rows * d->run_count};
    on.launch(prepare_kernel, dim3((d->rows - 1) / piece_rows + d->run_count, s.key_heads),
              preparing_threads, *d);
    launch_scan(on, *d);
    on.launch(finish_kernel, dim3(d->rows, (s.value_heads - 1) / finishing_warps + 1),
              32 * finishing_warps, *d);
    return on.failure;
}
