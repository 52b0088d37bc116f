/* Serves calls with an engine: one thread polls it, and hands each event to its generation. */
#ifndef FERRULE_TRITON_GENERATOR_H
#define FERRULE_TRITON_GENERATOR_H

#include "generation.h"
#include "metrics.h"
#include "worker.h"

/* Start from zeroes, and stop it even if starting fails. */
typedef struct generator {
    fr_model *model;
    fr_engine *engine;
    metrics metrics;
    worker worker;
    TAILQ_HEAD(, generation) generations; /* in order of arrival; only the worker removes one */
    uint64_t next_tick;
} generator;

fr_status generator_start(generator *self, triton_model *owner, fr_model *model,
                          json_object *options, fr_error *error);

/* Takes over the call, unless it fails. */
fr_status generator_add(generator *self, const call *source, fr_error *error);

/* Lets the calls finish first. */
void generator_stop(generator *self);

#endif
