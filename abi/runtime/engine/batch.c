#include "engine/batch.h"

#include <stdlib.h>
#include <string.h>

bool batch_init(engine_batch *batch, const engine_settings *settings) {
    size_t sequences = (size_t)settings->max_sequences;
    *batch = (engine_batch){
        .entries = calloc(sequences, sizeof(batch_entry)),
        .tokens = calloc((size_t)settings->max_batch_tokens, sizeof(int32_t)),
        .starts = calloc(sequences, sizeof(int32_t)),
        .counts = calloc(sequences, sizeof(int32_t)),
        .outputs = calloc(sequences, sizeof(int32_t)),
        .table_rows = calloc(sequences, sizeof(int32_t)),
        .carries = calloc(sequences, sizeof(uint64_t)),
        .adapters = calloc(sequences, sizeof(int32_t)),
        .adapter_starts = calloc(sequences, sizeof(int32_t)),
        .snapshot_counts = calloc(sequences, sizeof(int32_t)),
        .snapshot_ends = calloc(sequences, MAX_SNAPSHOTS * sizeof(int32_t)),
        .sample_rows = calloc((size_t)settings->max_outputs, sizeof(fr_sample_row)),
        .draft_rows = calloc(sequences, sizeof(fr_draft_row)),
    };
    return batch->entries && batch->tokens && batch->starts && batch->counts && batch->outputs &&
           batch->table_rows && batch->carries && batch->adapters && batch->adapter_starts &&
           batch->snapshot_counts && batch->snapshot_ends && batch->sample_rows &&
           batch->draft_rows;
}

void batch_free(engine_batch *batch) {
    free(batch->entries);
    free(batch->tokens);
    free(batch->starts);
    free(batch->counts);
    free(batch->outputs);
    free(batch->table_rows);
    free(batch->carries);
    free(batch->adapters);
    free(batch->adapter_starts);
    free(batch->snapshot_counts);
    free(batch->snapshot_ends);
    free(batch->sample_rows);
    free(batch->draft_rows);
}

void batch_add(engine_batch *batch, batch_entry entry, const int32_t *tokens) {
    int32_t index = batch->entry_count++;
    int32_t count = entry.end - entry.start;
    entry.request->references++;
    entry.first_row = batch->output_count;
    batch->entries[index] = entry;
    batch->starts[index] = entry.start;
    batch->counts[index] = count;
    batch->outputs[index] = entry.end - entry.first_output;
    batch->table_rows[index] = entry.request->progress.table_row;
    batch->carries[index] = request_carry(entry.request, entry.start);
    batch->adapters[index] = entry.request->adapter.adapter;
    batch->adapter_starts[index] = entry.request->adapter.start;
    batch->snapshot_counts[index] = entry.snapshots;
    batch->snapshot_count += entry.snapshots;
    batch->names_adapters |= batch->adapters[index] != 0;
    memcpy(batch->tokens + batch->token_count, tokens, (size_t)count * sizeof *tokens);
    batch->token_count += count;
    batch->output_count += batch->outputs[index];
}

void batch_clear(engine_batch *batch) {
    if (batch->step) {
        fr_step_release(batch->step);
        batch->step = NULL;
    }
    for (int32_t i = 0; i < batch->entry_count; i++) {
        request_release(batch->entries[i].request);
    }
    batch->entry_count = batch->token_count = batch->output_count = batch->snapshot_count = 0;
    batch->names_adapters = false;
    batch->error.status = FR_OK;
}

fr_batch batch_describe(const engine_batch *batch, const block_tables *tables) {
    return (fr_batch){
        FR_SIZED(fr_batch),
        .sequence_count = batch->entry_count,
        .tokens = batch->tokens,
        .starts = batch->starts,
        .counts = batch->counts,
        .outputs = batch->outputs,
        .block_tables = tables->matrices,
        .table_widths = tables->widths,
        .table_rows = batch->table_rows,
        .carries = batch->carries,
        .adapters = batch->names_adapters ? batch->adapters : NULL,
        .adapter_starts = batch->adapter_starts,
        .snapshot_counts = batch->snapshot_counts,
        .snapshot_ends = batch->snapshot_ends,
    };
}

static fr_sample_row scoring_row(const engine_request *request, int32_t position) {
    return (fr_sample_row){
        .flags = FR_ROW_SCORE | FR_ROW_LOGPROBS,
        .token = request->tokens.items[position + 1],
        .top_logprobs = request->reply.prompt_logprobs.top_count,
    };
}

static fr_sample_row sampling_row(const engine_request *request, int32_t position) {
    bool logprobs = request->flags & FR_REQUEST_LOGPROBS;
    return (fr_sample_row){
        .sampling = &request->sampling,
        .bitmask = request->bitmask.items,
        .history = request->tokens.items,
        .history_length = position + 1, /* with the drafts before it */
        .prompt_length = request->prompt_length,
        .flags = logprobs ? FR_ROW_LOGPROBS : 0,
        .top_logprobs = logprobs ? request->reply.logprobs.top_count : 0,
    };
}

bool batch_prepare_sampling(engine_batch *batch) {
    memset(batch->sample_rows, 0, (size_t)batch->output_count * sizeof *batch->sample_rows);
    bool needed = false;
    for (int32_t i = 0; i < batch->entry_count; i++) {
        const batch_entry *entry = &batch->entries[i];
        if (request_finished(entry->request)) {
            continue;
        }
        fr_sample_row *row = batch->sample_rows + entry->first_row;
        for (int32_t position = entry->first_output; position < entry->end; position++, row++) {
            if (request_scores(entry->request, position)) {
                *row = scoring_row(entry->request, position);
                needed = true;
            } else if (entry_samples(entry, position)) {
                *row = sampling_row(entry->request, position);
                needed = true;
            }
        }
    }
    return needed;
}

static int32_t smaller(int32_t a, int32_t b) { return a < b ? a : b; }

/* A request that has finished is not left out, since its blocks may have been published. */
void batch_prepare_drafting(engine_batch *batch, int32_t max_drafts) {
    for (int32_t i = 0; i < batch->entry_count; i++) {
        const batch_entry *entry = &batch->entries[i];
        const engine_request *request = entry->request;
        int32_t length = request_length(request);
        bool goes_on = entry->samples && !request_finished(request) && !request_is_masked(request);
        int32_t room = smaller(request->max_length - 1 - length, entry->covered + 2 - length);
        batch->draft_rows[i] = (fr_draft_row){
            .history = request->tokens.items,
            .history_length = smaller(length, entry->end + 1),
            .verified = entry->verified,
            .wanted = goes_on ? smaller(max_drafts, room) : 0,
        };
    }
}
