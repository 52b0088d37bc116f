/* One of Triton's model instances: a model on a device, with its generator or its embedder. */
#ifndef FERRULE_TRITON_INSTANCE_H
#define FERRULE_TRITON_INSTANCE_H

#include "embedder.h"
#include "generator.h"

typedef struct instance {
    triton_instance *handle;
    bool decoupled;
    fr_model *model;
    json_object *description;
    generator generator;
    embedder embedder;
} instance;

/* Start from zeroes, and stop it even if this fails. */
fr_status instance_start(instance *self, triton_instance *handle, fr_error *error);

/* Takes over the request, and does not wait for its result. */
void instance_serve(instance *self, triton_request *request);

/* Lets its requests finish first: Triton does not wait for them when it drops one of several
 * instances. */
void instance_stop(instance *self);

#endif
