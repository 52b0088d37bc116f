/* Text to ids: added tokens, normalizers, added tokens again, pre-tokenizers, then the model. */
#include "support/boundary.h"
#include "text/tokenizer.h"
#include "text/utf8.h"

#include <stdlib.h>

/* All that one call writes to. */
typedef struct encoder {
    const fr_tokenizer *tokenizer;
    match_memory matches;
    step_work normalizing;
    word_output out;
    splitter splitters[];
} encoder;

static fr_status pre_tokenize_from(encoder *job, size_t index, piece in) {
    const fr_tokenizer *tokenizer = job->tokenizer;
    if (in.text.size == 0) {
        return FR_OK;
    }
    if (index == tokenizer->pre_tokenizers.count) {
        return tokenizer->model_type->encode(tokenizer->model, in.text, &job->out);
    }
    splitter *stage = &job->splitters[index];
    step_work_reset(&stage->work);
    return stage->step->type->split(stage->step->settings, in, stage);
}

fr_status splitter_emit(splitter *from, piece part) {
    return pre_tokenize_from(from->encoder, (size_t)(from - from->encoder->splitters) + 1, part);
}

static fr_status add_ids(encoder *job, const int32_t *ids, size_t count) {
    return ARRAY_APPEND(&job->out.ids, ids, count) ? FR_OK : FR_FAIL_MEMORY(job->out.error);
}

static fr_status encode_around_tokens(encoder *job, const token_finder *finder, piece in,
                                      fr_status (*encode_between)(encoder *, piece)) {
    token_search search = {finder, in.text};
    for (;;) {
        token_find found = token_search_next(&search);
        FR_TRY(encode_between(job, piece_between(in, found.start, found.end)));
        if (found.id == NO_TOKEN) {
            return FR_OK;
        }
        FR_TRY(add_ids(job, &found.id, 1));
    }
}

static fr_status encode_normalized(encoder *job, piece in) { return pre_tokenize_from(job, 0, in); }

static fr_status encode_raw(encoder *job, piece in) {
    FR_TRY(pipeline_normalize(&job->tokenizer->normalizers, in, &job->normalizing, &in));
    return encode_around_tokens(job, &job->tokenizer->added.normalized, in, encode_normalized);
}

static fr_status encode_framed(encoder *job, span text, bool bare) {
    const framing *frame = &job->tokenizer->frame;
    piece whole = {text};
    if (text.size > 0) {
        utf8_next(text, &whole.lead);
    }
    FR_TRY(add_ids(job, frame->before.items, bare ? 0 : frame->before.count));
    FR_TRY(encode_around_tokens(job, &job->tokenizer->added.raw, whole, encode_raw));
    FR_TRY(add_ids(job, frame->after.items, bare ? 0 : frame->after.count));
    if (job->out.ids.count > frame->max_length) {
        return FR_FAIL(job->out.error, FR_UNSUPPORTED,
                       "the text has %zu tokens, and tokenizer.json asks for truncation to %zu, "
                       "which is not supported; set its truncation to null",
                       job->out.ids.count, frame->max_length);
    }
    return FR_OK;
}

static encoder *encoder_create(const fr_tokenizer *tokenizer, fr_error *error) {
    const pipeline *steps = &tokenizer->pre_tokenizers;
    encoder *job = calloc(1, sizeof *job + steps->count * sizeof(splitter));
    void *scratch = calloc(1, tokenizer->model_type->scratch_size);
    if (!job || !scratch) {
        free(job);
        free(scratch);
        return NULL;
    }
    step_work work = {.matches = &job->matches, .error = error};
    job->tokenizer = tokenizer;
    job->normalizing = work;
    job->out = (word_output){.scratch = scratch, .error = error};
    for (size_t i = 0; i < steps->count; i++) {
        job->splitters[i] = (splitter){work, &steps->items[i], job};
    }
    return job;
}

static void encoder_destroy(encoder *job) {
    for (size_t i = 0; i < job->tokenizer->pre_tokenizers.count; i++) {
        step_work_release(&job->splitters[i].work);
    }
    step_work_release(&job->normalizing);
    match_memory_release(&job->matches);
    job->tokenizer->model_type->release_scratch(job->out.scratch);
    free(job->out.scratch);
    free(job->out.ids.items);
    free(job);
}

fr_status fr_tokenizer_encode(const fr_tokenizer *tokenizer, const char *text, uint64_t size,
                              uint32_t flags, fr_buffer *ids, fr_error *error) {
    REQUIRE_ARGUMENT(tokenizer, error);
    REQUIRE_ARGUMENT(ids, error);
    if (size > 0) {
        REQUIRE_ARGUMENT(text, error);
    }
    if (flags & ~(uint32_t)FR_ENCODE_BARE) {
        return FR_FAIL(error, FR_INVALID_ARGUMENT, "unknown encode flag in 0x%x", flags);
    }
    span whole = size > 0 ? (span){text, size} : SPAN("");
    size_t valid = utf8_valid_size(whole);
    if (valid < size) {
        return FR_FAIL(error, FR_INVALID_ARGUMENT, "the text is not UTF-8 at byte %zu", valid);
    }
    encoder *job = encoder_create(tokenizer, error);
    if (!job) {
        return FR_FAIL_MEMORY(error);
    }
    fr_status status = encode_framed(job, whole, flags & FR_ENCODE_BARE);
    if (status == FR_OK) {
        status = export_bytes(job->out.ids.items, job->out.ids.count * sizeof(int32_t), ids, error);
    }
    encoder_destroy(job);
    return status;
}
