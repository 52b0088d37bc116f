#include "text/tokenizer.h"

#include "support/name_list.h"
#include "text/document.h"

#include <stdlib.h>

static const word_model_type *const model_types[] = {&bpe_model, &unigram_model, &wordpiece_model};

/* Early files have no "type", and are told apart by their fields. */
static const char *infer_model_type(json_object *model) {
    if (json_find(model, "merges")) {
        return "BPE";
    }
    if (json_object_is_type(json_find(model, "vocab"), json_type_array)) {
        return "Unigram";
    }
    return json_find(model, "max_input_chars_per_word") ? "WordPiece" : "WordLevel";
}

static fr_status read_model(json_object *description, const model_tables *tables,
                            fr_tokenizer *tokenizer, fr_error *error) {
    fields in = fields_start(description, "model", error);
    in.type = json_find(description, "type") ? fields_type(&in) : infer_model_type(description);
    FR_TRY(in.status);
    name_list known = {0};
    for (size_t i = 0; i < COUNT_OF(model_types); i++) {
        const word_model_type *type = model_types[i];
        if (strcmp(type->name, in.type) == 0) {
            tokenizer->model_type = type;
            tokenizer->model = calloc(1, type->model_size);
            return tokenizer->model ? type->read(&in, tables, tokenizer->model)
                                    : FR_FAIL_MEMORY(error);
        }
        name_list_add(&known, type->name);
    }
    return fields_fail(&in, FR_UNSUPPORTED, "this type is not supported (known: %s)", known.text);
}

static fr_status build(tokenizer_document *document, fr_tokenizer *tokenizer, fr_error *error) {
    static const char *const versions[] = {"1.0", NULL};
    tokenizer->tokens = document->tokens;
    document->tokens = (vocabulary){0};

    fields in = fields_start(document->root, "top level", error);
    fields_choice(&in, "version", versions, 0);
    json_object *model = fields_required(&in, "model", json_type_object);
    json_object *added = fields_optional(&in, "added_tokens", json_type_array);
    FR_TRY(in.status);
    model_tables tables = {&tokenizer->tokens, &document->scores, &document->merges};
    FR_TRY(read_model(model, &tables, tokenizer, error));
    FR_TRY(pipeline_read(fields_any(&in, "normalizer"), ROLE_NORMALIZER, &tokenizer->normalizers,
                         error));
    FR_TRY(pipeline_read(fields_any(&in, "pre_tokenizer"), ROLE_PRE_TOKENIZER,
                         &tokenizer->pre_tokenizers, error));
    FR_TRY(pipeline_read(fields_any(&in, "decoder"), ROLE_DECODER, &tokenizer->decoders, error));
    FR_TRY(framing_read(&in, &tokenizer->frame));
    FR_TRY(added_tokens_read(added, &tokenizer->tokens, &tokenizer->normalizers, &tokenizer->added,
                             error));
    return fields_finish(&in);
}

fr_status tokenizer_build(tokenizer_document *document, fr_tokenizer **tokenizer, fr_error *error) {
    fr_tokenizer *built = calloc(1, sizeof *built);
    if (!built) {
        return FR_FAIL_MEMORY(error);
    }
    fr_status status = build(document, built, error);
    if (status != FR_OK) {
        fr_tokenizer_close(built);
        return status;
    }
    *tokenizer = built;
    return FR_OK;
}

void fr_tokenizer_close(fr_tokenizer *tokenizer) {
    if (!tokenizer) {
        return;
    }
    if (tokenizer->model) {
        tokenizer->model_type->release(tokenizer->model);
        free(tokenizer->model);
    }
    vocabulary_release(&tokenizer->tokens);
    added_tokens_release(&tokenizer->added);
    pipeline_release(&tokenizer->normalizers);
    pipeline_release(&tokenizer->pre_tokenizers);
    pipeline_release(&tokenizer->decoders);
    framing_release(&tokenizer->frame);
    free(tokenizer);
}
