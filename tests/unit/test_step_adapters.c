/* Routing and adapters: the step API's rules, and the engine's. */
#include "engine_rig.h"
#include "step_rig.h"
#include "tiny_adapter.h"

enum { CONTROL = 290, LENGTH = 20 };

#define SWITCH                                                                                     \
    "\"model_type\": \"granite_switch\", \"switch_type\": \"multi\", \"num_hidden_layers\": 4, "   \
    "\"num_adapters\": 1, \"adapter_names\": [\"inner\"], \"adapter_token_ids\": [290], "          \
    "\"adapter_substitute_token_ids\": [7], \"adapter_ranks\": [8], \"attention_multiplier\": 0.2"
#define SHADOWS SWITCH ", \"dual_stream\": true, \"cross_stream_rank\": 4"

static tiny_adapter lora;

static int write_adapter(void **state) {
    (void)state;
    lora = tiny_adapter_write("model.layers.0.self_attn.o_proj", 0);
    return 0;
}

static int remove_adapter(void **state) {
    (void)state;
    tiny_adapter_remove(&lora);
    return 0;
}

static void start(step_host *host, fr_model *model) {
    *host = (step_host){model};
    for (int32_t i = 0; i < STEP_COLUMNS; i++) {
        host->tables[0][i] = i + 1;
    }
    memcpy(host->prompt, rig_prompt(0), sizeof host->prompt);
    const fr_cache_layout layout = {FR_SIZED(fr_cache_layout), 1, (const int32_t[]){STEP_BLOCKS}};
    assert_ok(fr_model_load(model, &error));
    assert_ok(fr_model_allocate_cache(model, &layout, &error));
}

static void read_logits(step_host *host, const fr_batch *batch, float *logits) {
    fr_step *step = step_host_forward(host, batch);
    assert_ok(fr_step_read_logits(step, 0, 1, logits, &error));
    fr_step_release(step);
}

static void a_host_that_does_not_route_is_refused(void **state) {
    step_host host;
    start(&host, tiny_model_open(*state, ""));
    host.prompt[5] = CONTROL;
    float whole[TINY_VOCABULARY];
    float resumed[TINY_VOCABULARY];
    step_host_logits(&host, 0, LENGTH, whole);

    fr_step *step;
    fr_batch *batch = step_host_batch(&host, LENGTH - 1, 1, 1);
    assert_fails(fr_step_forward(host.model, batch, &step, &error), FR_INVALID_ARGUMENT, "carry");
    uint64_t carry = 0;
    batch->carries = &carry;
    read_logits(&host, batch, resumed);
    assert_memory_not_equal(resumed, whole, sizeof whole);
    assert_ok(fr_model_route_tokens(host.model, &carry, host.prompt, LENGTH - 1, NULL, &error));
    read_logits(&host, batch, resumed);
    assert_memory_equal(resumed, whole, sizeof whole);
    carry = 2;
    assert_fails(fr_step_forward(host.model, batch, &step, &error), FR_PLUGIN_ERROR, "adapter 2");
    fr_model_close(host.model);
}

/* The step is released unread, so only the next one can put its cache right. */
static void a_guess_is_mended_before_the_next_step(void **state) {
    step_host host;
    start(&host, tiny_model_open(*state, ""));
    fr_step *step = step_host_forward(&host, step_host_batch(&host, 0, LENGTH, 1));
    fr_sample_row forced = {.flags = FR_ROW_SCORE, .token = CONTROL};
    assert_ok(fr_step_sample(step, &forced, sizeof forced, &error));
    fr_step_release(step);

    uint64_t carry = 0;
    host.prompt[LENGTH] = FR_PREVIOUS_TOKEN(0);
    step_host_batch(&host, LENGTH, 2, 0)->carries = &carry;
    fr_step_release(step_host_forward(&host, &host.batch));
    host.prompt[LENGTH] = CONTROL;
    assert_ok(fr_model_route_tokens(host.model, &carry, host.prompt, LENGTH + 2, NULL, &error));
    step_host_batch(&host, LENGTH + 2, 1, 1)->carries = &carry;
    float guessed[TINY_VOCABULARY];
    float whole[TINY_VOCABULARY];
    read_logits(&host, &host.batch, guessed);
    step_host_logits(&host, 0, LENGTH + 3, whole);
    assert_memory_equal(guessed, whole, sizeof whole);
    assert_int_equal(rig_model_statistic(host.model, "repeated_steps"), 1);
    fr_model_close(host.model);
}

static void shadows_come_on_top_of_the_limits(void **state) {
    (void)state;
    step_host host;
    start(&host, tiny_model_open(SHADOWS, "\"max_batch_tokens\": 20, \"max_outputs\": 20"));
    host.prompt[0] = CONTROL;
    fr_step_release(step_host_forward(&host, step_host_batch(&host, 0, LENGTH, LENGTH)));
    fr_step_release(step_host_forward(&host, step_host_batch(&host, 0, LENGTH, 0)));
    assert_int_equal(rig_model_statistic(host.model, "shadow_rows"), LENGTH);
    fr_model_close(host.model);
}

static fr_adapter_choice choose(fr_model *model, const char *name) {
    fr_adapter_choice choice = {FR_SIZED(fr_adapter_choice)};
    assert_ok(
        fr_model_choose_adapter(model, name, rig_prompt(0), 0, FR_FIND_START, &choice, &error));
    return choice;
}

static void an_id_outlives_no_adapter(void **state) {
    (void)state;
    step_host host;
    fr_model *model = tiny_model_open(TINY_LLAMA, "");
    assert_ok(fr_model_load_adapter(model, "a", lora.folder, &error));
    start(&host, model);
    fr_adapter_choice early = choose(model, "a");
    float base[TINY_VOCABULARY];
    float before[TINY_VOCABULARY];
    float after[TINY_VOCABULARY];
    step_host_logits(&host, 0, LENGTH, base);
    host.batch.adapters = &early.adapter;
    read_logits(&host, &host.batch, before);
    assert_memory_not_equal(before, base, sizeof base);

    fr_step *step;
    assert_ok(fr_model_load_adapter(model, "a", lora.folder, &error));
    assert_fails(fr_step_forward(model, &host.batch, &step, &error), FR_INVALID_ARGUMENT,
                 "unloaded");
    fr_adapter_choice late = choose(model, "a");
    assert_memory_equal(late.cache_key, early.cache_key, sizeof late.cache_key);
    host.batch.adapters = &late.adapter;
    read_logits(&host, &host.batch, after);
    assert_memory_equal(after, before, sizeof after);
    assert_fails(fr_model_unload_adapter(model, "b", &error), FR_NOT_FOUND, "the model has a");
    assert_fails(fr_model_load_adapter(model, "b", "/tmp", &error), FR_NOT_FOUND, "adapter_config");
    fr_model_close(model);
}

static void an_adapter_in_use_stays(void **state) {
    fr_model *model = tiny_model_open(SWITCH, "");
    fr_engine *engine = rig_start_engine(model, *state, "\"cache_tokens\": 1024");
    assert_ok(fr_engine_load_adapter(engine, "a", lora.folder, &error));
    /* Each fills the whole cache, so the last is far from finished. */
    fr_request requests[RIG_MAX_REQUESTS];
    uint64_t ids[RIG_MAX_REQUESTS];
    for (int i = 0; i < RIG_MAX_REQUESTS; i++) {
        requests[i] = rig_request(rig_prompt(0), 1, 0);
        requests[i].adapter = "a";
    }
    rig_submit(engine, requests, RIG_MAX_REQUESTS, ids);
    assert_fails(fr_engine_unload_adapter(engine, "a", &error), FR_BUSY, "unfinished");
    assert_fails(fr_engine_load_adapter(engine, "a", lora.folder, &error), FR_BUSY, "unfinished");
    assert_ok(fr_engine_load_adapter(engine, "b", lora.folder, &error));
    for (int i = 0; i < RIG_MAX_REQUESTS; i++) {
        fr_event *event;
        assert_ok(fr_engine_cancel(engine, ids[i], &error));
        assert_ok(fr_engine_poll(engine, ids[i], 0, &event, &error));
        fr_event_free(event);
    }
    assert_ok(fr_engine_unload_adapter(engine, "a", &error));
    const fr_request *request = requests;
    assert_fails(fr_engine_submit(engine, &request, 1, ids, &error), FR_NOT_FOUND, "inner, b");
    requests[0].adapter = "inner";
    assert_fails(fr_engine_submit(engine, &request, 1, ids, &error), FR_INVALID_ARGUMENT, "(290)");
    rig_stop(engine);
    fr_model_close(model);
}

#define ON_ONE_AND_TWO_STREAMS(test)                                                               \
    {#test, test, NULL, NULL, SWITCH}, { #test " (shadows)", test, NULL, NULL, SHADOWS }

int main(void) {
    const struct CMUnitTest tests[] = {
        ON_ONE_AND_TWO_STREAMS(a_host_that_does_not_route_is_refused),
        ON_ONE_AND_TWO_STREAMS(a_guess_is_mended_before_the_next_step),
        cmocka_unit_test(shadows_come_on_top_of_the_limits),
        cmocka_unit_test(an_id_outlives_no_adapter),
        WITH_AND_WITHOUT_OVERLAP(an_adapter_in_use_stays),
    };
    return cmocka_run_group_tests(tests, write_adapter, remove_adapter);
}
