#include "kernel_sampler.h"

static void greedy_takes_the_lowest_of_the_best(void **state) {
    const int32_t vocabularies[] = {1, 3, 33, 1000, 50257};
    for (size_t v = 0; v < COUNT_OF(vocabularies); v++) {
        int32_t last = vocabularies[v] - 1;
        sampler_rig sampler = sampler_start(state, 4, vocabularies[v], 8.0F);
        sampler_logits(&sampler, 1)[0] = 9.0F;
        sampler_logits(&sampler, 2)[last] = 9.0F;
        sampler_logits(&sampler, 3)[last / 2] = sampler_logits(&sampler, 3)[last] = 9.0F;
        sampler_check(&sampler);
        assert_int_equal(sampler.sampling.tokens[3], last / 2);
    }
}

static void mix_settings(sampler_rig *sampler, int32_t row) {
    const float temperatures[] = {1.0F, 0.6F, 2.5F, 0.01F, 0.0F};
    const int32_t top_ks[] = {0, 0, 1, 3, 10, sampler->vocabulary / 2, sampler->vocabulary - 1};
    const float top_ps[] = {1.0F, 0.9F, 0.4F, 1e-6F};
    const float min_ps[] = {0.0F, 0.3F, 0.0F};
    frk_sample_row *settings = &sampler->rows[row];
    settings->temperature = temperatures[row % 5];
    settings->top_k = top_ks[row % 7];
    settings->top_p = top_ps[row % 4];
    settings->min_p = min_ps[row % 3];
    settings->top_logprobs = row % 11 < 4 ? row % (FR_MAX_TOP_LOGPROBS + 1) : -1;
    for (int32_t token = row % 3; token < sampler->vocabulary && row % 13 < 6; token += 3) {
        frk_adjustment change = {token, rig_random(sampler->rig), 1.3F};
        change.penalty = rig_random(sampler->rig);
        change.bias = token % 7 == 0 ? -INFINITY : change.bias;
        sampler_adjust(sampler, row, change);
    }
    for (int32_t token = 0; token < sampler->vocabulary && row % 17 % 4 == 1; token++) {
        if (rig_random(sampler->rig) > 0.0F) {
            sampler_allow(sampler, row, token);
        }
    }
}

static void every_mix_of_settings(void **state) {
    const int32_t shapes[][2] = {{840, 13}, {420, 300}, {21, 50257}, {3, 262144}};
    for (size_t s = 0; s < COUNT_OF(shapes); s++) {
        sampler_rig sampler = sampler_start(state, shapes[s][0], shapes[s][1], s ? 9.0F : 2.0F);
        for (int32_t row = 0; row < shapes[s][0]; row++) {
            mix_settings(&sampler, row);
        }
        sampler_check(&sampler);
    }
}

enum { DRAWS = 512, FEW = 8 };

/* Draws from the same logits in every row, and returns the set of tokens that came up. */
static uint32_t tokens_drawn(void **state, const float logits[FEW], frk_sample_row settings) {
    sampler_rig sampler = sampler_start(state, DRAWS, FEW, 0.0F);
    for (int32_t row = 0; row < DRAWS; row++) {
        memcpy(sampler_logits(&sampler, row), logits, FEW * sizeof *logits);
        sampler.rows[row].temperature = 1.0F;
        sampler.rows[row].top_k = settings.top_k;
        sampler.rows[row].top_p = settings.top_p;
        sampler.rows[row].min_p = settings.min_p;
    }
    sampler_check(&sampler);
    uint32_t drawn = 0;
    for (int32_t row = 0; row < DRAWS; row++) {
        drawn |= 1U << sampler.sampling.tokens[row];
    }
    return drawn;
}

static void cuts_keep_ties_and_nothing_more(void **state) {
    /* Probabilities of 1, 2, 4, 2, 0, 4, 2 and 1 sixteenths. */
    const float l2 = logf(2.0F);
    const float logits[FEW] = {0, l2, 2 * l2, l2, -INFINITY, 2 * l2, l2, 0};
    const struct {
        frk_sample_row settings;
        uint32_t kept;
    } cases[] = {
        {{.top_p = 1.0F}, 0xEF},
        {{.top_k = 1, .top_p = 1.0F}, 0x24},
        {{.top_k = 2, .top_p = 1.0F}, 0x24},
        {{.top_k = 3, .top_p = 1.0F}, 0x6E},
        {{.top_k = 6, .top_p = 1.0F}, 0xEF},
        {{.top_p = 0.49F}, 0x24},
        {{.top_p = 0.51F}, 0x6E},
        {{.top_p = 0.88F}, 0xEF},
        {{.top_k = 3, .top_p = 0.55F}, 0x24},
        {{.top_p = 1.0F, .min_p = 0.26F}, 0x6E},
        {{.top_p = 1.0F, .min_p = 1.0F}, 0x24},
        {{.top_p = 0.55F, .min_p = 0.3F}, 0x6E},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        assert_int_equal(tokens_drawn(state, logits, cases[i].settings), cases[i].kept);
    }
}

static void draws_follow_the_softmax(void **state) {
    enum { ROUNDS = 40 };
    const float logits[FEW] = {0.0F, 2.0F, -3.0F, 1.0F, 0.5F, -1.0F, 3.0F, 2.0F};
    const float temperature = 1.5F;
    sampler_rig sampler = sampler_start(state, DRAWS, FEW, 0.0F);
    for (int32_t row = 0; row < DRAWS; row++) {
        memcpy(sampler_logits(&sampler, row), logits, sizeof logits);
        sampler.rows[row].temperature = temperature;
    }
    double counts[FEW] = {0};
    for (int32_t round = 0; round < ROUNDS; round++) {
        sampler_forward(&sampler);
        sampler_sample(&sampler);
        for (int32_t row = 0; row < DRAWS; row++) {
            assert_in_range(sampler.sampling.tokens[row], 0, FEW - 1);
            counts[sampler.sampling.tokens[row]]++;
            sampler.rows[row].position++;
        }
    }
    double total = 0;
    for (int32_t token = 0; token < FEW; token++) {
        total += expf(logits[token] / temperature);
    }
    double chi_squared = 0;
    for (int32_t token = 0; token < FEW; token++) {
        double expected = expf(logits[token] / temperature) / total * ROUNDS * DRAWS;
        chi_squared += pow(counts[token] - expected, 2) / expected;
    }
    /* Exceeded once in a thousand, with seven degrees of freedom. */
    assert_true(chi_squared < 24.3);
}

static void given_tokens_are_scored_on_the_raw_logits(void **state) {
    const int32_t vocabularies[] = {5, 1000};
    for (size_t v = 0; v < COUNT_OF(vocabularies); v++) {
        sampler_rig sampler = sampler_start(state, 5, vocabularies[v], 20.0F);
        for (int32_t row = 0; row < 5; row++) {
            float *logits = sampler_logits(&sampler, row);
            logits[1] = logits[3] = 25.0F;
            logits[2] = -INFINITY;
            sampler.rows[row].given_token = row;
            sampler.rows[row].top_logprobs = 8 * row;
            sampler_adjust(&sampler, row, (frk_adjustment){row, 5.0F, 2.0F, 1.0F});
        }
        sampler_check(&sampler);
    }
}

/* Each of the others is too small to change a float32 sum that holds the likeliest. */
static void a_long_tail_counts_in_the_logprobs(void **state) {
    sampler_rig sampler = sampler_start(state, 1, 150000, 0.1F);
    sampler_logits(&sampler, 0)[0] = 17.0F;
    sampler.rows[0].top_logprobs = 1;
    sampler_check(&sampler);
}

static void bad_logits_and_empty_masks_give_no_token(void **state) {
    enum { VOCABULARY = 77, CASES = 7 };
    sampler_rig sampler = sampler_start(state, 2 * CASES, VOCABULARY, 3.0F);
    for (int32_t first = 0; first < 2 * CASES; first += CASES) {
        sampler_logits(&sampler, first + 1)[0] = NAN;
        sampler_logits(&sampler, first + 2)[VOCABULARY - 1] = NAN;
        sampler_allow(&sampler, first + 2, 0);
        sampler_logits(&sampler, first + 3)[40] = INFINITY;
        sampler.rows[first + 4].masked = true;
        sampler_allow(&sampler, first + 5, 9);
        sampler_adjust(&sampler, first + 5, (frk_adjustment){9, -INFINITY, 1.0F});
        sampler_logits(&sampler, first + 6)[33] = NAN;
        sampler.rows[first + 6].given_token = 1;
    }
    for (int32_t row = CASES; row < 2 * CASES; row++) {
        sampler.rows[row].temperature = 1.0F;
        sampler.rows[row].top_logprobs = 2;
    }
    sampler_check(&sampler);
    for (int32_t row = 0; row < 2 * CASES; row++) {
        assert_int_equal(sampler.sampling.tokens[row] == FR_NO_TOKEN, row % CASES != 0);
    }
}

static void only_the_named_rows_are_sampled(void **state) {
    sampler_rig sampler = sampler_start(state, 9, 40, 3.0F);
    for (int32_t row = 0; row < 9; row++) {
        mix_settings(&sampler, row);
        sampler.sampling.tokens[row] = 1234;
    }
    sampler.sampling.slot = 1;
    sampler.sampling.first_row = 3;
    sampler.sampling.row_count = 4;
    sampler_check(&sampler);
    for (int32_t row = 0; row < 9; row++) {
        assert_int_equal(sampler.sampling.tokens[row] == 1234, row < 3 || row >= 7);
    }
}

static void expect_inputs(sampler_rig *sampler, int32_t slot, int32_t previous_slot,
                          const int32_t expected[4]) {
    kernel_rig *rig = sampler->rig;
    rig->step.slot = slot;
    rig->step.previous_slot = previous_slot;
    rig_plan_step(rig, &(rig_chunk){0, 0, 4, 4}, 1);
    const int32_t tokens[] = {FR_PREVIOUS_TOKEN(3), 17, FR_PREVIOUS_TOKEN(0), FR_PREVIOUS_TOKEN(1)};
    memcpy(rig->tokens, tokens, sizeof tokens);
    rig_forward(rig);
    for (int32_t row = 0; row < 4; row++) {
        float found = NAN;
        const char *embedded = rig_view_row(rig, &sampler->embedded, FRK_ALL_ROWS, row);
        assert_ok(rig->backend->download(rig->device, &found, embedded, sizeof found, &error));
        assert_true(found == (float)expected[row]);
    }
}

static void each_slot_remembers_its_tokens(void **state) {
    sampler_rig sampler = sampler_start(state, 4, 50, 1.0F);
    sampler.rows[1].masked = true;
    for (int32_t slot = 0; slot < FRK_SLOTS; slot++) {
        for (int32_t row = 0; row < 4; row++) {
            sampler_logits(&sampler, row)[10 * (slot + 2) + row] = 5.0F + (float)slot;
        }
        sampler.sampling.slot = slot;
        sampler_check(&sampler);
    }
    /* The host may reuse its copy at once. */
    memset(sampler.sampling.tokens, 0, 4 * sizeof(int32_t));
    expect_inputs(&sampler, 0, 1, (int32_t[]){33, 17, 30, 0});
    expect_inputs(&sampler, 0, 0, (int32_t[]){23, 17, 20, 0});
}

int main(void) {
    const struct CMUnitTest tests[] = {
        rig_test(greedy_takes_the_lowest_of_the_best),
        rig_test(every_mix_of_settings),
        rig_test(cuts_keep_ties_and_nothing_more),
        rig_test(draws_follow_the_softmax),
        rig_test(given_tokens_are_scored_on_the_raw_logits),
        rig_test(a_long_tail_counts_in_the_logprobs),
        rig_test(bad_logits_and_empty_masks_give_no_token),
        rig_test(only_the_named_rows_are_sampled),
        rig_test(each_slot_remembers_its_tokens),
    };
    return rig_run_tests(tests, COUNT_OF(tests));
}
