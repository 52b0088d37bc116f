/* Text to ids: added tokens, normalizers, added tokens again, pre-tokenizers, then the model. */
#include "support/boundary.h"
#include "text/tokenizer.h"
#include "text/utf8.h"

#include <stdlib.h>

/* All that one call writes to. */
typedef struct encoder {
    const fr_tokenizer *tokenizer;
    const encode_settings *settings;
    size_t enough_ids; /* with more than these in the list, the rest of the text does not matter */
    size_t text_bytes;
    size_t split_bytes; /* that have left a pre-tokenizer */
    match_memory matches;
    piece_buffer lowered;
    step_work normalizing;
    word_output out;
    splitter splitters[];
} encoder;

static fr_status pre_tokenize_from(encoder *job, size_t index, piece in) {
    const fr_tokenizer *tokenizer = job->tokenizer;
    if (in.text.size == 0 || job->out.ids.count > job->enough_ids) {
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
    encoder *job = from->encoder;
    job->split_bytes += part.text.size;
    FR_TRY(pipeline_check_growth(job->split_bytes, job->text_bytes, job->out.error));
    return pre_tokenize_from(job, (size_t)(from - job->splitters) + 1, part);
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
    if (job->settings->lowercase) {
        job->lowered.text.count = job->lowered.lead = 0;
        FR_TRY(lowercase_step.normalize(NULL, in, &job->lowered, NULL, job->out.error));
        in = buffer_piece(&job->lowered);
    }
    FR_TRY(pipeline_normalize(&job->tokenizer->normalizers, in, &job->normalizing, &in));
    return encode_around_tokens(job, &job->tokenizer->added.normalized, in, encode_normalized);
}

static fr_status encode_at_most(encoder *job, span text, size_t room, bool *was_cut) {
    id_list *ids = &job->out.ids;
    size_t first = ids->count;
    bool cut_left = job->settings->cut_left;
    job->enough_ids = cut_left || room > SIZE_MAX - first ? SIZE_MAX : first + room;
    job->text_bytes = text.size;
    piece whole = {text};
    if (text.size > 0) {
        utf8_next(text, &whole.lead);
    }
    FR_TRY(encode_around_tokens(job, &job->tokenizer->added.raw, whole, encode_raw));
    *was_cut = ids->count - first > room;
    if (*was_cut) {
        if (cut_left) {
            memmove(ids->items + first, ids->items + ids->count - room, room * sizeof *ids->items);
        }
        ids->count = first + room;
    }
    return FR_OK;
}

static fr_status encode_framed(encoder *job, span text, bool *was_cut) {
    static const framing no_frame = {0};
    const framing *frame = job->settings->bare ? &no_frame : &job->tokenizer->frame;
    size_t max_ids = job->settings->max_ids;
    size_t frame_ids = frame->before.count + frame->after.count;
    if (max_ids < frame_ids) {
        return FR_FAIL(job->out.error, FR_INVALID_ARGUMENT,
                       "a limit of %zu tokens leaves no room for the %zu that the tokenizer adds",
                       max_ids, frame_ids);
    }
    FR_TRY(add_ids(job, frame->before.items, frame->before.count));
    FR_TRY(encode_at_most(job, text, max_ids - frame_ids, was_cut));
    return add_ids(job, frame->after.items, frame->after.count);
}

static encoder *encoder_create(const fr_tokenizer *tokenizer, const encode_settings *settings,
                               fr_error *error) {
    const pipeline *steps = &tokenizer->pre_tokenizers;
    size_t scratch_size = tokenizer->model_type->scratch_size;
    encoder *job = calloc(1, sizeof *job + steps->count * sizeof(splitter));
    void *scratch = scratch_size > 0 ? calloc(1, scratch_size) : NULL;
    if (!job || (scratch_size > 0 && !scratch)) {
        free(job);
        free(scratch);
        return NULL;
    }
    step_work work = {.matches = &job->matches, .error = error};
    job->tokenizer = tokenizer;
    job->settings = settings;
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
    if (job->out.scratch) {
        job->tokenizer->model_type->release_scratch(job->out.scratch);
    }
    free(job->out.scratch);
    free(job->lowered.text.items);
    free(job);
}

fr_status tokenizer_encode(const fr_tokenizer *tokenizer, span text,
                           const encode_settings *settings, id_list *ids, bool *was_cut,
                           fr_error *error) {
    size_t valid = utf8_valid_size(text);
    if (valid < text.size) {
        return FR_FAIL(error, FR_INVALID_ARGUMENT, "the text is not UTF-8 at byte %zu", valid);
    }
    encoder *job = encoder_create(tokenizer, settings, error);
    if (!job) {
        return FR_FAIL_MEMORY(error);
    }
    job->out.ids = *ids;
    fr_status status = encode_framed(job, text, was_cut);
    if (status != FR_OK) {
        job->out.ids.count = ids->count;
    }
    *ids = job->out.ids;
    encoder_destroy(job);
    return status;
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
    encode_settings settings = {.max_ids = SIZE_MAX, .bare = flags & FR_ENCODE_BARE};
    id_list list = {0};
    bool was_cut;
    fr_status status = tokenizer_encode(tokenizer, whole, &settings, &list, &was_cut, error);
    if (status == FR_OK) {
        status = export_bytes(list.items, list.count * sizeof *list.items, ids, error);
    }
    free(list.items);
    return status;
}
