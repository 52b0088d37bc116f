#include "kernel_programs.h"
#include "kernel_reference.h"

static const int32_t row_counts[] = {1, 5, 9, 33, 64, 65, 200};
static const frk_epilogue simple_epilogues[] = {FRK_PLAIN, FRK_GATED, FRK_RESIDUAL};

static void check_every_row_count(kernel_rig *rig) {
    rig_prepare(rig);
    for (size_t i = 0; i < COUNT_OF(row_counts); i++) {
        if (row_counts[i] <= rig->program.max_rows[FRK_ALL_ROWS]) {
            check_rows(rig, 0, row_counts[i]);
        }
    }
}

static void odd_shapes_in_every_type_and_epilogue(void **state) {
    const struct {
        int32_t inputs;
        int32_t outputs;
    } shapes[] = {{1, 1}, {3, 17}, {8, 4}, {15, 7}, {24, 300}, {67, 33}, {641, 9}, {1031, 19}};
    for (size_t s = 0; s < COUNT_OF(shapes); s++) {
        kernel_rig *rig = rig_start(state, (rig_limits){80, 1, 80});
        rig->misaligned = true;
        frk_view in = rig_input(rig, shapes[s].inputs, FR_FLOAT32);
        for (size_t i = 0; i < 9; i++) {
            add_linear(rig, FRK_ALL_ROWS,
                       make_linear(rig, simple_epilogues[i % 3], in, shapes[s].outputs,
                                   stored_types[i / 3]));
        }
        rig_prepare(rig);
        for (int32_t rows = 1; rows <= 8; rows++) {
            check_rows(rig, 0, rows);
        }
        check_rows(rig, 0, 80);
    }
}

/* Every way to end a matrix unit's tiles, of 16 outputs by 16 rows and taken two by two. */
static void ragged_outputs_and_rows(void **state) {
    const int32_t outputs[] = {1, 16, 23, 32, 49, 70};
    const int32_t rows[] = {1, 3, 4, 15, 16, 17, 32, 33, 49, 100};
    kernel_rig *rig = rig_start(state, (rig_limits){100, 1, 100});
    rig->misaligned = true;
    frk_view in = rig_input(rig, 544, FR_FLOAT32);
    for (size_t i = 0; i < COUNT_OF(outputs); i++) {
        add_linear(rig, FRK_ALL_ROWS,
                   make_linear(rig, simple_epilogues[i % 3], in, outputs[i], FR_BFLOAT16));
    }
    rig_prepare(rig);
    for (size_t i = 0; i < COUNT_OF(rows); i++) {
        check_rows(rig, 0, rows[i]);
    }
}

static void the_callers_tile_configuration_is_kept(void **state) {
    kernel_rig *rig = rig_start(state, (rig_limits){1, 1, 1});
    if (strcmp(rig->settings.cpu_isa, "amx") != 0) {
        skip();
    }
#ifdef __x86_64__
    /* So little work stays on the calling thread. */
    frk_view in = rig_input(rig, 32, FR_FLOAT32);
    add_linear(rig, FRK_ALL_ROWS, make_linear(rig, FRK_PLAIN, in, 16, FR_BFLOAT16));
    rig_prepare(rig);
    const uint8_t three_rows_of_8_bytes[64] = {[0] = 1, [16] = 8, [48] = 3};
    uint8_t after[64];
    __asm__ volatile("ldtilecfg %0" : : "m"(three_rows_of_8_bytes) : "memory");
    check_rows(rig, 0, 1);
    __asm__ volatile("sttilecfg %0; tilerelease" : "=m"(after) : : "memory");
    assert_memory_equal(after, three_rows_of_8_bytes, sizeof after);
#endif
}

static void long_inputs(void **state) {
    kernel_rig *rig = rig_start(state, (rig_limits){200, 1, 200});
    frk_view in = rig_input(rig, 4096, rig_narrow_type(rig));
    add_linear(rig, FRK_ALL_ROWS, make_linear(rig, FRK_RESIDUAL, in, 272, FR_BFLOAT16));
    check_every_row_count(rig);
}

static void long_inputs_with_a_norm(void **state) {
    for (size_t t = 0; t < COUNT_OF(stored_types); t++) {
        kernel_rig *rig = rig_start(state, (rig_limits){t == 0 ? 65 : 33, 1, 65});
        frk_view in = rig_input(rig, t == 0 ? 4096 : 2600, FR_FLOAT32);
        add_linear(rig, FRK_ALL_ROWS, make_linear(rig, FRK_GATED, in, 128, stored_types[t]));
        check_every_row_count(rig);
    }
}

static void many_outputs(void **state) {
    kernel_rig *rig = rig_start(state, (rig_limits){65, 1, 65});
    frk_view in = rig_input(rig, 64, FR_FLOAT32);
    frk_linear linear = make_linear(rig, FRK_PLAIN, in, 5003, FR_BFLOAT16);
    linear.segments[0].out = rig_logits(rig, 5003);
    add_linear(rig, FRK_OUTPUT_ROWS, linear);
    rig->step.slot = 1;
    check_every_row_count(rig);
}

static void a_residual_feeds_a_norm(void **state) {
    kernel_rig *rig = rig_start(state, (rig_limits){200, 1, 200});
    frk_view in = rig_input(rig, 256, rig_narrow_type(rig));
    frk_view stream =
        add_linear(rig, FRK_ALL_ROWS, make_linear(rig, FRK_RESIDUAL, in, 576, FR_BFLOAT16));
    add_linear(rig, FRK_ALL_ROWS, make_linear(rig, FRK_GATED, stream, 96, FR_BFLOAT16));
    add_linear(rig, FRK_ALL_ROWS, make_linear(rig, FRK_PLAIN, stream, 80, FR_BFLOAT16));
    check_every_row_count(rig);
}

static void every_activation(void **state) {
    kernel_rig *rig = rig_start(state, (rig_limits){65, 1, 65});
    frk_view in = rig_input(rig, 64, FR_FLOAT32);
    for (fr_unary_function function = FR_IDENTITY; function <= FR_RSQRT; function++) {
        for (size_t i = 0; i < 2; i++) {
            frk_linear linear = make_linear(rig, simple_epilogues[i], in, 40, FR_BFLOAT16);
            linear.activation = function;
            if (function == FR_RSQRT) {
                linear.segments[0].bias = rig_vector(rig, 40, 10.0F);
            }
            add_linear(rig, FRK_ALL_ROWS, linear);
        }
    }
    check_every_row_count(rig);
}

static void bias_gain_and_norm_are_optional(void **state) {
    kernel_rig *rig = rig_start(state, (rig_limits){65, 1, 65});
    frk_view in = rig_input(rig, 96, FR_FLOAT32);
    for (size_t i = 0; i < 9; i++) {
        frk_linear linear = make_linear(rig, simple_epilogues[i % 3], in, 48, FR_BFLOAT16);
        const frk_norm norms[] = {{0}, {96, 1e-6F, false, 96}, rig_rms_norm(rig, 96)};
        linear.norm = norms[i / 3];
        linear.segments[i % 2].bias = NULL;
        add_linear(rig, FRK_ALL_ROWS, linear);
    }
    check_every_row_count(rig);
}

static void segments_may_differ_in_type(void **state) {
    kernel_rig *rig = rig_start(state, (rig_limits){9, 1, 9});
    frk_linear linear = make_linear(rig, FRK_GATED, rig_input(rig, 72, FR_FLOAT32), 24, FR_FLOAT16);
    linear.segments[1].weight = rig_matrix(rig, 24, 72, FR_FLOAT32);
    add_linear(rig, FRK_ALL_ROWS, linear);
    check_every_row_count(rig);
}

static void gathered_and_repeated_rows(void **state) {
    kernel_rig *rig = rig_start(state, (rig_limits){200, 3, 200});
    frk_view in = rig_input(rig, 128, FR_FLOAT32);
    frk_linear linear = make_linear(rig, FRK_RESIDUAL, gathered(in), 48, FR_BFLOAT16);
    linear.residual.gathered = true;
    add_linear(rig, FRK_OUTPUT_ROWS, linear);
    add_linear(rig, FRK_OUTPUT_ROWS, make_linear(rig, FRK_PLAIN, gathered(in), 48, FR_BFLOAT16));
    linear = make_linear(rig, FRK_RESIDUAL, in, 48, FR_BFLOAT16);
    linear.in.stride = linear.residual.stride = 0;
    add_linear(rig, FRK_ALL_ROWS, linear);
    rig_prepare(rig);
    const rig_chunk steps[][3] = {{{0, 0, 9, 1}, {1, 4, 3, 0}, {2, 7, 5, 2}},
                                  {{0, 0, 90, 70}, {1, 4, 50, 0}, {2, 7, 60, 31}},
                                  {{0, 0, 2, 0}, {1, 4, 3, 0}, {2, 7, 1, 0}}};
    for (size_t i = 0; i < COUNT_OF(steps); i++) {
        rig_plan_step(rig, steps[i], 3);
        check_planned_step(rig);
    }
}

static frk_cache_layer add_cache(kernel_rig *rig, int32_t head_size, int32_t block_size,
                                 fr_dtype type) {
    frk_cache_group geometry = {.block_size = block_size,
                                .type = type,
                                .heads = 4,
                                .kv_heads = 2,
                                .head_size = head_size,
                                .window = 64,
                                .split_tokens = 64,
                                .heads_per_task = 2};
    return (frk_cache_layer){rig_group(rig, geometry), 1};
}

static void heads_of_every_size_reach_the_cache(void **state) {
    const int32_t sizes[] = {8, 24, 64, 80, 96, 128, 256, 512};
    const int32_t block_sizes[] = {16, 1, 7, 32};
    for (size_t i = 0; i < COUNT_OF(sizes); i++) {
        kernel_rig *rig = rig_start(state, (rig_limits){sizes[i] <= 64 ? 200 : 65, 2, 200});
        frk_cache_layer cache = add_cache(rig, sizes[i], block_sizes[i % 4], stored_types[i % 3]);
        frk_view in = rig_input(rig, 64, FR_FLOAT32);
        add_linear(rig, FRK_ALL_ROWS, make_projections(rig, in, cache, stored_types[i / 3]));
        check_every_row_count(rig);
        rig_plan_step(rig, (rig_chunk[]){{1, 150, 20, 1}, {0, 199, 1, 1}}, 2);
        check_planned_step(rig);
    }
}

static void each_segment_has_its_own_steps(void **state) {
    kernel_rig *rig = rig_start(state, (rig_limits){65, 1, 65});
    frk_view in = rig_input(rig, 64, FR_FLOAT32);
    frk_cache_layer cache = add_cache(rig, 64, 16, FR_BFLOAT16);
    for (int32_t variant = 0; variant < 4; variant++) {
        frk_linear linear = make_projections(rig, in, cache, FR_BFLOAT16);
        linear.segment_count = 1 + variant % 3;
        for (int32_t i = 0; i < linear.segment_count; i++) {
            frk_segment *segment = &linear.segments[i];
            segment->heads.rope = rig_rope(rig, i == 1 ? 32 : 10 + variant, (variant + i) % 2);
            segment->heads.norm.gain = variant == 1 ? NULL : segment->heads.norm.gain;
            segment->heads.destination = FRK_TO_VIEW;
            segment->out = rig_output(rig, segment->weight.rows, rig_narrow_type(rig));
        }
        add_linear(rig, FRK_ALL_ROWS, linear);
    }
    check_every_row_count(rig);
}

/* Either two segments name the matrix, or its one product goes through two operations. */
static void one_matrix_gives_keys_and_values(void **state) {
    enum { SIZE = FRK_MAX_HEAD_SIZE };
    for (int32_t fused = 0; fused < 2; fused++) {
        kernel_rig *rig = rig_start(state, (rig_limits){65, 1, 65});
        frk_cache_group geometry = {NULL, 0, 16, FR_BFLOAT16, 16, 1, SIZE, 0, 64, 8};
        frk_cache_layer cache = {rig_group(rig, geometry), 1};
        frk_view in = rig_input(rig, 16, FR_FLOAT32);
        frk_linear linear = make_projections(rig, in, cache, FR_BFLOAT16);
        linear.segments[2].weight = linear.segments[1].weight;
        linear.segments[2].heads.norm = (frk_norm){SIZE, 1e-6F, false, SIZE};
        if (fused) {
            add_linear(rig, FRK_ALL_ROWS, linear);
        } else {
            frk_linear plain = make_linear(rig, FRK_PLAIN, in, SIZE, FR_BFLOAT16);
            plain.segments[0].out = rig_output(rig, SIZE, FR_FLOAT32);
            frk_view both = add_linear(rig, FRK_ALL_ROWS, plain);
            for (int32_t i = 1; i < 3; i++) {
                frk_heads heads = {.in = both, .steps = linear.segments[i].heads};
                rig_add(rig, (frk_op){FRK_OP_HEADS, FRK_ALL_ROWS, .heads = heads});
            }
        }
        check_every_row_count(rig);
    }
}

/* Too few tiles for a GPU, whose blocks then share out the columns. */
static void few_tiles_of_long_inputs(void **state) {
    if (!rig_has_newest_gpu_kernels(*state)) {
        skip();
    }
    const int32_t cases[][4] = {{3, 4104, 136, 128},
                                {11, 1032, 5000, 512},
                                {29, 1032, 264, 96},
                                {61, 200, 9000, 256},
                                {130, 2056, 264, 128}};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        int32_t outputs = cases[i][2];
        kernel_rig *rig = rig_start(state, (rig_limits){cases[i][0], 1, cases[i][0]});
        frk_view in = rig_input(rig, cases[i][1], FR_FLOAT32);
        frk_view stream =
            add_linear(rig, FRK_ALL_ROWS, make_linear(rig, FRK_RESIDUAL, in, outputs, FR_BFLOAT16));
        add_linear(rig, FRK_ALL_ROWS, make_linear(rig, FRK_GATED, stream, 72, FR_BFLOAT16));
        frk_cache_group geometry = {NULL, 0, 16, FR_BFLOAT16, 2, 1, cases[i][3], 0, 64, 2};
        frk_cache_layer cache = {rig_group(rig, geometry), 1};
        add_linear(rig, FRK_ALL_ROWS, make_projections(rig, in, cache, FR_BFLOAT16));
        rig_prepare(rig);
        check_rows(rig, 0, cases[i][0]);
    }
}

/* From one wave of the GPU's widest tiles to several, with ragged edges. */
static void products_that_fill_a_gpu(void **state) {
    if (!rig_has_newest_gpu_kernels(*state)) {
        skip();
    }
    const int32_t cases[][3] = {{500, 328, 4424}, {2300, 40, 3336}};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        int32_t rows = cases[i][0];
        int32_t outputs = cases[i][2];
        kernel_rig *rig = rig_start(state, (rig_limits){rows, 1, rows});
        frk_view in = rig_input(rig, cases[i][1], FR_FLOAT32);
        add_linear(rig, FRK_ALL_ROWS, make_linear(rig, FRK_PLAIN, in, outputs, FR_BFLOAT16));
        add_linear(rig, FRK_ALL_ROWS, make_linear(rig, FRK_GATED, in, outputs / 2, FR_BFLOAT16));
        frk_view stream =
            add_linear(rig, FRK_ALL_ROWS, make_linear(rig, FRK_RESIDUAL, in, outputs, FR_BFLOAT16));
        add_linear(rig, FRK_ALL_ROWS, make_linear(rig, FRK_PLAIN, stream, 8, FR_BFLOAT16));
        for (int32_t size = 64; size <= 256 && i == 0; size *= 4) {
            frk_cache_group geometry = {NULL, 0, 16, FR_BFLOAT16, 3840 / size, 1, size, 0, 64, 1};
            geometry.kv_heads = 3;
            frk_cache_layer cache = {rig_group(rig, geometry), 1};
            add_linear(rig, FRK_ALL_ROWS, make_projections(rig, in, cache, FR_BFLOAT16));
        }
        rig_prepare(rig);
        check_rows(rig, 0, rows);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        rig_test(odd_shapes_in_every_type_and_epilogue),
        rig_test(ragged_outputs_and_rows),
        rig_test(the_callers_tile_configuration_is_kept),
        rig_test(long_inputs),
        rig_test(long_inputs_with_a_norm),
        rig_test(many_outputs),
        rig_test(a_residual_feeds_a_norm),
        rig_test(every_activation),
        rig_test(bias_gain_and_norm_are_optional),
        rig_test(segments_may_differ_in_type),
        rig_test(gathered_and_repeated_rows),
        rig_test(heads_of_every_size_reach_the_cache),
        rig_test(each_segment_has_its_own_steps),
        rig_test(one_matrix_gives_keys_and_values),
        rig_test(few_tiles_of_long_inputs),
        rig_test(products_that_fill_a_gpu),
    };
    return rig_run_product_tests(tests, COUNT_OF(tests));
}
