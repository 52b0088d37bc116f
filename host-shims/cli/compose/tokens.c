#include "compose/tokens.h"

#include "hub/files.h"
#include "input.h"
#include "terminal.h"

#include <ferrule/kit/error.h>
#include <string.h>

static fr_status encode(const fr_tokenizer *tokenizer, const char *text, fr_buffer *ids,
                        fr_error *error) {
    return fr_tokenizer_encode(tokenizer, text, strlen(text), FR_ENCODE_BARE, ids, error);
}

static int32_t single(const fr_tokenizer *tokenizer, const char *text) {
    fr_buffer ids = {0};
    bool one = encode(tokenizer, text, &ids, NULL) == FR_OK && ids.size == sizeof(int32_t);
    int32_t id = one ? *(int32_t *)ids.data : -1;
    fr_buffer_free(&ids);
    return id;
}

fr_status tokens_encode(const token_set *self, const char *text, fr_buffer *ids, fr_error *error) {
    return encode(self->tokenizer, text, ids, error);
}

fr_status tokens_decode(const token_set *self, const int32_t *ids, size_t count, fr_buffer *text,
                        fr_error *error) {
    return fr_tokenizer_decode(self->tokenizer, ids, count, FR_DECODE_KEEP_SPECIAL, text, error);
}

int32_t tokens_single(const token_set *self, const char *text) {
    return single(self->tokenizer, text);
}

bool tokens_is_utf8(const token_set *self, const char *text) {
    fr_buffer ids = {0};
    fr_status status = encode(self->tokenizer, text, &ids, NULL);
    fr_buffer_free(&ids);
    return status != FR_INVALID_ARGUMENT;
}

static json_object *model_tokens(const token_set *self) {
    return tree_get(tree_get(self->file, "model"), "vocab");
}

static bool is_unused(const char *text) {
    static const char prefix[] = "<|unused_";
    if (strncmp(text, prefix, sizeof prefix - 1) != 0) {
        return false;
    }
    size_t digits = strspn(text + sizeof prefix - 1, "0123456789");
    return digits && strcmp(text + sizeof prefix - 1 + digits, "|>") == 0;
}

static void count_tokens(token_set *self) {
    json_object *added = tree_get(self->file, "added_tokens");
    self->first_added = json_object_object_length(model_tokens(self));
    self->unused = -1;
    for (size_t i = 0; i < tree_length(added); i++) {
        const char *text = tree_text(json_object_array_get_idx(added, i), "content");
        int32_t id = tokens_single(self, text);
        self->first_added = id < self->first_added ? self->first_added : id + 1;
        self->unused = is_unused(text) && id > self->unused ? id : self->unused;
    }
}

fr_status tokens_open(token_set *self, const base_model *base, fr_error *error) {
    char path[PATH_MAX];
    self->added = tree_new_list();
    FR_TRY(find_inside(base->folder, "tokenizer.json", path, error));
    FR_TRY(fr_tokenizer_open(path, &self->tokenizer, error));
    FR_TRY(read_map(base->folder, "tokenizer.json", &self->file, error));
    FR_TRY(read_map(base->folder, "tokenizer_config.json", &self->settings, error));
    if (!is_map(model_tokens(self)) || !is_list(tree_get(self->file, "added_tokens"))) {
        return FR_FAIL(error, FR_UNSUPPORTED, "%s lacks Granite's vocab or added_tokens", path);
    }
    count_tokens(self);
    return self->first_added <= base->vocabulary
               ? FR_OK
               : FR_FAIL(error, FR_BAD_FILE, "%s has %d tokens, but vocab_size is %d", path,
                         self->first_added, (int)base->vocabulary);
}

void tokens_close(token_set *self) {
    fr_tokenizer_close(self->tokenizer);
    json_object_put(self->file);
    json_object_put(self->settings);
    json_object_put(self->added);
}

fr_status tokens_add(token_set *self, const char *name, int32_t *id, fr_error *error) {
    char text[NAME_MAX];
    (void)snprintf(text, sizeof text, "<|%s|>", name);
    if (!tokens_is_utf8(self, text)) {
        return FR_FAIL(error, FR_INVALID_ARGUMENT, "the name \"%s\" is not UTF-8", name);
    }
    bool taken = tokens_single(self, text) >= 0 || tree_get(model_tokens(self), text);
    for (size_t i = 0; i < tree_length(self->added); i++) {
        taken = taken || strcmp(text, tree_text_at(self->added, i)) == 0;
    }
    if (taken) {
        return FR_FAIL(error, FR_INVALID_ARGUMENT,
                       "the token %s is in use already; name the adapter otherwise, with NAME=DIR",
                       text);
    }
    *id = self->first_added + (int32_t)tree_length(self->added);
    tree_append(self->added, allocated(json_object_new_string(text)));
    return FR_OK;
}

static json_object *describe_token(json_object *entry, const char *text) {
    static const char *const off[] = {"single_word", "lstrip", "rstrip", "normalized"};
    tree_set_text(entry, "content", text);
    for (size_t i = 0; i < sizeof off / sizeof *off; i++) {
        tree_set_bool(entry, off[i], false);
    }
    tree_set_bool(entry, "special", true);
    return entry;
}

/* transformers 5 renamed the list, and reads the old name only if the new one is absent. */
static json_object *special_list(json_object *settings) {
    json_object *extra = tree_get(settings, "extra_special_tokens");
    if (is_list(extra)) {
        return extra;
    }
    if (!is_map(extra) || !json_object_object_length(extra)) {
        json_object_object_del(settings, "extra_special_tokens");
    }
    if (!is_list(tree_get(settings, "additional_special_tokens"))) {
        tree_set(settings, "additional_special_tokens", tree_new_list());
    }
    return tree_get(settings, "additional_special_tokens");
}

static void record_tokens(token_set *self) {
    json_object *decoder = tree_get(self->settings, "added_tokens_decoder");
    for (size_t i = 0; i < tree_length(self->added); i++) {
        const char *text = tree_text_at(self->added, i);
        json_object *entry = tree_new_map();
        tree_set_integer(entry, "id", self->first_added + (int64_t)i);
        tree_append(tree_get(self->file, "added_tokens"), describe_token(entry, text));
        tree_append(special_list(self->settings), allocated(json_object_new_string(text)));
        if (is_map(decoder)) {
            tree_set(decoder, tree_text(entry, "id"), describe_token(tree_new_map(), text));
        }
    }
}

/* A tokenizer numbers added tokens by its own rule, whatever ids the file gives them. */
static fr_status check_written(const token_set *self, const output *out, fr_error *error) {
    char path[PATH_MAX];
    fr_tokenizer *written = NULL;
    FR_TRY(format_path(path, error, "%s/tokenizer.json", out->partial));
    fr_status status = fr_tokenizer_open(path, &written, error);
    for (size_t i = 0; status == FR_OK && i < tree_length(self->added); i++) {
        const char *text = tree_text_at(self->added, i);
        if (single(written, text) != self->first_added + (int32_t)i) {
            status = FR_FAIL(error, FR_UNSUPPORTED, "the tokenizer does not give %s the id %d",
                             text, self->first_added + (int32_t)i);
        }
    }
    fr_tokenizer_close(written);
    return status;
}

fr_status tokens_write(token_set *self, output *out, fr_error *error) {
    record_tokens(self);
    json_object_object_del(self->settings, "chat_template");
    /* The default, 1e30, is written as an integer that json-c cannot hold. */
    if (tree_integer(self->settings, "model_max_length") == INT64_MAX) {
        json_object_object_del(self->settings, "model_max_length");
    }
    FR_TRY(output_json(out, "tokenizer_config.json", json_object_get(self->settings), error));
    FR_TRY(output_json(out, "tokenizer.json", json_object_get(self->file), error));
    return check_written(self, out, error);
}
