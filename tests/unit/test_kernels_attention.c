#include "kernel_programs.h"
#include "kernel_reference.h"

#include <stdlib.h>

/* Two key heads, each with `group` query heads. */
static frk_cache_group geometry(int32_t head_size, int32_t group, int32_t heads_per_task) {
    return (frk_cache_group){.block_size = 16,
                             .type = FR_BFLOAT16,
                             .heads = 2 * group,
                             .kv_heads = 2,
                             .head_size = head_size,
                             .split_tokens = 64,
                             .heads_per_task = heads_per_task};
}

static frk_attention *add_attention(kernel_rig *rig, frk_cache_group group) {
    frk_attention op = {.cache = {rig_group(rig, group), 1}};
    op.queries = rig_input(rig, group.heads * group.head_size, rig_narrow_type(rig));
    op.scale = 1.5F / sqrtf((float)group.head_size);
    op.out = rig_output(rig, op.queries.width, rig_narrow_type(rig));
    rig_add(rig, (frk_op){FRK_OP_ATTENTION, FRK_ALL_ROWS, .attention = op});
    return &rig->ops[rig->program.op_count - 1].attention;
}

/* Gives numbers to just the positions that the chunk sees, or takes them away again. */
static void set_visible(kernel_rig *rig, int32_t sequence, const rig_chunk *chunk, bool poison) {
    frk_cache_layer cache = rig->ops[0].attention.cache;
    const frk_cache_group *group = &rig->groups[cache.group];
    for (int32_t position = frk_first_visible(group->window, chunk->start);
         position < chunk->start + chunk->count; position++) {
        for (int32_t i = 0; i < 2 * group->kv_heads; i++) {
            char *entry = rig_cache_entry(rig, cache, i % 2, i / 2, sequence, position);
            rig_fill_or_poison(rig, entry, group, poison);
        }
    }
}

static void check_chunks(kernel_rig *rig, const rig_chunk *chunks, int32_t count) {
    rig_plan_step(rig, chunks, count);
    for (int32_t i = 0; i < count; i++) {
        set_visible(rig, i, &chunks[i], false);
    }
    check_planned_step(rig);
    for (int32_t i = 0; i < count; i++) {
        set_visible(rig, i, &chunks[i], true);
    }
}

static const rig_limits usual_limits = {.rows = 40, .sequences = 3, .context = 200};

/* A first token, a decode over several splits, and a batch that mixes them with a prompt. */
static void check_usual_steps(kernel_rig *rig) {
    rig_prepare(rig);
    check_chunks(rig, &(rig_chunk){0, 0, 1, 1}, 1);
    check_chunks(rig, &(rig_chunk){1, 199, 1, 1}, 1);
    check_chunks(rig, &(rig_chunk){2, 126, 5, 2}, 1);
    check_chunks(rig, (rig_chunk[]){{2, 128, 1, 1}, {0, 0, 9, 0}, {1, 49, 30, 17}}, 3);
}

static void every_head_size_and_cache_type(void **state) {
    const int32_t sizes[] = {8, 24, 40, 64, 72, 80, 96, 128, 256, 504, 512};
    for (size_t i = 0; i < COUNT_OF(sizes) * COUNT_OF(stored_types); i++) {
        kernel_rig *rig = rig_start(state, usual_limits);
        frk_cache_group group = geometry(sizes[i / 3], 2, 2);
        group.type = stored_types[i % 3];
        add_attention(rig, group);
        check_usual_steps(rig);
    }
}

static void every_query_group(void **state) {
    const int32_t groups[][2] = {{1, 1}, {3, 3}, {3, 1}, {4, 4}, {4, 2},
                                 {5, 5}, {6, 6}, {7, 7}, {16, 8}};
    for (size_t i = 0; i < COUNT_OF(groups); i++) {
        kernel_rig *rig = rig_start(state, usual_limits);
        add_attention(rig, geometry(i % 2 ? 64 : 128, groups[i][0], groups[i][1]));
        check_usual_steps(rig);
    }
}

static void sixteen_of_the_largest_heads_share_one_key_head(void **state) {
    kernel_rig *rig = rig_start(state, usual_limits);
    frk_cache_group group = geometry(FRK_MAX_HEAD_SIZE, 8, FRK_MAX_HEADS_PER_TASK);
    group.kv_heads = 1;
    add_attention(rig, group);
    check_usual_steps(rig);
}

static void any_block_size_and_split(void **state) {
    const int32_t cuts[][2] = {{1, 16},   {3, 48},    {7, 1024}, {32, 16},
                               {100, 32}, {256, 128}, {16, 384}, {5, 384}};
    for (size_t i = 0; i < COUNT_OF(cuts); i++) {
        kernel_rig *rig = rig_start(state, usual_limits);
        frk_cache_group group = geometry(i % 2 ? 80 : 64, 3, 3);
        group.block_size = cuts[i][0];
        group.split_tokens = cuts[i][1];
        group.split_is_fixed = true;
        add_attention(rig, group);
        check_usual_steps(rig);
    }
}

static void windows(void **state) {
    const int32_t sizes[] = {1, 2, 5, 16, 17, 64, 65, 100, 199, 1000};
    for (size_t i = 0; i < COUNT_OF(sizes); i++) {
        kernel_rig *rig = rig_start(state, usual_limits);
        frk_cache_group group = i % 2 ? geometry(64, 4, 4) : geometry(32, 1, 1);
        group.window = sizes[i];
        group.split_tokens = i % 3 ? 64 : 16;
        add_attention(rig, group);
        check_usual_steps(rig);
    }
}

static void soft_caps(void **state) {
    const float caps[] = {1.5F, 50.0F};
    for (size_t i = 0; i < COUNT_OF(caps); i++) {
        kernel_rig *rig = rig_start(state, usual_limits);
        add_attention(rig, geometry(64, 2, 2))->soft_cap = caps[i];
        check_usual_steps(rig);
    }
}

/* Every score is about 200, or about -200, whose exponentials float32 cannot hold. */
static void scores_far_from_zero(void **state) {
    for (int sign = -1; sign <= 1; sign += 2) {
        kernel_rig *rig = rig_start(state, usual_limits);
        frk_attention *op = add_attention(rig, geometry(64, 1, 1));
        op->scale = 1.0F;
        rig_prepare(rig);
        rig_chunk chunk = {0, 150, 1, 1};
        rig_plan_step(rig, &chunk, 1);
        set_visible(rig, 0, &chunk, false);
        for (size_t i = 0; i < (size_t)op->queries.width; i++) {
            float element = i % 64 == 0 ? 100.0F * (float)sign : i % 64 == 1 ? 1.0F : 0.0F;
            frk_store(rig_host(rig, op->queries.data), op->queries.type, i, element);
        }
        for (int32_t i = 0; i < 2 * (chunk.start + 1); i++) {
            char *key = rig_cache_entry(rig, op->cache, false, i % 2, 0, i / 2);
            frk_store(rig_host(rig, key), FR_BFLOAT16, 0, 2.0F);
        }
        check_planned_step(rig);
    }
}

static void gathered_queries(void **state) {
    kernel_rig *rig = rig_start(state, usual_limits);
    add_attention(rig, geometry(64, 4, 4))->queries.gathered = true;
    rig->ops[0].rows = FRK_OUTPUT_ROWS;
    check_usual_steps(rig);
}

static void long_prompts(void **state) {
    kernel_rig *rig = rig_start(state, (rig_limits){200, 1, 400});
    add_attention(rig, geometry(64, 3, 3));
    rig_prepare(rig);
    const int32_t counts[] = {33, 64, 65, 200};
    for (size_t i = 0; i < COUNT_OF(counts); i++) {
        check_chunks(rig, &(rig_chunk){0, i % 2 ? 0 : 301, counts[i], 1}, 1);
    }
}

/* More tiles than a GPU has multiprocessors, each with keys enough to go round its stages. */
static void prompts_that_fill_a_gpu(void **state) {
    if (!rig_has_newest_gpu_kernels(*state)) {
        skip();
    }
    const int32_t cases[][4] = {{64, 24, 0, 16},   {128, 7, 300, 48}, {96, 2, 0, 16},
                                {256, 2, 170, 32}, {512, 1, 0, 16},   {128, 3, 200, 24},
                                {192, 1, 0, 16}};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        kernel_rig *rig = rig_start(state, (rig_limits){400, 2, 900});
        frk_cache_group group = geometry(cases[i][0], cases[i][1], 1);
        group.window = cases[i][2];
        group.block_size = cases[i][3];
        group.split_tokens = 256;
        frk_attention *op = add_attention(rig, group);
        if (i == 2) {
            op->queries = rig_input(rig, op->queries.width, FR_FLOAT32);
            op->out = rig_output(rig, op->queries.width, FR_FLOAT32);
        }
        rig_prepare(rig);
        check_chunks(rig, (rig_chunk[]){{0, 0, 330, 1}, {1, 701, 70, 1}}, 2);
    }
}

/* A GPU has other kernels for long runs than for short ones. */
static void check_run_against_short_ones(kernel_rig *rig, rig_chunk run) {
    enum { SHORT = 8 };
    const frk_view *queries = &rig->ops[0].attention.queries;
    const frk_view *out = &rig->program.logits;
    float *together = rig_zeroes((size_t)run.count, out->stride);
    float *alone = rig_zeroes(SHORT, out->stride);
    rig_plan_step(rig, &run, 1);
    set_visible(rig, 0, &run, false);
    check_planned_step(rig);
    rig_read(rig, out, run.count, together);
    char *rows = rig_host(rig, queries->data);
    for (int32_t first = 0; first < run.count; first += SHORT) {
        for (size_t row = 0; row < SHORT; row++) {
            memmove(rows + row * queries->stride, rows + ((size_t)first + row) * queries->stride,
                    (size_t)queries->width * frk_type_size(queries->type));
        }
        rig_plan_step(rig, &(rig_chunk){run.id, run.start + first, SHORT, SHORT}, 1);
        check_planned_step(rig);
        rig_read(rig, out, SHORT, alone);
        assert_memory_equal((char *)together + (size_t)first * out->stride, alone,
                            SHORT * out->stride);
    }
    rig_plan_step(rig, &run, 1);
    set_visible(rig, 0, &run, true);
    free(together);
    free(alone);
}

static void a_run_gives_the_same_bits_in_every_part_of_a_piece(void **state) {
    if (!rig_promises_same_bits(*state)) {
        skip();
    }
    const int32_t cases[][4] = {{128, 4, 0, 384}, {64, 1, 0, 384},  {80, 3, 300, 384},
                                {40, 2, 37, 384}, {128, 2, 0, 512}, {256, 2, 200, 384}};
    const int32_t starts[] = {0, 121, 250, 379, 500, 640, 790};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        kernel_rig *rig = rig_start(state, (rig_limits){40, 1, 830});
        frk_cache_group group = geometry(cases[i][0], cases[i][1], cases[i][1]);
        group.window = cases[i][2];
        group.split_tokens = cases[i][3];
        frk_attention *op = add_attention(rig, group);
        op->soft_cap = i == 2 ? 1.5F : 0;
        op->out = rig_logits(rig, op->queries.width);
        rig_prepare(rig);
        for (size_t j = 0; j < COUNT_OF(starts); j++) {
            check_run_against_short_ones(rig, (rig_chunk){0, starts[j], 40, 40});
        }
    }
}

static void many_sequences(void **state) {
    enum { SEQUENCES = 65 };
    kernel_rig *rig = rig_start(state, (rig_limits){SEQUENCES, SEQUENCES, 150});
    add_attention(rig, geometry(64, 4, 4));
    rig_prepare(rig);
    rig_chunk chunks[SEQUENCES];
    for (int32_t i = 0; i < SEQUENCES; i++) {
        chunks[i] = (rig_chunk){i, i * 37 % 150, 1, 1};
    }
    const int32_t counts[] = {2, 5, 9, 33, SEQUENCES};
    for (size_t i = 0; i < COUNT_OF(counts); i++) {
        check_chunks(rig, chunks, counts[i]);
    }
}

/* Enough for several waves of a GPU's blocks, with one so long that blocks share it. */
static void hundreds_of_sequences(void **state) {
    enum { SEQUENCES = 110 };
    if (!rig_has_newest_gpu_kernels(*state)) {
        skip();
    }
    rig_chunk chunks[SEQUENCES];
    for (int32_t i = 0; i < SEQUENCES; i++) {
        chunks[i] = (rig_chunk){i, i == 7 ? 590 : i * 37 % 90, i % 50 ? 1 : 3, 1};
    }
    for (int32_t size = 64; size <= FRK_MAX_HEAD_SIZE; size *= 2) {
        kernel_rig *rig = rig_start(state, (rig_limits){2 * SEQUENCES, SEQUENCES, 600});
        int32_t heads_per_task = size == 128 ? 8 : 3;
        add_attention(rig, geometry(size, 4 * heads_per_task, heads_per_task));
        rig_prepare(rig);
        check_chunks(rig, chunks, SEQUENCES);
    }
}

static void hundreds_of_splits(void **state) {
    kernel_rig *rig = rig_start(state, (rig_limits){8, 2, 5000});
    frk_cache_group group = geometry(32, 8, 8);
    group.split_tokens = 16;
    group.split_is_fixed = true;
    add_attention(rig, group);
    rig_prepare(rig);
    check_chunks(rig, &(rig_chunk){0, 4999, 1, 1}, 1);
    check_chunks(rig, (rig_chunk[]){{0, 20, 1, 1}, {1, 4990, 6, 1}}, 2);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        rig_test(every_head_size_and_cache_type),
        rig_test(every_query_group),
        rig_test(sixteen_of_the_largest_heads_share_one_key_head),
        rig_test(any_block_size_and_split),
        rig_test(windows),
        rig_test(soft_caps),
        rig_test(scores_far_from_zero),
        rig_test(gathered_queries),
        rig_test(long_prompts),
        rig_test(prompts_that_fill_a_gpu),
        rig_test(a_run_gives_the_same_bits_in_every_part_of_a_piece),
        rig_test(many_sequences),
        rig_test(hundreds_of_sequences),
        rig_test(hundreds_of_splits),
    };
    return rig_run_tests(tests, COUNT_OF(tests));
}
