#include "engine/block_pool.h"

#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

/* Cached blocks form a ring through the null block's record, whose `newer` is the oldest. */
typedef struct pool_block {
    prefix_key key;
    prefix_key parent;
    uint64_t step; /* 0 unless published */
    int32_t holders;
    int32_t next; /* in its bucket if published, in the free list if free */
    int32_t older;
    int32_t newer;
} pool_block;

bool block_pool_init(block_pool *pool, int32_t capacity, int32_t block_size) {
    size_t records = (size_t)capacity + 1;
    *pool = (block_pool){
        .blocks = calloc(records, sizeof(pool_block)),
        .tokens = calloc(records, (size_t)block_size * sizeof(int32_t)),
        .buckets = calloc(2 * records, sizeof(int32_t)),
        .bucket_count = 1,
        .block_size = block_size,
        .capacity = capacity,
        .max_cached = capacity,
    };
    return pool->blocks && pool->tokens && pool->buckets;
}

void block_pool_free(block_pool *pool) {
    free(pool->blocks);
    free(pool->tokens);
    free(pool->buckets);
}

static int32_t *tokens_of(const block_pool *pool, int32_t block) {
    return pool->tokens + (size_t)block * (size_t)pool->block_size;
}

static size_t token_bytes(const block_pool *pool) {
    return (size_t)pool->block_size * sizeof(int32_t);
}

static int32_t *bucket_of(const block_pool *pool, prefix_key key) {
    return &pool->buckets[key.low & (pool->bucket_count - 1)];
}

static void push_block(block_pool *pool, int32_t *list, int32_t block) {
    pool->blocks[block].next = *list;
    *list = block;
}

static void double_buckets(block_pool *pool) {
    pool->bucket_count *= 2;
    memset(pool->buckets, 0, pool->bucket_count * sizeof *pool->buckets);
    for (int32_t block = 1; block <= pool->touched; block++) {
        if (pool->blocks[block].step) {
            push_block(pool, bucket_of(pool, pool->blocks[block].key), block);
        }
    }
}

static void enter_ring(block_pool *pool, int32_t block) {
    pool_block *blocks = pool->blocks;
    blocks[block].older = blocks[NULL_BLOCK].older;
    blocks[block].newer = NULL_BLOCK;
    blocks[blocks[block].older].newer = block;
    blocks[NULL_BLOCK].older = block;
    pool->cached++;
}

static void leave_ring(block_pool *pool, int32_t block) {
    pool_block *blocks = pool->blocks;
    blocks[blocks[block].older].newer = blocks[block].newer;
    blocks[blocks[block].newer].older = blocks[block].older;
    pool->cached--;
}

void block_pool_unpublish(block_pool *pool, int32_t block) {
    pool_block *record = &pool->blocks[block];
    int32_t *link = bucket_of(pool, record->key);
    while (*link != block) {
        link = &pool->blocks[*link].next;
    }
    *link = record->next;
    record->step = 0;
    if (record->holders == 0) {
        leave_ring(pool, block);
        push_block(pool, &pool->first_free, block);
    }
}

static void free_one_block(block_pool *pool) {
    if (pool->touched == pool->capacity || pool->cached > pool->max_cached) {
        block_pool_unpublish(pool, pool->blocks[NULL_BLOCK].newer);
        return;
    }
    push_block(pool, &pool->first_free, ++pool->touched);
    if ((uint32_t)pool->touched > pool->bucket_count) {
        double_buckets(pool);
    }
}

int32_t block_pool_take(block_pool *pool) {
    if (pool->first_free == NULL_BLOCK) {
        free_one_block(pool);
    }
    int32_t block = pool->first_free;
    pool->first_free = pool->blocks[block].next;
    pool->blocks[block].holders = 1;
    pool->held++;
    return block;
}

void block_pool_share(block_pool *pool, int32_t block) {
    if (pool->blocks[block].holders++ == 0) {
        leave_ring(pool, block);
        pool->held++;
    }
}

void block_pool_release(block_pool *pool, int32_t block) {
    if (--pool->blocks[block].holders > 0) {
        return;
    }
    pool->held--;
    if (pool->blocks[block].step) {
        enter_ring(pool, block);
    } else {
        push_block(pool, &pool->first_free, block);
    }
}

block_content block_pool_content(const block_pool *pool, prefix_key parent, const int32_t *tokens) {
    XXH128_hash_t own = XXH3_128bits_withSeed(tokens, token_bytes(pool), parent.low);
    const uint64_t parts[] = {parent.low, parent.high, own.low64, own.high64};
    XXH128_hash_t key = XXH3_128bits(parts, sizeof parts);
    return (block_content){{key.low64, key.high64}, parent, tokens};
}

block_content block_pool_column(const block_pool *pool, prefix_salt salt, prefix_key parent,
                                const int32_t *tokens, int32_t column) {
    if (column == salt.start / pool->block_size) {
        parent.low ^= salt.key.low;
        parent.high ^= salt.key.high + (uint64_t)salt.start;
    }
    return block_pool_content(pool, parent, tokens + (size_t)column * (size_t)pool->block_size);
}

int32_t block_pool_find(const block_pool *pool, const block_content *content) {
    int32_t block = *bucket_of(pool, content->key);
    for (; block != NULL_BLOCK; block = pool->blocks[block].next) {
        const pool_block *record = &pool->blocks[block];
        if (same_key(record->key, content->key) && same_key(record->parent, content->parent) &&
            memcmp(tokens_of(pool, block), content->tokens, token_bytes(pool)) == 0) {
            break;
        }
    }
    return block;
}

prefix_key block_pool_key(const block_pool *pool, int32_t block) { return pool->blocks[block].key; }

uint64_t block_pool_step(const block_pool *pool, int32_t block) { return pool->blocks[block].step; }

int32_t block_pool_holders(const block_pool *pool, int32_t block) {
    return pool->blocks[block].holders;
}

void block_pool_publish(block_pool *pool, int32_t block, const block_content *content,
                        uint64_t step) {
    int32_t twin = block_pool_find(pool, content);
    if (twin != NULL_BLOCK) {
        if (pool->blocks[twin].holders > 0) {
            return;
        }
        /* An idle twin would be evicted before the blocks that follow this one, and cut them off.
         */
        block_pool_unpublish(pool, twin);
    }
    pool_block *record = &pool->blocks[block];
    record->key = content->key;
    record->parent = content->parent;
    record->step = step;
    memcpy(tokens_of(pool, block), content->tokens, token_bytes(pool));
    push_block(pool, bucket_of(pool, content->key), block);
}

void block_pool_withdraw(block_pool *pool, uint64_t first_step) {
    for (int32_t block = pool->touched; block > 0; block--) {
        if (pool->blocks[block].step && pool->blocks[block].step >= first_step) {
            block_pool_unpublish(pool, block);
        }
    }
}
