/* The step API, driven as a foreign scheduler would. */
#include "step_rig.h"

#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

typedef float logit_row[TINY_VOCABULARY];

enum { LAST = STEP_PROMPT - 1 };

static int open_host(void **state) {
    static step_host host;
    step_host_open(&host, "", "\"max_batch_tokens\": 80, \"max_outputs\": 8");
    *state = &host;
    return 0;
}

static int close_host(void **state) {
    fr_model_close(((step_host *)*state)->model);
    return 0;
}

static void a_rollback_is_a_lower_start(void **state) {
    step_host *host = *state;
    logit_row whole;
    logit_row again;
    step_host_logits(host, 0, STEP_PROMPT, whole);
    host->prompt[60]++;
    step_host_logits(host, 55, 15, again);
    assert_memory_not_equal(again, whole, sizeof whole);
    host->prompt[60]--;
    step_host_logits(host, 58, 12, again);
    assert_memory_equal(again, whole, sizeof whole);
}

/* Overwrites blocks with one that the prompt does not reach. */
static void spoil(step_host *host, const int32_t *blocks, int32_t count) {
    const int32_t *unused = &host->tables[1][STEP_COLUMNS - 1];
    for (int32_t i = 0; i < count; i++) {
        assert_ok(fr_cache_copy_blocks(host->model, 0, unused, &blocks[i], 1, &error));
    }
}

static void blocks_before_the_window_are_not_needed(void **state) {
    step_host *host = *state;
    logit_row whole;
    logit_row again;
    step_host_logits(host, 0, STEP_PROMPT, whole);
    int32_t first_visible = LAST - TINY_WINDOW + 1;
    spoil(host, host->tables[1], first_visible);
    memset(host->tables[1], 0, (size_t)first_visible * sizeof(int32_t));
    step_host_logits(host, LAST, 1, again);
    assert_memory_equal(again, whole, sizeof whole);

    spoil(host, &host->tables[1][first_visible], 1);
    step_host_logits(host, LAST, 1, again);
    assert_memory_not_equal(again, whole, sizeof whole);
}

static void a_copied_block_stands_in_for_its_source(void **state) {
    step_host *host = *state;
    logit_row whole;
    logit_row again;
    step_host_logits(host, 0, STEP_PROMPT, whole);
    int32_t *moved = &host->tables[0][2];
    int32_t spare = host->tables[0][STEP_COLUMNS - 1];
    assert_ok(fr_cache_copy_blocks(host->model, 0, moved, &spare, 1, &error));
    spoil(host, moved, 1);
    *moved = spare;
    step_host_logits(host, LAST, 1, again);
    assert_memory_equal(again, whole, sizeof whole);

    const int32_t null_block = 0;
    assert_fails(fr_cache_copy_blocks(host->model, 0, moved, &null_block, 1, &error),
                 FR_INVALID_ARGUMENT, "block id 0");
    assert_fails(fr_cache_copy_blocks(host->model, 1, moved, moved, 1, &error), FR_INVALID_ARGUMENT,
                 "no arena 1");
}

static void two_steps_fly_and_the_second_takes_the_first_ones_token(void **state) {
    step_host *host = *state;
    logit_row first_logits;
    step_host_logits(host, 0, LAST, first_logits);

    fr_step *first = step_host_forward(host, step_host_batch(host, 0, LAST, 3));
    assert_ok(fr_step_sample(first, NULL, 0, &error));
    host->prompt[LAST] = FR_PREVIOUS_TOKEN(2);
    fr_step *second = step_host_forward(host, step_host_batch(host, LAST, 1, 1));
    fr_step *third;
    assert_fails(fr_step_forward(host->model, &host->batch, &third, &error), FR_BUSY, "two steps");

    logit_row chained;
    logit_row direct;
    fr_step_result result = {FR_SIZED(fr_step_result)};
    assert_ok(fr_step_read_logits(second, 0, 1, chained, &error));
    assert_ok(fr_step_read_logits(first, 2, 1, direct, &error));
    assert_memory_equal(direct, first_logits, sizeof direct);
    assert_ok(fr_step_wait(first, &result, &error));
    assert_int_equal(result.row_count, 3);
    host->prompt[LAST] = result.tokens[2];
    fr_step_release(first);
    fr_step_release(second);
    assert_fails(fr_step_wait(first, NULL, &error), FR_WRONG_STATE, "released");
    step_host_logits(host, LAST, 1, direct);
    assert_memory_equal(chained, direct, sizeof direct);
}

static void assert_refused(step_host *host, const char *words) {
    fr_step *step;
    assert_fails(fr_step_forward(host->model, &host->batch, &step, &error), FR_INVALID_ARGUMENT,
                 words);
}

static void a_bad_batch_is_refused_and_changes_nothing(void **state) {
    step_host *host = *state;
    logit_row whole;
    logit_row again;
    step_host_logits(host, 0, STEP_PROMPT, whole);

    const int32_t bad_tokens[] = {TINY_VOCABULARY, FR_NO_TOKEN, FR_PREVIOUS_TOKEN(0), INT32_MIN};
    for (size_t i = 0; i < sizeof bad_tokens / sizeof bad_tokens[0]; i++) {
        step_host_batch(host, 3, 1, 1)->tokens = &bad_tokens[i];
        assert_refused(host, "out of range");
    }
    step_host_batch(host, 0, 9, 9);
    assert_refused(host, "max_outputs");
    step_host_batch(host, 0, 81, 1);
    assert_refused(host, "max_batch_tokens");
    step_host_batch(host, 0, INT32_MAX, 1);
    assert_refused(host, "over the context");
    step_host_batch(host, 0, 2, 3);
    assert_refused(host, "2 tokens and 3 outputs");
    step_host_batch(host, 0, 1, 1);
    host->start = STEP_COLUMNS;
    assert_refused(host, "needs 129 columns");
    const int32_t bad_starts[] = {-1, INT32_MIN, TINY_CONTEXT, INT32_MAX};
    for (size_t i = 0; i < sizeof bad_starts / sizeof bad_starts[0]; i++) {
        step_host_batch(host, 0, 1, 1);
        host->start = bad_starts[i];
        assert_refused(host, bad_starts[i] < 0 ? "has start -" : "over the context");
    }
    step_host_batch(host, 0, 0, 0);
    assert_refused(host, "0 tokens");
    step_host_batch(host, 0, -1, -1);
    assert_refused(host, "-1 tokens");
    step_host_batch(host, 0, 1, -1);
    assert_refused(host, "-1 outputs");
    step_host_batch(host, 0, 1, 1)->table_rows = (const int32_t[]){-1};
    assert_refused(host, "in row -1");
    step_host_batch(host, 0, 1, 1)->table_widths = (const int32_t[]){STEP_COLUMNS, -1};
    assert_refused(host, "group 1's block table, which has -1");
    step_host_batch(host, 0, 1, 1);
    host->table_pointers[1] = NULL;
    assert_refused(host, "group 1's block table, which has 0");
    step_host_batch(host, 0, 1, 1)->block_tables = NULL;
    assert_refused(host, "lacks its");
    step_host_batch(host, 0, 1, 1)->sequence_count = INT32_MAX;
    assert_refused(host, "max_sequences");
    step_host_batch(host, 0, 1, 1)->sequence_count = 0;
    assert_refused(host, "0 sequences");
    step_host_batch(host, 0, 1, 1)->struct_size = 0;
    assert_refused(host, "FR_SIZED(fr_batch)");
    const int32_t bad_blocks[] = {0, -1, STEP_BLOCKS};
    int32_t good_block = host->tables[0][1];
    for (size_t i = 0; i < sizeof bad_blocks / sizeof bad_blocks[0]; i++) {
        host->tables[0][1] = bad_blocks[i];
        step_host_batch(host, 20, 1, 1);
        assert_refused(host, "column 1 of group 0");
    }
    host->tables[0][1] = good_block;

    step_host_logits(host, LAST, 1, again);
    assert_memory_equal(again, whole, sizeof whole);
}

static void a_batch_may_be_shorter_or_longer_than_ours(void **state) {
    step_host *host = *state;
    logit_row whole;
    logit_row again;
    step_host_logits(host, 0, STEP_PROMPT, whole);
    const uint32_t sizes[] = {offsetof(fr_batch, table_rows), sizeof(fr_batch) + 16};
    for (size_t i = 0; i < 2; i++) {
        char *exact = memset(test_malloc(sizes[i]), 0x55, sizes[i]);
        step_host_batch(host, LAST, 1, 1)->struct_size = sizes[i];
        memcpy(exact, &host->batch, i == 0 ? sizes[i] : sizeof(fr_batch));
        fr_step *step = step_host_forward(host, (const fr_batch *)exact);
        assert_ok(fr_step_read_logits(step, 0, 1, again, &error));
        assert_memory_equal(again, whole, sizeof whole);
        fr_step_release(step);
        test_free(exact);
    }
}

static void a_forked_child_is_refused(void **state) {
    step_host *host = *state;
    pid_t child = fork();
    if (child == 0) {
        fr_step *step;
        fr_status status =
            fr_step_forward(host->model, step_host_batch(host, 0, 1, 1), &step, NULL);
        fr_model_close(host->model);
        _exit(status);
    }
    int outcome = 0;
    assert_int_equal(waitpid(child, &outcome, 0), child);
    assert_true(WIFEXITED(outcome));
    assert_int_equal(WEXITSTATUS(outcome), FR_WRONG_STATE);
}

static void the_stages_come_in_order(void **state) {
    (void)state;
    fr_model *model = tiny_model_open(TINY_LLAMA, "");
    int32_t blocks = 4;
    fr_cache_layout layout = {FR_SIZED(fr_cache_layout), 1, &blocks};
    uint64_t budget = 0;
    assert_fails(fr_model_cache_budget(model, &budget, &error), FR_WRONG_STATE, "fr_model_load");
    assert_fails(fr_model_allocate_cache(model, &layout, &error), FR_WRONG_STATE, "fr_model_load");
    assert_ok(fr_model_load(model, &error));
    assert_fails(fr_model_warm_up(model, &error), FR_WRONG_STATE, "fr_model_allocate_cache");
    assert_ok(fr_model_cache_budget(model, &budget, &error));
    assert_true(budget > 0);

    assert_ok(fr_model_allocate_cache(model, &layout, &error));
    blocks = 1;
    assert_fails(fr_model_allocate_cache(model, &layout, &error), FR_INVALID_ARGUMENT,
                 "null block");
    assert_ok(fr_model_warm_up(model, &error));
    blocks = 9;
    assert_ok(fr_model_allocate_cache(model, &layout, &error));
    assert_ok(
        fr_cache_copy_blocks(model, 0, (const int32_t[]){1}, (const int32_t[]){8}, 1, &error));
    fr_model_close(model);
}

static void read_tap(step_host *host, int32_t tap, float rows[STEP_PROMPT][TINY_WIDTH]) {
    fr_step *step = step_host_forward(host, step_host_batch(host, 0, STEP_PROMPT, 1));
    assert_ok(fr_step_read_tap(step, tap, rows[0], &error));
    assert_fails(fr_step_read_tap(step, 2, rows[0], &error), FR_INVALID_ARGUMENT, "no tap 2");
    fr_step_release(step);
}

/* A layer's input is the same in a model that ends before that layer. */
static void taps_give_the_stream_on_every_row(void **state) {
    (void)state;
    static float rows[3][STEP_PROMPT][TINY_WIDTH];
    step_host host;
    step_host_open(&host, "", "\"taps\": [2, 3]");
    read_tap(&host, 0, rows[0]);
    read_tap(&host, 1, rows[1]);
    fr_model_close(host.model);
    step_host_open(&host, ", \"num_hidden_layers\": 2", "\"taps\": [\"model.norm.input\"]");
    read_tap(&host, 0, rows[2]);
    fr_model_close(host.model);
    assert_memory_equal(rows[0], rows[2], sizeof rows[0]);
    assert_memory_not_equal(rows[0][0], rows[1][0], sizeof rows[0][0]);

    assert_fails(tiny_model_try_open(TINY_LLAMA, "\"taps\": [4]", &host.model, &error),
                 FR_INVALID_ARGUMENT, "no value to tap for 4");
}

int main(void) {
    const struct CMUnitTest tests[] = {
#define with_host(test) cmocka_unit_test_setup_teardown(test, open_host, close_host)
        with_host(a_rollback_is_a_lower_start),
        with_host(blocks_before_the_window_are_not_needed),
        with_host(a_copied_block_stands_in_for_its_source),
        with_host(two_steps_fly_and_the_second_takes_the_first_ones_token),
        with_host(a_bad_batch_is_refused_and_changes_nothing),
        with_host(a_batch_may_be_shorter_or_longer_than_ours),
        with_host(a_forked_child_is_refused),
        cmocka_unit_test(the_stages_come_in_order),
        cmocka_unit_test(taps_give_the_stream_on_every_row),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
