/* The base's tokenizer, and the special tokens that are appended to it. */
#ifndef FERRULE_CLI_COMPOSE_TOKENS_H
#define FERRULE_CLI_COMPOSE_TOKENS_H

#include "compose/base.h"
#include "output.h"

/* Starts from zeroes. */
typedef struct token_set {
    fr_tokenizer *tokenizer;
    json_object *file;     /* tokenizer.json */
    json_object *settings; /* tokenizer_config.json */
    json_object *added;    /* the texts of the new tokens */
    int32_t first_added;
    int32_t unused; /* the last <|unused_N|>, or -1 */
} token_set;

fr_status tokens_open(token_set *self, const base_model *base, fr_error *error);
void tokens_close(token_set *self);

/* Appends <|NAME|>. */
fr_status tokens_add(token_set *self, const char *name, int32_t *id, fr_error *error);

/* In the base's tokenizer. The caller frees the buffers. */
fr_status tokens_encode(const token_set *self, const char *text, fr_buffer *ids, fr_error *error);
fr_status tokens_decode(const token_set *self, const int32_t *ids, size_t count, fr_buffer *text,
                        fr_error *error);

/* -1 unless the text is one token. */
int32_t tokens_single(const token_set *self, const char *text);

bool tokens_is_utf8(const token_set *self, const char *text);

fr_status tokens_write(token_set *self, output *out, fr_error *error);

#endif
