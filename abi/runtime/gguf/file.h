/* A GGUF file, as what a model's folder would hold. */
#ifndef FERRULE_GGUF_FILE_H
#define FERRULE_GGUF_FILE_H

#include "checkpoint/checkpoint.h"
#include "gguf/header.h"
#include "registry/registry.h"
#include "support/name_list.h"

#define GGUF_TOKENS "tokenizer.ggml.tokens"

/* All zeroes is closed. Only the errors of gguf_open say which file it is: see blame_file. */
typedef struct gguf_file {
    char *path; /* absolute; of the first part, if the model is split */
    mapped_file mapped;
    gguf_header header;
    const char *architecture;
} gguf_file;

/* Reads the keys. Close it whether or not this succeeds. */
fr_status gguf_open(const char *path, gguf_file *file, fr_error *error);
void gguf_close(gguf_file *file);

/* Maps every part, and lists their tensors under their own names. Close the checkpoint whether or
 * not this succeeds. */
fr_status gguf_read_tensors(const gguf_file *file, checkpoint *tensors, fr_error *error);

fr_status gguf_find_hook(const fr_runtime *runtime, const gguf_file *file,
                         const fr_gguf_hook **hook, fr_error *error);

typedef struct gguf_translation {
    json_object *config; /* the caller releases it, even after a failure */
    name_list unread_keys;
} gguf_translation;

/* Makes the config, and reads the tensors under the plugin's names. Close the checkpoint whether or
 * not this succeeds. */
fr_status gguf_translate(const fr_runtime *runtime, const gguf_file *file, gguf_translation *out,
                         checkpoint *tensors, fr_error *error);
/* Its part for the tensors. One that the table lacks keeps its name. */
fr_status gguf_rename(const fr_gguf_tensor *table, json_object *config, checkpoint *tensors,
                      fr_error *error);

/* As generation_config.json and tokenizer_config.json. The caller releases each, even after a
 * failure. */
fr_status gguf_generation_config(const fr_runtime *runtime, const gguf_file *file,
                                 json_object **config, fr_error *error);
fr_status gguf_tokenizer_config(const gguf_file *file, json_object **config, fr_error *error);

/* Makes text/document.h's. Release it even after a failure. */
struct tokenizer_document;
fr_status gguf_tokenizer_document(const fr_runtime *runtime, const gguf_file *file,
                                  struct tokenizer_document *document, fr_error *error);

#endif
