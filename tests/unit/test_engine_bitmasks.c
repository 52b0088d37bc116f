/* Requests whose host chooses, before each token, which ones may come. */
#include "engine_rig.h"

#include <ferrule/host/lifecycle.h>

enum { WORDS = (TINY_VOCABULARY + 31) / 32, PROMPT = 30, OUTPUT = 60, MASKED = 3, PLAIN = 2 };

typedef struct bitmask {
    uint32_t words[WORDS];
} bitmask;

/* No token is allowed twice running, so a stale bitmask shows. */
static bool allows(int32_t index, int32_t token) { return token % 3 == index % 3; }

static bitmask bitmask_at(int32_t index) {
    bitmask mask = {0};
    for (int32_t token = 0; token < TINY_VOCABULARY; token++) {
        mask.words[token / 32] |= (uint32_t)allows(index, token) << token % 32;
    }
    return mask;
}

static fr_request masked_request(int number, const bitmask *first) {
    fr_request request = rig_request(rig_prompt(number), PROMPT, OUTPUT);
    request.flags |= FR_REQUEST_IGNORE_EOS;
    request.bitmask = first->words;
    return request;
}

static fr_status set_bitmask(fr_engine *engine, uint64_t id, int32_t index, fr_error *error) {
    bitmask mask = bitmask_at(index);
    return fr_engine_set_bitmasks(engine, &id, (const uint32_t *[]){mask.words}, 1, error);
}

/* Each token must be the likeliest that was allowed, by the logits of a run without bitmasks. */
static void check_tokens(fr_engine *engine, int number, const outcome *result) {
    static float logits[OUTPUT][TINY_VOCABULARY];
    int32_t tokens[PROMPT + OUTPUT];
    assert_int_equal(result->token_count, OUTPUT);
    assert_int_equal(result->events, OUTPUT);
    memcpy(tokens, rig_prompt(number), PROMPT * sizeof *tokens);
    memcpy(tokens + PROMPT, result->tokens, OUTPUT * sizeof *tokens);
    fr_request scoring = rig_request(tokens, PROMPT + OUTPUT - 1, 1);
    scoring.logits = logits[0];
    scoring.logits_start = PROMPT - 1;
    scoring.logits_rows = OUTPUT;
    rig_run(engine, scoring);
    for (int32_t i = 0; i < OUTPUT; i++) {
        int32_t best = i % 3;
        for (int32_t token = 0; token < TINY_VOCABULARY; token++) {
            best = allows(i, token) && logits[i][token] > logits[i][best] ? token : best;
        }
        assert_int_equal(result->tokens[i], best);
    }
}

/* Only the masked requests stream, so each event but a last one needs an answer. */
static void answer_events(fr_engine *engine, const uint64_t *ids, outcome *results) {
    for (int32_t finished = 0; finished < MASKED + PLAIN;) {
        fr_event *event = NULL;
        assert_ok(fr_engine_poll(engine, FR_ANY_REQUEST, RIG_PATIENCE_MS, &event, &error));
        outcome *result = &results[event->request - ids[0]];
        rig_add_event(result, event);
        if (event->finish_reason != FR_UNFINISHED) {
            finished++;
        } else {
            assert_ok(set_bitmask(engine, event->request, result->token_count, &error));
        }
        fr_event_free(event);
    }
}

/* Returns how often the masked requests were preempted. */
static int32_t run_among_others(fr_model *model, const char *overlap, const char *cache) {
    static outcome results[PLAIN + MASKED];
    fr_request requests[PLAIN + MASKED];
    uint64_t ids[PLAIN + MASKED];
    bitmask first = bitmask_at(0);
    for (int i = 0; i < PLAIN + MASKED; i++) {
        requests[i] = masked_request(i, &first);
        requests[i].bitmask = i < PLAIN ? NULL : first.words;
    }
    memset(results, 0, sizeof results);
    fr_engine *engine = rig_start_engine(model, overlap, cache);
    rig_submit(engine, requests, PLAIN + MASKED, ids);
    answer_events(engine, ids, results);
    int32_t preemptions = 0;
    for (int i = 0; i < PLAIN; i++) {
        outcome alone = rig_run(engine, requests[i]);
        assert_same_outcome(&results[i], &alone);
    }
    for (int i = PLAIN; i < PLAIN + MASKED; i++) {
        check_tokens(engine, i, &results[i]);
        preemptions += results[i].preemptions;
    }
    rig_stop(engine);
    return preemptions;
}

static void each_token_obeys_its_own_bitmask(void **state) {
    static const char *const configs[] = {TINY_LLAMA, TINY_TWO_GROUPS, TINY_HYBRID};
    for (size_t i = 0; i < sizeof configs / sizeof *configs; i++) {
        fr_model *model = tiny_model_open(configs[i], "\"threads\": 1");
        assert_int_equal(run_among_others(model, *state, ""), 0);
        assert_true(run_among_others(model, *state, "\"cache_tokens\": 176") > 0);
        fr_model_close(model);
    }
}

static void a_masked_request_takes_no_drafts(void **state) {
    (void)state;
    fr_model *model =
        tiny_model_open(TINY_LLAMA, "\"threads\": 1, \"draft\": \"ngram\", \"draft_tokens\": 4");
    run_among_others(model, "", "");
    fr_model_close(model);
}

static void the_engine_rests_while_it_waits(void **state) {
    fr_model *model = tiny_model_open(TINY_LLAMA, "\"threads\": 1");
    fr_engine *engine = rig_start_engine(model, *state, "");
    bitmask first = bitmask_at(0);
    fr_request request = masked_request(0, &first);
    uint64_t id = 0;
    outcome result = {0};
    rig_submit(engine, &request, 1, &id);
    rig_poll(engine, id, &result);
    fr_event *event;
    assert_int_equal(fr_engine_poll(engine, id, 30, &event, NULL), FR_TIMEOUT);
    assert_int_equal(rig_statistic(engine, "steps"), 1);
    assert_int_equal(rig_run(engine, rig_request(rig_prompt(1), 5, 4)).token_count, 4);

    assert_ok(fr_engine_sleep(engine, 1, FR_ABORT_REQUESTS, &error));
    assert_ok(set_bitmask(engine, id, 1, &error));
    rig_poll(engine, id, &result);
    assert_int_equal(result.finish_reason, FR_FINISH_CANCELLED);
    assert_int_equal(result.token_count, 1);
    assert_ok(set_bitmask(engine, id, 1, &error));
    rig_stop(engine);
    fr_model_close(model);
}

static void cancelling_it_lets_the_next_one_start(void **state) {
    fr_model *model = tiny_model_open(TINY_LLAMA, "\"threads\": 1, \"max_sequences\": 1");
    fr_engine *engine = rig_start_engine(model, *state, "");
    bitmask first = bitmask_at(0);
    fr_request requests[] = {masked_request(0, &first), rig_request(rig_prompt(1), 5, 4)};
    uint64_t ids[2];
    outcome result = {0};
    rig_submit(engine, requests, 2, ids);
    rig_poll(engine, ids[0], &result);
    fr_event *event;
    assert_int_equal(fr_engine_poll(engine, ids[1], 30, &event, NULL), FR_TIMEOUT);

    /* The second cannot take one, so the first gets none either. */
    const uint32_t *masks[] = {first.words, first.words};
    assert_fails(fr_engine_set_bitmasks(engine, ids, masks, 2, &error), FR_WRONG_STATE,
                 "not waiting");
    assert_int_equal(fr_engine_poll(engine, ids[0], 30, &event, NULL), FR_TIMEOUT);

    assert_ok(fr_engine_cancel(engine, ids[0], &error));
    assert_int_equal(rig_collect(engine, ids[1]).token_count, 4);
    rig_poll(engine, ids[0], &result);
    rig_stop(engine);
    fr_model_close(model);
}

static void bad_bitmasks_are_refused(void **state) {
    (void)state;
    fr_model *model = tiny_model_open(TINY_LLAMA, "\"threads\": 1");
    fr_engine *engine = rig_start_engine(model, "", "");
    bitmask none = {0};
    assert_int_equal(rig_run(engine, masked_request(0, &none)).error.status, FR_NUMERIC_ERROR);
    assert_fails(set_bitmask(engine, 0, 0, &error), FR_NOT_FOUND, "id 0");
    assert_fails(set_bitmask(engine, 2, 0, &error), FR_NOT_FOUND, "id 2");
    uint64_t id = 1;
    const uint32_t *missing = NULL;
    assert_fails(fr_engine_set_bitmasks(engine, &id, &missing, 1, &error), FR_INVALID_ARGUMENT,
                 "bitmasks");
    assert_fails(fr_engine_set_bitmasks(engine, &id, &missing, -1, &error), FR_INVALID_ARGUMENT,
                 "-1");
    assert_ok(fr_engine_set_bitmasks(engine, NULL, NULL, 0, &error));
    rig_stop(engine);
    fr_model_close(model);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        WITH_AND_WITHOUT_OVERLAP(each_token_obeys_its_own_bitmask),
        cmocka_unit_test(a_masked_request_takes_no_drafts),
        WITH_AND_WITHOUT_OVERLAP(the_engine_rests_while_it_waits),
        WITH_AND_WITHOUT_OVERLAP(cancelling_it_lets_the_next_one_start),
        cmocka_unit_test(bad_bitmasks_are_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
