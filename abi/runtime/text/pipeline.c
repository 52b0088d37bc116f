#include "text/pipeline.h"

#include "support/name_list.h"

#include <stdlib.h>

static const text_step_type *const step_types[] = {
    &bert_normalizer_step,
    &bert_pre_tokenizer_step,
    &byte_fallback_step,
    &byte_level_step,
    &delimiter_step,
    &digits_step,
    &fuse_step,
    &lowercase_step,
    &metaspace_step,
    &nfc_step,
    &nfd_step,
    &nfkc_step,
    &nfkd_step,
    &nmt_step,
    &precompiled_step,
    &prepend_step,
    &punctuation_step,
    &replace_step,
    &split_step,
    &strip_step,
    &trim_step,
    &strip_accents_step,
    &whitespace_step,
    &whitespace_split_step,
    &wordpiece_step,
};

/* Pre-tokenizers and decoders call the next step, so a pipeline's length is a depth of stack. */
enum { MAX_STEPS = 64, MAX_GROWTH = 256, SPARE_BYTES = 1 << 16 };

static const struct {
    const char *name;
    const char *sequence_key;
} roles[] = {
    [ROLE_NORMALIZER] = {"normalizer", "normalizers"},
    [ROLE_PRE_TOKENIZER] = {"pre_tokenizer", "pretokenizers"},
    [ROLE_DECODER] = {"decoder", "decoders"},
};

static bool plays(const text_step_type *type, step_role role) {
    return (role == ROLE_NORMALIZER && type->normalize) ||
           (role == ROLE_PRE_TOKENIZER && type->split) || (role == ROLE_DECODER && type->decode);
}

static const text_step_type *find_type(fields *in, step_role role) {
    name_list known = {0};
    for (size_t i = 0; i < COUNT_OF(step_types); i++) {
        if (plays(step_types[i], role)) {
            if (strcmp(step_types[i]->name, in->type) == 0) {
                return step_types[i];
            }
            name_list_add(&known, step_types[i]->name);
        }
    }
    fields_fail(in, FR_UNSUPPORTED, "this step is not supported (known: %s, Sequence)", known.text);
    return NULL;
}

/* Such a step could give no text until the last token, and so could not stream. */
static void check_decoder_order(fields *in, const pipeline *steps) {
    const text_step *last = &steps->items[steps->count - 1];
    if (!last->type->accepts_fragments || last->type->accepts_fragments(last->settings)) {
        return;
    }
    for (const text_step *step = steps->items; step < last; step++) {
        if (step->type->joins_tokens) {
            fields_fail(in, FR_UNSUPPORTED, "this step is not supported after %s",
                        step->type->name);
        }
    }
}

static fr_status add_step(fields *in, const text_step_type *type, pipeline *steps) {
    if (steps->count == MAX_STEPS) {
        return fields_fail(in, FR_UNSUPPORTED, "a pipeline has at most %d steps", MAX_STEPS);
    }
    if (!ARRAY_RESERVE(steps, 1)) {
        return FR_FAIL_MEMORY(in->error);
    }
    void *settings = NULL;
    if (type->settings_size > 0 && !(settings = calloc(1, type->settings_size))) {
        return FR_FAIL_MEMORY(in->error);
    }
    steps->items[steps->count++] = (text_step){type, settings, json_object_get(in->object)};
    if (type->read) {
        type->read(in, settings);
    }
    return in->status;
}

static fr_status read_step(json_object *description, step_role role, pipeline *steps,
                           fr_error *error) {
    fields in = fields_start(description, roles[role].name, error);
    if (strcmp(fields_type(&in), "Sequence") == 0) {
        json_object *list = fields_required(&in, roles[role].sequence_key, json_type_array);
        for (size_t i = 0; i < json_list_size(list); i++) {
            FR_TRY(read_step(json_object_array_get_idx(list, i), role, steps, error));
        }
        return fields_finish(&in);
    }
    const text_step_type *type = find_type(&in, role);
    if (type) {
        FR_TRY(add_step(&in, type, steps));
        if (role == ROLE_DECODER) {
            check_decoder_order(&in, steps);
        }
    }
    return fields_finish(&in);
}

fr_status pipeline_read(json_object *description, step_role role, pipeline *steps,
                        fr_error *error) {
    if (description) {
        return read_step(description, role, steps, error);
    }
    if (role == ROLE_DECODER && !ARRAY_PUSH(steps, (text_step){&space_join_step})) {
        return FR_FAIL_MEMORY(error);
    }
    return FR_OK;
}

void pipeline_release(pipeline *steps) {
    for (size_t i = 0; i < steps->count; i++) {
        text_step *step = &steps->items[i];
        if (step->type->release) {
            step->type->release(step->settings);
        }
        free(step->settings);
        json_object_put(step->source);
    }
    free(steps->items);
}

fr_status pipeline_check_growth(size_t bytes, size_t original_bytes, fr_error *error) {
    return bytes <= SPARE_BYTES || (bytes - SPARE_BYTES) / MAX_GROWTH <= original_bytes
               ? FR_OK
               : FR_FAIL(error, FR_UNSUPPORTED,
                         "the tokenizer's steps make this text over %d times as long", MAX_GROWTH);
}

fr_status pipeline_normalize(const pipeline *steps, piece in, step_work *work, piece *out) {
    size_t original_bytes = in.text.size;
    for (size_t i = 0; i < steps->count && in.text.size > 0; i++) {
        const text_step *step = &steps->items[i];
        piece_buffer *result = &work->scratch[i % 2];
        result->text.count = result->lead = 0;
        FR_TRY(step->type->normalize(step->settings, in, result, work->matches, work->error));
        in = buffer_piece(result);
        FR_TRY(pipeline_check_growth(in.text.size, original_bytes, work->error));
    }
    *out = in;
    return FR_OK;
}

fr_status piece_append(piece_buffer *out, piece in, fr_error *error) {
    if (in.lead > 0) {
        out->lead = out->text.count + in.lead;
    }
    return buffer_append(&out->text, in.text, error);
}

fr_status piece_append_prefixed(piece_buffer *out, span prefix, piece in, fr_error *error) {
    FR_TRY(buffer_append(&out->text, prefix, error));
    return piece_append(out, in, error);
}

void step_work_release(step_work *work) {
    free(work->scratch[0].text.items);
    free(work->scratch[1].text.items);
}
