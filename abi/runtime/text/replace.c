/* The Replace normalizer and decoder. */
#include "text/replace.h"

#include "text/utf8.h"

typedef struct replacing {
    piece in;
    span content;
    piece_buffer *out;
    fr_error *error;
} replacing;

static fr_status write_segment(void *context, size_t start, size_t end, bool is_match) {
    const replacing *job = context;
    if (!is_match) {
        return piece_append(job->out, piece_between(job->in, start, end), job->error);
    }
    FR_TRY(pipeline_check_growth(job->out->text.count, job->in.text.size, job->error));
    /* The content stems from the last character that it replaces. */
    bool leads = job->in.lead > 0 && end <= job->in.lead;
    return piece_append(job->out, (piece){job->content, leads ? job->content.size : 0}, job->error);
}

fr_status replace_all(const replacement *rule, piece in, piece_buffer *out, match_memory *matches,
                      fr_error *error) {
    replacing job = {in, rule->content, out, error};
    return pattern_scan(&rule->sought, in.text, matches, write_segment, &job, error);
}

fr_status replace_decoded(const replacement *rule, decode_event event, span text, decoder *stage) {
    if (event != DECODE_TOKEN && event != DECODE_FRAGMENT) {
        return FR_OK;
    }
    step_work *work = &stage->work;
    FR_TRY(replace_all(rule, (piece){text}, &work->scratch[0], work->matches, work->error));
    return decoder_emit(stage, event, buffer_span(&work->scratch[0].text));
}

static void read_rule(fields *in, void *settings) {
    replacement *rule = settings;
    pattern_read(in, &rule->sought);
    rule->content = fields_text(in, "content");
}

static void release_rule(void *settings) { pattern_release(&((replacement *)settings)->sought); }

static fr_status normalize(const void *settings, piece in, piece_buffer *out, match_memory *matches,
                           fr_error *error) {
    return replace_all(settings, in, out, matches, error);
}

static fr_status decode(const void *settings, decode_event event, span text, decoder *stage) {
    return replace_decoded(settings, event, text, stage);
}

/* Anything longer than one character could lie across two fragments. */
static bool accepts_fragments(const void *settings) {
    const replacement *rule = settings;
    return !rule->sought.regex && utf8_is_one_character(rule->sought.source);
}

const text_step_type replace_step = {
    .name = "Replace",
    .settings_size = sizeof(replacement),
    .read = read_rule,
    .release = release_rule,
    .normalize = normalize,
    .decode = decode,
    .accepts_fragments = accepts_fragments,
};
