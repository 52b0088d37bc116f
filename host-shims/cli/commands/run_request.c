#include "commands/run_request.h"

#include "terminal.h"

#include <errno.h>
#include <ferrule/kit/error.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <unistd.h>

enum { DEFAULT_MAX_TOKENS = 256 };

const flag run_flags[] = {
    {"adapter", FLAG_TEXT, "DIR", "apply a PEFT LoRA or activated LoRA"},
    {"max-tokens", FLAG_COUNT, "N", "stop after N tokens (default: 256)"},
    {"temperature", FLAG_REAL, "T", "0 is greedy (sampling defaults: generation_config.json)"},
    {"top-k", FLAG_COUNT, "K", "keep the K likeliest tokens"},
    {"top-p", FLAG_REAL, "P", "keep the likeliest tokens that together reach P"},
    {"min-p", FLAG_REAL, "P", "keep tokens at least P times as likely as the likeliest"},
    {"repetition-penalty", FLAG_REAL, "X", "penalise tokens of the prompt and output; 1 is none"},
    {"frequency-penalty", FLAG_REAL, "X", "subtract X each time that a token is in the output"},
    {"presence-penalty", FLAG_REAL, "X", "subtract X if a token is in the output"},
    {"logit-bias", FLAG_PAIRS, "ID=X", "add X to a token's logit; repeatable"},
    {"seed", FLAG_UINT64, "N", "make sampling repeatable (default: random)"},
    {"stop", FLAG_TEXTS, "TEXT", "stop before this text; repeatable"},
    {"stop-token-ids", FLAG_COUNTS, "ID,...", "stop at any of these tokens"},
    {"ignore-eos", FLAG_SWITCH, NULL, "go on past the model's end tokens"},
    {"logprobs", FLAG_COUNT, "K", "with --json, log-probabilities of each token and the top K"},
    {"prompt-logprobs", FLAG_COUNT, "K", "the same for the prompt"},
    {0},
};

static fr_status read_standard_input(char **text, size_t *size, fr_error *error) {
    if (isatty(STDIN_FILENO)) {
        print_notice("type the prompt, and end it with Ctrl-D");
    }
    size_t capacity = 0;
    while (*size == capacity) {
        capacity = 2 * capacity + BUFSIZ;
        *text = allocated(realloc(*text, capacity));
        *size += fread(*text + *size, 1, capacity - *size, stdin);
    }
    return ferror(stdin)
               ? FR_FAIL(error, FR_BAD_FILE, "cannot read the prompt: %s", strerror(errno))
               : FR_OK;
}

fr_status run_request_read_prompt(run_request *self, const command_line *line, fr_error *error) {
    size_t size = 0;
    if (tree_length(line->operands) > 1) {
        self->prompt = allocated(strdup(tree_text_at(line->operands, 1)));
        size = strlen(self->prompt);
    } else {
        FR_TRY(read_standard_input(&self->prompt, &size, error));
    }
    self->request = (fr_request){FR_SIZED(fr_request), .text = self->prompt, .text_size = size};
    return FR_OK;
}

static void override_real(const json_object *flags, const char *key, float *setting) {
    if (tree_get(flags, key)) {
        *setting = (float)tree_real(flags, key);
    }
}

static void override_count(const json_object *flags, const char *key, int32_t *setting) {
    if (tree_get(flags, key)) {
        *setting = (int32_t)tree_integer(flags, key);
    }
}

/* The ABI reads zero as "off", which is the opposite of what a user would mean by it. */
static fr_status override_positive(const json_object *flags, const char *key, float *setting,
                                   fr_error *error) {
    override_real(flags, key, setting);
    if (tree_get(flags, key) && *setting == 0) {
        return FR_FAIL(error, USAGE_ERROR, "%s must be above 0; 1 turns it off", key);
    }
    return FR_OK;
}

static fr_status add_biases(run_request *self, json_object *biases, fr_error *error) {
    FR_TRY(
        logit_bias_start(&self->bias, &self->sampling, json_object_object_length(biases), error));
    json_object_iter entry;
    json_object_object_foreachC(biases, entry) {
        const char *text = tree_text(biases, entry.key);
        char *end;
        float value = strtof(text, &end);
        uint64_t token;
        if (!parse_unsigned(entry.key, INT32_MAX, &token) || end == text || *end) {
            return FR_FAIL(error, USAGE_ERROR,
                           "--logit-bias takes a token id and a number, not \"%s=%s\"", entry.key,
                           text);
        }
        logit_bias_set(&self->bias, &self->sampling, (int32_t)token, value);
    }
    return FR_OK;
}

static fr_status set_sampling(run_request *self, const json_object *flags, const fr_model *model,
                              fr_error *error) {
    fr_sampling *sampling = &self->sampling;
    *sampling = (fr_sampling){FR_SIZED(fr_sampling)};
    FR_TRY(fr_model_default_sampling(model, sampling, error));
    override_real(flags, "temperature", &sampling->temperature);
    override_count(flags, "top_k", &sampling->top_k);
    override_real(flags, "min_p", &sampling->min_p);
    override_real(flags, "frequency_penalty", &sampling->frequency_penalty);
    override_real(flags, "presence_penalty", &sampling->presence_penalty);
    FR_TRY(override_positive(flags, "top_p", &sampling->top_p, error));
    FR_TRY(override_positive(flags, "repetition_penalty", &sampling->repetition_penalty, error));
    if (tree_get(flags, "logit_bias")) {
        FR_TRY(add_biases(self, tree_get(flags, "logit_bias"), error));
    }
    if (tree_get(flags, "seed")) {
        sampling->seed = json_object_get_uint64(tree_get(flags, "seed"));
    } else if (getentropy(&sampling->seed, sizeof sampling->seed) != 0) {
        return FR_FAIL(error, FR_UNSUPPORTED, "no random seed (%s); pass --seed", strerror(errno));
    }
    self->request.sampling = sampling;
    return fr_model_check_sampling(model, sampling, error);
}

static void set_stops(run_request *self, const json_object *flags) {
    json_object *strings = tree_get(flags, "stop");
    self->stop_strings = allocated(calloc(tree_length(strings) + 1, sizeof *self->stop_strings));
    for (size_t i = 0; i < tree_length(strings); i++) {
        self->stop_strings[i] = tree_text_at(strings, i);
    }
    self->request.stop_strings = self->stop_strings;
    self->request.stop_string_count = (int32_t)tree_length(strings);

    json_object *tokens = tree_get(flags, "stop_token_ids");
    self->stop_tokens = allocated(calloc(tree_length(tokens) + 1, sizeof *self->stop_tokens));
    for (size_t i = 0; i < tree_length(tokens); i++) {
        self->stop_tokens[i] = json_object_get_int(json_object_array_get_idx(tokens, i));
    }
    self->request.stop_tokens = self->stop_tokens;
    self->request.stop_token_count = (int32_t)tree_length(tokens);
}

static fr_status check_top_count(const char *name, int32_t count, fr_error *error) {
    if (count > FR_MAX_TOP_LOGPROBS) {
        return FR_FAIL(error, USAGE_ERROR, "%s takes a whole number from 0 to %d, not %d", name,
                       FR_MAX_TOP_LOGPROBS, count);
    }
    return FR_OK;
}

fr_status run_request_configure(run_request *self, const json_object *flags, const fr_model *model,
                                fr_error *error) {
    fr_request *request = &self->request;
    request->max_tokens = DEFAULT_MAX_TOKENS;
    override_count(flags, "max_tokens", &request->max_tokens);
    override_count(flags, "logprobs", &request->top_logprobs);
    override_count(flags, "prompt_logprobs", &request->prompt_top_logprobs);
    FR_TRY(check_top_count("--logprobs", request->top_logprobs, error));
    FR_TRY(check_top_count("--prompt-logprobs", request->prompt_top_logprobs, error));
    request->flags = FR_REQUEST_STREAM;
    request->flags |= request->max_tokens == 0 ? FR_REQUEST_PROMPT_ONLY : 0;
    request->flags |= tree_bool(flags, "ignore_eos") ? FR_REQUEST_IGNORE_EOS : 0;
    request->flags |= tree_get(flags, "logprobs") ? FR_REQUEST_LOGPROBS : 0;
    request->flags |= tree_get(flags, "prompt_logprobs") ? FR_REQUEST_PROMPT_LOGPROBS : 0;
    if ((request->flags & (FR_REQUEST_LOGPROBS | FR_REQUEST_PROMPT_LOGPROBS)) &&
        !tree_bool(flags, "json")) {
        return FR_FAIL(error, USAGE_ERROR, "log-probabilities are only printed with --json");
    }
    set_stops(self, flags);
    return set_sampling(self, flags, model, error);
}

void run_request_free(run_request *self) {
    free(self->prompt);
    free(self->stop_strings);
    free(self->stop_tokens);
    logit_bias_free(&self->bias);
}
