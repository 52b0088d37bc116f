/* The engine API, for a host without a scheduler: submit requests, poll for their events. The
 * engine batches, chunks long prompts, reuses cached prefixes and preempts, on a thread of its own.
 * In a forked child each call returns FR_WRONG_STATE. */
#ifndef FERRULE_HOST_ENGINE_H
#define FERRULE_HOST_ENGINE_H

#include <ferrule/base.h>
#include <ferrule/host/buffer.h>
#include <ferrule/host/model.h>
#include <ferrule/host/sampling.h>

typedef struct fr_engine fr_engine;

/* [owner of the model] Loads the model if need be, allocates its cache and starts the engine's
 * thread, which is the model's owner until fr_engine_destroy. options may be NULL.
 * Errors: FR_WRONG_STATE if the model has an engine; those of fr_model_load and
 * fr_model_allocate_cache. */
FR_API fr_status fr_engine_create(fr_model *model, const fr_buffer *options, fr_engine **engine,
                                  fr_error *error);

enum {
    FR_REQUEST_IGNORE_EOS = 1 << 0,      /* the model's end tokens do not stop it */
    FR_REQUEST_NO_TEXT = 1 << 1,         /* return ids only; with ids in, no tokenizer is read */
    FR_REQUEST_LOGPROBS = 1 << 2,        /* for each generated token */
    FR_REQUEST_PROMPT_LOGPROBS = 1 << 3, /* such a request takes no prefix hit */
    FR_REQUEST_PROMPT_ONLY = 1 << 4,     /* generate nothing: for logits or prompt logprobs */
    FR_REQUEST_STREAM = 1 << 5,          /* events as tokens come, not one at the end */
    FR_REQUEST_ADAPTER_START = 1 << 6,   /* adapter_start is given, in the place of FR_FIND_START */
};

/* Submitting copies everything here except the buffer that `logits` points to. */
typedef struct fr_request {
    uint32_t struct_size;
    uint32_t flags;
    const char *text; /* the prompt as text, or NULL to use tokens */
    uint64_t text_size;
    const int32_t *tokens;
    int32_t token_count;
    int32_t max_tokens;              /* 0 generates until the context is full */
    const fr_sampling *sampling;     /* NULL takes fr_model_default_sampling and a random seed */
    const int32_t *stop_tokens;      /* kept in the ids, left out of the text */
    const char *const *stop_strings; /* the text ends before the first one that is completed */
    int32_t stop_token_count;
    int32_t stop_string_count;
    int32_t top_logprobs;        /* with FR_REQUEST_LOGPROBS */
    int32_t prompt_top_logprobs; /* with FR_REQUEST_PROMPT_LOGPROBS */
    /* If set, receives the logits computed at positions [logits_start, logits_start + logits_rows),
     * whether in the prompt or the output. A prefix hit then ends by logits_start. The engine may
     * write here until the request's last event is polled or fr_engine_cancel returns. */
    float *logits;
    int32_t logits_start;
    int32_t logits_rows;
    const char *adapter; /* a name for fr_model_choose_adapter, or NULL */
    int32_t adapter_start;
    int32_t reserved; /* zero */
    /* The tokens that may come first, as in fr_sample_row, or NULL for any. A request that has one
     * streams, takes no drafts, and after each token waits for fr_engine_set_bitmasks. */
    const uint32_t *bitmask;
} fr_request;

/* [any] Queues all of the requests, or none. Their ids are never 0. Text is tokenised on the
 * calling thread.
 * Errors: FR_INVALID_ARGUMENT for an empty prompt, one over the context or the cache, a token out
 * of range or a bad setting; FR_BUSY if the queue is full; FR_WRONG_STATE if the model is
 * asleep or lacks weights; those of fr_model_tokenizer and
 * fr_model_choose_adapter. */
FR_API fr_status fr_engine_submit(fr_engine *engine, const fr_request *const *requests,
                                  int32_t count, uint64_t *ids, fr_error *error);

enum {
    FR_UNFINISHED = 0,
    FR_FINISH_STOP = 1,   /* an end token, a stop token or a stop string */
    FR_FINISH_LENGTH = 2, /* max_tokens or the context */
    FR_FINISH_CANCELLED = 3,
    FR_FINISH_ERROR = 4,
};

/* Log-probabilities of a run of tokens, before temperature and penalties. */
typedef struct fr_logprobs {
    uint32_t struct_size;
    int32_t count;
    const int32_t *tokens;
    const float *logprobs;
    const int32_t *ranks;
    const int32_t *top_tokens; /* top_count for each token, likeliest first */
    const float *top_logprobs;
    int32_t top_count;
    int32_t reserved;
} fr_logprobs;

/* What happened to one request since its previous event. All of it lives until fr_event_free. */
typedef struct fr_event {
    uint32_t struct_size;
    int32_t finish_reason; /* FR_UNFINISHED in all but the last event */
    uint64_t request;
    const int32_t *tokens;
    const char *text; /* whole characters, and no part of a stop string; a NUL follows */
    uint64_t text_size;
    const fr_logprobs *logprobs;        /* for `tokens`, if requested */
    const fr_logprobs *prompt_logprobs; /* in the first event; from the prompt's second token */
    const fr_error *error;              /* with FR_FINISH_ERROR */
    int32_t token_count;
    int32_t prompt_tokens;
    int32_t cached_tokens; /* of the prompt, taken from the prefix cache */
    int32_t preemptions;
    int32_t accepted_drafts; /* of all its tokens so far, those that a drafter had proposed */
    int32_t reserved;
} fr_event;

#define FR_ANY_REQUEST 0
#define FR_WAIT_FOREVER (-1)

/* [any] Waits for news of one request, or of any. After its last event a request is forgotten.
 * Errors: FR_TIMEOUT; FR_NOT_FOUND for an id that is unknown or forgotten. */
FR_API fr_status fr_engine_poll(fr_engine *engine, uint64_t request, int32_t timeout_ms,
                                fr_event **event, fr_error *error);

/* [any] Frees an event, which may outlive its engine. Cannot fail. */
FR_API void fr_event_free(fr_event *event);

/* [any] Copies the bitmask for the next token of each of these requests, or of none. One that has
 * finished is passed over, even if it is forgotten. A request keeps its blocks and its place in the
 * queue while it waits, so answer each of its events promptly, or cancel it.
 * Errors: FR_NOT_FOUND for an id that was never given; FR_WRONG_STATE for a request that is not
 * waiting for a bitmask. */
FR_API fr_status fr_engine_set_bitmasks(fr_engine *engine, const uint64_t *requests,
                                        const uint32_t *const *bitmasks, int32_t count,
                                        fr_error *error);

/* [any] Stops a request and gives back its blocks. Its last event is ready when this returns, with
 * FR_FINISH_CANCELLED unless it had already finished. Errors: FR_NOT_FOUND. */
FR_API fr_status fr_engine_cancel(fr_engine *engine, uint64_t request, fr_error *error);

/* [any] Forgets every cached prefix. Running requests go on, and nothing they have computed or will
 * compute is offered to later ones. */
FR_API fr_status fr_engine_reset_prefix_cache(fr_engine *engine, fr_error *error);

/* [any] fr_model_load_adapter and fr_model_unload_adapter, between two steps.
 * Errors: theirs; FR_BUSY while an unfinished request uses the adapter of that name. */
FR_API fr_status fr_engine_load_adapter(fr_engine *engine, const char *name, const char *folder,
                                        fr_error *error);
FR_API fr_status fr_engine_unload_adapter(fr_engine *engine, const char *name, fr_error *error);

/* [any] Queue lengths, block use and running totals, as a map. */
FR_API fr_status fr_engine_statistics(fr_engine *engine, fr_buffer *statistics, fr_error *error);

/* [owner] Drops unfinished requests and joins the engine's thread. The model stays open. */
FR_API void fr_engine_destroy(fr_engine *engine);

#endif
