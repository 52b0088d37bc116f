/* Keeping text and added tokens apart. */
#ifndef FERRULE_TEXT_PLAIN_H
#define FERRULE_TEXT_PLAIN_H

#include <ferrule/host/text.h>

/* The id of the added token with this text, or a negative number. */
int32_t tokenizer_added_token(const fr_tokenizer *tokenizer, const char *text);

/* As fr_tokenizer_encode with FR_ENCODE_BARE, but text that spells an added token stays text.
 * FR_INVALID_ARGUMENT if a special token is needed even so. Free the ids after a failure too. */
fr_status tokenizer_encode_plain(const fr_tokenizer *tokenizer, const char *text, uint64_t size,
                                 fr_buffer *ids, fr_error *error);

#endif
