/* The ids that the post_processor puts around those of a text. */
#ifndef FERRULE_TEXT_FRAMING_H
#define FERRULE_TEXT_FRAMING_H

#include "text/fields.h"
#include "text/vocabulary.h"

typedef struct framing {
    id_list before;
    id_list after;
    bool cuts_left; /* the direction of the file's own truncation */
} framing;

/* Reads that field of the file. Release the result even after a failure. */
fr_status framing_read(fields *file, framing *frame);
void framing_release(framing *frame);

#endif
