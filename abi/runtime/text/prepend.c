/* The Prepend normalizer. */
#include "text/pipeline.h"

static void read_prefix(fields *in, void *settings) {
    *(span *)settings = fields_text(in, "prepend");
}

static fr_status prepend(const void *settings, piece in, piece_buffer *out, match_memory *matches,
                         fr_error *error) {
    (void)matches;
    return piece_append_prefixed(out, *(const span *)settings, in, error);
}

const text_step_type prepend_step = {"Prepend", sizeof(span), read_prefix, .normalize = prepend};
