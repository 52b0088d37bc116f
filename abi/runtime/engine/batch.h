/* The work of one step, in the arrays that the step API takes. They are sized once, for the
 * model's limits. */
#ifndef FERRULE_ENGINE_BATCH_H
#define FERRULE_ENGINE_BATCH_H

#include "engine/block_tables.h"
#include "engine/request.h"
#include "engine/state_tables.h"

#include <ferrule/host/step.h>

/* One request's part of a batch: positions [start, end), with logits from first_output on. */
typedef struct batch_entry {
    engine_request *request;
    int32_t start;
    int32_t first_output;
    int32_t end;
    bool samples;      /* its last output row, and that before each draft, yields a token */
    int32_t drafts;    /* how many of its last tokens are guesses */
    int32_t verified;  /* the same once its results are taken, unless a stop cut them short */
    int32_t covered;   /* positions that have blocks, if it may draft */
    int32_t snapshots; /* whose lengths are already next in the batch's snapshot_ends */
    int32_t first_row; /* among the step's output rows; batch_add sets it */
} batch_entry;

typedef struct engine_batch {
    batch_entry *entries;
    int32_t *tokens;
    int32_t *starts;
    int32_t *counts;
    int32_t *outputs;
    int32_t *table_rows;
    uint64_t *carries;
    int32_t *adapters;
    int32_t *adapter_starts;
    int32_t *snapshot_counts;
    int32_t *snapshot_ends;
    fr_sample_row *sample_rows;
    fr_draft_row *draft_rows;
    int32_t entry_count;
    int32_t token_count;
    int32_t output_count;
    int32_t snapshot_count;
    bool names_adapters;
    uint64_t number; /* counts the engine's steps, from 1 */
    fr_step *step;   /* once the model has taken it */
    fr_error error;  /* its status is FR_OK until a call on the step fails */
} engine_batch;

/* False if memory ran out. Either way, batch_free releases it. */
bool batch_init(engine_batch *batch, const engine_settings *settings);
void batch_free(engine_batch *batch);

/* Adds an entry, with end - start input tokens, and takes a reference to its request. */
void batch_add(engine_batch *batch, batch_entry entry, const int32_t *tokens);

/* Releases the step and the requests, and leaves the batch empty. */
void batch_clear(engine_batch *batch);

fr_batch batch_describe(const engine_batch *batch, const block_tables *tables);

/* Fills sample_rows, for which every earlier token of the requests must be known. False if no row
 * needs sampling. */
bool batch_prepare_sampling(engine_batch *batch);

/* Fills draft_rows, once the requests have this step's tokens. */
void batch_prepare_drafting(engine_batch *batch, int32_t max_drafts);

static inline bool entry_samples(const batch_entry *entry, int32_t position) {
    return entry->samples && position >= entry->end - 1 - entry->drafts;
}

#endif
