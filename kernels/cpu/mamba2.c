/* Mamba-2, token by token, in three jobs: the convolution, the recurrence, and the gated norm. */
#include "device.h"

enum {
    SPAN_CHANNELS = 256, /* of one item of the convolution */
    PASS_ROWS = 16, /* of a head's state, which stay in the first-level cache for a whole run */
};

typedef struct mamba2_job {
    const cpu_run *run;
    const frk_mamba2 *op;
    cpu_rows mixed; /* for each row: x, B and C after the convolution */
    int32_t width;
    int32_t channels;
} mamba2_job;

size_t cpu_mamba2_scratch(const frk_mamba2 *op) {
    return cpu_whole_lines(cpu_max(PASS_ROWS * op->state_size, op->norm.size));
}

size_t cpu_mamba2_space_bytes(const frk_mamba2 *op, int32_t rows) {
    return (size_t)rows * cpu_whole_lines(frk_mamba2_channels(op)) * sizeof(float);
}

/* Some adjacent channels of the convolution, for one run. */
typedef struct channel_span {
    int32_t first;
    int32_t count;
    float taps[FRK_MAX_TAPS][SPAN_CHANNELS];
    float earlier[FRK_MAX_TAPS - 1][SPAN_CHANNELS]; /* from the source, which a target may be */
    const float *inputs[FRK_MAX_TAPS];              /* under each tap */
} channel_span;

static size_t window_start(const mamba2_job *job, const channel_span *span, int32_t tap) {
    return (size_t)job->op->state.offset + (size_t)job->width * (size_t)job->op->state_size +
           (size_t)tap * (size_t)job->channels + (size_t)span->first;
}

static void start_span(const mamba2_job *job, const float *source, channel_span *span) {
    const frk_mamba2 *op = job->op;
    size_t bytes = (size_t)span->count * sizeof(float);
    for (int32_t tap = 0; tap < op->taps; tap++) {
        for (int32_t c = 0; c < span->count; c++) {
            span->taps[tap][c] = op->convolution[(span->first + c) * op->taps + tap];
        }
    }
    for (int32_t tap = 0; tap + 1 < op->taps; tap++) {
        span->inputs[tap + 1] =
            source ? memcpy(span->earlier[tap], source + window_start(job, span, tap), bytes)
                   : memset(span->earlier[tap], 0, bytes);
    }
}

static void convolve_row(const mamba2_job *job, int32_t row, channel_span *span) {
    const frk_mamba2 *op = job->op;
    size_t bytes = (size_t)span->count * sizeof(float);
    memmove((void *)span->inputs, (const void *)(span->inputs + 1),
            (size_t)(op->taps - 1) * sizeof *span->inputs);
    span->inputs[op->taps - 1] = cpu_view_row(job->run, &op->in, row) + job->width + span->first;
    float *restrict sums = cpu_row(job->mixed, row) + span->first;
    if (op->convolution_bias) {
        memcpy(sums, op->convolution_bias + span->first, bytes);
    } else {
        memset(sums, 0, bytes);
    }
    for (int32_t tap = 0; tap < op->taps; tap++) {
        const float *inputs = span->inputs[tap];
        for (int32_t c = 0, count = span->count; c < count; c++) {
            sums[c] += span->taps[tap][c] * inputs[c];
        }
    }
    job->run->device->isa->apply(sums, sums, (size_t)span->count, FR_SILU, 0);
    float *target = job->run->device->targets[row];
    for (int32_t tap = 0; target && tap + 1 < op->taps; tap++) {
        memcpy(target + window_start(job, span, tap), span->inputs[tap + 1], bytes);
    }
}

static void convolve(const void *context, cpu_share *share) {
    const mamba2_job *job = context;
    size_t runs = (size_t)job->run->step->sequence_count;
    channel_span span;
    do {
        for (size_t item = share->first; item < share->end; item++) {
            fr_run run = job->run->device->runs[item % runs];
            span.first = (int32_t)(item / runs) * SPAN_CHANNELS;
            span.count = cpu_min(SPAN_CHANNELS, job->channels - span.first);
            start_span(job, run.source, &span);
            for (int32_t row = run.first_row; row < run.first_row + run.row_count; row++) {
                convolve_row(job, row, &span);
            }
        }
    } while (cpu_share_next(share));
}

/* Takes some rows of one head's state through a run. `first` is the feature of the first. */
static void recur_rows(const mamba2_job *job, fr_run run, int32_t first, int32_t count,
                       float *scratch) {
    const frk_mamba2 *op = job->op;
    const frk_device *device = job->run->device;
    int32_t head = first / op->head_size;
    size_t size = (size_t)op->state_size;
    size_t in_state = (size_t)op->state.offset + (size_t)first * size;
    size_t of_group = (size_t)job->width + (size_t)(head / (op->heads / op->groups)) * size;
    float rate = -expf(op->log_decay[head]);
    const float *state = run.source ? run.source + in_state
                                    : memset(scratch, 0, (size_t)count * size * sizeof(float));
    for (int32_t row = run.first_row; row < run.first_row + run.row_count; row++) {
        const float *mixed = cpu_row(job->mixed, row);
        const float *given_steps =
            cpu_view_row(job->run, &op->in, row) + job->width + job->channels;
        float step = frk_mamba2_step(op, given_steps[head] + op->step_bias[head]);
        float inputs[PASS_ROWS];
        cpu_scale(job->run, inputs, mixed + first, count, step, NULL);
        float *next = device->targets[row] ? device->targets[row] + in_state : scratch;
        float *outputs = cpu_view_row(job->run, &op->out, row) + first;
        device->isa->recur(&(cpu_recurrence){
            state, next, count, op->state_size, expf(step * rate), inputs, mixed + of_group,
            mixed + of_group + (size_t)op->groups * size, outputs});
        for (int32_t i = 0; i < count; i++) {
            outputs[i] += op->skip[head] * mixed[first + i];
        }
        state = next;
    }
}

static void recur(const void *context, cpu_share *share) {
    const mamba2_job *job = context;
    size_t runs = (size_t)job->run->step->sequence_count;
    int32_t head_size = job->op->head_size;
    do {
        for (size_t item = share->first; item < share->end; item++) {
            for (int32_t done = 0; done < head_size; done += PASS_ROWS) {
                recur_rows(job, job->run->device->runs[item % runs],
                           (int32_t)(item / runs) * head_size + done,
                           cpu_min(PASS_ROWS, head_size - done),
                           cpu_scratch(job->run->device, share));
            }
        }
    } while (cpu_share_next(share));
}

static void gate_and_normalise(const void *context, cpu_share *share) {
    const mamba2_job *job = context;
    const frk_norm *norm = &job->op->norm;
    float *gate = cpu_scratch(job->run->device, share);
    do {
        for (int32_t row = (int32_t)share->first; row < (int32_t)share->end; row++) {
            for (int32_t first = 0; first < job->width; first += norm->size) {
                float *y = cpu_view_row(job->run, &job->op->out, row) + first;
                job->run->device->isa->apply(gate,
                                             cpu_view_row(job->run, &job->op->in, row) + first,
                                             (size_t)norm->size, FR_SILU, 0);
                cpu_scale(job->run, y, y, norm->size, 1.0F, gate);
                cpu_scale(job->run, y, y, norm->size,
                          cpu_inverse_rms(y, norm->size, 0.0F, norm->epsilon), norm->gain + first);
            }
        }
    } while (cpu_share_next(share));
}

void cpu_mamba2(const cpu_run *run) {
    frk_device *device = run->device;
    const frk_mamba2 *op = &run->op->mamba2;
    int32_t channels = frk_mamba2_channels(op);
    mamba2_job job = {run,
                      op,
                      {(float *)device->op_space, cpu_whole_lines(channels)},
                      frk_mamba2_width(op),
                      channels};
    frk_list_runs(device->program, run->step, op->state.group, device->runs, device->targets);
    size_t runs = (size_t)run->step->sequence_count;
    size_t mean_rows = (size_t)run->row_count / runs;
    cpu_pool_run(device->pool, convolve, &job,
                 runs * (size_t)cpu_divide_up(channels, SPAN_CHANNELS),
                 cpu_grain(mean_rows * SPAN_CHANNELS * FRK_MAX_TAPS));
    cpu_pool_run(device->pool, recur, &job, runs * (size_t)op->heads,
                 cpu_grain(mean_rows * (size_t)op->head_size * (size_t)op->state_size));
    cpu_pool_run(device->pool, gate_and_normalise, &job, (size_t)run->row_count,
                 cpu_grain((size_t)job.width));
}
