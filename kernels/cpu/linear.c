/* The fused linear operation. A worker takes a block of rows and a panel of outputs, normalises the
 * inputs into its own scratch, multiplies, and runs the epilogue: no worker waits for another. */
#include "staging.h"

enum {
    BLOCK_MULTIPLE = 3, /* the rows of a tile */
    PANEL_OUTPUTS = 512,
};

/* An item of the job is one strip of outputs, in one block of rows. */
typedef struct linear_job {
    const cpu_run *run;
    const frk_linear *linear;
    const float *rope_tables[FRK_MAX_SEGMENTS];
    int32_t strips[FRK_MAX_SEGMENTS]; /* of each segment; none for the second of a gated pair */
    int32_t strips_per_block;
    int32_t strip_outputs;
    int32_t block_rows;
    bool has_deltas;
} linear_job;

/* What a worker has in its scratch. */
typedef struct work_area {
    cpu_staging staged;
    cpu_rows sums[2];
} work_area;

typedef struct panel {
    int32_t segment;
    int32_t first;
    int32_t outputs;
} panel;

static int32_t strip_outputs(const frk_linear *linear) {
    return linear->epilogue == FRK_HEADS ? linear->segments[0].heads.head_size : CPU_LINE_FLOATS;
}

static size_t sums_stride(const frk_linear *linear) {
    return cpu_whole_lines(cpu_max(PANEL_OUTPUTS, strip_outputs(linear))) + CPU_LINE_FLOATS;
}

size_t cpu_linear_scratch(const cpu_isa *isa, const frk_linear *linear) {
    return cpu_staging_floats(isa, linear->in.width) + sums_stride(linear) * CPU_BLOCK_ROWS * 2;
}

static void enter_block(const linear_job *job, work_area *work, int32_t first_row) {
    cpu_stage_rows(&work->staged, first_row,
                   cpu_min(job->block_rows, job->run->row_count - first_row));
}

static void add_bias(float *sums, const frk_segment *segment, panel part) {
    if (!segment->bias) {
        return;
    }
    const float *bias = segment->bias + part.first;
    for (int32_t i = 0; i < part.outputs; i++) {
        sums[i] += bias[i];
    }
}

static void finish_row(const linear_job *job, const work_area *work, panel part, int32_t r) {
    const cpu_run *run = job->run;
    const frk_linear *linear = job->linear;
    const frk_segment *segment = &linear->segments[part.segment];
    int32_t row = work->staged.first_row + r;
    float *sums = cpu_row(work->sums[0], r);
    add_bias(sums, segment, part);
    if (linear->epilogue == FRK_HEADS) {
        for (int32_t i = 0; i < part.outputs; i += job->strip_outputs) {
            cpu_finish_head(run, &segment->heads, job->rope_tables[part.segment], &segment->out,
                            row, (part.first + i) / job->strip_outputs, sums + i);
        }
        return;
    }
    float *out = cpu_view_row(run, &segment->out, row) + part.first;
    if (linear->epilogue == FRK_RESIDUAL) {
        const float *residual = cpu_view_row(run, &linear->residual, row) + part.first;
        for (int32_t i = 0; i < part.outputs; i++) {
            out[i] = residual[i] + linear->scale * sums[i];
        }
        return;
    }
    run->device->isa->apply(out, sums, (size_t)part.outputs, linear->activation, 0.0F);
    if (linear->epilogue == FRK_GATED) {
        float *gated = cpu_row(work->sums[1], r);
        add_bias(gated, segment + 1, part);
        cpu_scale(out, out, part.outputs, 1.0F, gated);
    }
}

/* The panel that starts at a strip of a block, has at most `limit` strips, and is in one segment.
 */
static panel find_panel(const linear_job *job, int32_t strip, size_t limit) {
    int32_t segment = 0;
    for (; strip >= job->strips[segment]; segment++) {
        strip -= job->strips[segment];
    }
    int32_t left = job->strips[segment] - strip;
    int32_t strips = cpu_even_part(limit < (size_t)left ? (int32_t)limit : left,
                                   cpu_max(PANEL_OUTPUTS / job->strip_outputs, 1), 1);
    int32_t first = strip * job->strip_outputs;
    int32_t outputs = job->linear->segments[segment].weight.rows;
    return (panel){segment, first, cpu_min(strips * job->strip_outputs, outputs - first)};
}

static work_area work_area_of(const linear_job *job, const cpu_share *share) {
    const frk_device *device = job->run->device;
    float *scratch = cpu_scratch(device, share);
    float *sums = scratch + cpu_staging_floats(device->isa, job->linear->in.width);
    size_t stride = sums_stride(job->linear);
    return (work_area){
        .staged = {job->run, job->linear, scratch, .first_row = -1},
        .sums = {{sums, stride}, {sums + CPU_BLOCK_ROWS * stride, stride}},
    };
}

/* Returns how many strips it took. */
static size_t compute_panel(const linear_job *job, work_area *work, size_t strip, size_t limit) {
    panel part = find_panel(job, (int32_t)strip, limit);
    cpu_staging *staged = &work->staged;
    int32_t segments = job->linear->epilogue == FRK_GATED ? 2 : 1;
    cpu_multiply_staged(staged, job->linear->segments + part.segment, segments, part.first,
                        part.outputs, work->sums);
    for (int32_t i = 0; job->has_deltas && i < segments; i++) {
        cpu_add_deltas(job->run, part.segment + i, staged->first_row, staged->rows, part.first,
                       part.outputs, work->sums[i]);
    }
    for (int32_t r = 0; r < staged->rows; r++) {
        finish_row(job, work, part, r);
    }
    return (size_t)cpu_divide_up(part.outputs, job->strip_outputs);
}

static void compute_strips(const void *context, cpu_share *share) {
    const linear_job *job = context;
    work_area work = work_area_of(job, share);
    size_t per_block = (size_t)job->strips_per_block;
    do {
        for (size_t item = share->first; item < share->end;) {
            int32_t first_row = (int32_t)(item / per_block) * job->block_rows;
            if (work.staged.first_row != first_row) {
                enter_block(job, &work, first_row);
            }
            item += compute_panel(job, &work, item % per_block, share->end - item);
        }
    } while (cpu_share_next(share));
}

static linear_job plan_job(const cpu_run *run, const frk_linear *linear) {
    linear_job job = {
        .run = run,
        .linear = linear,
        .strip_outputs = strip_outputs(linear),
        .block_rows =
            cpu_min(cpu_even_part(run->row_count, CPU_BLOCK_ROWS, BLOCK_MULTIPLE), run->row_count),
    };
    for (int32_t i = 0; i < (linear->epilogue == FRK_HEADS ? linear->segment_count : 1); i++) {
        job.strips[i] = cpu_divide_up(linear->segments[i].weight.rows, job.strip_outputs);
        job.strips_per_block += job.strips[i];
        if (linear->epilogue == FRK_HEADS) {
            job.rope_tables[i] = cpu_rope_table_for(run, &linear->segments[i].heads.rope);
        }
    }
    return job;
}

static size_t strip_grain(const linear_job *job) {
    return cpu_grain((size_t)job->strip_outputs * (size_t)job->linear->in.width);
}

void cpu_linear(const cpu_run *run) {
    linear_job job = plan_job(run, &run->op->linear);
    job.has_deltas = cpu_reduce_deltas(run);
    size_t blocks = (size_t)cpu_divide_up(run->row_count, job.block_rows);
    cpu_pool_run(run->device->pool, compute_strips, &job, blocks * (size_t)job.strips_per_block,
                 strip_grain(&job));
}

typedef struct batch_job {
    cpu_block_finder *find;
    const void *context;
    size_t strips_per_block;
} batch_job;

static void compute_batch_strips(const void *context, cpu_share *share) {
    const batch_job *batch = context;
    size_t entered = 0;
    cpu_block block;
    linear_job job = {0};
    work_area work = {0};
    do {
        for (size_t item = share->first; item < share->end;) {
            if (!job.run || entered != item / batch->strips_per_block) {
                entered = item / batch->strips_per_block;
                block = batch->find(batch->context, entered);
                job = plan_job(&block.run, &block.linear);
                work = work_area_of(&job, share);
                enter_block(&job, &work, 0);
            }
            size_t strip = item % batch->strips_per_block;
            item += strip < (size_t)job.strips_per_block
                        ? compute_panel(&job, &work, strip, share->end - item)
                        : 1;
        }
    } while (cpu_share_next(share));
}

void cpu_linear_batch(cpu_block_finder *find, const void *context, size_t blocks, int32_t widest) {
    if (blocks > 0) {
        cpu_block first = find(context, 0);
        linear_job job = plan_job(&first.run, &first.linear);
        batch_job batch = {find, context, (size_t)cpu_divide_up(widest, job.strip_outputs)};
        cpu_pool_run(first.run.device->pool, compute_batch_strips, &batch,
                     blocks * batch.strips_per_block, strip_grain(&job));
    }
}
