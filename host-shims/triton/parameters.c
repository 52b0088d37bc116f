#include "parameters.h"

#include "errors.h"

#include <ctype.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

enum { DEFAULT_MAX_TOKENS = 16 };

typedef struct parameter parameter;
typedef fr_status reader(parameters *self, const parameter *kind, json_object *value,
                         fr_error *error);

struct parameter {
    const char *name;
    reader *read;
    size_t offset; /* of a float in fr_sampling */
};

static float *field_of(parameters *self, const parameter *kind) {
    return (float *)((char *)&self->sampling + kind->offset);
}

static fr_status read_float(parameters *self, const parameter *kind, json_object *value,
                            fr_error *error) {
    return value_read_float(kind->name, value, field_of(self, kind), error);
}

/* The ABI reads zero as "off", which is not what a client would mean by it. */
static fr_status read_positive(parameters *self, const parameter *kind, json_object *value,
                               fr_error *error) {
    FR_TRY(read_float(self, kind, value, error));
    return *field_of(self, kind) > 0 ? FR_OK : value_refuse(kind->name, "above 0", value, error);
}

static fr_status read_choices(parameters *self, const parameter *kind, json_object *value,
                              fr_error *error) {
    return value_read_integer(kind->name, value, 1, MAX_CHOICES, &self->choices, error);
}

static fr_status read_max_tokens(parameters *self, const parameter *kind, json_object *value,
                                 fr_error *error) {
    return value_read_integer(kind->name, value, 1, INT32_MAX, &self->request.max_tokens, error);
}

static fr_status read_top_k(parameters *self, const parameter *kind, json_object *value,
                            fr_error *error) {
    int32_t count;
    FR_TRY(value_read_integer(kind->name, value, -1, INT32_MAX, &count, error));
    self->sampling.top_k = count < 0 ? 0 : count;
    return FR_OK;
}

static fr_status read_seed(parameters *self, const parameter *kind, json_object *value,
                           fr_error *error) {
    const char *text = value_spelling(value);
    if (strcmp(text, "-1") == 0) {
        return FR_OK;
    }
    char *end;
    errno = 0;
    self->sampling.seed = strtoull(text, &end, 10);
    return isdigit((unsigned char)*text) && !*end && errno == 0
               ? FR_OK
               : value_refuse(kind->name, "an integer from -1 to 2^64 - 1", value, error);
}

static fr_status read_ignore_eos(parameters *self, const parameter *kind, json_object *value,
                                 fr_error *error) {
    bool ignores;
    FR_TRY(value_read_bool(kind->name, value, &ignores, error));
    self->request.flags |= ignores ? FR_REQUEST_IGNORE_EOS : 0;
    return FR_OK;
}

/* Triton's OpenAI front end passes on a chat's boolean. */
static fr_status read_logprobs(parameters *self, const parameter *kind, json_object *value,
                               fr_error *error) {
    if (json_object_is_type(value, json_type_boolean)) {
        self->request.top_logprobs = json_object_get_boolean(value);
        self->request.flags |= self->request.top_logprobs ? FR_REQUEST_LOGPROBS : 0;
        return FR_OK;
    }
    self->request.flags |= FR_REQUEST_LOGPROBS;
    return value_read_integer(kind->name, value, 0, FR_MAX_TOP_LOGPROBS,
                              &self->request.top_logprobs, error);
}

static fr_status read_adapter(parameters *self, const parameter *kind, json_object *value,
                              fr_error *error) {
    return value_read_text(kind->name, value, &self->request.adapter, error);
}

static fr_status read_stop(parameters *self, const parameter *kind, json_object *value,
                           fr_error *error) {
    size_t count = items_count(value);
    self->request.stop_strings = self->stop_strings = calloc(count + 1, sizeof *self->stop_strings);
    self->request.stop_string_count = (int32_t)count;
    if (!self->stop_strings) {
        return FR_FAIL_MEMORY(error);
    }
    for (size_t i = 0; i < count; i++) {
        FR_TRY(value_read_text(kind->name, items_at(value, i), &self->stop_strings[i], error));
    }
    return FR_OK;
}

static fr_status read_stop_tokens(parameters *self, const parameter *kind, json_object *value,
                                  fr_error *error) {
    size_t count = items_count(value);
    self->request.stop_tokens = self->stop_tokens = calloc(count + 1, sizeof *self->stop_tokens);
    self->request.stop_token_count = (int32_t)count;
    if (!self->stop_tokens) {
        return FR_FAIL_MEMORY(error);
    }
    for (size_t i = 0; i < count; i++) {
        FR_TRY(value_read_integer(kind->name, items_at(value, i), 0, INT32_MAX,
                                  &self->stop_tokens[i], error));
    }
    return FR_OK;
}

static fr_status read_bias(parameters *self, const parameter *kind, json_object *value,
                           fr_error *error) {
    if (!json_object_is_type(value, json_type_object)) {
        return value_refuse(kind->name, "a map from token id to number", value, error);
    }
    FR_TRY(logit_bias_start(&self->bias, &self->sampling, json_object_object_length(value), error));
    json_object_iter entry;
    json_object_object_foreachC(value, entry) {
        char *end;
        unsigned long token = strtoul(entry.key, &end, 10);
        if (!isdigit((unsigned char)*entry.key) || *end || token > INT32_MAX) {
            return REFUSE(error, "the keys of %s must be token ids, not \"%.200s\"", kind->name,
                          entry.key);
        }
        float bias;
        FR_TRY(value_read_float(kind->name, entry.val, &bias, error));
        logit_bias_set(&self->bias, &self->sampling, (int32_t)token, bias);
    }
    return FR_OK;
}

static const parameter honoured[] = {
    {"max_tokens", read_max_tokens},
    {"n", read_choices},
    {"temperature", read_float, offsetof(fr_sampling, temperature)},
    {"top_k", read_top_k},
    {"top_p", read_positive, offsetof(fr_sampling, top_p)},
    {"min_p", read_float, offsetof(fr_sampling, min_p)},
    {"repetition_penalty", read_positive, offsetof(fr_sampling, repetition_penalty)},
    {"frequency_penalty", read_float, offsetof(fr_sampling, frequency_penalty)},
    {"presence_penalty", read_float, offsetof(fr_sampling, presence_penalty)},
    {"logit_bias", read_bias},
    {"seed", read_seed},
    {"stop", read_stop},
    {"stop_token_ids", read_stop_tokens},
    {"ignore_eos", read_ignore_eos},
    {"logprobs", read_logprobs},
    {"lora_name", read_adapter},
    {0},
};

/* vLLM's other parameters, each with the value at which it asks for nothing. */
typedef struct unhonoured_parameter {
    const char *name;
    const char *neutral;
} unhonoured_parameter;

static const unhonoured_parameter unhonoured[] = {
    {"allowed_token_ids", "null"},
    {"bad_words", "[]"},
    {"best_of", "1"},
    {"detokenize", "true"},
    {"extra_args", "{}"},
    {"guided_decoding", "null"},
    {"include_stop_str_in_output", "false"},
    {"logits_processors", "[]"},
    {"min_tokens", "0"},
    {"prompt_logprobs", "null"},
    {"skip_special_tokens", "true"},
    {"spaces_between_special_tokens", "true"},
    {"structured_outputs", "null"},
    {"truncate_prompt_tokens", "null"},
    {0},
};

static const parameter *find_honoured(const char *name) {
    const parameter *each = honoured;
    while (each->name && strcmp(each->name, name) != 0) {
        each++;
    }
    return each->name ? each : NULL;
}

static const char *neutral_value(const char *name) {
    const unhonoured_parameter *each = unhonoured;
    while (each->name && strcmp(each->name, name) != 0) {
        each++;
    }
    return each->neutral;
}

static bool is_parameter(const char *name) { return find_honoured(name) || neutral_value(name); }

static fr_status read_one(parameters *self, const char *name, json_object *value, fr_error *error) {
    const parameter *kind = find_honoured(name);
    if (kind) {
        return value ? kind->read(self, kind, value, error) : FR_OK;
    }
    const char *neutral = neutral_value(name);
    if (neutral) {
        return !value || strcasecmp(value_spelling(value), neutral) == 0
                   ? FR_OK
                   : REFUSE(error, "Ferrule cannot honour the sampling parameter %s; it must be %s",
                            name, neutral);
    }
    fr_error_format(error, FR_INVALID_ARGUMENT,
                    "unknown sampling parameter %.200s; the parameters are", name);
    for (kind = honoured; kind->name; kind++) {
        append_name(error, kind->name, kind == honoured);
    }
    return FR_INVALID_ARGUMENT;
}

fr_status parameters_read(parameters *self, const call *source, const fr_model *model,
                          fr_error *error) {
    *self = (parameters){
        .request = {FR_SIZED(fr_request)}, .sampling = {FR_SIZED(fr_sampling)}, .choices = 1};
    FR_TRY(fr_model_default_sampling(model, &self->sampling, error));
    self->sampling.flags |= FR_MIN_P_FIRST;
    if (getentropy(&self->sampling.seed, sizeof self->sampling.seed) != 0) {
        return FR_FAIL(error, FR_WRONG_STATE, "no random seed: %s", strerror(errno));
    }
    FR_TRY(call_read_settings(source, SAMPLING_PARAMETERS, is_parameter, &self->given, error));
    if (!json_object_object_get_ex(self->given, "max_tokens", NULL)) { /* null fills the context */
        self->request.max_tokens = DEFAULT_MAX_TOKENS;
    }
    json_object_iter entry;
    json_object_object_foreachC(self->given, entry) {
        FR_TRY(read_one(self, entry.key, entry.val, error));
    }
    return fr_model_check_sampling(model, &self->sampling, error);
}

void parameters_free(parameters *self) {
    json_object_put(self->given);
    logit_bias_free(&self->bias);
    free((void *)self->stop_strings);
    free(self->stop_tokens);
}
