#include "engine/block_tables.h"

#include <stdlib.h>

typedef struct table_row {
    int32_t first; /* the columns in use are [first, end) */
    int32_t end;
    int32_t published; /* the columns that `key` covers */
    prefix_key key;
    prefix_salt salt;
} table_row;

static bool init_group(block_tables *tables, int32_t index, const engine_settings *settings) {
    table_group *group = &tables->groups[index];
    int32_t block_size = settings->groups[index].block_size;
    int32_t width = blocks_for(settings->max_length, block_size);
    size_t rows = (size_t)settings->max_sequences;
    group->settings = settings->groups[index];
    group->table = calloc(rows, (size_t)width * sizeof *group->table);
    group->rows = calloc(rows, sizeof *group->rows);
    tables->matrices[settings->states.groups + index] = group->table;
    tables->widths[settings->states.groups + index] = group->width = width;
    bool has_pool =
        block_pool_init(&group->pool, blocks_for(group->settings.tokens, block_size), block_size);
    if (settings->idle_tokens > 0) {
        group->pool.max_cached = settings->idle_tokens / block_size;
    }
    return group->table && group->rows && has_pool;
}

bool block_tables_init(block_tables *tables, const engine_settings *settings, prefix_key root) {
    size_t groups = (size_t)settings->states.groups + (size_t)settings->group_count + 1;
    *tables = (block_tables){
        .groups = calloc(groups, sizeof *tables->groups),
        .matrices = calloc(groups, sizeof *tables->matrices),
        .widths = calloc(groups, sizeof *tables->widths),
        .free_rows = calloc((size_t)settings->max_sequences, sizeof *tables->free_rows),
        .root = root,
    };
    if (!tables->groups || !tables->matrices || !tables->widths || !tables->free_rows) {
        return false;
    }
    for (int32_t row = settings->max_sequences - 1; row >= 0; row--) {
        tables->free_rows[tables->free_row_count++] = row;
    }
    while (tables->group_count < settings->group_count) {
        if (!init_group(tables, tables->group_count++, settings)) {
            return false;
        }
    }
    return true;
}

void block_tables_free(block_tables *tables) {
    for (int32_t g = 0; g < tables->group_count; g++) {
        block_pool_free(&tables->groups[g].pool);
        free(tables->groups[g].table);
        free(tables->groups[g].rows);
    }
    free(tables->groups);
    free((void *)tables->matrices);
    free(tables->widths);
    free(tables->free_rows);
}

static int32_t *ids_of(const block_tables *tables, int32_t group, int32_t row) {
    return tables->groups[group].table + (size_t)row * (size_t)tables->groups[group].width;
}

int32_t block_tables_open(block_tables *tables, prefix_salt salt) {
    int32_t row = tables->free_rows[--tables->free_row_count];
    for (int32_t g = 0; g < tables->group_count; g++) {
        tables->groups[g].rows[row] = (table_row){.salt = salt};
    }
    return row;
}

void block_tables_close(block_tables *tables, int32_t row) {
    for (int32_t g = 0; g < tables->group_count; g++) {
        table_group *group = &tables->groups[g];
        const int32_t *ids = ids_of(tables, g, row);
        /* The tail goes first, and so is evicted first: it is of no use without the head. */
        for (int32_t column = group->rows[row].end - 1; column >= group->rows[row].first;
             column--) {
            block_pool_release(&group->pool, ids[column]);
        }
    }
    tables->free_rows[tables->free_row_count++] = row;
}

/* A group with a lookahead keys its blocks by later tokens, so the first ones go into the root. */
static prefix_key root_of(const block_tables *tables, const table_group *group,
                          const int32_t *tokens) {
    prefix_key root = tables->root;
    root.high += group->settings.lookahead ? (uint64_t)tokens[0] : 0;
    return root;
}

static block_content content_at(const table_group *group, int32_t row, prefix_key parent,
                                const int32_t *tokens, int32_t column) {
    return block_pool_column(&group->pool, group->rows[row].salt, parent,
                             tokens + group->settings.lookahead, column);
}

/* The first column that a token at this position can see. */
static int32_t first_visible_column(const table_group *group, int32_t position) {
    int32_t window = group->settings.window;
    return window && position >= window ? (position - window + 1) / group->pool.block_size : 0;
}

/* Writes the ids that it finds into the row without holding them, and returns the tokens that it
 * covered. A window group looks on past a missing block. */
static int32_t find_blocks(block_tables *tables, int32_t g, int32_t row, const int32_t *tokens,
                           int32_t count) {
    const table_group *group = &tables->groups[g];
    int32_t *ids = ids_of(tables, g, row);
    prefix_key parent = root_of(tables, group, tokens);
    int32_t column = 0;
    for (; column < count / group->pool.block_size; column++) {
        block_content content = content_at(group, row, parent, tokens, column);
        ids[column] = block_pool_find(&group->pool, &content);
        if (ids[column] == NULL_BLOCK && !group->settings.window) {
            break;
        }
        parent = content.key;
    }
    return column * group->pool.block_size;
}

/* The last block is always among them, for its key. */
static int32_t first_needed_column(const table_group *group, int32_t hit) {
    return first_visible_column(group, group->settings.window == 1 ? hit - 1 : hit);
}

/* The longest hit that ends at a boundary of every group, since a shared block is never written
 * again, and that leaves no block missing from any group's window. */
int32_t block_tables_shorten(const block_tables *tables, int32_t row, int32_t hit) {
    for (int32_t before = -1; before != hit;) {
        before = hit;
        for (int32_t g = 0; g < tables->group_count; g++) {
            const table_group *group = &tables->groups[g];
            int32_t size = group->pool.block_size;
            hit -= hit % size;
            for (int32_t column = hit / size - 1; column >= first_needed_column(group, hit);
                 column--) {
                hit = ids_of(tables, g, row)[column] == NULL_BLOCK ? column * size : hit;
            }
        }
    }
    return hit;
}

int32_t block_tables_match(block_tables *tables, int32_t row, const int32_t *tokens,
                           int32_t count) {
    for (int32_t g = 0; g < tables->group_count; g++) {
        count = find_blocks(tables, g, row, tokens, count);
    }
    return block_tables_shorten(tables, row, count);
}

void block_tables_reuse(block_tables *tables, int32_t row, int32_t hit) {
    for (int32_t g = 0; g < tables->group_count; g++) {
        table_group *group = &tables->groups[g];
        table_row *state = &group->rows[row];
        const int32_t *ids = ids_of(tables, g, row);
        state->first = first_needed_column(group, hit);
        state->end = state->published = hit / group->pool.block_size;
        for (int32_t column = state->first; column < state->end; column++) {
            block_pool_share(&group->pool, ids[column]);
            state->key = block_pool_key(&group->pool, ids[column]);
        }
    }
}

/* The positions that the row could cover, if it took every available block. */
static int64_t reach_of(const table_group *group, int32_t row) {
    int64_t columns = (int64_t)group->rows[row].end + block_pool_available(&group->pool);
    return columns * group->pool.block_size;
}

static void cover(block_tables *tables, int32_t g, int32_t row, int32_t positions) {
    table_group *group = &tables->groups[g];
    while (group->rows[row].end < blocks_for(positions, group->pool.block_size)) {
        ids_of(tables, g, row)[group->rows[row].end++] = block_pool_take(&group->pool);
    }
}

static int32_t positions_to_reserve(const table_group *group, int32_t start, int32_t length) {
    int32_t window = group->settings.window;
    int32_t enough = window > start ? window : start + 1;
    return window && enough < length ? enough : length;
}

bool block_tables_reserve(block_tables *tables, int32_t row, int32_t start, int32_t length) {
    for (int32_t g = 0; g < tables->group_count; g++) {
        const table_group *group = &tables->groups[g];
        if (positions_to_reserve(group, start, length) > reach_of(group, row)) {
            return false;
        }
    }
    for (int32_t g = 0; g < tables->group_count; g++) {
        cover(tables, g, row, positions_to_reserve(&tables->groups[g], start, length));
    }
    return true;
}

int32_t block_tables_extend(block_tables *tables, int32_t row, int32_t positions) {
    for (int32_t g = 0; g < tables->group_count; g++) {
        int64_t reach = reach_of(&tables->groups[g], row);
        positions = reach < positions ? (int32_t)reach : positions;
    }
    for (int32_t g = 0; g < tables->group_count; g++) {
        cover(tables, g, row, positions);
    }
    return positions;
}

bool block_tables_slide(block_tables *tables, int32_t row, int32_t position) {
    bool released = false;
    for (int32_t g = 0; g < tables->group_count; g++) {
        table_group *group = &tables->groups[g];
        table_row *state = &group->rows[row];
        for (; state->first < first_visible_column(group, position); state->first++) {
            block_pool_release(&group->pool, ids_of(tables, g, row)[state->first]);
            released = true;
        }
    }
    return released;
}

void block_tables_publish(block_tables *tables, int32_t row, const int32_t *tokens, int32_t known,
                          int32_t computed, uint64_t step) {
    for (int32_t g = 0; g < tables->group_count; g++) {
        table_group *group = &tables->groups[g];
        table_row *state = &group->rows[row];
        int32_t decided = known - group->settings.lookahead;
        int32_t columns = (computed < decided ? computed : decided) / group->pool.block_size;
        for (; state->published < columns; state->published++) {
            prefix_key parent = state->published ? state->key : root_of(tables, group, tokens);
            block_content content = content_at(group, row, parent, tokens, state->published);
            block_pool_publish(&group->pool, ids_of(tables, g, row)[state->published], &content,
                               step);
            state->key = content.key;
        }
    }
}

void block_tables_withdraw(block_tables *tables, uint64_t first_step) {
    for (int32_t g = 0; g < tables->group_count; g++) {
        block_pool_withdraw(&tables->groups[g].pool, first_step);
    }
}

block_counts block_tables_count(const block_tables *tables) {
    block_counts counts = {0};
    for (int32_t g = 0; g < tables->group_count; g++) {
        const block_pool *pool = &tables->groups[g].pool;
        counts.total += pool->capacity;
        counts.held += pool->held;
        counts.cached += pool->cached;
        counts.held_bytes +=
            tables->groups[g].settings.bytes_per_token * pool->block_size * pool->held;
    }
    return counts;
}
