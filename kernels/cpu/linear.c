/* The fused linear operation. A task takes a block of staged rows and a panel of outputs,
 * multiplies, and runs the epilogue. Many rows are staged once, by all the workers. A few are
 * staged by each worker for itself, so that none waits for another. */
#include "staging.h"

enum {
    BLOCK_MULTIPLE = 3, /* the rows of a tile */
    PANEL_OUTPUTS = 512,
    FEW_ROWS = 3,
    PASS_ROWS = 6 * CPU_TALL_BLOCK_ROWS, /* that are staged together */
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
    /* A block is staged once for each of the segments' formats. */
    frk_format formats[FRK_MAX_SEGMENTS];
    int32_t format_count;
    int32_t format_index[FRK_MAX_SEGMENTS];
    /* The pass in progress. */
    int32_t first_row;
    int32_t blocks;
    float *factors; /* these two are shared by the workers, or else NULL */
    float *shared;
} linear_job;

/* What a worker has in its scratch. */
typedef struct work_area {
    cpu_rows sums[2];
    float *own_rows;
    bool is_staged[FRK_MAX_SEGMENTS]; /* there, for each format */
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

/* A block of cpu_linear_batch has two formats at most. */
size_t cpu_linear_scratch(const frk_linear *linear) {
    return 2 * (sums_stride(linear) * CPU_TALL_BLOCK_ROWS +
                cpu_staged_floats(CPU_BLOCK_ROWS, linear->in.width));
}

size_t cpu_linear_space_bytes(const frk_linear *linear, int32_t rows) {
    size_t whole_blocks = frk_round_up((size_t)cpu_min(rows, PASS_ROWS), CPU_TALL_BLOCK_ROWS);
    size_t each = cpu_staged_floats((int32_t)whole_blocks, linear->in.width);
    return (PASS_ROWS + (size_t)linear->segment_count * each) * sizeof(float);
}

static int32_t piece_count(const linear_job *job) {
    return cpu_divide_up(job->linear->in.width, CPU_PIECE_COLUMNS);
}

static cpu_staged find_staged(const linear_job *job, float *room, int32_t block, int32_t format) {
    int32_t first_row = job->first_row + block * job->block_rows;
    size_t floats = cpu_staged_floats(job->block_rows, job->linear->in.width);
    return (cpu_staged){job->run,
                        job->linear,
                        job->formats[format],
                        first_row,
                        cpu_min(job->block_rows, job->run->row_count - first_row),
                        room + (size_t)(block * job->format_count + format) * floats};
}

static cpu_staged staged_for(const linear_job *job, work_area *work, int32_t block,
                             int32_t segment) {
    int32_t format = job->format_index[segment];
    cpu_staged staged = find_staged(job, job->shared ? job->shared : work->own_rows, block, format);
    if (!job->shared && !work->is_staged[format]) {
        float factors[CPU_BLOCK_ROWS];
        for (int32_t r = 0; r < staged.rows && job->linear->norm.size > 0; r++) {
            factors[r] = cpu_norm_factor(job->run, job->linear, r);
        }
        for (int32_t piece = 0; piece < piece_count(job); piece++) {
            cpu_stage_piece(&staged, factors, piece);
        }
        work->is_staged[format] = true;
    }
    return staged;
}

static void add_bias(const cpu_isa *isa, float *sums, const frk_segment *segment, panel part) {
    if (segment->bias) {
        isa->add(sums, sums, (size_t)part.outputs, 1.0F, segment->bias + part.first);
    }
}

/* Row r of the sums is for this row of the run. */
static void finish_row(const linear_job *job, const work_area *work, panel part, int32_t r,
                       int32_t row) {
    const cpu_run *run = job->run;
    const cpu_isa *isa = run->device->isa;
    const frk_linear *linear = job->linear;
    const frk_segment *segment = &linear->segments[part.segment];
    size_t outputs = (size_t)part.outputs;
    float *sums = cpu_row(work->sums[0], r);
    add_bias(isa, sums, segment, part);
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
        isa->add(out, residual, outputs, linear->scale, sums);
    } else if (linear->epilogue == FRK_GATED) {
        float *gated = cpu_row(work->sums[1], r);
        add_bias(isa, gated, segment + 1, part);
        isa->apply(sums, sums, outputs, linear->activation, 0.0F);
        cpu_scale(run, out, sums, part.outputs, 1.0F, gated);
    } else {
        isa->apply(out, sums, outputs, linear->activation, 0.0F);
    }
}

static int32_t panel_strips(const linear_job *job) {
    return cpu_max(PANEL_OUTPUTS / job->strip_outputs, 1);
}

/* The panel that starts at a strip of a block, has at most `limit` strips, and is in one segment.
 */
static panel find_panel(const linear_job *job, int32_t strip, size_t limit) {
    int32_t segment = 0;
    for (; strip >= job->strips[segment]; segment++) {
        strip -= job->strips[segment];
    }
    int32_t left = job->strips[segment] - strip;
    int32_t strips =
        cpu_even_part(limit < (size_t)left ? (int32_t)limit : left, panel_strips(job), 1);
    int32_t first = strip * job->strip_outputs;
    int32_t outputs = job->linear->segments[segment].weight.rows;
    return (panel){segment, first, cpu_min(strips * job->strip_outputs, outputs - first)};
}

static work_area work_area_of(const linear_job *job, const cpu_share *share) {
    float *scratch = cpu_scratch(job->run->device, share);
    size_t stride = sums_stride(job->linear);
    size_t floats = (size_t)job->block_rows * stride;
    return (work_area){{{scratch, stride}, {scratch + floats, stride}}, scratch + 2 * floats};
}

/* Returns how many strips it took. */
static size_t compute_panel(const linear_job *job, work_area *work, int32_t block, size_t strip,
                            size_t limit) {
    panel part = find_panel(job, (int32_t)strip, limit);
    int32_t segments = job->linear->epilogue == FRK_GATED ? 2 : 1;
    cpu_staged staged;
    for (int32_t i = 0; i < segments; i++) {
        int32_t segment = part.segment + i;
        staged = staged_for(job, work, block, segment);
        cpu_multiply_staged(&staged, &job->linear->segments[segment].weight, part.first,
                            part.outputs, work->sums[i]);
        if (job->has_deltas) {
            cpu_add_deltas(job->run, segment, staged.first_row, staged.rows, part.first,
                           part.outputs, work->sums[i]);
        }
    }
    for (int32_t r = 0; r < staged.rows; r++) {
        finish_row(job, work, part, r, staged.first_row + r);
    }
    return (size_t)cpu_divide_up(part.outputs, job->strip_outputs);
}

/* The items go through every block for one band of strips, and then for the next. So only the first
 * block has to fetch the weights from memory. */
static void compute_strips(const void *context, cpu_share *share) {
    const linear_job *job = context;
    work_area work = work_area_of(job, share);
    size_t blocks = (size_t)job->blocks;
    size_t strips = (size_t)job->strips_per_block;
    size_t widest =
        blocks > 1 ? (size_t)cpu_even_part(job->strips_per_block, panel_strips(job), 1) : strips;
    do {
        for (size_t item = share->first; item < share->end;) {
            size_t band = item / (widest * blocks) * widest;
            size_t width = strips - band < widest ? strips - band : widest;
            size_t place = item - band * blocks;
            size_t left = width - place % width;
            item += compute_panel(job, &work, (int32_t)(place / width), band + place % width,
                                  left < share->end - item ? left : share->end - item);
        }
    } while (cpu_share_next(share));
}

static void find_factors(const void *context, cpu_share *share) {
    const linear_job *job = context;
    do {
        for (size_t r = share->first; r < share->end; r++) {
            job->factors[r] = cpu_norm_factor(job->run, job->linear, job->first_row + (int32_t)r);
        }
    } while (cpu_share_next(share));
}

static void stage_pieces(const void *context, cpu_share *share) {
    const linear_job *job = context;
    size_t pieces = (size_t)piece_count(job);
    do {
        for (size_t item = share->first; item < share->end; item++) {
            size_t block = item / pieces;
            for (int32_t format = 0; format < job->format_count; format++) {
                cpu_staged staged = find_staged(job, job->shared, (int32_t)block, format);
                cpu_stage_piece(&staged, job->factors + block * (size_t)job->block_rows,
                                (int32_t)(item % pieces));
            }
        }
    } while (cpu_share_next(share));
}

static void stage_pass(linear_job *job) {
    const frk_device *device = job->run->device;
    job->factors = (float *)device->op_space;
    job->shared = job->factors + PASS_ROWS;
    if (job->linear->norm.size > 0) {
        int32_t rows = cpu_min(job->blocks * job->block_rows, job->run->row_count - job->first_row);
        cpu_pool_run(device->pool, find_factors, job, (size_t)rows,
                     cpu_grain((size_t)job->linear->in.width));
    }
    cpu_pool_run(device->pool, stage_pieces, job, (size_t)job->blocks * (size_t)piece_count(job),
                 1);
}

static int32_t index_format(linear_job *job, frk_format format) {
    for (int32_t i = 0; i < job->format_count; i++) {
        if (job->formats[i] == format) {
            return i;
        }
    }
    job->formats[job->format_count] = format;
    return job->format_count++;
}

static linear_job plan_job(const cpu_run *run, const frk_linear *linear) {
    linear_job job = {
        .run = run, .linear = linear, .strip_outputs = strip_outputs(linear), .blocks = 1};
    int32_t most_rows = CPU_TALL_BLOCK_ROWS;
    for (int32_t i = 0; i < linear->segment_count; i++) {
        const frk_segment *segment = &linear->segments[i];
        most_rows = cpu_min(most_rows, cpu_most_staged_rows(run->device, &segment->weight));
        job.format_index[i] = index_format(&job, segment->weight.type);
        if (i == 0 || linear->epilogue == FRK_HEADS) {
            job.strips[i] = cpu_divide_up(segment->weight.rows, job.strip_outputs);
            job.strips_per_block += job.strips[i];
        }
        if (linear->epilogue == FRK_HEADS) {
            job.rope_tables[i] = cpu_rope_table_for(run, &segment->heads.rope);
        }
    }
    job.block_rows =
        cpu_min(cpu_even_part(run->row_count, most_rows, BLOCK_MULTIPLE), run->row_count);
    return job;
}

static size_t strip_grain(const linear_job *job) {
    return cpu_grain((size_t)job->strip_outputs * (size_t)job->linear->in.width);
}

void cpu_linear(const cpu_run *run) {
    linear_job job = plan_job(run, &run->op->linear);
    job.has_deltas = cpu_reduce_deltas(run);
    int32_t left = cpu_divide_up(run->row_count, job.block_rows);
    for (; left > 0; left -= job.blocks, job.first_row += job.blocks * job.block_rows) {
        job.blocks = cpu_even_part(left, PASS_ROWS / job.block_rows, 1);
        if (run->row_count > FEW_ROWS) {
            stage_pass(&job);
        }
        cpu_pool_run(run->device->pool, compute_strips, &job,
                     (size_t)job.blocks * (size_t)job.strips_per_block, strip_grain(&job));
    }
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
            }
            size_t strip = item % batch->strips_per_block;
            item += strip < (size_t)job.strips_per_block
                        ? compute_panel(&job, &work, 0, strip, share->end - item)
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
