/* Drafting with a random head: the step API's rules, and the engine on top of it. */
#include "engine_rig.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { PROMPT = 30, COLUMNS = 4, HEAD_VOCABULARY = 2 };

#define TARGET TINY_TWO_GROUPS ", \"num_hidden_layers\": 4"

static fr_model *open_with_head(void) {
    char folder[] = "/tmp/ferrule-head-XXXXXX";
    char path[64];
    char options[128];
    assert_non_null(mkdtemp(folder));
    (void)snprintf(path, sizeof path, "%s/config.json", folder);
    FILE *file = fopen(path, "w");
    assert_non_null(file);
    assert_true(
        fprintf(file,
                "{\"draft_vocab_size\": %d, \"hidden_size\": %d, \"intermediate_size\": 72, "
                "\"num_attention_heads\": 4, \"num_key_value_heads\": 1}",
                HEAD_VOCABULARY, TINY_WIDTH) > 0);
    assert_int_equal(fclose(file), 0);
    (void)snprintf(options, sizeof options, "\"draft\": \"%s\", \"draft_tokens\": 3", folder);
    fr_model *model = tiny_model_open(TARGET, options);
    assert_int_equal(unlink(path), 0);
    assert_int_equal(rmdir(folder), 0);
    return model;
}

/* One prompt that has been run, with blocks of 16 in each group's own arena. */
typedef struct drafting_host {
    fr_model *model;
    int32_t table[COLUMNS];
    const int32_t *tables[3];
    fr_batch batch;
    fr_step *step;
} drafting_host;

static void start(drafting_host *host, fr_model *model) {
    static const int32_t counts[] = {5, 5, 5};
    static const int32_t arenas[] = {0, 1, 2};
    static const int32_t widths[] = {COLUMNS, COLUMNS, COLUMNS};
    static const int32_t first = 0;
    static const int32_t length = PROMPT;
    *host = (drafting_host){model, {3, 1, 4, 2}, {host->table, host->table, host->table}};
    host->batch = (fr_batch){FR_SIZED(fr_batch), 1,     rig_prompt(0), &first, &length, NULL,
                             host->tables,       widths};
    fr_cache_layout layout = {FR_SIZED(fr_cache_layout), 3, counts, arenas};
    assert_ok(fr_model_load(model, &error));
    assert_ok(fr_model_allocate_cache(model, &layout, &error));
    assert_ok(fr_step_forward(model, &host->batch, &host->step, &error));
}

static fr_status draft(drafting_host *host, int32_t length, int32_t verified, int32_t wanted,
                       fr_error *error) {
    fr_draft_row row = {rig_prompt(0), length, verified, wanted};
    return fr_step_draft(host->step, &host->batch, &row, sizeof row, error);
}

static void drafting_leaves_the_steps_own_results(void **state) {
    (void)state;
    drafting_host host;
    float before[TINY_VOCABULARY];
    float after[TINY_VOCABULARY];
    float of_head[HEAD_VOCABULARY];
    fr_step_result result = {FR_SIZED(fr_step_result)};
    start(&host, open_with_head());
    assert_ok(fr_step_sample(host.step, NULL, 0, &error));
    assert_ok(fr_step_wait(host.step, &result, &error));
    assert_null(result.drafts);
    int32_t token = result.tokens[0];
    assert_ok(fr_step_read_logits(host.step, 0, 1, before, &error));

    assert_ok(draft(&host, PROMPT + 1, 0, FR_MAX_DRAFTS, &error));
    assert_ok(fr_step_wait(host.step, &result, &error));
    assert_int_equal(result.draft_counts[0], 3);
    assert_ok(fr_step_read_draft_logits(host.step, 0, of_head, &error));
    assert_int_equal(result.drafts[2], of_head[1] > of_head[0]);
    assert_int_equal(result.tokens[0], token);
    assert_ok(fr_step_read_logits(host.step, 0, 1, after, &error));
    assert_memory_equal(before, after, sizeof before);
    fr_model_close(host.model);
}

static void bad_drafting_is_refused(void **state) {
    (void)state;
    drafting_host host;
    float logits[HEAD_VOCABULARY];
    start(&host, open_with_head());
    assert_fails(fr_step_read_draft_logits(host.step, 0, logits, &error), FR_WRONG_STATE,
                 "no drafts");
    assert_fails(draft(&host, PROMPT + 2, 0, 1, &error), FR_INVALID_ARGUMENT, "2 to 31 tokens");
    assert_fails(draft(&host, 1, 0, 1, &error), FR_INVALID_ARGUMENT, "2 to 31 tokens");
    assert_fails(draft(&host, PROMPT, PROMPT, 1, &error), FR_INVALID_ARGUMENT, "verified");
    assert_fails(draft(&host, PROMPT, 0, -1, &error), FR_INVALID_ARGUMENT, "want -1");
    const int32_t history[] = {1, TINY_VOCABULARY};
    fr_draft_row row = {history, 2};
    assert_fails(fr_step_draft(host.step, &host.batch, &row, sizeof row, &error),
                 FR_INVALID_ARGUMENT, "token id 301");
    assert_fails(fr_step_draft(host.step, &host.batch, &row, 8, &error), FR_INVALID_ARGUMENT,
                 "row_size");
    host.table[1] = 0;
    assert_fails(draft(&host, PROMPT, 0, 1, &error), FR_INVALID_ARGUMENT, "block id 0");
    host.table[1] = 1;
    host.batch.sequence_count = 2;
    assert_fails(draft(&host, PROMPT, 0, 1, &error), FR_INVALID_ARGUMENT, "the step had 1");
    host.batch.sequence_count = 1;
    assert_ok(draft(&host, PROMPT, 0, 0, &error));
    assert_fails(fr_step_read_draft_logits(host.step, 0, logits, &error), FR_INVALID_ARGUMENT,
                 "no row");
    fr_model_close(host.model);

    start(&host, tiny_model_open(TARGET, ""));
    assert_fails(draft(&host, PROMPT, 0, 1, &error), FR_WRONG_STATE, "no drafter");
    fr_model_close(host.model);
}

enum { REQUESTS = 4, OUTPUT = 60 };

typedef float request_logits[OUTPUT][TINY_VOCABULARY];

/* The bias leaves the tokens that the head can draft. One request is cancelled on the way.
 * Returns the number of steps. */
static int64_t run_requests(fr_model *model, outcome *results, request_logits *logits) {
    static const int32_t tokens[] = {0, 1};
    static const float bias[] = {100, 100};
    const fr_sampling sampling = {FR_SIZED(fr_sampling), 1, 7, .bias_count = 2, tokens, bias};
    fr_request requests[REQUESTS + 1];
    uint64_t ids[REQUESTS + 1];
    for (int i = 0; i <= REQUESTS; i++) {
        requests[i] = rig_request(rig_prompt(i), 1 + 20 * i, OUTPUT);
        requests[i].sampling = &sampling;
        requests[i].flags |= FR_REQUEST_LOGPROBS | FR_REQUEST_IGNORE_EOS;
    }
    requests[0].logits = (*logits)[0];
    requests[0].logits_rows = OUTPUT;
    fr_engine *engine = rig_start_engine(model, "\"cache_tokens\": 256", "");
    rig_submit(engine, requests, REQUESTS + 1, ids);
    for (int i = 0; i < REQUESTS; i++) {
        results[i] = rig_collect(engine, ids[i]);
        assert_ok(fr_engine_cancel(engine, ids[REQUESTS], &error));
    }
    rig_collect(engine, ids[REQUESTS]);
    int64_t steps = rig_statistic(engine, "steps");
    rig_stop(engine);
    fr_model_close(model);
    return steps;
}

static void the_engine_gives_the_same_tokens_and_logits_in_fewer_steps(void **state) {
    (void)state;
    static outcome plain[REQUESTS];
    static outcome drafted[REQUESTS];
    static request_logits plain_logits;
    static request_logits drafted_logits;
    int64_t steps = run_requests(tiny_model_open(TARGET, ""), plain, &plain_logits);
    for (int with_head = 0; with_head < 2; with_head++) {
        fr_model *model =
            with_head ? open_with_head()
                      : tiny_model_open(TARGET, "\"draft\": \"ngram\", \"draft_tokens\": 5");
        assert_true(run_requests(model, drafted, &drafted_logits) < steps * 9 / 10);
        assert_memory_equal(drafted_logits, plain_logits, sizeof plain_logits);
        for (int i = 0; i < REQUESTS; i++) {
            assert_same_outcome(&drafted[i], &plain[i]);
        }
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(drafting_leaves_the_steps_own_results),
        cmocka_unit_test(bad_drafting_is_refused),
        cmocka_unit_test(the_engine_gives_the_same_tokens_and_logits_in_fewer_steps),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
