/* Cutting a text into the matches of a literal or a regular expression, and the gaps between. */
#ifndef FERRULE_TEXT_PATTERN_H
#define FERRULE_TEXT_PATTERN_H

#include "text/fields.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

typedef struct pattern {
    span source;       /* borrowed */
    pcre2_code *regex; /* NULL if the source is a literal, which is then not empty */
} pattern;

/* These two record their faults in `in`. The first reads the field "pattern". */
void pattern_read(fields *in, pattern *result);
void pattern_compile(fields *in, span regex, pattern *result);
void pattern_release(pattern *compiled);

/* What matching writes to, so that threads can share a pattern. All zeroes is ready for use. */
typedef struct match_memory {
    pcre2_match_data *data;
    pcre2_match_context *context;
    pcre2_jit_stack *stack;
    size_t stack_size;
} match_memory;

void match_memory_release(match_memory *memory);

typedef fr_status segment_visitor(void *context, size_t start, size_t end, bool is_match);

/* Visits each match and each gap in order. A match may be empty, a gap is not. The text must be
 * valid UTF-8. The visitor may use the same memory for another scan. */
fr_status pattern_scan(const pattern *sought, span text, match_memory *memory,
                       segment_visitor *visit, void *context, fr_error *error);

#endif
