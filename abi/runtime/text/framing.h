/* What happens to the ids of a whole text: post_processor, truncation and padding. */
#ifndef FERRULE_TEXT_FRAMING_H
#define FERRULE_TEXT_FRAMING_H

#include "text/fields.h"
#include "text/vocabulary.h"

typedef struct framing {
    id_list before;
    id_list after;
    size_t max_length; /* past which the file asks for ids to be dropped, or SIZE_MAX */
} framing;

/* Reads those three fields of the file. Release the result even after a failure. */
fr_status framing_read(fields *file, framing *frame);
void framing_release(framing *frame);

#endif
