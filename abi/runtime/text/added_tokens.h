/* The "added_tokens" of tokenizer.json, which are cut out of the text before the model sees it. */
#ifndef FERRULE_TEXT_ADDED_TOKENS_H
#define FERRULE_TEXT_ADDED_TOKENS_H

#include "text/pipeline.h"
#include "text/token_finder.h"

typedef struct added_tokens {
    vocabulary contents;
    text_list forms; /* what each entry of contents is found as and decoded from */
    vocabulary special;
    token_finder raw;        /* sought before normalizing */
    token_finder normalized; /* sought after it */
} added_tokens;

/* The list may be NULL. Release the result even after a failure. */
fr_status added_tokens_read(json_object *list, const vocabulary *model_tokens,
                            const pipeline *normalizers, added_tokens *added, fr_error *error);
void added_tokens_release(added_tokens *added);

/* False if the id is not an added token's. */
bool added_tokens_text(const added_tokens *added, int32_t id, span *text);

#endif
