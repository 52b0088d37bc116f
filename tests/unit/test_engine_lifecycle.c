/* Sleep, wake and updates through the C API: what it refuses, and calls from several threads. */
#include "engine_rig.h"

#include <pthread.h>

enum { ROUNDS = 20 };

static const char *const options = "\"max_sequences\": 8, \"max_context\": 128, "
                                   "\"poison_cache\": true";
static const int64_t gain_shape[] = {1, TINY_WIDTH};

static fr_tensor gain_of(const float *elements) {
    return (fr_tensor){FR_SIZED(fr_tensor), 2, "model.norm_f.weight", "F32", elements, gain_shape};
}

static fr_status update(fr_engine *engine, fr_tensor one, fr_error *cause) {
    return fr_engine_update_weights(engine, &(const fr_tensor *){&one}, 1, FR_WAIT_FOR_REQUESTS,
                                    cause);
}

static void refuses_bad_calls(void **state) {
    (void)state;
    static const float zeroes[TINY_WIDTH];
    fr_model *model = tiny_model_open(TINY_HYBRID, options);
    assert_fails(fr_model_sleep(model, 1, &error), FR_WRONG_STATE, "not loaded");
    assert_fails(fr_model_wake(NULL, FR_WAKE_ALL, &error), FR_INVALID_ARGUMENT, "model");
    fr_engine *engine = rig_start_engine(model, "", "");
    assert_fails(fr_engine_sleep(engine, 1, 2, &error), FR_INVALID_ARGUMENT, "unfinished");
    assert_fails(fr_engine_wake(engine, 4, &error), FR_INVALID_ARGUMENT, "tags");
    assert_fails(fr_engine_reload(engine, "/no/such", 0, &error), FR_NOT_FOUND, "not a folder");
    assert_fails(fr_engine_update_weights(engine, NULL, 1, 0, &error), FR_INVALID_ARGUMENT, "list");
    assert_fails(update(engine, gain_of(NULL), &error), FR_INVALID_ARGUMENT, "no data");

    fr_tensor gain = gain_of(zeroes);
    gain.strides = (const int64_t[]){1, -1};
    assert_fails(update(engine, gain, &error), FR_INVALID_ARGUMENT, "negative");
    gain.strides = (const int64_t[]){1, INT64_MAX};
    assert_fails(update(engine, gain, &error), FR_INVALID_ARGUMENT, "larger than any memory");
    gain.strides = (const int64_t[]){-7, 1};
    assert_ok(update(engine, gain, &error));
    gain.type = "Q4";
    assert_fails(update(engine, gain, &error), FR_INVALID_ARGUMENT, "Q4");
    gain.rank = 9;
    assert_fails(update(engine, gain, &error), FR_INVALID_ARGUMENT, "dimensions");

    assert_ok(fr_engine_sleep(engine, 2, FR_ABORT_REQUESTS, &error));
    assert_fails(update(engine, gain_of(zeroes), &error), FR_WRONG_STATE, "wake its weights");
    rig_stop(engine);
    fr_model_close(model);
}

/* Returns NULL if every call succeeded. */
static void *sleep_and_wake(void *engine) {
    for (int round = 0; round < ROUNDS; round++) {
        if (fr_engine_sleep(engine, 1, round % 2, NULL) != FR_OK ||
            fr_engine_wake(engine, FR_WAKE_ALL, NULL) != FR_OK) {
            return engine;
        }
    }
    return NULL;
}

static void a_request_is_refused_cancelled_or_right(void **state) {
    fr_model *model = tiny_model_open(TINY_HYBRID, options);
    fr_engine *engine = rig_start_engine(model, *state, "");
    fr_request request = rig_request(rig_prompt(0), 40, 8);
    outcome expected = rig_run(engine, request);
    pthread_t threads[2];
    for (int i = 0; i < 2; i++) {
        assert_int_equal(pthread_create(&threads[i], NULL, sleep_and_wake, engine), 0);
    }
    for (int finished = 0; finished < ROUNDS;) {
        uint64_t id;
        fr_status status = fr_engine_submit(engine, &(const fr_request *){&request}, 1, &id, NULL);
        if (status != FR_OK) {
            assert_int_equal(status, FR_WRONG_STATE);
            continue;
        }
        outcome actual = rig_collect(engine, id);
        if (actual.finish_reason != FR_FINISH_CANCELLED) {
            assert_same_outcome(&actual, &expected);
            finished++;
        }
    }
    for (int i = 0; i < 2; i++) {
        void *failure;
        assert_int_equal(pthread_join(threads[i], &failure), 0);
        assert_null(failure);
    }
    rig_stop(engine);
    fr_model_close(model);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(refuses_bad_calls),
        WITH_AND_WITHOUT_OVERLAP(a_request_is_refused_cancelled_or_right),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
