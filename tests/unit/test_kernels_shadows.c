/* Shadow rows: the cache, attention, and crosses. */
#include "kernel_adapters.h"
#include "kernel_programs.h"
#include "kernel_reference.h"

#include <stdio.h>

enum { ADAPTERS = 3, SEQUENCES = 5, CONTEXT = 300, ROWS = 160 };

typedef struct named_step {
    const char *name;
    bool suits_a_graph;
    int32_t count;
    rig_chunk chunks[SEQUENCES];
} named_step;

static void check_steps(kernel_rig *rig, const char *what) {
    give_sites(rig);
    const frk_delta *a = make_adapter(rig, usual_adapter(32));
    const frk_delta *b = make_adapter(rig, (adapter_shape){3, 2, FR_FLOAT32, FR_FLOAT16});
    const frk_delta *c =
        make_adapter(rig, (adapter_shape){8, 8, FR_BFLOAT16, FR_BFLOAT16, .skipped = 2});
    const frk_delta *wide = make_adapter(rig, usual_adapter(70));
    const named_step steps[] = {
        {"a high rank", true, 1, {{0, 9, 2, 2, wide, 0, true}}},
        {"one decode", true, 1, {{0, 290, 1, 1, a, 0, true}}},
        {"decodes with padding",
         true,
         5,
         {{0, 0, 1, 1, b, 0, true},
          {1, 200, 1, 1},
          {2, 17, 1, 1, a, 0, true},
          {3, 150, 1, 1, a},
          {4, 64, 2, 1, c, 0, true}}},
        {"drafts", true, 2, {{1, 60, 8, 8, a, 0, true}, {0, 5, 5, 5, c, 7, true}}},
        {"no shadow", true, 2, {{1, 60, 1, 1, a}, {0, 5, 2, 2}}},
        {"a shadow without deltas", true, 1, {{0, 3, 1, 1, NULL, 0, true}}},
        {"a long prompt", false, 2, {{2, 0, 130, 1, a, 0, true}, {0, 40, 1, 1, b, 0, true}}},
        {"long runs of shadows", false, 2, {{3, 2, 30, 3, c, 0, true}, {4, 0, 45, 40, a, 9, true}}},
    };
    rig->program.has_shadows = true;
    rig_prepare(rig);
    for (size_t i = 0; i < COUNT_OF(steps); i++) {
        rig_label(rig, "%s, %s", what, steps[i].name);
        rig->step.may_capture = steps[i].suits_a_graph;
        rig_plan_step(rig, steps[i].chunks, steps[i].count);
        check_planned_step(rig);
        assert_int_equal(rig->replayed, steps[i].suits_a_graph && !rig->backend->uses_host_memory);
    }
}

static kernel_rig *start(void **state) {
    return rig_start(state, (rig_limits){ROWS, SEQUENCES, CONTEXT});
}

/* It holds random keys and values at every position. */
static frk_cache_layer add_full_cache(kernel_rig *rig, frk_cache_group geometry) {
    frk_cache_layer cache = {rig_group(rig, geometry), 1};
    const frk_cache_group *group = &rig->groups[cache.group];
    size_t pages = SEQUENCES * (size_t)(CONTEXT / group->block_size + 1);
    rig_fill(rig, group->pages + group->page_bytes, group->type,
             pages * group->page_bytes / frk_type_size(group->type), 1.5F);
    return cache;
}

static void add_attention(kernel_rig *rig, frk_row_set rows, frk_view queries,
                          frk_cache_layer cache) {
    frk_attention attention = {rows == FRK_OUTPUT_ROWS ? gathered(queries) : queries, cache};
    attention.scale = 1.0F / sqrtf((float)rig->groups[cache.group].head_size);
    attention.out = rig_output(rig, queries.width, rig_narrow_type(rig));
    rig_add(rig, (frk_op){FRK_OP_ATTENTION, rows, .attention = attention});
}

/* Twins have different inputs here, so a shadow's keys in the cache would be seen. On CUDA, twins
 * share a task if their heads number at most 8, or 16 for heads of up to 64 elements. */
static void shadows_read_the_cache_and_never_write_it(void **state) {
    const frk_cache_group geometries[] = {
        {NULL, 0, 16, FR_BFLOAT16, 10, 2, 64, 0, 64, 5},
        {NULL, 0, 7, FR_BFLOAT16, 8, 1, 24, 100, 32, 8},
        {NULL, 0, 16, FR_BFLOAT16, 2, 1, 64, 0, 16, 1, true},
        {NULL, 0, 16, FR_BFLOAT16, 4, 1, 128, 0, 128, 4},
        {NULL, 0, 16, FR_BFLOAT16, 5, 1, 80, 40, 64, 5},
        {NULL, 0, 16, FR_BFLOAT16, 3, 1, 256, 20, 64, 3},
        {NULL, 0, 16, FR_BFLOAT16, 1, 1, 512, 20, 64, 1},
        {NULL, 0, 5, FR_FLOAT32, 2, 1, 40, 0, 64, 2},
    };
    for (size_t i = 0; i < COUNT_OF(geometries); i++) {
        kernel_rig *rig = start(state);
        frk_cache_layer cache = add_full_cache(rig, geometries[i]);
        frk_view in = rig_input(rig, 16, FR_FLOAT32);
        frk_view queries =
            add_linear(rig, FRK_ALL_ROWS, make_projections(rig, in, cache, FR_BFLOAT16));
        add_attention(rig, FRK_ALL_ROWS, queries, cache);
        add_attention(rig, FRK_OUTPUT_ROWS, queries, cache);
        char what[64];
        (void)snprintf(what, sizeof what, "tasks of %d heads of %d", geometries[i].heads_per_task,
                       geometries[i].head_size);
        check_steps(rig, what);
    }
}

static void unfused_heads_keep_shadows_out_of_the_cache(void **state) {
    kernel_rig *rig = start(state);
    frk_cache_group geometry = {NULL, 0, 16, FR_BFLOAT16, 2, 2, 16, 0, 64, 1};
    frk_cache_layer cache = {rig_group(rig, geometry), 1};
    frk_view in = rig_input(rig, 32, FR_FLOAT32);
    for (frk_destination to = FRK_TO_VIEW; to <= FRK_TO_VALUES; to++) {
        frk_heads heads = {in, {16, {0}, rig_rope(rig, 8, false), to, cache}};
        heads.out = rig_output(rig, 32, FR_FLOAT32);
        rig_add(rig, (frk_op){FRK_OP_HEADS, FRK_ALL_ROWS, .heads = heads});
    }
    check_steps(rig, "unfused heads");
}

static void add_cross(kernel_rig *rig, frk_row_set rows, frk_view value, bool with_site) {
    rig_add(rig, (frk_op){FRK_OP_CROSS, rows, .cross = {value, with_site}});
}

static void a_cross_changes_shadow_rows_alone(void **state) {
    const int32_t widths[] = {4, 67, 264, 1416, 3976};
    for (size_t i = 0; i < COUNT_OF(widths); i++) {
        kernel_rig *rig = start(state);
        rig->misaligned = widths[i] == 67;
        for (int32_t variant = 0; variant < 4; variant++) {
            add_cross(rig, variant < 2 ? FRK_ALL_ROWS : FRK_OUTPUT_ROWS,
                      rig_input(rig, widths[i], FR_FLOAT32), variant % 2);
        }
        check_steps(rig, "a copy and a delta, on each set");
    }
}

/* CUDA stages a normed product's input in the operation before it. */
static void a_normed_product_sees_the_cross(void **state) {
    const char *const names[] = {"a delta",      "a copy",
                                 "two crosses",  "a cross of another value",
                                 "after a norm", "on output rows"};
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        kernel_rig *rig = start(state);
        frk_row_set rows = i == 5 ? FRK_OUTPUT_ROWS : FRK_ALL_ROWS;
        frk_view in = rig_input(rig, 200, FR_FLOAT32);
        frk_view stream =
            i == 4 ? add_post_norm(rig, rows, in, in)
                   : add_linear(rig, rows, make_linear(rig, FRK_RESIDUAL, in, 200, FR_BFLOAT16));
        add_cross(rig, rows, i == 3 ? rig_input(rig, 200, FR_FLOAT32) : stream, i != 1 && i != 2);
        if (i == 2) {
            add_cross(rig, rows, stream, true);
        }
        add_linear(rig, rows, make_linear(rig, FRK_GATED, stream, 24, FR_BFLOAT16));
        check_steps(rig, names[i]);
    }
}

/* With a cross after each layer. The second layer's last residual is just before the head. */
static void add_crossed_decoder(kernel_rig *rig) {
    const frk_cache_group geometries[] = {{NULL, 0, 4, FR_BFLOAT16, 5, 1, 16, 0, 16, 5},
                                          {NULL, 0, 4, FR_BFLOAT16, 2, 1, 72, 9, 16, 2}};
    enum { LAYER_OPS = 5 };
    add_decoder(rig, 48, geometries, COUNT_OF(geometries));
    for (size_t layer = COUNT_OF(geometries); layer > 0; layer--) {
        frk_op *last = &rig->ops[layer * LAYER_OPS];
        size_t later = (size_t)rig->program.op_count++ - layer * LAYER_OPS - 1;
        memmove(last + 2, last + 1, later * sizeof *last);
        last[1] = (frk_op){FRK_OP_CROSS, last->rows, .cross = {last->linear.segments[0].out, 1}};
    }
    give_sites(rig);
    rig->program.has_shadows = rig->program.has_adapters = true;
}

static void warmed_graphs_serve_twice_the_rows(void **state) {
    enum { BATCH = 36 };
    const int32_t batches[] = {1, 3, 10, BATCH};
    kernel_rig *rig = rig_start(state, (rig_limits){2 * BATCH, BATCH, 1});
    add_crossed_decoder(rig);
    rig_prepare(rig);
    assert_ok(rig->backend->warm_up(rig->device, true, &error));
    const frk_delta *adapters[] = {make_adapter(rig, usual_adapter(32)),
                                   make_adapter(rig, usual_adapter(7))};
    rig_chunk chunks[BATCH];
    for (int32_t s = 0; s < BATCH; s++) {
        chunks[s] = (rig_chunk){s, 0, 1, 1, s == 1 ? NULL : adapters[s % 2], 0, s != 1};
    }
    rig->step.may_capture = true;
    for (size_t i = 0; i < COUNT_OF(batches); i++) {
        rig_plan_step(rig, chunks, batches[i]);
        check_planned_step(rig);
        assert_int_equal(rig->replayed, !rig->backend->uses_host_memory);
    }
}

/* The base rows' logits are not for hosts, but they show that the base stream is undisturbed. */
static void both_streams_have_the_same_bits_in_any_batch(void **state) {
    enum { LENGTH = 24 };
    const int32_t runs[] = {LENGTH, LENGTH, 1, 4, 12};
    if (!rig_promises_same_bits(*state)) {
        skip();
    }
    kernel_rig *rig = rig_start(state, (rig_limits){2 * ADAPTERS * LENGTH, ADAPTERS, LENGTH});
    add_crossed_decoder(rig);
    const frk_delta *adapters[ADAPTERS];
    for (int32_t s = 0; s < ADAPTERS; s++) {
        adapters[s] = make_adapter(rig, usual_adapter(32 - 12 * s));
    }
    rig_prepare(rig);
    logit_record record = {0};
    for (size_t i = 0; i < COUNT_OF(runs); i++) {
        rig_label(rig, "runs of %d", runs[i]);
        rig_upload(rig);
        rig->step.may_capture = true;
        for (int32_t first = 0; first < LENGTH; first += runs[i]) {
            rig_chunk chunks[ADAPTERS];
            for (int32_t s = 0; s < ADAPTERS; s++) {
                chunks[s] =
                    (rig_chunk){s, first, runs[i], runs[i], i ? adapters[s] : NULL, 0, i > 0};
            }
            rig_plan_step(rig, chunks, ADAPTERS);
            (runs[i] == LENGTH ? check_planned_step : rig_forward)(rig);
            record_logits(rig, chunks, &record);
        }
    }
    close_record(&record, (2 * (int32_t)COUNT_OF(runs) - 3) * ADAPTERS * LENGTH);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        rig_test(shadows_read_the_cache_and_never_write_it),
        rig_test(unfused_heads_keep_shadows_out_of_the_cache),
        rig_test(a_cross_changes_shadow_rows_alone),
        rig_test(a_normed_product_sees_the_cross),
        rig_test(warmed_graphs_serve_twice_the_rows),
        rig_test(both_streams_have_the_same_bits_in_any_batch),
    };
    return rig_run_tests(tests, COUNT_OF(tests));
}
