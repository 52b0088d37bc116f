/* A tokenizer.json file in memory. The tables that make up nearly all of it are packed as they
 * stream past; only the small remainder becomes a tree. */
#ifndef FERRULE_TEXT_DOCUMENT_H
#define FERRULE_TEXT_DOCUMENT_H

#include "support/file.h"
#include "support/json.h"
#include "text/vocabulary.h"

#include <ferrule/host/text.h>

typedef struct tokenizer_document {
    json_object *root; /* in which the tables below are left empty */
    vocabulary tokens; /* model.vocab */
    score_list scores; /* by id, where model.vocab is a list of [text, score], or from GGUF */
    text_list merges;  /* model.merges: left, right, left, right... */
} tokenizer_document;

/* Every string in the result is valid UTF-8. Release the document even after a failure. */
fr_status document_parse(const mapped_file *file, tokenizer_document *document, fr_error *error);
void document_release(tokenizer_document *document);

/* Takes the document's tokens. */
fr_status tokenizer_build(tokenizer_document *document, fr_tokenizer **tokenizer, fr_error *error);

#endif
