/* Ids to text. Decoding a whole list streams it too, so the two cannot disagree. */
#include "support/boundary.h"
#include "text/tokenizer.h"

#include <stdlib.h>

struct fr_detokenizer {
    const fr_tokenizer *tokenizer;
    bool keep_special;
    match_memory matches;
    text_buffer text;
    fr_error *error; /* of the call in progress */
    size_t stage_count;
    decoder stages[];
};

static fr_status decode_from(fr_detokenizer *self, size_t index, decode_event event, span text) {
    if (index == self->stage_count) {
        return buffer_append(&self->text, text, self->error);
    }
    decoder *stage = &self->stages[index];
    step_work_reset(&stage->work);
    stage->work.error = self->error;
    return stage->step->type->decode(stage->step->settings, event, text, stage);
}

fr_status decoder_emit(decoder *from, decode_event event, span text) {
    return decode_from(from->owner, (size_t)(from - from->owner->stages) + 1, event, text);
}

static fr_status feed_id(fr_detokenizer *self, int32_t id) {
    const fr_tokenizer *tokenizer = self->tokenizer;
    if (id < 0) {
        return FR_FAIL(self->error, FR_INVALID_ARGUMENT, "the token id %d is negative", id);
    }
    span text;
    if (!added_tokens_text(&tokenizer->added, id, &text) &&
        !vocabulary_text(&tokenizer->tokens, id, &text)) {
        return FR_OK;
    }
    if (!self->keep_special && vocabulary_id(&tokenizer->added.special, text) != NO_TOKEN) {
        return FR_OK;
    }
    return decode_from(self, 0, DECODE_TOKEN, text);
}

static fr_status feed_end(fr_detokenizer *self, decode_event end) {
    for (size_t i = 0; i < self->stage_count; i++) {
        FR_TRY(decode_from(self, i, end, SPAN("")));
    }
    return FR_OK;
}

static fr_status feed_all(fr_detokenizer *self, const int32_t *ids, uint64_t count,
                          decode_event end) {
    for (uint64_t i = 0; i < count; i++) {
        FR_TRY(feed_id(self, ids[i]));
    }
    return feed_end(self, end);
}

static fr_status start(const fr_tokenizer *tokenizer, uint32_t flags, fr_detokenizer **started,
                       fr_error *error) {
    if (flags & ~(uint32_t)FR_DECODE_KEEP_SPECIAL) {
        return FR_FAIL(error, FR_INVALID_ARGUMENT, "unknown decode flag in 0x%x", flags);
    }
    const pipeline *steps = &tokenizer->decoders;
    fr_detokenizer *self = calloc(1, sizeof *self + steps->count * sizeof(decoder));
    if (!self) {
        return FR_FAIL_MEMORY(error);
    }
    self->tokenizer = tokenizer;
    self->keep_special = flags & FR_DECODE_KEEP_SPECIAL;
    self->error = error;
    self->stage_count = steps->count;
    for (size_t i = 0; i < steps->count; i++) {
        self->stages[i] = (decoder){{.matches = &self->matches}, &steps->items[i], .owner = self};
    }
    *started = self;
    return FR_OK;
}

fr_status fr_tokenizer_decode(const fr_tokenizer *tokenizer, const int32_t *ids, uint64_t count,
                              uint32_t flags, fr_buffer *text, fr_error *error) {
    REQUIRE_ARGUMENT(tokenizer, error);
    REQUIRE_ARGUMENT(text, error);
    if (count > 0) {
        REQUIRE_ARGUMENT(ids, error);
    }
    fr_detokenizer *self;
    FR_TRY(start(tokenizer, flags, &self, error));
    fr_status status = feed_all(self, ids, count, DECODE_TEXT_END);
    if (status == FR_OK) {
        status = export_bytes(self->text.items, self->text.count, text, error);
    }
    fr_detokenizer_destroy(self);
    return status;
}

fr_status fr_detokenizer_create(const fr_tokenizer *tokenizer, const int32_t *context,
                                uint64_t context_count, uint32_t flags,
                                fr_detokenizer **detokenizer, fr_error *error) {
    REQUIRE_ARGUMENT(tokenizer, error);
    REQUIRE_ARGUMENT(detokenizer, error);
    if (context_count > 0) {
        REQUIRE_ARGUMENT(context, error);
    }
    fr_detokenizer *self;
    FR_TRY(start(tokenizer, flags, &self, error));
    fr_status status = feed_all(self, context, context_count, DECODE_CONTEXT_END);
    if (status != FR_OK) {
        fr_detokenizer_destroy(self);
        return status;
    }
    *detokenizer = self;
    return FR_OK;
}

static void drop_released(decoder *stage) {
    if (stage->state.released > 0) {
        span held = decoder_held(stage);
        memmove(stage->held.items, held.data, held.size);
        stage->held.count = held.size;
        stage->state.released = 0;
    }
}

static void begin_call(fr_detokenizer *self, fr_error *error) {
    self->error = error;
    self->text.count = 0;
    for (size_t i = 0; i < self->stage_count; i++) {
        decoder *stage = &self->stages[i];
        drop_released(stage);
        stage->saved_state = stage->state;
        stage->saved_held = stage->held.count;
    }
}

/* Returns the call's text, or undoes the call if it failed. */
static fr_status end_call(fr_detokenizer *self, fr_status status, const char **text,
                          uint64_t *size) {
    if (status == FR_OK) {
        status = buffer_append(&self->text, SPAN("\0"), self->error);
    }
    if (status != FR_OK) {
        for (size_t i = 0; i < self->stage_count; i++) {
            self->stages[i].state = self->stages[i].saved_state;
            self->stages[i].held.count = self->stages[i].saved_held;
        }
        return status;
    }
    *text = self->text.items;
    *size = self->text.count - 1;
    return FR_OK;
}

fr_status fr_detokenizer_push(fr_detokenizer *detokenizer, int32_t id, const char **text,
                              uint64_t *size, fr_error *error) {
    REQUIRE_ARGUMENT(detokenizer, error);
    REQUIRE_ARGUMENT(text, error);
    REQUIRE_ARGUMENT(size, error);
    begin_call(detokenizer, error);
    return end_call(detokenizer, feed_id(detokenizer, id), text, size);
}

fr_status fr_detokenizer_finish(fr_detokenizer *detokenizer, const char **text, uint64_t *size,
                                fr_error *error) {
    REQUIRE_ARGUMENT(detokenizer, error);
    REQUIRE_ARGUMENT(text, error);
    REQUIRE_ARGUMENT(size, error);
    begin_call(detokenizer, error);
    return end_call(detokenizer, feed_end(detokenizer, DECODE_TEXT_END), text, size);
}

void fr_detokenizer_destroy(fr_detokenizer *detokenizer) {
    if (!detokenizer) {
        return;
    }
    for (size_t i = 0; i < detokenizer->stage_count; i++) {
        step_work_release(&detokenizer->stages[i].work);
        free(detokenizer->stages[i].held.items);
    }
    match_memory_release(&detokenizer->matches);
    free(detokenizer->text.items);
    free(detokenizer);
}
