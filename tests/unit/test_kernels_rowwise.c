#include "kernel_programs.h"
#include "kernel_reference.h"

#include <ferrule/kit/error.h>
#include <float.h>

static const int32_t widths[] = {1, 7, 16, 67, 576, 4100};

static kernel_rig *start_with_width(void **state, int32_t width) {
    kernel_rig *rig = rig_start(state, (rig_limits){33, 3, RIG_VOCABULARY});
    rig->misaligned = width % 2 == 1;
    return rig;
}

static void check_usual_steps(kernel_rig *rig) {
    rig_prepare(rig);
    check_rows(rig, 60, 1);
    rig_plan_step(rig, (rig_chunk[]){{2, 40, 20, 3}, {0, 0, 4, 0}, {1, 9, 9, 9}}, 3);
    check_planned_step(rig);
}

static frk_view input(kernel_rig *rig, int32_t width) { return rig_input(rig, width, FR_FLOAT32); }

static frk_view output(kernel_rig *rig, int32_t width) {
    return rig_output(rig, width, FR_FLOAT32);
}

/* Alternates between all rows and, with gathered inputs, the output rows. */
static frk_row_set next_set(const kernel_rig *rig) {
    return rig->program.op_count % 2 ? FRK_OUTPUT_ROWS : FRK_ALL_ROWS;
}

static frk_view for_next_set(const kernel_rig *rig, frk_view in) {
    return next_set(rig) == FRK_OUTPUT_ROWS ? gathered(in) : in;
}

static void embedding_by_token_and_position(void **state) {
    for (size_t w = 0; w < COUNT_OF(widths); w++) {
        kernel_rig *rig = start_with_width(state, widths[w]);
        for (size_t i = 0; i < 4 * COUNT_OF(stored_types); i++) {
            frk_embed op = {rig_matrix(rig, RIG_VOCABULARY, widths[w], stored_types[i / 4])};
            op.by_position = i % 4 >= 2;
            op.out = output(rig, widths[w]);
            rig_add(rig, (frk_op){FRK_OP_EMBED, next_set(rig), .embed = op});
        }
        check_usual_steps(rig);
    }
}

static void norms_of_rows_and_of_runs(void **state) {
    for (size_t w = 0; w < COUNT_OF(widths); w++) {
        kernel_rig *rig = start_with_width(state, widths[w]);
        for (int32_t variant = 0; variant < 9; variant++) {
            int32_t width = variant < 3 ? widths[w] : 3 * widths[w];
            frk_norm norm = {widths[w], 0.05F, variant % 2, variant < 6 ? widths[w] : width};
            norm.gain = variant % 3 > 0 ? rig_vector(rig, norm.period, 1.0F) : NULL;
            norm.bias = variant % 4 > 1 ? rig_vector(rig, norm.period, 0.0F) : NULL;
            frk_normalise op = {for_next_set(rig, input(rig, width)), norm};
            op.out = output(rig, width);
            rig_add(rig, (frk_op){FRK_OP_NORMALISE, next_set(rig), .normalise = op});
        }
        check_usual_steps(rig);
    }
}

static const fr_unary_function unary_functions[] = {
    FR_IDENTITY, FR_SILU, FR_GELU,     FR_GELU_TANH, FR_RELU,  FR_RELU_SQUARED, FR_SIGMOID,
    FR_TANH,     FR_EXP,  FR_SOFTPLUS, FR_RSQRT,     FR_SCALE, FR_SHIFT,        FR_SOFT_CAP};

static frk_view add_unary(kernel_rig *rig, frk_row_set rows, frk_view in,
                          fr_unary_function function, float parameter) {
    frk_unary op = {in, function, parameter, output(rig, in.width)};
    rig_add(rig, (frk_op){FRK_OP_UNARY, rows, .unary = op});
    return op.out;
}

static void every_unary_function(void **state) {
    for (size_t w = 0; w < COUNT_OF(widths); w++) {
        kernel_rig *rig = start_with_width(state, widths[w]);
        frk_view in = add_unary(rig, FRK_ALL_ROWS, input(rig, widths[w]), FR_SCALE, 6.0F);
        frk_view positive = add_unary(rig, FRK_ALL_ROWS, in, FR_SHIFT, 12.5F);
        for (size_t i = 0; i < COUNT_OF(unary_functions); i++) {
            frk_view source = for_next_set(rig, unary_functions[i] == FR_RSQRT ? positive : in);
            add_unary(rig, next_set(rig), source, unary_functions[i], 1.75F);
        }
        check_usual_steps(rig);
    }
}

static void run_unary(void **state, fr_unary_function function, const float *in, float *out,
                      int32_t count) {
    kernel_rig *rig = rig_start(state, (rig_limits){1, 1, 1});
    frk_view view = output(rig, count);
    memcpy(rig_host(rig, view.data), in, (size_t)count * sizeof *in);
    frk_unary op = {view, function, 30.0F, rig_logits(rig, count)};
    rig_add(rig, (frk_op){FRK_OP_UNARY, FRK_OUTPUT_ROWS, .unary = op});
    rig_prepare(rig);
    rig_plan_step(rig, &(rig_chunk){0, 0, 1, 1}, 1);
    rig_forward(rig);
    rig_read(rig, &op.out, 1, out);
}

/* Each element by itself, at magnitudes from 1e-7 to 80. */
static void exponentials_keep_their_relative_accuracy(void **state) {
    enum { COUNT = 8000 };
    static float in[COUNT];
    static float out[COUNT];
    for (int32_t i = 0; i < COUNT; i++) {
        in[i] = (i % 2 ? 80.0F : -80.0F) * expf(-20.5F * (float)i / COUNT);
    }
    const fr_unary_function functions[] = {FR_EXP, FR_SIGMOID, FR_SILU, FR_TANH, FR_SOFT_CAP};
    for (size_t f = 0; f < COUNT_OF(functions); f++) {
        run_unary(state, functions[f], in, out, COUNT);
        for (int32_t i = 0; i < COUNT; i++) {
            double expected = reference_unary(functions[f], in[i], 30);
            if (!(fabs(out[i] - expected) <= 3 * FLT_EPSILON * fabs(expected))) {
                fail_msg("function %d of %.9g: %.9g, not %.9g", functions[f], in[i], out[i],
                         expected);
            }
        }
    }
}

static void huge_arguments_saturate_and_nan_stays(void **state) {
    const float in[] = {NAN, 0.0F, 87.5F, -87.5F, 89.0F, -89.0F, 1e4F, -1e4F, 1e12F, -1e12F};
    float out[COUNT_OF(in)];
    for (size_t f = 0; f < COUNT_OF(unary_functions); f++) {
        run_unary(state, unary_functions[f], in, out, COUNT_OF(in));
        assert_true(isnan(out[0]));
        for (size_t i = 1; i < COUNT_OF(in); i++) {
            float expected = (float)reference_unary(unary_functions[f], in[i], 30);
            if (!(isnan(expected) ? isnan(out[i])
                  : isinf(expected)
                      ? out[i] == expected
                      : fabsf(out[i] - expected) <= 1e-6F * fabsf(expected) + 1e-30F)) {
                fail_msg("function %d of %g: %g, not %g", unary_functions[f], in[i], out[i],
                         expected);
            }
        }
    }
}

static void binary_functions_repeat_narrow_inputs(void **state) {
    for (size_t w = 0; w < COUNT_OF(widths); w++) {
        kernel_rig *rig = start_with_width(state, widths[w]);
        frk_view wide = input(rig, widths[w]);
        frk_view narrow = input(rig, 1);
        frk_view constant = input(rig, widths[w]);
        constant.stride = 0;
        const frk_view pairs[][2] = {{wide, constant}, {narrow, wide}, {wide, narrow}};
        for (size_t i = 0; i < 4 * COUNT_OF(pairs); i++) {
            frk_binary op = {for_next_set(rig, pairs[i % 3][0]), for_next_set(rig, pairs[i % 3][1]),
                             (fr_binary_function)(i / 3), output(rig, widths[w])};
            rig_add(rig, (frk_op){FRK_OP_BINARY, next_set(rig), .binary = op});
        }
        check_usual_steps(rig);
    }
}

/* Of negative numbers, so that a maximum which starts at zero is caught, and sums do not cancel. */
static void reductions(void **state) {
    for (size_t w = 0; w < COUNT_OF(widths); w++) {
        kernel_rig *rig = start_with_width(state, widths[w]);
        frk_view in = add_unary(rig, FRK_ALL_ROWS, input(rig, 3 * widths[w]), FR_SHIFT, -2.5F);
        for (int32_t i = 0; i < 9; i++) {
            const int32_t runs[] = {1, 3, widths[w]};
            frk_reduce op = {for_next_set(rig, in), i % 3, output(rig, runs[i / 3])};
            rig_add(rig, (frk_op){FRK_OP_REDUCE, next_set(rig), .reduce = op});
        }
        check_usual_steps(rig);
    }
}

static void add_heads(kernel_rig *rig, frk_row_set rows, frk_head_steps steps) {
    frk_heads op = {input(rig, 3 * steps.head_size), steps};
    op.in.gathered = rows == FRK_OUTPUT_ROWS;
    if (steps.destination == FRK_TO_VIEW) {
        op.out = output(rig, op.in.width);
    }
    rig_add(rig, (frk_op){FRK_OP_HEADS, rows, .heads = op});
}

static void heads_without_a_product(void **state) {
    const int32_t sizes[] = {8, 80, 512};
    for (size_t i = 0; i < COUNT_OF(sizes); i++) {
        kernel_rig *rig = start_with_width(state, 0);
        int32_t size = sizes[i];
        frk_cache_group geometry = {.block_size = 5,
                                    .type = stored_types[i],
                                    .heads = 3,
                                    .kv_heads = 3,
                                    .head_size = size,
                                    .split_tokens = 16,
                                    .heads_per_task = 1};
        frk_cache_layer cache = {rig_group(rig, geometry), 1};
        frk_norm norm = rig_rms_norm(rig, size);
        frk_rope rope = rig_rope(rig, size / 2, false);
        add_heads(rig, FRK_ALL_ROWS, (frk_head_steps){size, norm, rope, FRK_TO_KEYS, cache});
        add_heads(rig, FRK_ALL_ROWS, (frk_head_steps){size, {0}, {0}, FRK_TO_VALUES, cache});
        add_heads(rig, FRK_OUTPUT_ROWS, (frk_head_steps){size, norm, rope});
        rope.magnitude = 0.5F;
        add_heads(rig, FRK_ALL_ROWS, (frk_head_steps){size, {0}, rope});
        add_heads(rig, FRK_ALL_ROWS, (frk_head_steps){size, norm, rig_rope(rig, 3, true)});
        check_usual_steps(rig);
    }
}

/* Out here, the exact angle differs from the float32 product by hundredths of a radian. */
static void far_positions_turn_by_the_rounded_angle(void **state) {
    kernel_rig *rig = rig_start(state, (rig_limits){9, 1, 1 << 20});
    add_heads(rig, FRK_ALL_ROWS, (frk_head_steps){64, .rope = rig_rope(rig, 32, false)});
    rig_prepare(rig);
    check_rows(rig, 1000000, 9);
}

typedef struct layer_log {
    kernel_rig *rig;
    fr_status answer;
    int32_t calls;
    frk_call_site site;
    int32_t positions[33];
} layer_log;

static fr_status log_call(void *context, const frk_call_site *site, fr_error *error) {
    layer_log *log = context;
    log->calls++;
    log->site = *site;
    assert_in_range(site->rows, 1, COUNT_OF(log->positions));
    FR_TRY(log->rig->backend->download(log->rig->device, log->positions, site->positions,
                                       (size_t)site->rows * sizeof(int32_t), error));
    return log->answer == FR_OK ? FR_OK : FR_FAIL(error, log->answer, "the layer objects");
}

static void a_called_layer_sees_its_rows_and_can_fail(void **state) {
    kernel_rig *rig = start_with_width(state, 0);
    layer_log log = {rig};
    rig_add(rig, (frk_op){FRK_OP_CALL, FRK_OUTPUT_ROWS, .call = {log_call, &log}});
    add_unary(rig, FRK_ALL_ROWS, input(rig, 8), FR_RELU, 0.0F);
    rig_prepare(rig);
    rig_plan_step(rig, &(rig_chunk){0, 3, 4, 0}, 1);
    check_planned_step(rig);
    assert_int_equal(log.calls, 0);

    rig->step.slot = 1;
    rig_plan_step(rig, (rig_chunk[]){{0, 3, 4, 2}, {1, 50, 1, 1}}, 2);
    check_planned_step(rig);
    assert_int_equal(log.calls, 1);
    assert_int_equal(log.site.slot, 1);
    assert_true(log.site.rows >= 3);
    for (int32_t row = 0; row < log.site.rows; row++) {
        assert_int_equal(log.positions[row], row < 2 ? 5 + row : row == 2 ? 50 : -1);
    }

    log.answer = FR_PLUGIN_ERROR;
    bool replayed = false;
    assert_fails(rig->backend->forward(rig->device, &rig->step, &replayed, &error), FR_PLUGIN_ERROR,
                 "the layer objects");
    log.answer = FR_OK;
    check_planned_step(rig);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        rig_test(embedding_by_token_and_position),
        rig_test(norms_of_rows_and_of_runs),
        rig_test(every_unary_function),
        rig_test(exponentials_keep_their_relative_accuracy),
        rig_test(huge_arguments_saturate_and_nan_stays),
        rig_test(binary_functions_repeat_narrow_inputs),
        rig_test(reductions),
        rig_test(heads_without_a_product),
        rig_test(far_positions_turn_by_the_rounded_angle),
        rig_test(a_called_layer_sees_its_rows_and_can_fail),
    };
    return rig_run_tests(tests, COUNT_OF(tests));
}
