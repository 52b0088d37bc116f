#include "embedder/packer.h"

#include <ferrule/kit/error.h>
#include <stdlib.h>

static int32_t least(int32_t a, int32_t b) { return a < b ? a : b; }

static int32_t most_sequences(const fr_model *model) {
    return least(model->max_sequences, model->max_rows[FRK_OUTPUT_ROWS]);
}

/* A recurrent state is one block. */
static int32_t blocks_for(const frk_cache_group *group, int32_t tokens) {
    return group->state_floats ? 1 : (tokens + group->block_size - 1) / group->block_size;
}

/* Enough for the end of the longest text, and a step full of others. */
static fr_status allocate_cache(packer *self, fr_model *model, fr_error *error) {
    const graph *g = &model->graph;
    size_t groups = g->groups.count;
    int32_t *block_counts = calloc(2 * groups + 1, sizeof *block_counts);
    if (!block_counts) {
        return FR_FAIL_MEMORY(error);
    }
    int32_t *arenas = block_counts + groups;
    bool allocated = true;
    for (size_t i = 0; i < groups; i++) {
        const frk_cache_group *group = &g->groups.items[i].shape;
        int32_t carried = g->context > model->max_rows[FRK_ALL_ROWS] ? g->context : 0;
        arenas[i] = (int32_t)i;
        block_counts[i] =
            1 + blocks_for(group, carried + model->max_rows[FRK_ALL_ROWS]) + most_sequences(model);
        self->widths[i] = group->state_floats ? 2 : blocks_for(group, g->context);
        self->tables[i] =
            calloc((size_t)most_sequences(model) * (size_t)self->widths[i], sizeof(int32_t));
        allocated &= self->tables[i] != NULL;
    }
    fr_cache_layout layout = {FR_SIZED(fr_cache_layout), (int32_t)groups, block_counts, arenas};
    fr_status status =
        allocated ? fr_model_allocate_cache(model, &layout, error) : FR_FAIL_MEMORY(error);
    free(block_counts);
    return status;
}

fr_status packer_init(packer *self, fr_model *model, fr_error *error) {
    size_t sequences = (size_t)most_sequences(model);
    size_t groups = model->graph.groups.count;
    *self = (packer){
        .model = model,
        .tokens = calloc((size_t)model->max_rows[FRK_ALL_ROWS], sizeof(int32_t)),
        .starts = calloc(4 * sequences, sizeof(int32_t)),
        .tables = (int32_t **)calloc(groups + 1, sizeof(int32_t *)),
        .widths = calloc(groups + 1, sizeof(int32_t)),
        .blocks_used = calloc(groups + 1, sizeof(int32_t)),
    };
    if (!self->tokens || !self->starts || !self->tables || !self->widths || !self->blocks_used) {
        return FR_FAIL_MEMORY(error);
    }
    self->counts = self->starts + sequences;
    self->outputs = self->counts + sequences;
    self->pool_starts = self->outputs + sequences;
    self->batch = (fr_batch){
        FR_SIZED(fr_batch),           .tokens = self->tokens,
        .starts = self->starts,       .counts = self->counts,
        .outputs = self->outputs,     .block_tables = (const int32_t *const *)self->tables,
        .table_widths = self->widths, .pool_starts = self->pool_starts};
    return allocate_cache(self, model, error);
}

void packer_free(packer *self) {
    for (size_t i = 0; self->tables && i < self->model->graph.groups.count; i++) {
        free(self->tables[i]);
    }
    free(self->tokens);
    free(self->starts);
    free((void *)self->tables);
    free(self->widths);
    free(self->blocks_used);
}

void packer_clear(packer *self) {
    self->batch.sequence_count = self->row_count = 0;
    memset(self->blocks_used, 0, self->model->graph.groups.count * sizeof *self->blocks_used);
}

static void assign_blocks(packer *self, int32_t sequence, int32_t length) {
    for (size_t i = 0; i < self->model->graph.groups.count; i++) {
        const frk_cache_group *group = &self->model->graph.groups.items[i].shape;
        int32_t *row = self->tables[i] + (size_t)sequence * (size_t)self->widths[i];
        for (int32_t column = 0; column < blocks_for(group, length); column++) {
            row[column] = ++self->blocks_used[i];
        }
        if (group->state_floats) {
            row[1] = row[0]; /* the snapshot replaces the state */
        }
    }
}

int32_t packer_add(packer *self, const int32_t *tokens, int32_t count, int32_t start,
                   int32_t pool_start) {
    int32_t sequence = self->batch.sequence_count;
    int32_t taken = least(count - start, self->model->max_rows[FRK_ALL_ROWS] - self->row_count);
    bool ends = start + taken == count;
    if (sequence == most_sequences(self->model) || (sequence > 0 && !ends)) {
        return 0;
    }
    memcpy(self->tokens + self->row_count, tokens + start, (size_t)taken * sizeof *tokens);
    self->starts[sequence] = start;
    self->counts[sequence] = taken;
    self->outputs[sequence] = ends;
    self->pool_starts[sequence] = pool_start;
    assign_blocks(self, sequence, start + taken);
    self->row_count += taken;
    self->batch.sequence_count++;
    return taken;
}
