/* Each running sequence's blocks, in every group of attention layers. A sequence keeps one row of
 * the tables while it runs, so a step writes only the ids that are new. */
#ifndef FERRULE_ENGINE_BLOCK_TABLES_H
#define FERRULE_ENGINE_BLOCK_TABLES_H

#include "engine/block_pool.h"
#include "engine/settings.h"

typedef struct table_group {
    group_settings settings;
    block_pool pool;
    int32_t *table;
    int32_t width;
    struct table_row *rows;
} table_group;

typedef struct block_tables {
    table_group *groups;
    const int32_t **matrices; /* with widths, as fr_batch takes them: the recurrent groups first */
    int32_t *widths;
    int32_t *free_rows;
    int32_t free_row_count;
    int32_t group_count;
    prefix_key root; /* the parent of every first block */
} block_tables;

typedef struct block_counts {
    int64_t total;
    int64_t held;
    int64_t cached;
    int64_t held_bytes;
} block_counts;

/* False if memory ran out. Either way, block_tables_free releases it. */
bool block_tables_init(block_tables *tables, const engine_settings *settings, prefix_key root);
void block_tables_free(block_tables *tables);

/* Takes an empty row. One must be free. */
int32_t block_tables_open(block_tables *tables, prefix_salt salt);

/* Gives back the row and its blocks. The ids stay readable until the row is opened again. */
void block_tables_close(block_tables *tables, int32_t row);

/* Looks up, for an empty row, the longest prefix of at most `count` tokens that every group can go
 * on from, and returns its length. The token after those `count` is read too. */
int32_t block_tables_match(block_tables *tables, int32_t row, const int32_t *tokens, int32_t count);

/* The longest such prefix within `hit`, which is no more than what was matched. */
int32_t block_tables_shorten(const block_tables *tables, int32_t row, int32_t hit);

/* Fills the row with that prefix. */
void block_tables_reuse(block_tables *tables, int32_t row, int32_t hit);

/* Makes the row cover `length` positions; a window group, only enough to go on from `start`. False,
 * with nothing taken, if blocks are lacking. */
bool block_tables_reserve(block_tables *tables, int32_t row, int32_t start, int32_t length);

/* Makes the row cover as many of these positions as there are blocks for, and returns how many. */
int32_t block_tables_extend(block_tables *tables, int32_t row, int32_t positions);

/* Releases the blocks that have left the window of this position, and says whether there were any.
 * Publishing, if it is to happen, must have passed them. */
bool block_tables_slide(block_tables *tables, int32_t row, int32_t position);

/* Publishes the blocks that the first `computed` of the row's `known` tokens will have filled once
 * `step` has run. */
void block_tables_publish(block_tables *tables, int32_t row, const int32_t *tokens, int32_t known,
                          int32_t computed, uint64_t step);

/* Withdraws what was published for this step and later ones. */
void block_tables_withdraw(block_tables *tables, uint64_t first_step);

block_counts block_tables_count(const block_tables *tables);

#endif
