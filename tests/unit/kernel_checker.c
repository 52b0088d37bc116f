#include "kernel_checker.h"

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

char *within(const checker *check, char *const *copies, const void *device) {
    int32_t index = rig_buffer_index(check->rig, device);
    return copies[index] + ((const char *)device - check->rig->buffers[index].device);
}

const void *actual(const checker *check, const void *device) {
    return device ? within(check, check->actual, device) : NULL;
}

const frk_row *current_row(const checker *check) {
    return &check->rig->rows[check->op->rows][check->row];
}

char *row_of(const checker *check, const frk_view *view) {
    return rig_view_row(check->rig, view, check->op->rows, check->row);
}

void read_row(const checker *check, const frk_view *view, double *values) {
    assert_in_range(view->width, 1, MAX_WIDTH);
    const void *data = actual(check, row_of(check, view));
    for (int32_t i = 0; i < view->width; i++) {
        values[i] = frk_load(data, view->type, (size_t)i);
    }
}

void accept_bytes(const checker *check, const void *device, size_t bytes) {
    memcpy(within(check, check->accepted, device), actual(check, device), bytes);
}

/* As a share of the largest value, or of 1, which is the size of the terms of any sum here. */
static double arithmetic_tolerance(const checker *check) {
    bool product = check->op->kind == FRK_OP_LINEAR || check->op->kind == FRK_OP_ATTENTION ||
                   check->op->kind == FRK_OP_LATENT_ATTENTION ||
                   check->op->kind == FRK_OP_EXPERTS || check->op->kind == FRK_OP_CROSS;
    product |= check->op->kind == FRK_OP_BIDIRECTIONAL;
    if (check->op->kind == FRK_OP_MAMBA2) { /* only a scan rounds what it multiplies */
        bool may_scan =
            check->op->mamba2.in.type == FR_BFLOAT16 && !rig_promises_same_bits(check->rig);
        return !may_scan ? 1e-5 : 0x1p-6;
    }
    /* Exact inputs do not help a backend that converts matrices, which may round the weights. */
    bool is_exact = check->rig->exact_inputs && check->rig->backend->uses_host_memory;
    if (product && check->rig->settings.compute == FR_BFLOAT16 && !is_exact) {
        return 0x1p-6;
    }
    return product ? 1e-5 : 2e-6;
}

void expect(const checker *check, const char *device, fr_dtype type, const double *values,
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
void expect_row(const checker *check, const frk_view *view, const double *values) {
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

void normalise(const checker *check, const frk_norm *norm, double *values, int32_t width) {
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

void rotate(const checker *check, const frk_rope *rope, double *head) {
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

double dot(const double *values, const void *stored, fr_dtype type, int32_t count) {
    double sum = 0;
    for (int32_t i = 0; i < count; i++) {
        sum += values[i] * frk_load(stored, type, (size_t)i);
    }
    return sum;
}

double row_dot(const checker *check, const double *values, const frk_matrix *matrix, int32_t row) {
    return dot(values, rig_plain_row(check->rig, matrix, row), rig_plain_type(matrix->type),
               matrix->columns);
}
