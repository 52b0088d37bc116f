/* The normalizers, pre-tokenizers and decoders of tokenizer.json. Each type of step is a file that
 * defines a text_step_type, and a line in the table in pipeline.c. */
#ifndef FERRULE_TEXT_PIPELINE_H
#define FERRULE_TEXT_PIPELINE_H

#include "text/pattern.h"

/* Part of the text on its way to ids; always valid UTF-8. */
typedef struct piece {
    span text;
    size_t lead; /* how many of its first bytes stem from the first character of the whole input */
} piece;

static inline piece piece_between(piece whole, size_t start, size_t end) {
    size_t lead_end = whole.lead < end ? whole.lead : end;
    return (piece){span_between(whole.text, start, end), lead_end > start ? lead_end - start : 0};
}

/* A piece being written. */
typedef struct piece_buffer {
    text_buffer text;
    size_t lead;
} piece_buffer;

static inline piece buffer_piece(const piece_buffer *buffer) {
    return (piece){buffer_span(&buffer->text), buffer->lead};
}

fr_status piece_append(piece_buffer *out, piece in, fr_error *error);

/* Appends the prefix and then the piece, whose first character the prefix counts as part of. */
fr_status piece_append_prefixed(piece_buffer *out, span prefix, piece in, fr_error *error);

/* What a step may use during one call to encode or decode. */
typedef struct step_work {
    piece_buffer scratch[2]; /* the step's own, and empty when it is called */
    match_memory *matches;
    fr_error *error;
} step_work;

static inline void step_work_reset(step_work *work) {
    work->scratch[0].text.count = work->scratch[0].lead = 0;
    work->scratch[1].text.count = work->scratch[1].lead = 0;
}

void step_work_release(step_work *work);

/* A pre-tokenizer hands each part on as soon as it is found, so no list of parts is ever built. */
typedef struct splitter {
    step_work work;
    const struct text_step *step;
    struct encoder *encoder;
} splitter;

fr_status splitter_emit(splitter *from, piece part);

/* Decoders turn a list of tokens into another, one token at a time. Once a step has joined all the
 * tokens into one, that token travels on as fragments. */
typedef enum decode_event {
    DECODE_TOKEN,
    DECODE_FRAGMENT,
    DECODE_CONTEXT_END, /* give up whatever is held back, except an unfinished character */
    DECODE_TEXT_END,    /* give up everything */
} decode_event;

/* All that a decoder remembers besides its held bytes; plain data, so that it can be rolled back.
 */
typedef struct decode_state {
    size_t released; /* held bytes that have been passed on */
    size_t checked;  /* held bytes after those that are known to be whole characters */
    size_t leading;  /* characters stripped from the token's start */
    size_t trailing; /* characters that will be stripped if the token ends here */
    bool started;
    bool malformed;
} decode_state;

typedef struct decoder {
    step_work work;
    const struct text_step *step;
    decode_state state;
    text_buffer held;         /* a step only appends, and moves state.released */
    decode_state saved_state; /* these two are from before the call, for if it fails */
    size_t saved_held;
    struct fr_detokenizer *owner;
} decoder;

/* Passes on a token or a fragment. The two end events reach every step without its help. */
fr_status decoder_emit(decoder *from, decode_event event, span text);

/* Passes on U+FFFD for bytes that form no character. A list of the tokens gets the bytes. */
fr_status decoder_emit_malformed(decoder *from, decode_event event, span bytes);

static inline span decoder_held(const decoder *stage) {
    return span_from(buffer_span(&stage->held), stage->state.released);
}

typedef struct text_step_type {
    const char *name;
    size_t settings_size;
    /* Fills zeroed settings, which may borrow text from the fields. Faults stick to `in`. */
    void (*read)(fields *in, void *settings);
    void (*release)(void *settings);

    /* A type has a function for each role that it can play. The first two get no empty piece. */
    fr_status (*normalize)(const void *settings, piece in, piece_buffer *out, match_memory *matches,
                           fr_error *error);
    fr_status (*split)(const void *settings, piece in, splitter *out);
    fr_status (*decode)(const void *settings, decode_event event, span text, decoder *stage);

    bool joins_tokens;
    /* Whether the decoder is right for fragments too; NULL if it always is. */
    bool (*accepts_fragments)(const void *settings);
} text_step_type;

static inline bool never_accepts_fragments(const void *settings) {
    (void)settings;
    return false;
}

typedef struct text_step {
    const text_step_type *type;
    void *settings;
    json_object *source; /* keeps alive the text that the settings borrow */
} text_step;

/* Sequences are flattened. All zeroes is empty. */
typedef ARRAY(text_step) pipeline;

typedef enum step_role { ROLE_NORMALIZER, ROLE_PRE_TOKENIZER, ROLE_DECODER } step_role;

/* The description may be NULL. Release the pipeline even after a failure. */
fr_status pipeline_read(json_object *description, step_role role, pipeline *steps, fr_error *error);
void pipeline_release(pipeline *steps);

/* Steps that each lengthen a text multiply, so a few could fill any memory. This fails if `bytes`
 * are far more than any real pipeline makes of `original_bytes`. */
fr_status pipeline_check_growth(size_t bytes, size_t original_bytes, fr_error *error);

/* Runs normalizers over a piece. The result lives until the work is next used. */
fr_status pipeline_normalize(const pipeline *steps, piece in, step_work *work, piece *out);

extern const text_step_type bert_normalizer_step, bert_pre_tokenizer_step, byte_fallback_step,
    byte_level_step, delimiter_step, digits_step, fuse_step, lowercase_step, metaspace_step,
    nfc_step, nfd_step, nfkc_step, nfkd_step, nmt_step, precompiled_step, prepend_step,
    punctuation_step, replace_step, space_join_step, split_step, strip_accents_step, strip_step,
    trim_step, whitespace_split_step, whitespace_step, wordpiece_step;

#endif
