/* The operations that take each row by itself, and cost little beside the products. */
#include "device.h"

#include <ferrule/host/step.h>

/* Independent sums, which the compiler keeps in vectors. */
enum { PARTIAL_SUMS = 16 };

static inline float total_of(const float *values, int32_t count, float mean, bool squared) {
    float partial[PARTIAL_SUMS] = {0};
    int32_t whole = count - count % PARTIAL_SUMS;
    for (int32_t start = 0; start < whole; start += PARTIAL_SUMS) {
        for (int32_t i = 0; i < PARTIAL_SUMS; i++) {
            float term = values[start + i] - mean;
            partial[i] += squared ? term * term : term;
        }
    }
    float total = 0.0F;
    for (int32_t i = whole; i < count; i++) {
        float term = values[i] - mean;
        total += squared ? term * term : term;
    }
    for (int32_t i = 0; i < PARTIAL_SUMS; i++) {
        total += partial[i];
    }
    return total;
}

float cpu_inverse_rms(const float *values, int32_t count, float mean, float epsilon) {
    return 1.0F / sqrtf(total_of(values, count, mean, true) / (float)count + epsilon);
}

static int32_t token_of(const cpu_run *run, int32_t row) {
    int32_t token = run->step->tokens[run->rows[row].source];
    if (token < FR_NO_TOKEN) {
        /* The macro is its own inverse. */
        token = run->device->sampled[run->step->previous_slot][FR_PREVIOUS_TOKEN(token)];
    }
    return token == FR_NO_TOKEN ? 0 : token;
}

static int32_t count_of(const cpu_run *run, int32_t row, int32_t padding) {
    const int32_t *own = run->step->tokens + run->rows[row].source;
    int32_t count = 0;
    for (int32_t back = 0; back <= run->rows[row].position; back++) {
        count += own[-back] != padding;
    }
    return *own == padding ? 0 : count;
}

static void embed_row(const cpu_run *run, int32_t row) {
    const frk_embed *op = &run->op->embed;
    size_t entry = (size_t)(op->by_position ? run->rows[row].position : token_of(run, row));
    if (op->by_count) {
        entry = (size_t)op->padding + (size_t)count_of(run, row, op->padding);
    }
    int32_t width = op->table.columns;
    const char *stored =
        (const char *)op->table.data + entry * frk_row_bytes(op->table.type, width);
    frk_decode_row(op->table.type, stored, width, 0, width, cpu_view_row(run, &op->out, row));
}

static void state_row(const cpu_run *run, int32_t row) {
    const frk_view *out = &run->op->state.out;
    memcpy(cpu_view_row(run, out, row), run->step->states[run->rows[row].source],
           (size_t)out->width * sizeof(float));
}

static void normalise_run(const cpu_run *run, const frk_norm *norm, int32_t offset, const float *in,
                          float *out) {
    float mean = norm->centred ? total_of(in, norm->size, 0.0F, false) / (float)norm->size : 0.0F;
    float factor = cpu_inverse_rms(in, norm->size, mean, norm->epsilon);
    for (int32_t i = 0; i < norm->size; i++) {
        out[i] = in[i] - mean;
    }
    cpu_scale(run, out, out, norm->size, factor, norm->gain ? norm->gain + offset : NULL);
    for (int32_t i = 0; i < norm->size && norm->bias; i++) {
        out[i] += norm->bias[offset + i];
    }
}

static void normalise_row(const cpu_run *run, int32_t row) {
    const frk_normalise *op = &run->op->normalise;
    const float *in = cpu_view_row(run, &op->in, row);
    float *out = cpu_view_row(run, &op->out, row);
    if (op->norm.size == 0) {
        memcpy(out, in, (size_t)op->in.width * sizeof *out);
        return;
    }
    for (int32_t start = 0; start < op->in.width; start += op->norm.size) {
        normalise_run(run, &op->norm, op->norm.period > op->norm.size ? start : 0, in + start,
                      out + start);
    }
}

static void add_norm_row(const cpu_run *run, int32_t row) {
    const frk_add_norm *op = &run->op->add_norm;
    const float *in = cpu_view_row(run, &op->in, row);
    const float *residual = cpu_view_row(run, &op->residual, row);
    float *out = cpu_view_row(run, &op->out, row);
    int32_t width = op->out.width;
    if (op->norm.size > 0) {
        cpu_scale(run, out, in, width, cpu_inverse_rms(in, width, 0.0F, op->norm.epsilon),
                  op->norm.gain);
        in = out;
    }
    float scalar = op->scalar ? *op->scalar : 1.0F;
    for (int32_t i = 0; i < width; i++) {
        out[i] = (residual[i] + in[i]) * scalar;
    }
}

static void unary_row(const cpu_run *run, int32_t row) {
    const frk_unary *op = &run->op->unary;
    run->device->isa->apply(cpu_view_row(run, &op->out, row), cpu_view_row(run, &op->in, row),
                            (size_t)op->out.width, op->function, op->parameter);
}

static void binary_row(const cpu_run *run, int32_t row) {
    const frk_binary op = run->op->binary;
    const float *left = cpu_view_row(run, &op.left, row);
    const float *right = cpu_view_row(run, &op.right, row);
    float *out = cpu_view_row(run, &op.out, row);
    size_t left_step = op.left.width > 1;
    size_t right_step = op.right.width > 1;
    for (size_t i = 0; i < (size_t)op.out.width; i++) {
        out[i] = frk_apply_binary(op.function, left[i * left_step], right[i * right_step]);
    }
}

static void reduce_row(const cpu_run *run, int32_t row) {
    const frk_reduce *op = &run->op->reduce;
    const float *in = cpu_view_row(run, &op->in, row);
    float *out = cpu_view_row(run, &op->out, row);
    int32_t size = op->in.width / op->out.width;
    for (int32_t i = 0; i < op->out.width; i++, in += size) {
        if (op->function == FR_REDUCE_MAX) {
            out[i] = run->device->isa->maximum(in, (size_t)size);
        } else {
            float total = total_of(in, size, 0.0F, false);
            out[i] = op->function == FR_REDUCE_MEAN ? total / (float)size : total;
        }
    }
}

static void pool_row(const cpu_run *run, int32_t row) {
    const frk_pool *op = &run->op->pool;
    int32_t origin = run->rows[row].source - run->rows[row].position;
    int32_t end = run->rows[row].position + 1;
    int32_t first = run->step->pool_starts ? run->step->pool_starts[row] : 0;
    int32_t width = op->out.width;
    float *out = cpu_view_row(run, &op->out, row);
    if (op->function == FR_POOL_FIRST) {
        const float *in = cpu_view_row(run, &op->in, origin + (first < end ? first : 0));
        memcpy(out, in, (size_t)width * sizeof *out);
        return;
    }
    bool takes_maximum = op->function == FR_POOL_MAX;
    for (int32_t i = 0; i < width; i++) {
        out[i] = takes_maximum ? -INFINITY : 0.0F;
    }
    for (int32_t position = first; position < end; position++) {
        const float *in = cpu_view_row(run, &op->in, origin + position);
        float weight = op->function == FR_POOL_WEIGHTED_MEAN ? (float)(position + 1) : 1.0F;
        for (int32_t i = 0; i < width; i++) {
            float larger = in[i] > out[i] || isnan(in[i]) ? in[i] : out[i];
            out[i] = takes_maximum ? larger : out[i] + weight * in[i];
        }
    }
    if (!takes_maximum) {
        cpu_scale(run, out, out, width, 1.0F / frk_pool_divisor(op->function, first, end), NULL);
    }
}

typedef struct rowwise_job {
    const cpu_run *run;
    void (*compute_row)(const cpu_run *run, int32_t row);
    int32_t width;
} rowwise_job;

static rowwise_job job_for(const cpu_run *run) {
    const frk_op *op = run->op;
    switch (op->kind) {
    case FRK_OP_EMBED:
        return (rowwise_job){run, embed_row, op->embed.out.width};
    case FRK_OP_STATE:
        return (rowwise_job){run, state_row, op->state.out.width};
    case FRK_OP_NORMALISE:
        return (rowwise_job){run, normalise_row, op->normalise.in.width};
    case FRK_OP_ADD_NORM:
        return (rowwise_job){run, add_norm_row, op->add_norm.out.width};
    case FRK_OP_ROUTE:
        return (rowwise_job){run, cpu_route_row, op->route.scores.width * op->route.out.width};
    case FRK_OP_POOL:
        return (rowwise_job){run, pool_row, op->pool.out.width};
    case FRK_OP_UNARY:
        return (rowwise_job){run, unary_row, op->unary.in.width};
    case FRK_OP_BINARY:
        return (rowwise_job){run, binary_row, op->binary.out.width};
    default:
        return (rowwise_job){run, reduce_row, op->reduce.in.width};
    }
}

static void compute_rows(const void *context, cpu_share *share) {
    const rowwise_job *job = context;
    do {
        for (size_t row = share->first; row < share->end; row++) {
            job->compute_row(job->run, (int32_t)row);
        }
    } while (cpu_share_next(share));
}

void cpu_rowwise(const cpu_run *run) {
    rowwise_job job = job_for(run);
    cpu_pool_run(run->device->pool, compute_rows, &job, (size_t)run->row_count,
                 cpu_grain((size_t)job.width));
}
