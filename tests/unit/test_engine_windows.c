/* Window groups give back the blocks that a sequence has passed. */
#include "engine/block_tables.h"
#include "engine_rig.h"

enum { WINDOW = 10, FULL_BLOCK = 8, WINDOW_BLOCK = 4, WINDOW_BLOCKS = 16 };

#define ONLY_WINDOWS "\"model_type\": \"mistral\", \"sliding_window\": 24"

static block_tables make_tables(void) {
    group_settings groups[] = {{FULL_BLOCK, 400},
                               {WINDOW_BLOCK, WINDOW_BLOCKS * WINDOW_BLOCK, WINDOW}};
    engine_settings settings = {
        .groups = groups, .group_count = 2, .max_length = 400, .max_sequences = 2};
    block_tables tables;
    assert_true(block_tables_init(&tables, &settings, (prefix_key){1, 2}));
    return tables;
}

/* A token at a time. Returns the most window blocks that it held. */
static int32_t decode(block_tables *tables, const int32_t *tokens, int32_t count) {
    int32_t row = block_tables_open(tables, (prefix_salt){0});
    int32_t most = 0;
    for (int32_t position = 0; position < count; position++) {
        block_tables_slide(tables, row, position);
        assert_true(block_tables_reserve(tables, row, position, position + 1));
        block_tables_publish(tables, row, tokens, position + 1, position + 1, 1);
        most = tables->groups[1].pool.held > most ? tables->groups[1].pool.held : most;
    }
    block_tables_close(tables, row);
    return most;
}

static int32_t hit_length(block_tables *tables, int32_t count) {
    int32_t row = block_tables_open(tables, (prefix_salt){0});
    int32_t length = block_tables_match(tables, row, rig_prompt(0), count);
    block_tables_reuse(tables, row, length);
    assert_int_equal(tables->groups[1].pool.held, length > 0 ? 3 : 0);
    block_tables_close(tables, row);
    return length;
}

static void a_hit_needs_only_the_blocks_in_its_window(void **state) {
    (void)state;
    block_tables tables = make_tables();
    assert_int_equal(decode(&tables, rig_prompt(0), 200), 4);
    /* The pool still has the window blocks of positions 136 to 199. */
    assert_int_equal(hit_length(&tables, 200), 200);
    assert_int_equal(hit_length(&tables, 159), 152);
    assert_int_equal(hit_length(&tables, 151), 0);
    block_tables_free(&tables);
}

static void a_hit_goes_back_to_where_the_window_is_whole(void **state) {
    (void)state;
    block_tables tables = make_tables();
    decode(&tables, rig_prompt(0), 64);
    assert_int_equal(hit_length(&tables, 24), 24); /* which renews those of 12 to 23 */
    decode(&tables, rig_prompt(1), 13 * WINDOW_BLOCK);
    assert_int_equal(hit_length(&tables, 64), 24);
    block_tables_free(&tables);
}

static void requests_run_far_past_a_cache_that_holds_their_windows(void **state) {
    enum { REQUESTS = 3 };
    fr_model *model = tiny_model_open(ONLY_WINDOWS, "");
    fr_request requests[REQUESTS];
    outcome expected[REQUESTS];
    fr_engine *engine = rig_start_engine(model, *state, "");
    for (int i = 0; i < REQUESTS; i++) {
        requests[i] = rig_request(rig_prompt(i), 200 - 90 * i, 120);
        requests[i].flags |= FR_REQUEST_LOGPROBS;
        expected[i] = rig_run(engine, requests[i]);
    }
    rig_stop(engine);

    /* The first and last are the least that one request needs. */
    const char *const caches[] = {"\"cache_tokens\": 48", "\"cache_tokens\": 70, \"block_size\": 5",
                                  "\"cache_tokens\": 26, \"block_size\": 1"};
    for (size_t c = 0; c < sizeof caches / sizeof caches[0]; c++) {
        uint64_t ids[REQUESTS];
        engine = rig_start_engine(model, *state, caches[c]);
        rig_submit(engine, requests, REQUESTS, ids);
        for (int i = 0; i < REQUESTS; i++) {
            outcome found = rig_collect(engine, ids[i]);
            assert_same_outcome(&found, &expected[i]);
        }
        rig_stop(engine);
    }
    fr_model_close(model);
}

static void the_budget_goes_to_the_groups_that_need_it(void **state) {
    (void)state;
    fr_model *model =
        tiny_model_open(TINY_TWO_GROUPS, "\"max_sequences\": 1, \"max_batch_tokens\": 32");
    fr_engine *engine = NULL;
    assert_ok(rig_try_start(model, "", &engine, &error));
    assert_int_equal(rig_statistic(engine, "cache_tokens"), TINY_CONTEXT);
    assert_in_range(rig_statistic(engine, "blocks_total") * 16, TINY_CONTEXT + TINY_WINDOW + 32,
                    TINY_CONTEXT * 5 / 4);
    rig_stop(engine);
    fr_model_close(model);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_hit_needs_only_the_blocks_in_its_window),
        cmocka_unit_test(a_hit_goes_back_to_where_the_window_is_whole),
        WITH_AND_WITHOUT_OVERLAP(requests_run_far_past_a_cache_that_holds_their_windows),
        cmocka_unit_test(the_budget_goes_to_the_groups_that_need_it),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
