// Sampling, by one block for each row. The settings are read from the host's memory and the results
// written to it, so a step needs no copies. Nothing is sorted: the cuts are found by radix
// selection over integer weights, whose sums do not depend on the order of the atomics.
#include "pass.cuh"
#include "sampling.h"

namespace {

constexpr int threads = 1024;
using candidate = unsigned long long;

// Orders as the floats do, with every NaN at the top.
__device__ uint32_t order_of(float x) {
    uint32_t bits = __float_as_uint(x + 0.0F);
    return isnan(x) ? UINT32_MAX : bits & 0x80000000 ? ~bits : bits | 0x80000000;
}

// Larger for a higher value, and then for a lower token.
__device__ candidate make_candidate(float x, int32_t token) {
    return (candidate)order_of(x) << 32 | ~(uint32_t)token;
}

__device__ int32_t token_of(candidate c) { return (int32_t) ~(uint32_t)c; }

struct logit_row {
    const float *values;
    int32_t count;

    template <typename Visit>
    __device__ void for_each(Visit visit) const {
        int32_t quads = is_aligned(values, 16) ? count / 4 : 0;
#pragma unroll 4
        for (int32_t i = threadIdx.x; i < quads; i += threads) {
            float4 x = reinterpret_cast<const float4 *>(values)[i];
            visit(x.x, 4 * i);
            visit(x.y, 4 * i + 1);
            visit(x.z, 4 * i + 2);
            visit(x.w, 4 * i + 3);
        }
        for (int32_t i = 4 * quads + threadIdx.x; i < count; i += threads) {
            visit(values[i], i);
        }
    }

    // The largest of rate(value, token).
    template <typename Rate>
    __device__ candidate best(Rate rate) const {
        candidate top = 0;
        for_each([&](float x, int32_t token) { top = max(top, rate(x, token)); });
        return block_reduce<threads>(top, larger());
    }

    __device__ int32_t likeliest() const {
        return token_of(best([](float x, int32_t token) { return make_candidate(x, token); }));
    }

    // In fixed point, so that it does not depend on how the row is aligned.
    template <typename Weigh>
    __device__ float total(Weigh weigh) const {
        unsigned long long sum = 0;
        for_each([&](float x, int32_t) { sum += __float2ull_rn(weigh(x) * 0x1p38F); });
        return (float)block_reduce<threads>(sum, add()) * 0x1p-38F;
    }
};

// The highest order at or above which the weights reach the target, or 0 if they never do.
template <typename Weigh>
__device__ uint32_t find_cut(const logit_row &row, uint32_t target, Weigh weigh) {
    constexpr int bins = 2 * threads;
    __shared__ uint32_t histogram[bins];
    __shared__ uint32_t warp_totals[threads / 32];
    __shared__ uint32_t found_bin;
    __shared__ uint32_t still_needed;
    uint32_t cut = 0;
    for (int settled = 0; settled < 32; settled += 11) {
        int shift = max(21 - settled, 0);
        uint32_t known = settled ? UINT32_MAX << (32 - settled) : 0;
        __syncthreads();
        histogram[threadIdx.x] = histogram[threads + threadIdx.x] = 0;
        if (threadIdx.x == 0) {
            still_needed = 0;
        }
        __syncthreads();
        row.for_each([&](float x, int32_t) {
            uint32_t order = order_of(x);
            uint32_t weight = (order & known) == cut ? weigh(x) : 0;
            if (weight) {
                atomicAdd(&histogram[(order & ~known) >> shift], weight);
            }
        });
        __syncthreads();

        // Each thread has two bins, from the top down; `above` becomes the weight before them.
        int bin = bins - 1 - 2 * threadIdx.x;
        uint32_t mine = histogram[bin] + histogram[bin - 1];
        uint32_t above = mine;
        for (int distance = 1; distance < 32; distance *= 2) {
            uint32_t earlier = __shfl_up_sync(whole_warp, above, distance);
            above += threadIdx.x % 32 >= distance ? earlier : 0;
        }
        if (threadIdx.x % 32 == 31) {
            warp_totals[threadIdx.x / 32] = above;
        }
        __syncthreads();
        above -= mine;
        for (int warp = 0; warp < threadIdx.x / 32; warp++) {
            above += warp_totals[warp];
        }
        if (above < target && above + mine >= target) {
            bool in_first = above + histogram[bin] >= target;
            found_bin = in_first ? bin : bin - 1;
            still_needed = target - above - (in_first ? 0 : histogram[bin]);
        }
        __syncthreads();
        target = still_needed;
        if (target == 0) {
            return 0;
        }
        cut |= found_bin << shift;
    }
    return cut;
}

__device__ int32_t draw(const logit_row &row, float highest, const frk_sample_row &settings) {
    auto score = [&](float x) { return (x - highest) / settings.temperature; };
    float least = fmaxf(FRK_HOPELESS_SCORE, logf(settings.min_p));
    uint32_t cut = 0;
    if (settings.top_k > 0) {
        cut = find_cut(row, settings.top_k,
                       [&](float x) { return score(x) >= FRK_HOPELESS_SCORE ? 1U : 0U; });
    }
    if (settings.top_p < 1) {
        auto mass = [&](float x) {
            bool counts = order_of(x) >= cut && (!settings.min_p_first || score(x) >= least);
            return counts ? expf(score(x)) : 0;
        };
        float unit = 0x1p31F / row.total(mass);
        cut = max(cut, find_cut(row, max(1U, __float2uint_ru(settings.top_p * 0x1p31F)),
                                [&](float x) { return __float2uint_rn(mass(x) * unit); }));
    }
    uint64_t key = frk_noise_key(settings.seed, settings.position);
    return token_of(row.best([&](float x, int32_t token) {
        return order_of(x) >= cut && score(x) >= least
                   ? make_candidate(score(x) + frk_noise(key, token), token)
                   : 0;
    }));
}

__device__ logit_row adjust(const logit_row &row, const frk_sample_row &settings,
                            const frk_adjustment *adjustments, const uint32_t *mask, float *to) {
    row.for_each([&](float x, int32_t token) { to[token] = x; });
    __syncthreads();
    for (int32_t i = threadIdx.x; i < settings.adjustment_count; i += threads) {
        frk_adjustment change = adjustments[settings.first_adjustment + i];
        to[change.token] = frk_adjust_logit(to[change.token], &change);
    }
    __syncthreads();
    for (int32_t first = threadIdx.x / 32 * 1024; settings.masked && first < row.count;
         first += threads * 32) {
        int lane = threadIdx.x % 32;
        uint32_t words = first + lane * 32 < row.count ? mask[first / 32 + lane] : 0;
        for (int word = 0; word < 32; word++) {
            int32_t token = first + word * 32 + lane;
            if (!(__shfl_sync(whole_warp, words, word) >> lane & 1) && token < row.count) {
                to[token] = -INFINITY;
            }
        }
    }
    __syncthreads();
    return {to, row.count};
}

__device__ void report_logprobs(const logit_row &row, float highest, int32_t token, int32_t wanted,
                                const frk_sampling &s, int32_t index) {
    float log_total = logf(row.total([&](float x) { return expf(x - highest); }));
    float chosen = row.values[token];
    float likelier = row.total([&](float x) { return x > chosen ? 1.0F : 0.0F; });
    if (threadIdx.x == 0) {
        s.logprobs[index] = chosen - highest - log_total;
        s.ranks[index] = (int32_t)likelier + 1;
    }
    candidate previous = ~candidate{0};
    for (int32_t i = 0; i < wanted; i++) {
        previous = row.best([&](float x, int32_t other) {
            return make_candidate(x, other) < previous ? make_candidate(x, other) : 0;
        });
        if (threadIdx.x == 0) {
            s.top_tokens[index * FR_MAX_TOP_LOGPROBS + i] =
                previous ? token_of(previous) : FR_NO_TOKEN;
            s.top_logprobs[index * FR_MAX_TOP_LOGPROBS + i] =
                previous ? row.values[token_of(previous)] - highest - log_total : -INFINITY;
        }
    }
}

// A few rows' logits are first searched by several blocks each, in stretches of whole quads. This
// kernel overlaps no earlier one, so it need not wait.
__global__ __launch_bounds__(threads) void search_kernel(view logits, int32_t first_row,
                                                         candidate *bests) {
    let_next_kernel_start();
    int32_t stretch = divide_up(logits.width, 4 * gridDim.x) * 4;
    int32_t first = min((int32_t)blockIdx.x * stretch, logits.width);
    logit_row part = {reinterpret_cast<const float *>(logits.row(first_row + blockIdx.y)) + first,
                      min(stretch, logits.width - first)};
    candidate best =
        part.best([&](float x, int32_t token) { return make_candidate(x, first + token); });
    if (threadIdx.x == 0) {
        bests[blockIdx.y * gridDim.x + blockIdx.x] = best;
    }
}

// `bests` has `searchers` entries for each row, perhaps none.
__global__ __launch_bounds__(threads) void sample_kernel(frk_sampling s, view logits,
                                                         const candidate *bests, int32_t searchers,
                                                         const float *token_offsets,
                                                         float *adjusted, int32_t *sampled) {
    __shared__ frk_sample_row settings;
    for (int32_t index = s.first_row + blockIdx.x; index < s.first_row + s.row_count;
         index += gridDim.x) {
        __syncthreads();
        if (threadIdx.x < sizeof settings / sizeof(uint32_t)) {
            reinterpret_cast<uint32_t *>(&settings)[threadIdx.x] =
                reinterpret_cast<const uint32_t *>(s.rows + index)[threadIdx.x];
        }
        logit_row raw = {reinterpret_cast<const float *>(logits.row(index)), logits.width};
        wait_for_earlier_kernels();
        candidate found = threadIdx.x < searchers ? bests[blockIdx.x * searchers + threadIdx.x] : 0;
        int32_t token =
            searchers ? token_of(block_reduce<threads>(found, larger())) : raw.likeliest();
        float raw_highest = raw.values[token];
        if (!isfinite(raw_highest)) {
            token = FR_NO_TOKEN;
        } else if (settings.given_token != FR_NO_TOKEN) {
            token = settings.given_token;
        } else {
            logit_row row = raw;
            if (settings.masked || settings.adjustment_count > 0) {
                row = adjust(raw, settings, s.adjustments,
                             s.masks + (size_t)index * divide_up(raw.count, 32),
                             adjusted + (size_t)blockIdx.x * raw.count);
                token = row.likeliest();
            }
            if (!isfinite(row.values[token])) {
                token = FR_NO_TOKEN;
            } else if (settings.temperature > 0) {
                token = draw(row, row.values[token], settings);
            }
        }
        if (threadIdx.x == 0) {
            int32_t offset = token_offsets && token != FR_NO_TOKEN ? token_offsets[token] : 0;
            s.tokens[index] = sampled[index] = token + offset;
        }
        if (settings.top_logprobs >= 0 && token != FR_NO_TOKEN) {
            report_logprobs(raw, raw_highest, token, settings.top_logprobs, s, index);
        }
    }
}

} // namespace

fr_status submit_sampling(frk_device *device, const frk_sampling *sampling, fr_error *error) {
    const frk_program &program = *device->program;
    frk_pass part = frk_pass_in(&program, sampling->slot);
    const frk_view &all = part.logits;
    view logits = {frk_view_data(&all, sampling->slot), all.stride, nullptr, all.width, FR_FLOAT32};
    int32_t *sampled =
        device->workspace.sampled_tokens + sampling->slot * program.max_rows[FRK_OUTPUT_ROWS];
    pass p = {device};
    candidate *bests = device->workspace.likeliest_tokens;
    int32_t searchers =
        std::min(max_sampling_blocks / sampling->row_count, logits.width / (4 * threads));
    searchers = searchers > 1 ? searchers : 0;
    if (searchers) {
        p.launch(search_kernel, dim3(searchers, sampling->row_count), threads, 0, logits,
                 sampling->first_row, bests);
    }
    p.launch(sample_kernel, std::min(sampling->row_count, max_sampling_blocks), threads, 0,
             *sampling, logits, bests, searchers, part.token_offsets,
             device->workspace.adjusted_logits, sampled);
    return check_cuda(p.failure, "the sampler's launch", error);
}
