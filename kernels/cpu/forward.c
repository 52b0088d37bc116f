/* The layout of the workspace, and the pass over a program's operations. */
#include "device.h"

#include <ferrule/host/step.h>
#include <unistd.h>

/* Sizes in elements of four bytes, each a whole number of cache lines. */
typedef struct workspace_plan {
    size_t row_list; /* also for each slot's sampled tokens */
    size_t rope_table;
    size_t pieces;
    size_t reduced;
    size_t op_space;
    size_t runs; /* also for the targets */
    size_t scratch;
} workspace_plan;

static size_t scratch_for(const frk_program *program, const frk_op *op) {
    switch (op->kind) {
    case FRK_OP_LINEAR:
        return cpu_linear_scratch(&op->linear);
    case FRK_OP_ATTENTION:
        return cpu_attention_scratch(program, &program->groups[op->attention.cache.group]);
    case FRK_OP_EXPERTS:
        return cpu_experts_scratch(&op->experts);
    case FRK_OP_CROSS:
        return cpu_cross_scratch(&op->cross);
    case FRK_OP_HEADS:
        return cpu_whole_lines(op->heads.steps.head_size);
    case FRK_OP_LATENT_STORE:
    case FRK_OP_LATENT_ATTENTION:
        return cpu_latent_scratch(program, op);
    case FRK_OP_MAMBA2:
        return cpu_mamba2_scratch(&op->mamba2);
    case FRK_OP_BIDIRECTIONAL:
        return cpu_bidirectional_scratch(program, &op->bidirectional);
    default:
        return 0;
    }
}

static size_t space_bytes_for(const frk_program *program, const frk_op *op) {
    switch (op->kind) {
    case FRK_OP_LINEAR:
        return cpu_linear_space_bytes(&op->linear, program->max_rows[op->rows]);
    case FRK_OP_EXPERTS:
        return cpu_expert_space_bytes(&op->experts, program->max_rows[op->rows]);
    case FRK_OP_LATENT_ATTENTION:
        return cpu_latent_space_bytes(program, op);
    case FRK_OP_MAMBA2:
        return cpu_mamba2_space_bytes(&op->mamba2, program->max_rows[op->rows]);
    default:
        return 0;
    }
}

static int32_t rope_pairs_of(const frk_op *op) {
    if (op->kind == FRK_OP_LATENT_STORE) {
        return op->latent_store.rope.pairs; /* its attention has as many */
    }
    int32_t pairs = op->kind == FRK_OP_HEADS ? op->heads.steps.rope.pairs : 0;
    if (op->kind == FRK_OP_LINEAR && op->linear.epilogue == FRK_HEADS) {
        for (int32_t i = 0; i < op->linear.segment_count; i++) {
            pairs = cpu_max(pairs, op->linear.segments[i].heads.rope.pairs);
        }
    }
    return pairs;
}

static workspace_plan plan_workspace(const frk_device *device, const frk_program *program) {
    int32_t rows = cpu_max(program->max_rows[FRK_ALL_ROWS], program->max_rows[FRK_OUTPUT_ROWS]);
    workspace_plan plan = {
        .row_list = cpu_whole_lines(rows * FRK_MAX_SEGMENTS) + CPU_LINE_FLOATS,
        .pieces = cpu_attention_piece_floats(device),
        .reduced = (size_t)rows * CPU_REDUCED_FLOATS,
        .runs = cpu_whole_lines(rows) * sizeof(fr_run) / sizeof(float),
        .scratch = cpu_sample_scratch(program),
    };
    int32_t pairs = 0;
    for (int32_t i = 0; i < program->op_count; i++) {
        const frk_op *op = &program->ops[i];
        size_t scratch = scratch_for(program, op);
        plan.scratch = scratch > plan.scratch ? scratch : plan.scratch;
        pairs = cpu_max(pairs, rope_pairs_of(op));
        size_t space = frk_round_up(space_bytes_for(program, op), CPU_LINE_FLOATS * sizeof(float));
        plan.op_space =
            space / sizeof(float) > plan.op_space ? space / sizeof(float) : plan.op_space;
    }
    plan.rope_table = cpu_whole_lines(rows) * 2 * (size_t)pairs;
    return plan;
}

size_t cpu_workspace_bytes(frk_device *device, const frk_program *program) {
    workspace_plan plan = plan_workspace(device, program);
    return sizeof(float) *
           ((FRK_ALL_SLOTS + 1) * plan.row_list + CPU_ROPE_TABLES * plan.rope_table + plan.pieces +
            plan.reduced + plan.op_space + 2 * plan.runs + (size_t)device->threads * plan.scratch);
}

static void *take(char **next, size_t elements) {
    char *taken = *next;
    *next += elements * sizeof(float);
    return taken;
}

fr_status cpu_reset_workspace(frk_device *device, fr_error *error) {
    (void)error;
    for (int32_t slot = 0; slot < FRK_ALL_SLOTS; slot++) {
        for (int32_t row = 0; row < device->program->max_rows[FRK_OUTPUT_ROWS]; row++) {
            device->sampled[slot][row] = FR_NO_TOKEN;
        }
    }
    return FR_OK;
}

fr_status cpu_prepare(frk_device *device, const frk_program *program, void *workspace,
                      fr_error *error) {
    workspace_plan plan = plan_workspace(device, program);
    char *next = workspace;
    device->program = program;
    for (int32_t slot = 0; slot < FRK_ALL_SLOTS; slot++) {
        device->sampled[slot] = take(&next, plan.row_list);
    }
    device->row_list = take(&next, plan.row_list);
    for (int32_t i = 0; i < CPU_ROPE_TABLES; i++) {
        device->ropes[i].data = take(&next, plan.rope_table);
    }
    device->pieces = take(&next, plan.pieces);
    device->reduced = take(&next, plan.reduced);
    device->op_space = take(&next, plan.op_space);
    device->runs = take(&next, plan.runs);
    device->targets = (float **)take(&next, plan.runs);
    device->scratch = take(&next, (size_t)device->threads * plan.scratch);
    device->scratch_floats = plan.scratch;
    return cpu_reset_workspace(device, error);
}

static void touch_pages(const void *context, cpu_share *share) {
    const volatile char *bytes = context;
    size_t page = (size_t)sysconf(_SC_PAGESIZE);
    do {
        for (size_t at = share->first; at < share->end; at += page) {
            (void)bytes[at];
        }
    } while (cpu_share_next(share));
}

/* The first step would fault in the mapped weights. Experts wait until they are chosen. */
fr_status cpu_warm_up(frk_device *device, bool may_capture, fr_error *error) {
    (void)may_capture;
    (void)error;
    for (int32_t i = 0; i < device->program->op_count; i++) {
        const frk_op *op = &device->program->ops[i];
        for (int32_t s = 0; op->kind == FRK_OP_LINEAR && s < op->linear.segment_count; s++) {
            const frk_matrix *weight = &op->linear.segments[s].weight;
            size_t bytes = (size_t)weight->rows * frk_row_bytes(weight->type, weight->columns);
            cpu_pool_run(device->pool, touch_pages, weight->data, bytes, (size_t)1 << 20);
        }
    }
    return FR_OK;
}

static fr_status run_op(const cpu_run *run, fr_error *error) {
    switch (run->op->kind) {
    case FRK_OP_CALL:
        return cpu_call(run, error);
    case FRK_OP_LINEAR:
        cpu_linear(run);
        break;
    case FRK_OP_ATTENTION:
        cpu_attention(run);
        break;
    case FRK_OP_HEADS:
        cpu_heads(run);
        break;
    case FRK_OP_EXPERTS:
        cpu_experts(run);
        break;
    case FRK_OP_CROSS:
        cpu_cross(run);
        break;
    case FRK_OP_LATENT_STORE:
    case FRK_OP_LATENT_ATTENTION:
        cpu_latent(run);
        break;
    case FRK_OP_MAMBA2:
        cpu_mamba2(run);
        break;
    case FRK_OP_BIDIRECTIONAL:
        cpu_bidirectional(run);
        break;
    default:
        cpu_rowwise(run);
    }
    return FR_OK;
}

fr_status cpu_forward(frk_device *device, const frk_step *step, bool *replayed_graph,
                      fr_error *error) {
    *replayed_graph = false;
    for (int32_t i = 0; i < CPU_ROPE_TABLES; i++) {
        device->ropes[i].last_use = 0;
    }
    fenv_t hosts = cpu_use_default_arithmetic();
    fr_status status = FR_OK;
    frk_pass pass = frk_pass_in(device->program, step->slot);
    for (int32_t i = pass.first_op; i < pass.end_op && status == FR_OK; i++) {
        const frk_op *op = &device->program->ops[i];
        cpu_run run = {device, step, op, step->rows[op->rows], step->row_counts[op->rows]};
        status = run.row_count > 0 ? run_op(&run, error) : FR_OK;
    }
    fesetenv(&hosts);
    if (step->results) {
        memcpy(step->results, frk_view_data(&pass.logits, step->slot),
               (size_t)step->row_counts[FRK_OUTPUT_ROWS] * pass.logits.stride);
    }
    return status;
}
