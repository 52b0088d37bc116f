/* The BPE model: a word starts as one token for each character, and neighbours are then merged. */
#include "text/merges.h"
#include "text/utf8.h"
#include "text/word_model.h"

/* Characters below this, which include the byte-level alphabet, are found without hashing. */
enum { DIRECT_CHARACTERS = 0x800 };

/* A token before any merge, with the characters at the two ends of its text. */
typedef struct symbol {
    int32_t id;
    int32_t first;
    int32_t last;
} symbol;

typedef struct bpe {
    const vocabulary *tokens;
    merge_table merges;
    int32_t character_ids[DIRECT_CHARACTERS];
    int32_t byte_ids[256]; /* all NO_TOKEN without byte_fallback */
    bool has_unknown;      /* without one, a character that has no token is dropped */
    symbol unknown;
    bool fuse_unknown;
    bool ignore_merges;
} bpe;

static void index_characters(bpe *self, bool byte_fallback) {
    for (int i = 0; i < DIRECT_CHARACTERS; i++) {
        char one[] = {(char)i};
        char two[] = {(char)(0xC0 | i >> 6), (char)(0x80 | (i & 0x3F))};
        span text = i < 0x80 ? (span){one, sizeof one} : (span){two, sizeof two};
        self->character_ids[i] = vocabulary_id(self->tokens, text);
    }
    find_byte_tokens(self->tokens, byte_fallback, self->byte_ids);
}

static void read_unknown(fields *in, bpe *self) {
    json_object *name = fields_optional(in, "unk_token", json_type_string);
    span text = json_span(name);
    self->has_unknown = name != NULL;
    self->fuse_unknown = fields_bool(in, "fuse_unk", false);
    self->unknown.id = vocabulary_id(self->tokens, text);
    if (text.size > 0) {
        size_t start = 0;
        self->unknown.first = utf8_next(text, &start);
        size_t end = text.size;
        self->unknown.last = utf8_previous(text, &end);
    }
}

static void refuse_variants(fields *in) {
    static const char *const affixes[] = {"continuing_subword_prefix", "end_of_word_suffix"};
    for (size_t i = 0; i < COUNT_OF(affixes); i++) {
        if (json_span(fields_optional(in, affixes[i], json_type_string)).size > 0) {
            fields_fail(in, FR_UNSUPPORTED, "%s is not supported", affixes[i]);
        }
    }
    json_object *dropout = fields_any(in, "dropout");
    double chance;
    if (dropout && !(json_as_real(dropout, &chance) && chance == 0)) {
        fields_fail(in, FR_UNSUPPORTED, "dropout is not supported, since it makes the ids random");
    }
}

static fr_status read_model(fields *in, const model_tables *tables, void *model) {
    bpe *self = model;
    self->tokens = tables->tokens;
    fields_required(in, "vocab", json_type_object);
    fields_required(in, "merges", json_type_array);
    refuse_variants(in);
    read_unknown(in, self);
    index_characters(self, fields_bool(in, "byte_fallback", false));
    self->ignore_merges = fields_bool(in, "ignore_merges", false);
    FR_TRY(fields_finish(in));
    return tables->scores->count
               ? merge_table_by_scores(&self->merges, tables->scores, self->tokens, in->error)
               : merge_table_build(&self->merges, tables->merges, self->tokens, in->error);
}

static void release_model(void *model) { merge_table_release(&((bpe *)model)->merges); }

/* A word is merged in runs, cut wherever no merge can cross. That keeps the cost per character
 * constant when the whole text is one word, as it is without a pre-tokenizer. */
typedef struct word_encoder {
    const bpe *self;
    word_output *out;
    size_t run_start;
    int32_t last_character;
    bool unknown_waits;
} word_encoder;

static fr_status end_run(word_encoder *word) {
    word_output *out = word->out;
    FR_TRY(merge_run(&word->self->merges, &out->ids, word->run_start, out->scratch, out->error));
    word->run_start = out->ids.count;
    return FR_OK;
}

static inline fr_status add_symbol(word_encoder *word, symbol next) {
    if (!merge_may_cross(&word->self->merges, word->last_character, next.first)) {
        FR_TRY(end_run(word));
    }
    word->last_character = next.last;
    return word_output_add(word->out, next.id);
}

static fr_status add_waiting_unknown(word_encoder *word) {
    if (!word->unknown_waits) {
        return FR_OK;
    }
    if (word->self->unknown.id == NO_TOKEN) {
        return fail_without_unknown(word->out->error);
    }
    word->unknown_waits = false;
    return add_symbol(word, word->self->unknown);
}

/* Byte tokens overtake a waiting unknown one, as they do in the tokenizers package. */
static fr_status add_missing_character(word_encoder *word, span character) {
    const bpe *self = word->self;
    if (has_byte_tokens(self->byte_ids, character)) {
        for (size_t i = 0; i < character.size; i++) {
            FR_TRY(
                add_symbol(word, (symbol){self->byte_ids[(uint8_t)character.data[i]], '<', '>'}));
        }
        return FR_OK;
    }
    if (!self->fuse_unknown) {
        FR_TRY(add_waiting_unknown(word));
    }
    word->unknown_waits = self->has_unknown;
    return FR_OK;
}

static fr_status encode_word(const void *model, span text, word_output *out) {
    const bpe *self = model;
    int32_t whole = self->ignore_merges ? vocabulary_id(self->tokens, text) : NO_TOKEN;
    if (whole != NO_TOKEN) {
        return word_output_add(out, whole);
    }
    word_encoder word = {self, out, out->ids.count};
    for (size_t start = 0, end = 0; start < text.size; start = end) {
        int32_t character = utf8_next(text, &end);
        span spelled = span_between(text, start, end);
        int32_t id = character < DIRECT_CHARACTERS ? self->character_ids[character]
                                                   : vocabulary_id(self->tokens, spelled);
        if (id == NO_TOKEN) {
            FR_TRY(add_missing_character(&word, spelled));
        } else {
            FR_TRY(add_waiting_unknown(&word));
            FR_TRY(add_symbol(&word, (symbol){id, character, character}));
        }
    }
    FR_TRY(add_waiting_unknown(&word));
    return end_run(&word);
}

static void release_scratch(void *scratch) { merge_scratch_release(scratch); }

const word_model_type bpe_model = {
    .name = "BPE",
    .model_size = sizeof(bpe),
    .scratch_size = sizeof(merge_scratch),
    .read = read_model,
    .release = release_model,
    .encode = encode_word,
    .release_scratch = release_scratch,
};
