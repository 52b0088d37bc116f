/* Joining what was heard in overlapping windows. All text here is valid UTF-8. */
#ifndef FERRULE_GRANITE_TRANSCRIPT_H
#define FERRULE_GRANITE_TRANSCRIPT_H

#include <ferrule/base.h>
#include <stdbool.h>

/* All zeroes is empty; free(data) releases it. */
typedef struct transcript {
    char *data;
    size_t size;
} transcript;

/* Adds these words with single spaces, but for the first ones if they repeat its last ones. */
fr_status transcript_merge(transcript *self, const char *text, size_t size, fr_error *error);

/* Makes it this text, without the white space at either end. */
fr_status transcript_set_trimmed(transcript *self, const char *text, size_t size, fr_error *error);

#endif
