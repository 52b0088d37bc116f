#include "kernel_checker.h"

#include <stdlib.h>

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
    const float *bias = actual(check, segment->bias);
    for (int32_t i = 0; i < matrix->rows; i++) {
        out[i] = row_dot(check, check->in, matrix, i) + (bias ? bias[i] : 0);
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
    int32_t entry = op->by_position ? row->position : check->rig->tokens[row->source];
    const void *values = rig_plain_row(check->rig, &op->table, entry);
    for (size_t i = 0; i < (size_t)op->out.width; i++) {
        check->in[i] = frk_load(values, rig_plain_type(op->table.type), i);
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
        const double results[] = {
            [FR_REDUCE_SUM] = sum, [FR_REDUCE_MEAN] = sum / size, [FR_REDUCE_MAX] = top};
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
    case FRK_OP_MAMBA2:
        check_mamba2(check, &op->mamba2);
        break;
    case FRK_OP_BIDIRECTIONAL:
        check_bidirectional(check, &op->bidirectional);
        break;
    case FRK_OP_POOL:
        check_pool(check, &op->pool);
        break;
    case FRK_OP_EMBED:
        (op->embed.by_count ? check_embed_by_count : check_embed)(check, &op->embed);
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
    case FRK_OP_LATENT_STORE:
        check_latent_store(check, &op->latent_store);
        break;
    case FRK_OP_LATENT_ATTENTION:
        check_latent_attention(check, &op->latent_attention);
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
