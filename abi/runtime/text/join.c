/* Decoders that join all tokens: Fuse, and the one for a file that names no decoder. */
#include "text/pipeline.h"

static fr_status fuse(const void *settings, decode_event event, span text, decoder *stage) {
    (void)settings;
    (void)event;
    return decoder_emit(stage, DECODE_FRAGMENT, text);
}

static fr_status join_with_spaces(const void *settings, decode_event event, span text,
                                  decoder *stage) {
    if (event == DECODE_TOKEN) {
        FR_TRY(decoder_emit(stage, DECODE_FRAGMENT, stage->state.started ? SPAN(" ") : SPAN("")));
        stage->state.started = true;
    }
    return fuse(settings, event, text, stage);
}

const text_step_type fuse_step = {"Fuse", .decode = fuse, .joins_tokens = true};
const text_step_type space_join_step = {"", .decode = join_with_spaces, .joins_tokens = true};
