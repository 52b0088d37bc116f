/* The operations that take each sequence whole. */
#include "kernel_checker.h"

#include <stdlib.h>

static const void *row_at(const checker *check, const frk_view *view, int32_t position) {
    const frk_row *row = current_row(check);
    int32_t index = row->source - row->position + position;
    return actual(check, rig_view_row(check->rig, view, FRK_ALL_ROWS, index));
}

static double score_of(const checker *check, const frk_bidirectional *op, int32_t head,
                       size_t kv_start, int32_t key) {
    const char *keys = row_at(check, &op->keys, key);
    double score = op->scale * dot(check->in + (size_t)head * (size_t)op->head_size,
                                   keys + kv_start * frk_type_size(op->keys.type), op->keys.type,
                                   op->head_size);
    score = op->soft_cap != 0 ? op->soft_cap * tanh(score / op->soft_cap) : score;
    if (!op->bias) {
        return score;
    }
    double distance =
        fmin(fmax(key - current_row(check)->position, -op->bias_reach), op->bias_reach);
    const float *buckets = actual(check, op->buckets);
    const float *bias = actual(check, op->bias);
    int32_t bucket = (int32_t)buckets[op->bias_reach + (int32_t)distance];
    return score + bias[bucket * (op->queries.width / op->head_size) + head];
}

void check_bidirectional(checker *check, const frk_bidirectional *op) {
    const frk_row *row = current_row(check);
    int32_t length = check->rig->rows[FRK_OUTPUT_ROWS][row->sequence].position + 1;
    size_t size = (size_t)op->head_size;
    read_row(check, &op->queries, check->in);
    for (int32_t head = 0; head < op->queries.width / op->head_size; head++) {
        size_t kv_start = (size_t)(head / (op->queries.width / op->keys.width)) * size;
        double *out = memset(check->out[0] + (size_t)head * size, 0, size * sizeof *out);
        double total = 0;
        for (int32_t key = 0; key < length; key++) {
            if (op->window && abs(key - row->position) >= op->window) {
                continue;
            }
            double weight = exp(score_of(check, op, head, kv_start, key));
            const void *values = row_at(check, &op->values, key);
            total += weight;
            for (size_t i = 0; i < size; i++) {
                out[i] += weight * frk_load(values, op->values.type, kv_start + i);
            }
        }
        for (size_t i = 0; i < size; i++) {
            out[i] /= total;
        }
    }
    expect_row(check, &op->out, check->out[0]);
}

static double pooled_element(const checker *check, const frk_pool *op, size_t i) {
    const frk_row *row = current_row(check);
    const int32_t *starts = check->rig->step.pool_starts;
    int32_t first = starts ? starts[row->sequence] : 0;
    if (op->function == FR_POOL_FIRST) {
        return frk_load(row_at(check, &op->in, first > row->position ? 0 : first), op->in.type, i);
    }
    double sum = 0;
    double weights = 0;
    double top = -INFINITY;
    for (int32_t position = first; position <= row->position; position++) {
        double x = frk_load(row_at(check, &op->in, position), op->in.type, i);
        double weight = op->function == FR_POOL_WEIGHTED_MEAN ? position + 1 : 1;
        sum += weight * x;
        weights += weight;
        top = fmax(top, x);
    }
    weights = fmax(weights, 1e-9);
    return op->function == FR_POOL_MAX
               ? top
               : sum / (op->function == FR_POOL_ROOT_MEAN ? sqrt(weights) : weights);
}

void check_pool(checker *check, const frk_pool *op) {
    for (size_t i = 0; i < (size_t)op->out.width; i++) {
        check->out[0][i] = pooled_element(check, op, i);
    }
    expect_row(check, &op->out, check->out[0]);
}

void check_embed_by_count(checker *check, const frk_embed *op) {
    const frk_row *row = current_row(check);
    const int32_t *tokens = check->rig->tokens + row->source - row->position;
    size_t entry = (size_t)op->padding;
    for (int32_t i = 0; i <= row->position && tokens[row->position] != op->padding; i++) {
        entry += tokens[i] != op->padding;
    }
    size_t width = (size_t)op->table.columns;
    for (size_t i = 0; i < width; i++) {
        check->out[0][i] =
            frk_load(actual(check, op->table.data), op->table.type, entry * width + i);
    }
    expect_row(check, &op->out, check->out[0]);
}
