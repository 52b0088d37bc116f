/* The step API, for a host with its own scheduler. The host names tokens, positions and blocks,
 * and the runtime remembers nothing about a request: a prefix hit is a higher start position, and
 * a rollback is a lower one. A recurrent state cannot be cut short, so there both also start from
 * another snapshot. A block needs no clearing before it is used again.
 *
 *   fr_step_forward -> fr_step_sample -> fr_step_wait -> fr_step_release
 *
 * With a drafter, fr_step_draft and another fr_step_wait come before the release. A model that
 * embeds has no logits and is not sampled: fr_step_wait gives a vector for each output row. If its
 * description says "whole_sequences", every start is 0 and every sequence has one output.
 *
 * Forward and sample submit work and may return before it is done. Work runs in the order of
 * submission. Two steps can be held at once, so the host can prepare one while the other runs.
 * None of these calls allocates, and each can return FR_DEVICE_ERROR or, in a forked child,
 * FR_WRONG_STATE. */
#ifndef FERRULE_HOST_STEP_H
#define FERRULE_HOST_STEP_H

#include <ferrule/base.h>
#include <ferrule/host/model.h>
#include <ferrule/host/sampling.h>

typedef struct fr_step fr_step;

#define FR_NO_TOKEN (-1)

/* As an input token: whichever token is sampled for this output row of the previous step. The
 * previous step must have been given to fr_step_sample, but need be neither finished nor held. If
 * that row turns out to be FR_NO_TOKEN, discard what this sequence computed and cached from here.
 * A model that routes runs ahead as if the token switched nothing. The next call that needs its
 * results waits for the token, and runs the step again if that was wrong. */
#define FR_PREVIOUS_TOKEN(output_row) (-2 - (output_row))

/* One forward pass over any mix of prompt chunks and decodes. Arrays without a comment hold one
 * entry for each sequence. Every sequence's keys are written before any is read, so a sequence may
 * use blocks that another fills in the same step. */
typedef struct fr_batch {
    uint32_t struct_size;
    int32_t sequence_count;
    const int32_t *tokens;  /* the sequences' new tokens, end to end */
    const int32_t *starts;  /* position of the first new token */
    const int32_t *counts;  /* how many new tokens; at least 1 */
    const int32_t *outputs; /* how many of the last of them need logits; NULL is 1 each */
    /* For each cache group, a matrix of block ids, where column i holds positions from
     * i * block_size. Columns before a group's window or past the last new token are not read.
     *
     * In a recurrent group a block is one state. Column 0 is the state before the first new token,
     * and is not read at position 0. The columns after it receive the sequence's snapshots, in
     * order. One of those may be the block of column 0; otherwise a block that the step writes is
     * used nowhere else in it. */
    const int32_t *const *block_tables;
    const int32_t *table_widths; /* for each cache group, the columns of its matrix */
    const int32_t *table_rows;   /* the sequence's row in the matrices; NULL is its index */
    /* From fr_model_route_tokens, over the tokens before `starts`. A model that routes needs them,
     * unless every start is 0. */
    const uint64_t *carries;
    /* From fr_model_choose_adapter, with 0 for no adapter. NULL is 0 each. */
    const int32_t *adapters;
    const int32_t *adapter_starts;
    /* How many snapshots the recurrent groups write; NULL is 1 each. */
    const int32_t *snapshot_counts;
    /* For each of those, end to end, the length of its sequence that it stands for: rising, above
     * `starts`, and within the step. NULL puts them after each of the sequence's last tokens. */
    const int32_t *snapshot_ends;
    /* In a model that embeds, how many of the first tokens are left out of the pooling. NULL is 0
     * each. */
    const int32_t *pool_starts;
} fr_batch;

/* [owner] Submits the pass. Its output rows are the wanted rows of each sequence, in order. The
 * step stays valid until it is released.
 * Errors: FR_INVALID_ARGUMENT for a token, position, block id or adapter out of range, or a batch
 * over the model's limits; FR_BUSY if two steps are held; FR_WRONG_STATE without a cache;
 * FR_PLUGIN_ERROR if a plugin's layer fails, which leaves the cache undefined at this batch's
 * positions and in its snapshots. */
FR_API fr_status fr_step_forward(fr_model *model, const fr_batch *batch, fr_step **step,
                                 fr_error *error);

enum {
    FR_ROW_LOGPROBS = 1 << 0, /* report the token's log-probability and rank, and the top ones */
    FR_ROW_SCORE = 1 << 1,    /* take `token` instead of choosing one, as for prompt logprobs */
};

typedef struct fr_sample_row {
    const fr_sampling *sampling; /* NULL is greedy */
    const uint32_t *bitmask;     /* (vocabulary + 31) / 32 words; a set bit allows. May be NULL */
    const int32_t *history;      /* prompt, then output; read only if a penalty is set */
    int32_t history_length;
    int32_t prompt_length;
    uint32_t flags;
    int32_t token;        /* with FR_ROW_SCORE */
    int32_t top_logprobs; /* with FR_ROW_LOGPROBS; at most FR_MAX_TOP_LOGPROBS */
    int32_t reserved;     /* zero */
} fr_sample_row;

/* [owner] Submits sampling for every output row, at most once for a step. rows has one entry for
 * each, row_size bytes apart (pass sizeof(fr_sample_row)); NULL makes them all greedy. The logits
 * are left as they were.
 * Errors: FR_INVALID_ARGUMENT for a setting or token out of range; FR_WRONG_STATE if repeated;
 * FR_UNSUPPORTED if the model embeds. */
FR_API fr_status fr_step_sample(fr_step *step, const fr_sample_row *rows, uint32_t row_size,
                                fr_error *error);

#define FR_MAX_DRAFTS 16

typedef struct fr_draft_row {
    /* The sequence as it now stands: without the drafts that were rejected, and with the token that
     * follows the step's, sampled or from the prompt, if there is one. */
    const int32_t *history;
    int32_t history_length;
    int32_t verified; /* how many of the step's tokens were drafts, rejected ones included */
    int32_t wanted;   /* at most this many drafts; 0 in mid-prompt */
    int32_t reserved; /* zero */
} fr_draft_row;

/* [owner] Submits drafting, for a model that was opened with "draft". Call it after every step,
 * also when no draft is wanted, since it fills the drafter's cache groups up to the last but one
 * token of each history. batch is as it was for the step, and those groups' tables reach to
 * position history_length + wanted - 3. rows has one entry for each sequence, row_size bytes apart.
 *
 * The host verifies drafts itself: it feeds them after the next token, samples each of those rows,
 * and keeps drafts for as long as they equal the samples. A repeated call replaces the drafts.
 * Errors: FR_WRONG_STATE without a drafter; FR_INVALID_ARGUMENT for a history that does not end
 * within the step, or a token or block id out of range; FR_PLUGIN_ERROR. */
FR_API fr_status fr_step_draft(fr_step *step, const fr_batch *batch, const fr_draft_row *rows,
                               uint32_t row_size, fr_error *error);

/* Arrays hold one entry for each output row and live until the step is released. Log-probabilities
 * are of the model's own logits, and are set only for rows with FR_ROW_LOGPROBS. */
typedef struct fr_step_result {
    uint32_t struct_size;
    int32_t row_count;
    const int32_t *tokens; /* FR_NO_TOKEN where a logit was NaN or no token was allowed */
    const float *logprobs;
    const int32_t *ranks;      /* 1 plus the number of likelier tokens */
    const int32_t *top_tokens; /* FR_MAX_TOP_LOGPROBS apart, likeliest first */
    const float *top_logprobs; /* likewise */
    /* For each sequence; NULL unless the step has drafted. They live until any step drafts again.
     */
    const int32_t *draft_counts; /* fewer than wanted where more would not pay */
    const int32_t *drafts;       /* FR_MAX_DRAFTS apart */
    /* For each output row, end to end; NULL unless the model embeds. */
    const float *embeddings;
} fr_step_result;

/* [owner] Waits for all that was submitted on the step. result may be NULL; otherwise the caller
 * sets its struct_size. The arrays of sampling are NULL if the step was not sampled. */
FR_API fr_status fr_step_wait(fr_step *step, fr_step_result *result, fr_error *error);

/* [owner] Waits, then copies the logits of output rows [first, first + count), each as long as the
 * vocabulary. Errors: FR_INVALID_ARGUMENT for rows that the step does not have; FR_UNSUPPORTED if
 * the model embeds. */
FR_API fr_status fr_step_read_logits(fr_step *step, int32_t first, int32_t count, float *logits,
                                     fr_error *error);

/* [owner] Waits, then copies the value that the "taps" option lists at this index, one row for each
 * token of the batch. Errors: FR_INVALID_ARGUMENT for an index past that list. */
FR_API fr_status fr_step_read_tap(fr_step *step, int32_t tap_index, float *values, fr_error *error);

/* [owner] Waits, then copies the drafter's logits for this sequence's last draft, over the
 * drafter's own vocabulary. Errors: FR_WRONG_STATE unless this step drafted last, with a drafter
 * that has logits; FR_INVALID_ARGUMENT unless the sequence has as many drafts as any. */
FR_API fr_status fr_step_read_draft_logits(fr_step *step, int32_t sequence, float *logits,
                                           fr_error *error);

/* [owner] Lets the model reuse the step, without waiting for it. Cannot fail. */
FR_API void fr_step_release(fr_step *step);

/* [owner] Copies whole pages, one pair after another, in order with the steps.
 * Errors: FR_INVALID_ARGUMENT for the null block or an id out of range. */
FR_API fr_status fr_cache_copy_blocks(fr_model *model, int32_t arena, const int32_t *sources,
                                      const int32_t *destinations, int32_t count, fr_error *error);

#endif
