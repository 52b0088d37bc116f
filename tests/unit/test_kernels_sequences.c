/* Bidirectional attention, pooling, and the operations that an encoder has around them. */
#include "kernel_programs.h"
#include "kernel_reference.h"

enum { SEQUENCES = 8, LONGEST = 290 };

static kernel_rig *start(void **state, int32_t longest) {
    kernel_rig *rig = rig_start(state, (rig_limits){longest + 110, SEQUENCES, longest});
    rig->program.whole_sequences = true;
    return rig;
}

/* Sequences of one token, and ones that share a tile with their neighbours. */
static void plan_mixed_step(kernel_rig *rig) {
    const int32_t lengths[SEQUENCES] = {3, 1, 17, rig->program.max_context, 1, 64, 9, 12};
    rig_chunk chunks[SEQUENCES];
    for (int32_t s = 0; s < SEQUENCES; s++) {
        chunks[s] = (rig_chunk){s, 0, lengths[s], 1};
    }
    rig_plan_step(rig, chunks, SEQUENCES);
}

static void check_usual_steps(kernel_rig *rig) {
    rig_prepare(rig);
    rig_plan_step(rig, &(rig_chunk){0, 0, 1, 1}, 1);
    check_planned_step(rig);
    plan_mixed_step(rig);
    check_planned_step(rig);
}

static frk_bidirectional *add_attention(kernel_rig *rig, int32_t head_size, int32_t heads,
                                        int32_t kv_heads) {
    fr_dtype type = rig_narrow_type(rig);
    frk_bidirectional op = {.head_size = head_size, .scale = 1.5F / sqrtf((float)head_size)};
    op.queries = rig_input(rig, heads * head_size, type);
    op.keys = rig_input(rig, kv_heads * head_size, type);
    op.values = rig_input(rig, kv_heads * head_size, type);
    op.out = rig_output(rig, heads * head_size, type);
    rig_add(rig, (frk_op){FRK_OP_BIDIRECTIONAL, FRK_ALL_ROWS, .bidirectional = op});
    return &rig->ops[rig->program.op_count - 1].bidirectional;
}

static void every_head_size(void **state) {
    const int32_t sizes[] = {8, 24, 32, 40, 64, 72, 128, 136, 256, 512};
    for (size_t i = 0; i < COUNT_OF(sizes); i++) {
        kernel_rig *rig = start(state, 70);
        add_attention(rig, sizes[i], i % 2 ? 2 : 3, i % 2 ? 2 : 1);
        check_usual_steps(rig);
    }
}

static void windows(void **state) {
    const int32_t sizes[] = {0, 1, 2, 13, 65, LONGEST - 1, INT32_MAX};
    for (size_t i = 0; i < COUNT_OF(sizes); i++) {
        kernel_rig *rig = start(state, LONGEST);
        add_attention(rig, 16, i % 2 ? 4 : 2, 2)->window = sizes[i];
        check_usual_steps(rig);
    }
}

static void biases_and_soft_caps(void **state) {
    enum { HEADS = 4, BUCKETS = 7, REACH = 20 };
    for (int32_t variant = 1; variant < 5; variant++) {
        kernel_rig *rig = start(state, variant == 4 ? LONGEST : 70);
        frk_bidirectional *op = add_attention(rig, 24, HEADS, 2);
        op->soft_cap = variant % 2 ? 1.5F : 0;
        op->window = variant == 4 ? 9 : 0;
        if (variant > 1) {
            op->bias = rig_vector(rig, BUCKETS * HEADS, 0);
            op->buckets = rig_vector(rig, 2 * REACH + 1, 0);
            op->bias_reach = REACH;
            float *buckets = rig_host(rig, op->buckets);
            for (int32_t i = 0; i <= 2 * REACH; i++) {
                buckets[i] = (float)(i * 3 % BUCKETS);
            }
        }
        check_usual_steps(rig);
    }
}

static void every_pooling_function(void **state) {
    const int32_t starts[SEQUENCES] = {2, 0, 5, 33, 0, 63, 0, 1};
    for (int32_t width = 1; width < 200; width += 66) {
        kernel_rig *rig = start(state, 70);
        frk_view in = rig_input(rig, width, FR_FLOAT32);
        for (fr_pool_function function = FR_POOL_FIRST; function <= FR_POOL_WEIGHTED_MEAN;
             function++) {
            frk_pool op = {in, function, rig_output(rig, width, FR_FLOAT32)};
            rig_add(rig, (frk_op){FRK_OP_POOL, FRK_OUTPUT_ROWS, .pool = op});
        }
        check_usual_steps(rig);
        rig->step.pool_starts = starts;
        check_planned_step(rig);
    }
}

static void pooling_no_token_at_all(void **state) {
    const int32_t starts[SEQUENCES] = {3, 1, 18, INT32_MAX, 2, 64, 9, 100};
    const fr_pool_function functions[] = {FR_POOL_FIRST, FR_POOL_MEAN, FR_POOL_WEIGHTED_MEAN};
    kernel_rig *rig = start(state, 70);
    for (size_t i = 0; i < COUNT_OF(functions); i++) {
        frk_pool op = {rig_input(rig, 40, FR_FLOAT32), functions[i]};
        op.out = rig_output(rig, 40, FR_FLOAT32);
        rig_add(rig, (frk_op){FRK_OP_POOL, FRK_OUTPUT_ROWS, .pool = op});
    }
    rig_prepare(rig);
    plan_mixed_step(rig);
    rig->step.pool_starts = starts;
    check_planned_step(rig);
}

static void positions_that_skip_the_padding_token(void **state) {
    kernel_rig *rig = start(state, 70);
    for (frk_row_set rows = FRK_ALL_ROWS; rows <= FRK_OUTPUT_ROWS; rows++) {
        frk_embed op = {rig_matrix(rig, 74, 134, FR_BFLOAT16), true, .by_count = true,
                        .padding = 3};
        op.out = rig_output(rig, 134, FR_FLOAT32);
        rig_add(rig, (frk_op){FRK_OP_EMBED, rows, .embed = op});
    }
    rig_prepare(rig);
    plan_mixed_step(rig);
    for (int32_t row = 0; row < rig->step.row_counts[FRK_ALL_ROWS]; row += 4) {
        rig->tokens[row] = 3;
    }
    check_planned_step(rig);
}

/* A backend may have the norm prepare the product's input, and the product write its own output. */
static void a_norm_a_bare_product_and_a_sum(void **state) {
    const int32_t widths[] = {40, 384, 768, 1024, 1032};
    for (size_t i = 0; i < COUNT_OF(widths); i++) {
        kernel_rig *rig = start(state, 70);
        int32_t width = widths[i];
        frk_norm centred = {width, 0.05F, true, width, rig_vector(rig, width, 1)};
        centred.bias = rig_vector(rig, width, 0);
        frk_normalise norm = {rig_input(rig, width, FR_FLOAT32), centred};
        norm.out = rig_output(rig, width, FR_FLOAT32);
        rig_add(rig, (frk_op){FRK_OP_NORMALISE, FRK_ALL_ROWS, .normalise = norm});
        frk_linear product = {norm.out, .segment_count = 1};
        product.segments[0].weight = rig_matrix(rig, 72, width, FR_BFLOAT16);
        product.segments[0].out = rig_output(rig, 72, i % 2 ? FR_FLOAT32 : rig_narrow_type(rig));
        rig_add(rig, (frk_op){FRK_OP_LINEAR, FRK_ALL_ROWS, .linear = product});
        frk_add_norm sum = {product.segments[0].out, rig_rms_norm(rig, 72)};
        sum.residual = rig_input(rig, 72, FR_FLOAT32);
        sum.out = rig_output(rig, 72, FR_FLOAT32);
        rig_add(rig, (frk_op){FRK_OP_ADD_NORM, FRK_ALL_ROWS, .add_norm = sum});
        check_usual_steps(rig);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        rig_test(every_head_size),
        rig_test(windows),
        rig_test(biases_and_soft_caps),
        rig_test(every_pooling_function),
        rig_test(pooling_no_token_at_all),
        rig_test(positions_that_skip_the_padding_token),
        rig_test(a_norm_a_bare_product_and_a_sum),
    };
    return rig_run_tests(tests, COUNT_OF(tests));
}
