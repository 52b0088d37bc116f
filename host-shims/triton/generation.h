/* One call that generates: from its inputs to the engine's requests, and from their events to its
 * responses. */
#ifndef FERRULE_TRITON_GENERATION_H
#define FERRULE_TRITON_GENERATION_H

#include "parameters.h"

#include <sys/queue.h>

typedef struct generation generation;

/* One of the n continuations. Each is a request to the engine. */
typedef struct choice {
    uint64_t id;
    generation *owner;
    fr_event *unsent;
    double cumulative_logprob;
    int32_t finish_reason;
} choice;

struct generation {
    TAILQ_ENTRY(generation) link;
    call call;
    const fr_tokenizer *tokenizer;
    parameters parameters; /* until it is submitted */
    fr_buffer prompt;      /* likewise */
    uint32_t prompt_tokens;
    bool lists_logprobs;
    bool stopped;     /* it sends no more, and ends once the engine has let go of its choices */
    fr_error failure; /* why it stopped; FR_OK if it was cancelled */
    int32_t unfinished;
    int32_t choice_count;
    choice *choices;
};

/* Checks the call and tokenises its prompt. On success the call is the generation's. */
fr_status generation_create(const call *source, fr_model *model, generation **created,
                            fr_error *error);

/* Gives the choices their ids. */
fr_status generation_submit(generation *self, fr_engine *engine, fr_error *error);

/* Takes over an event of that choice, and sends what is due, short of the last response. */
void generation_advance(choice *subject, fr_event *event, fr_engine *engine);

/* Cancels its requests. `cause` is NULL if the client asked for that. */
void generation_stop(generation *self, fr_engine *engine, const fr_error *cause);

/* Once no choice is unfinished, ends the call and frees the generation. */
void generation_end(generation *self);

/* Leaves the call open. */
void generation_free(generation *self);

#endif
