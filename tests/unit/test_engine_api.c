/* The engine's options, and what it refuses. */
#include "engine_rig.h"

#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

static fr_model *model;

static void refuses_bad_options_and_then_starts(void **state) {
    (void)state;
    fr_engine *engine = NULL;
    assert_fails(rig_try_start(model, "\"cache\": 1", &engine, &error), FR_INVALID_ARGUMENT,
                 "unknown option cache");
    assert_fails(rig_try_start(model, "\"block_size\": 0", &engine, &error), FR_INVALID_ARGUMENT,
                 "block_size");
    assert_fails(rig_try_start(model, "\"overlap\": 1", &engine, &error), FR_INVALID_ARGUMENT,
                 "overlap");
    assert_fails(fr_engine_create(NULL, NULL, &engine, &error), FR_INVALID_ARGUMENT, "model");
    assert_fails(fr_engine_create(model, NULL, NULL, &error), FR_INVALID_ARGUMENT, "engine");
    assert_null(engine);

    engine = rig_start_engine(model, "\"warm_up\": true", "");
    fr_engine *second;
    assert_fails(fr_engine_create(model, NULL, &second, &error), FR_WRONG_STATE, "has an engine");
    assert_int_equal(rig_run(engine, rig_request(rig_prompt(0), 3, 3)).token_count, 3);
    rig_stop(engine);

    fr_model *weightless = tiny_model_open(TINY_LLAMA, "\"dummy_weights\": false");
    assert_fails(fr_engine_create(weightless, NULL, &engine, &error), FR_NOT_FOUND, "weights");
    fr_model_close(weightless);
}

static void sizes_the_cache(void **state) {
    (void)state;
    fr_engine *engine = NULL;
    assert_ok(fr_engine_create(model, NULL, &engine, &error));
    assert_int_equal(rig_statistic(engine, "cache_tokens"), 8 * 128);
    rig_stop(engine);

    engine = rig_start_engine(model, "\"cache_tokens\": 100, \"block_size\": 8", "");
    assert_int_equal(rig_statistic(engine, "cache_tokens"), 100);
    assert_int_equal(rig_statistic(engine, "blocks_total"), 2 * 13);
    rig_stop(engine);
}

static void a_memory_fraction_is_filled_and_not_exceeded(void **state) {
    (void)state;
    enum { TOKEN_BYTES = 3 * 2 * (TINY_WIDTH / 2) * 4, BLOCK_BYTES = 16 * TOKEN_BYTES };
    fr_model *sized = tiny_model_open(
        TINY_LLAMA, "\"memory_fraction\": 0.05, \"max_sequences\": 1, \"dtype\": \"float32\"");
    fr_engine *engine = NULL;
    uint64_t budget = 0;
    assert_ok(rig_try_start(sized, "\"block_size\": 16", &engine, &error));
    int64_t blocks = rig_statistic(engine, "blocks_total");
    rig_stop(engine);
    assert_ok(fr_model_cache_budget(sized, &budget, &error));
    assert_int_equal(blocks + 1, budget / BLOCK_BYTES);

    char over[64];
    (void)snprintf(over, sizeof over, "\"block_size\": 16, \"cache_tokens\": %d",
                   (int)blocks * 16 + 1);
    assert_fails(rig_try_start(sized, over, &engine, &error), FR_OUT_OF_MEMORY, "cache_tokens");
    fr_model_close(sized);
}

/* A good request goes first, and must not be queued either. */
static void refuse(fr_engine *engine, fr_request bad, fr_status status, const char *words) {
    fr_request good = rig_request(rig_prompt(0), 4, 1);
    const fr_request *both[] = {&good, &bad};
    uint64_t ids[2];
    assert_fails(fr_engine_submit(engine, both, 2, ids, &error), status, "request 1: ");
    assert_fails(fr_engine_submit(engine, both + 1, 1, ids, &error), status, words);
}

#define REFUSE_WITH(change, words)                                                                 \
    do {                                                                                           \
        fr_request request = rig_request(rig_prompt(0), 4, 1);                                     \
        (change);                                                                                  \
        refuse(engine, request, FR_INVALID_ARGUMENT, words);                                       \
    } while (0)

static void refuses_bad_requests(void **state) {
    (void)state;
    const int32_t too_high[] = {1, 2, TINY_VOCABULARY, 3};
    const int32_t negative[] = {1, 2, 3, FR_PREVIOUS_TOKEN(0)};
    const char *const stop[] = {"stop"};
    const fr_sampling cold = {FR_SIZED(fr_sampling), .temperature = -1};
    fr_engine *engine = rig_start_engine(model, "\"cache_tokens\": 100", "");
    REFUSE_WITH(request.token_count = 0, "empty");
    REFUSE_WITH(request.token_count = -1, "count of tokens");
    REFUSE_WITH(request.token_count = 129, "context of 128");
    REFUSE_WITH(request.token_count = 101, "cache holds 100");
    REFUSE_WITH(request.tokens = NULL, "tokens is null");
    REFUSE_WITH(request.tokens = too_high, "token id 301");
    REFUSE_WITH(request.tokens = negative, "token id -2");
    REFUSE_WITH(request.text = "text", "both");
    REFUSE_WITH(request.struct_size = 0, "struct_size");
    REFUSE_WITH(request.flags = 1U << 20, "flags");
    REFUSE_WITH(request.max_tokens = -1, "max_tokens");
    REFUSE_WITH(request.sampling = &cold, "temperature");
    REFUSE_WITH(request.top_logprobs = FR_MAX_TOP_LOGPROBS + 1, "top_logprobs");
    REFUSE_WITH(request.prompt_top_logprobs = -1, "prompt_top_logprobs");
    REFUSE_WITH(request.logits_start = -1, "logits_start");
    REFUSE_WITH((request.logits_start = 1, request.logits_rows = INT32_MAX), "logits_rows");
    REFUSE_WITH((request.stop_tokens = too_high, request.stop_token_count = 3), "stop token id");
    REFUSE_WITH((request.stop_strings = stop, request.stop_string_count = 1), "NO_TEXT");
    REFUSE_WITH((request.flags = 0, request.stop_string_count = 1), "stop_strings is null");

    fr_request needs_text = rig_request(rig_prompt(0), 4, 1);
    needs_text.flags = 0;
    refuse(engine, needs_text, FR_NOT_FOUND, "tokenizer.json");
    assert_int_equal(rig_statistic(engine, "steps"), 0);
    rig_stop(engine);
}

static void refuses_bad_calls(void **state) {
    (void)state;
    fr_engine *engine = rig_start_engine(model, "\"max_queue\": 1", "");
    const fr_request *none[] = {NULL, NULL};
    uint64_t id = 0;
    fr_event *event;
    assert_ok(fr_engine_submit(engine, NULL, 0, NULL, &error));
    assert_fails(fr_engine_submit(engine, none, 1, &id, &error), FR_INVALID_ARGUMENT, "null");
    assert_fails(fr_engine_submit(engine, none, 1, NULL, &error), FR_INVALID_ARGUMENT, "ids");
    assert_fails(fr_engine_submit(engine, none, -1, &id, &error), FR_INVALID_ARGUMENT, "count");
    assert_fails(fr_engine_submit(engine, none, 2, &id, &error), FR_INVALID_ARGUMENT, "max_queue");
    assert_fails(fr_engine_poll(engine, 0, -2, &event, &error), FR_INVALID_ARGUMENT, "timeout_ms");
    assert_fails(fr_engine_poll(engine, 0, 0, NULL, &error), FR_INVALID_ARGUMENT, "event");
    assert_fails(fr_engine_poll(engine, FR_ANY_REQUEST, 5, &event, &error), FR_TIMEOUT, "5 ms");
    assert_fails(fr_engine_poll(engine, 77, FR_WAIT_FOREVER, &event, &error), FR_NOT_FOUND, "77");
    assert_fails(fr_engine_cancel(engine, FR_ANY_REQUEST, &error), FR_NOT_FOUND, "unknown");
    assert_fails(fr_engine_statistics(engine, NULL, &error), FR_INVALID_ARGUMENT, "statistics");
    assert_fails(fr_engine_reset_prefix_cache(NULL, &error), FR_INVALID_ARGUMENT, "engine");
    fr_engine_destroy(NULL);
    fr_event_free(NULL);
    rig_stop(engine);
}

static void a_request_is_forgotten_after_its_last_event(void **state) {
    (void)state;
    fr_engine *engine = rig_start_engine(model, "", "");
    fr_request requests[] = {rig_request(rig_prompt(0), 4, 2), rig_request(rig_prompt(1), 4, 3),
                             rig_request(rig_prompt(2), 4, 0)};
    uint64_t ids[3];
    rig_submit(engine, requests, 3, ids);
    rig_collect(engine, ids[1]);
    fr_event *event = NULL;
    assert_ok(fr_engine_cancel(engine, ids[0], &error));
    assert_ok(fr_engine_poll(engine, ids[0], 0, &event, &error));
    assert_fails(fr_engine_poll(engine, ids[0], 0, &event, &error), FR_NOT_FOUND, "polled");
    assert_fails(fr_engine_cancel(engine, ids[0], &error), FR_NOT_FOUND, "polled");

    fr_engine_destroy(engine); /* with the third still known to it */
    assert_int_equal(event->finish_reason, FR_FINISH_LENGTH);
    assert_int_equal(event->token_count, 2);
    fr_event_free(event);
}

static void a_short_request_takes_the_defaults(void **state) {
    (void)state;
    fr_engine *engine = rig_start_engine(model, "", "");
    fr_request full = rig_request(rig_prompt(0), 4, 0);
    full.struct_size = offsetof(fr_request, sampling);
    fr_request *old = malloc(full.struct_size);
    assert_non_null(old);
    memcpy(old, &full, full.struct_size);
    uint64_t id = 0;
    rig_submit(engine, old, 1, &id);
    free(old);
    assert_int_equal(rig_collect(engine, id).token_count, 128 - 4);
    rig_stop(engine);
}

static bool every_call_is_refused(fr_engine *engine, uint64_t id) {
    fr_request request = rig_request(rig_prompt(0), 4, 1);
    const fr_request *pointer = &request;
    fr_event *event;
    fr_buffer statistics;
    return fr_engine_submit(engine, &pointer, 1, &id, NULL) == FR_WRONG_STATE &&
           fr_engine_poll(engine, id, FR_WAIT_FOREVER, &event, NULL) == FR_WRONG_STATE &&
           fr_engine_cancel(engine, id, NULL) == FR_WRONG_STATE &&
           fr_engine_reset_prefix_cache(engine, NULL) == FR_WRONG_STATE &&
           fr_engine_statistics(engine, &statistics, NULL) == FR_WRONG_STATE;
}

static void a_forked_child_is_refused(void **state) {
    (void)state;
    fr_engine *engine = rig_start_engine(model, "", "");
    fr_request request = rig_request(rig_prompt(0), 4, 100);
    uint64_t id = 0;
    rig_submit(engine, &request, 1, &id);
    pid_t child = fork();
    if (child == 0) {
        alarm(RIG_PATIENCE_MS / 1000);
        bool refused = every_call_is_refused(engine, id);
        fr_engine_destroy(engine);
        _exit(!refused);
    }
    int status = -1;
    assert_int_equal(waitpid(child, &status, 0), child);
    assert_int_equal(status, 0);
    assert_int_equal(rig_collect(engine, id).token_count, 100);
    rig_stop(engine);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(refuses_bad_options_and_then_starts),
        cmocka_unit_test(sizes_the_cache),
        cmocka_unit_test(a_memory_fraction_is_filled_and_not_exceeded),
        cmocka_unit_test(refuses_bad_requests),
        cmocka_unit_test(refuses_bad_calls),
        cmocka_unit_test(a_request_is_forgotten_after_its_last_event),
        cmocka_unit_test(a_short_request_takes_the_defaults),
        cmocka_unit_test(a_forked_child_is_refused),
    };
    model = tiny_model_open(TINY_TWO_GROUPS, "\"max_sequences\": 8, \"max_context\": 128");
    int failed = cmocka_run_group_tests(tests, NULL, NULL);
    fr_model_close(model);
    return failed;
}
