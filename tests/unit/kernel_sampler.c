#include "kernel_sampler.h"

#include "sampling.h"

#include <stdlib.h>

/* How near a cut or a tie must be for float32 to decide it either way. */
#define ROUNDING 2e-5

typedef struct entry {
    double value;
    int32_t token;
} entry;

static size_t mask_words(const sampler_rig *sampler) {
    return ((size_t)sampler->vocabulary + 31) / 32;
}

static void add_program(sampler_rig *sampler, float spread) {
    kernel_rig *rig = sampler->rig;
    int32_t tokens = sampler->vocabulary > RIG_VOCABULARY ? sampler->vocabulary : RIG_VOCABULARY;
    frk_embed embed = {rig_matrix(rig, tokens, 1, FR_FLOAT32)};
    for (int32_t token = 0; token < tokens; token++) {
        frk_store(rig_host(rig, embed.table.data), embed.table.type, (size_t)token, (float)token);
    }
    sampler->embedded = embed.out = rig_output(rig, 1, FR_FLOAT32);
    rig_add(rig, (frk_op){FRK_OP_EMBED, FRK_ALL_ROWS, .embed = embed});

    sampler->source = rig_output(rig, sampler->vocabulary, FR_FLOAT32);
    for (int32_t row = 0; row < sampler->sampling.row_count; row++) {
        rig_fill(rig, sampler->source.data + (size_t)row * sampler->source.stride, FR_FLOAT32,
                 (size_t)sampler->vocabulary, spread);
    }
    frk_unary copy = {sampler->source, FR_IDENTITY, 0.0F, rig_logits(rig, sampler->vocabulary)};
    rig_add(rig, (frk_op){FRK_OP_UNARY, FRK_OUTPUT_ROWS, .unary = copy});
    rig_prepare(rig);
}

sampler_rig sampler_start(void **state, int32_t rows, int32_t vocabulary, float spread) {
    kernel_rig *rig = rig_start(state, (rig_limits){rows, 1, rows});
    size_t count = (size_t)rows;
    sampler_rig sampler = {rig, vocabulary};
    sampler.rows = rig_allocate_shared(rig, count * sizeof(frk_sample_row));
    sampler.adjustments =
        rig_allocate_shared(rig, count * (size_t)vocabulary * sizeof(frk_adjustment));
    sampler.masks = rig_allocate_shared(rig, count * mask_words(&sampler) * sizeof(uint32_t));
    sampler.sampling = (frk_sampling){
        .row_count = rows,
        .rows = sampler.rows,
        .adjustments = sampler.adjustments,
        .masks = sampler.masks,
        .tokens = rig_allocate_shared(rig, count * sizeof(int32_t)),
        .logprobs = rig_allocate_shared(rig, count * sizeof(float)),
        .ranks = rig_allocate_shared(rig, count * sizeof(int32_t)),
        .top_tokens = rig_allocate_shared(rig, count * FR_MAX_TOP_LOGPROBS * sizeof(int32_t)),
        .top_logprobs = rig_allocate_shared(rig, count * FR_MAX_TOP_LOGPROBS * sizeof(float)),
    };
    for (int32_t row = 0; row < rows; row++) {
        sampler.rows[row] = (frk_sample_row){.seed = frk_mix((uint64_t)row),
                                             .position = row,
                                             .given_token = FR_NO_TOKEN,
                                             .top_p = 1.0F,
                                             .first_adjustment = row * vocabulary,
                                             .top_logprobs = -1};
    }
    add_program(&sampler, spread);
    return sampler;
}

float *sampler_logits(const sampler_rig *sampler, int32_t row) {
    return rig_host(sampler->rig, sampler->source.data + (size_t)row * sampler->source.stride);
}

void sampler_adjust(sampler_rig *sampler, int32_t row, frk_adjustment adjustment) {
    frk_sample_row *settings = &sampler->rows[row];
    sampler->adjustments[settings->first_adjustment + settings->adjustment_count++] = adjustment;
}

static uint32_t *mask_word(const sampler_rig *sampler, int32_t row, int32_t token) {
    return sampler->masks + (size_t)row * mask_words(sampler) + token / 32;
}

void sampler_allow(sampler_rig *sampler, int32_t row, int32_t token) {
    sampler->rows[row].masked = true;
    *mask_word(sampler, row, token) |= 1U << token % 32;
}

void sampler_forward(sampler_rig *sampler) {
    kernel_rig *rig = sampler->rig;
    int32_t rows = rig->program.max_rows[FRK_OUTPUT_ROWS];
    rig->step.slot = sampler->sampling.slot;
    rig_upload(rig);
    rig_plan_step(rig, &(rig_chunk){0, 0, rows, rows}, 1);
    rig_forward(rig);
}

void sampler_sample(sampler_rig *sampler) {
    kernel_rig *rig = sampler->rig;
    assert_ok(rig->backend->sample(rig->device, &sampler->sampling, &error));
    assert_ok(rig->backend->wait(rig->device, sampler->sampling.slot, &error));
}

static int likeliest_first(const void *left, const void *right) {
    const entry *a = left;
    const entry *b = right;
    return a->value == b->value ? a->token - b->token : a->value > b->value ? -1 : 1;
}

static void sort_logits(const sampler_rig *sampler, int32_t row, bool adjusted, entry *entries) {
    const frk_sample_row *settings = &sampler->rows[row];
    const float *logits = sampler_logits(sampler, row);
    for (int32_t token = 0; token < sampler->vocabulary; token++) {
        bool forbidden = settings->masked && !(*mask_word(sampler, row, token) >> token % 32 & 1);
        entries[token] = (entry){adjusted && forbidden ? -INFINITY : logits[token], token};
    }
    for (int32_t i = 0; i < settings->adjustment_count && adjusted; i++) {
        const frk_adjustment *change = &sampler->adjustments[settings->first_adjustment + i];
        double x = entries[change->token].value + change->bias;
        x = x > 0 ? x / change->repetition : x * change->repetition;
        entries[change->token].value = x - change->penalty;
    }
    qsort(entries, (size_t)sampler->vocabulary, sizeof *entries, likeliest_first);
}

static double score_of(const frk_sample_row *settings, const entry *sorted, int32_t place) {
    return (sorted[place].value - sorted[0].value) / settings->temperature;
}

/* How many of the sorted tokens pass the cuts, with the cuts moved by `slack`. */
static int32_t count_kept(const frk_sample_row *settings, const entry *sorted, int32_t count,
                          double slack) {
    while (settings->top_k > 0 && sorted[count - 1].value < sorted[settings->top_k - 1].value) {
        count--;
    }
    double total = 0;
    for (int32_t i = 0; i < count; i++) {
        total += exp(score_of(settings, sorted, i));
    }
    double higher = 1;
    int32_t kept = 1;
    for (; kept < count; kept++) {
        double mass = exp(score_of(settings, sorted, kept));
        bool past_top_p = settings->top_p < 1 && higher >= settings->top_p * total * (1 + slack);
        bool past_min_p = mass * (1 + slack) < settings->min_p;
        if (sorted[kept].value < sorted[kept - 1].value && (past_top_p || past_min_p)) {
            break;
        }
        higher += mass;
    }
    return kept;
}

static void check_draw(const sampler_rig *sampler, int32_t row, const entry *sorted) {
    const frk_sample_row *settings = &sampler->rows[row];
    int32_t surely = count_kept(settings, sorted, sampler->vocabulary, -ROUNDING);
    int32_t perhaps = count_kept(settings, sorted, sampler->vocabulary, ROUNDING);
    uint64_t key = frk_noise_key(settings->seed, settings->position);
    double best = -INFINITY;
    double drawn = -INFINITY;
    for (int32_t i = 0; i < perhaps; i++) {
        double noisy = score_of(settings, sorted, i) + frk_noise(key, sorted[i].token);
        best = i < surely ? fmax(best, noisy) : best;
        drawn = sorted[i].token == sampler->sampling.tokens[row] ? noisy : drawn;
    }
    if (drawn < best - ROUNDING) {
        fail_msg("row %d drew token %d, at %g, where %g was to be had", row,
                 sampler->sampling.tokens[row], drawn, best);
    }
}

static void expect_logprob(double found, double expected) {
    if (found != expected && !(fabs(found - expected) <= 2e-6 * fmax(1, fabs(found)))) {
        fail_msg("a log-probability is %.9g, not %.9g", found, expected);
    }
}

static void check_report(const sampler_rig *sampler, int32_t row, const entry *sorted) {
    const frk_sampling *results = &sampler->sampling;
    double logit = sampler_logits(sampler, row)[results->tokens[row]];
    double total = 0;
    int32_t rank = 1;
    for (int32_t i = 0; i < sampler->vocabulary; i++) {
        total += exp(sorted[i].value - sorted[0].value);
        rank += sorted[i].value > logit;
    }
    double log_total = sorted[0].value + log(total);
    expect_logprob(results->logprobs[row], logit - log_total);
    assert_int_equal(results->ranks[row], rank);
    for (int32_t i = 0; i < sampler->rows[row].top_logprobs; i++) {
        entry expected = i < sampler->vocabulary ? sorted[i] : (entry){-INFINITY, FR_NO_TOKEN};
        assert_int_equal(results->top_tokens[row * FR_MAX_TOP_LOGPROBS + i], expected.token);
        expect_logprob(results->top_logprobs[row * FR_MAX_TOP_LOGPROBS + i],
                       expected.value - log_total);
    }
}

static void check_row(const sampler_rig *sampler, int32_t row, entry *sorted) {
    const frk_sample_row *settings = &sampler->rows[row];
    int32_t found = sampler->sampling.tokens[row];
    for (int32_t token = 0; token < sampler->vocabulary; token++) {
        if (!(sampler_logits(sampler, row)[token] < INFINITY)) {
            assert_int_equal(found, FR_NO_TOKEN);
            return;
        }
    }
    sort_logits(sampler, row, true, sorted);
    if (settings->given_token != FR_NO_TOKEN) {
        assert_int_equal(found, settings->given_token);
    } else if (sorted[0].value == -INFINITY) {
        assert_int_equal(found, FR_NO_TOKEN);
    } else if (settings->temperature == 0) {
        assert_int_equal(found, sorted[0].token);
    } else {
        check_draw(sampler, row, sorted);
    }
    if (settings->top_logprobs >= 0 && found != FR_NO_TOKEN) {
        sort_logits(sampler, row, false, sorted);
        check_report(sampler, row, sorted);
    }
}

void sampler_check(sampler_rig *sampler) {
    sampler_forward(sampler);
    sampler_sample(sampler);
    const frk_view *view = &sampler->rig->program.logits;
    int32_t end = sampler->sampling.first_row + sampler->sampling.row_count;
    float *logits = rig_zeroes((size_t)end, view->stride);
    entry *sorted = rig_zeroes((size_t)sampler->vocabulary, sizeof *sorted);
    rig_read(sampler->rig, view, end, logits);
    for (int32_t row = sampler->sampling.first_row; row < end; row++) {
        assert_memory_equal(logits + (size_t)row * (size_t)view->width,
                            sampler_logits(sampler, row), view->stride);
        check_row(sampler, row, sorted);
    }
    free(logits);
    free(sorted);
}
