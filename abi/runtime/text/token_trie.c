#include "text/token_trie.h"

#include "text/utf8.h"

#include <stdlib.h>

enum { FIRST_SLOT_COUNT = 64 };

static bool resize(token_trie *trie, size_t slot_count) {
    token_trie larger = {calloc(slot_count, sizeof(trie_edge)), slot_count, trie->edge_count};
    if (!larger.slots) {
        return false;
    }
    for (size_t i = 0; i < trie->slot_count; i++) {
        trie_edge edge = trie->slots[i];
        if (edge.to != TRIE_ROOT) {
            *token_trie_slot(&larger, edge.from, edge.character) = edge;
        }
    }
    free(trie->slots);
    *trie = larger;
    return true;
}

static bool add_token(token_trie *trie, span text, int32_t id) {
    uint32_t node = TRIE_ROOT;
    for (size_t offset = 0; offset < text.size;) {
        if (trie->edge_count >= trie->slot_count / 2 && !resize(trie, trie->slot_count * 2)) {
            return false;
        }
        int32_t character = utf8_next(text, &offset);
        trie_edge *edge = token_trie_slot(trie, node, character);
        if (edge->to == TRIE_ROOT) {
            *edge = (trie_edge){node, character, ++trie->edge_count, NO_TOKEN};
        }
        if (offset == text.size) {
            edge->token = id;
        }
        node = edge->to;
    }
    return true;
}

fr_status token_trie_build(token_trie *trie, const vocabulary *tokens, fr_error *error) {
    size_t slot_count = FIRST_SLOT_COUNT;
    while (slot_count < 2 * tokens->ids.count) {
        slot_count *= 2;
    }
    bool built = resize(trie, slot_count);
    for (size_t i = 0; built && i < tokens->ids.count; i++) {
        built = add_token(trie, text_list_get(&tokens->texts, i), tokens->ids.items[i]);
    }
    return built ? FR_OK : FR_FAIL_MEMORY(error);
}

void token_trie_release(token_trie *trie) { free(trie->slots); }
