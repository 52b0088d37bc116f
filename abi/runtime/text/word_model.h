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

typedef struct word_model_type {
    const char *name;
    size_t model_size;
    size_t scratch_size;
    /* Fills a zeroed model, which is released even after a failure. It may keep a pointer to the
     * vocabulary, and must add the tokens to it if the file does not spell them as an object. */
    fr_status (*read)(fields *in, vocabulary *tokens, const text_list *merges, void *model);
    void (*release)(void *model);
    /* Appends the ids of a word that is not empty. Threads share the model. */
    fr_status (*encode)(const void *model, span word, word_output *out);
    void (*release_scratch)(void *scratch);
} word_model_type;

extern const word_model_type bpe_model;

#endif
