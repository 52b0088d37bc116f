#include "engine/block_tables.h"

#include <stdlib.h>

typedef struct table_row {
    int32_t held;      /* the columns in use */
    int32_t published; /* the columns that `key` covers */
    prefix_key key;
} table_row;

static bool init_group(block_tables *tables, int32_t index, const engine_settings *settings) {
    table_group *group = &tables->groups[index];
    int32_t block_size = settings->groups[index].block_size;
    int32_t width = blocks_for(settings->max_length, block_size);
    size_t rows = (size_t)settings->max_sequences;
    group->table = calloc(rows, (size_t)width * sizeof *group->table);
    group->rows = calloc(rows, sizeof *group->rows);
    tables->matrices[index] = group->table;
    tables->widths[index] = width;
    bool has_pool =
        block_pool_init(&group->pool, blocks_for(settings->cache_tokens, block_size), block_size);
    if (settings->idle_tokens > 0) {
        group->pool.max_cached = settings->idle_tokens / block_size;
    }
    return group->table && group->rows && has_pool;
}

bool block_tables_init(block_tables *tables, const engine_settings *settings, prefix_key root) {
    size_t groups = (size_t)settings->group_count + 1; /* a model may have none */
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
    return tables->groups[group].table + (size_t)row * (size_t)tables->widths[group];
}

int32_t block_tables_open(block_tables *tables) {
    int32_t row = tables->free_rows[--tables->free_row_count];
    for (int32_t g = 0; g < tables->group_count; g++) {
        tables->groups[g].rows[row] = (table_row){.key = tables->root};
    }
    return row;
}

void block_tables_close(block_tables *tables, int32_t row) {
    for (int32_t g = 0; g < tables->group_count; g++) {
        table_group *group = &tables->groups[g];
        const int32_t *ids = ids_of(tables, g, row);
        /* The tail goes first, and so is evicted first: it is of no use without the head. */
        for (int32_t column = group->rows[row].held - 1; column >= 0; column--) {
            block_pool_release(&group->pool, ids[column]);
        }
    }
    tables->free_rows[tables->free_row_count++] = row;
}

/* Writes the ids that it finds into the row without holding them, and returns the tokens in them.
 */
static int32_t find_prefix(block_tables *tables, int32_t group, int32_t row, const int32_t *tokens,
                           int32_t count) {
    const block_pool *pool = &tables->groups[group].pool;
    int32_t *ids = ids_of(tables, group, row);
    prefix_key parent = tables->root;
    int32_t found = 0;
    for (; count - found >= pool->block_size; found += pool->block_size) {
        block_content content = block_pool_content(pool, parent, tokens + found);
        int32_t block = block_pool_find(pool, &content);
        if (block == NULL_BLOCK) {
            break;
        }
        *ids++ = block;
        parent = content.key;
    }
    return found;
}

/* Rounds down to a boundary of every group, since a shared block is never written again. */
static int32_t common_boundary(const block_tables *tables, int32_t count) {
    for (int32_t before = -1; before != count;) {
        before = count;
        for (int32_t g = 0; g < tables->group_count; g++) {
            count -= count % tables->groups[g].pool.block_size;
        }
    }
    return count;
}

int32_t block_tables_reuse(block_tables *tables, int32_t row, const int32_t *tokens,
                           int32_t count) {
    if (tables->group_count == 0) {
        return 0;
    }
    for (int32_t g = 0; g < tables->group_count; g++) {
        count = find_prefix(tables, g, row, tokens, count);
    }
    count = common_boundary(tables, count);
    for (int32_t g = 0; g < tables->group_count; g++) {
        table_group *group = &tables->groups[g];
        table_row *state = &group->rows[row];
        const int32_t *ids = ids_of(tables, g, row);
        for (; state->held < count / group->pool.block_size; state->held++) {
            block_pool_share(&group->pool, ids[state->held]);
            state->key = block_pool_key(&group->pool, ids[state->held]);
        }
        state->published = state->held;
    }
    return count;
}

static int32_t missing_blocks(const table_group *group, int32_t row, int32_t positions) {
    return blocks_for(positions, group->pool.block_size) - group->rows[row].held;
}

bool block_tables_reserve(block_tables *tables, int32_t row, int32_t positions) {
    for (int32_t g = 0; g < tables->group_count; g++) {
        const table_group *group = &tables->groups[g];
        if (missing_blocks(group, row, positions) > block_pool_available(&group->pool)) {
            return false;
        }
    }
    for (int32_t g = 0; g < tables->group_count; g++) {
        table_group *group = &tables->groups[g];
        for (int32_t missing = missing_blocks(group, row, positions); missing > 0; missing--) {
            ids_of(tables, g, row)[group->rows[row].held++] = block_pool_take(&group->pool);
        }
    }
    return true;
}

void block_tables_publish(block_tables *tables, int32_t row, const int32_t *tokens, int32_t count,
                          uint64_t step) {
    for (int32_t g = 0; g < tables->group_count; g++) {
        block_pool *pool = &tables->groups[g].pool;
        table_row *state = &tables->groups[g].rows[row];
        for (; state->published < count / pool->block_size; state->published++) {
            const int32_t *own = tokens + (size_t)state->published * (size_t)pool->block_size;
            block_content content = block_pool_content(pool, state->key, own);
            block_pool_publish(pool, ids_of(tables, g, row)[state->published], &content, step);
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
    }
    return counts;
}
