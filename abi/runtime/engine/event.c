#include "engine/event.h"

#include <ferrule/kit/error.h>
#include <stdalign.h>
#include <stdlib.h>
#include <string.h>

/* An event is laid out twice: first with no memory, to measure it. */
typedef struct event_writer {
    char *memory;
    size_t size;
} event_writer;

/* The space that follows a part is zero, and at least one byte long. */
static const void *place(event_writer *writer, const void *data, size_t size) {
    char *target = writer->memory ? writer->memory + writer->size : NULL;
    if (target && size > 0) {
        memcpy(target, data, size);
    }
    writer->size += (size / alignof(fr_event) + 1) * alignof(fr_event);
    return target;
}

static const fr_logprobs *place_logprobs(event_writer *writer, const logprob_list *list,
                                         const int32_t *tokens) {
    size_t count = list->logprobs.count;
    size_t top = count * (size_t)list->top_count;
    fr_logprobs out = {FR_SIZED(fr_logprobs), .count = (int32_t)count,
                       .top_count = list->top_count};
    out.tokens = place(writer, tokens, count * sizeof *out.tokens);
    out.logprobs = place(writer, list->logprobs.items, count * sizeof *out.logprobs);
    out.ranks = place(writer, list->ranks.items, count * sizeof *out.ranks);
    out.top_tokens = place(writer, list->top_tokens.items, top * sizeof *out.top_tokens);
    out.top_logprobs = place(writer, list->top_logprobs.items, top * sizeof *out.top_logprobs);
    return place(writer, &out, sizeof out);
}

static const fr_error *place_error(event_writer *writer, const request_reply *reply) {
    fr_error error = {0};
    fr_error_format(&error, reply->failure, "%s",
                    reply->failure_message ? reply->failure_message : "out of host memory");
    return place(writer, &error, sizeof error);
}

static fr_event lay_out(event_writer *writer, const engine_request *request) {
    const request_reply *reply = &request->reply;
    size_t pending = request_finished(request) ? 0 : stop_matcher_pending(&reply->stop_strings);
    fr_event event = {
        FR_SIZED(fr_event),
        .finish_reason = reply->finish_reason,
        .request = request->id,
        .text_size = reply->text.count - pending,
        .token_count = request_length(request) - reply->polled_length,
        .prompt_tokens = request->prompt_length,
        .cached_tokens = request->progress.cached_tokens,
        .accepted_drafts = request->progress.accepted_drafts,
        .preemptions = request->progress.preemptions,
    };
    const int32_t *tokens = request->tokens.items + reply->polled_length;
    writer->size = sizeof event;
    event.tokens = place(writer, tokens, (size_t)event.token_count * sizeof *tokens);
    event.text = place(writer, reply->text.items, event.text_size);
    if (request->flags & FR_REQUEST_LOGPROBS) {
        event.logprobs = place_logprobs(writer, &reply->logprobs, tokens);
    }
    bool first = reply->polled_length == request->prompt_length;
    if (first && (request->flags & FR_REQUEST_PROMPT_LOGPROBS)) {
        event.prompt_logprobs =
            place_logprobs(writer, &reply->prompt_logprobs, request->tokens.items + 1);
    }
    if (reply->finish_reason == FR_FINISH_ERROR) {
        event.error = place_error(writer, reply);
    }
    return event;
}

static void drop_polled(request_reply *reply, const fr_event *event) {
    reply->polled_length += event->token_count;
    if (event->text_size > 0) {
        reply->text.count -= event->text_size;
        memmove(reply->text.items, reply->text.items + event->text_size, reply->text.count);
    }
    logprob_list *list = &reply->logprobs;
    list->logprobs.count = list->ranks.count = 0;
    list->top_tokens.count = list->top_logprobs.count = 0;
}

fr_status event_take(engine_request *request, fr_event **event, fr_error *error) {
    event_writer writer = {0};
    lay_out(&writer, request);
    fr_event *taken = calloc(1, writer.size);
    if (!taken) {
        return FR_FAIL_MEMORY(error);
    }
    writer.memory = (char *)taken;
    *taken = lay_out(&writer, request);
    drop_polled(&request->reply, taken);
    *event = taken;
    return FR_OK;
}

void fr_event_free(fr_event *event) { free(event); }
