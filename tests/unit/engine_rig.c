#include "engine_rig.h"

#include "support/msgpack_json.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

fr_status rig_try_start(fr_model *model, const char *options, fr_engine **engine,
                        fr_error *error_out) {
    char json[512];
    fr_buffer packed;
    (void)snprintf(json, sizeof json, "{%s}", options);
    assert_ok(fr_msgpack_from_json(json, &packed, &error));
    fr_status status = fr_engine_create(model, &packed, engine, error_out);
    fr_buffer_free(&packed);
    return status;
}

fr_engine *rig_start_engine(fr_model *model, const char *options, const char *more_options) {
    char all[256];
    (void)snprintf(all, sizeof all, "\"cache_tokens\": 4096, \"block_size\": 16%s%s%s%s",
                   *options ? ", " : "", options, *more_options ? ", " : "", more_options);
    fr_engine *engine = NULL;
    assert_ok(rig_try_start(model, all, &engine, &error));
    return engine;
}

void rig_stop(fr_engine *engine) {
    assert_int_equal(rig_statistic(engine, "waiting"), 0);
    assert_int_equal(rig_statistic(engine, "running"), 0);
    assert_int_equal(rig_statistic(engine, "blocks_used"), 0);
    fr_event *event;
    assert_int_equal(fr_engine_poll(engine, FR_ANY_REQUEST, 0, &event, NULL), FR_TIMEOUT);
    fr_engine_destroy(engine);
}

static int64_t take_integer(fr_buffer *packed, const char *key) {
    json_object *map = NULL;
    int64_t value = 0;
    assert_ok(msgpack_decode(packed, &map, &error));
    assert_true(json_as_integer(json_find(map, key), &value));
    json_object_put(map);
    fr_buffer_free(packed);
    return value;
}

int64_t rig_statistic(fr_engine *engine, const char *key) {
    fr_buffer packed;
    assert_ok(fr_engine_statistics(engine, &packed, &error));
    return take_integer(&packed, key);
}

int64_t rig_model_statistic(const fr_model *model, const char *key) {
    fr_buffer packed;
    assert_ok(fr_model_statistics(model, &packed, &error));
    return take_integer(&packed, key);
}

static int32_t prompts[RIG_MAX_REQUESTS][RIG_MAX_TOKENS];

static void make_prompts(void) {
    unsigned seed = 1;
    for (int number = 0; number < RIG_MAX_REQUESTS; number++) {
        prompts[number][0] = number;
        for (int i = 1; i < RIG_MAX_TOKENS; i++) {
            prompts[number][i] = rand_r(&seed) % TINY_VOCABULARY;
        }
    }
}

const int32_t *rig_prompt(int number) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, make_prompts);
    return prompts[number];
}

fr_request rig_request(const int32_t *prompt, int32_t length, int32_t max_tokens) {
    static const fr_sampling greedy = {FR_SIZED(fr_sampling)};
    return (fr_request){FR_SIZED(fr_request),  .flags = FR_REQUEST_NO_TEXT, .tokens = prompt,
                        .token_count = length, .max_tokens = max_tokens,    .sampling = &greedy};
}

void rig_submit(fr_engine *engine, const fr_request *requests, int32_t count, uint64_t *ids) {
    const fr_request *pointers[RIG_MAX_REQUESTS];
    for (int32_t i = 0; i < count; i++) {
        pointers[i] = &requests[i];
    }
    assert_ok(fr_engine_submit(engine, pointers, count, ids, &error));
}

static void add_scores(scored_token *scores, int32_t *count, const fr_logprobs *added) {
    assert_in_range(*count + added->count, 0, RIG_MAX_TOKENS);
    assert_in_range(added->top_count, 0, RIG_MAX_TOP);
    for (int32_t i = 0; i < added->count; i++) {
        scored_token *score = &scores[(*count)++];
        *score = (scored_token){added->tokens[i], added->logprobs[i], added->ranks[i]};
        for (int32_t k = 0; k < added->top_count; k++) {
            score->top_tokens[k] = added->top_tokens[i * added->top_count + k];
            score->top_logprobs[k] = added->top_logprobs[i * added->top_count + k];
        }
    }
}

void rig_add_event(outcome *result, const fr_event *event) {
    assert_in_range(result->token_count + event->token_count, 0, RIG_MAX_TOKENS);
    memcpy(result->tokens + result->token_count, event->tokens,
           (size_t)event->token_count * sizeof(int32_t));
    result->token_count += event->token_count;
    assert_true(result->text_size + event->text_size < sizeof result->text);
    assert_int_equal(event->text[event->text_size], '\0');
    memcpy(result->text + result->text_size, event->text, event->text_size);
    result->text_size += event->text_size;
    if (event->logprobs) {
        assert_int_equal(event->logprobs->count, event->token_count);
        add_scores(result->scores, &result->score_count, event->logprobs);
    }
    if (event->prompt_logprobs) {
        assert_int_equal(result->events, 0);
        add_scores(result->prompt_scores, &result->prompt_score_count, event->prompt_logprobs);
    }
    assert_int_equal(event->error != NULL, event->finish_reason == FR_FINISH_ERROR);
    if (event->error) {
        result->error = *event->error;
    }
    result->finish_reason = event->finish_reason;
    result->prompt_tokens = event->prompt_tokens;
    result->cached_tokens = event->cached_tokens;
    result->preemptions = event->preemptions;
    result->events++;
}

void rig_poll(fr_engine *engine, uint64_t id, outcome *result) {
    fr_event *event = NULL;
    assert_ok(fr_engine_poll(engine, id, RIG_PATIENCE_MS, &event, &error));
    assert_int_equal(event->request, id);
    rig_add_event(result, event);
    fr_event_free(event);
}

outcome rig_collect(fr_engine *engine, uint64_t id) {
    outcome result = {0};
    while (result.finish_reason == FR_UNFINISHED) {
        rig_poll(engine, id, &result);
    }
    return result;
}

outcome rig_run(fr_engine *engine, fr_request request) {
    uint64_t id = 0;
    rig_submit(engine, &request, 1, &id);
    return rig_collect(engine, id);
}

void assert_same_outcome(const outcome *actual, const outcome *expected) {
    assert_string_equal(actual->error.message, expected->error.message);
    assert_int_equal(actual->finish_reason, expected->finish_reason);
    assert_int_equal(actual->token_count, expected->token_count);
    assert_int_equal(actual->text_size, expected->text_size);
    assert_memory_equal(actual->tokens, expected->tokens, sizeof actual->tokens);
    assert_memory_equal(actual->text, expected->text, sizeof actual->text);
    assert_memory_equal(actual->scores, expected->scores, sizeof actual->scores);
    assert_memory_equal(actual->prompt_scores, expected->prompt_scores,
                        sizeof actual->prompt_scores);
}
