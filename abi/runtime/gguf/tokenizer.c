/* From the tokenizer's keys of a GGUF file to what a tokenizer.json would hold. */
#include "gguf/file.h"
#include "text/document.h"
#include "text/utf8.h"

#include <math.h>

enum { NORMAL = 1, UNKNOWN, CONTROL, USER_DEFINED, UNUSED };

#define SPACE_MARK "\"\xE2\x96\x81\""

typedef struct reading {
    const gguf_header *header;
    const fr_gguf_tokenizer_hook *hook;
    tokenizer_document *document;
    fr_error *error;
} reading;

static bool allows(const char *wanted, const char *found) {
    return !wanted || strcmp(wanted, found) == 0;
}

static fr_status find_hook(reading *job, const fr_runtime *runtime, const char *family) {
    const char *model = NULL;
    const char *pre = "default";
    FR_TRY(gguf_text(job->header, "tokenizer.ggml.model", &model, job->error));
    FR_TRY(gguf_text(job->header, "tokenizer.ggml.pre", &pre, job->error));
    if (!model || strcmp(model, "none") == 0 || strcmp(model, "no_vocab") == 0) {
        return FR_FAIL(job->error, FR_NOT_FOUND, "it holds no tokenizer");
    }
    name_list known = {". The known values of tokenizer.ggml.pre are: "};
    for (size_t p = 0; p < runtime->plugins.count; p++) {
        const plugin *owner = &runtime->plugins.items[p];
        for (size_t i = 0; i < owner->gguf_tokenizers.count; i++) {
            job->hook = &owner->gguf_tokenizers.items[i];
            if (allows(job->hook->model, model) && allows(job->hook->architecture, family)) {
                if (allows(job->hook->pre, pre)) {
                    return FR_OK;
                }
                name_list_add(&known, job->hook->pre);
            }
        }
    }
    return FR_FAIL(job->error, FR_UNSUPPORTED,
                   "no plugin knows the tokenizer whose model is \"%.100s\" and whose pre is "
                   "\"%.100s\"%s",
                   model, pre, known.count ? known.text : "");
}

static fr_status set_part(reading *job, const char *key, const char *json) {
    json_object *part;
    FR_TRY(json_parse_object(json, strlen(json), key, &part, job->error));
    return json_set(job->document->root, key, part, job->error);
}

static fr_status add_space_prefix(reading *job) {
    bool adds_space = true;
    const char *scheme = "always";
    FR_TRY(gguf_bool(job->header, "tokenizer.ggml.add_space_prefix", &adds_space, job->error));
    FR_TRY(gguf_text(job->header, "tokenizer.ggml.metaspace.prepend_scheme", &scheme, job->error));
    if (!adds_space || strcmp(scheme, "never") == 0) {
        return FR_OK;
    }
    FR_TRY(set_part(job, "decoder.decoders.3",
                    "{\"type\": \"Strip\", \"content\": \" \", \"start\": 1, \"stop\": 0}"));
    if (strcmp(scheme, "always") == 0) {
        return set_part(job, "normalizer.normalizers.1",
                        "{\"type\": \"Prepend\", \"prepend\": " SPACE_MARK "}");
    }
    FR_TRY(set_part(job, "pre_tokenizer",
                    "{\"type\": \"Metaspace\", \"replacement\": " SPACE_MARK
                    ", \"split\": false}"));
    return json_set(job->document->root, "pre_tokenizer.prepend_scheme",
                    json_object_new_string(scheme), job->error);
}

static fr_status read_steps(reading *job) {
    static const char sentencepiece[] =
        "{\"normalizer\": {\"type\": \"Sequence\", \"normalizers\": ["
        "  {\"type\": \"Replace\", \"pattern\": {\"String\": \" \"}, \"content\": " SPACE_MARK
        "}]},"
        " \"model\": {\"type\": \"BPE\", \"byte_fallback\": true, \"fuse_unk\": true},"
        " \"decoder\": {\"type\": \"Sequence\", \"decoders\": ["
        "  {\"type\": \"Replace\", \"pattern\": {\"String\": " SPACE_MARK "}, \"content\": \" \"},"
        "  {\"type\": \"ByteFallback\"}, {\"type\": \"Fuse\"}]}}";
    const char *steps = job->hook->steps ? job->hook->steps : sentencepiece;
    json_object **root = &job->document->root;
    FR_TRY(json_parse_object(steps, strlen(steps), "the plugin's tokenizer", root, job->error));
    FR_TRY(json_set(*root, "model.vocab", json_object_new_object(), job->error));
    FR_TRY(json_set(*root, "model.merges", json_object_new_array(), job->error));
    FR_TRY(json_set(*root, "added_tokens", json_object_new_array(), job->error));
    return job->hook->steps ? FR_OK : add_space_prefix(job);
}

static fr_status read_normalizer_keys(reading *job) {
    static const char *const refused[] = {"tokenizer.ggml.normalizer.lowercase",
                                          "tokenizer.ggml.normalizer.strip_accents"};
    for (size_t i = 0; i < COUNT_OF(refused); i++) {
        bool is_set = false;
        FR_TRY(gguf_bool(job->header, refused[i], &is_set, job->error));
        if (is_set) {
            return FR_FAIL(job->error, FR_UNSUPPORTED, "%s is not supported", refused[i]);
        }
    }
    bool composes = false;
    FR_TRY(gguf_bool(job->header, "tokenizer.ggml.normalizer.nfc", &composes, job->error));
    if (!composes) {
        return FR_OK;
    }
    json_object *root = job->document->root;
    json_object *others = json_object_get(json_find(root, "normalizer"));
    fr_status status = set_part(job, "normalizer",
                                "{\"type\": \"Sequence\", \"normalizers\": [{\"type\": \"NFC\"}]}");
    if (status == FR_OK && others) {
        status = json_set(root, "normalizer.normalizers.1", json_object_get(others), job->error);
    }
    json_object_put(others);
    return status;
}

static bool takes_spaces(const fr_gguf_tokenizer_hook *hook, span text) {
    for (const char *const *kept = hook->keep_spaces; kept && *kept; kept++) {
        if (span_equals(text, (span){*kept, strlen(*kept)})) {
            return false;
        }
    }
    return hook->keep_spaces != NULL;
}

static json_object *new_text(span text) {
    return json_object_new_string_len(text.data, (int)text.size);
}

static fr_status add_added_token(reading *job, span text, size_t id, bool special) {
    const struct {
        const char *key;
        bool value;
    } flags[] = {{"special", special},
                 {"rstrip", takes_spaces(job->hook, text)},
                 {"lstrip"},
                 {"single_word"},
                 {"normalized"}};
    json_object *entry = json_object_new_object();
    FR_TRY(json_append(json_find(job->document->root, "added_tokens"), entry, job->error));
    FR_TRY(json_add(entry, "id", json_object_new_int64((int64_t)id), job->error));
    FR_TRY(json_add(entry, "content", new_text(text), job->error));
    for (size_t i = 0; i < COUNT_OF(flags); i++) {
        FR_TRY(json_add(entry, flags[i].key, json_object_new_boolean(flags[i].value), job->error));
    }
    return FR_OK;
}

static fr_status check_entry(reading *job, const gguf_list *list, size_t index, span text) {
    if (text.size > MAX_TOKEN_BYTES || utf8_valid_size(text) != text.size) {
        return FR_FAIL(job->error, FR_BAD_FILE, "entry %zu of %s is not UTF-8 of at most %d bytes",
                       index, list->key, MAX_TOKEN_BYTES);
    }
    return FR_OK;
}

/* An unused token only pads the vocabulary, and so has no text. */
static fr_status add_token(reading *job, span text, size_t id, double type) {
    if (type == UNUSED || text.size == 0) {
        return FR_OK;
    }
    FR_TRY(vocabulary_add(&job->document->tokens, text, (int64_t)id, job->error));
    if (type == UNKNOWN && !job->hook->steps) {
        FR_TRY(json_set(job->document->root, "model.unk_token", new_text(text), job->error));
    }
    bool is_added = type == UNKNOWN || type == CONTROL || type == USER_DEFINED;
    return is_added ? add_added_token(job, text, id, type != USER_DEFINED) : FR_OK;
}

static fr_status list_for_tokens(reading *job, const char *key, bool is_required, size_t tokens,
                                 gguf_list *list) {
    FR_TRY(gguf_numbers(job->header, key, list, job->error));
    return list->count == tokens || (!list->key && !is_required)
               ? FR_OK
               : FR_FAIL(job->error, FR_BAD_FILE, "%s has %zu entries, but there are %zu tokens",
                         key, list->count, tokens);
}

static fr_status read_scores(reading *job, size_t tokens) {
    gguf_list scores;
    FR_TRY(list_for_tokens(job, "tokenizer.ggml.scores", true, tokens, &scores));
    for (size_t id = 0; id < tokens; id++) {
        double score = gguf_next_number(&scores);
        if (isnan(score)) {
            return FR_FAIL(job->error, FR_BAD_FILE, "the score of token %zu is not a number", id);
        }
        if (!ARRAY_PUSH(&job->document->scores, score)) {
            return FR_FAIL_MEMORY(job->error);
        }
    }
    return FR_OK;
}

static fr_status read_merges(reading *job) {
    gguf_list merges;
    FR_TRY(gguf_texts(job->header, "tokenizer.ggml.merges", &merges, job->error));
    if (!merges.key) {
        return FR_FAIL(job->error, FR_BAD_FILE, "it has no tokenizer.ggml.merges");
    }
    for (size_t i = 0; i < merges.count; i++) {
        span line = gguf_next_text(&merges);
        FR_TRY(check_entry(job, &merges, i, line));
        const char *space = line.size ? memchr(line.data + 1, ' ', line.size - 1) : NULL;
        if (!space) {
            return FR_FAIL(job->error, FR_BAD_FILE, "entry %zu of %s is not a pair of tokens", i,
                           merges.key);
        }
        size_t middle = (size_t)(space - line.data);
        FR_TRY(text_list_add(&job->document->merges, span_between(line, 0, middle), job->error));
        FR_TRY(text_list_add(&job->document->merges, span_from(line, middle + 1), job->error));
    }
    return FR_OK;
}

static fr_status read_tokens(reading *job) {
    gguf_list tokens;
    gguf_list types;
    FR_TRY(gguf_texts(job->header, GGUF_TOKENS, &tokens, job->error));
    if (tokens.count == 0 || tokens.count > TOKEN_ID_LIMIT) {
        return FR_FAIL(job->error, FR_BAD_FILE, GGUF_TOKENS " must have 1 to %d entries",
                       TOKEN_ID_LIMIT);
    }
    FR_TRY(list_for_tokens(job, "tokenizer.ggml.token_type", false, tokens.count, &types));
    for (size_t id = 0; id < tokens.count; id++) {
        span text = gguf_next_text(&tokens);
        FR_TRY(check_entry(job, &tokens, id, text));
        FR_TRY(add_token(job, text, id, types.key ? gguf_next_number(&types) : NORMAL));
    }
    return job->hook->steps ? read_merges(job) : read_scores(job, tokens.count);
}

/* Appends the token "bos" or "eos" to the post-processor's template. */
static fr_status frame_with(reading *job, json_object *processor, const char *name) {
    char key[64];
    int64_t id = -1;
    span text;
    (void)snprintf(key, sizeof key, "tokenizer.ggml.%s_token_id", name);
    FR_TRY(gguf_integer(job->header, key, INT32_MAX, &id, job->error));
    if (id < 0 || !vocabulary_text(&job->document->tokens, (int32_t)id, &text)) {
        return FR_FAIL(job->error, FR_BAD_FILE,
                       "every text is to have the %s token, but %s is none", name, key);
    }
    json_object *item = json_object_new_object();
    FR_TRY(json_append(json_find(processor, "single"), item, job->error));
    FR_TRY(json_set(item, "SpecialToken.id", json_object_new_string(name), job->error));
    FR_TRY(json_set(item, "SpecialToken.type_id", json_object_new_int(0), job->error));
    json_object *token = json_object_new_object();
    FR_TRY(json_add(json_find(processor, "special_tokens"), name, token, job->error));
    FR_TRY(json_set(token, "id", json_object_new_string(name), job->error));
    FR_TRY(json_set(token, "ids.0", json_object_new_int64(id), job->error));
    return json_set(token, "tokens.0", new_text(text), job->error);
}

#define SEQUENCE(id) "{\"Sequence\": {\"id\": \"" id "\", \"type_id\": 0}}"

static fr_status read_frame(reading *job) {
    bool starts = job->hook->start_token != FR_GGUF_START_IF_SET;
    bool ends = false;
    FR_TRY(gguf_bool(job->header, "tokenizer.ggml.add_bos_token", &starts, job->error));
    FR_TRY(gguf_bool(job->header, "tokenizer.ggml.add_eos_token", &ends, job->error));
    starts |= job->hook->start_token == FR_GGUF_START_ALWAYS;
    FR_TRY(set_part(job, "post_processor",
                    "{\"type\": \"TemplateProcessing\", \"special_tokens\": {}, \"single\": [],"
                    " \"pair\": [" SEQUENCE("A") ", " SEQUENCE("B") "]}"));
    json_object *processor = json_find(job->document->root, "post_processor");
    FR_TRY(starts ? frame_with(job, processor, "bos") : FR_OK);
    FR_TRY(set_part(job, starts ? "post_processor.single.1" : "post_processor.single.0",
                    SEQUENCE("A")));
    return ends ? frame_with(job, processor, "eos") : FR_OK;
}

fr_status gguf_tokenizer_document(const fr_runtime *runtime, const gguf_file *file,
                                  tokenizer_document *document, fr_error *error) {
    *document = (tokenizer_document){0};
    reading job = {&file->header, NULL, document, error};
    FR_TRY(find_hook(&job, runtime, file->architecture));
    FR_TRY(read_steps(&job));
    FR_TRY(read_normalizer_keys(&job));
    FR_TRY(read_tokens(&job));
    file_drop_pages(file->mapped.data, file->mapped.size);
    return read_frame(&job);
}
