/* Latent attention, without ever expanding the cache. Each query is taken through its head's key
 * rows into the latent's space, attends to the cache there, and its blend of latents is taken
 * through the value rows. Keys are cut into pieces as in attention.c, and merged in order. */
#include "device.h"

enum {
    SLAB_ROWS = CPU_BLOCK_ROWS, /* that go through the three stages together */
    MAX_QUERIES = 48,           /* that share one pass over a piece */
    WAVE_TASKS = 128,
    STREAMED_ROWS = 16, /* of the weights or the cache, between a prefetch and its read */
    STAGED_FLOATS = FRK_MAX_EXPANDED_SIZE + CPU_LINE_FLOATS,
};

/* A query's result over some keys: this in the first cache line, then the blend of the latents. */
enum { TOP_SCORE, SHARE_TOTAL, BLEND = CPU_LINE_FLOATS };

/* One piece of the keys, for heads_per_task heads of some adjacent rows of a sequence. */
typedef struct task {
    int32_t first_row;
    int32_t rows;
    int32_t first_head;
    int32_t first_key;
} task;

typedef struct latent_job {
    const cpu_run *run;
    const frk_latent_attention *op;
    const frk_cache_group *group;
    const float *rope_table;
    int32_t first_row; /* of the slab */
    int32_t rows;
    cpu_rows absorbed; /* these two are by query_index */
    cpu_rows merged;
    cpu_rows results; /* MAX_QUERIES for each task */
    task wave[WAVE_TASKS];
    int32_t task_count;
} latent_job;

static size_t result_stride(const frk_cache_group *group) {
    return BLEND + cpu_whole_lines(group->latent_size);
}

static size_t score_stride(const frk_program *program, const frk_cache_group *group) {
    return cpu_whole_lines(cpu_min(group->split_tokens, program->max_context)) + CPU_LINE_FLOATS;
}

size_t cpu_latent_scratch(const frk_program *program, const frk_op *op) {
    if (op->kind == FRK_OP_LATENT_STORE) {
        return cpu_whole_lines(op->latent_store.in.width);
    }
    size_t scores =
        MAX_QUERIES * score_stride(program, &program->groups[op->latent_attention.cache.group]);
    size_t staged = (size_t)SLAB_ROWS * STAGED_FLOATS;
    return scores > staged ? scores : staged;
}

size_t cpu_latent_space_bytes(const frk_program *program, const frk_op *op) {
    const frk_cache_group *group = &program->groups[op->latent_attention.cache.group];
    size_t queries = SLAB_ROWS * (size_t)group->heads;
    size_t results = queries + (size_t)WAVE_TASKS * MAX_QUERIES;
    return sizeof(float) *
           (queries * cpu_whole_lines(group->head_size) + results * result_stride(group));
}

static void turn(const cpu_run *run, const frk_rope *rope, const float *table, int32_t row,
                 const float *from, void *to) {
    float rotary[FRK_MAX_ROTARY_SIZE];
    frk_head_steps steps = {.head_size = 2 * rope->pairs, .rope = *rope};
    memcpy(rotary, from, (size_t)steps.head_size * sizeof *rotary);
    cpu_finish_head(run, &steps, table, &(frk_view){.data = to}, row, 0, rotary);
}

typedef struct store_job {
    const cpu_run *run;
    const float *rope_table;
} store_job;

static void store_rows(const void *context, cpu_share *share) {
    const store_job *job = context;
    const frk_latent_store *op = &job->run->op->latent_store;
    frk_head_steps to_cache = {op->in.width, .destination = FRK_TO_KEYS, .cache = op->cache};
    int32_t size = op->norm.size;
    float *entry = cpu_scratch(job->run->device, share);
    do {
        for (int32_t row = (int32_t)share->first; row < (int32_t)share->end; row++) {
            const float *in = cpu_view_row(job->run, &op->in, row);
            cpu_scale(job->run, entry, in, size, cpu_inverse_rms(in, size, 0.0F, op->norm.epsilon),
                      op->norm.gain);
            turn(job->run, &op->rope, job->rope_table, row, in + size, entry + size);
            cpu_finish_head(job->run, &to_cache, NULL, NULL, row, 0, entry);
        }
    } while (cpu_share_next(share));
}

/* A task's queries are adjacent, row by row. */
static int32_t query_index(const latent_job *job, int32_t row, int32_t head) {
    int32_t together = job->group->heads_per_task;
    return (head / together * job->rows + row - job->first_row) * together + head % together;
}

/* One head's queries or results, for each row of the slab. */
static cpu_rows rows_of_head(const latent_job *job, cpu_rows all, int32_t head) {
    return (cpu_rows){cpu_row(all, query_index(job, job->first_row, head)),
                      all.stride * (size_t)job->group->heads_per_task};
}

static cpu_stored expansion_rows(const latent_job *job, int32_t head, int32_t first,
                                 int32_t count) {
    const frk_matrix *matrix = &job->op->expansion;
    size_t stride = (size_t)matrix->columns * frk_type_size(matrix->type);
    size_t row = (size_t)head * (size_t)(job->op->key_size + job->op->value_size) + (size_t)first;
    return (cpu_stored){(const char *)matrix->data + row * stride, stride, count, matrix->columns,
                        matrix->type};
}

static void absorb_head(const latent_job *job, int32_t head, cpu_rows staged) {
    const frk_latent_attention *op = job->op;
    int32_t rotary_size = 2 * op->rope.pairs;
    cpu_blend blend = {
        .shares = staged, .sums = rows_of_head(job, job->absorbed, head), .rows = job->rows};
    for (int32_t r = 0; r < job->rows; r++) {
        const float *query = cpu_view_row(job->run, &op->queries, job->first_row + r) +
                             (size_t)head * (size_t)(op->key_size + rotary_size);
        cpu_scale(job->run, cpu_row(staged, r), query, op->key_size, op->scale, NULL);
        memset(cpu_row(blend.sums, r), 0, job->absorbed.stride * sizeof(float));
    }
    for (int32_t first = 0; first < op->key_size; first += STREAMED_ROWS) {
        blend.values =
            expansion_rows(job, head, first, cpu_min(STREAMED_ROWS, op->key_size - first));
        blend.values.ahead = STREAMED_ROWS * (ptrdiff_t)blend.values.stride;
        blend.shares.data = staged.data + first;
        job->run->device->isa->blend(&blend);
    }
    for (int32_t r = 0; r < job->rows; r++) {
        const float *query_end = cpu_view_row(job->run, &op->queries, job->first_row + r) +
                                 (size_t)(head + 1) * (size_t)(op->key_size + rotary_size);
        float *rotary = cpu_row(blend.sums, r) + job->group->latent_size;
        turn(job->run, &op->rope, job->rope_table, job->first_row + r, query_end - rotary_size,
             rotary);
        cpu_scale(job->run, rotary, rotary, rotary_size, op->scale, NULL);
    }
}

static void absorb_heads(const void *context, cpu_share *share) {
    const latent_job *job = context;
    cpu_rows staged = {cpu_scratch(job->run->device, share), STAGED_FLOATS};
    do {
        for (size_t head = share->first; head < share->end; head++) {
            absorb_head(job, (int32_t)head, staged);
        }
    } while (cpu_share_next(share));
}

/* The end of the keys that a row of the task sees, which is at least their start. */
static int32_t end_of_keys(const latent_job *job, const task *part, int32_t row) {
    int32_t seen = job->run->rows[part->first_row + row].position + 1 - part->first_key;
    return part->first_key + cpu_max(0, cpu_min(seen, job->group->split_tokens));
}

/* The entries from `first` towards `end`, as far as they are in one block. */
static cpu_stored cached_run(const latent_job *job, const task *part, int32_t first, int32_t end,
                             int32_t width) {
    const frk_cache_group *group = job->group;
    int32_t sequence = job->run->rows[part->first_row].sequence;
    cpu_stored run = {
        .data = cpu_cache_entry(job->run, job->op->cache, false, 0, sequence, first),
        .stride = (size_t)group->head_size * frk_type_size(group->type),
        .count = cpu_min(cpu_min(end - first, STREAMED_ROWS),
                         group->block_size - first % group->block_size),
        .width = width,
        .type = group->type,
    };
    if (first + run.count < end) {
        run.ahead =
            cpu_cache_entry(job->run, job->op->cache, false, 0, sequence, first + run.count) -
            run.data;
    }
    return run;
}

static void blend_latents(const latent_job *job, const task *part, cpu_blend blend, int32_t first,
                          int32_t end) {
    blend.shares.data += first - part->first_key;
    blend.sums.data += BLEND;
    for (; first < end; first += blend.values.count, blend.shares.data += blend.values.count) {
        blend.values = cached_run(job, part, first, end, job->group->latent_size);
        job->run->device->isa->blend(&blend);
    }
}

static void compute_task(const latent_job *job, const task *part, cpu_rows scores,
                         cpu_rows results) {
    const cpu_isa *isa = job->run->device->isa;
    int32_t heads = job->group->heads_per_task;
    int32_t end = end_of_keys(job, part, part->rows - 1);
    cpu_product product = {
        .inputs = {cpu_row(job->absorbed, query_index(job, part->first_row, part->first_head)),
                   job->absorbed.stride},
        .sums = scores,
        .rows = part->rows * heads,
        .chunk = cpu_chunk(isa, job->group->head_size),
    };
    for (int32_t key = part->first_key; key < end; key += product.weights.count) {
        product.weights = cached_run(job, part, key, end, job->group->head_size);
        isa->multiply(&product);
        product.sums.data += product.weights.count;
    }
    for (int32_t q = 0; q < product.rows; q++) {
        size_t count = (size_t)(end_of_keys(job, part, q / heads) - part->first_key);
        float *shares = cpu_row(scores, q);
        float *result = memset(cpu_row(results, q), 0, results.stride * sizeof *result);
        if (count > 0) {
            result[TOP_SCORE] = isa->maximum(shares, count);
            result[SHARE_TOTAL] = isa->exponentiate(shares, shares, count, result[TOP_SCORE]);
        }
    }
    /* A share of zero would not hide a later token, since it does not cancel an infinity. */
    int32_t common = end_of_keys(job, part, 0);
    blend_latents(job, part, (cpu_blend){.shares = scores, .sums = results, .rows = product.rows},
                  part->first_key, common);
    for (int32_t row = 1; row < part->rows; row++) {
        cpu_blend own = {.shares = {cpu_row(scores, row * heads), scores.stride},
                         .sums = {cpu_row(results, row * heads), results.stride},
                         .rows = heads};
        blend_latents(job, part, own, common, end_of_keys(job, part, row));
    }
}

static void compute_tasks(const void *context, cpu_share *share) {
    const latent_job *job = context;
    const frk_device *device = job->run->device;
    cpu_rows scores = {cpu_scratch(device, share), score_stride(device->program, job->group)};
    do {
        for (int32_t i = (int32_t)share->first; i < (int32_t)share->end; i++) {
            compute_task(job, &job->wave[i], scores,
                         (cpu_rows){cpu_row(job->results, i * MAX_QUERIES), job->results.stride});
        }
    } while (cpu_share_next(share));
}

static void merge_result(float *restrict merged, const float *restrict next, size_t floats) {
    float top = fmaxf(merged[TOP_SCORE], next[TOP_SCORE]);
    float kept = expf(merged[TOP_SCORE] - top);
    float added = expf(next[TOP_SCORE] - top);
    merged[TOP_SCORE] = top;
    for (size_t i = SHARE_TOTAL; i < floats; i++) {
        merged[i] = merged[i] * kept + next[i] * added;
    }
}

/* An item is one place among a task's queries, which a query keeps from piece to piece. */
static void merge_tasks(const void *context, cpu_share *share) {
    const latent_job *job = context;
    do {
        for (int32_t i = 0; i < job->task_count; i++) {
            const task *part = &job->wave[i];
            int32_t first = query_index(job, part->first_row, part->first_head);
            int32_t end = cpu_min((int32_t)share->end, part->rows * job->group->heads_per_task);
            for (int32_t q = (int32_t)share->first; q < end; q++) {
                const float *next = cpu_row(job->results, i * MAX_QUERIES + q);
                float *merged = cpu_row(job->merged, first + q);
                if (part->first_key == 0) {
                    memcpy(merged, next, job->merged.stride * sizeof *merged);
                } else if (next[SHARE_TOTAL] != 0.0F) {
                    merge_result(merged, next, job->merged.stride);
                }
            }
        }
    } while (cpu_share_next(share));
}

static void run_wave(latent_job *job) {
    cpu_pool *pool = job->run->device->pool;
    cpu_pool_run_each(pool, compute_tasks, job, (size_t)job->task_count);
    cpu_pool_run(pool, merge_tasks, job, MAX_QUERIES,
                 cpu_grain((size_t)job->task_count * job->results.stride));
    job->task_count = 0;
}

static void attend_slab(latent_job *job) {
    const frk_cache_group *group = job->group;
    int32_t end = job->first_row + job->rows;
    for (int32_t first = job->first_row, rows = 0; first < end; first += rows) {
        rows = 1;
        while (first + rows < end && (rows + 1) * group->heads_per_task <= MAX_QUERIES &&
               frk_continues_run(job->run->rows, first + rows)) {
            rows++;
        }
        int32_t last_key = job->run->rows[first + rows - 1].position;
        for (int32_t key = 0; key <= last_key; key += group->split_tokens) {
            for (int32_t head = 0; head < group->heads; head += group->heads_per_task) {
                if (job->task_count == WAVE_TASKS) {
                    run_wave(job);
                }
                job->wave[job->task_count++] = (task){first, rows, head, key};
            }
        }
    }
    run_wave(job);
}

static void expand_head(const latent_job *job, int32_t head, cpu_rows sums) {
    const frk_latent_attention *op = job->op;
    const cpu_isa *isa = job->run->device->isa;
    cpu_rows merged = rows_of_head(job, job->merged, head);
    cpu_product product = {.weights = expansion_rows(job, head, op->key_size, op->value_size),
                           .inputs = {merged.data + BLEND, merged.stride},
                           .sums = sums,
                           .rows = job->rows,
                           .chunk = cpu_chunk(isa, job->group->latent_size)};
    isa->multiply(&product);
    for (int32_t r = 0; r < job->rows; r++) {
        float *out = cpu_view_row(job->run, &op->out, job->first_row + r);
        cpu_scale(job->run, out + (size_t)head * (size_t)op->value_size, cpu_row(sums, r),
                  op->value_size, 1.0F / cpu_row(merged, r)[SHARE_TOTAL], NULL);
    }
}

static void expand_heads(const void *context, cpu_share *share) {
    const latent_job *job = context;
    cpu_rows sums = {cpu_scratch(job->run->device, share), STAGED_FLOATS};
    do {
        for (size_t head = share->first; head < share->end; head++) {
            expand_head(job, (int32_t)head, sums);
        }
    } while (cpu_share_next(share));
}

static void attend(const cpu_run *run, const frk_latent_attention *op) {
    const frk_device *device = run->device;
    const frk_cache_group *group = &device->program->groups[op->cache.group];
    int32_t queries = SLAB_ROWS * group->heads;
    latent_job job = {run, op, group, cpu_rope_table_for(run, &op->rope)};
    job.absorbed = (cpu_rows){(float *)device->op_space, cpu_whole_lines(group->head_size)};
    job.merged = (cpu_rows){cpu_row(job.absorbed, queries), result_stride(group)};
    job.results = (cpu_rows){cpu_row(job.merged, queries), result_stride(group)};
    for (; job.first_row < run->row_count; job.first_row += job.rows) {
        job.rows = cpu_min(SLAB_ROWS, run->row_count - job.first_row);
        cpu_pool_run_each(device->pool, absorb_heads, &job, (size_t)group->heads);
        attend_slab(&job);
        cpu_pool_run_each(device->pool, expand_heads, &job, (size_t)group->heads);
    }
}

void cpu_latent(const cpu_run *run) {
    if (run->op->kind == FRK_OP_LATENT_ATTENTION) {
        attend(run, &run->op->latent_attention);
        return;
    }
    const frk_latent_store *op = &run->op->latent_store;
    store_job job = {run, cpu_rope_table_for(run, &op->rope)};
    cpu_pool_run(run->device->pool, store_rows, &job, (size_t)run->row_count,
                 cpu_grain((size_t)op->in.width));
}
