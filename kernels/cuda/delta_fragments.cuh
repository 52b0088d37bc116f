// The second half of a delta in the tensor-core product, where it goes into the warps' own sums.
//
// The blocks that share a tile of features share out the adapters too, so that no one of them has
// to read all the `up` matrices at the end. In exact mode one takes them all: a row's delta must
// then join the same partial sum in every batch.
#ifndef FERRULE_CUDA_DELTA_FRAGMENTS_CUH
#define FERRULE_CUDA_DELTA_FRAGMENTS_CUH

#include "delta_up.cuh"

// The part of an frk_delta that this half needs, in its layout.
struct up_entry {
    const void *data;
    int32_t rank, stride;
    fr_dtype down_type, type;
};
static_assert(offsetof(frk_delta, up_type) - offsetof(frk_delta, up) == offsetof(up_entry, type));

// The adapters of one window of rows, in shared memory.
struct window_adapters {
    up_entry ups[delta_window][FRK_MAX_SEGMENTS];
    uint8_t of_row[delta_window];
    int32_t count;
    int32_t job_count;
};

struct requested_adapter {
    const frk_delta *deltas;
    uint8_t of_row;
};

__device__ inline requested_adapter adapter_to_request(const delta_arguments &d,
                                                       int32_t first_row) {
    int32_t index = first_row + threadIdx.x % delta_window;
    return {d.adapters[index], d.adapter_of_row[index]};
}

// The entries travel with the thread's next group of copies.
__device__ inline void request_adapters(const delta_arguments &d, requested_adapter mine,
                                        int32_t jobs, window_adapters &window) {
    int32_t index = threadIdx.x % delta_window;
    int32_t segment = threadIdx.x / delta_window;
    const frk_delta *deltas = mine.deltas;
    if (segment == FRK_MAX_SEGMENTS) {
        window.of_row[index] = mine.of_row;
    }
    if (deltas && segment < d.segment_count && d.sites[segment] == 0) {
        window.ups[index][segment].rank = 0;
    } else if (deltas && segment < d.segment_count) {
        char *to = reinterpret_cast<char *>(&window.ups[index][segment]);
        const char *from = reinterpret_cast<const char *>(&deltas[d.sites[segment]].up);
#pragma unroll
        for (size_t at = 0; at < sizeof(up_entry); at += 8) {
            copy_eight_async(to + at, from + at);
        }
    }
    if (threadIdx.x == 0) {
        window.job_count = jobs;
    }
    int32_t count = __syncthreads_count(deltas && segment == 0);
    if (threadIdx.x == 0) {
        window.count = count;
    }
}

// Up to eight elements; a count below one is none.
struct chunk_source {
    size_t first;
    int32_t count;
};

// Chunks of bfloat16, filled up with zeroes. Unless they are `whole`, any type and alignment will
// do.
template <int n, typename Locate>
__device__ void load_chunks(uint4 (&chunks)[n], const void *data, fr_dtype type, bool whole,
                            Locate locate) {
    if (whole) {
#pragma unroll
        for (int i = 0; i < n; i++) {
            chunk_source from = locate(i);
            chunks[i] =
                load_chunk(static_cast<const uint16_t *>(data) + from.first, from.count > 0);
        }
        return;
    }
#pragma unroll 1
    for (int i = 0; i < n; i++) {
        chunk_source from = locate(i);
        uint4 words = {};
#pragma unroll 1
        for (int e = 7; e >= 0; e--) {
            float value = e < from.count ? frk_load(data, type, from.first + e) : 0;
            words = {words.x << 16 | pack_bfloat16(value, 0), __funnelshift_l(words.x, words.y, 16),
                     __funnelshift_l(words.y, words.z, 16), __funnelshift_l(words.z, words.w, 16)};
        }
        // An index that varies would move the array out of the registers.
#pragma unroll
        for (int j = 0; j < n; j++) {
            chunks[j] = j + 1 < n ? chunks[(j + 1) % n] : words;
        }
    }
}

// One warp's 32 features, from `place` on, by the rows of a window.
template <int row_groups>
struct up_fragments {
    const delta_arguments &d;
    const window_adapters &window;
    int32_t first_row;
    feature_place place;

    // The sums are laid out as multiply_add leaves them, with features down and rows across.
    __device__ void add_share(float (&sums)[2][row_groups][4], int32_t worker,
                              int32_t workers) const {
        bool awaited = false;
        int32_t first = d.exact && worker > 0 ? window.count : worker;
#pragma unroll 1
        for (int32_t adapter = first; adapter < window.count; adapter += d.exact ? 1 : workers) {
            up_entry up = window.ups[adapter][place.segment];
#pragma unroll 1
            for (int32_t rank = 0; rank < up.rank; rank += 32) {
                add_ranks(sums, adapter, up, rank + threadIdx.x % 4 * 8, awaited);
                awaited = true;
            }
        }
    }

  private:
    __device__ void add_ranks(float (&sums)[2][row_groups][4], int32_t adapter, const up_entry &up,
                              int32_t column, bool awaited) const {
        int g = threadIdx.x % 32 / 4;
        int t = threadIdx.x % 4;
        bool in_chunks =
            up.type == FR_BFLOAT16 && (up.rank | up.stride) % 8 == 0 && is_aligned(up.data, 16);
        uint4 weights[4] = {};
        load_chunks(weights, up.data, up.type, in_chunks, [&](int i) {
            int32_t feature = place.feature + 8 * i + g;
            return chunk_source{(size_t)feature * up.stride + column,
                                feature < d.outputs[place.segment] ? up.rank - column : 0};
        });
        if (!awaited) {
            d.await_jobs(window.job_count);
        }
        constexpr int together = row_groups < 4 ? row_groups : 4;
#pragma unroll
        for (int first = 0; first < row_groups; first += together) {
            uint4 lowered[together] = {};
            load_chunks(lowered, d.lowered, FR_BFLOAT16, up.rank % 8 == 0, [&](int i) {
                int32_t r = (first + i) * 8 + g;
                return chunk_source{d.lowered_start(first_row + r, place.segment) + column,
                                    window.of_row[r] == adapter ? up.rank - column : 0};
            });
#pragma unroll
            for (int i = 0; i < 2 * together; i++) {
                int group = first + i / 2;
                float products[4] = {};
                multiply_chunks(products, weights[i % 2 * 2], weights[i % 2 * 2 + 1],
                                lowered[i / 2]);
                // Not even a NaN among the weights may reach another adapter's rows.
#pragma unroll
                for (int j = 0; j < 4; j++) {
                    if (window.of_row[group * 8 + 2 * t + j % 2] == adapter) {
                        sums[i % 2][group][j] += products[j];
                    }
                }
            }
        }
    }
};

#endif
