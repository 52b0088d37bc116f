#include "kernel_adapters.h"
#include "kernel_programs.h"
#include "kernel_reference.h"

typedef struct latent_shape {
    int32_t heads;
    int32_t heads_per_task;
    int32_t latent;
    int32_t rotary;
    int32_t key_size;
    int32_t value_size;
} latent_shape;

static const latent_shape small = {6, 3, 40, 8, 24, 16};
static const latent_shape published = {16, 16, 512, 64, 128, 128};
static const rig_limits usual_limits = {.rows = 64, .sequences = 3, .context = 200};

static frk_cache_group geometry(latent_shape shape, fr_dtype type) {
    return (frk_cache_group){.block_size = 16,
                             .type = type,
                             .heads = shape.heads,
                             .kv_heads = 1,
                             .head_size = shape.latent + shape.rotary,
                             .split_tokens = 64,
                             .heads_per_task = shape.heads_per_task,
                             .latent_size = shape.latent};
}

static int32_t query_width(latent_shape shape) {
    return shape.heads * (shape.key_size + shape.rotary);
}

/* The store, and then the attention, which it returns. */
static frk_op *add_pair(kernel_rig *rig, latent_shape shape, frk_cache_group group,
                        frk_view compressed, frk_view queries) {
    bool misaligned = rig->misaligned;
    rig->misaligned = false; /* a cache never is */
    frk_latent_store store = {.in = compressed, .cache = {rig_group(rig, group), 1}};
    rig->misaligned = misaligned;
    store.norm = rig_rms_norm(rig, shape.latent);
    store.rope = rig_rope(rig, shape.rotary / 2, shape.heads % 2 == 0);
    frk_latent_attention op = {queries, store.rope, .key_size = shape.key_size,
                               .value_size = shape.value_size, .cache = store.cache};
    op.expansion = rig_matrix(rig, shape.heads * (shape.key_size + shape.value_size), shape.latent,
                              group.type);
    op.scale = 1.0F / sqrtf((float)(shape.key_size + shape.rotary));
    op.out = rig_output(rig, shape.heads * shape.value_size, queries.type);
    rig_add(rig, (frk_op){FRK_OP_LATENT_STORE, FRK_ALL_ROWS, .latent_store = store});
    rig_add(rig, (frk_op){FRK_OP_LATENT_ATTENTION, FRK_ALL_ROWS, .latent_attention = op});
    return &rig->ops[rig->program.op_count - 1];
}

static frk_op *add_latent(kernel_rig *rig, latent_shape shape, frk_cache_group group) {
    frk_view compressed = rig_input(rig, group.head_size, FR_FLOAT32);
    return add_pair(rig, shape, group, compressed,
                    rig_input(rig, query_width(shape), rig_narrow_type(rig)));
}

/* Gives numbers to just the positions before each chunk, or takes them away again. */
static void set_past(kernel_rig *rig, const rig_chunk *chunks, int32_t count, bool poison) {
    const frk_cache_group *group = &rig->groups[0];
    for (int32_t s = 0; s < count; s++) {
        for (int32_t position = 0; position < chunks[s].start; position++) {
            char *entry = rig_cache_entry(rig, (frk_cache_layer){0, 1}, false, 0, s, position);
            rig_fill_or_poison(rig, entry, group, poison);
        }
    }
}

static void check_chunks(kernel_rig *rig, const rig_chunk *chunks, int32_t count) {
    rig_plan_step(rig, chunks, count);
    set_past(rig, chunks, count, false);
    check_planned_step(rig);
    set_past(rig, chunks, count, true);
}

/* A first token, a decode over several splits, and a batch that mixes them with a prompt. */
static void check_usual_steps(kernel_rig *rig, int32_t prompt) {
    rig_prepare(rig);
    check_chunks(rig, &(rig_chunk){0, 0, 1, 1}, 1);
    check_chunks(rig, &(rig_chunk){1, 199, 1, 1}, 1);
    check_chunks(rig, (rig_chunk[]){{2, 128, 1, 1}, {0, 0, 2, 0}, {1, 62, prompt, 3}}, 3);
}

static void every_size_and_cache_type(void **state) {
    const latent_shape shapes[] = {{1, 1, 8, 8, 8, 8},
                                   {3, 3, 72, 24, 40, 88},
                                   {2, 1, 136, 64, 256, 8},
                                   {11, 11, 24, 16, 8, 24}};
    for (size_t i = 0; i < COUNT_OF(shapes) * COUNT_OF(stored_types); i++) {
        kernel_rig *rig = rig_start(state, usual_limits);
        rig_label(rig, "shape %zu, type %zu", i / 3, i % 3);
        add_latent(rig, shapes[i / 3], geometry(shapes[i / 3], stored_types[i % 3]));
        check_usual_steps(rig, 53);
    }
}

static void the_largest_sizes_and_many_heads(void **state) {
    const latent_shape shapes[] = {
        published, {2, 2, 512, 64, 256, 256}, {3, 3, 504, 56, 248, 248}, {128, 16, 32, 8, 16, 8}};
    for (size_t i = 0; i < COUNT_OF(shapes); i++) {
        kernel_rig *rig = rig_start(state, usual_limits);
        rig_label(rig, "shape %zu", i);
        add_latent(rig, shapes[i], geometry(shapes[i], FR_BFLOAT16));
        check_usual_steps(rig, 4);
    }
}

static void any_block_size_and_split(void **state) {
    const int32_t cuts[][2] = {{1, 16}, {3, 48}, {7, 1024}, {100, 32}, {256, 128}};
    for (size_t i = 0; i < COUNT_OF(cuts); i++) {
        kernel_rig *rig = rig_start(state, usual_limits);
        frk_cache_group group = geometry(small, FR_BFLOAT16);
        group.block_size = cuts[i][0];
        group.split_tokens = cuts[i][1];
        group.split_is_fixed = true;
        add_latent(rig, small, group);
        check_usual_steps(rig, 20);
    }
}

static void gathered_wide_and_misaligned_views(void **state) {
    enum { USUAL, WIDE, MISALIGNED_QUERIES, ALL_MISALIGNED, CASES };
    for (int i = 0; i < CASES; i++) {
        kernel_rig *rig = rig_start(state, usual_limits);
        rig->misaligned = i >= MISALIGNED_QUERIES;
        frk_view queries =
            rig_input(rig, query_width(small), i == WIDE ? FR_FLOAT32 : rig_narrow_type(rig));
        rig->misaligned = i == ALL_MISALIGNED;
        frk_view compressed = rig_input(rig, small.latent + small.rotary, FR_FLOAT32);
        frk_op *op =
            add_pair(rig, small, geometry(small, FR_BFLOAT16), compressed, gathered(queries));
        op->rows = FRK_OUTPUT_ROWS;
        check_usual_steps(rig, 20);
    }
}

/* Enough rows for CUDA's prefill kernel, with other runs beside them. */
static void long_prompts(void **state) {
    const latent_shape shapes[] = {{13, 13, 40, 16, 8, 72}, published};
    bool on_cpu = ((kernel_rig *)*state)->backend == frk_cpu_backend();
    for (size_t i = 0; i < (on_cpu ? 1 : COUNT_OF(shapes)); i++) {
        kernel_rig *rig = rig_start(state, (rig_limits){300, 3, 300});
        add_latent(rig, shapes[i], geometry(shapes[i], FR_BFLOAT16));
        rig_prepare(rig);
        check_chunks(rig, (rig_chunk[]){{0, 0, 131, 1}, {2, 290, 2, 1}, {1, 37, 140, 1}}, 3);
    }
}

/* Every score is about 200, or about -200, whose exponentials float32 cannot hold. */
static void scores_far_from_zero(void **state) {
    for (int sign = -1; sign <= 1; sign += 2) {
        kernel_rig *rig = rig_start(state, usual_limits);
        const latent_shape shape = {1, 1, 16, 8, 8, 8};
        frk_latent_attention *op =
            &add_latent(rig, shape, geometry(shape, FR_BFLOAT16))->latent_attention;
        op->scale = 1.0F;
        op->rope.magnitude = rig->ops[0].latent_store.rope.magnitude = 1.0F;
        *(float *)rig_host(rig, op->rope.frequencies) = 0.0F;
        rig_prepare(rig);
        rig_chunk chunk = {0, 150, 1, 1};
        rig_plan_step(rig, &chunk, 1);
        set_past(rig, &chunk, 1, false);
        for (size_t i = 0; i < (size_t)op->queries.width; i++) {
            frk_store(rig_host(rig, op->queries.data), op->queries.type, i,
                      i == (size_t)shape.key_size ? 100.0F * (float)sign : 0.0F);
        }
        ((float *)rig_host(rig, rig->ops[0].latent_store.in.data))[shape.latent] = 2.0F;
        for (int32_t position = 0; position < chunk.start; position++) {
            char *entry = rig_cache_entry(rig, op->cache, false, 0, 0, position);
            frk_store(rig_host(rig, entry), FR_BFLOAT16, (size_t)shape.latent,
                      position % 3 ? 2.0F : 2.0F + 0x1p-6F);
        }
        check_planned_step(rig);
    }
}

static void hundreds_of_splits(void **state) {
    kernel_rig *rig = rig_start(state, (rig_limits){8, 2, 5000});
    frk_cache_group group = geometry(small, FR_BFLOAT16);
    group.split_tokens = 16;
    group.split_is_fixed = true;
    add_latent(rig, small, group);
    rig_prepare(rig);
    check_chunks(rig, &(rig_chunk){0, 4999, 1, 1}, 1);
    check_chunks(rig, (rig_chunk[]){{0, 20, 1, 1}, {1, 4990, 3, 1}}, 2);
}

/* The check covers every byte of the cache, so padding rows cannot have written to it. */
static void decodes_that_may_replay_a_graph(void **state) {
    enum { BATCH = 70 };
    kernel_rig *rig = rig_start(state, (rig_limits){96, BATCH, 150});
    add_latent(rig, small, geometry(small, FR_BFLOAT16));
    rig_prepare(rig);
    rig->step.may_capture = true;
    const int32_t counts[] = {1, 3, 5, 7, 33, BATCH, 1};
    for (int32_t i = 0; i < (int32_t)COUNT_OF(counts); i++) {
        rig_chunk chunks[BATCH];
        for (int32_t s = 0; s < BATCH; s++) {
            chunks[s] = (rig_chunk){s, (s * 37 + i * 20) % 140, s == 4 ? 2 : 1, 1};
        }
        check_chunks(rig, chunks, counts[i]);
        assert_int_equal(rig->replayed, rig->backend != frk_cpu_backend());
    }
}

static void shadow_rows_read_the_cache_and_do_not_write_it(void **state) {
    kernel_rig *rig = rig_start(state, usual_limits);
    rig->program.has_shadows = true;
    add_latent(rig, small, geometry(small, FR_BFLOAT16));
    rig_prepare(rig);
    for (int i = 0; i < 2; i++) {
        rig->step.may_capture = i == 1;
        const rig_chunk chunks[] = {{0, 70, i ? 3 : 20, i ? 2 : 12, .shadowed = true},
                                    {1, 9, 1, 1},
                                    {2, 130, 1, 1, .shadowed = true}};
        check_chunks(rig, chunks, COUNT_OF(chunks));
    }
}

enum { SEQUENCES = 3, LENGTH = 150 };

static frk_view add_projection(kernel_rig *rig, frk_view in, frk_view out) {
    frk_linear linear = make_linear(rig, FRK_PLAIN, in, out.width, FR_BFLOAT16);
    linear.segments[0].out = out;
    return add_linear(rig, FRK_ALL_ROWS, linear);
}

static kernel_rig *build_layer(void **state, int32_t threads, int32_t block_size, fr_dtype type) {
    rig_use_threads(state, threads);
    kernel_rig *rig = rig_start(state, (rig_limits){SEQUENCES * LENGTH, SEQUENCES, LENGTH});
    frk_cache_group group = geometry(small, type);
    group.block_size = block_size;
    group.split_tokens = 48;
    frk_view x = add_embedding(rig, 32);
    frk_view compressed = add_projection(rig, x, rig_output(rig, group.head_size, FR_FLOAT32));
    frk_view queries =
        add_projection(rig, x, rig_output(rig, query_width(small), rig_narrow_type(rig)));
    frk_view mixed = add_pair(rig, small, group, compressed, queries)->latent_attention.out;
    frk_linear head = make_linear(rig, FRK_PLAIN, gathered(mixed), RIG_VOCABULARY, FR_BFLOAT16);
    head.segments[0].out = rig_logits(rig, RIG_VOCABULARY);
    add_linear(rig, FRK_OUTPUT_ROWS, head);
    rig_prepare(rig);
    return rig;
}

static void check_same_bits(void **state, fr_dtype type) {
    const struct {
        int32_t threads, block_size, chunk, together;
    } variants[] = {{2, 16, 1, 1}, {3, 7, 2, 3}, {16, 32, 7, 1}, {5, 1, 64, 3}, {2, 16, 101, 1}};
    kernel_rig *rig = build_layer(state, 1, 16, type);
    const rig_chunk everything[] = {
        {0, 0, LENGTH, LENGTH}, {1, 0, LENGTH, LENGTH}, {2, 0, LENGTH, LENGTH}};
    logit_record record = {0};
    rig_plan_step(rig, everything, SEQUENCES);
    check_planned_step(rig);
    record_logits(rig, everything, &record);
    int32_t compared = 0;
    for (size_t v = 0; v < COUNT_OF(variants); v++) {
        rig = build_layer(state, variants[v].threads, variants[v].block_size, type);
        rig->step.may_capture = v % 2 == 0;
        for (int32_t start = 0; start < LENGTH; start += variants[v].chunk) {
            int32_t count = variants[v].chunk < LENGTH - start ? variants[v].chunk : LENGTH - start;
            const rig_chunk chunks[] = {
                {2, start, count, count}, {1, start, count, count}, {0, start, count, count}};
            rig_plan_step(rig, chunks, variants[v].together);
            rig_forward(rig);
            record_logits(rig, chunks, &record);
        }
        compared += variants[v].together * LENGTH;
    }
    close_record(&record, compared);
}

static void the_same_bits_in_any_batch(void **state) {
    if (!rig_promises_same_bits(*state)) {
        skip();
    }
    check_same_bits(state, FR_BFLOAT16);
    check_same_bits(state, FR_FLOAT32);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        rig_test(every_size_and_cache_type),
        rig_test(the_largest_sizes_and_many_heads),
        rig_test(any_block_size_and_split),
        rig_test(gathered_wide_and_misaligned_views),
        rig_test(long_prompts),
        rig_test(scores_far_from_zero),
        rig_test(hundreds_of_splits),
        rig_test(decodes_that_may_replay_a_graph),
        rig_test(shadow_rows_read_the_cache_and_do_not_write_it),
        rig_test(the_same_bits_in_any_batch),
    };
    return rig_run_tests(tests, COUNT_OF(tests));
}
