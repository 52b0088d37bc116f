/* The Strip decoder: removes up to so many of one character from each end of each token. */
#include "text/pipeline.h"
#include "text/utf8.h"

typedef struct strip {
    span content;
    size_t start;
    size_t stop;
} strip;

static void read_settings(fields *in, void *settings) {
    strip *self = settings;
    self->content = fields_character(in, "content");
    self->start = fields_count(in, "start");
    self->stop = fields_count(in, "stop");
}

static fr_status add_character(const strip *self, span character, decoder *stage) {
    decode_state *state = &stage->state;
    text_buffer *kept = &stage->work.scratch[0].text;
    bool strippable = span_equals(character, self->content);
    if (strippable && !state->started && state->leading < self->start) {
        state->leading++;
        return FR_OK;
    }
    state->started = true;
    if (strippable && state->trailing < self->stop) {
        state->trailing++;
        return FR_OK;
    }
    for (; !strippable && state->trailing > 0; state->trailing--) {
        FR_TRY(buffer_append(kept, self->content, stage->work.error));
    }
    return buffer_append(kept, character, stage->work.error);
}

static fr_status decode(const void *settings, decode_event event, span text, decoder *stage) {
    if (event != DECODE_TOKEN && event != DECODE_FRAGMENT) {
        stage->state.trailing = 0;
        return FR_OK;
    }
    for (size_t end = 0; end < text.size;) {
        size_t start = end;
        utf8_next(text, &end);
        FR_TRY(add_character(settings, span_between(text, start, end), stage));
    }
    if (event == DECODE_TOKEN) {
        stage->state = (decode_state){0};
    }
    return decoder_emit(stage, event, buffer_span(&stage->work.scratch[0].text));
}

const text_step_type strip_step = {"Strip", sizeof(strip), read_settings, .decode = decode};
