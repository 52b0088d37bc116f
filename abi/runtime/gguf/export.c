/* fr_runtime_read_gguf. */
#include "gguf/file.h"
#include "support/boundary.h"
#include "text/document.h"

#include <stdlib.h>

static fr_status add_merge(json_object *merges, span left, span right, fr_error *error) {
    json_object *pair = json_object_new_array_ext(2);
    FR_TRY(json_append(merges, pair, error));
    FR_TRY(json_append(pair, json_object_new_string_len(left.data, (int)left.size), error));
    return json_append(pair, json_object_new_string_len(right.data, (int)right.size), error);
}

static fr_status add_splits(json_object *merges, const vocabulary *tokens, span text,
                            fr_error *error) {
    for (size_t cut = 1; cut < text.size; cut++) {
        span left = span_between(text, 0, cut);
        span right = span_from(text, cut);
        if (vocabulary_id(tokens, left) != NO_TOKEN && vocabulary_id(tokens, right) != NO_TOKEN) {
            FR_TRY(add_merge(merges, left, right, error));
        }
    }
    return FR_OK;
}

static int by_score(const void *one, const void *other, void *scores) {
    int32_t left = *(const int32_t *)one;
    int32_t right = *(const int32_t *)other;
    double difference = ((const double *)scores)[right] - ((const double *)scores)[left];
    return difference > 0 ? 1 : difference < 0 ? -1 : left - right;
}

/* The format has no place for scores, so each way of making a token stands for its score. */
static fr_status add_scored_merges(json_object *merges, const tokenizer_document *document,
                                   fr_error *error) {
    const vocabulary *tokens = &document->tokens;
    id_list order = {0};
    if (!ARRAY_APPEND(&order, tokens->ids.items, tokens->ids.count)) {
        return FR_FAIL_MEMORY(error);
    }
    if (order.count > 1) {
        qsort_r(order.items, order.count, sizeof *order.items, by_score, document->scores.items);
    }
    fr_status status = FR_OK;
    for (size_t i = 0; i < order.count && status == FR_OK; i++) {
        span text = text_list_get(&tokens->texts, vocabulary_position(tokens, order.items[i]));
        status = add_splits(merges, tokens, text, error);
    }
    free(order.items);
    return status;
}

/* Unused tokens are listed too, since other programs expect the ids to have no gaps. */
static fr_status add_vocabulary(json_object *entries, const gguf_file *file, fr_error *error) {
    gguf_list tokens;
    FR_TRY(gguf_texts(&file->header, GGUF_TOKENS, &tokens, error));
    for (size_t id = 0; id < tokens.count; id++) {
        span text = gguf_next_text(&tokens);
        if (memchr(text.data, 0, text.size)) {
            return FR_FAIL(error, FR_UNSUPPORTED, "token %zu holds NUL", id);
        }
        char *key = strndup(text.data, text.size);
        fr_status status = key ? json_add(entries, key, json_object_new_int64((int64_t)id), error)
                               : FR_FAIL_MEMORY(error);
        free(key);
        FR_TRY(status);
    }
    return FR_OK;
}

static fr_status fill_tables(const tokenizer_document *document, const gguf_file *file,
                             fr_error *error) {
    json_object *merges = json_find(document->root, "model.merges");
    FR_TRY(add_vocabulary(json_find(document->root, "model.vocab"), file, error));
    for (size_t i = 0; i < document->merges.ends.count; i += 2) {
        FR_TRY(add_merge(merges, text_list_get(&document->merges, i),
                         text_list_get(&document->merges, i + 1), error));
    }
    return document->scores.count ? add_scored_merges(merges, document, error) : FR_OK;
}

static fr_status make_tokenizer(const fr_runtime *runtime, const gguf_file *file,
                                json_object **content, fr_error *error) {
    tokenizer_document document;
    fr_status status = gguf_tokenizer_document(runtime, file, &document, error);
    if (status == FR_OK) {
        status = fill_tables(&document, file, error);
    }
    *content = json_object_get(document.root);
    document_release(&document);
    return status;
}

static fr_status make_config(const fr_runtime *runtime, const gguf_file *file,
                             json_object **content, fr_error *error) {
    gguf_translation translation = {0};
    checkpoint tensors = {0};
    fr_status status = gguf_translate(runtime, file, &translation, &tensors, error);
    checkpoint_close(&tensors);
    *content = translation.config;
    return status;
}

static fr_status make(const fr_runtime *runtime, const gguf_file *file, const char *name,
                      json_object **content, fr_error *error) {
    if (strcmp(name, "config.json") == 0) {
        return make_config(runtime, file, content, error);
    }
    if (strcmp(name, "generation_config.json") == 0) {
        return gguf_generation_config(runtime, file, content, error);
    }
    if (strcmp(name, "tokenizer.json") == 0) {
        return make_tokenizer(runtime, file, content, error);
    }
    if (strcmp(name, "tokenizer_config.json") == 0) {
        return gguf_tokenizer_config(file, content, error);
    }
    return FR_FAIL(error, FR_INVALID_ARGUMENT, "a GGUF file does not stand for a %.200s", name);
}

fr_status fr_runtime_read_gguf(const fr_runtime *runtime, const char *path, const char *name,
                               fr_buffer *json, fr_error *error) {
    REQUIRE_ARGUMENT(runtime, error);
    REQUIRE_ARGUMENT(path, error);
    REQUIRE_ARGUMENT(name, error);
    REQUIRE_ARGUMENT(json, error);
    gguf_file file;
    json_object *content = NULL;
    fr_status status = gguf_open(path, &file, error);
    if (status == FR_OK) {
        status = blame_file(path, make(runtime, &file, name, &content, error), error);
    }
    if (status == FR_OK) {
        status = json_export(content, json, error);
    }
    json_object_put(content);
    gguf_close(&file);
    return status;
}
