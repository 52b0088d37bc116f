/* What the step API makes of a host's sampling settings. */
#include "step_rig.h"

#include <math.h>

enum { ROWS = 40, LARGE_VOCABULARY = 20000 };

typedef struct sampled {
    step_host host;
    fr_step *step;
    fr_sample_row rows[ROWS];
    fr_step_result result;
} sampled;

static void begin(sampled *s, const char *config) {
    *s = (sampled){.result = {FR_SIZED(fr_step_result)}};
    step_host_open(&s->host, config, "");
    s->step = step_host_forward(&s->host, step_host_batch(&s->host, 0, STEP_PROMPT, ROWS));
}

static void sample(sampled *s) {
    assert_ok(fr_step_sample(s->step, s->rows, sizeof s->rows[0], &error));
    assert_ok(fr_step_wait(s->step, &s->result, &error));
}

static int32_t likeliest(const float *logits, int32_t count) {
    int32_t best = 0;
    for (int32_t i = 1; i < count; i++) {
        best = logits[i] > logits[best] ? i : best;
    }
    return best;
}

/* The documented order, on the whole row. */
static void adjust(float *logits, int32_t vocabulary, const fr_sample_row *row) {
    const fr_sampling *s = row->sampling;
    int32_t *counts = test_calloc(2 * (size_t)vocabulary, sizeof *counts);
    for (int32_t i = 0; i < row->history_length; i++) {
        counts[2 * row->history[i] + (i >= row->prompt_length)]++;
    }
    for (int32_t i = 0; i < s->bias_count; i++) {
        logits[s->bias_tokens[i]] += s->bias_values[i];
    }
    for (size_t token = 0; token < (size_t)vocabulary; token++) {
        float x = logits[token];
        int32_t in_output = counts[2 * token + 1];
        if (counts[2 * token] || in_output) {
            x = x > 0 ? x / s->repetition_penalty : x * s->repetition_penalty;
        }
        logits[token] =
            in_output ? x - ((float)in_output * s->frequency_penalty + s->presence_penalty) : x;
    }
    test_free(counts);
}

/* The histories hold more distinct tokens in all than a step stages at once. */
static void penalties_and_bias_over_long_histories(void **state) {
    (void)state;
    enum { HISTORY = 3 * LARGE_VOCABULARY };
    static int32_t history[HISTORY];
    static float logits[LARGE_VOCABULARY];
    uint32_t random = 1;
    for (int32_t i = 0; i < HISTORY; i++) {
        random = random * 1664525U + 1013904223U;
        history[i] = (int32_t)(random >> 8) % LARGE_VOCABULARY;
    }
    const float values[] = {5.5F, -INFINITY, 6.0F};
    const fr_sampling settings = {FR_SIZED(fr_sampling),
                                  .repetition_penalty = 1.2F,
                                  .frequency_penalty = -0.4F,
                                  .presence_penalty = 0.9F,
                                  .bias_count = 3,
                                  .bias_tokens = history,
                                  .bias_values = values};
    sampled s;
    begin(&s, ", \"vocab_size\": 20000");
    for (int32_t i = 0; i < ROWS; i++) {
        s.rows[i] = (fr_sample_row){&settings, NULL, history, HISTORY - 500 * i, 700 * i};
    }
    sample(&s);
    int32_t changed = 0;
    for (int32_t i = 0; i < ROWS; i++) {
        assert_ok(fr_step_read_logits(s.step, i, 1, logits, &error));
        changed += s.result.tokens[i] != likeliest(logits, LARGE_VOCABULARY);
        adjust(logits, LARGE_VOCABULARY, &s.rows[i]);
        assert_int_equal(s.result.tokens[i], likeliest(logits, LARGE_VOCABULARY));
    }
    assert_true(changed > ROWS / 2);
    fr_model_close(s.host.model);
}

static void each_row_has_its_own_bitmask(void **state) {
    (void)state;
    static uint32_t masks[ROWS][(TINY_VOCABULARY + 31) / 32];
    const fr_sampling hot = {FR_SIZED(fr_sampling), .temperature = 5};
    sampled s;
    begin(&s, "");
    for (int32_t i = 0; i < ROWS; i++) {
        int32_t allowed = TINY_VOCABULARY - 7 * i; /* the first lies past the vocabulary */
        masks[i][allowed / 32] = 1U << allowed % 32;
        s.rows[i] = (fr_sample_row){i % 2 ? &hot : NULL, masks[i]};
    }
    sample(&s);
    assert_int_equal(s.result.tokens[0], FR_NO_TOKEN);
    for (int32_t i = 1; i < ROWS; i++) {
        assert_int_equal(s.result.tokens[i], TINY_VOCABULARY - 7 * i);
    }
    fr_model_close(s.host.model);
}

static void a_bad_row_is_refused_and_the_step_can_still_be_sampled(void **state) {
    (void)state;
    const int32_t outside = TINY_VOCABULARY;
    const float not_a_number = NAN;
    const struct {
        fr_sampling settings;
        fr_sample_row row;
        const char *words;
    } cases[] = {
        {{.temperature = -1}, {0}, "temperature"},
        {{.top_p = NAN}, {0}, "top_p"},
        {{.top_k = -1}, {0}, "top_k"},
        {{.flags = 2}, {0}, "flags"},
        {{.min_p = 2}, {0}, "min_p"},
        {{.bias_count = 1, &outside, &not_a_number}, {0}, "301 in the logit bias"},
        {{.bias_count = 1, (const int32_t[]){0}, &not_a_number}, {0}, "a logit bias"},
        {{.presence_penalty = 1}, {.history = &outside, 1}, "301 in the history"},
        {{.presence_penalty = 1}, {.prompt_length = 1}, "prompt_length"},
        {{0}, {.flags = FR_ROW_SCORE, .token = -1}, "row to score"},
        {{0}, {.flags = FR_ROW_LOGPROBS, .top_logprobs = 33}, "top_logprobs"},
        {{0}, {.flags = 1U << 9}, "unknown flags"},
    };
    sampled s;
    begin(&s, "");
    for (size_t i = 0; i < sizeof cases / sizeof cases[0]; i++) {
        fr_sampling settings = cases[i].settings;
        settings.struct_size = sizeof settings;
        s.rows[5] = cases[i].row;
        s.rows[5].sampling = &settings;
        assert_fails(fr_step_sample(s.step, s.rows, sizeof s.rows[0], &error), FR_INVALID_ARGUMENT,
                     cases[i].words);
    }
    assert_fails(fr_step_sample(s.step, s.rows, 8, &error), FR_INVALID_ARGUMENT, "row_size is 8");
    s.rows[5] = (fr_sample_row){.flags = FR_ROW_SCORE | FR_ROW_LOGPROBS, .token = 17};
    sample(&s);
    assert_int_equal(s.result.tokens[5], 17);
    assert_fails(fr_step_sample(s.step, NULL, 0, &error), FR_WRONG_STATE, "already");
    fr_model_close(s.host.model);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(penalties_and_bias_over_long_histories),
        cmocka_unit_test(each_row_has_its_own_bitmask),
        cmocka_unit_test(a_bad_row_is_refused_and_the_step_can_still_be_sampled),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
