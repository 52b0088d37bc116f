/* Finding all the tokens that a text starts with, one character at a time. */
#ifndef FERRULE_TEXT_TOKEN_TRIE_H
#define FERRULE_TEXT_TOKEN_TRIE_H

#include "text/vocabulary.h"

enum { TRIE_ROOT = 0 };

typedef struct trie_edge {
    uint32_t from;
    int32_t character;
    uint32_t to;   /* TRIE_ROOT in an empty slot */
    int32_t token; /* that ends here, or NO_TOKEN */
} trie_edge;

/* The edges lie in one hash table, so a step is one probe even below a node of 10,000 children. */
typedef struct token_trie {
    trie_edge *slots;
    size_t slot_count;
    uint32_t edge_count;
} token_trie;

/* Of two tokens with one text, the later is found. Release the trie even after a failure. */
fr_status token_trie_build(token_trie *trie, const vocabulary *tokens, fr_error *error);
void token_trie_release(token_trie *trie);

/* The slot that holds the edge, or else the empty one where it belongs. */
static inline trie_edge *token_trie_slot(const token_trie *trie, uint32_t from, int32_t character) {
    uint64_t key = (uint64_t)from << 21 | (uint32_t)character;
    for (size_t probe = key * 0x9E3779B97F4A7C15U >> 32;; probe++) {
        trie_edge *slot = &trie->slots[probe & (trie->slot_count - 1)];
        if (slot->to == TRIE_ROOT || (slot->from == from && slot->character == character)) {
            return slot;
        }
    }
}

/* Follows the character from *node, and gives the token that ends there or NO_TOKEN. False if no
 * token goes on that way. */
static inline bool token_trie_step(const token_trie *trie, uint32_t *node, int32_t character,
                                   int32_t *token) {
    const trie_edge *edge = token_trie_slot(trie, *node, character);
    *node = edge->to;
    *token = edge->token;
    return edge->to != TRIE_ROOT;
}

#endif
