/* The blocks of one arena: who holds them, and which prefixes they can be found by.
 *
 * A block is held, cached (full, published and held by no one) or free. Memory is touched only for
 * blocks that have been used, here as in the arena, so a large pool costs nothing until it fills.
 */
#ifndef FERRULE_ENGINE_BLOCK_POOL_H
#define FERRULE_ENGINE_BLOCK_POOL_H

#include <stdbool.h>
#include <stdint.h>

enum { NULL_BLOCK = 0 };

/* Stands for every token from the start of a sequence to the end of a block. */
typedef struct prefix_key {
    uint64_t low;
    uint64_t high;
} prefix_key;

/* Sets a sequence's blocks, from the one that holds position `start` on, apart from those with
 * another key or start. All zero is none. */
typedef struct prefix_salt {
    prefix_key key;
    int32_t start;
} prefix_salt;

typedef struct block_content {
    prefix_key key;
    prefix_key parent;
    const int32_t *tokens;
} block_content;

typedef struct block_pool {
    struct pool_block *blocks;
    int32_t *tokens; /* block_size for each published block */
    int32_t *buckets;
    uint32_t bucket_count; /* doubles as more blocks are used */
    int32_t block_size;
    int32_t capacity; /* ids run from 1 to this */
    int32_t touched;  /* higher ids have never been used */
    int32_t first_free;
    int32_t held;
    int32_t cached;
    int32_t max_cached; /* with more cached blocks than this, the pool stops growing */
} block_pool;

/* False if memory ran out. Either way, block_pool_free releases it. */
bool block_pool_init(block_pool *pool, int32_t capacity, int32_t block_size);
void block_pool_free(block_pool *pool);

static inline int32_t block_pool_available(const block_pool *pool) {
    return pool->capacity - pool->held;
}

/* Holds a block for writing: a freed one, or else an untouched one, or else the cached one that was
 * released longest ago. Over max_cached, a cached one goes before an untouched one. One must be
 * available. */
int32_t block_pool_take(block_pool *pool);
void block_pool_share(block_pool *pool, int32_t block);
void block_pool_release(block_pool *pool, int32_t block);

/* Borrows the tokens, of which there are block_size. */
block_content block_pool_content(const block_pool *pool, prefix_key parent, const int32_t *tokens);

/* The same for one column of a whole sequence. */
block_content block_pool_column(const block_pool *pool, prefix_salt salt, prefix_key parent,
                                const int32_t *tokens, int32_t column);

/* NULL_BLOCK if no published block has this content. */
int32_t block_pool_find(const block_pool *pool, const block_content *content);

/* The key of a published block. */
prefix_key block_pool_key(const block_pool *pool, int32_t block);

/* The step that completes a published block; 0 if the block is not published. */
uint64_t block_pool_step(const block_pool *pool, int32_t block);

int32_t block_pool_holders(const block_pool *pool, int32_t block);

/* Withdraws one published block. If it is held, it stays so. */
void block_pool_unpublish(block_pool *pool, int32_t block);

static inline bool same_key(prefix_key a, prefix_key b) {
    return a.low == b.low && a.high == b.high;
}

/* Lets a held block be found. `step` numbers the step that completes it, from 1. */
void block_pool_publish(block_pool *pool, int32_t block, const block_content *content,
                        uint64_t step);

/* Withdraws the blocks of this step and later ones. Those that are held stay held. */
void block_pool_withdraw(block_pool *pool, uint64_t first_step);

#endif
