/* Choosing tokens from logits. A worker takes a whole row, and nothing is sorted. */
#include "device.h"
#include "sampling.h"

#include <ferrule/host/step.h>

enum {
    DIGIT_BITS = 8,
    DIGITS = 1 << DIGIT_BITS,
    SUM_BLOCK = 128, /* a longer sum in float32 would lose the smallest probabilities */
};

typedef struct sample_job {
    frk_device *device;
    const frk_sampling *sampling;
    frk_pass pass;
} sample_job;

/* The tokens that can still be drawn, in order of id. */
typedef struct candidates {
    float *scores; /* at most 0 */
    float *masses;
    int32_t *tokens;
    int32_t count;
} candidates;

size_t cpu_sample_scratch(const frk_program *program) {
    return 3 * cpu_whole_lines(program->logits.width);
}

static double exponentiate(const cpu_isa *isa, float *out, const float *in, int32_t count,
                           float top) {
    double total = 0.0;
    for (int32_t i = 0; i < count; i += SUM_BLOCK) {
        total += isa->exponentiate(out + i, in + i, (size_t)cpu_min(SUM_BLOCK, count - i), top);
    }
    return total;
}

/* The lowest score such that the higher ones weigh less than `limit`. Without masses, each weighs
 * one. The bits of its magnitude are found a digit at a time, from a histogram of the weight. */
static float find_cut(const candidates *kept, const float *masses, double limit) {
    uint32_t found = 0;
    double higher = 0.0;
    for (int shift = 32 - DIGIT_BITS; shift >= 0; shift -= DIGIT_BITS) {
        double weights[DIGITS] = {0};
        for (int32_t i = 0; i < kept->count; i++) {
            uint32_t digit = (frk_float_bits(fabsf(kept->scores[i])) ^ found) >> shift;
            if (digit < DIGITS) {
                weights[digit] += masses ? masses[i] : 1.0;
            }
        }
        uint32_t chosen = 0;
        double running = higher;
        for (uint32_t digit = 0; digit < DIGITS && running < limit; digit++) {
            if (weights[digit] > 0.0) {
                chosen = digit;
                higher = running;
                running += weights[digit];
            }
        }
        found |= chosen << shift;
    }
    return -frk_bits_float(found);
}

static void keep_from(candidates *kept, float lowest) {
    int32_t count = 0;
    for (int32_t i = 0; i < kept->count; i++) {
        float score = kept->scores[i];
        kept->scores[count] = score;
        kept->tokens[count] = kept->tokens[i];
        count += score >= lowest;
    }
    kept->count = count;
}

static void apply_cuts(const cpu_isa *isa, const frk_sample_row *row, candidates *kept) {
    if (row->min_p > 0.0F && row->min_p_first) {
        keep_from(kept, logf(row->min_p));
    }
    if (row->top_k > 0 && row->top_k < kept->count) {
        keep_from(kept, find_cut(kept, NULL, row->top_k));
    }
    if (row->top_p < 1.0F) {
        double total = exponentiate(isa, kept->masses, kept->scores, kept->count, 0.0F);
        /* Most tokens are so light that even all of them together weigh less than 1 - top_p. */
        keep_from(kept, (float)log((1.0 - row->top_p) * total / kept->count));
        exponentiate(isa, kept->masses, kept->scores, kept->count, 0.0F);
        keep_from(kept, find_cut(kept, kept->masses, row->top_p * total));
    }
    if (row->min_p > 0.0F) {
        keep_from(kept, logf(row->min_p));
    }
}

/* Noise is at most -log(uniform), which the number's exponent bounds. That rules out nearly every
 * token without the two logarithms. */
static float noise_bound(uint64_t key, int32_t token) {
    return 0.7F * (float)(128 - (frk_float_bits(frk_uniform(key, token)) >> 23));
}

static int32_t draw(const frk_sample_row *row, const candidates *kept) {
    uint64_t key = frk_noise_key(row->seed, row->position);
    int32_t winner = FR_NO_TOKEN;
    float best = -INFINITY;
    for (int32_t i = 0; i < kept->count; i++) {
        if (kept->scores[i] + noise_bound(key, kept->tokens[i]) > best) {
            float noisy = kept->scores[i] + frk_noise(key, kept->tokens[i]);
            winner = noisy > best ? kept->tokens[i] : winner;
            best = fmaxf(best, noisy);
        }
    }
    return winner;
}

static void adjust(const frk_sampling *sampling, int32_t index, float *logits, int32_t vocabulary) {
    const frk_sample_row *row = &sampling->rows[index];
    for (int32_t i = 0; i < row->adjustment_count; i++) {
        const frk_adjustment *adjustment = &sampling->adjustments[row->first_adjustment + i];
        logits[adjustment->token] = frk_adjust_logit(logits[adjustment->token], adjustment);
    }
    if (row->masked) {
        size_t words = (size_t)cpu_divide_up(vocabulary, 32);
        const uint32_t *mask = sampling->masks + (size_t)index * words;
        for (int32_t token = 0; token < vocabulary; token++) {
            logits[token] = mask[token / 32] >> token % 32 & 1U ? logits[token] : -INFINITY;
        }
    }
}

static int32_t first_equal(const float *logits, float top) {
    int32_t token = 0;
    while (logits[token] != top) {
        token++;
    }
    return token;
}

static int32_t choose(const sample_job *job, int32_t index, const float *logits, float top,
                      candidates *kept) {
    const frk_sample_row *row = &job->sampling->rows[index];
    int32_t vocabulary = job->pass.logits.width;
    if (row->adjustment_count > 0 || row->masked) {
        logits = memcpy(kept->scores, logits, (size_t)vocabulary * sizeof *logits);
        adjust(job->sampling, index, kept->scores, vocabulary);
        top = job->device->isa->maximum(logits, (size_t)vocabulary);
    }
    if (!isfinite(top)) {
        return FR_NO_TOKEN;
    }
    if (row->temperature == 0.0F) {
        return first_equal(logits, top);
    }
    for (int32_t token = 0; token < vocabulary; token++) {
        kept->scores[token] = (logits[token] - top) / row->temperature;
        kept->tokens[token] = token;
    }
    kept->count = vocabulary;
    keep_from(kept, FRK_HOPELESS_SCORE);
    apply_cuts(job->device->isa, row, kept);
    return draw(row, kept);
}

/* By insertion into a short list. Among equals, the lowest id comes first. */
static void find_likeliest(const float *logits, int32_t vocabulary, int32_t wanted, int32_t *best) {
    int32_t count = 0;
    for (int32_t token = 0; token < vocabulary && wanted > 0; token++) {
        if (count == wanted && logits[token] <= logits[best[count - 1]]) {
            continue;
        }
        count = cpu_min(count + 1, wanted);
        int32_t place = count - 1;
        for (; place > 0 && logits[token] > logits[best[place - 1]]; place--) {
            best[place] = best[place - 1];
        }
        best[place] = token;
    }
}

static void report(const sample_job *job, int32_t index, const float *logits, float top,
                   float *scratch) {
    const frk_sampling *sampling = job->sampling;
    int32_t vocabulary = job->pass.logits.width;
    int32_t token = sampling->tokens[index];
    int32_t wanted = sampling->rows[index].top_logprobs;
    int32_t *top_tokens = sampling->top_tokens + (size_t)index * FR_MAX_TOP_LOGPROBS;
    float *top_logprobs = sampling->top_logprobs + (size_t)index * FR_MAX_TOP_LOGPROBS;
    for (int32_t i = 0; i < wanted; i++) {
        top_tokens[i] = FR_NO_TOKEN;
        top_logprobs[i] = -INFINITY;
    }
    if (token == FR_NO_TOKEN) {
        sampling->logprobs[index] = NAN;
        sampling->ranks[index] = 0;
        return;
    }
    float log_total = (float)log(exponentiate(job->device->isa, scratch, logits, vocabulary, top));
    int32_t likelier = 0;
    for (int32_t other = 0; other < vocabulary; other++) {
        likelier += logits[other] > logits[token];
    }
    sampling->logprobs[index] = logits[token] - top - log_total;
    sampling->ranks[index] = likelier + 1;
    find_likeliest(logits, vocabulary, wanted, top_tokens);
    for (int32_t i = 0; i < cpu_min(wanted, vocabulary); i++) {
        top_logprobs[i] = logits[top_tokens[i]] - top - log_total;
    }
}

static void sample_row(const sample_job *job, int32_t index, float *scratch) {
    const frk_sampling *sampling = job->sampling;
    const frk_view *view = &job->pass.logits;
    const float *logits =
        (const float *)(frk_view_data(view, sampling->slot) + (size_t)index * view->stride);
    float top = job->device->isa->maximum(logits, (size_t)view->width);
    int32_t token = sampling->rows[index].given_token;
    if (!isfinite(top)) {
        token = FR_NO_TOKEN;
    } else if (token == FR_NO_TOKEN) {
        size_t stride = cpu_whole_lines(view->width);
        candidates kept = {scratch, scratch + stride, (int32_t *)(scratch + 2 * stride)};
        token = choose(job, index, logits, top, &kept);
    }
    if (job->pass.token_offsets && token != FR_NO_TOKEN) {
        token += (int32_t)job->pass.token_offsets[token];
    }
    sampling->tokens[index] = token;
    job->device->sampled[sampling->slot][index] = token;
    if (sampling->rows[index].top_logprobs >= 0) {
        report(job, index, logits, top, scratch);
    }
}

static void sample_rows(const void *context, cpu_share *share) {
    const sample_job *job = context;
    do {
        for (size_t i = share->first; i < share->end; i++) {
            sample_row(job, job->sampling->first_row + (int32_t)i, cpu_scratch(job->device, share));
        }
    } while (cpu_share_next(share));
}

fr_status cpu_sample(frk_device *device, const frk_sampling *sampling, fr_error *error) {
    (void)error;
    fenv_t hosts = cpu_use_default_arithmetic();
    sample_job job = {device, sampling, frk_pass_in(device->program, sampling->slot)};
    cpu_pool_run_each(device->pool, sample_rows, &job, (size_t)sampling->row_count);
    fesetenv(&hosts);
    return FR_OK;
}
