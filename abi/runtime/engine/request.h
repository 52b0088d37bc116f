/* One request, from its submission until its last event is polled and no step refers to it. */
#ifndef FERRULE_ENGINE_REQUEST_H
#define FERRULE_ENGINE_REQUEST_H

#include "engine/settings.h"
#include "engine/stop_matcher.h"
#include "support/array.h"

#include <ferrule/host/adapter.h>
#include <ferrule/host/engine.h>
#include <ferrule/host/text.h>
#include <sys/queue.h>

enum { NO_TABLE_ROW = -1 };

typedef struct logprob_list {
    ARRAY(float) logprobs;
    ARRAY(int32_t) ranks;
    ARRAY(int32_t) top_tokens;
    ARRAY(float) top_logprobs;
    int32_t top_count;
} logprob_list;

/* What the host has yet to poll. */
typedef struct request_reply {
    fr_detokenizer *detokenizer; /* NULL if no text is wanted */
    stop_matcher stop_strings;
    ARRAY(char) text;
    logprob_list logprobs;
    logprob_list prompt_logprobs;
    int32_t polled_length; /* the tokens before this are the prompt or have been polled */
    int32_t finish_reason;
    fr_status failure;
    char *failure_message; /* NULL if there was no memory for it */
} request_reply;

/* The scheduler's record. */
typedef struct request_progress {
    TAILQ_ENTRY(engine_request) link; /* among the waiting or the running */
    int32_t table_row;                /* NO_TABLE_ROW unless it is running */
    int32_t scheduled;                /* positions that are cached or given to a step */
    int32_t reported;                 /* positions whose logits are no longer wanted */
    int32_t sampled_row;              /* the output row that yields its next token */
    int32_t drafts;                   /* they lie in the spare room after its tokens */
    int32_t accepted_drafts;
    int32_t carried; /* positions that `carry` has passed */
    uint64_t carry;
    int32_t cached_tokens;
    int32_t preemptions;
    bool started;
    bool unshared; /* it neither takes from the prefix cache nor adds to it */
} request_progress;

typedef struct engine_request {
    uint64_t id;
    uint32_t flags;
    int32_t references; /* the mailbox's, and one for each batch that it is in */
    fr_sampling sampling;
    ARRAY(int32_t) bias_tokens;
    ARRAY(float) bias_values;
    ARRAY(uint32_t) bitmask;    /* empty if any token may come */
    int32_t masked_length;      /* the bitmask is for the token after this many */
    ARRAY(int32_t) stop_tokens; /* the model's end tokens too, unless they are ignored */
    ARRAY(int32_t) tokens;      /* the prompt, then the output */
    const fr_model *router;     /* the model, if it routes; only then are the next two kept */
    ARRAY(int32_t) keys;        /* one for each token */
    uint64_t last_carry;
    fr_adapter_choice adapter;
    int32_t prompt_length;
    int32_t max_length; /* of both together */
    float *logits;
    int32_t logits_start;
    int32_t logits_end;
    request_progress progress;
    request_reply reply;
    TAILQ_ENTRY(engine_request) news_link;
    bool has_news;
} engine_request;

typedef TAILQ_HEAD(request_queue, engine_request) request_queue;

/* Checks and copies a host's request, and tokenises its text. The result has one reference. */
fr_status request_create(fr_model *model, const engine_settings *settings, const fr_request *given,
                         engine_request **request, fr_error *error);

/* Comes last, and with the engine's lock held, so that the adapter cannot go in the meantime. */
fr_status request_choose_adapter(engine_request *request, fr_model *model, const fr_request *given,
                                 fr_error *error);

/* Makes the keys for tokens that are about to be appended. */
fr_status request_route(engine_request *request, const int32_t *tokens, int32_t count,
                        fr_error *error);

/* The carry of the tokens before this position. */
uint64_t request_carry(engine_request *request, int32_t position);

/* Gives up one reference. */
void request_release(engine_request *request);

static inline int32_t request_length(const engine_request *request) {
    return (int32_t)request->tokens.count;
}

/* What stands for its tokens in the prefix cache. */
static inline const int32_t *request_keys(const engine_request *request) {
    return request->router ? request->keys.items : request->tokens.items;
}

static inline bool request_finished(const engine_request *request) {
    return request->reply.finish_reason != FR_UNFINISHED;
}

static inline bool request_is_masked(const engine_request *request) {
    return request->bitmask.count > 0;
}

static inline bool request_awaits_bitmask(const engine_request *request) {
    return request_is_masked(request) && request->masked_length < request_length(request);
}

/* Whether the logits at this position give the log-probability of a prompt token. */
static inline bool request_scores(const engine_request *request, int32_t position) {
    return (request->flags & FR_REQUEST_PROMPT_LOGPROBS) && position + 1 < request->prompt_length;
}

#endif
