/* Serves calls with an fr_embedder: one thread runs those that are waiting together. */
#ifndef FERRULE_TRITON_EMBEDDER_H
#define FERRULE_TRITON_EMBEDDER_H

#include "embedding.h"
#include "worker.h"

/* Start from zeroes, and stop it even if starting fails. */
typedef struct embedder {
    fr_embedder *handle;
    int32_t width;
    size_t batch_bytes;
    worker worker;
    TAILQ_HEAD(, embedding) waiting;
} embedder;

/* The model is loaded, and so described. */
fr_status embedder_start(embedder *self, fr_model *model, const json_object *description,
                         fr_error *error);

/* Takes over the call, unless it fails. */
fr_status embedder_add(embedder *self, const call *source, fr_error *error);

/* Lets the calls finish first. */
void embedder_stop(embedder *self);

#endif
