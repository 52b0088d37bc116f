/* Opening a tokenizer, from a tokenizer.json or a GGUF file. */
#include "step/model.h"
#include "support/boundary.h"
#include "text/document.h"

#include <stdlib.h>

static fr_status from_gguf(const fr_runtime *runtime, const gguf_file *file, const char *path,
                           fr_tokenizer **tokenizer, fr_error *error) {
    tokenizer_document document;
    fr_status status = gguf_tokenizer_document(runtime, file, &document, error);
    if (status == FR_OK) {
        status = tokenizer_build(&document, tokenizer, error);
    }
    document_release(&document);
    return blame_file(path, status, error);
}

static fr_status open_gguf(const char *path, fr_tokenizer **tokenizer, fr_error *error) {
    fr_runtime *runtime;
    FR_TRY(fr_runtime_create(FR_ABI_VERSION, NULL, &runtime, error));
    gguf_file file;
    fr_status status = gguf_open(path, &file, error);
    if (status == FR_OK) {
        status = from_gguf(runtime, &file, path, tokenizer, error);
    }
    gguf_close(&file);
    fr_runtime_destroy(runtime);
    return status;
}

fr_status fr_tokenizer_open(const char *path, fr_tokenizer **tokenizer, fr_error *error) {
    REQUIRE_ARGUMENT(path, error);
    REQUIRE_ARGUMENT(tokenizer, error);
    mapped_file file;
    FR_TRY(file_map(path, &file, error));
    if (gguf_has_magic(file)) {
        file_unmap(&file);
        return open_gguf(path, tokenizer, error);
    }
    tokenizer_document document;
    fr_status status = document_parse(&file, &document, error);
    file_unmap(&file);
    if (status == FR_OK) {
        status = tokenizer_build(&document, tokenizer, error);
    }
    document_release(&document);
    return blame_file(path, status, error);
}

static fr_status open_own(fr_model *model, fr_error *error) {
    if (model->gguf.path) {
        return from_gguf(model->runtime, &model->gguf, model->gguf.path, &model->tokenizer, error);
    }
    char *path;
    fr_status status = path_inside(model->folder, "tokenizer.json", &path, NULL, error);
    if (status == FR_OK) {
        status = fr_tokenizer_open(path, &model->tokenizer, error);
    }
    free(path);
    return status;
}

fr_status fr_model_tokenizer(fr_model *model, const fr_tokenizer **tokenizer, fr_error *error) {
    REQUIRE_ARGUMENT(model, error);
    REQUIRE_ARGUMENT(tokenizer, error);
    pthread_mutex_lock(&model->tokenizer_lock);
    fr_status status = model->tokenizer ? FR_OK : open_own(model, error);
    if (status == FR_OK) {
        *tokenizer = model->tokenizer;
    }
    pthread_mutex_unlock(&model->tokenizer_lock);
    return status;
}
