/* The block pool and the prefix cache, without a model. */
#include "engine/block_tables.h"
#include "unit.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static const int32_t counting[] = {1,  2,  3,  4,  5,  6,  7,  8,  9,  10, 11, 12, 13,
                                   14, 15, 16, 17, 18, 19, 20, 21, 22, 23, 24, 25, 26};

/* A second block size of 0 leaves that group out. */
static block_tables make_tables(int32_t cache_tokens, int32_t block_size, int32_t second_size) {
    group_settings groups[] = {{block_size, cache_tokens}, {second_size, cache_tokens}};
    engine_settings settings = {.groups = groups,
                                .group_count = (block_size > 0) + (second_size > 0),
                                .cache_tokens = cache_tokens,
                                .max_length = cache_tokens,
                                .max_sequences = 4};
    block_tables tables;
    assert_true(block_tables_init(&tables, &settings, (prefix_key){1, 2}));
    return tables;
}

static int32_t compute(block_tables *tables, const int32_t *tokens, int32_t count, uint64_t step) {
    int32_t row = block_tables_open(tables, (prefix_salt){0});
    assert_true(block_tables_reserve(tables, row, 0, count));
    block_tables_publish(tables, row, tokens, count, count, step);
    return row;
}

static int32_t hit_length(block_tables *tables, const int32_t *tokens, int32_t count) {
    int32_t row = block_tables_open(tables, (prefix_salt){0});
    int32_t length = block_tables_match(tables, row, tokens, count);
    block_tables_reuse(tables, row, length);
    block_tables_close(tables, row);
    return length;
}

static void assert_counts(const block_tables *tables, int64_t held, int64_t cached) {
    assert_int_equal(block_tables_count(tables).held, held);
    assert_int_equal(block_tables_count(tables).cached, cached);
}

static void takes_freed_then_fresh_then_cached_blocks(void **state) {
    (void)state;
    block_pool pool;
    assert_true(block_pool_init(&pool, 3, 2));
    int32_t cached = block_pool_take(&pool);
    int32_t freed = block_pool_take(&pool);
    block_content content = block_pool_content(&pool, (prefix_key){0}, counting);
    block_pool_publish(&pool, cached, &content, 1);
    block_pool_release(&pool, freed);
    block_pool_release(&pool, cached);
    assert_int_equal(block_pool_available(&pool), 3);

    assert_int_equal(block_pool_take(&pool), freed);
    assert_int_equal(block_pool_take(&pool), 3);
    assert_int_equal(block_pool_find(&pool, &content), cached);
    assert_int_equal(block_pool_take(&pool), cached);
    assert_int_equal(block_pool_find(&pool, &content), NULL_BLOCK);
    assert_int_equal(block_pool_available(&pool), 0);
    block_pool_free(&pool);
}

static void over_its_allowance_a_pool_evicts_before_it_grows(void **state) {
    (void)state;
    block_tables tables = make_tables(400, 4, 0);
    block_pool *pool = &tables.groups[0].pool;
    pool->max_cached = 4;
    for (int32_t i = 0; i < 10; i++) {
        block_tables_close(&tables, compute(&tables, counting + i, 8, 1));
    }
    assert_int_equal(pool->touched, 4 + 2);
    assert_int_equal(hit_length(&tables, counting + 6, 8), 0);
    assert_int_equal(hit_length(&tables, counting + 7, 8), 8);

    assert_true(
        block_tables_reserve(&tables, block_tables_open(&tables, (prefix_salt){0}), 0, 400));
    assert_counts(&tables, 100, 0);
    block_tables_free(&tables);
}

static void an_equal_key_alone_is_no_hit(void **state) {
    (void)state;
    block_pool pool;
    assert_true(block_pool_init(&pool, 2, 2));
    block_content content = block_pool_content(&pool, (prefix_key){7, 7}, counting);
    block_pool_publish(&pool, block_pool_take(&pool), &content, 1);
    block_content other_tokens = {content.key, content.parent, counting + 1};
    block_content other_parent = {content.key, {7, 8}, counting};
    assert_int_equal(block_pool_find(&pool, &content), 1);
    assert_int_equal(block_pool_find(&pool, &other_tokens), NULL_BLOCK);
    assert_int_equal(block_pool_find(&pool, &other_parent), NULL_BLOCK);
    block_pool_free(&pool);
}

static long resident_bytes(void) {
    char line[128];
    FILE *file = fopen("/proc/self/statm", "r");
    assert_non_null(file);
    assert_non_null(fgets(line, sizeof line, file));
    assert_int_equal(fclose(file), 0);
    return strtol(strchr(line, ' '), NULL, 10) * sysconf(_SC_PAGESIZE);
}

static void a_large_pool_touches_only_what_it_uses(void **state) {
    (void)state;
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
    skip(); /* their shadow memory is resident */
#endif
    long before = resident_bytes();
    block_pool pool;
    assert_true(block_pool_init(&pool, 4000000, 16));
    prefix_key parent = {0};
    for (int32_t i = 1; i <= 5000; i++) {
        block_content content = block_pool_content(&pool, parent, counting);
        block_pool_publish(&pool, block_pool_take(&pool), &content, 1);
        parent = content.key;
    }
    assert_true(resident_bytes() - before < 12 << 20); /* of 500 MB reserved */
    parent = (prefix_key){0};
    for (int32_t i = 1; i <= 5000; i++) {
        block_content content = block_pool_content(&pool, parent, counting);
        assert_int_equal(block_pool_find(&pool, &content), i);
        parent = content.key;
    }
    block_pool_free(&pool);
}

static void only_whole_blocks_after_the_same_prefix_hit(void **state) {
    (void)state;
    block_tables tables = make_tables(64, 4, 0);
    int32_t row = compute(&tables, counting, 14, 1);
    assert_int_equal(hit_length(&tables, counting, 26), 12);
    assert_counts(&tables, 4, 0);
    block_tables_close(&tables, row);
    assert_counts(&tables, 0, 3);

    assert_int_equal(hit_length(&tables, counting, 11), 8);
    assert_int_equal(hit_length(&tables, counting + 4, 8), 0);
    assert_int_equal(hit_length(&tables, (int32_t[]){1, 2, 3, 4, 5, 6, 7, 0, 9, 10, 11, 12}, 12),
                     4);
    block_tables_free(&tables);
}

static void evicts_the_least_recent_sequence_from_its_tail(void **state) {
    (void)state;
    block_tables tables = make_tables(24, 4, 0);
    block_tables_close(&tables, compute(&tables, counting, 12, 1));
    block_tables_close(&tables, compute(&tables, counting + 1, 12, 2));
    assert_int_equal(hit_length(&tables, counting, 12), 12);
    compute(&tables, counting + 2, 8, 3);
    assert_int_equal(hit_length(&tables, counting + 1, 12), 4);
    assert_int_equal(hit_length(&tables, counting, 12), 12);
    block_tables_free(&tables);
}

static void a_recomputed_block_replaces_its_idle_twin(void **state) {
    (void)state;
    block_tables tables = make_tables(12, 4, 0);
    block_tables_close(&tables, compute(&tables, counting, 4, 1));
    block_tables_close(&tables, compute(&tables, counting, 8, 2));
    assert_counts(&tables, 0, 2);
    compute(&tables, counting + 1, 8, 3);
    assert_int_equal(hit_length(&tables, counting, 8), 4);
    block_tables_free(&tables);
}

static void groups_hit_at_a_common_boundary(void **state) {
    (void)state;
    block_tables tables = make_tables(48, 4, 6);
    block_tables_close(&tables, compute(&tables, counting, 26, 1));
    assert_int_equal(hit_length(&tables, counting, 26), 24);
    assert_int_equal(hit_length(&tables, counting, 23), 12);
    assert_int_equal(hit_length(&tables, counting, 11), 0);
    assert_counts(&tables, 0, 6 + 4);
    block_tables_free(&tables);
}

static void reserves_in_every_group_or_in_none(void **state) {
    (void)state;
    block_tables tables = make_tables(16, 2, 8);
    compute(&tables, counting, 1, 1);
    int32_t row = block_tables_open(&tables, (prefix_salt){0});
    assert_false(block_tables_reserve(&tables, row, 0, 9));
    assert_counts(&tables, 2, 0);
    assert_true(block_tables_reserve(&tables, row, 0, 8));
    assert_counts(&tables, 2 + 4 + 1, 0);
    block_tables_free(&tables);
}

static void withdraws_a_step_and_those_after_it(void **state) {
    (void)state;
    block_tables tables = make_tables(64, 4, 0);
    int32_t row = compute(&tables, counting, 4, 1);
    assert_true(block_tables_reserve(&tables, row, 0, 12));
    block_tables_publish(&tables, row, counting, 12, 12, 2);
    block_tables_close(&tables, compute(&tables, counting + 1, 8, 3));
    block_tables_withdraw(&tables, 2);
    assert_int_equal(hit_length(&tables, counting, 12), 4);
    assert_int_equal(hit_length(&tables, counting + 1, 8), 0);
    assert_counts(&tables, 3, 0);
    block_tables_close(&tables, row);
    assert_counts(&tables, 0, 1);
    block_tables_free(&tables);
}

static void a_model_without_a_cache_needs_no_blocks(void **state) {
    (void)state;
    block_tables tables = make_tables(0, 0, 0);
    compute(&tables, counting, 26, 1);
    assert_int_equal(hit_length(&tables, counting, 26), 26); /* it limits no hit on a state */
    assert_int_equal(block_tables_count(&tables).total, 0);
    block_tables_free(&tables);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(takes_freed_then_fresh_then_cached_blocks),
        cmocka_unit_test(over_its_allowance_a_pool_evicts_before_it_grows),
        cmocka_unit_test(an_equal_key_alone_is_no_hit),
        cmocka_unit_test(a_large_pool_touches_only_what_it_uses),
        cmocka_unit_test(only_whole_blocks_after_the_same_prefix_hit),
        cmocka_unit_test(evicts_the_least_recent_sequence_from_its_tail),
        cmocka_unit_test(a_recomputed_block_replaces_its_idle_twin),
        cmocka_unit_test(groups_hit_at_a_common_boundary),
        cmocka_unit_test(reserves_in_every_group_or_in_none),
        cmocka_unit_test(withdraws_a_step_and_those_after_it),
        cmocka_unit_test(a_model_without_a_cache_needs_no_blocks),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
