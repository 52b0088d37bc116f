/* What happens to a head after its projection: norm, rotation, and the write to the cache. */
#include "device.h"

/* A sine and a cosine take as long as this many elementwise steps. */
enum { ANGLE_COST = 64 };

typedef struct table_job {
    const cpu_run *run;
    const frk_rope *rope;
    float *table;
} table_job;

static void fill_table(const void *context, cpu_share *share) {
    const table_job *job = context;
    const frk_rope *rope = job->rope;
    do {
        for (size_t row = share->first; row < share->end; row++) {
            float *cosines = job->table + row * 2 * (size_t)rope->pairs;
            float *sines = cosines + rope->pairs;
            for (int32_t j = 0; j < rope->pairs; j++) {
                float angle = (float)job->run->rows[row].position * rope->frequencies[j];
                cosines[j] = cosf(angle) * rope->magnitude;
                sines[j] = sinf(angle) * rope->magnitude;
            }
        }
    } while (cpu_share_next(share));
}

static bool holds(const cpu_rope_table *table, const frk_rope *rope, frk_row_set rows) {
    return table->last_use > 0 && table->rows == rows && table->rope.pairs == rope->pairs &&
           table->rope.magnitude == rope->magnitude &&
           memcmp(table->rope.frequencies, rope->frequencies,
                  (size_t)rope->pairs * sizeof *rope->frequencies) == 0;
}

const float *cpu_rope_table_for(const cpu_run *run, const frk_rope *rope) {
    if (rope->pairs == 0) {
        return NULL;
    }
    frk_device *device = run->device;
    cpu_rope_table *oldest = device->ropes;
    for (cpu_rope_table *table = device->ropes; table < device->ropes + CPU_ROPE_TABLES; table++) {
        if (holds(table, rope, run->op->rows)) {
            table->last_use = ++device->rope_uses;
            return table->data;
        }
        oldest = table->last_use < oldest->last_use ? table : oldest;
    }
    *oldest = (cpu_rope_table){*rope, run->op->rows, ++device->rope_uses, oldest->data};
    cpu_pool_run(device->pool, fill_table, &(table_job){run, rope, oldest->data},
                 (size_t)run->row_count, cpu_grain((size_t)rope->pairs * ANGLE_COST));
    return oldest->data;
}

static inline void rotate(float *firsts, float *seconds, size_t spacing, const float *cosines,
                          size_t pairs) {
    const float *sines = cosines + pairs;
    for (size_t j = 0; j < pairs; j++) {
        float first = firsts[j * spacing];
        float second = seconds[j * spacing];
        firsts[j * spacing] = first * cosines[j] - second * sines[j];
        seconds[j * spacing] = second * cosines[j] + first * sines[j];
    }
}

void cpu_finish_head(const cpu_run *run, const frk_head_steps *steps, const float *rope_table,
                     const frk_view *out, int32_t row, int32_t head, float *values) {
    size_t size = (size_t)steps->head_size;
    if (steps->norm.size > 0) {
        float factor = cpu_inverse_rms(values, steps->head_size, 0.0F, steps->norm.epsilon);
        cpu_scale(run, values, values, steps->head_size, factor, steps->norm.gain);
    }
    if (rope_table) {
        size_t pairs = (size_t)steps->rope.pairs;
        const float *cosines = rope_table + (size_t)row * 2 * pairs;
        if (steps->rope.interleaved) {
            rotate(values, values + 1, 2, cosines, pairs);
        } else {
            rotate(values, values + pairs, 1, cosines, pairs);
        }
    }
    if (steps->destination == FRK_TO_VIEW) {
        memcpy(cpu_view_row(run, out, row) + (size_t)head * size, values, size * sizeof *values);
        return;
    }
    if (run->rows[row].shadow) {
        return;
    }
    fr_dtype type = run->device->program->groups[steps->cache.group].type;
    char *entry = cpu_cache_entry(run, steps->cache, steps->destination == FRK_TO_VALUES, head,
                                  run->rows[row].sequence, run->rows[row].position);
    for (size_t i = 0; i < size; i++) {
        frk_store(entry, type, i, values[i]);
    }
}

typedef struct heads_job {
    const cpu_run *run;
    const float *rope_table;
} heads_job;

static void finish_rows(const void *context, cpu_share *share) {
    const heads_job *job = context;
    const frk_heads *op = &job->run->op->heads;
    size_t size = (size_t)op->steps.head_size;
    float *values = cpu_scratch(job->run->device, share);
    do {
        for (int32_t row = (int32_t)share->first; row < (int32_t)share->end; row++) {
            const float *in = cpu_view_row(job->run, &op->in, row);
            for (int32_t head = 0; head < op->in.width / op->steps.head_size; head++) {
                memcpy(values, in + (size_t)head * size, size * sizeof *values);
                cpu_finish_head(job->run, &op->steps, job->rope_table, &op->out, row, head, values);
            }
        }
    } while (cpu_share_next(share));
}

void cpu_heads(const cpu_run *run) {
    const frk_heads *op = &run->op->heads;
    heads_job job = {run, cpu_rope_table_for(run, &op->steps.rope)};
    cpu_pool_run(run->device->pool, finish_rows, &job, (size_t)run->row_count,
                 cpu_grain((size_t)op->in.width));
}
