#include "kernel_checker.h"

#include <stdlib.h>

/* CUDA's rule. The norm can magnify that rounding without bound, so it is part of the reference. */
static bool is_scanned(const checker *check, const frk_mamba2 *op) {
    enum { LONGEST_UNSCANNED = 8 };
    const kernel_rig *rig = check->rig;
    int32_t ninth = check->row + LONGEST_UNSCANNED;
    return !rig_promises_same_bits(rig) && op->in.type == FR_BFLOAT16 && op->heads % 2 == 0 &&
           op->head_size % 16 == 0 && op->state_size <= 128 &&
           ninth < rig->step.row_counts[FRK_ALL_ROWS] &&
           rig->rows[FRK_ALL_ROWS][ninth].sequence == current_row(check)->sequence;
}

/* Pushes the row's inputs through the window, which has the oldest first. */
static void convolve(const checker *check, const frk_mamba2 *op, double *window, double *mixed) {
    const float *weights = actual(check, op->convolution);
    const float *bias = actual(check, op->convolution_bias);
    int32_t channels = frk_mamba2_channels(op);
    for (int32_t c = 0; c < channels; c++) {
        double sum = bias ? bias[c] : 0;
        for (int32_t tap = 0; tap < op->taps; tap++) {
            double input = tap + 1 < op->taps ? window[tap * channels + c]
                                              : check->in[frk_mamba2_width(op) + c];
            sum += weights[c * op->taps + tap] * input;
            if (tap > 0) {
                window[(tap - 1) * channels + c] = input;
            }
        }
        mixed[c] = reference_unary(FR_SILU, sum, 0);
    }
}

static void advance_head(const checker *check, const frk_mamba2 *op, int32_t head,
                         const double *mixed, double *state, double *y) {
    const float *step_bias = actual(check, op->step_bias);
    const float *log_decay = actual(check, op->log_decay);
    const float *skip = actual(check, op->skip);
    int32_t width = frk_mamba2_width(op);
    int32_t b = width + head * op->groups / op->heads * op->state_size;
    int32_t c = b + op->groups * op->state_size;
    double given = check->in[width + frk_mamba2_channels(op) + head];
    double step = reference_unary(FR_SOFTPLUS, given + step_bias[head], 0);
    step = fmin(fmax(step, op->least_step), op->most_step);
    double decay = exp(-step * exp((double)log_decay[head]));
    for (int32_t p = head * op->head_size; p < (head + 1) * op->head_size; p++) {
        y[p] = skip[head] * mixed[p];
        for (int32_t n = 0; n < op->state_size; n++) {
            double *s = &state[p * op->state_size + n];
            *s = decay * *s + step * mixed[p] * mixed[b + n];
            y[p] += *s * mixed[c + n];
        }
        y[p] *= reference_unary(FR_SILU, check->in[p], 0);
    }
}

void check_mamba2(checker *check, const frk_mamba2 *op) {
    const frk_row *rows = check->rig->rows[FRK_ALL_ROWS];
    int32_t first = check->row;
    int32_t sequence = rows[first].sequence;
    if (first > 0 && rows[first - 1].sequence == sequence) {
        return;
    }
    double *state = rig_zeroes((size_t)op->state.floats, sizeof *state);
    const float *source = rig_state(check->rig, op->state, sequence, 0);
    const float *before = source ? rig_host(check->rig, source) : NULL;
    for (int32_t i = 0; before && i < op->state.floats; i++) {
        state[i] = before[i];
    }
    int32_t width = frk_mamba2_width(op);
    bool rounds = is_scanned(check, op);
    for (; check->row < check->rig->step.row_counts[FRK_ALL_ROWS] &&
           current_row(check)->sequence == sequence;
         check->row++) {
        read_row(check, &op->in, check->in);
        convolve(check, op, state + (ptrdiff_t)width * op->state_size, check->out[0]);
        for (int32_t c = 0; rounds && c < frk_mamba2_channels(op); c++) {
            check->out[0][c] = frk_from_bfloat16(frk_to_bfloat16((float)check->out[0][c]));
        }
        for (int32_t head = 0; head < op->heads; head++) {
            advance_head(check, op, head, check->out[0], state, check->out[1]);
        }
        normalise(check, &op->norm, check->out[1], width);
        expect_row(check, &op->out, check->out[1]);
        if (current_row(check)->snapshot) {
            float *kept = rig_state(check->rig, op->state, sequence, current_row(check)->snapshot);
            expect(check, (const char *)kept, FR_FLOAT32, state, op->state.floats);
        }
    }
    check->row = first;
    free(state);
}
