#include "engine/reply.h"

#include <ferrule/kit/error.h>
#include <string.h>

static fr_status add_logprobs(logprob_list *list, const fr_step_result *result, int32_t row,
                              fr_error *error) {
    size_t top = (size_t)list->top_count;
    size_t first = (size_t)row * FR_MAX_TOP_LOGPROBS;
    /* `logprobs` counts the entries, so it grows last. */
    bool added = ARRAY_APPEND(&list->top_tokens, result->top_tokens + first, top) &&
                 ARRAY_APPEND(&list->top_logprobs, result->top_logprobs + first, top) &&
                 ARRAY_PUSH(&list->ranks, result->ranks[row]) &&
                 ARRAY_PUSH(&list->logprobs, result->logprobs[row]);
    return added ? FR_OK : FR_FAIL_MEMORY(error);
}

static fr_status check_row(const fr_step_result *result, int32_t row, size_t position,
                           fr_error *error) {
    if (result->tokens[row] == FR_NO_TOKEN) {
        return FR_FAIL(error, FR_NUMERIC_ERROR,
                       "the logits at position %zu hold a NaN, or allow no token", position);
    }
    return FR_OK;
}

static fr_status add_text(request_reply *reply, const char *piece, size_t size, bool *stopped,
                          fr_error *error) {
    if (!ARRAY_APPEND(&reply->text, piece, size)) {
        return FR_FAIL_MEMORY(error);
    }
    size_t excess;
    if (stop_matcher_feed(&reply->stop_strings, piece, size, &excess)) {
        reply->text.count -= excess;
        *stopped = true;
    }
    return FR_OK;
}

static fr_status flush_text(request_reply *reply, bool *stopped, fr_error *error) {
    if (!reply->detokenizer) {
        return FR_OK;
    }
    const char *piece;
    uint64_t size;
    FR_TRY(fr_detokenizer_finish(reply->detokenizer, &piece, &size, error));
    return add_text(reply, piece, size, stopped, error);
}

void reply_fail(engine_request *request, const fr_error *error) {
    request->reply.finish_reason = FR_FINISH_ERROR;
    request->reply.failure = error->status;
    request->reply.failure_message = strdup(error->message);
}

void reply_finish(engine_request *request, int32_t reason) {
    fr_error error;
    bool stopped = false;
    if (flush_text(&request->reply, &stopped, &error) != FR_OK) {
        reply_fail(request, &error);
        return;
    }
    request->reply.finish_reason = stopped && reason == FR_FINISH_LENGTH ? FR_FINISH_STOP : reason;
}

void reply_add_score(engine_request *request, const fr_step_result *result, int32_t row) {
    logprob_list *list = &request->reply.prompt_logprobs;
    fr_error error;
    if (check_row(result, row, list->logprobs.count, &error) != FR_OK ||
        add_logprobs(list, result, row, &error) != FR_OK) {
        reply_fail(request, &error);
    }
}

static bool is_stop_token(const engine_request *request, int32_t token) {
    for (size_t i = 0; i < request->stop_tokens.count; i++) {
        if (request->stop_tokens.items[i] == token) {
            return true;
        }
    }
    return false;
}

static fr_status append_token(engine_request *request, const fr_step_result *result, int32_t row,
                              fr_error *error) {
    FR_TRY(check_row(result, row, request->tokens.count - 1, error));
    if (!ARRAY_RESERVE(&request->tokens, 1)) {
        return FR_FAIL_MEMORY(error);
    }
    FR_TRY(request_route(request, &result->tokens[row], 1, error));
    if (request->flags & FR_REQUEST_LOGPROBS) {
        FR_TRY(add_logprobs(&request->reply.logprobs, result, row, error));
    }
    request->tokens.items[request->tokens.count++] = result->tokens[row];
    return FR_OK;
}

static fr_status add_token(engine_request *request, const fr_step_result *result, int32_t row,
                           fr_error *error) {
    FR_TRY(append_token(request, result, row, error));
    int32_t token = result->tokens[row];
    if (is_stop_token(request, token)) {
        reply_finish(request, FR_FINISH_STOP);
        return FR_OK;
    }
    request_reply *reply = &request->reply;
    bool stopped = false;
    if (reply->detokenizer) {
        const char *piece;
        uint64_t size;
        FR_TRY(fr_detokenizer_push(reply->detokenizer, token, &piece, &size, error));
        FR_TRY(add_text(reply, piece, size, &stopped, error));
    }
    if (stopped) {
        reply->finish_reason = FR_FINISH_STOP; /* what the detokenizer holds is past the stop */
    } else if (request_length(request) == request->max_length) {
        reply_finish(request, FR_FINISH_LENGTH);
    }
    return FR_OK;
}

void reply_add_token(engine_request *request, const fr_step_result *result, int32_t row) {
    fr_error error;
    if (add_token(request, result, row, &error) != FR_OK) {
        reply_fail(request, &error);
    }
}
