/* Mamba-2 and its snapshots. Every block that a step does not name holds NaN, and must keep it. */
#include "kernel_programs.h"
#include "kernel_reference.h"

#include <stdlib.h>

typedef struct mamba2_shape {
    int32_t heads;
    int32_t head_size;
    int32_t state_size;
    int32_t groups;
    int32_t taps;
    int32_t norms;
} mamba2_shape;

static const mamba2_shape shapes[] = {
    {4, 80, 128, 2, 4, 2}, {6, 64, 48, 2, 3, 1}, {2, 128, 128, 1, 4, 1}, {18, 16, 16, 3, 2, 3},
    {3, 36, 256, 3, 4, 1}, {5, 4, 144, 1, 2, 1}, {40, 32, 16, 1, 4, 1},
};

static frk_mamba2 *add_mamba2(kernel_rig *rig, mamba2_shape shape) {
    frk_mamba2 op = {.heads = shape.heads,
                     .head_size = shape.head_size,
                     .state_size = shape.state_size,
                     .groups = shape.groups,
                     .taps = shape.taps,
                     .most_step = INFINITY};
    int32_t width = frk_mamba2_width(&op);
    int32_t channels = frk_mamba2_channels(&op);
    op.state = rig_state_layer(rig, width * op.state_size + (op.taps - 1) * channels);
    op.in = rig_input(rig, width + channels + op.heads, rig_narrow_type(rig));
    op.convolution = rig_vector(rig, channels * op.taps, 0);
    op.convolution_bias = op.taps == 3 ? NULL : rig_vector(rig, channels, 0);
    op.step_bias = rig_vector(rig, op.heads, 0);
    for (int32_t head = 0; head < op.heads; head++) { /* some remember for several chunks */
        ((float *)rig_host(rig, op.step_bias))[head] -= (float)(head % 3) * 2.5F;
    }
    op.log_decay = rig_vector(rig, op.heads, 0);
    op.skip = rig_vector(rig, op.heads, 0.5F);
    op.norm = rig_rms_norm(rig, width);
    op.norm.size /= shape.norms;
    op.out = rig_output(rig, width, rig_narrow_type(rig));
    rig_add(rig, (frk_op){FRK_OP_MAMBA2, FRK_ALL_ROWS, .mamba2 = op});
    return &rig->ops[rig->program.op_count - 1].mamba2;
}

/* From random states, for the sequences that have begun. */
static void check_chunks(kernel_rig *rig, const rig_chunk *chunks, int32_t count) {
    rig_plan_step(rig, chunks, count);
    for (int32_t i = 0; i < rig->program.op_count; i++) {
        frk_state_layer layer = rig->ops[i].mamba2.state;
        for (int32_t s = 0; s < count; s++) {
            if (chunks[s].start) {
                rig_fill(rig, rig_state(rig, layer, s, 0), FR_FLOAT32, (size_t)layer.floats, 1);
            }
        }
    }
    check_planned_step(rig);
}

static void runs_of_every_length_in_every_shape(void **state) {
    const rig_chunk chunks[] = {{0, 0, 1, 1},  {1, 5, 2, 1},  {2, 0, 150, 1}, {3, 9, 8, 1},
                                {4, 9, 9, 1},  {5, 0, 3, 1},  {6, 1, 64, 1},  {7, 7, 1, 1},
                                {8, 2, 65, 1}, {9, 0, 17, 1}, {10, 4, 12, 1}};
    for (size_t i = 0; i < COUNT_OF(shapes); i++) {
        kernel_rig *rig = rig_start(state, (rig_limits){340, COUNT_OF(chunks), 200});
        rig_label(rig, "shape %zu", i);
        rig->misaligned = shapes[i].heads % 2;
        add_mamba2(rig, shapes[i]);
        rig_prepare(rig);
        check_chunks(rig, chunks, COUNT_OF(chunks));
    }
}

static void snapshots_may_be_anywhere_and_replace_the_source(void **state) {
    for (size_t i = 0; i < 2 * COUNT_OF(shapes); i++) {
        rig_chunk chunks[] = {{0, 3, 8, 1, .spare_snapshots = {1, 2, 3, 4, 5, 6, 7}},
                              {1, 3, 2, 1, .spare_snapshots = {1}},
                              {2, 3, 300, 1, .spare_snapshots = {1, 2, 20, 84, 85, 257, 299}},
                              {3, 0, 11, 1, .spare_snapshots = {2, 8}}};
        for (size_t c = 0; c < COUNT_OF(chunks); c++) {
            chunks[c].replaces_early = i % 2;
        }
        kernel_rig *rig = rig_start(state, (rig_limits){321, COUNT_OF(chunks), 400});
        rig_label(rig, "variant %zu", i);
        add_mamba2(rig, shapes[i / 2]);
        rig_prepare(rig);
        check_chunks(rig, chunks, COUNT_OF(chunks));
    }
}

static void steps_keep_their_limits(void **state) {
    kernel_rig *rig = rig_start(state, (rig_limits){40, 2, 64});
    frk_mamba2 *op = add_mamba2(rig, shapes[1]);
    op->least_step = 0.1F;
    op->most_step = 0.4F;
    rig_prepare(rig);
    check_chunks(rig, (rig_chunk[]){{0, 1, 4, 1}, {1, 1, 36, 1}}, 2);
}

static void padding_touches_no_state(void **state) {
    enum { SEQUENCES = 19 };
    kernel_rig *rig = rig_start(state, (rig_limits){64, SEQUENCES, 16});
    add_mamba2(rig, shapes[0]);
    add_mamba2(rig, shapes[3]);
    rig_prepare(rig);
    rig->step.may_capture = true;
    const int32_t counts[] = {19, 17, 11, 9, 7, 3, 2, 1};
    rig_chunk chunks[SEQUENCES];
    for (size_t i = 0; i < COUNT_OF(counts); i++) {
        for (int32_t s = 0; s < counts[i]; s++) {
            chunks[s] = (rig_chunk){s, s % 4, s == 1 ? 5 : 1, 1, .spare_snapshots = {s == 1}};
        }
        check_chunks(rig, chunks, counts[i]);
        assert_true(rig->replayed || rig->backend->uses_host_memory);
    }
}

/* With so many, a GPU gives each group of each run a block. */
static void dozens_of_runs(void **state) {
    enum { SEQUENCES = 67 };
    const mamba2_shape grouped[] = {
        {6, 80, 128, 2, 4, 2}, {18, 16, 48, 3, 3, 3}, {18, 64, 16, 2, 4, 2}};
    for (size_t i = 0; i < 2 * COUNT_OF(grouped); i++) {
        rig_chunk chunks[SEQUENCES];
        for (int32_t s = 0; s < SEQUENCES; s++) {
            int32_t count = s == 5 && i % 2 ? 70 : s % 9 ? 1 : 1 + s / 9;
            chunks[s] = (rig_chunk){s,
                                    s % 4,
                                    count,
                                    1,
                                    .spare_snapshots = {count > 2 ? 2 : 0},
                                    .replaces_early = s % 2};
        }
        kernel_rig *rig = rig_start(state, (rig_limits){200, SEQUENCES, 80});
        rig_label(rig, "variant %zu", i);
        add_mamba2(rig, grouped[i / 2]);
        rig_prepare(rig);
        rig->step.may_capture = true;
        check_chunks(rig, chunks, SEQUENCES);
    }
}

/* Returns the outputs, and then the last state. Each row has the inputs of its position. */
static char *run_in_chunks(void **state, mamba2_shape shape, int32_t chunk, size_t *bytes) {
    enum { LENGTH = 70 };
    kernel_rig *rig = rig_start(state, (rig_limits){LENGTH, 1, LENGTH});
    const frk_mamba2 *op = add_mamba2(rig, shape);
    rig_prepare(rig);
    size_t output_bytes = LENGTH * op->out.stride;
    size_t state_bytes = (size_t)op->state.floats * sizeof(float);
    char *results = rig_zeroes(*bytes = output_bytes + state_bytes, 1);
    const char *inputs = rig_host(rig, op->in.data);
    for (size_t start = 0; start < LENGTH; start += (size_t)chunk) {
        size_t count = (size_t)chunk < LENGTH - start ? (size_t)chunk : LENGTH - start;
        assert_ok(rig->backend->upload(rig->device, op->in.data, inputs + start * op->in.stride,
                                       count * op->in.stride, &error));
        rig_plan_step(rig, &(rig_chunk){0, (int32_t)start, (int32_t)count, 1}, 1);
        rig_forward(rig);
        rig_read(rig, &op->out, (int32_t)count, (float *)(results + start * op->out.stride));
    }
    assert_ok(rig->backend->download(rig->device, results + output_bytes,
                                     rig_state(rig, op->state, 0, 1), state_bytes, &error));
    return results;
}

static void chunking_changes_no_bit(void **state) {
    const int32_t chunks[] = {1, 2, 7, 64};
    if (!rig_promises_same_bits(*state)) {
        skip();
    }
    for (size_t i = 0; i < COUNT_OF(shapes); i++) {
        size_t bytes;
        char *whole = run_in_chunks(state, shapes[i], INT32_MAX, &bytes);
        for (size_t c = 0; c < COUNT_OF(chunks); c++) {
            char *chunked = run_in_chunks(state, shapes[i], chunks[c], &bytes);
            assert_int_equal(memcmp(whole, chunked, bytes), 0);
            free(chunked);
        }
        free(whole);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        rig_test(runs_of_every_length_in_every_shape),
        rig_test(snapshots_may_be_anywhere_and_replace_the_source),
        rig_test(steps_keep_their_limits),
        rig_test(padding_touches_no_state),
        rig_test(dozens_of_runs),
        rig_test(chunking_changes_no_bit),
    };
    return rig_run_tests(tests, COUNT_OF(tests));
}
