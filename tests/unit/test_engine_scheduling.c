/* Order, limits, the prefix cache and many threads at once, on a real model. */
#include "engine_rig.h"

#include <math.h>
#include <pthread.h>
#include <stdlib.h>

static fr_model *model;

static void serves_in_order_of_arrival(void **state) {
    fr_engine *engine = rig_start_engine(model, *state, "\"cache_tokens\": 160");
    fr_request requests[10];
    uint64_t ids[10];
    for (int i = 0; i < 10; i++) {
        requests[i] = rig_request(rig_prompt(i), i % 3 ? 10 : 100, 30);
    }
    rig_submit(engine, requests, 10, ids);
    for (int i = 0; i < 10; i++) {
        fr_event *event = NULL;
        assert_ok(fr_engine_poll(engine, FR_ANY_REQUEST, FR_WAIT_FOREVER, &event, &error));
        assert_int_equal(event->request, ids[i]);
        assert_int_equal(event->token_count, 30);
        assert_int_equal(event->prompt_tokens, requests[i].token_count);
        fr_event_free(event);
    }
    assert_true(rig_statistic(engine, "preemptions") > 0);
    assert_int_equal(rig_statistic(engine, "prompt_tokens"), 4 * 100 + 6 * 10);
    assert_int_equal(rig_statistic(engine, "generated_tokens"), 10 * 30);
    assert_int_equal(rig_statistic(engine, "cached_tokens"), 0);
    rig_stop(engine);
}

static void check_length(fr_engine *engine, fr_request request, int32_t tokens, int32_t rows) {
    int64_t before = rig_model_statistic(model, "rows");
    outcome result = rig_run(engine, request);
    assert_int_equal(result.finish_reason, FR_FINISH_LENGTH);
    assert_int_equal(result.token_count, tokens);
    assert_int_equal(rig_model_statistic(model, "rows") - before, rows);
}

static void computes_nothing_past_a_limit(void **state) {
    fr_engine *engine = rig_start_engine(model, *state, "");
    check_length(engine, rig_request(rig_prompt(0), 1, 1), 1, 1);
    check_length(engine, rig_request(rig_prompt(1), 60, 2), 2, 61);
    check_length(engine, rig_request(rig_prompt(2), 190, 0), 10, 199);
    check_length(engine, rig_request(rig_prompt(3), 199, INT32_MAX), 1, 199);
    check_length(engine, rig_request(rig_prompt(4), 200, 5), 0, 200);
    fr_request prompt_only = rig_request(rig_prompt(5), 60, 5);
    prompt_only.flags = FR_REQUEST_PROMPT_ONLY;
    int64_t outputs = rig_model_statistic(model, "output_rows");
    check_length(engine, prompt_only, 0, 60);
    assert_int_equal(rig_model_statistic(model, "output_rows"), outputs);
    rig_stop(engine);

    engine = rig_start_engine(model, *state, "\"cache_tokens\": 40");
    check_length(engine, rig_request(rig_prompt(0), 10, 0), 30, 39);
    rig_stop(engine);
}

static void writes_only_the_logits_that_were_asked_for(void **state) {
    static float all[70][TINY_VOCABULARY];
    static float some[5][TINY_VOCABULARY];
    static const float zeroes[TINY_VOCABULARY];
    fr_engine *engine = rig_start_engine(model, *state, "");
    fr_request request = rig_request(rig_prompt(0), 60, 10);
    request.logits = all[0];
    request.logits_rows = 70;
    rig_run(engine, request);
    assert_memory_not_equal(all[68], zeroes, sizeof zeroes);
    assert_memory_equal(all[69], zeroes, sizeof zeroes);
    for (int32_t start = 0; start < 67; start += 11) {
        request.logits = some[1];
        request.logits_start = start;
        request.logits_rows = 3;
        assert_int_equal(rig_run(engine, request).cached_tokens,
                         (start < 59 ? start : 59) / 16 * 16);
        assert_memory_equal(some[1], all[start], 3 * sizeof zeroes);
        assert_memory_equal(some[0], zeroes, sizeof zeroes);
        assert_memory_equal(some[4], zeroes, sizeof zeroes);
    }
    rig_stop(engine);
}

static void a_second_turn_reuses_the_reply(void **state) {
    fr_engine *engine = rig_start_engine(model, *state, "");
    int32_t conversation[60];
    memcpy(conversation, rig_prompt(0), sizeof conversation);
    outcome reply = rig_run(engine, rig_request(conversation, 20, 29));
    memcpy(conversation + 20, reply.tokens, 29 * sizeof(int32_t));
    assert_int_equal(rig_statistic(engine, "blocks_cached"), 2 * 3);

    fr_request second = rig_request(conversation, 60, 8);
    second.flags |= FR_REQUEST_LOGPROBS;
    outcome warm = rig_run(engine, second);
    assert_int_equal(warm.cached_tokens, 48);
    assert_int_equal(rig_statistic(engine, "cached_tokens"), 48);
    assert_ok(fr_engine_reset_prefix_cache(engine, &error));
    assert_int_equal(rig_statistic(engine, "blocks_cached"), 0);
    outcome cold = rig_run(engine, second);
    assert_int_equal(cold.cached_tokens, 0);
    assert_same_outcome(&warm, &cold);
    rig_stop(engine);
}

static void requests_submitted_together_share_their_prefix(void **state) {
    fr_request requests[4];
    uint64_t ids[4];
    static outcome alone[4];
    fr_engine *engine = rig_start_engine(model, *state, "\"prefix_cache\": false");
    for (int i = 0; i < 4; i++) {
        requests[i] = rig_request(rig_prompt(0), 32 + i, 5);
        requests[i].flags |= FR_REQUEST_LOGPROBS;
        alone[i] = rig_run(engine, requests[i]);
        assert_int_equal(alone[i].cached_tokens, 0);
    }
    rig_stop(engine);

    engine = rig_start_engine(model, *state, "");
    rig_submit(engine, requests, 4, ids);
    for (int i = 0; i < 4; i++) {
        outcome shared = rig_collect(engine, ids[i]);
        assert_int_equal(shared.cached_tokens, i ? 32 : 0);
        assert_same_outcome(&shared, &alone[i]);
    }
    assert_int_equal(rig_statistic(engine, "steps"), 5);
    rig_stop(engine);
}

static void a_row_without_a_token_fails_its_request_alone(void **state) {
    int32_t tokens[TINY_VOCABULARY];
    float bias[TINY_VOCABULARY];
    for (int32_t i = 0; i < TINY_VOCABULARY; i++) {
        tokens[i] = i;
        bias[i] = -INFINITY;
    }
    fr_sampling nothing = {FR_SIZED(fr_sampling), .bias_count = TINY_VOCABULARY,
                           .bias_tokens = tokens, .bias_values = bias};
    fr_engine *engine = rig_start_engine(model, *state, "");
    fr_request requests[] = {rig_request(rig_prompt(0), 9, 9), rig_request(rig_prompt(1), 9, 9)};
    requests[0].sampling = &nothing;
    outcome alone = rig_run(engine, requests[1]);
    uint64_t ids[2];
    rig_submit(engine, requests, 2, ids);
    outcome failed = rig_collect(engine, ids[0]);
    outcome beside = rig_collect(engine, ids[1]);
    assert_int_equal(failed.error.status, FR_NUMERIC_ERROR);
    assert_non_null(strstr(failed.error.message, "position 8"));
    assert_int_equal(failed.token_count, 0);
    assert_same_outcome(&beside, &alone);
    rig_stop(engine);
}

enum { JOBS = 24, CLIENTS = 4, ROUNDS = 25, AT_ONCE = 3 };

static fr_request jobs[JOBS];
static outcome sequential[JOBS];

typedef struct client {
    pthread_t thread;
    fr_engine *engine;
    unsigned seed;
    int cancelled;
} client;

static void make_jobs(void) {
    static fr_sampling samplings[JOBS];
    static const int32_t stops[] = {3, 30, 60, 90, 120, 150, 180, 300};
    unsigned seed = 5;
    for (int i = 0; i < JOBS; i++) {
        samplings[i] = (fr_sampling){FR_SIZED(fr_sampling), .temperature = 1.5F,
                                     .seed = (uint64_t)i, .presence_penalty = (float)(i % 2)};
        jobs[i] = rig_request(rig_prompt(i % 3), 1 + rand_r(&seed) % 90, 1 + rand_r(&seed) % 50);
        jobs[i].flags |= FR_REQUEST_LOGPROBS | (i % 4 ? FR_REQUEST_STREAM : 0) |
                         (i % 5 ? 0 : FR_REQUEST_PROMPT_LOGPROBS);
        jobs[i].sampling = &samplings[i];
        jobs[i].stop_tokens = stops;
        jobs[i].stop_token_count = i % 9;
    }
}

static void finish_job(client *self, uint64_t id, const outcome *expected) {
    outcome result = {0};
    int cancel_after = rand_r(&self->seed) % 3 ? -1 : rand_r(&self->seed) % 3;
    while (result.finish_reason == FR_UNFINISHED) {
        if (result.events == cancel_after) {
            assert_ok(fr_engine_cancel(self->engine, id, &error));
        }
        rig_poll(self->engine, id, &result);
    }
    if (result.finish_reason == FR_FINISH_CANCELLED) {
        self->cancelled++;
        assert_true(cancel_after >= 0 && result.token_count < expected->token_count);
        assert_memory_equal(result.scores, expected->scores,
                            (size_t)result.token_count * sizeof(scored_token));
    } else {
        assert_same_outcome(&result, expected);
    }
}

static void *run_client(void *argument) {
    client *self = argument;
    for (int round = 0; round < ROUNDS; round++) {
        int first = rand_r(&self->seed) % (JOBS - AT_ONCE + 1);
        uint64_t ids[AT_ONCE];
        rig_submit(self->engine, jobs + first, AT_ONCE, ids);
        if (rand_r(&self->seed) % 16 == 0) {
            assert_ok(fr_engine_reset_prefix_cache(self->engine, &error));
        }
        assert_in_range(rig_statistic(self->engine, "running"), 0, 4);
        for (int i = 0; i < AT_ONCE; i++) {
            finish_job(self, ids[i], &sequential[first + i]);
        }
    }
    return NULL;
}

static void threads_that_submit_and_cancel_get_the_sequential_results(void **state) {
    make_jobs();
    fr_engine *engine = rig_start_engine(model, "\"overlap\": false", "\"prefix_cache\": false");
    int stopped = 0;
    for (int i = 0; i < JOBS; i++) {
        sequential[i] = rig_run(engine, jobs[i]);
        stopped += sequential[i].finish_reason == FR_FINISH_STOP;
    }
    assert_true(stopped > 0);
    rig_stop(engine);

    engine = rig_start_engine(model, *state, "\"cache_tokens\": 160, \"block_size\": 4");
    client clients[CLIENTS];
    for (unsigned i = 0; i < CLIENTS; i++) {
        clients[i] = (client){.engine = engine, .seed = i};
        assert_int_equal(pthread_create(&clients[i].thread, NULL, run_client, &clients[i]), 0);
    }
    int cancelled = 0;
    for (int i = 0; i < CLIENTS; i++) {
        assert_int_equal(pthread_join(clients[i].thread, NULL), 0);
        cancelled += clients[i].cancelled;
    }
    assert_true(cancelled > 0);
    assert_true(rig_statistic(engine, "preemptions") > 0);
    assert_true(rig_statistic(engine, "cached_tokens") > 0);
    /* It needs every block, so none can have been lost. */
    assert_int_equal(rig_run(engine, rig_request(rig_prompt(9), 159, 1)).token_count, 1);
    rig_stop(engine);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        WITH_AND_WITHOUT_OVERLAP(serves_in_order_of_arrival),
        WITH_AND_WITHOUT_OVERLAP(computes_nothing_past_a_limit),
        WITH_AND_WITHOUT_OVERLAP(writes_only_the_logits_that_were_asked_for),
        WITH_AND_WITHOUT_OVERLAP(a_second_turn_reuses_the_reply),
        WITH_AND_WITHOUT_OVERLAP(requests_submitted_together_share_their_prefix),
        WITH_AND_WITHOUT_OVERLAP(a_row_without_a_token_fails_its_request_alone),
        WITH_AND_WITHOUT_OVERLAP(threads_that_submit_and_cancel_get_the_sequential_results),
    };
    model = tiny_model_open(TINY_TWO_GROUPS, "\"threads\": 1, \"max_batch_tokens\": 48, "
                                             "\"max_sequences\": 4, \"max_context\": 200");
    int failed = cmocka_run_group_tests(tests, NULL, NULL);
    fr_model_close(model);
    return failed;
}
