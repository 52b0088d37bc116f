/* Recurrent state through the step API. */
#include "tiny_model.h"
#include "unit.h"

enum { LENGTH = 40, STATES = 8, COLUMNS = 4 };

/* Two sequences of the same text. Both groups lie in one arena, and each has one block of keys. */
typedef struct host {
    fr_model *model;
    int32_t tokens[2 * LENGTH];
    int32_t starts[2];
    int32_t counts[2];
    int32_t states[2][COLUMNS];
    int32_t snapshot_counts[2];
    const int32_t *snapshot_ends;
    float logits[TINY_VOCABULARY];
} host;

static int set_up(void **state) {
    static host h;
    h = (host){tiny_model_open(TINY_HYBRID, "")};
    const fr_cache_layout layout = {FR_SIZED(fr_cache_layout), 1, (const int32_t[]){STATES + 3},
                                    NULL, (const int32_t[]){0, LENGTH}};
    assert_ok(fr_model_load(h.model, &error));
    assert_ok(fr_model_allocate_cache(h.model, &layout, &error));
    *state = &h;
    return 0;
}

static int tear_down(void **state) {
    fr_model_close(((host *)*state)->model);
    return 0;
}

static fr_status forward(host *h, int32_t sequences, fr_error *error_out) {
    for (int32_t s = 0, row = 0; s < sequences; s++) {
        for (int32_t p = h->starts[s]; p < h->starts[s] + h->counts[s]; p++) {
            h->tokens[row++] = (p * p + 3) % TINY_VOCABULARY;
        }
    }
    const int32_t *tables[] = {h->states[0], (const int32_t[]){STATES + 1, STATES + 2}};
    fr_batch batch = {FR_SIZED(fr_batch),
                      .sequence_count = sequences,
                      .tokens = h->tokens,
                      .starts = h->starts,
                      .counts = h->counts,
                      .block_tables = tables,
                      .table_widths = (const int32_t[]){COLUMNS, 1},
                      .snapshot_counts = h->snapshot_counts,
                      .snapshot_ends = h->snapshot_ends};
    fr_step *step = NULL;
    fr_status status = fr_step_forward(h->model, &batch, &step, error_out);
    if (status == FR_OK) {
        assert_ok(fr_step_read_logits(step, 0, 1, h->logits, &error));
        fr_step_release(step);
    }
    return status;
}

/* The blocks are the source and then the snapshots, up to a 0. */
static void plan(host *h, int32_t s, int32_t start, int32_t end, const int32_t blocks[COLUMNS]) {
    h->starts[s] = start;
    h->counts[s] = end - start;
    memcpy(h->states[s], blocks, sizeof h->states[s]);
    h->snapshot_counts[s] = (blocks[1] != 0) + (blocks[2] != 0) + (blocks[3] != 0);
}

static bool ends_in(host *h, int32_t start, int32_t source, const float *expected) {
    plan(h, 0, start, LENGTH, (int32_t[COLUMNS]){source});
    h->snapshot_ends = NULL;
    assert_ok(forward(h, 1, &error));
    return memcmp((const char *)h->logits, (const char *)expected, sizeof h->logits) == 0;
}

static void every_snapshot_resumes_its_own_length(void **state) {
    host *h = *state;
    float expected[TINY_VOCABULARY];
    plan(h, 0, 0, LENGTH, (int32_t[COLUMNS]){-7, 1, 2, 3});
    h->snapshot_ends = (const int32_t[]){1, 17, LENGTH - 1};
    assert_ok(forward(h, 1, &error));
    memcpy(expected, h->logits, sizeof expected);
    assert_true(ends_in(h, 1, 1, expected));
    assert_true(ends_in(h, 17, 2, expected));
    assert_true(ends_in(h, LENGTH - 1, 3, expected));
    assert_false(ends_in(h, 17, 3, expected));
    assert_true(ends_in(h, 0, 3, expected));

    /* As for drafts: after each of the last tokens, the first of them in place. */
    plan(h, 0, 17, 22, (int32_t[COLUMNS]){2, 2, 4, 5});
    assert_ok(forward(h, 1, &error));
    assert_true(ends_in(h, 20, 2, expected));
    assert_true(ends_in(h, 21, 4, expected));
    assert_true(ends_in(h, 22, 5, expected));
}

static void assert_refused(host *h, const char *message) {
    fr_error refusal;
    assert_int_equal(forward(h, 2, &refusal), FR_INVALID_ARGUMENT);
    if (!strstr(refusal.message, message)) {
        fail_msg("\"%s\" lacks \"%s\"", refusal.message, message);
    }
}

static void blocks_that_would_collide_are_refused(void **state) {
    const struct {
        int32_t blocks[COLUMNS];
        const char *message;
    } cases[] = {
        {{3, 2}, "writes another state there"},
        {{2, 3}, "writes another state there"},
        {{3, 1}, "writes another state there"},
        {{3, 4, 4}, "writes another state there"},
        {{0, 3}, "block id 0 in column 0"},
        {{3, 4, STATES + 3}, "in column 2"},
        {{3, STATES + 1}, "in group 1, but the step writes a recurrent state there"},
    };
    host *h = *state;
    plan(h, 0, 0, 5, (int32_t[COLUMNS]){0, 1});
    plan(h, 1, 0, 5, (int32_t[COLUMNS]){0, 3});
    assert_ok(forward(h, 2, &error));
    plan(h, 0, 5, 9, (int32_t[COLUMNS]){1, 2});
    for (size_t i = 0; i < sizeof cases / sizeof cases[0]; i++) {
        plan(h, 1, 5, 9, cases[i].blocks);
        assert_refused(h, cases[i].message);
    }
    plan(h, 1, 5, 9, (int32_t[COLUMNS]){1, 3});
    assert_ok(forward(h, 2, &error));
}

static void snapshots_lie_in_the_step_and_the_table(void **state) {
    host *h = *state;
    plan(h, 0, 0, 5, (int32_t[COLUMNS]){0, 1});
    plan(h, 1, 0, 9, (int32_t[COLUMNS]){0, 2, 3});
    const int32_t ends[][3] = {{0, 1, 2}, {6, 1, 2}, {5, 4, 4}, {5, 4, 10}};
    for (size_t i = 0; i < sizeof ends / sizeof ends[0]; i++) {
        h->snapshot_ends = ends[i];
        assert_refused(h, "has a snapshot at length");
    }
    h->snapshot_ends = NULL;
    h->snapshot_counts[1] = COLUMNS;
    assert_refused(h, "columns");
    h->snapshot_counts[1] = 10;
    assert_refused(h, "9 tokens and 10 snapshots");
    h->snapshot_counts[1] = -1;
    assert_refused(h, "9 tokens and -1 snapshots");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup_teardown(every_snapshot_resumes_its_own_length, set_up, tear_down),
        cmocka_unit_test_setup_teardown(blocks_that_would_collide_are_refused, set_up, tear_down),
        cmocka_unit_test_setup_teardown(snapshots_lie_in_the_step_and_the_table, set_up, tear_down),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
