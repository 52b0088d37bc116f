/* Splitting a piece at the matches of a pattern, which other pre-tokenizers do too. */
#ifndef FERRULE_TEXT_SPLIT_H
#define FERRULE_TEXT_SPLIT_H

#include "text/pipeline.h"

/* What becomes of a delimiter. */
typedef enum split_behavior {
    SPLIT_ISOLATED,
    SPLIT_REMOVED,
    SPLIT_MERGED_WITH_PREVIOUS,
    SPLIT_MERGED_WITH_NEXT,
    SPLIT_CONTIGUOUS,
} split_behavior;

typedef struct split_rule {
    pattern delimiter;
    split_behavior behavior;
    bool invert; /* the gaps are the delimiters */
} split_rule;

fr_status split_by_rule(const split_rule *rule, piece in, splitter *out);

#endif
