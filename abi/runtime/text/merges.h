/* The ranked merges of byte-pair encoding, and applying them to a run of tokens. */
#ifndef FERRULE_TEXT_MERGES_H
#define FERRULE_TEXT_MERGES_H

#include "text/vocabulary.h"

typedef struct merge_table {
    struct merge *slots;
    size_t slot_count;
    uint64_t *seams; /* a bit for each hashed pair of characters that some merge brings together */
    /* Instead of the slots: a pair merges if its text is a token, with that token's rank. */
    const vocabulary *tokens;
    uint32_t *ranks;
} merge_table;

/* Release the table even after a failure. */
fr_status merge_table_build(merge_table *table, const text_list *merges, const vocabulary *tokens,
                            fr_error *error);
/* As SentencePiece does: the highest score first. Borrows the tokens. */
fr_status merge_table_by_scores(merge_table *table, const score_list *scores,
                                const vocabulary *tokens, fr_error *error);
void merge_table_release(merge_table *table);

/* False if no merge joins a token that ends in one character to a token that starts with the other.
 * What lies on the two sides of such a place can be merged separately. */
bool merge_may_cross(const merge_table *table, int32_t before, int32_t after);

/* All zeroes is ready for use. */
typedef struct merge_scratch {
    ARRAY(struct merge_link) links;
    ARRAY(uint64_t) tree;
} merge_scratch;

void merge_scratch_release(merge_scratch *scratch);

/* Merges the ids from `start` on in place: the lowest rank first, and the leftmost among equals. */
fr_status merge_run(const merge_table *table, id_list *ids, size_t start, merge_scratch *scratch,
                    fr_error *error);

#endif
