/* Text to token ids and back, as tokenizer.json defines it. */
#ifndef FERRULE_HOST_TEXT_H
#define FERRULE_HOST_TEXT_H

#include <ferrule/base.h>
#include <ferrule/host/buffer.h>
#include <ferrule/host/model.h>

typedef struct fr_tokenizer fr_tokenizer;
typedef struct fr_detokenizer fr_detokenizer;

/* [any] Reads a tokenizer.json file, for use without a model. Or reads a GGUF file's, with the
 * plugins that fr_runtime_create finds by itself.
 * Errors: FR_NOT_FOUND, FR_BAD_FILE, FR_UNSUPPORTED (naming the pipeline step). */
FR_API fr_status fr_tokenizer_open(const char *path, fr_tokenizer **tokenizer, fr_error *error);

/* [owner] Closes a tokenizer that came from fr_tokenizer_open. */
FR_API void fr_tokenizer_close(fr_tokenizer *tokenizer);

/* [any] The model's tokenizer, which is read on the first call and lives as long as the model.
 * Errors: as fr_tokenizer_open. */
FR_API fr_status fr_model_tokenizer(fr_model *model, const fr_tokenizer **tokenizer,
                                    fr_error *error);

enum {
    FR_ENCODE_BARE = 1 << 0, /* add no start or end token, as after a chat template */
};

/* [any] Returns the ids as int32_t. The text may hold NUL, and is never truncated or padded.
 * Errors: FR_INVALID_ARGUMENT if it is not UTF-8, or for an unknown flag; FR_UNSUPPORTED if the
 * file's regex gives up on it, or its steps lengthen it past the limit; FR_BAD_FILE if it needs an
 * unk_token that the vocabulary lacks. */
FR_API fr_status fr_tokenizer_encode(const fr_tokenizer *tokenizer, const char *text, uint64_t size,
                                     uint32_t flags, fr_buffer *ids, fr_error *error);

enum {
    FR_DECODE_KEEP_SPECIAL = 1 << 0, /* write special tokens instead of skipping them */
};

/* [any] Returns UTF-8, with U+FFFD for bytes that form no character. An id past the tokenizer's
 * last gives no text, because a model's vocabulary is often padded.
 * Errors: FR_INVALID_ARGUMENT for a negative id or an unknown flag. */
FR_API fr_status fr_tokenizer_decode(const fr_tokenizer *tokenizer, const int32_t *ids,
                                     uint64_t count, uint32_t flags, fr_buffer *text,
                                     fr_error *error);

/* [any] Lists what each token adds in the middle of a text, for a grammar or for log-probabilities.
 * `bytes` has them end to end by id, with the parts of characters as they are. `ends` has a
 * uint64_t for each id up to the last: the offset after its bytes. `special` has the ids, as
 * int32_t, that decoding skips. */
FR_API fr_status fr_tokenizer_list_tokens(const fr_tokenizer *tokenizer, fr_buffer *bytes,
                                          fr_buffer *ends, fr_buffer *special, fr_error *error);

/* [any] Starts decoding one token at a time; the tokenizer must outlive the detokenizer. context
 * holds the ids that come before, such as a prompt, and may be empty. Their text is not returned,
 * but it decides whether the first piece keeps its leading space. Errors: as fr_tokenizer_decode.
 */
FR_API fr_status fr_detokenizer_create(const fr_tokenizer *tokenizer, const int32_t *context,
                                       uint64_t context_count, uint32_t flags,
                                       fr_detokenizer **detokenizer, fr_error *error);

/* [owner] Adds a token and returns the text that is now certain: whole characters, possibly none.
 * The text lives until the next call on this detokenizer.
 * Errors: FR_INVALID_ARGUMENT for a negative id. */
FR_API fr_status fr_detokenizer_push(fr_detokenizer *detokenizer, int32_t id, const char **text,
                                     uint64_t *size, fr_error *error);

/* [owner] Returns the text that was held back, with the same lifetime. With an empty context, all
 * the pieces together equal fr_tokenizer_decode's text. */
FR_API fr_status fr_detokenizer_finish(fr_detokenizer *detokenizer, const char **text,
                                       uint64_t *size, fr_error *error);

/* [owner] Cannot fail. */
FR_API void fr_detokenizer_destroy(fr_detokenizer *detokenizer);

#endif
