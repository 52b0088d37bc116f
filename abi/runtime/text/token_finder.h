/* Finding added tokens in a text: the leftmost first, and the longest among those. */
#ifndef FERRULE_TEXT_TOKEN_FINDER_H
#define FERRULE_TEXT_TOKEN_FINDER_H

#include "text/vocabulary.h"

typedef struct added_token {
    span text; /* borrowed, and not empty */
    int32_t id;
    bool single_word;
    bool lstrip;
    bool rstrip;
} added_token;

/* Push the tokens, then call token_finder_index. Sorted, they serve as a trie. */
typedef struct token_finder {
    ARRAY(added_token) tokens;
    uint32_t first_byte_starts[257];
} token_finder;

/* FR_BAD_FILE if two tokens have the same text. */
fr_status token_finder_index(token_finder *finder, fr_error *error);

typedef struct token_search {
    const token_finder *finder;
    span text;
    size_t position;  /* where the search goes on */
    size_t taken;     /* the end of the last token, with the spaces that it strips */
    size_t space_end; /* of the last run of spaces measured, so that none is measured twice */
} token_search;

/* The text from start to end comes before the token, whose id is NO_TOKEN if none is left. */
typedef struct token_find {
    size_t start;
    size_t end;
    int32_t id;
} token_find;

token_find token_search_next(token_search *search);

#endif
