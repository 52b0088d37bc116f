/* The WordPiece model: the longest token first, and one unknown token for a word that gets stuck.
 */
#include "text/token_trie.h"
#include "text/utf8.h"
#include "text/word_model.h"

typedef struct wordpiece {
    token_trie trie;
    bool continues;        /* whether any token has the prefix */
    uint32_t after_prefix; /* the node where the tokens inside a word start */
    int32_t unknown;
    size_t max_characters;
} wordpiece;

static fr_status read_model(fields *in, const model_tables *tables, void *model) {
    wordpiece *self = model;
    fields_required(in, "vocab", json_type_object);
    self->unknown = vocabulary_id(tables->tokens, fields_text(in, "unk_token"));
    self->max_characters = fields_count(in, "max_input_chars_per_word");
    span prefix = fields_text(in, "continuing_subword_prefix");
    FR_TRY(fields_finish(in));
    FR_TRY(token_trie_build(&self->trie, tables->tokens, in->error));
    self->continues = true;
    for (size_t offset = 0; self->continues && offset < prefix.size;) {
        int32_t unused;
        self->continues =
            token_trie_step(&self->trie, &self->after_prefix, utf8_next(prefix, &offset), &unused);
    }
    return FR_OK;
}

static void release_model(void *model) { token_trie_release(&((wordpiece *)model)->trie); }

/* Moves *offset past the token that it returns. */
static int32_t take_longest(const wordpiece *self, span word, size_t *offset) {
    if (*offset > 0 && !self->continues) {
        return NO_TOKEN;
    }
    uint32_t node = *offset > 0 ? self->after_prefix : TRIE_ROOT;
    int32_t longest = NO_TOKEN;
    int32_t token;
    for (size_t end = *offset;
         end < word.size && token_trie_step(&self->trie, &node, utf8_next(word, &end), &token);) {
        if (token != NO_TOKEN) {
            longest = token;
            *offset = end;
        }
    }
    return longest;
}

static fr_status encode_word(const void *model, span word, word_output *out) {
    const wordpiece *self = model;
    if (word.size > self->max_characters && utf8_count(word) > self->max_characters) {
        return word_output_add_unknown(out, self->unknown);
    }
    size_t first = out->ids.count;
    for (size_t offset = 0; offset < word.size;) {
        int32_t token = take_longest(self, word, &offset);
        if (token == NO_TOKEN) {
            out->ids.count = first;
            return word_output_add_unknown(out, self->unknown);
        }
        FR_TRY(word_output_add(out, token));
    }
    return FR_OK;
}

const word_model_type wordpiece_model = {
    .name = "WordPiece",
    .model_size = sizeof(wordpiece),
    .read = read_model,
    .release = release_model,
    .encode = encode_word,
};
