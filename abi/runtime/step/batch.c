/* Checking a host's batch, and laying it out as rows and block lists. */
#include "step/model.h"
#include "support/boundary.h"

static fr_status check_sequence(const fr_model *model, int32_t sequence, int32_t start,
                                int32_t count, int32_t outputs, fr_error *error) {
    if (start < 0 || count < 1 || outputs < 0 || outputs > count) {
        return FR_FAIL(error, FR_INVALID_ARGUMENT,
                       "sequence %d has start %d, %d tokens and %d outputs", sequence, start, count,
                       outputs);
    }
    if (count > model->graph.context - start) {
        return FR_FAIL(error, FR_INVALID_ARGUMENT,
                       "sequence %d runs to %lld tokens, over the context of %d", sequence,
                       (long long)start + count, model->graph.context);
    }
    if (model->graph.whole_sequences && (start != 0 || outputs != 1)) {
        return FR_FAIL(error, FR_INVALID_ARGUMENT,
                       "sequence %d has start %d and %d outputs, but this model takes each "
                       "sequence whole: from 0, with one output",
                       sequence, start, outputs);
    }
    return FR_OK;
}

/* Appends the last `count` rows of a sequence that ends before `end`. */
static fr_status add_rows(const fr_model *model, frk_row *const *rows, frk_step *out,
                          frk_row_set set, frk_row end, int32_t count, fr_error *error) {
    int32_t limit = model->max_rows[set];
    if (count > limit - out->row_counts[set]) {
        return FR_FAIL(error, FR_INVALID_ARGUMENT, "the batch is over %s, which is %d",
                       set == FRK_ALL_ROWS ? "max_batch_tokens" : "max_outputs", limit);
    }
    for (int32_t back = count; back > 0; back--) {
        rows[set][out->row_counts[set]++] =
            (frk_row){end.sequence, end.position - back, end.source - back};
    }
    return FR_OK;
}

static fr_status lay_out_rows(const fr_model *model, frk_row *const *rows, const fr_batch *batch,
                              frk_step *out, fr_error *error) {
    for (int32_t s = 0; s < batch->sequence_count; s++) {
        int32_t count = batch->counts[s];
        int32_t outputs = batch->outputs ? batch->outputs[s] : 1;
        FR_TRY(check_sequence(model, s, batch->starts[s], count, outputs, error));
        if (batch->pool_starts && batch->pool_starts[s] < 0) {
            return FR_FAIL(error, FR_INVALID_ARGUMENT, "sequence %d has the pool start %d", s,
                           batch->pool_starts[s]);
        }
        frk_row end = {s, batch->starts[s] + count, out->row_counts[FRK_ALL_ROWS] + count};
        FR_TRY(add_rows(model, rows, out, FRK_ALL_ROWS, end, count, error));
        FR_TRY(add_rows(model, rows, out, FRK_OUTPUT_ROWS, end, outputs, error));
    }
    return FR_OK;
}

fr_status model_check_token(const fr_model *model, int32_t token, fr_error *error) {
    if (token < 0 || token >= model->vocabulary) {
        return FR_FAIL(error, FR_INVALID_ARGUMENT,
                       "token id %d is out of range: the vocabulary has %d", token,
                       model->vocabulary);
    }
    return FR_OK;
}

fr_status fr_model_check_prompt(const fr_model *model, const int32_t *tokens, int32_t count,
                                fr_error *error) {
    REQUIRE_ARGUMENT(model, error);
    REQUIRE_ARGUMENT(tokens, error);
    for (int32_t i = 0; i < count; i++) {
        FR_TRY(model_check_token(model, tokens[i], error));
        const char *reason = graph_token_refusal(&model->graph, tokens[i]);
        if (reason) {
            return FR_FAIL(error, FR_UNSUPPORTED, "the prompt has token id %d at position %d: %s",
                           tokens[i], i, reason);
        }
    }
    return FR_OK;
}

fr_status batch_check_tokens(const fr_model *model, const frk_step *laid_out, fr_error *error) {
    const fr_step *previous = &model->steps[model->last_slot];
    int32_t sampled_rows = previous->sampled ? previous->row_counts[FRK_OUTPUT_ROWS] : 0;
    for (int32_t i = 0; i < laid_out->row_counts[FRK_ALL_ROWS]; i++) {
        int32_t token = laid_out->tokens[i];
        if (token >= FR_NO_TOKEN) {
            FR_TRY(model_check_token(model, token, error));
        }
        if (token <= FR_PREVIOUS_TOKEN(sampled_rows)) {
            return FR_FAIL(error, FR_INVALID_ARGUMENT,
                           "token id %d is out of range: the previous step sampled %d rows", token,
                           sampled_rows);
        }
    }
    return FR_OK;
}

fr_status batch_table_row(const fr_batch *batch, int32_t group, int32_t sequence, int32_t columns,
                          const int32_t **row, fr_error *error) {
    int32_t index = batch->table_rows ? batch->table_rows[sequence] : sequence;
    int32_t width = batch->block_tables[group] ? batch->table_widths[group] : 0;
    if (index < 0 || columns > width) {
        return FR_FAIL(
            error, FR_INVALID_ARGUMENT,
            "sequence %d needs %d columns in row %d of group %d's block table, which has %d",
            sequence, columns, index, group, width);
    }
    *row = batch->block_tables[group] + (size_t)index * (size_t)width;
    return FR_OK;
}

fr_status batch_append_block(fr_model *model, int32_t block, frk_step *out, fr_error *error) {
    model_cache *cache = &model->cache;
    if (out->block_count == cache->program.max_blocks) {
        return FR_FAIL(error, FR_INVALID_ARGUMENT, "the batch uses more than %zu blocks",
                       cache->program.max_blocks);
    }
    cache->blocks[out->block_count++] = block;
    return FR_OK;
}

fr_status batch_add_block(fr_model *model, int32_t group, int32_t sequence, const int32_t *row,
                          int32_t column, frk_step *out, fr_error *error) {
    model_cache *cache = &model->cache;
    int32_t limit = cache->arenas[cache->group_arenas[group]].block_count;
    if (row[column] < 1 || row[column] >= limit) {
        return FR_FAIL(error, FR_INVALID_ARGUMENT,
                       "sequence %d has block id %d in column %d of group %d; the range is 1 to %d",
                       sequence, row[column], column, group, limit - 1);
    }
    return batch_append_block(model, row[column], out, error);
}

/* Lists the blocks that one sequence's new tokens write or can see in a group of attention layers.
 */
static fr_status list_blocks(fr_model *model, const fr_batch *batch, int32_t g, int32_t s,
                             frk_step *out, fr_error *error) {
    const frk_cache_group *group = &model->cache.groups[g];
    int32_t first = frk_first_visible(group->window, batch->starts[s]) / group->block_size;
    int32_t last = (batch->starts[s] + batch->counts[s] - 1) / group->block_size;
    const int32_t *row;
    FR_TRY(batch_table_row(batch, g, s, last + 1, &row, error));
    model->cache.table_starts[g * batch->sequence_count + s] = (int32_t)out->block_count - first;
    for (int32_t column = first; column <= last; column++) {
        FR_TRY(batch_add_block(model, g, s, row, column, out, error));
    }
    return out->slot < FRK_SLOTS
               ? snapshots_check_apart(&model->cache, g, s, row + first, last - first + 1, error)
               : FR_OK;
}

/* A batch is classed by its real query lengths, never by a padded size. */
static bool may_capture(const fr_model *model, const frk_step *out) {
    bool is_uniform_decode = out->row_counts[FRK_ALL_ROWS] == out->sequence_count;
    fr_graph_capture allowed = model->graph.graph_capture;
    return model->settings.graphs && (allowed == FR_CAPTURE_ALWAYS ||
                                      (allowed == FR_CAPTURE_UNIFORM_DECODE && is_uniform_decode));
}

fr_status batch_lay_out(fr_model *model, int32_t slot, frk_row *const rows[FRK_ROW_SET_COUNT],
                        const fr_batch *batch, frk_step *laid_out, fr_error *error) {
    frk_pass pass = frk_pass_in(&model->cache.program, slot);
    if (batch->sequence_count < 1 || batch->sequence_count > model->max_sequences) {
        return FR_FAIL(error, FR_INVALID_ARGUMENT,
                       "the batch has %d sequences; the range is 1 to max_sequences, which is %d",
                       batch->sequence_count, model->max_sequences);
    }
    if (!batch->tokens || !batch->starts || !batch->counts ||
        (pass.end_group > 0 && (!batch->block_tables || !batch->table_widths))) {
        return FR_FAIL(error, FR_INVALID_ARGUMENT,
                       "the batch lacks its tokens, starts, counts or block tables");
    }
    *laid_out = (frk_step){.slot = slot,
                           .previous_slot = model->last_slot,
                           .tokens = batch->tokens,
                           .rows = {rows[FRK_ALL_ROWS], rows[FRK_OUTPUT_ROWS]},
                           .sequence_count = batch->sequence_count,
                           .table_starts = model->cache.table_starts,
                           .blocks = model->cache.blocks,
                           .pool_starts = batch->pool_starts};
    FR_TRY(lay_out_rows(model, rows, batch, laid_out, error));
    if (slot < FRK_SLOTS && graph_has_state(&model->graph)) {
        FR_TRY(snapshots_mark(rows[FRK_ALL_ROWS], batch, error));
        FR_TRY(snapshots_list(model, batch, laid_out, error));
    }
    for (int32_t g = pass.first_group; g < pass.end_group; g++) {
        for (int32_t s = 0; !model->cache.groups[g].state_floats && s < batch->sequence_count;
             s++) {
            FR_TRY(list_blocks(model, batch, g, s, laid_out, error));
        }
    }
    laid_out->may_capture = may_capture(model, laid_out);
    return FR_OK;
}
