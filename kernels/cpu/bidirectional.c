/* Attention within whole sequences. A task is a stretch of one sequence's queries, for one head. It
 * copies the keys that they see, turned on their side, so that scores and results are both blends.
 * Everything is counted from the start of the sequence, so no bit depends on the rest of the step.
 */
#include "device.h"

enum {
    STRETCH_QUERIES = 256,
    PREFETCH_KEYS = 8,
    BLOCK_QUERIES = 12,  /* that share one pass over the keys */
    PANEL_KEYS = 32,     /* whose elements lie together */
    BLEND_FLOATS = 4096, /* of values that stay in the first-level cache */
};

typedef struct attention_job {
    const cpu_run *run;
    const frk_bidirectional *op;
    const int32_t *stretches; /* the first row of each */
    int32_t heads;
} attention_job;

typedef struct stretch {
    int32_t origin; /* the row of position 0 */
    int32_t length; /* of the sequence */
    int32_t head;
    int32_t first_key, end_key;
    float *keys;     /* [panel][element][key] */
    float *values;   /* [key][element] */
    float *biases;   /* by distance; points at distance 0 */
    cpu_rows scores; /* from first_key on */
    cpu_rows queries;
    cpu_rows results;
} stretch;

static size_t most_keys(const frk_program *program, const frk_bidirectional *op) {
    int32_t keys = cpu_min(program->max_context, program->max_rows[FRK_ALL_ROWS]);
    if (op->window > 0 && op->window < keys) {
        keys = cpu_min(keys, STRETCH_QUERIES + 2 * op->window);
    }
    return frk_round_up((size_t)keys, PANEL_KEYS);
}

size_t cpu_bidirectional_scratch(const frk_program *program, const frk_bidirectional *op) {
    size_t keys = most_keys(program, op);
    size_t size = cpu_whole_lines(op->head_size);
    return 2 * keys * (size + 1) + BLOCK_QUERIES * (keys + CPU_LINE_FLOATS + 2 * size);
}

static stretch lay_out_scratch(const attention_job *job, const cpu_share *share) {
    size_t keys = most_keys(job->run->device->program, job->op);
    size_t size = cpu_whole_lines(job->op->head_size);
    stretch part = {.keys = cpu_scratch(job->run->device, share)};
    part.values = part.keys + keys * size;
    part.biases = part.values + keys * size + keys;
    part.scores = (cpu_rows){part.biases + keys, keys + CPU_LINE_FLOATS};
    part.queries = (cpu_rows){cpu_row(part.scores, BLOCK_QUERIES), size};
    part.results = (cpu_rows){cpu_row(part.queries, BLOCK_QUERIES), size};
    return part;
}

static float *head_of(const attention_job *job, const stretch *part, const frk_view *view,
                      int32_t position) {
    size_t head = (size_t)(part->head / (job->op->queries.width / view->width));
    return cpu_view_row(job->run, view, part->origin + position) +
           head * (size_t)job->op->head_size;
}

static void stage_keys(const attention_job *job, const stretch *part) {
    const frk_bidirectional *op = job->op;
    size_t size = (size_t)op->head_size;
    size_t count = (size_t)(part->end_key - part->first_key);
    const float *key = head_of(job, part, &op->keys, part->first_key);
    const float *value = head_of(job, part, &op->values, part->first_key);
    memset(part->keys + (count - 1) / PANEL_KEYS * PANEL_KEYS * size, 0,
           PANEL_KEYS * size * sizeof(float));
    for (size_t k = 0; k < count; k++) {
        for (size_t i = 0; i < size && k + PREFETCH_KEYS < count; i += CPU_LINE_FLOATS) {
            __builtin_prefetch(key + PREFETCH_KEYS * op->keys.stride / sizeof *key + i);
            __builtin_prefetch(value + PREFETCH_KEYS * op->values.stride / sizeof *value + i);
        }
        float *column = part->keys + k / PANEL_KEYS * PANEL_KEYS * size + k % PANEL_KEYS;
        for (size_t i = 0; i < size; i++) {
            column[i * PANEL_KEYS] = key[i];
        }
        memcpy(part->values + k * size, value, size * sizeof *value);
        key += op->keys.stride / sizeof *key;
        value += op->values.stride / sizeof *value;
    }
    for (int32_t distance = 1 - (int32_t)count; op->bias && distance < (int32_t)count; distance++) {
        part->biases[distance] = frk_distance_bias(op, part->head, distance);
    }
}

/* Here and below, keys are counted from the stretch's first. */
static void score_keys(const attention_job *job, const stretch *part, int32_t queries,
                       int32_t first, int32_t end) {
    int32_t size = job->op->head_size;
    first -= first % PANEL_KEYS;
    end = cpu_divide_up(end, 8) * 8;
    for (int32_t q = 0; q < queries; q++) {
        memset(cpu_row(part->scores, q) + first, 0, cpu_whole_lines(end - first) * sizeof(float));
    }
    for (int32_t key = first; key < end; key += PANEL_KEYS) {
        job->run->device->isa->blend(&(cpu_blend){
            .values = {(const char *)(part->keys + (size_t)key * (size_t)size),
                       PANEL_KEYS * sizeof(float), size, cpu_min(PANEL_KEYS, end - key),
                       FR_FLOAT32},
            .shares = part->queries,
            .sums = {part->scores.data + key, part->scores.stride},
            .rows = queries,
        });
    }
}

/* Turns a query's scores into shares, which are zero for the keys that it does not see. Returns
 * their sum. */
static float soften(const attention_job *job, const stretch *part, int32_t position, float *scores,
                    int32_t first, int32_t end) {
    const frk_bidirectional *op = job->op;
    const cpu_isa *isa = job->run->device->isa;
    int32_t from = frk_first_visible(op->window, position) - part->first_key;
    int32_t to = frk_end_of_visible(op->window, position, part->length) - part->first_key;
    size_t count = (size_t)(to - from);
    memset(scores + first, 0, (size_t)(from - first) * sizeof *scores);
    memset(scores + to, 0, (size_t)(end - to) * sizeof *scores);
    scores += from;
    if (op->soft_cap != 0.0F) {
        isa->apply(scores, scores, count, FR_SOFT_CAP, op->soft_cap);
    }
    const float *biases = part->biases + (part->first_key + from - position);
    for (size_t i = 0; op->bias && i < count; i++) {
        scores[i] += biases[i];
    }
    return isa->exponentiate(scores, scores, count, isa->maximum(scores, count));
}

static void blend_values(const attention_job *job, const stretch *part, int32_t queries,
                         int32_t first, int32_t end) {
    int32_t size = job->op->head_size;
    memset(part->results.data, 0, (size_t)queries * part->results.stride * sizeof(float));
    for (int32_t key = first; key < end; key += BLEND_FLOATS / size) {
        job->run->device->isa->blend(&(cpu_blend){
            .values = {(const char *)(part->values + (size_t)key * (size_t)size),
                       (size_t)size * sizeof(float), cpu_min(BLEND_FLOATS / size, end - key), size,
                       FR_FLOAT32},
            .shares = {part->scores.data + key, part->scores.stride},
            .sums = part->results,
            .rows = queries,
        });
    }
}

static void attend(const attention_job *job, const stretch *part, int32_t position,
                   int32_t queries) {
    const frk_bidirectional *op = job->op;
    int32_t first = frk_first_visible(op->window, position) - part->first_key;
    int32_t end =
        frk_end_of_visible(op->window, position + queries - 1, part->length) - part->first_key;
    for (int32_t q = 0; q < queries; q++) {
        cpu_scale(job->run, cpu_row(part->queries, q),
                  head_of(job, part, &op->queries, position + q), op->head_size, op->scale, NULL);
    }
    score_keys(job, part, queries, first, end);
    float totals[BLOCK_QUERIES];
    for (int32_t q = 0; q < queries; q++) {
        totals[q] = soften(job, part, position + q, cpu_row(part->scores, q), first, end);
    }
    blend_values(job, part, queries, first, end);
    for (int32_t q = 0; q < queries; q++) {
        cpu_scale(job->run, head_of(job, part, &op->out, position + q), cpu_row(part->results, q),
                  op->head_size, 1.0F / totals[q], NULL);
    }
}

static void compute_stretches(const void *context, cpu_share *share) {
    const attention_job *job = context;
    stretch part = lay_out_scratch(job, share);
    do {
        for (size_t item = share->first; item < share->end; item++) {
            frk_row first = job->run->rows[job->stretches[item / (size_t)job->heads]];
            part.origin = first.source - first.position;
            part.length = frk_sequence_length(job->run->step, first.sequence);
            part.head = (int32_t)(item % (size_t)job->heads);
            int32_t end = cpu_min(first.position + STRETCH_QUERIES, part.length);
            part.first_key = frk_first_visible(job->op->window, first.position);
            part.end_key = frk_end_of_visible(job->op->window, end - 1, part.length);
            stage_keys(job, &part);
            for (int32_t position = first.position; position < end; position += BLOCK_QUERIES) {
                attend(job, &part, position, cpu_min(BLOCK_QUERIES, end - position));
            }
        }
    } while (cpu_share_next(share));
}

void cpu_bidirectional(const cpu_run *run) {
    const frk_bidirectional *op = &run->op->bidirectional;
    int32_t *stretches = run->device->row_list;
    size_t count = 0;
    for (int32_t row = 0; row < run->row_count; row++) {
        if (run->rows[row].position % STRETCH_QUERIES == 0) {
            stretches[count++] = row;
        }
    }
    attention_job job = {run, op, stretches, op->queries.width / op->head_size};
    cpu_pool_run(run->device->pool, compute_stretches, &job, count * (size_t)job.heads, 1);
}
