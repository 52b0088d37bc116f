/* Replacing every match of a pattern, which other steps do too. */
#ifndef FERRULE_TEXT_REPLACE_H
#define FERRULE_TEXT_REPLACE_H

#include "text/pipeline.h"

typedef struct replacement {
    pattern sought;
    span content;
} replacement;

fr_status replace_all(const replacement *rule, piece in, piece_buffer *out, match_memory *matches,
                      fr_error *error);

/* Does so as a decoder, and passes the result on. */
fr_status replace_decoded(const replacement *rule, decode_event event, span text, decoder *stage);

#endif
