/* The two layouts that torch.save writes: a zip archive, and before torch 1.6 a run of pickles. */
#ifndef FERRULE_CHECKPOINT_TORCH_CONTAINER_H
#define FERRULE_CHECKPOINT_TORCH_CONTAINER_H

#include "checkpoint/pickle.h"

/* Its spans point into the file. */
typedef struct torch_container {
    pickle saved;
    ARRAY(struct keyed_data) storages; /* sorted by key */
} torch_container;

/* Release the container even after a failure. */
fr_status torch_container_read(span file, torch_container *container, fr_error *error);
void torch_container_release(torch_container *container);

/* False if no storage has that key. */
bool torch_container_storage(const torch_container *container, span key, span *data);

#endif
