/* One call that embeds: its texts and settings, and the response with their vectors. */
#ifndef FERRULE_TRITON_EMBEDDING_H
#define FERRULE_TRITON_EMBEDDING_H

#include "call.h"

#include <sys/queue.h>

typedef struct embedding {
    TAILQ_ENTRY(embedding) link;
    call call;
    json_object *given; /* holds all that the next fields point to */
    json_object *texts; /* a string, or a list of them */
    const char *prompt;
    const char *prompt_name;
    int32_t dimensions; /* 0 keeps all */
    size_t text_bytes;
} embedding;

/* `width` is that of the model's vectors. On success the call is the embedding's. */
fr_status embedding_create(const call *source, int32_t width, embedding **created, fr_error *error);

/* Whether one request to the embedder can serve both. */
bool embeddings_match(const embedding *first, const embedding *second);

/* Ends the call, given a row of `width` and a count for each text. */
void embedding_finish(embedding *self, const float *vectors, size_t width,
                      const int32_t *token_counts);

/* Leaves the call as it is. */
void embedding_free(embedding *self);

#endif
