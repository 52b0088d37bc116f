#include "engine/request.h"

#include "engine/entropy.h"
#include "support/boundary.h"

#include <stdlib.h>

enum {
    KNOWN_FLAGS = FR_REQUEST_IGNORE_EOS | FR_REQUEST_NO_TEXT | FR_REQUEST_LOGPROBS |
                  FR_REQUEST_PROMPT_LOGPROBS | FR_REQUEST_PROMPT_ONLY | FR_REQUEST_STREAM |
                  FR_REQUEST_ADAPTER_START,
};

static fr_status check_range(const char *name, int32_t value, int32_t most, fr_error *error) {
    if (value < 0 || value > most) {
        return FR_FAIL(error, FR_INVALID_ARGUMENT, "%s must be from 0 to %d, not %d", name, most,
                       value);
    }
    return FR_OK;
}

static fr_status check_list(const char *name, const void *items, int32_t count, fr_error *error) {
    if (count < 0) {
        return FR_FAIL(error, FR_INVALID_ARGUMENT, "the count of %s is %d", name, count);
    }
    if (count > 0 && !items) {
        return FR_FAIL(error, FR_INVALID_ARGUMENT, "%s is null, with a count of %d", name, count);
    }
    return FR_OK;
}

static fr_status check_tokens(const char *what, const int32_t *tokens, int32_t count,
                              int32_t vocabulary, fr_error *error) {
    for (int32_t i = 0; i < count; i++) {
        if (tokens[i] < 0 || tokens[i] >= vocabulary) {
            return FR_FAIL(error, FR_INVALID_ARGUMENT,
                           "%s id %d (at index %d) is out of range: the vocabulary has %d tokens",
                           what, tokens[i], i, vocabulary);
        }
    }
    return FR_OK;
}

static fr_status check_fields(const fr_request *given, int32_t vocabulary, fr_error *error) {
    if (given->flags & ~(uint32_t)KNOWN_FLAGS) {
        return FR_FAIL(error, FR_INVALID_ARGUMENT, "unknown request flags 0x%x",
                       given->flags & ~(uint32_t)KNOWN_FLAGS);
    }
    if (given->text && given->token_count != 0) {
        return FR_FAIL(error, FR_INVALID_ARGUMENT,
                       "the prompt is given both as text and as tokens");
    }
    if (given->stop_string_count > 0 && (given->flags & FR_REQUEST_NO_TEXT)) {
        return FR_FAIL(error, FR_INVALID_ARGUMENT,
                       "stop strings need text, which FR_REQUEST_NO_TEXT turns off");
    }
    bool has_start = given->flags & FR_REQUEST_ADAPTER_START;
    if ((has_start && !given->adapter) || (!has_start && given->adapter_start) || given->reserved) {
        return FR_FAIL(error, FR_INVALID_ARGUMENT,
                       "adapter_start needs FR_REQUEST_ADAPTER_START and an adapter, and reserved "
                       "must be 0");
    }
    int32_t most_top = vocabulary < FR_MAX_TOP_LOGPROBS ? vocabulary : FR_MAX_TOP_LOGPROBS;
    FR_TRY(check_range("max_tokens", given->max_tokens, INT32_MAX, error));
    FR_TRY(check_range("top_logprobs", given->top_logprobs, most_top, error));
    FR_TRY(check_range("prompt_top_logprobs", given->prompt_top_logprobs, most_top, error));
    FR_TRY(check_range("logits_start", given->logits_start, INT32_MAX, error));
    FR_TRY(check_range("logits_rows", given->logits_rows, INT32_MAX - given->logits_start, error));
    FR_TRY(check_list("tokens", given->tokens, given->token_count, error));
    FR_TRY(check_list("stop_strings", given->stop_strings, given->stop_string_count, error));
    FR_TRY(check_list("stop_tokens", given->stop_tokens, given->stop_token_count, error));
    return check_tokens("stop token", given->stop_tokens, given->stop_token_count, vocabulary,
                        error);
}

static fr_status copy_prompt(engine_request *request, const engine_settings *settings,
                             const int32_t *tokens, size_t count, fr_error *error) {
    if (count == 0) {
        return FR_FAIL(error, FR_INVALID_ARGUMENT, "the prompt is empty");
    }
    if (count > (size_t)settings->max_context) {
        return FR_FAIL(error, FR_INVALID_ARGUMENT,
                       "the prompt has %zu tokens, which is over the context of %d", count,
                       settings->max_context);
    }
    if (count > (size_t)settings->max_length) {
        return FR_FAIL(error, FR_INVALID_ARGUMENT,
                       "the prompt has %zu tokens, and the cache holds %d (cache_tokens)", count,
                       settings->cache_tokens);
    }
    request->prompt_length = (int32_t)count;
    return ARRAY_APPEND(&request->tokens, tokens, count) ? FR_OK : FR_FAIL_MEMORY(error);
}

static fr_status take_prompt(engine_request *request, fr_model *model,
                             const engine_settings *settings, const fr_request *given,
                             fr_error *error) {
    if (!given->text) {
        return copy_prompt(request, settings, given->tokens, (size_t)given->token_count, error);
    }
    const fr_tokenizer *tokenizer;
    fr_buffer ids;
    FR_TRY(fr_model_tokenizer(model, &tokenizer, error));
    FR_TRY(fr_tokenizer_encode(tokenizer, given->text, given->text_size, 0, &ids, error));
    fr_status status = copy_prompt(request, settings, ids.data, ids.size / sizeof(int32_t), error);
    fr_buffer_free(&ids);
    return status;
}

static fr_status take_sampling(engine_request *request, const fr_model *model,
                               const fr_sampling *given, fr_error *error) {
    fr_sampling *sampling = &request->sampling;
    if (given) {
        FR_TRY(import_struct(sampling, sizeof *sampling, given, "fr_sampling", error));
    } else {
        *sampling = (fr_sampling){FR_SIZED(fr_sampling)};
        FR_TRY(fr_model_default_sampling(model, sampling, error));
        sampling->seed = entropy_bits();
    }
    FR_TRY(fr_model_check_sampling(model, sampling, error));
    size_t count = (size_t)sampling->bias_count;
    if (!ARRAY_APPEND(&request->bias_tokens, sampling->bias_tokens, count) ||
        !ARRAY_APPEND(&request->bias_values, sampling->bias_values, count)) {
        return FR_FAIL_MEMORY(error);
    }
    sampling->bias_tokens = request->bias_tokens.items;
    sampling->bias_values = request->bias_values.items;
    return FR_OK;
}

static fr_status take_bitmask(engine_request *request, const engine_settings *settings,
                              const uint32_t *bitmask, fr_error *error) {
    if (!bitmask) {
        return FR_OK;
    }
    request->flags |= FR_REQUEST_STREAM;
    request->masked_length = request->prompt_length;
    size_t words = ((size_t)settings->vocabulary + 31) / 32;
    return ARRAY_APPEND(&request->bitmask, bitmask, words) ? FR_OK : FR_FAIL_MEMORY(error);
}

static fr_status take_stops(engine_request *request, const engine_settings *settings,
                            const fr_request *given, fr_error *error) {
    int32_t room = settings->max_length - request->prompt_length;
    if (given->flags & FR_REQUEST_PROMPT_ONLY) {
        room = 0;
    } else if (given->max_tokens > 0 && given->max_tokens < room) {
        room = given->max_tokens;
    }
    request->max_length = request->prompt_length + room;

    size_t end_count = given->flags & FR_REQUEST_IGNORE_EOS ? 0 : (size_t)settings->end_token_count;
    if (!ARRAY_APPEND(&request->stop_tokens, settings->end_tokens, end_count) ||
        !ARRAY_APPEND(&request->stop_tokens, given->stop_tokens, (size_t)given->stop_token_count)) {
        return FR_FAIL_MEMORY(error);
    }
    return stop_matcher_init(&request->reply.stop_strings, given->stop_strings,
                             given->stop_string_count, error);
}

static fr_status take_outputs(engine_request *request, fr_model *model, const fr_request *given,
                              fr_error *error) {
    if (given->logits && given->logits_rows > 0) {
        request->logits = given->logits;
        request->logits_start = given->logits_start;
        request->logits_end = given->logits_start + given->logits_rows;
    }
    request_reply *reply = &request->reply;
    reply->polled_length = request->prompt_length;
    reply->logprobs.top_count = given->top_logprobs;
    reply->prompt_logprobs.top_count = given->prompt_top_logprobs;
    if (given->flags & (FR_REQUEST_NO_TEXT | FR_REQUEST_PROMPT_ONLY)) {
        return FR_OK;
    }
    const fr_tokenizer *tokenizer;
    FR_TRY(fr_model_tokenizer(model, &tokenizer, error));
    return fr_detokenizer_create(tokenizer, request->tokens.items, request->tokens.count, 0,
                                 &reply->detokenizer, error);
}

static fr_status fill(engine_request *request, fr_model *model, const engine_settings *settings,
                      const fr_request *given, fr_error *error) {
    request->flags = given->flags;
    request->progress.table_row = NO_TABLE_ROW;
    request->progress.unshared = !settings->prefix_cache;
    FR_TRY(take_sampling(request, model, given->sampling, error));
    FR_TRY(take_prompt(request, model, settings, given, error));
    FR_TRY(fr_model_check_prompt(model, request->tokens.items, request->prompt_length, error));
    request->router = settings->routes ? model : NULL;
    FR_TRY(request_route(request, request->tokens.items, request->prompt_length, error));
    FR_TRY(take_bitmask(request, settings, given->bitmask, error));
    FR_TRY(take_stops(request, settings, given, error));
    return take_outputs(request, model, given, error);
}

fr_status request_create(fr_model *model, const engine_settings *settings, const fr_request *given,
                         engine_request **request, fr_error *error) {
    fr_request known;
    FR_TRY(import_struct(&known, sizeof known, given, "fr_request", error));
    FR_TRY(check_fields(&known, settings->vocabulary, error));
    engine_request *created = calloc(1, sizeof *created);
    if (!created) {
        return FR_FAIL_MEMORY(error);
    }
    created->references = 1;
    fr_status status = fill(created, model, settings, &known, error);
    if (status != FR_OK) {
        request_release(created);
        return status;
    }
    *request = created;
    return FR_OK;
}

fr_status request_choose_adapter(engine_request *request, fr_model *model, const fr_request *given,
                                 fr_error *error) {
    fr_request known;
    FR_TRY(import_struct(&known, sizeof known, given, "fr_request", error));
    int32_t start = known.flags & FR_REQUEST_ADAPTER_START ? known.adapter_start : FR_FIND_START;
    request->adapter.struct_size = sizeof request->adapter;
    return known.adapter
               ? fr_model_choose_adapter(model, known.adapter, request->tokens.items,
                                         request->prompt_length, start, &request->adapter, error)
               : FR_OK;
}

fr_status request_route(engine_request *request, const int32_t *tokens, int32_t count,
                        fr_error *error) {
    if (!request->router) {
        return FR_OK;
    }
    if (!ARRAY_RESERVE(&request->keys, (size_t)count)) {
        return FR_FAIL_MEMORY(error);
    }
    FR_TRY(fr_model_route_tokens(request->router, &request->last_carry, tokens, count,
                                 request->keys.items + request->keys.count, error));
    request->keys.count += (size_t)count;
    return FR_OK;
}

uint64_t request_carry(engine_request *request, int32_t position) {
    request_progress *progress = &request->progress;
    if (position < progress->carried) {
        progress->carried = 0;
        progress->carry = 0;
    }
    if (request->router) {
        /* It cannot fail, since request_route has taken the same tokens. */
        fr_model_route_tokens(request->router, &progress->carry,
                              request->tokens.items + progress->carried,
                              position - progress->carried, NULL, NULL);
        progress->carried = position;
    }
    return progress->carry;
}

static void free_logprobs(logprob_list *list) {
    free(list->logprobs.items);
    free(list->ranks.items);
    free(list->top_tokens.items);
    free(list->top_logprobs.items);
}

void request_release(engine_request *request) {
    if (--request->references > 0) {
        return;
    }
    request_reply *reply = &request->reply;
    if (reply->detokenizer) {
        fr_detokenizer_destroy(reply->detokenizer);
    }
    stop_matcher_free(&reply->stop_strings);
    free(reply->text.items);
    free_logprobs(&reply->logprobs);
    free_logprobs(&reply->prompt_logprobs);
    free(reply->failure_message);
    free(request->bias_tokens.items);
    free(request->bias_values.items);
    free(request->bitmask.items);
    free(request->stop_tokens.items);
    free(request->tokens.items);
    free(request->keys.items);
    free(request);
}
