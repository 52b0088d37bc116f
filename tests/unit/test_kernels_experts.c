/* Routing, experts, and the norm that follows a branch. */
#include "kernel_programs.h"
#include "kernel_reference.h"

#include <sys/mman.h>
#include <unistd.h>

static void check_row_counts(kernel_rig *rig) {
    const int32_t row_counts[] = {1, 2, 5, 9, 17, 33, 64, 65, 200};
    rig_prepare(rig);
    for (size_t i = 0; i < COUNT_OF(row_counts); i++) {
        if (row_counts[i] <= rig->program.max_rows[FRK_ALL_ROWS]) {
            check_rows(rig, 0, row_counts[i]);
        }
    }
}

static float *host_row(const kernel_rig *rig, const frk_view *view, int32_t row) {
    return rig_host(rig, view->data + (size_t)row * view->stride);
}

/* Returns the scores. */
static frk_view add_every_route(kernel_rig *rig, int32_t experts, int32_t chosen) {
    frk_view scores = rig_input(rig, experts, FR_FLOAT32);
    for (int32_t options = 0; options < 4; options++) {
        add_route(rig, FRK_ALL_ROWS, scores, chosen);
        frk_route *route = &rig->ops[rig->program.op_count - 1].route;
        route->renormalise = options % 2;
        route->expert_scales = options / 2 ? route->expert_scales : NULL;
    }
    return scores;
}

static frk_experts make_routed_experts(kernel_rig *rig, expert_shape shape) {
    frk_view scores = rig_input(rig, shape.count, FR_FLOAT32);
    frk_view routing = add_route(rig, FRK_ALL_ROWS, scores, shape.chosen);
    return make_experts(rig, rig_input(rig, shape.inputs, FR_FLOAT32), routing, shape);
}

static void routes_of_every_size(void **state) {
    const int32_t sizes[][2] = {
        {1, 1}, {3, 3}, {33, 2}, {128, 8}, {FRK_MAX_EXPERTS, FRK_MAX_CHOSEN_EXPERTS}};
    for (size_t i = 0; i < COUNT_OF(sizes); i++) {
        kernel_rig *rig = rig_start(state, (rig_limits){sizes[i][0] > 128 ? 2 : 17, 1, 17});
        rig->misaligned = true;
        add_every_route(rig, sizes[i][0], sizes[i][1]);
        check_row_counts(rig);
    }
}

static void sigmoid_routes_with_a_bias_and_groups(void **state) {
    const int32_t sizes[][4] = {{3, 3}, {128, 6}, {12, 4, 6, 2}, {256, 8, 8, 4}, {512, 22, 32, 3}};
    for (size_t i = 0; i < COUNT_OF(sizes); i++) {
        kernel_rig *rig = rig_start(state, (rig_limits){5, 1, 5});
        rig->expects_nan = true;
        frk_view scores = add_every_route(rig, sizes[i][0], sizes[i][1]);
        for (int32_t e = 0; e < scores.width; e++) {
            host_row(rig, &scores, 1)[e] = e == 2 ? INFINITY : -INFINITY;
            host_row(rig, &scores, 3)[e] *= e == 1 ? NAN : 1;
        }
        for (int32_t variant = 0; variant < rig->program.op_count; variant++) {
            frk_route *route = &rig->ops[variant].route;
            route->sigmoid = true;
            route->factor = variant == 0 ? 0 : 2.5F;
            /* Below zero, so that a dropped group cannot pass for one with a merit of zero. */
            route->choice_bias = variant == 1 ? NULL : rig_vector(rig, scores.width, -2);
            route->groups = sizes[i][2];
            route->kept_groups = sizes[i][3];
        }
        check_row_counts(rig);
    }
}

static void ties_and_extreme_scores(void **state) {
    enum { EXPERTS = 70 };
    kernel_rig *rig = rig_start(state, (rig_limits){5, 1, 5});
    frk_view scores = add_every_route(rig, EXPERTS, 6);
    for (int32_t e = 0; e < EXPERTS; e++) {
        host_row(rig, &scores, 0)[e] = e % 2 ? 0.0F : -0.0F;
        host_row(rig, &scores, 1)[e] = floorf(host_row(rig, &scores, 1)[e]);
        host_row(rig, &scores, 2)[e] *= 1e30F;
        host_row(rig, &scores, 3)[e] -= 500.0F;
        host_row(rig, &scores, 4)[e] = e % 33 == 2 ? 1.0F : -INFINITY;
    }
    check_row_counts(rig);
}

static void bad_scores_spoil_only_their_row(void **state) {
    const expert_shape shape = {64, 16, 40, 3, FR_BFLOAT16};
    kernel_rig *rig = rig_start(state, (rig_limits){9, 1, 9});
    rig->expects_nan = true;
    frk_view scores = add_every_route(rig, shape.count, shape.chosen);
    host_row(rig, &scores, 0)[35] = NAN;
    host_row(rig, &scores, 2)[1] = -NAN;
    host_row(rig, &scores, 3)[7] = INFINITY;
    memset(host_row(rig, &scores, 5), 0xFF, (size_t)shape.count * sizeof(float));
    host_row(rig, &scores, 6)[0] = frk_bits_float(0x7FFFFFFFU);
    for (int32_t e = 0; e < shape.count; e++) {
        host_row(rig, &scores, 7)[e] = -INFINITY;
    }
    frk_view in = rig_input(rig, shape.inputs, FR_FLOAT32);
    add_experts(rig, FRK_ALL_ROWS, make_experts(rig, in, rig->ops[3].route.out, shape));
    check_row_counts(rig);
}

static void odd_experts_in_every_type(void **state) {
    const expert_shape shapes[] = {{1, 1, 1, 1}, {13, 7, 3, 3}, {67, 33, 5, 2}, {9, 1031, 2, 1}};
    for (size_t s = 0; s < COUNT_OF(shapes); s++) {
        kernel_rig *rig = rig_start(state, (rig_limits){65, 1, 65});
        rig->misaligned = true;
        for (size_t t = 0; t < COUNT_OF(stored_types); t++) {
            expert_shape shape = shapes[s];
            shape.type = stored_types[t];
            add_experts(rig, FRK_ALL_ROWS, make_routed_experts(rig, shape));
        }
        check_row_counts(rig);
    }
}

static void aligned_experts(void **state) {
    const struct {
        expert_shape shape;
        int32_t rows;
    } cases[] = {
        {{2816, 704, 2, 2, FR_BFLOAT16}, 1}, {{704, 72, 3, 2, FR_BFLOAT16}, 17},
        {{136, 40, 4, 2, FR_BFLOAT16}, 200}, {{64, 32, 128, 8, FR_BFLOAT16}, 65},
        {{8, 8, 600, 32, FR_BFLOAT16}, 9},   {{200, 72, 26, 2, FR_BFLOAT16}, 200},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        kernel_rig *rig = rig_start(state, (rig_limits){cases[i].rows, 1, cases[i].rows});
        add_experts(rig, FRK_ALL_ROWS, make_routed_experts(rig, cases[i].shape));
        check_row_counts(rig);
    }
}

/* More tiles than a GPU has multiprocessors, of every height. */
static void experts_that_fill_a_gpu(void **state) {
    if (!rig_has_newest_gpu_kernels(*state)) {
        skip();
    }
    kernel_rig *rig = rig_start(state, (rig_limits){1100, 1, 1100});
    frk_experts experts = make_routed_experts(rig, (expert_shape){328, 296, 40, 4, FR_BFLOAT16});
    add_experts(rig, FRK_ALL_ROWS, experts);
    experts.gate = (frk_stack){0};
    experts.out = rig_output(rig, experts.out.width, FR_FLOAT32);
    add_experts(rig, FRK_ALL_ROWS, experts);
    rig_prepare(rig);
    check_rows(rig, 0, 1100);
}

static void gate_norm_gain_and_residual_are_optional(void **state) {
    const expert_shape shape = {72, 88, 4, 2, FR_BFLOAT16};
    kernel_rig *rig = rig_start(state, (rig_limits){65, 1, 65});
    for (int32_t variant = 0; variant < 3; variant++) {
        frk_experts experts = make_routed_experts(rig, shape);
        experts.norm = variant == 0 ? (frk_norm){0} : experts.norm;
        experts.norm.gain = variant == 1 ? NULL : experts.norm.gain;
        experts.up = make_stack(rig, shape.count, shape.width, shape.inputs, stored_types[variant]);
        experts.gate = variant == 1 ? (frk_stack){0} : experts.gate;
        experts.activation = variant == 1 ? FR_RELU_SQUARED : FR_SILU;
        experts.down = make_stack(rig, shape.count, 24, shape.width, FR_BFLOAT16);
        experts.out = rig_output(rig, 24, FR_FLOAT32);
        experts.residual = variant == 0 ? (frk_view){0} : rig_input(rig, 24, FR_FLOAT32);
        experts.scale = 0.75F;
        add_experts(rig, FRK_ALL_ROWS, experts);
    }
    check_row_counts(rig);
}

static void ids_may_repeat_or_name_no_expert(void **state) {
    const float bad_ids[] = {-1.0F, 4.0F, 0.5F, NAN, INFINITY, 3e9F, -3e9F};
    for (int32_t inputs = 31; inputs <= 32; inputs++) {
        const expert_shape shape = {inputs, 16, 4, 3, FR_BFLOAT16};
        kernel_rig *rig = rig_start(state, (rig_limits){65, 1, 65});
        rig->expects_nan = true;
        frk_view routing = rig_input(rig, 2 * shape.chosen, FR_FLOAT32);
        for (int32_t row = 0; row < 65; row++) {
            float *ids = host_row(rig, &routing, row);
            for (int32_t c = 0; c < shape.chosen; c++) {
                bool bad = row == 0 || (row % 4 == 2 && c == row % 3);
                ids[c] = bad ? bad_ids[(size_t)(row / 4) % COUNT_OF(bad_ids)] : 3.0F;
            }
        }
        frk_view in = rig_input(rig, inputs, FR_FLOAT32);
        add_experts(rig, FRK_ALL_ROWS, make_experts(rig, in, routing, shape));
        check_row_counts(rig);
    }
}

static void protect_expert(const frk_stack *stack, int32_t expert, int protection) {
    size_t page = (size_t)sysconf(_SC_PAGESIZE);
    char *start = (char *)frk_expert_matrix(stack, expert).data;
    size_t skipped = page - (uintptr_t)start % page;
    assert_true(stack->stride >= skipped + page);
    assert_int_equal(mprotect(start + skipped, (stack->stride - skipped) / page * page, protection),
                     0);
}

static void an_expert_that_no_row_chose_is_not_read(void **state) {
    enum { ROWS = 9, UNCHOSEN = 1 };
    kernel_rig *rig = rig_start(state, (rig_limits){ROWS, 1, ROWS});
    if (!rig->backend->uses_host_memory) {
        skip();
    }
    frk_experts experts = make_routed_experts(rig, (expert_shape){256, 128, 4, 2, FR_FLOAT32});
    add_experts(rig, FRK_ALL_ROWS, experts);
    for (int32_t row = 0; row < ROWS; row++) {
        host_row(rig, &rig->ops[0].route.scores, row)[UNCHOSEN] = -9.0F;
    }
    rig_prepare(rig);
    rig_plan_step(rig, &(rig_chunk){0, 0, ROWS, ROWS}, 1);
    protect_expert(&experts.gate, UNCHOSEN, PROT_NONE);
    protect_expert(&experts.down, UNCHOSEN, PROT_NONE);
    rig_forward(rig);
    protect_expert(&experts.gate, UNCHOSEN, PROT_READ | PROT_WRITE);
    protect_expert(&experts.down, UNCHOSEN, PROT_READ | PROT_WRITE);
    check_planned_step(rig);
}

static void more_rows_than_go_at_once(void **state) {
    enum { ROWS = 16500 };
    kernel_rig *rig = rig_start(state, (rig_limits){ROWS, 2, ROWS});
    frk_experts experts = make_routed_experts(rig, (expert_shape){16, 8, 5, 2, FR_BFLOAT16});
    add_experts(rig, FRK_ALL_ROWS, experts);
    experts.in.gathered = experts.routing.gathered = true;
    experts.out = rig_output(rig, experts.out.width, FR_FLOAT32);
    add_experts(rig, FRK_OUTPUT_ROWS, experts);
    rig_prepare(rig);
    rig_plan_step(rig, (rig_chunk[]){{0, 0, 30, 2}, {1, 0, ROWS - 30, ROWS - 50}}, 2);
    check_planned_step(rig);
}

/* The rows that pad a step have NaN for inputs, and the router's scores are a product's. */
static void a_layer_may_replay_a_graph(void **state) {
    enum { ROWS = 24 };
    const expert_shape shape = {128, 48, 16, 4, FR_BFLOAT16};
    kernel_rig *rig = rig_start(state, (rig_limits){ROWS, ROWS, 4});
    frk_view in = rig_input(rig, shape.inputs, FR_FLOAT32);
    frk_view stream =
        add_post_norm(rig, FRK_ALL_ROWS, rig_input(rig, shape.inputs, FR_FLOAT32), in);
    for (int32_t layer = 0; layer < 2; layer++) {
        frk_linear router = make_linear(rig, FRK_PLAIN, stream, shape.count, shape.type);
        router.segments[0].out = rig_output(rig, shape.count, FR_FLOAT32);
        frk_view scores = add_linear(rig, FRK_ALL_ROWS, router);
        frk_view routing = add_route(rig, FRK_ALL_ROWS, scores, shape.chosen);
        frk_view mixed = add_experts(rig, FRK_ALL_ROWS, make_experts(rig, stream, routing, shape));
        stream = add_post_norm(rig, FRK_ALL_ROWS, stream, mixed);
    }
    rig_prepare(rig);
    rig->step.may_capture = true;
    const int32_t counts[] = {19, 17, 11, 7, 5, 3, 1};
    rig_chunk chunks[ROWS];
    for (size_t i = 0; i < COUNT_OF(counts); i++) {
        for (int32_t row = 0; row < ROWS; row++) {
            chunks[row] = (rig_chunk){row, 0, 1, 1};
            host_row(rig, &in, row)[0] = row < counts[i] ? rig_random(rig) : NAN;
        }
        rig_plan_step(rig, chunks, counts[i]);
        check_planned_step(rig);
    }
}

static void products_around_experts_share_their_input(void **state) {
    const expert_shape shape = {128, 48, 16, 4, FR_BFLOAT16};
    kernel_rig *rig = rig_start(state, (rig_limits){65, 1, 65});
    frk_view stream = rig_input(rig, shape.inputs, FR_FLOAT32);
    for (int32_t layer = 0; layer < 3; layer++) {
        frk_linear router = make_linear(rig, FRK_PLAIN, stream, shape.count, shape.type);
        router.segments[0].out = rig_output(rig, shape.count, FR_FLOAT32);
        frk_view scores = add_linear(rig, FRK_ALL_ROWS, router);
        frk_view routing = add_route(rig, FRK_ALL_ROWS, scores, shape.chosen);
        frk_view mixed = add_experts(rig, FRK_ALL_ROWS, make_experts(rig, stream, routing, shape));
        frk_linear up = make_linear(rig, FRK_PLAIN, stream, 64, shape.type);
        up.norm = layer == 1 ? up.norm : router.norm;
        frk_linear down = make_linear(rig, FRK_RESIDUAL, add_linear(rig, FRK_ALL_ROWS, up),
                                      shape.inputs, shape.type);
        down.norm = (frk_norm){0};
        down.residual = mixed;
        stream = add_linear(rig, FRK_ALL_ROWS, down);
    }
    check_row_counts(rig);
}

static void post_norms_feed_products(void **state) {
    const int32_t widths[] = {1, 67, 128, 2816};
    for (size_t i = 0; i < COUNT_OF(widths); i++) {
        kernel_rig *rig = rig_start(state, (rig_limits){65, 1, 65});
        rig->misaligned = widths[i] % 2;
        frk_view stream = rig_input(rig, widths[i], FR_FLOAT32);
        for (int32_t variant = 0; variant < 4; variant++) {
            stream =
                add_post_norm(rig, FRK_ALL_ROWS, stream, rig_input(rig, widths[i], FR_FLOAT32));
            frk_add_norm *sum = &rig->ops[rig->program.op_count - 1].add_norm;
            sum->scalar = variant == 1 ? NULL : sum->scalar;
            sum->norm.gain = variant == 2 ? NULL : sum->norm.gain;
            sum->norm = variant == 3 ? (frk_norm){0} : sum->norm;
            frk_linear next = make_linear(rig, FRK_PLAIN, stream, 8, FR_BFLOAT16);
            next.norm.gain = variant == 1 ? NULL : next.norm.gain;
            next.norm = variant == 2 ? (frk_norm){0} : next.norm;
            add_linear(rig, FRK_ALL_ROWS, next);
        }
        check_row_counts(rig);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        rig_test(routes_of_every_size),
        rig_test(sigmoid_routes_with_a_bias_and_groups),
        rig_test(ties_and_extreme_scores),
        rig_test(bad_scores_spoil_only_their_row),
        rig_test(odd_experts_in_every_type),
        rig_test(aligned_experts),
        rig_test(experts_that_fill_a_gpu),
        rig_test(gate_norm_gain_and_residual_are_optional),
        rig_test(ids_may_repeat_or_name_no_expert),
        rig_test(an_expert_that_no_row_chose_is_not_read),
        rig_test(more_rows_than_go_at_once),
        rig_test(a_layer_may_replay_a_graph),
        rig_test(products_around_experts_share_their_input),
        rig_test(post_norms_feed_products),
    };
    return rig_run_product_tests(tests, COUNT_OF(tests));
}
