/* The Precompiled normalizer. It applies SentencePiece's rules as the tokenizers package does,
 * which is not as SentencePiece does: a short grapheme cluster is replaced as a whole if a rule
 * fits its start, and any other one character by character. */
#include "text/charsmap.h"
#include "text/pipeline.h"
#include "text/utf8.h"

#include <utf8proc.h>

enum { SHORT_CLUSTER_BYTES = 5 };

typedef struct precompiled {
    charsmap rules;
    bool is_plain[256]; /* printable ASCII that has no rule of its own */
} precompiled;

static void read_settings(fields *in, void *settings) {
    precompiled *self = settings;
    fr_error cause;
    fr_status status =
        charsmap_decode(fields_text(in, "precompiled_charsmap"), &self->rules, &cause);
    if (status != FR_OK) {
        fields_fail(in, status, "precompiled_charsmap: %s", cause.message);
        return;
    }
    for (int byte = ' '; byte <= '~'; byte++) {
        span unused;
        self->is_plain[byte] =
            !charsmap_find(&self->rules, (span){&(char){(char)byte}, 1}, &unused);
    }
}

static void release_settings(void *settings) {
    charsmap_release(&((precompiled *)settings)->rules);
}

typedef struct rewriting {
    const charsmap *rules;
    size_t lead_characters; /* of the input, that have yet to be matched with output */
    bool lead_just_grew;    /* the last replacement ended the lead, and added characters */
    piece_buffer *out;
    fr_error *error;
} rewriting;

/* The package matches old and new characters by count. So it overlooks a removal at the start, and
 * takes an added character for the successor of one that is removed next. */
static size_t take_lead(rewriting *job, span old, span text) {
    if (job->lead_just_grew && text.size == 0) {
        utf8_previous(buffer_span(&job->out->text), &job->out->lead);
    }
    job->lead_just_grew = false;
    if (job->lead_characters == 0 || job->out->text.count + text.size == 0) {
        return 0;
    }
    size_t old_count = utf8_count(old);
    if (old_count <= job->lead_characters) {
        job->lead_characters -= old_count;
        job->lead_just_grew = job->lead_characters == 0 && utf8_count(text) > old_count;
        return text.size;
    }
    size_t lead = 0;
    for (; job->lead_characters > 0 && lead < text.size; job->lead_characters--) {
        utf8_next(text, &lead);
    }
    job->lead_characters = 0;
    return lead;
}

static fr_status write_for(rewriting *job, span old, span text) {
    return piece_append(job->out, (piece){text, take_lead(job, old, text)}, job->error);
}

static fr_status write_cluster(rewriting *job, span cluster) {
    span text;
    if (cluster.size <= SHORT_CLUSTER_BYTES && charsmap_find(job->rules, cluster, &text)) {
        return write_for(job, cluster, text);
    }
    for (size_t start = 0, end = 0; start < cluster.size; start = end) {
        utf8_next(cluster, &end);
        span character = span_between(cluster, start, end);
        bool changes = charsmap_find(job->rules, character, &text);
        FR_TRY(write_for(job, character, changes ? text : character));
    }
    return FR_OK;
}

static size_t cluster_end(span text, size_t start) {
    utf8proc_int32_t state = 0;
    size_t end = start;
    int32_t last = utf8_next(text, &end);
    for (size_t next = end; end < text.size; end = next) {
        int32_t character = utf8_next(text, &next);
        if (utf8proc_grapheme_break_stateful(last, character, &state)) {
            break;
        }
        last = character;
    }
    return end;
}

/* The last character of a plain run may start a cluster with what follows. */
static size_t plain_end(const precompiled *self, span text, size_t start) {
    size_t end = start;
    while (end < text.size && self->is_plain[(uint8_t)text.data[end]]) {
        end++;
    }
    return end > start && end < text.size ? end - 1 : end;
}

static fr_status normalize(const void *settings, piece in, piece_buffer *out, match_memory *matches,
                           fr_error *error) {
    (void)matches;
    const precompiled *self = settings;
    rewriting job = {&self->rules, utf8_count(span_between(in.text, 0, in.lead)), .out = out,
                     .error = error};
    for (size_t start = 0, end; start < in.text.size; start = end) {
        end = plain_end(self, in.text, start);
        if (end > start) {
            span plain = span_between(in.text, start, end);
            FR_TRY(write_for(&job, plain, plain));
        } else {
            end = cluster_end(in.text, start);
            FR_TRY(write_cluster(&job, span_between(in.text, start, end)));
        }
    }
    return FR_OK;
}

const text_step_type precompiled_step = {"Precompiled", sizeof(precompiled), read_settings,
                                         release_settings, .normalize = normalize};
