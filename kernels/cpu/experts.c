/* A mixture of experts. Each choice of each row gets a place, in order of expert, so that an
 * expert's rows can go through the linear kernels together. */
#include "device.h"

/* Bounds the workspace. With so many rows, arithmetic sets the pace and not reading the weights. */
enum { MAX_PART_ROWS = 1024 };

/* Adjacent places of one expert. */
typedef struct expert_block {
    int32_t expert;
    int32_t first;
    int32_t count;
} expert_block;

typedef struct expert_space {
    int32_t *places;  /* for each choice of each row; -1 if it names no expert */
    frk_row *sources; /* for each place, its row of the input */
    expert_block *blocks;
    frk_view hidden; /* these two have a row for each place */
    frk_view results;
} expert_space;

typedef struct experts_job {
    const cpu_run *run;
    const frk_experts *op;
    int32_t chosen;
    int32_t first_row;
    int32_t rows;
    expert_space space;
} experts_job;

/* Rounded up, so that every array starts on a cache line. */
static size_t most_places(const frk_experts *op, int32_t rows) {
    return cpu_whole_lines(cpu_min(rows, MAX_PART_ROWS) * (op->routing.width / 2));
}

static size_t row_bytes(int32_t width) { return cpu_whole_lines(width) * sizeof(float); }

size_t cpu_expert_space_bytes(const frk_experts *experts, int32_t rows) {
    return most_places(experts, rows) *
           (sizeof(int32_t) + sizeof(frk_row) + sizeof(expert_block) +
            row_bytes(experts->up.first.rows) + row_bytes(experts->out.width));
}

static void *take(char **next, size_t bytes) {
    *next += bytes;
    return *next - bytes;
}

static frk_view take_rows(char **next, size_t rows, int32_t width) {
    return (frk_view){take(next, rows * row_bytes(width)), 0, row_bytes(width), width, FR_FLOAT32};
}

static expert_space lay_out(const frk_experts *op, int32_t rows, char *next) {
    size_t places = most_places(op, rows);
    expert_space space;
    space.places = take(&next, places * sizeof *space.places);
    space.sources = take(&next, places * sizeof *space.sources);
    space.blocks = take(&next, places * sizeof *space.blocks);
    space.hidden = take_rows(&next, places, op->up.first.rows);
    space.results = take_rows(&next, places, op->out.width);
    return space;
}

size_t cpu_experts_scratch(const frk_experts *experts) {
    frk_linear widest = {.in.width = cpu_max(experts->in.width, experts->up.first.rows)};
    return cpu_linear_scratch(&widest);
}

/* Cuts each expert's places into equal blocks, and turns its count into its first place. */
static size_t make_blocks(const experts_job *job, int32_t *counts) {
    size_t blocks = 0;
    int32_t place = 0;
    for (int32_t expert = 0; expert < job->op->count; expert++) {
        int32_t left = counts[expert];
        counts[expert] = place;
        while (left > 0) {
            int32_t count = cpu_divide_up(left, cpu_divide_up(left, CPU_BLOCK_ROWS));
            job->space.blocks[blocks++] = (expert_block){expert, place, count};
            place += count;
            left -= count;
        }
    }
    return blocks;
}

/* Returns the number of blocks. */
static size_t sort_by_expert(const experts_job *job) {
    int32_t next[FRK_MAX_EXPERTS] = {0};
    int32_t *places = job->space.places;
    int32_t choices = job->rows * job->chosen;
    for (int32_t i = 0; i < choices; i++) {
        int32_t row = job->first_row + i / job->chosen;
        const float *ids = cpu_view_row(job->run, &job->op->routing, row);
        places[i] = frk_expert_named(ids[i % job->chosen], job->op->count);
        if (places[i] >= 0) {
            next[places[i]]++;
        }
    }
    size_t blocks = make_blocks(job, next);
    for (int32_t i = 0; i < choices; i++) {
        if (places[i] >= 0) {
            int32_t row = job->first_row + i / job->chosen;
            places[i] = next[places[i]]++;
            job->space.sources[places[i]] =
                (frk_row){.source = job->op->in.gathered ? job->run->rows[row].source : row};
        }
    }
    return blocks;
}

static frk_view from_place(frk_view view, int32_t place) {
    view.data += (size_t)place * view.stride;
    return view;
}

static cpu_run run_of(const experts_job *job, expert_block block) {
    cpu_run run = *job->run;
    run.rows = job->space.sources + block.first;
    run.row_count = block.count;
    return run;
}

static cpu_block find_up_block(const void *context, size_t index) {
    const experts_job *job = context;
    const frk_experts *op = job->op;
    expert_block block = job->space.blocks[index];
    frk_linear linear = {.in = op->in, .norm = op->norm, .activation = op->activation};
    linear.in.gathered = true;
    if (op->gate.first.data) {
        linear.epilogue = FRK_GATED;
        linear.segments[linear.segment_count++].weight = frk_expert_matrix(&op->gate, block.expert);
    }
    linear.segments[linear.segment_count++].weight = frk_expert_matrix(&op->up, block.expert);
    linear.segments[0].out = from_place(job->space.hidden, block.first);
    return (cpu_block){run_of(job, block), linear};
}

static cpu_block find_down_block(const void *context, size_t index) {
    const experts_job *job = context;
    expert_block block = job->space.blocks[index];
    frk_linear linear = {.in = from_place(job->space.hidden, block.first),
                         .activation = FR_IDENTITY,
                         .segment_count = 1};
    linear.segments[0].weight = frk_expert_matrix(&job->op->down, block.expert);
    linear.segments[0].out = from_place(job->space.results, block.first);
    return (cpu_block){run_of(job, block), linear};
}

static void mix_row(const experts_job *job, int32_t index) {
    int32_t row = job->first_row + index;
    int32_t width = job->op->out.width;
    const int32_t *places = job->space.places + (size_t)index * (size_t)job->chosen;
    const float *weights = cpu_view_row(job->run, &job->op->routing, row) + job->chosen;
    float *out = cpu_view_row(job->run, &job->op->out, row);
    memset(out, 0, (size_t)width * sizeof *out);
    for (int32_t c = 0; c < job->chosen; c++) {
        if (places[c] < 0) {
            cpu_scale(job->run, out, out, width, NAN, NULL);
            return;
        }
        const float *result = cpu_view_row(job->run, &job->space.results, places[c]);
        float weight = weights[c];
        for (int32_t i = 0; i < width; i++) {
            out[i] += weight * result[i];
        }
    }
    if (job->op->residual.width) {
        const float *residual = cpu_view_row(job->run, &job->op->residual, row);
        for (int32_t i = 0; i < width; i++) {
            out[i] = residual[i] + job->op->scale * out[i];
        }
    }
}

static void mix_rows(const void *context, cpu_share *share) {
    do {
        for (size_t index = share->first; index < share->end; index++) {
            mix_row(context, (int32_t)index);
        }
    } while (cpu_share_next(share));
}

void cpu_experts(const cpu_run *run) {
    const frk_experts *op = &run->op->experts;
    experts_job job = {run, op, op->routing.width / 2};
    job.space = lay_out(op, run->row_count, run->device->op_space);
    for (; job.first_row < run->row_count; job.first_row += job.rows) {
        job.rows = cpu_min(run->row_count - job.first_row, MAX_PART_ROWS);
        size_t blocks = sort_by_expert(&job);
        cpu_linear_batch(find_up_block, &job, blocks, op->up.first.rows);
        cpu_linear_batch(find_down_block, &job, blocks, op->out.width);
        cpu_pool_run(run->device->pool, mix_rows, &job, (size_t)job.rows,
                     cpu_grain((size_t)job.chosen * (size_t)op->out.width));
    }
}
