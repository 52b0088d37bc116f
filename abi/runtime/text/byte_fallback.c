/* The ByteFallback decoder. A run of tokens like <0xE2> becomes its text if all of it is UTF-8, and
 * otherwise one U+FFFD for each byte. So no part of a valid run is certain until the run ends. */
#include "text/pipeline.h"
#include "text/utf8.h"

#include <stdlib.h>

static bool parse_byte(span token, char *byte) {
    if (token.size != 6 || !span_starts_with(token, SPAN("<0x")) || token.data[5] != '>') {
        return false;
    }
    char digits[] = {token.data[3], token.data[4], '\0'};
    *byte = (char)strtol(digits, NULL, 16);
    return strspn(digits, "0123456789abcdefABCDEF") == 2;
}

static fr_status release_as_malformed(decoder *stage) {
    stage->state.checked = 0;
    for (; stage->state.released < stage->held.count; stage->state.released++) {
        span byte = span_between(decoder_held(stage), 0, 1);
        FR_TRY(decoder_emit_malformed(stage, DECODE_TOKEN, byte));
    }
    return FR_OK;
}

static fr_status release_checked(decoder *stage) {
    span text = span_between(decoder_held(stage), 0, stage->state.checked);
    stage->state.released += text.size;
    stage->state.checked = 0;
    return text.size > 0 ? decoder_emit(stage, DECODE_TOKEN, text) : FR_OK;
}

static fr_status extend_run(decoder *stage, char byte) {
    decode_state *state = &stage->state;
    FR_TRY(buffer_append(&stage->held, (span){&byte, 1}, stage->work.error));
    size_t size;
    utf8_form form = utf8_scan(span_from(decoder_held(stage), state->checked), &size);
    if (form == UTF8_WHOLE) {
        state->checked += size;
    }
    state->malformed = state->malformed || form == UTF8_MALFORMED;
    return state->malformed ? release_as_malformed(stage) : FR_OK;
}

static fr_status decode(const void *settings, decode_event event, span text, decoder *stage) {
    (void)settings;
    char byte;
    if (parse_byte(text, &byte)) {
        return extend_run(stage, byte);
    }
    stage->state.malformed = false;
    if (event == DECODE_CONTEXT_END) {
        return release_checked(stage);
    }
    bool whole = stage->state.checked == decoder_held(stage).size;
    FR_TRY(whole ? release_checked(stage) : release_as_malformed(stage));
    return event == DECODE_TOKEN ? decoder_emit(stage, event, text) : FR_OK;
}

const text_step_type byte_fallback_step = {"ByteFallback", .decode = decode,
                                           .accepts_fragments = never_accepts_fragments};
