#include "kernel_adapters.h"

#include <stdlib.h>

enum { MAX_SITES = 1 + RIG_MAX_OPS * FRK_MAX_SEGMENTS, MATRIX_ALIGNMENT = 64 };

adapter_shape usual_adapter(int32_t rank) {
    return (adapter_shape){.rank = rank, .down_type = FR_BFLOAT16, .up_type = FR_BFLOAT16};
}

void give_sites(kernel_rig *rig) {
    int32_t site = 1;
    for (frk_op *op = rig->ops; op < rig->ops + rig->program.op_count; op++) {
        for (int32_t s = 0; op->kind == FRK_OP_LINEAR && s < op->linear.segment_count; s++) {
            op->linear.segments[s].site = site++;
        }
        if (op->kind == FRK_OP_CROSS && op->cross.site != 0) {
            op->cross.site = site++;
        }
    }
}

/* Fills the shapes of the sites' matrices. */
static void list_sites(const kernel_rig *rig, frk_matrix *sites) {
    for (const frk_op *op = rig->ops; op < rig->ops + rig->program.op_count; op++) {
        for (int32_t s = 0; op->kind == FRK_OP_LINEAR && s < op->linear.segment_count; s++) {
            sites[op->linear.segments[s].site] = op->linear.segments[s].weight;
        }
        if (op->kind == FRK_OP_CROSS) {
            sites[op->cross.site] =
                (frk_matrix){NULL, op->cross.value.width, op->cross.value.width};
        }
    }
}

static size_t room_for(int32_t rows, int32_t stride) {
    return frk_round_up((size_t)rows * (size_t)stride * sizeof(float) + MATRIX_ALIGNMENT,
                        MATRIX_ALIGNMENT);
}

static const void *take_matrix(kernel_rig *rig, char **next, frk_matrix shape, int32_t stride,
                               bool misaligned) {
    size_t size = frk_type_size(shape.type);
    char *data = *next + (misaligned ? size : 0);
    for (size_t row = 0; row < (size_t)shape.rows; row++) {
        rig_fill(rig, data + row * (size_t)stride * size, shape.type, (size_t)shape.columns,
                 sqrtf(3.0F / (float)shape.columns));
    }
    *next += room_for(shape.rows, stride);
    return data;
}

/* Site 0 gets a delta too, which no operation may take. */
const frk_delta *make_adapter(kernel_rig *rig, adapter_shape shape) {
    frk_matrix sites[MAX_SITES] = {{NULL, 1, 1}};
    list_sites(rig, sites);
    int32_t stride = shape.rank + shape.gap;
    size_t table_bytes = frk_round_up(MAX_SITES * sizeof(frk_delta), MATRIX_ALIGNMENT);
    size_t bytes = table_bytes;
    for (int32_t i = 0; i < MAX_SITES; i++) {
        bytes += room_for(shape.rank, sites[i].columns) + room_for(sites[i].rows, stride);
    }
    rig->misaligned = false;
    void *table = rig_allocate(rig, bytes);
    frk_delta *deltas = memset(rig_host(rig, table), 0, table_bytes);
    char *next = (char *)table + table_bytes;
    for (int32_t i = 0; i < MAX_SITES && sites[i].rows > 0; i++) {
        if (i > 0 && shape.skipped > 0 && i % shape.skipped == 0) {
            continue;
        }
        frk_matrix down = {NULL, shape.rank, sites[i].columns, shape.down_type};
        frk_matrix up = {NULL, sites[i].rows, shape.rank, shape.up_type};
        deltas[i] = (frk_delta){NULL,
                                NULL,
                                shape.rank,
                                stride,
                                shape.down_type,
                                shape.up_type,
                                0.6F + 0.2F * rig_random(rig)};
        deltas[i].down = take_matrix(rig, &next, down, down.columns, shape.down_misaligned);
        deltas[i].up = take_matrix(rig, &next, up, stride, shape.up_misaligned);
    }
    return table;
}

void record_logits(kernel_rig *rig, const rig_chunk *chunks, logit_record *record) {
    const frk_program *program = &rig->program;
    size_t bytes = program->logits.stride;
    if (!record->seen) {
        size_t entries = 2 * (size_t)program->max_sequences * (size_t)program->max_context;
        record->logits = rig_zeroes(entries, bytes);
        record->seen = rig_zeroes(entries, sizeof(bool));
    }
    int32_t count = rig->step.row_counts[FRK_OUTPUT_ROWS];
    void *found = rig_zeroes((size_t)count, bytes);
    rig_read(rig, &program->logits, count, found);
    for (int32_t r = 0; r < count; r++) {
        const frk_row *row = &rig->rows[FRK_OUTPUT_ROWS][r];
        int32_t id = chunks[row->sequence].id;
        size_t entry =
            2 * ((size_t)id * (size_t)program->max_context + (size_t)row->position) + row->shadow;
        const char *logits = (const char *)found + (size_t)r * bytes;
        if (record->seen[entry] && memcmp(record->logits + entry * bytes, logits, bytes) != 0) {
            fail_msg("%s: other bits for sequence %d at position %d, in %srow %d of %d%s",
                     rig->label, id, row->position, row->shadow ? "shadow " : "", r, count,
                     rig->replayed ? ", from a graph" : "");
        }
        record->compared += record->seen[entry];
        record->seen[entry] = true;
        memcpy(record->logits + entry * bytes, logits, bytes);
    }
    free(found);
}

void close_record(logit_record *record, int32_t compared) {
    free(record->logits);
    free(record->seen);
    assert_int_equal(record->compared, compared);
}
