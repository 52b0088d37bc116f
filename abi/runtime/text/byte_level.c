/* The ByteLevel pre-tokenizer and decoder: each byte is spelled as one printable character. */
#include "text/pipeline.h"
#include "text/utf8.h"

#define WORD_REGEX                                                                                 \
    "'s|'t|'re|'ve|'m|'ll|'d| ?\\p{L}+| ?\\p{N}+| ?[^\\s\\p{L}\\p{N}]+|\\s+(?!\\S)|\\s+"

enum { ALPHABET_END = 0x144, NOT_A_BYTE = -1 };

typedef struct byte_level {
    bool add_prefix_space;
    pattern words; /* its regex is NULL if pieces stay whole */
    uint16_t character_of[256];
    int16_t byte_of[ALPHABET_END];
} byte_level;

/* Printable Latin-1 bytes stand for themselves; the others are numbered from U+0100. */
static void build_alphabet(byte_level *self) {
    for (int character = 0; character < ALPHABET_END; character++) {
        self->byte_of[character] = NOT_A_BYTE;
    }
    int substitute = 0x100;
    for (int byte = 0; byte < 256; byte++) {
        bool printable = (byte > ' ' && byte < 0x7F) || (byte > 0xA0 && byte != 0xAD);
        int character = printable ? byte : substitute++;
        self->character_of[byte] = (uint16_t)character;
        self->byte_of[character] = (int16_t)byte;
    }
}

static void read_settings(fields *in, void *settings) {
    byte_level *self = settings;
    build_alphabet(self);
    self->add_prefix_space = fields_bool(in, "add_prefix_space", true);
    fields_any(in, "trim_offsets"); /* offsets are not reported */
    if (fields_bool(in, "use_regex", true)) {
        pattern_compile(in, SPAN(WORD_REGEX), &self->words);
    }
}

static void release_settings(void *settings) { pattern_release(&((byte_level *)settings)->words); }

typedef struct spelling {
    const byte_level *self;
    piece in;
    splitter *out;
} spelling;

static fr_status spell_word(void *context, size_t start, size_t end, bool is_match) {
    (void)is_match;
    const spelling *job = context;
    piece word = piece_between(job->in, start, end);
    text_buffer *spelled = &job->out->work.scratch[1].text;
    if (!ARRAY_RESERVE(spelled, 2 * word.text.size)) {
        return FR_FAIL_MEMORY(job->out->work.error);
    }
    char *letters = spelled->items;
    size_t size = 0;
    size_t lead = 0;
    for (size_t i = 0; i < word.text.size; i++) {
        int character = job->self->character_of[(uint8_t)word.text.data[i]];
        if (character >= 0x80) {
            letters[size++] = (char)(0xC0 | character >> 6);
            character = 0x80 | (character & 0x3F);
        }
        letters[size++] = (char)character;
        lead = i < word.lead ? size : lead;
    }
    return splitter_emit(job->out, (piece){{letters, size}, lead});
}

static fr_status split(const void *settings, piece in, splitter *out) {
    const byte_level *self = settings;
    step_work *work = &out->work;
    if (self->add_prefix_space && in.text.data[0] != ' ') {
        FR_TRY(piece_append_prefixed(&work->scratch[0], SPAN(" "), in, work->error));
        in = buffer_piece(&work->scratch[0]);
    }
    spelling job = {self, in, out};
    if (!self->words.regex) {
        return spell_word(&job, 0, in.text.size, true);
    }
    return pattern_scan(&self->words, in.text, work->matches, spell_word, &job, work->error);
}

/* A token with a character outside the alphabet, as an added one may have, stands for itself. */
static fr_status hold_bytes(const byte_level *self, span token, decoder *stage) {
    text_buffer *held = &stage->held;
    if (!ARRAY_RESERVE(held, token.size)) {
        return FR_FAIL_MEMORY(stage->work.error);
    }
    size_t count = held->count;
    for (size_t offset = 0; offset < token.size;) {
        int32_t character = utf8_next(token, &offset);
        if (character >= ALPHABET_END || self->byte_of[character] == NOT_A_BYTE) {
            return buffer_append(held, token, stage->work.error);
        }
        held->items[count++] = (char)self->byte_of[character];
    }
    held->count = count;
    return FR_OK;
}

static fr_status decode(const void *settings, decode_event event, span text, decoder *stage) {
    FR_TRY(hold_bytes(settings, text, stage));
    for (span held = decoder_held(stage); held.size > 0; held = decoder_held(stage)) {
        size_t size = utf8_valid_size(held);
        bool valid = size > 0;
        if (!valid && utf8_scan(held, &size) == UTF8_UNFINISHED && event != DECODE_TEXT_END) {
            break;
        }
        span ready = span_between(held, 0, size);
        stage->state.released += size;
        FR_TRY(valid ? decoder_emit(stage, DECODE_FRAGMENT, ready)
                     : decoder_emit_malformed(stage, DECODE_FRAGMENT, ready));
    }
    return FR_OK;
}

const text_step_type byte_level_step = {
    .name = "ByteLevel",
    .settings_size = sizeof(byte_level),
    .read = read_settings,
    .release = release_settings,
    .split = split,
    .decode = decode,
    .joins_tokens = true,
    .accepts_fragments = never_accepts_fragments,
};
