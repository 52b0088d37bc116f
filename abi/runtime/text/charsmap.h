/* SentencePiece's table of replacements. In base64 it holds a size, a double-array trie of that
 * many bytes, and the replacements, each ended by NUL. */
#ifndef FERRULE_TEXT_CHARSMAP_H
#define FERRULE_TEXT_CHARSMAP_H

#include "text/span.h"

typedef struct charsmap {
    text_buffer bytes;
    span units;
    span replacements;
} charsmap;

/* Release the map even after a failure. */
fr_status charsmap_decode(span base64, charsmap *map, fr_error *error);
void charsmap_release(charsmap *map);

/* The replacement for the shortest rule that the text starts with. False if there is none. */
bool charsmap_find(const charsmap *map, span text, span *replacement);

#endif
