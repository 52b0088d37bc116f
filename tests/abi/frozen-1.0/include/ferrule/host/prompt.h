/* Prompts with audio. A model whose description has "audio" takes a marker token for each clip, and
 * its plugin rewrites such a prompt into plain token ids before the host submits it. */
#ifndef FERRULE_HOST_PROMPT_H
#define FERRULE_HOST_PROMPT_H

#include <ferrule/base.h>
#include <ferrule/clip.h>
#include <ferrule/host/buffer.h>
#include <ferrule/host/model.h>

/* The host's speech recogniser. It runs on the thread that called fr_model_rewrite_prompt, perhaps
 * several times for one clip, on sound that the plugin has prepared. It sets *text to UTF-8, which
 * may be empty and must live until it is next called or the rewriting ends. error is never NULL. */
typedef fr_status (*fr_recogniser)(void *data, const fr_clip *speech, const char **text,
                                   uint64_t *size, fr_error *error);

typedef struct fr_prompt {
    uint32_t struct_size;
    int32_t token_count;
    const int32_t *tokens;
    const fr_clip *const *clips; /* in the order of their markers */
    int32_t clip_count;
    int32_t reserved; /* zero */
    fr_recogniser recogniser;
    void *recogniser_data;
} fr_prompt;

/* [any] Returns the prompt's ids as int32_t, with each marker replaced. A prompt without markers or
 * clips comes back as it is, from any model. The model need not be loaded, nor have weights.
 * Errors: FR_UNSUPPORTED for clips if the model takes none; FR_INVALID_ARGUMENT unless there is one
 * marker for each clip, for too many clips or a bad one, and if there is no recogniser or it gives
 * no text; whatever the recogniser returns; those of fr_tokenizer_encode; FR_PLUGIN_ERROR. */
FR_API fr_status fr_model_rewrite_prompt(fr_model *model, const fr_prompt *prompt,
                                         fr_buffer *tokens, fr_error *error);

#endif
