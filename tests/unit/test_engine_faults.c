/* The engine against steps and allocations that are held up or fail. The linker sends the engine's
 * calls through the wrappers here. */
#include "../wrap.h"
#include "engine/loop.h"
#include "engine_rig.h"
#include "support/msgpack_json.h"

#include <ferrule/kit/error.h>
#include <pthread.h>
#include <semaphore.h>
#include <signal.h>
#include <stdatomic.h>

typedef enum step_call { FORWARD, SAMPLE, WAIT, READ_LOGITS, STEP_CALL_COUNT } step_call;

/* Each of these counts down, and acts on the call that takes it to zero. */
static atomic_int calls_to_failure[STEP_CALL_COUNT];
static atomic_int calls_to_pause[STEP_CALL_COUNT];
static atomic_int allocations_to_failure;

static sem_t paused;
static sem_t resumed;
static atomic_int allocations;
static atomic_bool takes_signals;
static atomic_bool ran_ahead;
static atomic_bool uneven_groups;
static _Thread_local bool spared; /* this thread's allocations never fail */

static fr_model *model;

static bool count_down(atomic_int *counter) { return *counter > 0 && --*counter == 0; }

static fr_status intercept(step_call call, fr_error *error) {
    if (count_down(&calls_to_pause[call])) {
        sem_post(&paused);
        sem_wait(&resumed);
    }
    return count_down(&calls_to_failure[call]) ? FR_FAIL(error, FR_DEVICE_ERROR, "planted") : FR_OK;
}

static bool allocation_fails(void) {
    allocations++;
    return !spared && count_down(&allocations_to_failure);
}

WRAP(void *, malloc, size_t size) { return allocation_fails() ? NULL : real_malloc(size); }
WRAP(void *, calloc, size_t n, size_t size) {
    return allocation_fails() ? NULL : real_calloc(n, size);
}
WRAP(void *, realloc, void *old, size_t size) {
    return allocation_fails() ? NULL : real_realloc(old, size);
}
WRAP(char *, strdup, const char *text) { return allocation_fails() ? NULL : real_strdup(text); }

WRAP(fr_status, fr_step_forward, fr_model *on, const fr_batch *batch, fr_step **step,
     fr_error *error) {
    sigset_t blocked;
    pthread_sigmask(SIG_BLOCK, NULL, &blocked);
    takes_signals = !sigismember(&blocked, SIGINT) || !sigismember(&blocked, SIGTERM);
    ran_ahead = ran_ahead || batch->tokens[0] <= FR_PREVIOUS_TOKEN(0);
    FR_TRY(intercept(FORWARD, error));
    return real_fr_step_forward(on, batch, step, error);
}

WRAP(fr_status, fr_step_sample, fr_step *step, const fr_sample_row *rows, uint32_t size,
     fr_error *error) {
    FR_TRY(intercept(SAMPLE, error));
    return real_fr_step_sample(step, rows, size, error);
}

WRAP(fr_status, fr_step_wait, fr_step *step, fr_step_result *result, fr_error *error) {
    FR_TRY(intercept(WAIT, error));
    return real_fr_step_wait(step, result, error);
}

WRAP(fr_status, fr_step_read_logits, fr_step *step, int32_t first, int32_t count, float *logits,
     fr_error *error) {
    FR_TRY(intercept(READ_LOGITS, error));
    return real_fr_step_read_logits(step, first, count, logits, error);
}

WRAP(fr_status, fr_model_describe, const fr_model *described, fr_buffer *packed, fr_error *error) {
    FR_TRY(real_fr_model_describe(described, packed, error));
    if (!uneven_groups) {
        return FR_OK;
    }
    json_object *map = NULL;
    FR_TRY(msgpack_decode(packed, &map, error));
    fr_buffer_free(packed);
    json_object_set_int(json_find(map, "cache_groups.0.block_size"), 4);
    json_object_set_int(json_find(map, "cache_groups.1.block_size"), 6);
    fr_status status = msgpack_encode(map, packed, error);
    json_object_put(map);
    return status;
}

static fr_request scored(int prompt, int32_t length, int32_t max_tokens) {
    fr_request request = rig_request(rig_prompt(prompt), length, max_tokens);
    request.flags |= FR_REQUEST_LOGPROBS;
    return request;
}

static outcome undisturbed(fr_request request) {
    fr_engine *engine = rig_start_engine(model, "", "");
    outcome result = rig_run(engine, request);
    rig_stop(engine);
    return result;
}

/* Returns once the engine's thread is held in that call. */
static uint64_t submit_and_pause(fr_engine *engine, fr_request request, step_call call, int nth) {
    uint64_t id = 0;
    calls_to_pause[call] = nth;
    rig_submit(engine, &request, 1, &id);
    sem_wait(&paused);
    return id;
}

static void a_failed_step_fails_only_its_requests(void **state) {
    /* The first takes two steps of 32 tokens. The second starts in step 3, on the first's blocks.
     */
    static float logits[64][TINY_VOCABULARY];
    fr_request requests[] = {scored(0, 64, 1), scored(0, 70, 5)};
    requests[0].flags |= FR_REQUEST_PROMPT_LOGPROBS;
    requests[0].logits = logits[0];
    requests[0].logits_rows = 64;
    outcome expected = undisturbed(requests[1]);
    for (step_call call = FORWARD; call < STEP_CALL_COUNT; call++) {
        fr_engine *engine = rig_start_engine(model, *state, "");
        uint64_t ids[2];
        calls_to_failure[call] = 2;
        rig_submit(engine, requests, 2, ids);
        outcome failed = rig_collect(engine, ids[0]);
        assert_int_equal(failed.error.status, FR_DEVICE_ERROR);
        assert_string_equal(failed.error.message, "planted");
        outcome later = rig_collect(engine, ids[1]);
        assert_same_outcome(&later, &expected);
        assert_true(later.cached_tokens == 32 || later.preemptions == 1);
        rig_stop(engine);
    }
}

static void a_failed_step_publishes_nothing(void **state) {
    outcome expected = undisturbed(scored(0, 100, 5));
    for (step_call call = FORWARD; call <= WAIT; call++) {
        fr_engine *engine = rig_start_engine(model, *state, "");
        fr_request request = scored(0, 100, 5);
        request.flags |= FR_REQUEST_PROMPT_LOGPROBS;
        calls_to_failure[call] = 2;
        assert_int_equal(rig_run(engine, request).finish_reason, FR_FINISH_ERROR);
        outcome again = rig_run(engine, scored(0, 100, 5));
        assert_int_equal(again.cached_tokens, 32);
        assert_same_outcome(&again, &expected);
        rig_stop(engine);
    }
}

static void calls_return_while_a_step_runs(void **state) {
    outcome expected = undisturbed(scored(1, 20, 5));
    for (step_call call = FORWARD; call <= WAIT; call++) {
        fr_engine *engine = rig_start_engine(model, *state, "\"max_queue\": 2");
        uint64_t running = submit_and_pause(engine, scored(0, 20, 50), call, 4);
        fr_request requests[] = {scored(1, 20, 5), scored(2, 20, 5)};
        const fr_request *one_more = requests;
        uint64_t ids[2];
        fr_event *event;
        rig_submit(engine, requests, 2, ids);
        assert_fails(fr_engine_submit(engine, &one_more, 1, ids, &error), FR_BUSY, "max_queue");
        assert_fails(fr_engine_poll(engine, running, 0, &event, &error), FR_TIMEOUT, "0 ms");
        assert_int_equal(rig_statistic(engine, "waiting"), 2);
        assert_int_equal(rig_statistic(engine, "running"), 1);
        assert_int_equal(rig_statistic(engine, "blocks_used"), 2 * 2);

        assert_ok(fr_engine_cancel(engine, running, &error));
        assert_ok(fr_engine_cancel(engine, ids[1], &error));
        assert_int_equal(rig_statistic(engine, "blocks_used"), 0);
        outcome cancelled = rig_collect(engine, running);
        assert_int_equal(cancelled.finish_reason, FR_FINISH_CANCELLED);
        assert_in_range(cancelled.token_count, 2, 3);
        assert_int_equal(rig_collect(engine, ids[1]).finish_reason, FR_FINISH_CANCELLED);
        sem_post(&resumed);
        outcome queued = rig_collect(engine, ids[0]);
        assert_same_outcome(&queued, &expected);
        rig_stop(engine);
    }
    assert_false(takes_signals);
}

static void a_stream_gives_each_token_as_it_comes(void **state) {
    fr_engine *engine = rig_start_engine(model, *state, "");
    fr_request request = scored(0, 5, 6);
    request.flags |= FR_REQUEST_STREAM | FR_REQUEST_PROMPT_LOGPROBS;
    uint64_t id = submit_and_pause(engine, request, WAIT, 2);
    outcome result = {0};
    for (int32_t i = 1; i < 6; i++) {
        rig_poll(engine, id, &result);
        assert_int_equal(result.token_count, i);
        calls_to_pause[WAIT] = i < 5;
        sem_post(&resumed);
        if (i < 5) {
            sem_wait(&paused);
        }
    }
    rig_poll(engine, id, &result);
    rig_stop(engine);
    outcome expected = undisturbed(request);
    assert_same_outcome(&result, &expected);
}

static void no_logits_are_written_after_a_cancel(void **state) {
    float logits[TINY_VOCABULARY] = {0};
    static const float zeroes[TINY_VOCABULARY];
    fr_engine *engine = rig_start_engine(model, *state, "");
    fr_request request = scored(0, 1, 5);
    request.logits = logits;
    request.logits_rows = 1;
    uint64_t id = submit_and_pause(engine, request, WAIT, 1);
    assert_ok(fr_engine_cancel(engine, id, &error));
    sem_post(&resumed);
    assert_int_equal(rig_collect(engine, id).finish_reason, FR_FINISH_CANCELLED);
    rig_run(engine, scored(1, 1, 1));
    assert_memory_equal(logits, zeroes, sizeof zeroes);

    /* A copy that has begun ends before the cancel does. */
    id = submit_and_pause(engine, request, READ_LOGITS, 1);
    sem_post(&resumed);
    assert_ok(fr_engine_cancel(engine, id, &error));
    assert_memory_not_equal(logits, zeroes, sizeof zeroes);
    rig_collect(engine, id);
    rig_stop(engine);
}

static void a_reset_hides_what_is_running(void **state) {
    fr_engine *engine = rig_start_engine(model, *state, "");
    uint64_t id = submit_and_pause(engine, scored(0, 100, 20), WAIT, 1);
    assert_ok(fr_engine_reset_prefix_cache(engine, &error));
    sem_post(&resumed);
    outcome running = rig_collect(engine, id);
    assert_int_equal(rig_statistic(engine, "blocks_cached"), 0);
    outcome later = rig_run(engine, scored(0, 100, 20));
    assert_int_equal(later.cached_tokens, 0);
    assert_same_outcome(&running, &later);
    assert_int_equal(rig_run(engine, scored(0, 100, 20)).cached_tokens, 96);
    rig_stop(engine);
}

static void a_reset_hides_what_was_preempted(void **state) {
    fr_engine *engine = rig_start_engine(model, *state, "\"cache_tokens\": 64");
    fr_request requests[] = {scored(0, 20, 40), scored(1, 20, 40)};
    uint64_t ids[2];
    calls_to_pause[WAIT] = 25;
    rig_submit(engine, requests, 2, ids);
    sem_wait(&paused);
    assert_int_equal(rig_statistic(engine, "preemptions"), 1);
    assert_ok(fr_engine_reset_prefix_cache(engine, &error));
    sem_post(&resumed);
    rig_collect(engine, ids[0]);
    rig_collect(engine, ids[1]);
    assert_int_equal(rig_statistic(engine, "blocks_cached"), 0);
    rig_stop(engine);
}

static void *poll_for_ever(void *engine) {
    static fr_status status;
    fr_event *event;
    status = fr_engine_poll(engine, FR_ANY_REQUEST, FR_WAIT_FOREVER, &event, NULL);
    sem_post(&resumed);
    return &status;
}

static int32_t count_pollers(fr_engine *engine) {
    pthread_mutex_lock(&engine->lock);
    int32_t pollers = engine->pollers;
    pthread_mutex_unlock(&engine->lock);
    return pollers;
}

static void destroying_ends_polls_and_drops_requests(void **state) {
    fr_engine *engine = rig_start_engine(model, *state, "");
    submit_and_pause(engine, scored(0, 20, 50), FORWARD, 3);
    pthread_t poller;
    assert_int_equal(pthread_create(&poller, NULL, poll_for_ever, engine), 0);
    while (count_pollers(engine) == 0) {
        sched_yield();
    }
    fr_engine_destroy(engine);
    void *status = NULL;
    assert_int_equal(pthread_join(poller, &status), 0);
    assert_int_equal(*(fr_status *)status, FR_WRONG_STATE);
    assert_int_equal(undisturbed(scored(0, 20, 5)).token_count, 5);
}

static void runs_ahead_by_default_except_on_the_cpu(void **state) {
    (void)state;
    const char *const options[] = {"", "\"overlap\": false", "\"overlap\": true"};
    const bool expected[] = {testing_on_cuda(), false, true};
    const fr_sampling penalised = {FR_SIZED(fr_sampling), .repetition_penalty = 2};
    for (int i = 0; i < 3; i++) {
        fr_engine *engine = rig_start_engine(model, options[i], "");
        fr_request request = scored(0, 5, 5);
        request.sampling = &penalised;
        ran_ahead = false;
        rig_run(engine, request);
        assert_int_equal(ran_ahead, expected[i]);
        rig_stop(engine);
    }
}

static void groups_may_have_different_block_sizes(void **state) {
    outcome expected = undisturbed(scored(0, 47, 20));
    fr_engine *engine = NULL;
    uneven_groups = true;
    assert_ok(rig_try_start(model, *state, &engine, &error));
    uneven_groups = false;
    for (int i = 0; i < 2; i++) {
        outcome result = rig_run(engine, scored(0, 47, 20));
        assert_int_equal(result.cached_tokens, i ? 36 : 0);
        assert_same_outcome(&result, &expected);
    }
    rig_stop(engine);
}

static void decoding_allocates_nothing_between_doublings(void **state) {
    fr_engine *engine = rig_start_engine(model, *state, "");
    uint64_t id = submit_and_pause(engine, scored(0, 1, 255), FORWARD, 140);
    int before = allocations;
    calls_to_pause[FORWARD] = 100;
    sem_post(&resumed);
    sem_wait(&paused);
    int during = allocations - before;
    sem_post(&resumed);
    rig_collect(engine, id);
    assert_int_equal(during, 0);
    rig_stop(engine);
}

/* False if the planted failure was never reached. */
static bool survives_one_failure(fr_engine *engine, const fr_request *request, int nth,
                                 const outcome *expected) {
    const fr_request *twice[] = {request, request};
    uint64_t ids[2];
    allocations_to_failure = nth;
    spared = false;
    fr_status status = fr_engine_submit(engine, twice, 2, ids, NULL);
    spared = true;
    assert_true(status == FR_OK || status == FR_OUT_OF_MEMORY);
    int failures = status != FR_OK;
    for (int i = 0; i < 2 && status == FR_OK; i++) {
        outcome result = rig_collect(engine, ids[i]);
        if (result.error.status == FR_OUT_OF_MEMORY) {
            failures++;
        } else {
            assert_same_outcome(&result, expected);
        }
    }
    bool reached = atomic_exchange(&allocations_to_failure, 0) == 0;
    assert_int_equal(failures, reached);
    return reached;
}

static void any_allocation_for_a_request_may_fail(void **state) {
    const fr_sampling biased = {FR_SIZED(fr_sampling), .bias_count = 1,
                                .bias_tokens = (int32_t[]){1}, .bias_values = (float[]){-1}};
    fr_request request = scored(0, 10, 10);
    request.flags |= FR_REQUEST_PROMPT_LOGPROBS;
    request.top_logprobs = 2;
    request.sampling = &biased;
    fr_engine *engine = rig_start_engine(model, *state, "");
    outcome expected = rig_run(engine, request);
    int nth = 1;
    while (survives_one_failure(engine, &request, nth, &expected)) {
        nth++;
    }
    assert_true(nth > 20);

    /* An event that cannot be built is not lost. */
    fr_request pair[] = {request, scored(1, 10, 20)};
    uint64_t ids[2];
    fr_event *event;
    rig_submit(engine, pair, 2, ids);
    rig_collect(engine, ids[1]);
    allocations_to_failure = 1;
    spared = false;
    assert_fails(fr_engine_poll(engine, ids[0], 0, &event, &error), FR_OUT_OF_MEMORY, "memory");
    spared = true;
    outcome kept = rig_collect(engine, ids[0]);
    assert_same_outcome(&kept, &expected);
    rig_stop(engine);
}

static void any_allocation_for_an_engine_may_fail(void **state) {
    (void)state;
    fr_engine *engine = rig_start_engine(model, "", ""); /* loads the model */
    rig_stop(engine);
    int failures = 0;
    for (bool reached = true; reached; failures += reached) {
        allocations_to_failure = failures + 1;
        spared = false;
        fr_status status = fr_engine_create(model, NULL, &engine, NULL);
        spared = true;
        reached = atomic_exchange(&allocations_to_failure, 0) == 0;
        assert_int_equal(status, reached ? FR_OUT_OF_MEMORY : FR_OK);
    }
    assert_true(failures > 30);
    rig_stop(engine);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        WITH_AND_WITHOUT_OVERLAP(a_failed_step_fails_only_its_requests),
        WITH_AND_WITHOUT_OVERLAP(a_failed_step_publishes_nothing),
        WITH_AND_WITHOUT_OVERLAP(calls_return_while_a_step_runs),
        WITH_AND_WITHOUT_OVERLAP(a_stream_gives_each_token_as_it_comes),
        WITH_AND_WITHOUT_OVERLAP(no_logits_are_written_after_a_cancel),
        WITH_AND_WITHOUT_OVERLAP(a_reset_hides_what_is_running),
        WITH_AND_WITHOUT_OVERLAP(a_reset_hides_what_was_preempted),
        WITH_AND_WITHOUT_OVERLAP(destroying_ends_polls_and_drops_requests),
        cmocka_unit_test(runs_ahead_by_default_except_on_the_cpu),
        WITH_AND_WITHOUT_OVERLAP(groups_may_have_different_block_sizes),
        WITH_AND_WITHOUT_OVERLAP(decoding_allocates_nothing_between_doublings),
        WITH_AND_WITHOUT_OVERLAP(any_allocation_for_a_request_may_fail),
        cmocka_unit_test(any_allocation_for_an_engine_may_fail),
    };
    sem_init(&paused, 0, 0);
    sem_init(&resumed, 0, 0);
    spared = true;
    model = tiny_model_open(TINY_TWO_GROUPS,
                            "\"threads\": 1, \"max_batch_tokens\": 32, \"max_sequences\": 4");
    int failed = cmocka_run_group_tests(tests, NULL, NULL);
    fr_model_close(model);
    return failed;
}
