/* Whole programs, and the promise that a row's bits do not depend on the rest of its step. */
#include "kernel_programs.h"
#include "kernel_reference.h"

#include <fenv.h>
#include <stdlib.h>

enum { SEQUENCES = 3, LENGTH = 150, ROWS = SEQUENCES * LENGTH };

typedef struct variant {
    int32_t threads;
    int32_t block_size;
    int32_t chunk;    /* tokens of a sequence in one step */
    int32_t together; /* sequences in one step */
    bool last_only;   /* only the last token of a chunk is an output */
} variant;

typedef void program_builder(kernel_rig *rig, const void *shape, int32_t block_size);

static void build_decoder(kernel_rig *rig, const void *shape, int32_t block_size) {
    const frk_cache_group geometries[] = {
        {NULL, 0, block_size, FR_BFLOAT16, 8, 2, 64, 0, 32, 4},
        {NULL, 0, block_size, FR_FLOAT32, 3, 3, 40, 21, 16, 1},
        {NULL, 0, block_size, FR_FLOAT16, 7, 1, 80, 70, 64, 7},
    };
    (void)shape;
    add_decoder(rig, 96, geometries, COUNT_OF(geometries));
}

/* On CUDA, long runs of these go to a kernel of their own. */
static void build_long_splits(kernel_rig *rig, const void *shape, int32_t block_size) {
    const frk_cache_group geometries[] = {
        {NULL, 0, block_size, FR_BFLOAT16, 3, 1, 128, 0, 256, 3},
        {NULL, 0, block_size, FR_BFLOAT16, 2, 2, 40, 37, 128, 1},
        {NULL, 0, block_size, FR_BFLOAT16, 2, 1, 256, 90, 128, 2},
    };
    (void)shape;
    add_decoder(rig, 96, geometries, COUNT_OF(geometries));
}

typedef struct linear_shape {
    int32_t inputs;
    int32_t outputs;
    frk_epilogue epilogue;
    fr_dtype type;
} linear_shape;

static void build_linear(kernel_rig *rig, const void *shape, int32_t block_size) {
    const linear_shape *wanted = shape;
    (void)block_size;
    frk_view in = gathered(add_embedding(rig, wanted->inputs));
    frk_linear linear = make_linear(rig, wanted->epilogue, in, wanted->outputs, wanted->type);
    linear.residual.stride = 0;
    linear.segments[0].out = rig_logits(rig, wanted->outputs);
    add_linear(rig, FRK_OUTPUT_ROWS, linear);
}

static void build_mixture(kernel_rig *rig, const void *shape, int32_t block_size) {
    const expert_shape *wanted = shape;
    (void)block_size;
    frk_view stream = add_embedding(rig, wanted->inputs);
    frk_linear router = make_linear(rig, FRK_PLAIN, stream, wanted->count, wanted->type);
    router.segments[0].out = rig_output(rig, wanted->count, FR_FLOAT32);
    frk_view routing =
        add_route(rig, FRK_ALL_ROWS, add_linear(rig, FRK_ALL_ROWS, router), wanted->chosen);
    frk_view mixed = add_experts(rig, FRK_OUTPUT_ROWS,
                                 make_experts(rig, gathered(stream), gathered(routing), *wanted));
    stream = add_post_norm(rig, FRK_OUTPUT_ROWS, gathered(stream), mixed);
    frk_linear head = make_linear(rig, FRK_PLAIN, stream, RIG_VOCABULARY, FR_BFLOAT16);
    head.segments[0].out = rig_logits(rig, RIG_VOCABULARY);
    add_linear(rig, FRK_OUTPUT_ROWS, head);
}

static kernel_rig *build(void **state, program_builder *builder, const void *shape, variant how) {
    rig_use_threads(state, how.threads);
    kernel_rig *rig = rig_start(state, (rig_limits){ROWS, SEQUENCES, LENGTH});
    builder(rig, shape, how.block_size);
    rig_prepare(rig);
    return rig;
}

static void run_and_compare(kernel_rig *rig, const rig_chunk *chunks, int32_t count,
                            const float *expected, float *found) {
    size_t width = (size_t)rig->program.logits.width;
    rig->step.slot = (rig->step.slot + 1) % FRK_SLOTS;
    rig_plan_step(rig, chunks, count);
    rig_forward(rig);
    rig_read(rig, &rig->program.logits, rig->step.row_counts[FRK_OUTPUT_ROWS], found);
    for (int32_t r = 0; r < rig->step.row_counts[FRK_OUTPUT_ROWS]; r++) {
        frk_row row = rig->rows[FRK_OUTPUT_ROWS][r];
        size_t index = (size_t)chunks[row.sequence].id * LENGTH + (size_t)row.position;
        if (memcmp((const char *)(found + (size_t)r * width), expected + index * width,
                   width * sizeof *found) != 0) {
            fail_msg("other bits at position %d, in row %d of %d, with %d threads", row.position, r,
                     rig->step.row_counts[FRK_ALL_ROWS], rig->settings.threads);
        }
    }
}

/* The sequences go in reverse order. */
static void check_variant(kernel_rig *rig, variant how, const float *expected, float *found) {
    for (int32_t last = SEQUENCES - 1; last + 1 >= how.together; last -= how.together) {
        for (int32_t start = 0; start < LENGTH; start += how.chunk) {
            rig_chunk chunks[SEQUENCES];
            int32_t count = how.chunk < LENGTH - start ? how.chunk : LENGTH - start;
            for (int32_t i = 0; i < how.together; i++) {
                chunks[i] = (rig_chunk){last - i, start, count, how.last_only ? 1 : count};
            }
            run_and_compare(rig, chunks, how.together, expected, found);
        }
    }
}

static const variant baseline = {1, 16, LENGTH, SEQUENCES};
static const rig_chunk everything[] = {
    {0, 0, LENGTH, LENGTH}, {1, 0, LENGTH, LENGTH}, {2, 0, LENGTH, LENGTH}};

/* Checked against the reference, so that equal bits are also right. The caller frees them. */
static float *baseline_logits(kernel_rig *rig) {
    float *logits = rig_zeroes(ROWS, rig->program.logits.stride);
    rig_plan_step(rig, everything, SEQUENCES);
    check_planned_step(rig);
    rig_read(rig, &rig->program.logits, ROWS, logits);
    return logits;
}

static void check_same_bits(void **state, program_builder *builder, const void *shape) {
    const variant variants[] = {
        {2, 16, 1, 1},  {1, 1, 1, 3},  {3, 7, 2, 2},   {16, 32, 5, 1},       {2, 3, 3, 3},
        {5, 16, 33, 1}, {2, 5, 64, 1}, {1, 64, 65, 1}, {4, 16, 11, 3, true}, {16, 16, 100, 2},
    };
    if (!rig_promises_same_bits(*state)) {
        skip();
    }
    kernel_rig *rig = build(state, builder, shape, baseline);
    float *expected = baseline_logits(rig);
    float *found = rig_zeroes(ROWS, rig->program.logits.stride);
    for (size_t i = 0; i < COUNT_OF(variants); i++) {
        rig = build(state, builder, shape, variants[i]);
        rig->step.may_capture = i % 2 == 0;
        check_variant(rig, variants[i], expected, found);
    }
    free(expected);
    free(found);
}

static void a_decoder_gives_the_same_bits_in_any_batch(void **state) {
    check_same_bits(state, build_decoder, NULL);
    if (!((kernel_rig *)*state)->backend->uses_host_memory) {
        check_same_bits(state, build_long_splits, NULL);
    }
}

static void a_product_gives_the_same_bits_in_any_batch(void **state) {
    const linear_shape shapes[] = {
        {4096, 32, FRK_RESIDUAL, FR_BFLOAT16},
        {576, 140, FRK_GATED, FR_BFLOAT16},
        {1543, 19, FRK_GATED, FR_FLOAT16},
        {2056, 21, FRK_PLAIN, FR_FLOAT32},
    };
    for (size_t i = 0; i < COUNT_OF(shapes); i++) {
        check_same_bits(state, build_linear, &shapes[i]);
    }
}

static void experts_give_the_same_bits_in_any_batch(void **state) {
    const expert_shape shapes[] = {{1088, 16, 6, 3, FR_BFLOAT16}, {37, 21, 40, 5, FR_FLOAT16}};
    for (size_t i = 0; i < COUNT_OF(shapes); i++) {
        check_same_bits(state, build_mixture, &shapes[i]);
    }
}

static void the_same_step_gives_the_same_bits_in_any_rounding_mode(void **state) {
    kernel_rig *rig = build(state, build_decoder, NULL, baseline);
    float *expected = baseline_logits(rig);
    float *found = rig_zeroes(ROWS, rig->program.logits.stride);
    fesetround(FE_UPWARD);
    run_and_compare(rig, everything, SEQUENCES, expected, found);
    int mode = fegetround();
    fesetround(FE_TONEAREST);
    assert_int_equal(mode, FE_UPWARD);
    free(expected);
    free(found);
}

/* The last token's keys and values are NaN. */
static void a_later_token_cannot_spoil_an_earlier_one(void **state) {
    if (((kernel_rig *)*state)->backend != frk_cpu_backend()) {
        skip();
    }
    kernel_rig *rig = build(state, build_decoder, NULL, baseline);
    float *expected = baseline_logits(rig);
    float *found = rig_zeroes(ROWS, rig->program.logits.stride);
    rig_plan_step(rig, &(rig_chunk){0, 0, 5, 5}, 1);
    for (int32_t row = 0; row < 4; row++) {
        assert_int_not_equal(rig->tokens[row], 0);
    }
    rig->tokens[4] = 0;
    const frk_matrix *table = &rig->ops[0].embed.table;
    frk_store(rig_host(rig, table->data), table->type, 0, INFINITY);
    rig_upload(rig);
    rig_forward(rig);
    rig_read(rig, &rig->program.logits, 5, found);
    assert_memory_equal(found, expected, 4 * rig->program.logits.stride);
    assert_true(isnan(found[4 * (size_t)RIG_VOCABULARY]));
    free(expected);
    free(found);
}

/* Each step's cache becomes the host copy that the next one starts from. */
static void keep_cache(kernel_rig *rig) {
    for (int32_t g = 0; g < rig->program.group_count; g++) {
        const rig_buffer *buffer = &rig->buffers[rig_buffer_index(rig, rig->groups[g].pages)];
        assert_ok(rig->backend->download(rig->device, buffer->host, buffer->device, buffer->bytes,
                                         &error));
    }
}

static void decodes_that_may_replay_a_graph_are_right(void **state) {
    enum { BATCH = 9 };
    kernel_rig *rig = rig_start(state, (rig_limits){16, 16, 40});
    build_decoder(rig, NULL, 4);
    rig_prepare(rig);
    assert_ok(rig->backend->warm_up(rig->device, true, &error));
    rig->step.may_capture = true;
    rig_chunk chunks[BATCH];
    for (int32_t i = 0; i < BATCH; i++) {
        chunks[i] = (rig_chunk){i, 0, 1, 1};
    }
    for (int32_t step = 0; step < 36; step++) {
        int32_t count = 1 + step * 5 % BATCH;
        rig->step.slot = step % FRK_SLOTS;
        rig_plan_step(rig, chunks, count);
        check_planned_step(rig);
        keep_cache(rig);
        for (int32_t i = 0; i < count; i++) {
            chunks[i].start++;
        }
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        rig_test(a_decoder_gives_the_same_bits_in_any_batch),
        rig_test(a_product_gives_the_same_bits_in_any_batch),
        rig_test(experts_give_the_same_bits_in_any_batch),
        rig_test(the_same_step_gives_the_same_bits_in_any_rounding_mode),
        rig_test(a_later_token_cannot_spoil_an_earlier_one),
        rig_test(decodes_that_may_replay_a_graph_are_right),
    };
    return rig_run_tests(tests, COUNT_OF(tests));
}
