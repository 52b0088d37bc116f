/* The "model" of tokenizer.json, which turns one word into ids. Each type is a file that defines a
 * word_model_type, and a line in the table in tokenizer.c. */
#ifndef FERRULE_TEXT_WORD_MODEL_H
#define FERRULE_TEXT_WORD_MODEL_H

#include "text/fields.h"
#include "text/vocabulary.h"

/* What a model writes to during one call to encode. */
typedef struct word_output {
    id_list ids;
    void *scratch; /* zeroed at first, of the type's scratch_size */
    fr_error *error;
} word_output;

static inline fr_status word_output_add(word_output *out, int32_t id) {
    return ARRAY_PUSH(&out->ids, id) ? FR_OK : FR_FAIL_MEMORY(out->error);
}

/* Files name an unk_token that they lack and never need, so that is a fault only when it is used.
 */
fr_status word_output_add_unknown(word_output *out, int32_t unknown);
fr_status fail_without_unknown(fr_error *error);

/* The ids of <0x00> to <0xFF>, or NO_TOKEN for all of them without byte_fallback. */
void find_byte_tokens(const vocabulary *tokens, bool byte_fallback, int32_t ids[256]);
bool has_byte_tokens(const int32_t ids[256], span text);

/* The model's large fields, which are not in its JSON tree. Only the tokens outlive the reading. */
typedef struct model_tables {
    const vocabulary *tokens;
    const score_list *scores;
    const text_list *merges;
} model_tables;

typedef struct word_model_type {
    const char *name;
    size_t model_size;
    size_t scratch_size;
    /* Fills a zeroed model, which is released even after a failure. */
    fr_status (*read)(fields *in, const model_tables *tables, void *model);
    void (*release)(void *model);
    /* Appends the ids of a word that is not empty. Threads share the model. */
    fr_status (*encode)(const void *model, span word, word_output *out);
    void (*release_scratch)(void *scratch); /* NULL if scratch_size is 0 */
} word_model_type;

extern const word_model_type bpe_model, unigram_model, wordpiece_model;

#endif
