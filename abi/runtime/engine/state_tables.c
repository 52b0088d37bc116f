#include "engine/state_tables.h"

#include <stdlib.h>

enum { FORK, PROMPT, RESUMED_REPLY, MARKS };

typedef struct held_state {
    int32_t length;
    int32_t block;
} held_state;

typedef struct state_row {
    held_state current; /* the null block at the start */
    int32_t next;       /* reserved, and perhaps the current one */
    held_state written[MAX_SNAPSHOTS];
    int32_t written_count;
    int32_t marks[MARKS]; /* lengths, rising where they are not 0 */
    int32_t reply_start;

    prefix_salt salt;
    prefix_key key; /* of the first `keyed` columns */
    int32_t keyed;
    /* The reply's latest snapshot, unless that block has had another key since. */
    int32_t reply_block;
    prefix_key reply_key;
} state_row;

bool state_tables_init(state_tables *tables, const engine_settings *settings, prefix_key root) {
    const state_settings *states = &settings->states;
    *tables = (state_tables){.in_use = states->groups > 0, .root = root};
    if (!tables->in_use) {
        return true;
    }
    tables->table = calloc((size_t)settings->max_sequences, STATE_COLUMNS * sizeof *tables->table);
    tables->rows = calloc((size_t)settings->max_sequences, sizeof *tables->rows);
    bool has_pool = block_pool_init(&tables->pool, states->count, states->spacing);
    if (states->most_idle > 0) {
        tables->pool.max_cached = states->most_idle;
    }
    return tables->table && tables->rows && has_pool;
}

void state_tables_free(state_tables *tables) {
    block_pool_free(&tables->pool);
    free(tables->table);
    free(tables->rows);
}

void state_tables_open(state_tables *tables, int32_t row, prefix_salt salt) {
    if (tables->in_use) {
        tables->rows[row] = (state_row){.salt = salt, .key = tables->root};
    }
}

int32_t state_tables_match(state_tables *tables, int32_t row, const int32_t *keys, int32_t count) {
    if (!tables->in_use) {
        return count;
    }
    state_row *state = &tables->rows[row];
    state_tables_open(tables, row, state->salt);
    prefix_key key = tables->root;
    for (int32_t column = 0; column < count / tables->pool.block_size; column++) {
        block_content content = block_pool_column(&tables->pool, state->salt, key, keys, column);
        key = content.key;
        int32_t block = block_pool_find(&tables->pool, &content);
        if (block != NULL_BLOCK) {
            state->current = (held_state){(column + 1) * tables->pool.block_size, block};
            state->key = key;
            state->keyed = column + 1;
        }
    }
    return state->current.length;
}

void state_tables_reuse(state_tables *tables, int32_t row, int32_t shared, int32_t prompt_length,
                        int32_t length) {
    if (!tables->in_use) {
        return;
    }
    state_row *state = &tables->rows[row];
    if (state->current.block != NULL_BLOCK) {
        block_pool_share(&tables->pool, state->current.block);
    }
    /* A request computes at least its last token, so the same prompt again can use no more. */
    const int32_t wanted[MARKS] = {shared, prompt_length - 1, length - 1};
    for (int32_t i = 0, last = 0; i < MARKS; i++) {
        int32_t mark = wanted[i] - wanted[i] % tables->pool.block_size;
        state->marks[i] = mark > last ? mark : 0;
        last = mark > last ? mark : last;
    }
    state->reply_start = prompt_length;
}

bool state_tables_reserve(state_tables *tables, int32_t row) {
    if (!tables->in_use || tables->rows[row].next != NULL_BLOCK) {
        return true;
    }
    block_pool *pool = &tables->pool;
    state_row *state = &tables->rows[row];
    int32_t current = state->current.block;
    bool is_own = current != NULL_BLOCK && block_pool_holders(pool, current) == 1;
    if (is_own && block_pool_step(pool, current) && block_pool_available(pool) == 0) {
        block_pool_unpublish(pool, current);
    }
    if (is_own && !block_pool_step(pool, current)) {
        state->next = current;
    } else if (block_pool_available(pool) > 0) {
        state->next = block_pool_take(pool);
    }
    return state->next != NULL_BLOCK;
}

int32_t state_tables_room(const state_tables *tables, int32_t drafts) {
    int32_t available = block_pool_available(&tables->pool);
    return tables->in_use && available < drafts ? available : drafts;
}

int32_t state_tables_plan(state_tables *tables, int32_t row, int32_t end, int32_t drafts,
                          int32_t *ends) {
    if (!tables->in_use) {
        return 0;
    }
    state_row *state = &tables->rows[row];
    for (int32_t i = 0; i < MARKS; i++) {
        int32_t mark = state->marks[i];
        if (mark > state->current.length && mark < end - drafts &&
            block_pool_available(&tables->pool) > drafts) {
            state->written[state->written_count++] =
                (held_state){mark, block_pool_take(&tables->pool)};
        }
    }
    state->written[state->written_count++] = (held_state){end - drafts, state->next};
    state->next = NULL_BLOCK;
    for (int32_t length = end - drafts + 1; length <= end; length++) {
        state->written[state->written_count++] =
            (held_state){length, block_pool_take(&tables->pool)};
    }
    int32_t *ids = tables->table + (size_t)row * STATE_COLUMNS;
    ids[0] = state->current.block;
    for (int32_t i = 0; i < state->written_count; i++) {
        ids[1 + i] = state->written[i].block;
        ends[i] = state->written[i].length;
    }
    return state->written_count;
}

/* Past the prompt, any multiple may turn out to be the last. */
static bool is_worth_keeping(const state_tables *tables, const state_row *state, int32_t length) {
    if (length >= state->reply_start) {
        return length % tables->pool.block_size == 0;
    }
    return length == state->marks[FORK] || length == state->marks[PROMPT];
}

static void withdraw_reply(block_pool *pool, const state_row *state) {
    int32_t block = state->reply_block;
    if (block != NULL_BLOCK && block_pool_step(pool, block) &&
        same_key(block_pool_key(pool, block), state->reply_key)) {
        block_pool_unpublish(pool, block);
    }
}

static void publish(state_tables *tables, state_row *state, held_state taken,
                    state_history history) {
    block_content content = {0};
    while (state->keyed < taken.length / tables->pool.block_size) {
        content =
            block_pool_column(&tables->pool, state->salt, state->key, history.keys, state->keyed++);
        state->key = content.key;
    }
    block_pool_publish(&tables->pool, taken.block, &content, history.step);
    /* One at the prompt's very end serves a request that goes on from the prompt. */
    if (taken.length > state->reply_start) {
        withdraw_reply(&tables->pool, state);
        state->reply_block = taken.block;
        state->reply_key = content.key;
    }
}

static void release(block_pool *pool, int32_t block) {
    if (block != NULL_BLOCK) {
        block_pool_release(pool, block);
    }
}

void state_tables_settle(state_tables *tables, int32_t row, int32_t computed,
                         state_history history) {
    if (!tables->in_use || tables->rows[row].written_count == 0) {
        return;
    }
    state_row *state = &tables->rows[row];
    int32_t source = state->current.block;
    state->current = (held_state){0};
    for (int32_t i = 0; i < state->written_count; i++) {
        held_state each = state->written[i];
        source = each.block == source ? NULL_BLOCK : source;
        if (history.keys && each.length <= computed && each.length <= history.length &&
            is_worth_keeping(tables, state, each.length)) {
            publish(tables, state, each, history);
        }
        if (each.length == computed) {
            state->current = each;
        } else {
            release(&tables->pool, each.block);
        }
    }
    release(&tables->pool, source);
    state->written_count = 0;
}

void state_tables_close(state_tables *tables, int32_t row, int32_t computed,
                        state_history history) {
    if (!tables->in_use) {
        return;
    }
    state_tables_settle(tables, row, computed, history);
    const state_row *state = &tables->rows[row];
    release(&tables->pool, state->current.block);
    release(&tables->pool, state->next == state->current.block ? NULL_BLOCK : state->next);
}
