/* The Split, Digits, CharDelimiterSplit and Punctuation pre-tokenizers. */
#include "text/split.h"

#include "text/characters.h"
#include "text/utf8.h"

typedef struct splitting {
    const split_rule *rule;
    piece in;
    splitter *out;
    size_t part_start;
    bool after_delimiter;
} splitting;

static bool continues_part(split_behavior behavior, bool after_delimiter, bool is_delimiter) {
    switch (behavior) {
    case SPLIT_MERGED_WITH_PREVIOUS:
        return is_delimiter && !after_delimiter;
    case SPLIT_MERGED_WITH_NEXT:
        return after_delimiter && !is_delimiter;
    case SPLIT_CONTIGUOUS:
        return after_delimiter == is_delimiter;
    default:
        return false;
    }
}

static fr_status add_segment(void *context, size_t start, size_t end, bool is_match) {
    splitting *job = context;
    bool is_delimiter = is_match != job->rule->invert;
    if (!continues_part(job->rule->behavior, job->after_delimiter, is_delimiter)) {
        FR_TRY(splitter_emit(job->out, piece_between(job->in, job->part_start, start)));
        job->part_start = is_delimiter && job->rule->behavior == SPLIT_REMOVED ? end : start;
    }
    job->after_delimiter = is_delimiter;
    return FR_OK;
}

fr_status split_by_rule(const split_rule *rule, piece in, splitter *out) {
    splitting job = {rule, in, out};
    FR_TRY(pattern_scan(&rule->delimiter, in.text, out->work.matches, add_segment, &job,
                        out->work.error));
    return splitter_emit(out, piece_between(in, job.part_start, in.text.size));
}

static split_behavior read_behavior(fields *in, int fallback) {
    static const char *const behaviors[] = {"Isolated",       "Removed",    "MergedWithPrevious",
                                            "MergedWithNext", "Contiguous", NULL};
    return (split_behavior)fields_choice(in, "behavior", behaviors, fallback);
}

static void read_split(fields *in, void *settings) {
    split_rule *rule = settings;
    pattern_read(in, &rule->delimiter);
    rule->behavior = read_behavior(in, NO_FALLBACK);
    rule->invert = fields_bool(in, "invert", false);
}

static void read_digits(fields *in, void *settings) {
    split_rule *rule = settings;
    pattern_compile(in, SPAN("\\p{N}"), &rule->delimiter);
    rule->behavior =
        fields_bool(in, "individual_digits", false) ? SPLIT_ISOLATED : SPLIT_CONTIGUOUS;
}

static void read_delimiter(fields *in, void *settings) {
    *(split_rule *)settings = (split_rule){{fields_character(in, "delimiter")}, SPLIT_REMOVED};
}

static void read_punctuation(fields *in, void *settings) {
    ((split_rule *)settings)->behavior = read_behavior(in, SPLIT_ISOLATED);
}

static void release_rule(void *settings) { pattern_release(&((split_rule *)settings)->delimiter); }

static fr_status split(const void *settings, piece in, splitter *out) {
    return split_by_rule(settings, in, out);
}

static fr_status split_at_punctuation(const void *settings, piece in, splitter *out) {
    splitting job = {settings, in, out};
    size_t gap_start = 0;
    for (size_t start = 0, end = 0; start < in.text.size; start = end) {
        if (is_punctuation(utf8_next(in.text, &end))) {
            if (gap_start < start) {
                FR_TRY(add_segment(&job, gap_start, start, false));
            }
            FR_TRY(add_segment(&job, start, end, true));
            gap_start = end;
        }
    }
    if (gap_start < in.text.size) {
        FR_TRY(add_segment(&job, gap_start, in.text.size, false));
    }
    return splitter_emit(out, piece_between(in, job.part_start, in.text.size));
}

const text_step_type delimiter_step = {"CharDelimiterSplit", sizeof(split_rule), read_delimiter,
                                       .split = split};
const text_step_type punctuation_step = {"Punctuation", sizeof(split_rule), read_punctuation,
                                         .split = split_at_punctuation};
const text_step_type split_step = {"Split", sizeof(split_rule), read_split, release_rule,
                                   .split = split};
const text_step_type digits_step = {"Digits", sizeof(split_rule), read_digits, release_rule,
                                    .split = split};
