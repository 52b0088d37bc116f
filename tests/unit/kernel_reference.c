#include "kernel_reference.h"

#include <stdlib.h>

enum { MAX_WIDTH = 1 << 14 };

typedef struct checker {
    kernel_rig *rig;
    char *actual[RIG_MAX_BUFFERS];   /* downloaded after the step */
    char *accepted[RIG_MAX_BUFFERS]; /* the host copies, with the outputs that have passed */
    const frk_op *op;
    int32_t row;
    double in[MAX_WIDTH];
    double out[FRK_MAX_SEGMENTS][MAX_WIDTH];
} checker;

double reference_unary(fr_unary_function function, double x, double parameter) {
    switch (function) {
    case FR_SILU:
        return x / (1 + exp(-x));
    case FR_GELU:
        return x * erfc(-x / sqrt(2)) / 2;
    case FR_GELU_TANH:
        return x * (1 + tanh(sqrt(2 / M_PI) * (x + 0.044715 * pow(x, 3)))) / 2;
    case FR_RELU:
        return fmax(x, 0);
    case FR_RELU_SQUARED:
        return pow(fmax(x, 0), 2);
    case FR_SIGMOID:
        return 1 / (1 + exp(-x));
    case FR_TANH:
        return tanh(x);
    case FR_EXP:
        return exp(x);
    case FR_SOFTPLUS:
        return fmax(x, 0) + log1p(exp(-fabs(x)));
    case FR_RSQRT:
        return 1 / sqrt(x);
    case FR_SCALE:
        return x * parameter;
    case FR_SHIFT:
        return x + parameter;
    case FR_SOFT_CAP:
        return parameter * tanh(x / parameter);
    default:
        return x;
    }
}

static char *within(const checker *check, char *const *copies, const void *device) {
    int32_t index = rig_buffer_index(check->rig, device);
    return copies[index] + ((const char *)device - check->rig->buffers[index].device);
}

static const void *actual(const checker *check, const void *device) {
    return device ? within(check, check->actual, device) : NULL;
}

static const frk_row *current_row(const checker *check) {
    return &check->rig->rows[check->op->rows][check->row];
}

static char *row_of(const checker *check, const frk_view *view) {
    return rig_view_row(check->rig, view, check->op->rows, check->row);
}

static void read_row(const checker *check, const frk_view *view, double *values) {
    assert_in_range(view->width, 1, MAX_WIDTH);
    const void *data = actual(check, row_of(check, view));
    for (int32_t i = 0; i < view->width; i++) {
        values[i] = frk_load(data, view->type, (size_t)i);
    }
}

static void accept_bytes(const checker *check, const void *device, size_t bytes) {
    memcpy(within(check, check->accepted, device), actual(check, device), bytes);
}

/* As a share of the largest value, or of 1, which is the size of the terms of any sum here. */
static double arithmetic_tolerance(const checker *check) {
    bool product = check->op->kind == FRK_OP_LINEAR || check->op->kind == FRK_OP_ATTENTION ||
                   check->op->kind == FRK_OP_EXPERTS || check->op->kind == FRK_OP_CROSS;
    if (product && check->rig->settings.compute == FR_BFLOAT16) {
        return 0x1p-6;
    }
    return product ? 1e-5 : 2e-6;
}

static void expect(const checker *check, const char *device, fr_dtype type, const double *values,
                   int32_t count) {
    double largest = 1;
    for (int32_t i = 0; i < count; i++) {
        largest = fmax(largest, fabs(values[i]));
    }
    double tolerance = arithmetic_tolerance(check) * largest;
    double half_ulp = type == FR_BFLOAT16 ? 0x1p-8 : type == FR_FLOAT16 ? 0x1p-11 : 0;
    const void *data = actual(check, device);
    for (int32_t i = 0; i < count; i++) {
        double found = frk_load(data, type, (size_t)i);
        bool spoiled_on_purpose = check->rig->expects_nan && isnan(values[i]) && isnan(found);
        if (!spoiled_on_purpose &&
            !(fabs(found - values[i]) <= tolerance + half_ulp * fabs(values[i]))) {
            fail_msg(
                "%s%soperation %td (kind %d), %srow %d of %d%s%s, element %d of %d: %.9g, not %.9g",
                check->rig->label, *check->rig->label ? ": " : "", check->op - check->rig->ops,
                check->op->kind, current_row(check)->shadow ? "shadow " : "", check->row,
                check->rig->step.row_counts[check->op->rows],
                current_row(check)->deltas ? ", with deltas" : "",
                check->rig->replayed ? ", from a graph" : "", i, count, found, values[i]);
        }
    }
    accept_bytes(check, device, (size_t)count * frk_type_size(type));
}

static bool is_crossed_later(const checker *check, const frk_view *view) {
    const frk_op *end = check->rig->ops + check->rig->program.op_count;
    for (const frk_op *op = check->op + 1; op < end && current_row(check)->shadow; op++) {
        if (op->kind == FRK_OP_CROSS && op->cross.value.data == view->data) {
            return true;
        }
    }
    return false;
}

/* A row that a cross writes over is kept for that to start from, and checked there. */
static void expect_row(const checker *check, const frk_view *view, const double *values) {
    if (is_crossed_later(check, view)) {
        char *kept = within(check, check->accepted, row_of(check, view));
        for (int32_t i = 0; i < view->width; i++) {
            frk_store(kept, view->type, (size_t)i, (float)values[i]);
        }
    } else {
        expect(check, row_of(check, view), view->type, values, view->width);
    }
    /* A backend that replays graphs may also compute rows of padding. */
    for (int32_t row = check->rig->step.row_counts[check->op->rows];
         check->rig->step.may_capture && check->row == 0 &&
         row < check->rig->program.max_rows[check->op->rows];
         row++) {
        accept_bytes(check, rig_view_row(check->rig, view, check->op->rows, row),
                     (size_t)view->width * frk_type_size(view->type));
    }
}

static void normalise(const checker *check, const frk_norm *norm, double *values, int32_t width) {
    const float *gain = actual(check, norm->gain);
    const float *bias = actual(check, norm->bias);
    for (int32_t start = 0; start < width && norm->size > 0; start += norm->size) {
        double mean = 0;
        double variance = 0;
        for (int32_t i = start; i < start + norm->size && norm->centred; i++) {
            mean += values[i] / norm->size;
        }
        for (int32_t i = start; i < start + norm->size; i++) {
            variance += (values[i] - mean) * (values[i] - mean) / norm->size;
        }
        for (int32_t i = start; i < start + norm->size; i++) {
            values[i] = (values[i] - mean) / sqrt(variance + norm->epsilon);
            values[i] = values[i] * (gain ? gain[i % norm->period] : 1) +
                        (bias ? bias[i % norm->period] : 0);
        }
    }
}

static void rotate(const checker *check, const frk_rope *rope, double *head) {
    const float *frequencies = actual(check, rope->frequencies);
    for (int32_t j = 0; j < rope->pairs; j++) {
        double angle = (float)current_row(check)->position * frequencies[j];
        double *first = head + (rope->interleaved ? 2 * j : j);
        double *second = first + (rope->interleaved ? 1 : rope->pairs);
        double turned = (*first * cos(angle) - *second * sin(angle)) * rope->magnitude;
        *second = (*first * sin(angle) + *second * cos(angle)) * rope->magnitude;
        *first = turned;
    }
}

static void check_heads(const checker *check, const frk_head_steps *steps, const frk_view *out,
                        double *values, int32_t width) {
    const frk_row *row = current_row(check);
    normalise(check, &steps->norm, values, width);
    for (int32_t start = 0; start < width; start += steps->head_size) {
        rotate(check, &steps->rope, values + start);
        if (steps->destination != FRK_TO_VIEW && !row->shadow) {
            expect(check,
                   rig_cache_entry(check->rig, steps->cache, steps->destination == FRK_TO_VALUES,
                                   start / steps->head_size, row->sequence, row->position),
                   check->rig->groups[steps->cache.group].type, values + start, steps->head_size);
        }
    }
    if (steps->destination == FRK_TO_VIEW) {
        expect_row(check, out, values);
    }
}

static double dot(const double *values, const void *stored, fr_dtype type, int32_t count) {
    double sum = 0;
    for (int32_t i = 0; i < count; i++) {
        sum += values[i] * frk_load(stored, type, (size_t)i);
    }
    return sum;
}

/* Of check->in. */
static void add_delta(const checker *check, int32_t site, int32_t inputs, int32_t outputs,
                      double *out) {
    const frk_delta *deltas = actual(check, current_row(check)->deltas);
    if (!deltas || site == 0 || deltas[site].rank == 0) {
        return;
    }
    const frk_delta *delta = &deltas[site];
    double lowered[FRK_MAX_RANK];
    const char *down = actual(check, delta->down);
    for (int32_t i = 0; i < delta->rank; i++) {
        lowered[i] = dot(check->in, down, delta->down_type, inputs);
        down += (size_t)inputs * frk_type_size(delta->down_type);
    }
    const char *up = actual(check, delta->up);
    for (int32_t i = 0; i < outputs; i++) {
        out[i] += delta->scale * dot(lowered, up, delta->up_type, delta->rank);
        up += (size_t)delta->up_stride * frk_type_size(delta->up_type);
    }
}

static void project(const checker *check, const frk_segment *segment, double *out) {
    const frk_matrix *matrix = &segment->weight;
    const char *weights = actual(check, matrix->data);
    const float *bias = actual(check, segment->bias);
    for (int32_t i = 0; i < matrix->rows; i++) {
        out[i] = dot(check->in, weights, matrix->type, matrix->columns) + (bias ? bias[i] : 0);
        weights += (size_t)matrix->columns * frk_type_size(matrix->type);
    }
    add_delta(check, segment->site, matrix->columns, matrix->rows, out);
}

static void check_linear(checker *check, const frk_linear *op) {
    read_row(check, &op->in, check->in);
    normalise(check, &op->norm, check->in, op->in.width);
    for (int32_t s = 0; s < op->segment_count; s++) {
        const frk_segment *segment = &op->segments[s];
        project(check, segment, check->out[s]);
        if (op->epilogue == FRK_HEADS) {
            check_heads(check, &segment->heads, &segment->out, check->out[s], segment->weight.rows);
        }
    }
    if (op->epilogue == FRK_HEADS) {
        return;
    }
    double *y = check->out[0];
    double *other = check->out[1];
    if (op->epilogue == FRK_RESIDUAL) {
        read_row(check, &op->residual, other);
    }
    for (int32_t i = 0; i < op->segments[0].weight.rows; i++) {
        y[i] = op->epilogue == FRK_RESIDUAL ? other[i] + op->scale * y[i]
                                            : reference_unary(op->activation, y[i], 0) *
                                                  (op->epilogue == FRK_GATED ? other[i] : 1);
    }
    expect_row(check, &op->segments[0].out, y);
}

/* Scores here are far too small to overflow a double's exponential. */
static void attend(const checker *check, const frk_attention *op, int32_t kv_head,
                   const double *query, double *out) {
    const frk_cache_group *group = &check->rig->groups[op->cache.group];
    const frk_row *row = current_row(check);
    double total = 0;
    memset(out, 0, (size_t)group->head_size * sizeof *out);
    for (int32_t p = row->position; p >= 0 && (!group->window || row->position - p < group->window);
         p--) {
        const char *key = rig_cache_entry(check->rig, op->cache, false, kv_head, row->sequence, p);
        double score = op->scale * dot(query, actual(check, key), group->type, group->head_size);
        double share = exp(op->soft_cap != 0 ? op->soft_cap * tanh(score / op->soft_cap) : score);
        const void *value =
            actual(check, rig_cache_entry(check->rig, op->cache, true, kv_head, row->sequence, p));
        for (int32_t i = 0; i < group->head_size; i++) {
            out[i] += share * frk_load(value, group->type, (size_t)i);
        }
        total += share;
    }
    for (int32_t i = 0; i < group->head_size; i++) {
        out[i] /= total;
    }
}

static void check_attention(checker *check, const frk_attention *op) {
    const frk_cache_group *group = &check->rig->groups[op->cache.group];
    read_row(check, &op->queries, check->in);
    for (int32_t head = 0; head < group->heads; head++) {
        int32_t start = head * group->head_size;
        attend(check, op, head * group->kv_heads / group->heads, check->in + start,
               check->out[0] + start);
    }
    expect_row(check, &op->out, check->out[0]);
}

static void check_embed(checker *check, const frk_embed *op) {
    const frk_row *row = current_row(check);
    size_t entry = (size_t)(op->by_position ? row->position : check->rig->tokens[row->source]);
    const void *table = actual(check, op->table.data);
    for (size_t i = 0; i < (size_t)op->out.width; i++) {
        check->in[i] = frk_load(table, op->table.type, entry * (size_t)op->table.columns + i);
    }
    expect_row(check, &op->out, check->in);
}

static void check_unary(checker *check, const frk_unary *op) {
    read_row(check, &op->in, check->in);
    for (int32_t i = 0; i < op->in.width; i++) {
        check->in[i] = reference_unary(op->function, check->in[i], op->parameter);
    }
    expect_row(check, &op->out, check->in);
}

static void check_binary(checker *check, const frk_binary *op) {
    read_row(check, &op->left, check->out[0]);
    read_row(check, &op->right, check->out[1]);
    for (int32_t i = 0; i < op->out.width; i++) {
        double a = check->out[0][i % op->left.width];
        double b = check->out[1][i % op->right.width];
        const double results[] = {
            [FR_ADD] = a + b, [FR_SUBTRACT] = a - b, [FR_MULTIPLY] = a * b, [FR_DIVIDE] = a / b};
        check->in[i] = results[op->function];
    }
    expect_row(check, &op->out, check->in);
}

static void check_reduce(checker *check, const frk_reduce *op) {
    read_row(check, &op->in, check->in);
    int32_t size = op->in.width / op->out.width;
    for (int32_t run = 0; run < op->out.width; run++) {
        double sum = 0;
        double top = -INFINITY;
        for (int32_t i = run * size; i < (run + 1) * size; i++) {
            sum += check->in[i];
            top = fmax(top, check->in[i]);
        }
        const double results[] = {[FR_SUM] = sum, [FR_MEAN] = sum / size, [FR_MAX] = top};
        check->out[0][run] = results[op->function];
    }
    expect_row(check, &op->out, check->out[0]);
}

static void check_add_norm(checker *check, const frk_add_norm *op) {
    const float *scalar = actual(check, op->scalar);
    read_row(check, &op->in, check->in);
    read_row(check, &op->residual, check->out[0]);
    normalise(check, &op->norm, check->in, op->in.width);
    for (int32_t i = 0; i < op->out.width; i++) {
        check->in[i] = (check->out[0][i] + check->in[i]) * (scalar ? *scalar : 1);
    }
    expect_row(check, &op->out, check->in);
}

/* Any distinct experts will do for scores that have no order. */
static void accept_any_experts(checker *check, const frk_route *op, double *ids) {
    read_row(check, &op->out, ids);
    for (int32_t i = 0; i < op->out.width / 2; i++) {
        assert_true(ids[i] >= 0 && ids[i] < op->scores.width && ids[i] == floor(ids[i]));
        for (int32_t j = 0; j < i; j++) {
            assert_true(ids[i] != ids[j]);
        }
    }
}

static void check_route(checker *check, const frk_route *op) {
    const float *scales = actual(check, op->expert_scales);
    const double *scores = check->in;
    int32_t chosen = op->out.width / 2;
    double *ids = check->out[0];
    double *weights = check->out[1];
    read_row(check, &op->scores, check->in);
    double top = -INFINITY;
    for (int32_t e = 0; e < op->scores.width; e++) {
        int32_t place = 0;
        for (int32_t other = 0; other < op->scores.width; other++) {
            place += scores[other] > scores[e] || (scores[other] == scores[e] && other < e);
        }
        ids[place] = e;
        top = fmax(top, scores[e]);
    }
    double total = 0;
    for (int32_t e = 0; e < op->scores.width; e++) {
        total += exp(scores[e] - top);
    }
    if (isnan(total)) {
        accept_any_experts(check, op, ids);
    }
    double kept = 0;
    for (int32_t i = 0; i < chosen; i++) {
        weights[i] = exp(scores[(size_t)ids[i]] - top) / total;
        kept += weights[i];
    }
    for (int32_t i = 0; i < chosen; i++) {
        weights[i] *= (scales ? scales[(size_t)ids[i]] : 1) / (op->renormalise ? kept : 1);
    }
    /* By themselves, so that large ids do not widen their tolerance. */
    expect(check, row_of(check, &op->out) + (size_t)chosen * sizeof(float), FR_FLOAT32, weights,
           chosen);
    memcpy(ids + chosen, weights, (size_t)chosen * sizeof *weights);
    expect_row(check, &op->out, ids);
}

static double expert_dot(const checker *check, const frk_stack *stack, double expert,
                         int32_t output, const double *values) {
    const frk_matrix *first = &stack->first;
    const char *row = (const char *)first->data + (size_t)expert * stack->stride +
                      (size_t)output * (size_t)first->columns * frk_type_size(first->type);
    return dot(values, actual(check, row), first->type, first->columns);
}

static void check_experts(checker *check, const frk_experts *op) {
    double *routing = check->out[0];
    double *hidden = check->out[1];
    double *sums = memset(check->out[2], 0, (size_t)op->out.width * sizeof *sums);
    int32_t chosen = op->routing.width / 2;
    read_row(check, &op->routing, routing);
    read_row(check, &op->in, check->in);
    normalise(check, &op->norm, check->in, op->in.width);
    for (int32_t c = 0; c < chosen; c++) {
        double id = routing[c];
        bool exists = id >= 0 && id < op->count && id == floor(id);
        for (int32_t i = 0; i < op->up.first.rows && exists; i++) {
            double up = expert_dot(check, &op->up, id, i, check->in);
            bool gated = op->gate.first.data != NULL;
            double gate = gated ? expert_dot(check, &op->gate, id, i, check->in) : up;
            hidden[i] = reference_unary(op->activation, gate, 0) * (gated ? up : 1);
        }
        for (int32_t i = 0; i < op->out.width; i++) {
            sums[i] +=
                exists ? routing[chosen + c] * expert_dot(check, &op->down, id, i, hidden) : NAN;
        }
    }
    expect_row(check, &op->out, sums);
}

static void check_cross(checker *check, const frk_cross *op) {
    const frk_view *view = &op->value;
    if (!current_row(check)->shadow) {
        return;
    }
    const float *base = actual(
        check, rig_view_row(check->rig, view, check->op->rows, current_row(check)->twin - 1));
    const void *before = within(check, check->accepted, row_of(check, view));
    for (int32_t i = 0; i < view->width; i++) {
        check->in[i] = base[i];
        check->out[0][i] = op->site ? frk_load(before, view->type, (size_t)i) : base[i];
    }
    add_delta(check, op->site, view->width, view->width, check->out[0]);
    expect_row(check, view, check->out[0]);
}

static void check_row(checker *check, const frk_op *op) {
    switch (op->kind) {
    case FRK_OP_EMBED:
        check_embed(check, &op->embed);
        break;
    case FRK_OP_LINEAR:
        check_linear(check, &op->linear);
        break;
    case FRK_OP_HEADS:
        read_row(check, &op->heads.in, check->in);
        check_heads(check, &op->heads.steps, &op->heads.out, check->in, op->heads.in.width);
        break;
    case FRK_OP_ATTENTION:
        check_attention(check, &op->attention);
        break;
    case FRK_OP_NORMALISE:
        read_row(check, &op->normalise.in, check->in);
        normalise(check, &op->normalise.norm, check->in, op->normalise.in.width);
        expect_row(check, &op->normalise.out, check->in);
        break;
    case FRK_OP_UNARY:
        check_unary(check, &op->unary);
        break;
    case FRK_OP_BINARY:
        check_binary(check, &op->binary);
        break;
    case FRK_OP_REDUCE:
        check_reduce(check, &op->reduce);
        break;
    case FRK_OP_ADD_NORM:
        check_add_norm(check, &op->add_norm);
        break;
    case FRK_OP_ROUTE:
        check_route(check, &op->route);
        break;
    case FRK_OP_EXPERTS:
        check_experts(check, &op->experts);
        break;
    case FRK_OP_CROSS:
        check_cross(check, &op->cross);
        break;
    case FRK_OP_STATE: /* test_step_drafting runs it */
    case FRK_OP_CALL:
        break;
    }
}

static void check_nothing_else_changed(const checker *check, int32_t buffer) {
    size_t bytes = check->rig->buffers[buffer].bytes;
    if (memcmp(check->actual[buffer], check->accepted[buffer], bytes) != 0) {
        size_t at = 0;
        while (check->actual[buffer][at] == check->accepted[buffer][at]) {
            at++;
        }
        fail_msg("stray write at byte %zu of %zu in buffer %d %s", at, bytes, buffer,
                 check->rig->label);
    }
}

void check_planned_step(kernel_rig *rig) {
    rig_upload(rig);
    rig_forward(rig);
    checker *check = rig_zeroes(1, sizeof *check);
    check->rig = rig;
    for (int32_t i = 0; i < rig->buffer_count; i++) {
        const rig_buffer *buffer = &rig->buffers[i];
        if (!buffer->shared) {
            check->accepted[i] = memcpy(rig_zeroes(buffer->bytes, 1), buffer->host, buffer->bytes);
            check->actual[i] = rig_zeroes(buffer->bytes, 1);
            assert_ok(rig->backend->download(rig->device, check->actual[i], buffer->device,
                                             buffer->bytes, &error));
        }
    }
    for (check->op = rig->ops; check->op < rig->ops + rig->program.op_count; check->op++) {
        for (check->row = 0; check->row < rig->step.row_counts[check->op->rows]; check->row++) {
            check_row(check, check->op);
        }
    }
    for (int32_t i = 0; i < rig->buffer_count; i++) {
        if (check->actual[i]) {
            check_nothing_else_changed(check, i);
        }
        free(check->actual[i]);
        free(check->accepted[i]);
    }
    free(check);
}

void check_rows(kernel_rig *rig, int32_t start, int32_t count) {
    rig_plan_step(rig, &(rig_chunk){0, start, count, count}, 1);
    check_planned_step(rig);
}
