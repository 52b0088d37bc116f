#include "compose/composition.h"
#include "input.h"
#include "terminal.h"

#include <ferrule/kit/error.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_PROMPTS = 8, MAX_PROMPT = 256 };

/* As many as the Granite plugin loads. */
enum { MAX_ADAPTERS = 1024 };

/* The forms that the template's generation prompt can take. */
typedef struct prompt_forms {
    char texts[MAX_PROMPTS][MAX_PROMPT];
    int count;
} prompt_forms;

static fr_status read_template(composition *self, fr_error *error) {
    const char *folder = self->base.folder;
    json_object *held = tree_get(self->tokens.settings, "chat_template");
    size_t size;
    if (has_file(folder, "chat_template.jinja")) {
        FR_TRY(read_file(folder, "chat_template.jinja", &self->base_template, &size, error));
    } else if (is_text(held)) {
        self->base_template = allocated(strdup(json_object_get_string(held)));
        size = (size_t)json_object_get_string_len(held);
    } else {
        return FR_FAIL(error, FR_UNSUPPORTED,
                       "%s has no chat_template.jinja, which is needed to place control tokens",
                       folder);
    }
    return strlen(self->base_template) == size && tokens_is_utf8(&self->tokens, self->base_template)
               ? FR_OK
               : FR_FAIL(error, FR_BAD_FILE, "the chat template of %s is not UTF-8", folder);
}

const char *role_marker(const composition *self) {
    return strstr(self->base_template, "<|im_start|>") ? "<|im_start|>" : "<|start_of_role|>";
}

static fr_status find_marker(const composition *self, int32_t *id, fr_error *error) {
    *id = tokens_single(&self->tokens, role_marker(self));
    return *id >= 0 && strstr(self->base_template, role_marker(self))
               ? FR_OK
               : FR_FAIL(error, FR_UNSUPPORTED,
                         "the chat template of %s opens turns with neither the token "
                         "<|start_of_role|> nor <|im_start|>",
                         self->base.folder);
}

static void read_prompt_forms(const composition *self, prompt_forms *forms) {
    const char *block = "";
    for (const char *at = self->base_template; (at = strstr(at, "if add_generation_prompt"));
         at++) {
        block = at;
    }
    for (const char *at = block;
         forms->count < MAX_PROMPTS && (at = strstr(at, role_marker(self)));) {
        char quote = at[-1];
        char *text = forms->texts[forms->count++];
        for (int length = 0; *at && *at != quote && length < MAX_PROMPT - 1; at++) {
            bool escaped = *at == '\\' && at[1];
            at += escaped;
            text[length++] = (char)(escaped && *at == 'n' ? '\n' : *at);
        }
    }
}

/* How many forms have the text once, and as a token of its own. */
static int count_forms_with(const composition *self, const prompt_forms *forms, const char *text) {
    int32_t id = tokens_single(&self->tokens, text);
    int count = 0;
    for (int i = 0; i < forms->count; i++) {
        const char *first = strstr(forms->texts[i], text);
        fr_buffer ids = {0};
        bool found = false;
        if (first && !strstr(first + 1, text) &&
            tokens_encode(&self->tokens, forms->texts[i], &ids, NULL) == FR_OK) {
            for (size_t k = 0; k < ids.size / sizeof id; k++) {
                found = found || ((int32_t *)ids.data)[k] == id;
            }
        }
        fr_buffer_free(&ids);
        count += found;
    }
    return count;
}

/* The last token before the forms part, or -1. */
static int32_t last_shared_token(const composition *self, const prompt_forms *forms) {
    char shared[MAX_PROMPT];
    memcpy(shared, forms->texts[0], sizeof shared);
    for (int i = 1; i < forms->count; i++) {
        size_t length = 0;
        while (shared[length] && shared[length] == forms->texts[i][length]) {
            length++;
        }
        shared[length] = '\0';
    }
    fr_buffer ids = {0};
    bool any = tokens_encode(&self->tokens, shared, &ids, NULL) == FR_OK && ids.size;
    int32_t id = any ? ((int32_t *)ids.data)[ids.size / sizeof id - 1] : -1;
    fr_buffer_free(&ids);
    return id;
}

/* A Shadow Residual writes no cache, so it can start a little before its own token. */
static fr_status place_shadow(const composition *self, control *token, fr_error *error) {
    const char *anchor = tree_text(token->adapter->config, "last_context_token");
    json_object *recorded = tree_get(token->adapter->config, "last_context_token_id");
    int32_t id = tokens_single(&self->tokens, anchor);
    if (id < 0 || (recorded && !is_integer_in(recorded, id, id))) {
        return FR_FAIL(error, FR_BAD_FILE, "last_context_token \"%s\" %s in the base's tokenizer",
                       anchor, id < 0 ? "is not one token" : "is not last_context_token_id");
    }
    prompt_forms forms = {0};
    read_prompt_forms(self, &forms);
    int count = count_forms_with(self, &forms, anchor);
    token->substitute = !count ? -1 : count == forms.count ? id : last_shared_token(self, &forms);
    if (token->substitute >= 0) {
        FR_TRY(tokens_decode(&self->tokens, &token->substitute, 1, &token->replaced, error));
    }
    return token->replaced.size &&
                   count_forms_with(self, &forms, token->replaced.data) == forms.count
               ? FR_OK
               : FR_FAIL(
                     error, FR_UNSUPPORTED,
                     "last_context_token \"%s\" has no place in the template's generation prompt",
                     anchor);
}

static fr_status spell_invocation(const composition *self, control *token, const int32_t *ids,
                                  size_t count, fr_error *error) {
    token->substitute = ids[0];
    FR_TRY(tokens_decode(&self->tokens, ids, count, &token->invocation, error));
    FR_TRY(tokens_decode(&self->tokens, ids, 1, &token->replaced, error));
    const char *text = token->invocation.data;
    if (!token->replaced.size || strlen(text) != token->invocation.size ||
        strstr(text, "\xEF\xBF\xBD") ||
        strncmp(text, token->replaced.data, token->replaced.size) != 0) {
        return FR_FAIL(error, FR_UNSUPPORTED,
                       "alora_invocation_tokens must spell text, and the first of them whole "
                       "characters");
    }
    fr_buffer again = {0};
    FR_TRY(tokens_encode(&self->tokens, text, &again, error));
    if (again.size != count * sizeof *ids || memcmp(again.data, ids, again.size) != 0) {
        print_notice("warning: %s: the base's tokenizer does not split \"%s\" into "
                     "alora_invocation_tokens",
                     token->adapter->folder, text);
    }
    fr_buffer_free(&again);
    return FR_OK;
}

static fr_status place_activated(const composition *self, control *token, fr_error *error) {
    json_object *list = tree_get(token->adapter->config, "alora_invocation_tokens");
    int32_t *ids = allocated(calloc(tree_length(list), sizeof *ids));
    bool known = true;
    for (size_t i = 0; i < tree_length(list); i++) {
        json_object *id = json_object_array_get_idx(list, i);
        known = known && is_integer_in(id, 0, self->tokens.first_added - 1);
        ids[i] = json_object_get_int(id);
    }
    fr_status status =
        known ? spell_invocation(self, token, ids, tree_length(list), error)
              : FR_FAIL(error, FR_BAD_FILE, "alora_invocation_tokens must be ids from 0 to %d",
                        self->tokens.first_added - 1);
    free(ids);
    return status;
}

static fr_status add_control(composition *self, const adapter *owner, int32_t marker,
                             fr_error *error) {
    control *token = &self->controls[self->control_count++];
    *token = (control){.adapter = owner, .substitute = marker};
    FR_TRY(tokens_add(&self->tokens, owner ? owner->name : "base_reset", &token->id, error));
    if (!owner || owner->kind == LORA) {
        return FR_OK;
    }
    return located((owner->kind == SHADOW ? place_shadow : place_activated)(self, token, error),
                   owner->folder, error);
}

static fr_status check_alike(const adapter *first, const adapter *other, fr_error *error) {
    if ((first->kind == SHADOW) != (other->kind == SHADOW)) {
        return FR_FAIL(error, FR_UNSUPPORTED,
                       "%s and %s cannot share a checkpoint: only one is a Shadow Residual",
                       first->folder, other->folder);
    }
    return strcmp(tree_text(first->config, "last_context_token"),
                  tree_text(other->config, "last_context_token")) == 0
               ? FR_OK
               : FR_FAIL(error, FR_UNSUPPORTED, "%s and %s differ in last_context_token",
                         first->folder, other->folder);
}

fr_status choose_controls(composition *self, fr_error *error) {
    int32_t marker;
    int32_t audio;
    if (self->adapter_count > MAX_ADAPTERS) {
        return FR_FAIL(error, FR_UNSUPPORTED,
                       "there are %zu adapters, but Ferrule loads at most %d", self->adapter_count,
                       MAX_ADAPTERS);
    }
    self->controls = allocated(calloc(self->adapter_count + 1, sizeof *self->controls));
    FR_TRY(read_template(self, error));
    FR_TRY(find_marker(self, &marker, error));
    FR_TRY(self->base_reset ? add_control(self, NULL, marker, error) : FR_OK);
    for (size_t i = 0; i < self->adapter_count; i++) {
        FR_TRY(check_alike(&self->adapters[0], &self->adapters[i], error));
        FR_TRY(add_control(self, &self->adapters[i], marker, error));
    }
    return self->audio ? tokens_add(&self->tokens, "audio", &audio, error) : FR_OK;
}
