/* Ids to text. Decoding a whole list streams it too, so the two cannot disagree. */
#include "support/boundary.h"
#include "text/tokenizer.h"
#include "text/utf8.h"

#include <stdlib.h>

struct fr_detokenizer {
    const fr_tokenizer *tokenizer;
    bool keep_special;
    bool keep_malformed;
    size_t token_bytes;   /* so far */
    size_t decoded_bytes; /* that have left a step */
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
    fr_detokenizer *self = from->owner;
    self->decoded_bytes += text.size;
    FR_TRY(pipeline_check_growth(self->decoded_bytes, self->token_bytes, self->error));
    return decode_from(self, (size_t)(from - self->stages) + 1, event, text);
}

fr_status decoder_emit_malformed(decoder *from, decode_event event, span bytes) {
    fr_detokenizer *self = from->owner;
    /* The later steps take only UTF-8. */
    return self->keep_malformed ? buffer_append(&self->text, bytes, self->error)
                                : decoder_emit(from, event, REPLACEMENT_CHARACTER);
}

static bool token_text(const fr_tokenizer *tokenizer, int32_t id, span *text) {
    return added_tokens_text(&tokenizer->added, id, text) ||
           vocabulary_text(&tokenizer->tokens, id, text);
}

static bool is_special(const fr_tokenizer *tokenizer, span text) {
    return vocabulary_id(&tokenizer->added.special, text) != NO_TOKEN;
}

static fr_status feed_id(fr_detokenizer *self, int32_t id) {
    const fr_tokenizer *tokenizer = self->tokenizer;
    if (id < 0) {
        return FR_FAIL(self->error, FR_INVALID_ARGUMENT, "the token id %d is negative", id);
    }
    span text;
    if (!token_text(tokenizer, id, &text) || (!self->keep_special && is_special(tokenizer, text))) {
        return FR_OK;
    }
    self->token_bytes += text.size + 1;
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

typedef struct token_list {
    ARRAY(uint64_t) ends;
    id_list special;
} token_list;

static fr_status list_tokens(fr_detokenizer *self, token_list *list) {
    const fr_tokenizer *tokenizer = self->tokenizer;
    size_t count = tokenizer->tokens.by_id.count;
    if (count < tokenizer->added.contents.by_id.count) {
        count = tokenizer->added.contents.by_id.count;
    }
    /* Some steps treat a text's first token differently. */
    FR_TRY(decode_from(self, 0, DECODE_TOKEN, SPAN("a")));
    FR_TRY(feed_end(self, DECODE_TEXT_END));
    self->text.count = 0;
    self->keep_malformed = true;
    for (int32_t id = 0; (size_t)id < count; id++) {
        FR_TRY(feed_all(self, &id, 1, DECODE_TEXT_END));
        span text;
        bool special = token_text(tokenizer, id, &text) && is_special(tokenizer, text);
        if (!ARRAY_PUSH(&list->ends, self->text.count) ||
            (special && !ARRAY_PUSH(&list->special, id))) {
            return FR_FAIL_MEMORY(self->error);
        }
    }
    return FR_OK;
}

static fr_status export_list(const fr_detokenizer *self, const token_list *list, fr_buffer out[3]) {
    FR_TRY(export_bytes(self->text.items, self->text.count, &out[0], self->error));
    FR_TRY(
        export_bytes(list->ends.items, list->ends.count * sizeof(uint64_t), &out[1], self->error));
    return export_bytes(list->special.items, list->special.count * sizeof(int32_t), &out[2],
                        self->error);
}

fr_status fr_tokenizer_list_tokens(const fr_tokenizer *tokenizer, fr_buffer *bytes, fr_buffer *ends,
                                   fr_buffer *special, fr_error *error) {
    REQUIRE_ARGUMENT(tokenizer, error);
    REQUIRE_ARGUMENT(bytes, error);
    REQUIRE_ARGUMENT(ends, error);
    REQUIRE_ARGUMENT(special, error);
    fr_detokenizer *self;
    FR_TRY(start(tokenizer, FR_DECODE_KEEP_SPECIAL, &self, error));
    token_list list = {0};
    fr_buffer out[3] = {0};
    fr_status status = list_tokens(self, &list);
    if (status == FR_OK) {
        status = export_list(self, &list, out);
    }
    if (status == FR_OK) {
        *bytes = out[0];
        *ends = out[1];
        *special = out[2];
    } else {
        fr_buffer_free(&out[0]);
        fr_buffer_free(&out[1]);
    }
    free(list.ends.items);
    free(list.special.items);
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
