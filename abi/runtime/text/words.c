/* The pre-tokenizers that drop spaces: WhitespaceSplit, Whitespace and BertPreTokenizer. */
#include "text/characters.h"
#include "text/pipeline.h"
#include "text/utf8.h"

/* A part is a run of one kind. */
typedef enum character_kind { DROPPED, ALONE, WORD, SYMBOL } character_kind;

/* Always inlined, so that `kind_of` is too. */
__attribute__((always_inline)) static inline fr_status
split_into_runs(character_kind (*kind_of)(int32_t), piece in, splitter *out) {
    size_t run_start = 0;
    character_kind run = DROPPED;
    for (size_t start = 0, end = 0; start < in.text.size; start = end) {
        int32_t character = utf8_next(in.text, &end);
        character_kind kind = is_space(character) ? DROPPED : kind_of(character);
        if (kind != run || kind == ALONE) {
            if (run != DROPPED) {
                FR_TRY(splitter_emit(out, piece_between(in, run_start, start)));
            }
            run_start = start;
            run = kind;
        }
    }
    return run == DROPPED ? FR_OK : splitter_emit(out, piece_between(in, run_start, in.text.size));
}

static character_kind always_word(int32_t character) {
    (void)character;
    return WORD;
}

static character_kind word_or_symbol(int32_t character) {
    return is_word_character(character) ? WORD : SYMBOL;
}

static character_kind word_or_punctuation(int32_t character) {
    bool is_commonest = character >= 'a' && character <= 'z';
    return is_commonest || !is_punctuation(character) ? WORD : ALONE;
}

static fr_status split_at_spaces(const void *settings, piece in, splitter *out) {
    (void)settings;
    return split_into_runs(always_word, in, out);
}

static fr_status split_off_symbols(const void *settings, piece in, splitter *out) {
    (void)settings;
    return split_into_runs(word_or_symbol, in, out);
}

static fr_status split_off_punctuation(const void *settings, piece in, splitter *out) {
    (void)settings;
    return split_into_runs(word_or_punctuation, in, out);
}

const text_step_type whitespace_split_step = {"WhitespaceSplit", .split = split_at_spaces};
const text_step_type whitespace_step = {"Whitespace", .split = split_off_symbols};
const text_step_type bert_pre_tokenizer_step = {"BertPreTokenizer", .split = split_off_punctuation};
