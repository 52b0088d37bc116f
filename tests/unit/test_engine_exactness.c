/* One prompt gives the same logit bits, tokens and log-probabilities however it is scheduled. */
#include "engine_rig.h"

#include <math.h>
#include <stdio.h>

enum { PROMPT = 150, OUTPUT = 50, POSITIONS = PROMPT + OUTPUT - 1, HIT = 144, BYSTANDERS = 5 };

typedef struct subject {
    const char *config;
    const char *dtype;
} subject;

static const fr_sampling seeded = {
    FR_SIZED(fr_sampling), .temperature = 1.1F,        .seed = 7,
    .top_p = 0.95F,        .repetition_penalty = 1.3F, .frequency_penalty = 0.4F};
static const char *const overlaps[] = {"\"overlap\": false", "\"overlap\": true"};

static float expected_logits[POSITIONS][TINY_VOCABULARY];
static float logits[POSITIONS][TINY_VOCABULARY];
static outcome expected;

static fr_model *open_subject(const subject *tested, const char *options) {
    char all[256];
    (void)snprintf(all, sizeof all, "\"dtype\": \"%s\", %s", tested->dtype, options);
    return tiny_model_open(tested->config, all);
}

/* From position 0 it asks for prompt logprobs too; later, it leaves room for a prefix hit. */
static fr_request probe(int32_t first_logits) {
    fr_request request = rig_request(rig_prompt(0), PROMPT, OUTPUT);
    request.flags |= FR_REQUEST_STREAM | FR_REQUEST_LOGPROBS;
    request.flags |= first_logits == 0 ? FR_REQUEST_PROMPT_LOGPROBS : 0;
    request.sampling = &seeded;
    request.top_logprobs = RIG_MAX_TOP;
    request.prompt_top_logprobs = 2;
    request.logits = logits[first_logits];
    request.logits_start = first_logits;
    request.logits_rows = POSITIONS - first_logits;
    memset(logits, 0, sizeof logits);
    return request;
}

static void check_probe(outcome *actual, int32_t first_logits) {
    if (first_logits > 0) {
        memcpy(actual->prompt_scores, expected.prompt_scores, sizeof expected.prompt_scores);
    }
    assert_same_outcome(actual, &expected);
    assert_memory_equal(logits[first_logits], expected_logits[first_logits],
                        (size_t)(POSITIONS - first_logits) * sizeof logits[0]);
}

/* The reference: the whole sequence in one call of the step API, with no engine. */
static void compute_expected_logits(fr_model *model) {
    int32_t tokens[PROMPT + OUTPUT];
    memcpy(tokens, rig_prompt(0), PROMPT * sizeof *tokens);
    memcpy(tokens + PROMPT, expected.tokens, OUTPUT * sizeof *tokens);
    fr_cache_layout layout = {FR_SIZED(fr_cache_layout), .arena_count = 1,
                              .block_counts = (int32_t[]){3}, .block_sizes = (int32_t[]){256, 256}};
    assert_ok(fr_model_allocate_cache(model, &layout, &error));
    const int32_t count = POSITIONS;
    fr_batch batch = {FR_SIZED(fr_batch),
                      .sequence_count = 1,
                      .tokens = tokens,
                      .starts = (int32_t[]){0},
                      .counts = &count,
                      .outputs = &count,
                      .block_tables = (const int32_t *[]){(int32_t[]){1}, (int32_t[]){2}},
                      .table_widths = (int32_t[]){1, 1}};
    fr_step *step = NULL;
    assert_ok(fr_step_forward(model, &batch, &step, &error));
    assert_ok(fr_step_read_logits(step, 0, count, expected_logits[0], &error));
    fr_step_release(step);
}

static void check_score(const scored_token *score, int32_t token, const float *row) {
    double sum = 0;
    int32_t likelier = 0;
    for (int32_t i = 0; i < TINY_VOCABULARY; i++) {
        sum += exp((double)row[i]);
        likelier += row[i] > row[token];
    }
    assert_int_equal(score->token, token);
    assert_int_equal(score->rank, likelier + 1);
    assert_true(fabs(score->logprob - (row[token] - log(sum))) < 1e-4);
    assert_true(fabs(score->top_logprobs[1] - (row[score->top_tokens[1]] - log(sum))) < 1e-4);
}

static void run_alone(fr_model *model) {
    fr_engine *engine = rig_start_engine(model, overlaps[0], "");
    expected = rig_run(engine, probe(0));
    assert_int_equal(rig_statistic(engine, "steps"), OUTPUT);
    rig_stop(engine);
    assert_int_equal(expected.token_count, OUTPUT);
    assert_int_equal(expected.prompt_score_count, PROMPT - 1);
    compute_expected_logits(model);
    assert_memory_equal(logits, expected_logits, sizeof logits);
    for (int32_t i = 0; i < PROMPT - 1; i++) {
        check_score(&expected.prompt_scores[i], rig_prompt(0)[i + 1], expected_logits[i]);
    }
    for (int32_t i = 0; i < OUTPUT; i++) {
        check_score(&expected.scores[i], expected.tokens[i], expected_logits[PROMPT - 1 + i]);
    }
}

/* The probe is submitted last, so it is the first to be preempted. */
static outcome run_among(fr_engine *engine, int32_t bystanders, int32_t first_logits) {
    fr_request requests[BYSTANDERS + 1];
    uint64_t ids[BYSTANDERS + 1];
    for (int32_t i = 0; i < bystanders; i++) {
        requests[i] = rig_request(rig_prompt(i + 1), 3 + 11 * i, 100 - 20 * i);
    }
    requests[bystanders] = probe(first_logits);
    rig_submit(engine, requests, bystanders + 1, ids);
    outcome result = rig_collect(engine, ids[bystanders]);
    check_probe(&result, first_logits);
    for (int32_t i = 0; i < bystanders; i++) {
        assert_int_equal(rig_collect(engine, ids[i]).finish_reason, FR_FINISH_LENGTH);
    }
    return result;
}

static void run_mixed_and_after_a_hit(fr_model *model, const char *overlap) {
    fr_engine *engine = rig_start_engine(model, overlap, "");
    assert_int_equal(run_among(engine, 0, PROMPT - 1).cached_tokens, 0);
    assert_int_equal(run_among(engine, 0, PROMPT - 1).cached_tokens, HIT);
    assert_int_equal(run_among(engine, BYSTANDERS, 0).cached_tokens, 0);
    assert_int_equal(run_among(engine, BYSTANDERS, 40).cached_tokens, 32);
    assert_int_equal(rig_statistic(engine, "preemptions"), 0);
    rig_stop(engine);
}

static void run_preempted(fr_model *model, const char *overlap) {
    static const char *const caches[] = {
        "\"cache_tokens\": 208",
        "\"cache_tokens\": 208, \"prefix_cache\": false",
        "\"cache_tokens\": 200, \"block_size\": 5",
    };
    for (size_t i = 0; i < sizeof caches / sizeof caches[0]; i++) {
        fr_engine *engine = rig_start_engine(model, overlap, caches[i]);
        assert_true(run_among(engine, 2, 0).preemptions > 0);
        rig_stop(engine);
    }
}

static void run_chunked(const subject *tested, const char *limits, int64_t steps) {
    fr_model *model = open_subject(tested, limits);
    for (int i = 0; i < 2; i++) {
        fr_engine *engine = rig_start_engine(model, overlaps[i], "");
        run_among(engine, 0, 0);
        assert_int_equal(rig_statistic(engine, "steps"), steps);
        run_among(engine, BYSTANDERS, 0);
        rig_stop(engine);
        run_preempted(model, overlaps[i]);
    }
    fr_model_close(model);
}

static void scheduling_changes_no_bit(void **state) {
    const subject *tested = *state;
    fr_model *model = open_subject(tested, "\"threads\": 2, \"max_outputs\": 256");
    run_alone(model);
    for (int i = 0; i < 2; i++) {
        run_mixed_and_after_a_hit(model, overlaps[i]);
        run_preempted(model, overlaps[i]);
    }
    fr_model_close(model);

    run_chunked(tested, "\"threads\": 1, \"max_batch_tokens\": 7", 22 + OUTPUT - 1);
    run_chunked(tested, "\"threads\": 1, \"max_outputs\": 4, \"max_sequences\": 4",
                38 + OUTPUT - 1);
}

int main(void) {
    subject subjects[] = {{TINY_LLAMA, "float32"},
                          {TINY_LLAMA, "bfloat16"},
                          {TINY_TWO_GROUPS, "float32"},
                          {TINY_TWO_GROUPS, "bfloat16"}};
    const struct CMUnitTest tests[] = {
        {"one group, float32", scheduling_changes_no_bit, NULL, NULL, &subjects[0]},
        {"one group, bfloat16", scheduling_changes_no_bit, NULL, NULL, &subjects[1]},
        {"two groups, float32", scheduling_changes_no_bit, NULL, NULL, &subjects[2]},
        {"two groups, bfloat16", scheduling_changes_no_bit, NULL, NULL, &subjects[3]},
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
