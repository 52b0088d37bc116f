/* What a GGUF file says of generating and of chatting. */
#include "gguf/file.h"
#include "text/utf8.h"
#include "text/vocabulary.h"

#define TEMPLATE_KEY "tokenizer.chat_template"

static fr_status add_named_end_tokens(const gguf_header *header, json_object *ids,
                                      fr_error *error) {
    static const char *const keys[] = {"tokenizer.ggml.eos_token_id", "tokenizer.ggml.eot_token_id",
                                       "tokenizer.ggml.eom_token_id"};
    for (size_t i = 0; i < COUNT_OF(keys); i++) {
        int64_t id = -1;
        FR_TRY(gguf_integer(header, keys[i], UINT32_MAX, &id, error));
        FR_TRY(id >= 0 ? json_append(ids, json_object_new_int64(id), error) : FR_OK);
    }
    return FR_OK;
}

static fr_status add_spelled_end_tokens(const gguf_header *header, const char *const *texts,
                                        json_object *ids, fr_error *error) {
    gguf_list tokens;
    FR_TRY(gguf_texts(header, GGUF_TOKENS, &tokens, error));
    for (size_t id = 0; texts && id < tokens.count; id++) {
        span token = gguf_next_text(&tokens);
        for (const char *const *text = texts; *text && token.size; text++) {
            if (**text == token.data[0] && span_equals(token, (span){*text, strlen(*text)})) {
                FR_TRY(json_append(ids, json_object_new_int64((int64_t)id), error));
            }
        }
    }
    return FR_OK;
}

static fr_status copy_sampling(const gguf_header *header, json_object *config, fr_error *error) {
    static const struct {
        const char *stored;
        const char *key;
        bool implies_sampling;
    } settings[] = {
        {"general.sampling.temp", "temperature", true},
        {"general.sampling.top_k", "top_k", true},
        {"general.sampling.top_p", "top_p", true},
        {"general.sampling.min_p", "min_p", true},
        {"general.sampling.penalty_repeat", "repetition_penalty"},
        {"general.sampling.mirostat", "mirostat"},
        {"general.sampling.xtc_probability", "xtc_probability"},
        {"tokenizer.ggml.suppress_tokens", "suppress_tokens"},
    };
    for (size_t i = 0; i < COUNT_OF(settings); i++) {
        json_object *value;
        FR_TRY(gguf_value(header, settings[i].stored, &value, error));
        FR_TRY(value ? json_add(config, settings[i].key, value, error) : FR_OK);
        if (value && settings[i].implies_sampling) {
            FR_TRY(json_add(config, "do_sample", json_object_new_boolean(true), error));
        }
    }
    return FR_OK;
}

fr_status gguf_generation_config(const fr_runtime *runtime, const gguf_file *file,
                                 json_object **config, fr_error *error) {
    const fr_gguf_hook *hook;
    FR_TRY(gguf_find_hook(runtime, file, &hook, error));
    if (!(*config = json_object_new_object())) {
        return FR_FAIL_MEMORY(error);
    }
    json_object *ids = json_object_new_array();
    FR_TRY(json_add(*config, "eos_token_id", ids, error));
    FR_TRY(add_named_end_tokens(&file->header, ids, error));
    FR_TRY(add_spelled_end_tokens(&file->header, hook->end_tokens, ids, error));
    file_drop_pages(file->mapped.data, file->mapped.size);
    return copy_sampling(&file->header, *config, error);
}

/* Converters have written ids that no token has, for tokens that the model does not use. */
static fr_status copy_token(const gguf_header *header, const char *stored, const char *key,
                            json_object *config, fr_error *error) {
    gguf_list tokens;
    int64_t id;
    FR_TRY(gguf_texts(header, GGUF_TOKENS, &tokens, error));
    if (!json_as_integer(json_object_object_get(header->values, stored), &id) ||
        (uint64_t)id >= tokens.count) {
        return FR_OK;
    }
    while (id-- > 0) {
        gguf_next_text(&tokens);
    }
    span text = gguf_next_text(&tokens);
    if (text.size > MAX_TOKEN_BYTES || utf8_valid_size(text) != text.size) {
        return FR_FAIL(error, FR_BAD_FILE, "the token of %s is not UTF-8 of at most %d bytes",
                       stored, MAX_TOKEN_BYTES);
    }
    return json_add(config, key, json_object_new_string_len(text.data, (int)text.size), error);
}

static fr_status copy_template(const gguf_header *header, const char *key, json_object *templates,
                               fr_error *error) {
    if (strcmp(key, TEMPLATE_KEY) != 0 &&
        !span_starts_with((span){key, strlen(key)}, SPAN(TEMPLATE_KEY "."))) {
        return FR_OK;
    }
    const char *rest = key + strlen(TEMPLATE_KEY);
    const char *text = "";
    FR_TRY(gguf_text(header, key, &text, error));
    json_object *entry = json_object_new_object();
    FR_TRY(json_append(templates, entry, error));
    FR_TRY(json_add(entry, "name", json_object_new_string(*rest ? rest + 1 : "default"), error));
    return json_add(entry, "template", json_object_new_string(text), error);
}

fr_status gguf_tokenizer_config(const gguf_file *file, json_object **config, fr_error *error) {
    static const char *const tokens[][2] = {{"tokenizer.ggml.bos_token_id", "bos_token"},
                                            {"tokenizer.ggml.eos_token_id", "eos_token"},
                                            {"tokenizer.ggml.unknown_token_id", "unk_token"},
                                            {"tokenizer.ggml.padding_token_id", "pad_token"}};
    if (!(*config = json_object_new_object())) {
        return FR_FAIL_MEMORY(error);
    }
    for (size_t i = 0; i < COUNT_OF(tokens); i++) {
        FR_TRY(copy_token(&file->header, tokens[i][0], tokens[i][1], *config, error));
    }
    json_object *templates = json_object_new_array();
    FR_TRY(json_add(*config, "chat_template", templates, error));
    json_object_iter each;
    json_object_object_foreachC(file->header.values, each) {
        FR_TRY(copy_template(&file->header, each.key, templates, error));
    }
    if (json_object_array_length(templates) == 0) {
        json_object_object_del(*config, "chat_template");
    }
    return FR_OK;
}
