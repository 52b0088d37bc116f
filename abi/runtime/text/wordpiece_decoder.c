/* The WordPiece decoder: a token loses the prefix, or else gets a space before it. */
#include "text/replace.h"

typedef struct wordpiece_decoder {
    span prefix;
    bool cleanup;
} wordpiece_decoder;

static void read_settings(fields *in, void *settings) {
    wordpiece_decoder *self = settings;
    self->prefix = fields_text(in, "prefix");
    self->cleanup = fields_required_bool(in, "cleanup");
}

/* The rules apply in order, and within one token only. The text is in the first scratch buffer. */
static fr_status clean_up(step_work *work) {
    static const char *const rules[][2] = {
        {" .", "."},   {" ?", "?"},     {" !", "!"},     {" ,", ","},
        {" ' ", "'"},  {" n't", "n't"}, {" 'm", "'m"},   {" do not", " don't"},
        {" 's", "'s"}, {" 've", "'ve"}, {" 're", "'re"},
    };
    for (size_t i = 0; i < COUNT_OF(rules); i++) {
        replacement rule = {{{rules[i][0], strlen(rules[i][0])}},
                            {rules[i][1], strlen(rules[i][1])}};
        piece_buffer before = work->scratch[0];
        work->scratch[0] = work->scratch[1];
        work->scratch[1] = before;
        work->scratch[0].text.count = 0;
        FR_TRY(replace_all(&rule, buffer_piece(&before), &work->scratch[0], work->matches,
                           work->error));
    }
    return FR_OK;
}

static fr_status decode(const void *settings, decode_event event, span text, decoder *stage) {
    const wordpiece_decoder *self = settings;
    if (event != DECODE_TOKEN) {
        return FR_OK;
    }
    step_work *work = &stage->work;
    bool continues = stage->state.started && span_starts_with(text, self->prefix);
    span space = stage->state.started && !continues ? SPAN(" ") : SPAN("");
    piece rest = {span_from(text, continues ? self->prefix.size : 0)};
    stage->state.started = true;
    FR_TRY(piece_append_prefixed(&work->scratch[0], space, rest, work->error));
    if (self->cleanup) {
        FR_TRY(clean_up(work));
    }
    return decoder_emit(stage, DECODE_TOKEN, buffer_span(&work->scratch[0].text));
}

const text_step_type wordpiece_step = {"WordPiece", sizeof(wordpiece_decoder), read_settings,
                                       .decode = decode,
                                       .accepts_fragments = never_accepts_fragments};
