#include "kernel_checker.h"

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

static int32_t count_better(const double *merits, int32_t count, int32_t index) {
    int32_t better = 0;
    for (int32_t other = 0; other < count; other++) {
        better +=
            merits[other] > merits[index] || (merits[other] == merits[index] && other < index);
    }
    return better;
}

static void drop_groups(const frk_route *op, double *merits) {
    int32_t size = op->groups ? op->scores.width / op->groups : 0;
    double totals[FRK_MAX_EXPERT_GROUPS] = {0};
    for (int32_t e = 0; e < op->groups * size; e++) {
        bool counts = count_better(merits + (e - e % size), size, e % size) < 2;
        totals[e / size] += counts ? merits[e] : 0;
    }
    for (int32_t e = 0; e < op->groups * size; e++) {
        merits[e] =
            count_better(totals, op->groups, e / size) < op->kept_groups ? merits[e] : -INFINITY;
    }
}

void check_route(checker *check, const frk_route *op) {
    const float *scales = actual(check, op->expert_scales);
    const float *bias = actual(check, op->choice_bias);
    int32_t count = op->scores.width;
    int32_t chosen = op->out.width / 2;
    double *shares = check->in;
    double *ids = check->out[0];
    double *weights = check->out[1];
    double *merits = check->out[2];
    read_row(check, &op->scores, merits);
    double top = -INFINITY;
    for (int32_t e = 0; e < count; e++) {
        top = fmax(top, merits[e]);
    }
    double total = 0;
    for (int32_t e = 0; e < count; e++) {
        shares[e] = op->sigmoid ? reference_unary(FR_SIGMOID, merits[e], 0) : exp(merits[e] - top);
        merits[e] = op->sigmoid ? shares[e] + (bias ? bias[e] : 0) : merits[e];
        total += shares[e];
    }
    drop_groups(op, merits);
    for (int32_t e = 0; e < count; e++) {
        ids[count_better(merits, count, e)] = e;
    }
    if (isnan(total)) {
        accept_any_experts(check, op, ids);
    }
    double kept = op->sigmoid ? FRK_LEAST_SIGMOID_TOTAL : 0;
    for (int32_t i = 0; i < chosen; i++) {
        weights[i] = isnan(total) ? NAN : shares[(size_t)ids[i]] / (op->sigmoid ? 1 : total);
        kept += weights[i];
    }
    for (int32_t i = 0; i < chosen; i++) {
        weights[i] *= (scales ? scales[(size_t)ids[i]] : 1) / (op->renormalise ? kept : 1);
        weights[i] *= op->factor != 0 ? op->factor : 1;
    }
    /* By themselves, so that large ids do not widen their tolerance. */
    expect(check, row_of(check, &op->out) + (size_t)chosen * sizeof(float), FR_FLOAT32, weights,
           chosen);
    memcpy(ids + chosen, weights, (size_t)chosen * sizeof *weights);
    expect_row(check, &op->out, ids);
}

static double expert_dot(const checker *check, const frk_stack *stack, double expert,
                         int32_t output, const double *values) {
    frk_matrix matrix = frk_expert_matrix(stack, (int32_t)expert);
    return row_dot(check, values, &matrix, output);
}

void check_experts(checker *check, const frk_experts *op) {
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
    if (op->residual.width) {
        read_row(check, &op->residual, check->in);
        for (int32_t i = 0; i < op->out.width; i++) {
            sums[i] = check->in[i] + op->scale * sums[i];
        }
    }
    expect_row(check, &op->out, sums);
}
