#include "embedding.h"

#include "errors.h"

#include <stdlib.h>
#include <string.h>

static const char *const setting_names[] = {"input",  "pooling_params", "dimensions",
                                            "prompt", "prompt_name",    NULL};

static bool is_setting(const char *name) {
    const char *const *each = setting_names;
    while (*each && strcmp(*each, name) != 0) {
        each++;
    }
    return *each;
}

static fr_status check_inputs(const call *source, fr_error *error) {
    static const input_id for_generating[] = {SAMPLING_PARAMETERS, RETURN_FINISH_REASON,
                                              RETURN_CUMULATIVE_LOGPROB, RETURN_LOGPROBS};
    for (size_t i = 0; i < sizeof for_generating / sizeof *for_generating; i++) {
        input_id id = for_generating[i];
        if (id == SAMPLING_PARAMETERS ? source->inputs[id].data != NULL : call_flag(source, id)) {
            return REFUSE(error, "this model only embeds, so it takes no %s",
                          input_tensors[id].name);
        }
    }
    return FR_OK;
}

static fr_status check_names(json_object *given, fr_error *error) {
    json_object_iter entry;
    json_object_object_foreachC(given, entry) {
        if (!is_setting(entry.key)) {
            fr_error_format(error, FR_INVALID_ARGUMENT,
                            "unknown embedding setting %.200s; the settings are", entry.key);
            for (const char *const *each = setting_names; *each; each++) {
                append_name(error, *each, each == setting_names);
            }
            return FR_INVALID_ARGUMENT;
        }
    }
    return FR_OK;
}

/* vLLM's backend needs a text_input, so its clients send an empty one beside `input`. */
static fr_status read_texts(embedding *self, fr_error *error) {
    bytes text = self->call.inputs[TEXT_INPUT];
    if (map_get(self->given, "input") ? text.size > 0 : !text.data) {
        return REFUSE(error, "give either text_input, or `input` in embedding_request");
    }
    if (!map_get(self->given, "input") &&
        !map_set(self->given, "input", json_object_new_string_len(text.data, (int)text.size))) {
        return FR_FAIL_MEMORY(error);
    }
    self->texts = map_get(self->given, "input");
    bool are_texts = items_count(self->texts) > 0;
    for (size_t i = 0; i < items_count(self->texts); i++) {
        json_object *item = items_at(self->texts, i);
        are_texts = are_texts && json_object_is_type(item, json_type_string);
        self->text_bytes += (size_t)json_object_get_string_len(item);
    }
    return are_texts ? FR_OK
                     : value_refuse("input",
                                    "a string or a list of strings (token ids are not supported)",
                                    self->texts, error);
}

static fr_status read_dimensions(embedding *self, json_object *value, int32_t width,
                                 fr_error *error) {
    if (value && self->dimensions) {
        return REFUSE(error, "dimensions is given twice");
    }
    /* Triton's OpenAI front end puts it in a list. */
    json_object *number = items_count(value) == 1 ? items_at(value, 0) : value;
    return value ? value_read_integer("dimensions", number, 1, width, &self->dimensions, error)
                 : FR_OK;
}

static fr_status read_pooling(embedding *self, json_object *pooling, int32_t width,
                              fr_error *error) {
    if (!json_object_is_type(pooling, json_type_object)) {
        return pooling ? value_refuse("pooling_params", "a map", pooling, error) : FR_OK;
    }
    json_object_iter entry;
    json_object_object_foreachC(pooling, entry) {
        if (entry.val && strcmp(entry.key, "dimensions") != 0) {
            return REFUSE(error, "Ferrule cannot honour %.200s in pooling_params, only dimensions",
                          entry.key);
        }
    }
    return read_dimensions(self, map_get(pooling, "dimensions"), width, error);
}

static fr_status read_optional_text(const embedding *self, const char *name, const char **text,
                                    fr_error *error) {
    json_object *value = map_get(self->given, name);
    return value ? value_read_text(name, value, text, error) : FR_OK;
}

static fr_status read_settings(embedding *self, int32_t width, fr_error *error) {
    FR_TRY(call_read_settings(&self->call, EMBEDDING_REQUEST, is_setting, &self->given, error));
    FR_TRY(check_names(self->given, error));
    FR_TRY(read_texts(self, error));
    FR_TRY(read_dimensions(self, map_get(self->given, "dimensions"), width, error));
    FR_TRY(read_pooling(self, map_get(self->given, "pooling_params"), width, error));
    FR_TRY(read_optional_text(self, "prompt", &self->prompt, error));
    return read_optional_text(self, "prompt_name", &self->prompt_name, error);
}

fr_status embedding_create(const call *source, int32_t width, embedding **created,
                           fr_error *error) {
    FR_TRY(check_inputs(source, error));
    embedding *self = calloc(1, sizeof *self);
    if (!self) {
        return FR_FAIL_MEMORY(error);
    }
    self->call = *source;
    fr_status status = read_settings(self, width, error);
    if (status != FR_OK) {
        embedding_free(self);
        return status;
    }
    *created = self;
    return FR_OK;
}

static bool same_text(const char *first, const char *second) {
    return first && second ? strcmp(first, second) == 0 : first == second;
}

bool embeddings_match(const embedding *first, const embedding *second) {
    return first->dimensions == second->dimensions && same_text(first->prompt, second->prompt) &&
           same_text(first->prompt_name, second->prompt_name);
}

static json_object *vector_to_json(const float *vector, size_t width) {
    json_object *list = json_object_new_array();
    for (size_t i = 0; i < width; i++) {
        if (!list_append(list, value_new_float(vector[i]))) {
            json_object_put(list);
            return NULL;
        }
    }
    return list;
}

void embedding_finish(embedding *self, const float *vectors, size_t width,
                      const int32_t *token_counts) {
    reply content = {0};
    uint32_t tokens = 0;
    for (size_t i = 0; i < items_count(self->texts); i++) {
        reply_add_json(&content, TEXT_OUTPUT, vector_to_json(vectors + i * width, width));
        reply_add_count(&content, NUM_OUTPUT_TOKENS, 0);
        tokens += (uint32_t)token_counts[i];
    }
    reply_add_count(&content, NUM_INPUT_TOKENS, tokens);
    call_finish(&self->call, &content);
}

void embedding_free(embedding *self) {
    json_object_put(self->given);
    free(self);
}
