/* Matrices in every packed format, and in bfloat16, whose inputs a backend may round as well. */
#include "kernel_adapters.h"
#include "kernel_programs.h"
#include "kernel_reference.h"

#include <sys/mman.h>
#include <unistd.h>

static const frk_epilogue simple_epilogues[] = {FRK_PLAIN, FRK_GATED, FRK_RESIDUAL};

/* The least width from this on that the format can have. */
static int32_t width_from(int32_t least, frk_format format) {
    int32_t block = frk_is_packed(format) ? frk_packing_of(format).block_columns : 2;
    return (int32_t)frk_round_up((size_t)least, (size_t)block);
}

/* Counting on through every format, the plain ones included. */
static frk_format format_after(frk_format format, int32_t steps) {
    return FR_FLOAT32 + (format - FR_FLOAT32 + steps) % (FRK_FORMAT_COUNT - FR_FLOAT32);
}

static kernel_rig *start(void **state, int32_t rows, frk_format format) {
    kernel_rig *rig = rig_start(state, (rig_limits){rows, 1, rows});
    rig_label(rig, "format %d", format);
    return rig;
}

static float *host_row(kernel_rig *rig, const frk_view *view, int32_t row) {
    return rig_host(rig, view->data + (size_t)row * view->stride);
}

/* Each unit holds whole numbers up to 127, and that itself, times a power of two of its own. */
static frk_view exact_input(kernel_rig *rig, int32_t width) {
    frk_view in = rig_input(rig, width, FR_FLOAT32);
    for (int32_t row = 0; row < rig->program.max_rows[FRK_ALL_ROWS]; row++) {
        float *values = host_row(rig, &in, row);
        for (int32_t i = 0; i < width; i++) {
            int32_t unit = row + i / FRK_UNIT;
            float whole = i % FRK_UNIT == unit % FRK_UNIT ? copysignf(127, values[i])
                                                          : roundf(63 * values[i]);
            values[i] = ldexpf(whole, -6 - unit % 3);
        }
    }
    rig->exact_inputs = true;
    return in;
}

/* Without a norm, and into the logits. */
static frk_linear bare_linear(kernel_rig *rig, frk_view in, frk_matrix weight) {
    frk_linear linear = {.in = in, .activation = FR_IDENTITY, .segment_count = 1};
    linear.segments[0] = (frk_segment){weight, .out = rig_logits(rig, weight.rows)};
    return linear;
}

static void inputs_that_need_no_rounding_give_float32_accuracy(void **state) {
    const struct {
        int32_t inputs;
        int32_t outputs;
        int32_t rows;
    } shapes[] = {{1, 1, 5},     {33, 17, 11}, {200, 70, 6},  {1300, 19, 2},
                  {2800, 3, 49}, {32, 530, 2}, {16384, 18, 1}};
    for (size_t s = 0; s < COUNT_OF(shapes); s++) {
        for (frk_format format = FR_BFLOAT16; format < FRK_FORMAT_COUNT; format++) {
            kernel_rig *rig = start(state, shapes[s].rows, format);
            rig->misaligned = true;
            frk_view in = exact_input(rig, width_from(shapes[s].inputs, format));
            add_linear(rig, FRK_OUTPUT_ROWS,
                       bare_linear(rig, in, rig_matrix(rig, shapes[s].outputs, in.width, format)));
            rig_prepare(rig);
            check_rows(rig, 0, 1);
            check_rows(rig, 0, shapes[s].rows);
        }
    }
}

/* On a GPU, such heads leave each block of a lone row's product thousands of columns. */
static void a_long_row_makes_the_largest_heads(void **state) {
    kernel_rig *rig = start(state, 1, FRK_Q4_K);
    frk_cache_group geometry = {NULL, 0, 16, FR_BFLOAT16, 1, 1, FRK_MAX_HEAD_SIZE, 0, 64, 1};
    frk_cache_layer cache = {rig_group(rig, geometry), 1};
    frk_linear linear = make_projections(rig, exact_input(rig, 4864), cache, FRK_Q4_K);
    linear.norm = (frk_norm){0};
    add_linear(rig, FRK_ALL_ROWS, linear);
    rig_prepare(rig);
    check_rows(rig, 0, 1);
}

/* Beside each outlier, 8 bits would round every other input of its unit to zero. */
static void outliers_do_not_drown_their_neighbours(void **state) {
    enum { ROWS = 50 };
    for (frk_format format = FRK_Q8_0; frk_is_in_blocks(format); format++) {
        kernel_rig *rig = start(state, ROWS, format);
        frk_view in = exact_input(rig, 1280);
        for (int32_t row = 0; row < ROWS; row++) {
            for (int32_t unit = row % 7; unit < in.width / FRK_UNIT; unit += 7) {
                float *values = host_row(rig, &in, row) + (size_t)unit * FRK_UNIT;
                for (int32_t i = 0; i < FRK_UNIT; i++) {
                    values[i] = copysignf(i == row % FRK_UNIT ? 127 : 0.25F, values[i]);
                }
            }
        }
        add_linear(rig, FRK_OUTPUT_ROWS,
                   bare_linear(rig, in, rig_matrix(rig, 21, in.width, format)));
        rig_prepare(rig);
        check_rows(rig, 0, 1);
        check_rows(rig, 0, ROWS);
    }
}

/* Sums of bytes that are kept in too few bits would saturate. */
static void the_largest_codes_meet_the_largest_inputs(void **state) {
    const uint8_t bytes[] = {0x00, 0x7F, 0x80, 0xFF};
    for (frk_format format = FRK_Q8_0; frk_is_in_blocks(format); format++) {
        kernel_rig *rig = start(state, 2, format);
        frk_view in = exact_input(rig, 256);
        for (int32_t i = 0; i < 2 * in.width; i++) {
            host_row(rig, &in, i % 2)[i / 2] = i % 2 ? -127.0F / 64 : 127.0F / 64;
        }
        uint8_t *stored = rig_random_rows(rig, COUNT_OF(bytes), in.width, format);
        size_t row_bytes = frk_row_bytes(format, in.width);
        size_t block_bytes = (size_t)frk_packing_of(format).block_bytes;
        size_t head_bytes = format == FRK_Q6_K                            ? 0
                            : block_bytes % 16 == 2 || format == FRK_Q5_0 ? 2
                                                                          : 4;
        for (size_t at = 0; at < COUNT_OF(bytes) * row_bytes; at += block_bytes) {
            memset(stored + at + head_bytes, bytes[at / row_bytes],
                   format == FRK_Q6_K ? 192 : block_bytes - head_bytes);
        }
        add_linear(rig, FRK_OUTPUT_ROWS,
                   bare_linear(rig, in,
                               rig_packed_matrix(rig, stored, COUNT_OF(bytes), in.width, format)));
        rig_prepare(rig);
        check_rows(rig, 0, 1);
        check_rows(rig, 0, 2);
    }
}

/* On either side of each count at which a backend takes another kernel. */
static void from_one_row_to_hundreds(void **state) {
    enum { MOST_ROWS = 530 };
    const int32_t row_counts[] = {1, 2, 8, 9, 17, 33, 64, 65, MOST_ROWS};
    for (frk_format format = FR_BFLOAT16; format < FRK_FORMAT_COUNT; format++) {
        kernel_rig *rig = start(state, MOST_ROWS, format);
        frk_view in = exact_input(rig, width_from(128, format));
        frk_epilogue epilogue = simple_epilogues[(size_t)format % COUNT_OF(simple_epilogues)];
        frk_linear linear = make_linear(rig, epilogue, in, 24, format);
        linear.norm = (frk_norm){0};
        add_linear(rig, FRK_ALL_ROWS, linear);
        rig_prepare(rig);
        for (size_t i = 0; i < COUNT_OF(row_counts); i++) {
            check_rows(rig, 0, row_counts[i]);
        }
    }
}

static void every_epilogue_with_deltas(void **state) {
    for (frk_format format = FR_BFLOAT16; format < FRK_FORMAT_COUNT; format++) {
        kernel_rig *rig = start(state, 9, format);
        frk_view in = rig_input(rig, width_from(96, format), FR_FLOAT32);
        for (size_t i = 0; i < COUNT_OF(simple_epilogues); i++) {
            add_linear(rig, FRK_ALL_ROWS, make_linear(rig, simple_epilogues[i], in, 40, format));
        }
        give_sites(rig);
        const frk_delta *adapter = make_adapter(rig, usual_adapter(8));
        rig_prepare(rig);
        check_rows(rig, 0, 1);
        rig_plan_step(rig, &(rig_chunk){0, 0, 9, 9, adapter, 4}, 1);
        check_planned_step(rig);
    }
}

static void each_segment_has_its_own_format(void **state) {
    for (frk_format format = FR_BFLOAT16; format < FRK_FORMAT_COUNT; format++) {
        kernel_rig *rig = start(state, 5, format);
        frk_view in = rig_input(rig, 256, FR_FLOAT32);
        frk_linear gated = make_linear(rig, FRK_GATED, in, 24, format);
        gated.segments[1].weight = rig_matrix(rig, 24, in.width, format_after(format, 1));
        add_linear(rig, FRK_ALL_ROWS, gated);
        frk_cache_group geometry = {NULL, 0, 4, FR_BFLOAT16, 2, 1, 24, 0, 64, 2};
        frk_linear heads =
            make_projections(rig, in, (frk_cache_layer){rig_group(rig, geometry), 1}, format);
        heads.segments[1].weight = rig_matrix(rig, 24, in.width, format_after(format, 3));
        heads.segments[2].weight = rig_matrix(rig, 24, in.width, format_after(format, 7));
        add_linear(rig, FRK_ALL_ROWS, heads);
        rig_prepare(rig);
        check_rows(rig, 0, 1);
        check_rows(rig, 0, 5);
    }
}

/* The CPU stages so many rows in two passes, and takes so many outputs in three bands. */
static void many_rows_meet_two_formats(void **state) {
    const struct {
        int32_t rows;
        int32_t inputs;
        int32_t outputs;
        frk_format formats[2];
    } shapes[] = {{610, 544, 8, {FR_BFLOAT16, FR_FLOAT16}},
                  {610, 544, 8, {FRK_Q5_0, FRK_Q8_0}},
                  {100, 32, 1050, {FRK_Q8_0, FR_BFLOAT16}}};
    for (size_t s = 0; s < COUNT_OF(shapes); s++) {
        kernel_rig *rig = start(state, shapes[s].rows, shapes[s].formats[0]);
        frk_view in = rig_input(rig, shapes[s].inputs, FR_FLOAT32);
        frk_linear gated = make_linear(rig, FRK_GATED, in, shapes[s].outputs, shapes[s].formats[0]);
        gated.segments[1].weight =
            rig_matrix(rig, shapes[s].outputs, in.width, shapes[s].formats[1]);
        add_linear(rig, FRK_ALL_ROWS, gated);
        rig_prepare(rig);
        check_rows(rig, 0, shapes[s].rows);
    }
}

static void each_stack_of_experts_has_its_own_format(void **state) {
    enum { MOST_ROWS = 70 };
    for (frk_format format = FR_BFLOAT16; format < FRK_FORMAT_COUNT; format++) {
        kernel_rig *rig = start(state, MOST_ROWS, format);
        frk_format down = format_after(format, 5);
        expert_shape shape = {width_from(32, format), width_from(32, down), 3, 2, format};
        frk_view routing =
            add_route(rig, FRK_ALL_ROWS, rig_input(rig, shape.count, FR_FLOAT32), shape.chosen);
        frk_view in = rig_input(rig, shape.inputs, FR_FLOAT32);
        frk_experts experts = {.in = in,
                               .norm = rig_rms_norm(rig, in.width),
                               .routing = routing,
                               .count = shape.count,
                               .activation = FR_GELU};
        experts.gate = make_stack(rig, shape.count, shape.width, in.width, format);
        experts.up = make_stack(rig, shape.count, shape.width, in.width,
                                in.width % 256 ? FRK_Q5_1 : FRK_Q6_K);
        experts.down = make_stack(rig, shape.count, in.width, shape.width, down);
        experts.out = rig_output(rig, in.width, FR_FLOAT32);
        add_experts(rig, FRK_ALL_ROWS, experts);
        rig_prepare(rig);
        check_rows(rig, 0, 1);
        check_rows(rig, 0, 3);
        check_rows(rig, 0, MOST_ROWS);
    }
}

static void tables_of_embeddings(void **state) {
    for (frk_format format = FR_BFLOAT16; format < FRK_FORMAT_COUNT; format++) {
        kernel_rig *rig = start(state, 20, format);
        rig->misaligned = true;
        frk_embed embed = {.table =
                               rig_matrix(rig, RIG_VOCABULARY, width_from(301, format), format)};
        embed.out = rig_output(rig, embed.table.columns, FR_FLOAT32);
        rig_add(rig, (frk_op){FRK_OP_EMBED, FRK_ALL_ROWS, .embed = embed});
        rig_prepare(rig);
        assert_ok(rig->backend->warm_up(rig->device, false, &error));
        check_rows(rig, 0, 20);
    }
}

/* Runs the first rows, and fails if one has other bits than it had before. */
static void record_rows(kernel_rig *rig, int32_t rows, logit_record *record) {
    rig_chunk chunk = {0, 0, rows, rows};
    rig_plan_step(rig, &chunk, 1);
    rig_forward(rig);
    record_logits(rig, &chunk, record);
}

static void the_same_bits_at_every_row_and_thread_count(void **state) {
    enum { MOST_ROWS = 520 };
    const int32_t row_counts[] = {1, 2, 3, 4, 5, 7, 8, 10, 16, 47, 49, 65, 100};
    const int32_t thread_counts[] = {1, 5};
    if (!rig_promises_same_bits(*state)) {
        skip();
    }
    for (frk_format format = FR_BFLOAT16; format < FRK_FORMAT_COUNT; format++) {
        logit_record record = {0};
        int32_t repeated = 0;
        for (size_t t = 0; t < COUNT_OF(thread_counts); t++) {
            rig_use_threads(state, thread_counts[t]);
            kernel_rig *rig = start(state, MOST_ROWS, format);
            frk_view in = rig_input(rig, width_from(1401, format), FR_FLOAT32);
            frk_linear linear = make_linear(rig, FRK_GATED, in, 35, format);
            linear.segments[0].out = rig_logits(rig, 35);
            add_linear(rig, FRK_OUTPUT_ROWS, linear);
            rig_prepare(rig);
            record_rows(rig, MOST_ROWS, &record);
            repeated += t > 0 ? MOST_ROWS : 0;
            for (size_t i = t; i < COUNT_OF(row_counts); i += COUNT_OF(thread_counts)) {
                record_rows(rig, row_counts[i], &record);
                repeated += row_counts[i];
            }
        }
        close_record(&record, repeated);
    }
}

static void nan_and_infinity_come_through(void **state) {
    enum { OUTPUTS = 20, SPOILED = 3, ROWS = 6 };
    const float spoilers[SPOILED] = {NAN, INFINITY, -INFINITY};
    for (frk_format format = FR_BFLOAT16; format < FRK_FORMAT_COUNT; format++) {
        kernel_rig *rig = start(state, ROWS, format);
        frk_view in = rig_input(rig, 256, FR_FLOAT32);
        for (int32_t row = 0; row < SPOILED; row++) {
            host_row(rig, &in, row)[100 * row + 7] = spoilers[row];
        }
        for (int32_t i = 0; i < in.width; i++) { /* nor may these become NaN */
            host_row(rig, &in, SPOILED)[i] = 0.0F;
            host_row(rig, &in, SPOILED + 1)[i] *= 1e-39F;
            host_row(rig, &in, SPOILED + 2)[i] *= 1e30F;
        }
        add_linear(rig, FRK_OUTPUT_ROWS,
                   bare_linear(rig, in, rig_matrix(rig, OUTPUTS, in.width, format)));
        rig_prepare(rig);
        rig_plan_step(rig, &(rig_chunk){0, 0, ROWS, ROWS}, 1);
        rig_forward(rig);
        float found[ROWS * OUTPUTS];
        rig_read(rig, &rig->program.logits, ROWS, found);
        for (int32_t i = 0; i < ROWS * OUTPUTS; i++) {
            assert_int_equal(isfinite(found[i]) != 0, i / OUTPUTS >= SPOILED);
        }
    }
}

/* A GPU has a kernel for that case alone. */
static void a_lone_row_may_be_huge_or_spoiled(void **state) {
    enum { OUTPUTS = 20 };
    const float inputs[] = {1e30F, NAN, INFINITY};
    for (frk_format format = FR_BFLOAT16; format < FRK_FORMAT_COUNT; format++) {
        for (size_t f = 0; f < COUNT_OF(inputs); f++) {
            kernel_rig *rig = start(state, 1, format);
            frk_view in = rig_input(rig, 256, FR_FLOAT32);
            host_row(rig, &in, 0)[77] = inputs[f];
            add_linear(rig, FRK_OUTPUT_ROWS,
                       bare_linear(rig, in, rig_matrix(rig, OUTPUTS, in.width, format)));
            rig_prepare(rig);
            rig_plan_step(rig, &(rig_chunk){0, 0, 1, 1}, 1);
            rig_forward(rig);
            float found[OUTPUTS];
            rig_read(rig, &rig->program.logits, 1, found);
            for (int32_t i = 0; i < OUTPUTS; i++) {
                assert_int_equal(isfinite(found[i]) != 0, f == 0);
            }
        }
    }
}

static void a_nan_among_fp8_codes_spoils_its_output(void **state) {
    enum { WIDTH = 160, OUTPUTS = 9 };
    kernel_rig *rig = start(state, 20, FRK_FP8_BLOCK);
    uint8_t *stored = rig_random_rows(rig, OUTPUTS, WIDTH, FRK_FP8_BLOCK);
    frk_planes at = frk_planes_of(FRK_FP8_BLOCK, WIDTH);
    stored[at.end + at.codes + 3] = 0x7F;
    stored[4 * at.end + at.codes + 150] = 0xFF;
    frk_matrix weight = rig_packed_matrix(rig, stored, OUTPUTS, WIDTH, FRK_FP8_BLOCK);
    add_linear(rig, FRK_OUTPUT_ROWS, bare_linear(rig, rig_input(rig, WIDTH, FR_FLOAT32), weight));
    rig->expects_nan = true;
    rig_prepare(rig);
    check_rows(rig, 0, 1);
    check_rows(rig, 0, 20);
}

/* A mapped file may end where a matrix does. */
static void nothing_past_the_last_row_is_read(void **state) {
    enum { OUTPUTS = 3, ROWS = 20 };
    if (!((kernel_rig *)*state)->backend->uses_host_memory) {
        skip();
    }
    size_t page = (size_t)sysconf(_SC_PAGESIZE);
    char *pages = mmap(NULL, 2 * page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    assert_int_equal(mprotect(pages + page, page, PROT_NONE), 0);
    for (frk_format format = FR_BFLOAT16; format < FRK_FORMAT_COUNT; format++) {
        kernel_rig *rig = start(state, ROWS, format);
        frk_view in = rig_input(rig, width_from(33, format), FR_FLOAT32);
        frk_matrix weight = rig_matrix(rig, OUTPUTS, in.width, format);
        add_linear(rig, FRK_OUTPUT_ROWS, bare_linear(rig, in, weight));
        rig_prepare(rig);
        logit_record record = {0};
        record_rows(rig, ROWS, &record);
        size_t bytes = OUTPUTS * frk_row_bytes(format, in.width);
        rig->ops[0].linear.segments[0].weight.data =
            memcpy(pages + page - bytes, weight.data, bytes);
        assert_ok(rig->backend->warm_up(rig->device, false, &error));
        record_rows(rig, 1, &record);
        record_rows(rig, ROWS, &record);
        close_record(&record, 1 + ROWS);
    }
    munmap(pages, 2 * page);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        rig_test(inputs_that_need_no_rounding_give_float32_accuracy),
        rig_test(a_long_row_makes_the_largest_heads),
        rig_test(outliers_do_not_drown_their_neighbours),
        rig_test(the_largest_codes_meet_the_largest_inputs),
        rig_test(from_one_row_to_hundreds),
        rig_test(every_epilogue_with_deltas),
        rig_test(each_segment_has_its_own_format),
        rig_test(many_rows_meet_two_formats),
        rig_test(each_stack_of_experts_has_its_own_format),
        rig_test(tables_of_embeddings),
        rig_test(the_same_bits_at_every_row_and_thread_count),
        rig_test(nan_and_infinity_come_through),
        rig_test(a_lone_row_may_be_huge_or_spoiled),
        rig_test(a_nan_among_fp8_codes_spoils_its_output),
        rig_test(nothing_past_the_last_row_is_read),
    };
    return rig_run_product_tests(tests, COUNT_OF(tests));
}
