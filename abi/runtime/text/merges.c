#include "text/merges.h"

#include "text/utf8.h"

#include <stdlib.h>

enum { SEAM_HASH_BITS = 20, MAX_MERGES = 1 << 28 };

typedef struct merge {
    int32_t left;
    int32_t right;
    int32_t result;
    uint32_t rank; /* from 1; 0 marks an empty slot */
} merge;

static uint32_t hash_pair(int32_t left, int32_t right) {
    uint64_t mixed = ((uint64_t)left << 32 | (uint32_t)right) * 0x9E3779B97F4A7C15U;
    return (uint32_t)((mixed ^ mixed >> 32) * 0x9E3779B97F4A7C15U >> 32);
}

/* The slot that holds the pair, or else the empty one where it belongs. */
static merge *find_slot(const merge_table *table, int32_t left, int32_t right) {
    size_t index = (size_t)((uint64_t)hash_pair(left, right) * table->slot_count >> 32);
    for (;; index = index + 1 < table->slot_count ? index + 1 : 0) {
        merge *slot = &table->slots[index];
        if (slot->rank == 0 || (slot->left == left && slot->right == right)) {
            return slot;
        }
    }
}

static uint32_t seam_bit(int32_t before, int32_t after) {
    return hash_pair(before, after) >> (32 - SEAM_HASH_BITS);
}

bool merge_may_cross(const merge_table *table, int32_t before, int32_t after) {
    uint32_t bit = seam_bit(before, after);
    return table->seams[bit / 64] >> bit % 64 & 1;
}

static void add_seam(merge_table *table, span left, span right) {
    size_t left_end = left.size;
    size_t right_start = 0;
    uint32_t bit = seam_bit(utf8_previous(left, &left_end), utf8_next(right, &right_start));
    table->seams[bit / 64] |= (uint64_t)1 << bit % 64;
}

static fr_status add_merge(merge_table *table, const text_list *merges, size_t index,
                           const vocabulary *tokens, fr_error *error) {
    span left = text_list_get(merges, 2 * index);
    span right = text_list_get(merges, 2 * index + 1);
    /* The list keeps the two next to each other, so their join needs no copy. */
    span texts[] = {left, right, {left.data, left.size + right.size}};
    int32_t ids[COUNT_OF(texts)];
    for (size_t i = 0; i < COUNT_OF(texts); i++) {
        ids[i] = vocabulary_id(tokens, texts[i]);
        if (ids[i] == NO_TOKEN) {
            return FR_FAIL(error, FR_BAD_FILE,
                           "model.merges: entry %zu needs \"%.*s\", which is not in model.vocab",
                           index, QUOTED(texts[i]));
        }
    }
    if (left.size == 0 || right.size == 0) {
        return FR_FAIL(error, FR_BAD_FILE, "model.merges: entry %zu has an empty token", index);
    }
    *find_slot(table, ids[0], ids[1]) = (merge){ids[0], ids[1], ids[2], (uint32_t)index + 1};
    add_seam(table, left, right);
    return FR_OK;
}

fr_status merge_table_build(merge_table *table, const text_list *merges, const vocabulary *tokens,
                            fr_error *error) {
    size_t count = merges->ends.count / 2;
    if (count > MAX_MERGES) {
        return FR_FAIL(error, FR_UNSUPPORTED, "model.merges has over %d entries", MAX_MERGES);
    }
    table->slot_count = 2 * count + 1;
    table->slots = calloc(table->slot_count, sizeof *table->slots);
    table->seams = calloc((1 << SEAM_HASH_BITS) / 64, sizeof *table->seams);
    if (!table->slots || !table->seams) {
        return FR_FAIL_MEMORY(error);
    }
    for (size_t i = 0; i < count; i++) {
        FR_TRY(add_merge(table, merges, i, tokens, error));
    }
    return FR_OK;
}

/* The bits of a float, turned so that a higher one is less. Only a NaN would give 0. */
static uint32_t rank_of(float score) {
    uint32_t bits = 0;
    if (score != 0) {
        memcpy(&bits, &score, sizeof bits);
    }
    return bits >> 31 ? bits : INT32_MAX - bits;
}

fr_status merge_table_by_scores(merge_table *table, const score_list *scores,
                                const vocabulary *tokens, fr_error *error) {
    table->tokens = tokens;
    table->ranks = calloc(scores->count, sizeof *table->ranks);
    table->seams = calloc((1 << SEAM_HASH_BITS) / 64, sizeof *table->seams);
    if (!table->ranks || !table->seams) {
        return FR_FAIL_MEMORY(error);
    }
    for (size_t i = 0; i < tokens->ids.count; i++) {
        span text = text_list_get(&tokens->texts, i);
        int32_t id = tokens->ids.items[i];
        size_t cut = 0;
        table->ranks[id] = rank_of((float)scores->items[id]);
        for (utf8_next(text, &cut); cut < text.size; utf8_next(text, &cut)) {
            add_seam(table, span_between(text, 0, cut), span_from(text, cut));
        }
    }
    return FR_OK;
}

static merge find_by_text(const merge_table *table, int32_t left, int32_t right) {
    const vocabulary *tokens = table->tokens;
    span first = text_list_get(&tokens->texts, vocabulary_position(tokens, left));
    span second = text_list_get(&tokens->texts, vocabulary_position(tokens, right));
    char joined[2 * MAX_TOKEN_BYTES];
    memcpy(mempcpy(joined, first.data, first.size), second.data, second.size);
    int32_t id = vocabulary_id(tokens, (span){joined, first.size + second.size});
    return (merge){left, right, id, id == NO_TOKEN ? 0 : table->ranks[id]};
}

void merge_table_release(merge_table *table) {
    free(table->ranks);
    free(table->slots);
    free(table->seams);
}

/* A token's living neighbours, and what it would become by merging with the next. */
typedef struct merge_link {
    uint32_t previous;
    uint32_t next;
    int32_t result;
} merge_link;

/* The candidates are the leaves of a tournament tree, each its rank above its position, so the root
 * is the next merge. Unlike a heap's, its updates lie close together and leave no stale entry. */
typedef struct merging {
    const merge_table *table;
    int32_t *ids;
    merge_link *links;
    uint64_t *tree;
    uint32_t count;
} merging;

#define NO_CANDIDATE UINT64_MAX

static uint64_t find_candidate(const merging *run, uint32_t position) {
    merge_link *link = &run->links[position];
    if (link->next == run->count) {
        return NO_CANDIDATE;
    }
    int32_t left = run->ids[position];
    int32_t right = run->ids[link->next];
    merge found = run->table->ranks ? find_by_text(run->table, left, right)
                                    : *find_slot(run->table, left, right);
    link->result = found.result;
    return found.rank ? (uint64_t)found.rank << 32 | position : NO_CANDIDATE;
}

static uint64_t winner(uint64_t one, uint64_t other) { return one < other ? one : other; }

static void set_candidate(const merging *run, uint32_t position, uint64_t candidate) {
    uint64_t *tree = run->tree;
    for (size_t node = (size_t)run->count + position; tree[node] != candidate; node /= 2) {
        tree[node] = candidate;
        if (node == 1) {
            break;
        }
        candidate = winner(candidate, tree[node ^ 1]);
    }
}

static void start_tournament(const merging *run) {
    for (uint32_t i = 0; i < run->count; i++) {
        run->links[i] = (merge_link){i - 1, i + 1};
        run->tree[(size_t)run->count + i] = find_candidate(run, i);
    }
    for (size_t node = run->count - 1; node > 0; node--) {
        run->tree[node] = winner(run->tree[2 * node], run->tree[2 * node + 1]);
    }
}

static void merge_with_next(const merging *run, uint32_t position) {
    merge_link *link = &run->links[position];
    uint32_t absorbed = link->next;
    run->ids[position] = link->result;
    link->next = run->links[absorbed].next;
    if (link->next < run->count) {
        run->links[link->next].previous = position;
    }
    /* While the old winner is still in place, these two stop where they meet its path. */
    set_candidate(run, absorbed, NO_CANDIDATE);
    if (position > 0) {
        set_candidate(run, link->previous, find_candidate(run, link->previous));
    }
    set_candidate(run, position, find_candidate(run, position));
}

fr_status merge_run(const merge_table *table, id_list *ids, size_t start, merge_scratch *scratch,
                    fr_error *error) {
    size_t count = ids->count - start;
    if (count < 2) {
        return FR_OK;
    }
    if (count > INT32_MAX) {
        return FR_FAIL(error, FR_UNSUPPORTED, "the text has a word of %zu characters", count);
    }
    if (!ARRAY_RESERVE(&scratch->links, count) || !ARRAY_RESERVE(&scratch->tree, 2 * count)) {
        return FR_FAIL_MEMORY(error);
    }
    merging run = {table, ids->items + start, scratch->links.items, scratch->tree.items,
                   (uint32_t)count};
    start_tournament(&run);
    while (run.tree[1] != NO_CANDIDATE) {
        merge_with_next(&run, (uint32_t)run.tree[1]);
    }
    ids->count = start;
    for (uint32_t i = 0; i < run.count; i = run.links[i].next) {
        ids->items[ids->count++] = run.ids[i];
    }
    return FR_OK;
}

void merge_scratch_release(merge_scratch *scratch) {
    free(scratch->links.items);
    free(scratch->tree.items);
}
