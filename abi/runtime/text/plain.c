#include "text/plain.h"

#include "text/tokenizer.h"
#include "text/utf8.h"

int32_t tokenizer_added_token(const fr_tokenizer *tokenizer, const char *text) {
    return vocabulary_id(&tokenizer->added.contents, (span){text, strlen(text)});
}

fr_status tokenizer_encode_plain(const fr_tokenizer *tokenizer, const char *text, uint64_t size,
                                 fr_buffer *ids, fr_error *error) {
    fr_tokenizer plain = *tokenizer;
    plain.added.raw = plain.added.normalized = (token_finder){0};
    FR_TRY(fr_tokenizer_encode(&plain, text, size, FR_ENCODE_BARE, ids, error));
    /* A special token can also be a word of the vocabulary, which merges can reach. */
    for (size_t i = 0; i < ids->size / sizeof(int32_t); i++) {
        span special;
        if (vocabulary_text(&tokenizer->added.special, ((const int32_t *)ids->data)[i], &special)) {
            return FR_FAIL(error, FR_INVALID_ARGUMENT,
                           "the text cannot be written without the special token %.*s",
                           QUOTED(special));
        }
    }
    return FR_OK;
}
