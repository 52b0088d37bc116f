/* Low-rank deltas. On CUDA in bfloat16, a step of over 64 rows takes cuBLASLt unless it is exact,
 * and odd or misaligned shapes take the general kernel. */
#include "kernel_adapters.h"
#include "kernel_programs.h"
#include "kernel_reference.h"

enum { MIXED = 6, MOST_ROWS = 150 };

static const frk_epilogue simple_epilogues[] = {FRK_PLAIN, FRK_GATED, FRK_RESIDUAL};

/* The second is no adapter. */
static void make_mixed_adapters(kernel_rig *rig, const frk_delta **adapters) {
    const adapter_shape shapes[MIXED] = {
        usual_adapter(32),
        {0},
        {8, 24, FR_BFLOAT16, FR_BFLOAT16, .skipped = 2},
        {5, 0, FR_FLOAT32, FR_FLOAT16},
        {72, 0, FR_BFLOAT16, FR_BFLOAT16, .skipped = 3},
        {16, 3, FR_BFLOAT16, FR_BFLOAT16, true, true},
    };
    give_sites(rig);
    for (int32_t i = 0; i < MIXED; i++) {
        adapters[i] = shapes[i].rank ? make_adapter(rig, shapes[i]) : NULL;
    }
}

/* Sequences of up to `run` rows take the adapters in turn. */
static void check_mixture(kernel_rig *rig, const frk_delta *const *adapters, int32_t adapter_count,
                          int32_t rows, int32_t run) {
    rig_chunk chunks[MOST_ROWS];
    int32_t count = 0;
    for (int32_t left = rows; left > 0; left -= run, count++) {
        int32_t length = left < run ? left : run;
        chunks[count] =
            (rig_chunk){count, 0, length, (length + 1) / 2, adapters[count % adapter_count]};
    }
    rig_plan_step(rig, chunks, count);
    check_planned_step(rig);
}

static void check_mixtures(kernel_rig *rig, const char *what) {
    const int32_t steps[][2] = {{1, 1}, {7, 1}, {13, 2}, {32, 1}, {64, 19}, {65, 1}, {150, 23}};
    const frk_delta *adapters[MIXED];
    make_mixed_adapters(rig, adapters);
    rig_prepare(rig);
    for (size_t i = 0; i < COUNT_OF(steps) && steps[i][0] <= rig->program.max_rows[0]; i++) {
        rig_label(rig, "%s, in runs of %d", what, steps[i][1]);
        check_mixture(rig, adapters, MIXED, steps[i][0], steps[i][1]);
    }
}

static kernel_rig *start(void **state, int32_t rows) {
    return rig_start(state, (rig_limits){rows, 65, 24});
}

static void add_simple_products(kernel_rig *rig, frk_view in, int32_t outputs, fr_dtype type) {
    for (size_t i = 0; i < COUNT_OF(simple_epilogues); i++) {
        add_linear(rig, FRK_ALL_ROWS, make_linear(rig, simple_epilogues[i], in, outputs, type));
    }
}

static void adapters_mix_in_every_epilogue(void **state) {
    kernel_rig *rig = start(state, MOST_ROWS);
    add_simple_products(rig, rig_input(rig, 104, FR_FLOAT32), 139, FR_BFLOAT16);
    check_mixtures(rig, "plain, gated and residual");
}

static void adapters_mix_on_odd_and_misaligned_products(void **state) {
    kernel_rig *rig = start(state, 65);
    rig->misaligned = true;
    add_simple_products(rig, rig_input(rig, 131, FR_FLOAT32), 33, FR_FLOAT16);
    add_simple_products(rig, rig_input(rig, 1, FR_FLOAT32), 1, FR_FLOAT32);
    add_simple_products(rig, rig_input(rig, 16, rig_narrow_type(rig)), 7, FR_BFLOAT16);
    check_mixtures(rig, "the general kernel");
}

/* Heads of 80 make a unit of five tiles, which is finished a few rows at a time. */
static void deltas_come_before_the_heads(void **state) {
    const int32_t sizes[] = {64, 80};
    for (size_t i = 0; i < COUNT_OF(sizes); i++) {
        kernel_rig *rig = start(state, 65);
        frk_cache_group geometry = {NULL, 0, 8, FR_BFLOAT16, 3, 1, sizes[i], 0, 64, 3};
        frk_cache_layer cache = {rig_group(rig, geometry), 1};
        frk_view in = rig_input(rig, 64, FR_FLOAT32);
        add_linear(rig, FRK_ALL_ROWS, make_projections(rig, in, cache, FR_BFLOAT16));
        check_mixtures(rig, i == 0 ? "heads of 64" : "heads of 80");
    }
}

static void long_inputs_feed_a_norm(void **state) {
    kernel_rig *rig = start(state, 65);
    frk_view in = rig_input(rig, 2824, rig_narrow_type(rig));
    frk_view stream =
        add_linear(rig, FRK_ALL_ROWS, make_linear(rig, FRK_RESIDUAL, in, 136, FR_BFLOAT16));
    add_linear(rig, FRK_ALL_ROWS, make_linear(rig, FRK_GATED, stream, 40, FR_BFLOAT16));
    check_mixtures(rig, "split columns and a hand-over");
}

/* A GPU takes the rows before the first adapted one apart from the rest. */
static void an_adapter_starts_late_in_a_long_step(void **state) {
    enum { ROWS = 1200 };
    kernel_rig *rig = rig_start(state, (rig_limits){ROWS, 2, ROWS});
    frk_view in = rig_input(rig, 72, FR_FLOAT32);
    frk_view stream =
        add_linear(rig, FRK_ALL_ROWS, make_linear(rig, FRK_RESIDUAL, in, 136, FR_BFLOAT16));
    add_linear(rig, FRK_ALL_ROWS, make_linear(rig, FRK_GATED, stream, 40, FR_BFLOAT16));
    frk_cache_group geometry = {NULL, 0, 16, FR_BFLOAT16, 2, 1, 64, 0, 64, 2};
    frk_cache_layer cache = {rig_group(rig, geometry), 1};
    add_linear(rig, FRK_ALL_ROWS, make_projections(rig, in, cache, FR_BFLOAT16));
    give_sites(rig);
    const frk_delta *adapter = make_adapter(rig, usual_adapter(16));
    rig_prepare(rig);
    const int32_t counts[][2] = {{1024, 1}, {1100, 3}, {1030, 170}};
    for (size_t i = 0; i < COUNT_OF(counts); i++) {
        rig_plan_step(rig, (rig_chunk[]){{0, 0, counts[i][0], 1}, {1, 0, counts[i][1], 1, adapter}},
                      2);
        check_planned_step(rig);
    }
}

static void gathered_and_repeated_inputs_and_a_wide_head(void **state) {
    kernel_rig *rig = start(state, 65);
    frk_view in = rig_input(rig, 32, FR_FLOAT32);
    frk_linear head = make_linear(rig, FRK_PLAIN, gathered(in), 2003, FR_BFLOAT16);
    head.segments[0].out = rig_logits(rig, 2003);
    add_linear(rig, FRK_OUTPUT_ROWS, head);
    in.stride = 0;
    add_linear(rig, FRK_ALL_ROWS, make_linear(rig, FRK_RESIDUAL, in, 48, FR_BFLOAT16));
    check_mixtures(rig, "gathered, then repeated");
}

static void every_rank_type_and_layout(void **state) {
    const adapter_shape shapes[] = {
        usual_adapter(1),
        usual_adapter(8),
        usual_adapter(24),
        usual_adapter(33),
        usual_adapter(264),
        usual_adapter(FRK_MAX_RANK),
        {511, 1, FR_BFLOAT16, FR_BFLOAT16},
        {8, 504, FR_BFLOAT16, FR_BFLOAT16},
        {16, 4, FR_BFLOAT16, FR_BFLOAT16},
        {32, 0, FR_BFLOAT16, FR_BFLOAT16, true, false},
        {32, 0, FR_BFLOAT16, FR_BFLOAT16, false, true},
        {32, 0, FR_FLOAT16, FR_BFLOAT16},
        {32, 8, FR_BFLOAT16, FR_FLOAT32},
        {FRK_MAX_RANK, 0, FR_FLOAT32, FR_FLOAT32, true, true},
    };
    for (size_t i = 0; i < COUNT_OF(shapes); i++) {
        kernel_rig *rig = start(state, 70);
        frk_view in = rig_input(rig, 72, FR_FLOAT32);
        add_linear(rig, FRK_ALL_ROWS, make_linear(rig, FRK_GATED, in, 70, FR_BFLOAT16));
        give_sites(rig);
        const frk_delta *adapters[] = {make_adapter(rig, shapes[i]), NULL, NULL, NULL, NULL};
        rig_prepare(rig);
        rig_label(rig, "shape %zu, of rank %d", i, shapes[i].rank);
        check_mixture(rig, adapters, COUNT_OF(adapters), 11, 9);
        check_mixture(rig, adapters, COUNT_OF(adapters), 70, 3);
    }
}

static void a_segment_without_a_site_takes_no_delta(void **state) {
    kernel_rig *rig = start(state, 65);
    add_simple_products(rig, rig_input(rig, 64, FR_FLOAT32), 40, FR_BFLOAT16);
    give_sites(rig);
    const frk_delta *adapter = make_adapter(rig, usual_adapter(16));
    rig->ops[0].linear.segments[0].site = rig->ops[1].linear.segments[0].site = 0;
    rig_prepare(rig);
    check_mixture(rig, &adapter, 1, 3, 1);
    check_mixture(rig, &adapter, 1, 65, 24);
}

/* The product's blocks fill a large GPU, so they and the deltas' have to take turns. */
static void twelve_adapters_at_full_width(void **state) {
    enum { ADAPTERS = 12 };
    kernel_rig *rig = start(state, 16);
    frk_view in = rig_input(rig, 2560, FR_FLOAT32);
    add_linear(rig, FRK_ALL_ROWS, make_linear(rig, FRK_GATED, in, 2048, FR_BFLOAT16));
    give_sites(rig);
    const frk_delta *adapters[ADAPTERS];
    for (int32_t i = 0; i < ADAPTERS; i++) {
        adapters[i] = make_adapter(rig, usual_adapter(32));
    }
    rig_prepare(rig);
    rig->step.may_capture = true;
    check_mixture(rig, adapters, ADAPTERS, ADAPTERS, 1);
}

static kernel_rig *start_decoder(void **state, rig_limits limits) {
    const frk_cache_group geometries[] = {{NULL, 0, 4, FR_BFLOAT16, 2, 1, 64, 0, 16, 2},
                                          {NULL, 0, 4, FR_FLOAT32, 1, 1, 40, 9, 16, 1}};
    kernel_rig *rig = rig_start(state, limits);
    add_decoder(rig, 48, geometries, COUNT_OF(geometries));
    return rig;
}

static void run_and_record(kernel_rig *rig, const rig_chunk *chunks, int32_t count,
                           logit_record *record) {
    rig_plan_step(rig, chunks, count);
    rig_forward(rig);
    record_logits(rig, chunks, record);
}

/* Sequence 1 has no adapter, 2 has one without deltas, and 3 has its own only later. */
static void rows_without_deltas_keep_their_bits(void **state) {
    const int32_t lengths[] = {1, 6, 20};
    for (size_t i = 0; i < COUNT_OF(lengths); i++) {
        int32_t length = lengths[i];
        kernel_rig *rig = start_decoder(state, (rig_limits){80, 5, 20});
        give_sites(rig);
        const frk_delta *adapter = make_adapter(rig, usual_adapter(16));
        const frk_delta *empty =
            make_adapter(rig, (adapter_shape){8, 0, FR_BFLOAT16, FR_BFLOAT16, .skipped = 1});
        rig_prepare(rig);
        rig_label(rig, "runs of %d", length);
        rig_chunk chunks[4];
        for (int32_t s = 0; s < 4; s++) {
            chunks[s] = (rig_chunk){s, 0, length, length};
        }
        /* There, a step without any adapter has kernels of its own, which add in another order. */
        if (rig_has_newest_gpu_kernels(rig) && !rig_promises_same_bits(rig)) {
            chunks[0].deltas = empty;
        }
        logit_record record = {0};
        run_and_record(rig, chunks, 4, &record);
        chunks[0] = (rig_chunk){4, 0, length, length, adapter};
        chunks[2].deltas = empty;
        chunks[3] = (rig_chunk){3, 0, length, length, adapter, length};
        run_and_record(rig, chunks, 4, &record);
        close_record(&record, 3 * length);
    }
}

static void adapted_rows_have_the_same_bits_in_any_batch(void **state) {
    enum { LENGTH = 18 };
    const int32_t variants[][2] = {
        {LENGTH, 1}, {1, MIXED}, {6, 2}, {9, MIXED}}; /* rows, sequences */
    if (!rig_promises_same_bits(*state)) {
        skip();
    }
    kernel_rig *rig = start_decoder(state, (rig_limits){MIXED * LENGTH, MIXED, LENGTH});
    const frk_delta *adapters[MIXED];
    make_mixed_adapters(rig, adapters);
    rig_prepare(rig);
    rig_chunk chunks[MIXED];
    for (int32_t s = 0; s < MIXED; s++) {
        chunks[s] = (rig_chunk){s, 0, LENGTH, LENGTH, adapters[s], s};
    }
    logit_record record = {0};
    rig_plan_step(rig, chunks, MIXED);
    check_planned_step(rig);
    record_logits(rig, chunks, &record);
    for (size_t v = 0; v < COUNT_OF(variants); v++) {
        int32_t run = variants[v][0];
        int32_t together = variants[v][1];
        rig_label(rig, "%d runs of %d", together, run);
        rig_upload(rig);
        rig->step.may_capture = true;
        for (int32_t step = 0; step < MIXED / together * (LENGTH / run); step++) {
            for (int32_t i = 0; i < together; i++) {
                int32_t s = MIXED - 1 - step / (LENGTH / run) * together - i;
                chunks[i] = (rig_chunk){s, step * run % LENGTH, run, run, adapters[s], s};
            }
            run_and_record(rig, chunks, together, &record);
        }
    }
    close_record(&record, (int32_t)COUNT_OF(variants) * MIXED * LENGTH);
}

static void graphs_serve_adapters_that_are_made_later(void **state) {
    const int32_t batches[] = {1, 3, 11, 3, 67, 1};
    kernel_rig *rig = start_decoder(state, (rig_limits){72, 72, 1});
    give_sites(rig);
    rig->program.has_adapters = true;
    rig_prepare(rig);
    assert_ok(rig->backend->warm_up(rig->device, true, &error));
    const frk_delta *adapters[MIXED];
    make_mixed_adapters(rig, adapters);
    rig->step.may_capture = true;
    for (int32_t i = 0; i < (int32_t)COUNT_OF(batches); i++) {
        rig->step.slot = i / 4;
        rig_label(rig, "step %d", i);
        check_mixture(rig, adapters + i % 4, MIXED - i % 4, batches[i], 1);
        assert_int_equal(rig->replayed, !rig->backend->uses_host_memory);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        rig_test(adapters_mix_in_every_epilogue),
        rig_test(adapters_mix_on_odd_and_misaligned_products),
        rig_test(deltas_come_before_the_heads),
        rig_test(long_inputs_feed_a_norm),
        rig_test(an_adapter_starts_late_in_a_long_step),
        rig_test(gathered_and_repeated_inputs_and_a_wide_head),
        rig_test(every_rank_type_and_layout),
        rig_test(a_segment_without_a_site_takes_no_delta),
        rig_test(twelve_adapters_at_full_width),
        rig_test(rows_without_deltas_keep_their_bits),
        rig_test(adapted_rows_have_the_same_bits_in_any_batch),
        rig_test(graphs_serve_adapters_that_are_made_later),
    };
    return rig_run_product_tests(tests, COUNT_OF(tests));
}
