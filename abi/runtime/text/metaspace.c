/* The Metaspace pre-tokenizer and decoder: a visible marker stands for each space. */
#include "text/replace.h"
#include "text/split.h"

typedef enum prepend_scheme { PREPEND_ALWAYS, PREPEND_FIRST, PREPEND_NEVER } prepend_scheme;

typedef struct metaspace {
    span marker;
    prepend_scheme scheme;
    bool split;
} metaspace;

static void read_settings(fields *in, void *settings) {
    static const char *const schemes[] = {"always", "first", "never", NULL};
    metaspace *self = settings;
    self->marker = fields_character(in, "replacement");
    self->scheme = (prepend_scheme)fields_choice(in, "prepend_scheme", schemes, PREPEND_ALWAYS);
    self->split = fields_bool(in, "split", true);
    fields_any(in, "str_rep"); /* older files repeat the replacement here */
    if (!fields_bool(in, "add_prefix_space", true) && self->scheme != PREPEND_NEVER) {
        fields_fail(in, FR_BAD_FILE, "add_prefix_space is false, but prepend_scheme is not never");
    }
}

static bool needs_prefix(const metaspace *self, piece in) {
    bool wanted = self->scheme == PREPEND_ALWAYS || (self->scheme == PREPEND_FIRST && in.lead > 0);
    return wanted && in.text.data[0] != ' ' && !span_starts_with(in.text, self->marker);
}

static fr_status split(const void *settings, piece in, splitter *out) {
    const metaspace *self = settings;
    piece_buffer *marked = &out->work.scratch[0];
    if (needs_prefix(self, in)) {
        FR_TRY(buffer_append(&marked->text, self->marker, out->work.error));
    }
    replacement mark_spaces = {{SPAN(" ")}, self->marker};
    FR_TRY(replace_all(&mark_spaces, in, marked, out->work.matches, out->work.error));
    if (!self->split) {
        return splitter_emit(out, buffer_piece(marked));
    }
    split_rule before_markers = {{self->marker}, SPLIT_MERGED_WITH_NEXT};
    return split_by_rule(&before_markers, buffer_piece(marked), out);
}

/* The first token loses all its markers, not only a leading one, as in the tokenizers package. */
static fr_status decode(const void *settings, decode_event event, span text, decoder *stage) {
    const metaspace *self = settings;
    bool drop = !stage->state.started && self->scheme != PREPEND_NEVER;
    if (event == DECODE_TOKEN) {
        stage->state.started = true;
    }
    replacement unmark = {{self->marker}, drop ? SPAN("") : SPAN(" ")};
    return replace_decoded(&unmark, event, text, stage);
}

const text_step_type metaspace_step = {"Metaspace", sizeof(metaspace), read_settings,
                                       .split = split, .decode = decode};
