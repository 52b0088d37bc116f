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

#endif
