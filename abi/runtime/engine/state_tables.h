/* Each running sequence's recurrent state, and the snapshots that later requests can start from.
 *
 * A state is overwritten in place as its sequence advances. A snapshot costs no copy: the block is
 * published as it stands, and the next step writes to another. They are taken at the multiples of
 * the spacing: the last of the prompt, the last of the reply, and the last that a request shares
 * with an earlier one, where a third is likely to part from them too.
 *
 * No step reads a block that it writes for another sequence. So blocks are published and released
 * only by `settle` and `close`, for a step that was planned earlier. All recurrent groups use the
 * same ids, each in its own arena. In a model with none, every call here succeeds and does nothing.
 */
#ifndef FERRULE_ENGINE_STATE_TABLES_H
#define FERRULE_ENGINE_STATE_TABLES_H

#include "engine/block_pool.h"
#include "engine/settings.h"

#include <ferrule/host/step.h>

/* In one step: after the fork, the prompt, a preempted reply, the last token, and each draft. */
enum { MAX_SNAPSHOTS = 4 + FR_MAX_DRAFTS, STATE_COLUMNS = 1 + MAX_SNAPSHOTS };

typedef struct state_tables {
    bool in_use;
    block_pool pool;
    int32_t *table; /* as fr_batch takes it */
    struct state_row *rows;
    prefix_key root;
} state_tables;

/* What a sequence's snapshots are published by. With NULL keys, they are not. */
typedef struct state_history {
    const int32_t *keys;
    int32_t length;
    uint64_t step;
} state_history;

/* False if memory ran out. Either way, state_tables_free releases it. */
bool state_tables_init(state_tables *tables, const engine_settings *settings, prefix_key root);
void state_tables_free(state_tables *tables);

/* Makes a row empty. Rows are numbered as the block tables' are. */
void state_tables_open(state_tables *tables, int32_t row, prefix_salt salt);

/* The longest prefix, of at most `count` tokens, that has a snapshot. */
int32_t state_tables_match(state_tables *tables, int32_t row, const int32_t *keys, int32_t count);

/* Starts the row from what was last matched, and marks where to take snapshots on the way to
 * `length`. Other groups matched `shared` tokens. With all three 0, it marks none. */
void state_tables_reuse(state_tables *tables, int32_t row, int32_t shared, int32_t prompt_length,
                        int32_t length);

/* Gets the block for the state after the next step. False if there is none. */
bool state_tables_reserve(state_tables *tables, int32_t row);

/* How many of these drafts there are blocks for. */
int32_t state_tables_room(const state_tables *tables, int32_t drafts);

/* For a reserved row, chooses the blocks of a step that runs up to `end`, whose last tokens are
 * drafts. Writes the snapshots' lengths and returns their count. */
int32_t state_tables_plan(state_tables *tables, int32_t row, int32_t end, int32_t drafts,
                          int32_t *ends);

/* Goes on from the state after `computed` tokens of the row's last step, and lets go of the rest.
 */
void state_tables_settle(state_tables *tables, int32_t row, int32_t computed,
                         state_history history);

/* Settles, and gives back the row's blocks. */
void state_tables_close(state_tables *tables, int32_t row, int32_t computed, state_history history);

#endif
