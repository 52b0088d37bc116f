/* A tokenizer once it is read. Nothing in it changes after that, so threads can share it. */
#ifndef FERRULE_TEXT_TOKENIZER_H
#define FERRULE_TEXT_TOKENIZER_H

#include "text/added_tokens.h"
#include "text/framing.h"
#include "text/word_model.h"

#include <ferrule/host/text.h>

struct fr_tokenizer {
    vocabulary tokens;
    added_tokens added;
    pipeline normalizers;
    pipeline pre_tokenizers;
    const word_model_type *model_type;
    void *model;
    framing frame;
    pipeline decoders;
};

typedef struct encode_settings {
    size_t
        max_ids; /* with the post-processor's tokens, which are never cut; SIZE_MAX for no limit */
    bool cut_left;  /* drop the start of a long text instead of its end */
    bool bare;      /* as FR_ENCODE_BARE */
    bool lowercase; /* as if the normalizers began with Lowercase */
} encode_settings;

/* Appends the text's ids, so that a batch can be packed into one list, and says whether any were
 * dropped. A failure leaves the list's contents as they were.
 * Errors: as fr_tokenizer_encode; FR_INVALID_ARGUMENT if the post-processor's tokens exceed
 * max_ids. */
fr_status tokenizer_encode(const fr_tokenizer *tokenizer, span text,
                           const encode_settings *settings, id_list *ids, bool *was_cut,
                           fr_error *error);

#endif
