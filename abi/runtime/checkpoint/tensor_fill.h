/* Building a tensor's data on a device from what is stored. Loading and updating both come here. */
#ifndef FERRULE_CHECKPOINT_TENSOR_FILL_H
#define FERRULE_CHECKPOINT_TENSOR_FILL_H

#include "checkpoint/tensor_table.h"

/* Holds the room that a few rows pass through, from the first need of it until it is released. */
typedef struct tensor_filler {
    device on;
    float *chunk;
    size_t chunk_floats;
    void *staging; /* on the device */
    size_t staging_bytes;
} tensor_filler;

void tensor_filler_release(tensor_filler *filler);

/* Whether its stored bytes must be in host memory for tensor_fill. */
bool tensor_is_read_by_host(const tensor *each);

/* Builds `data` from `stored` or `pieces`, or without those makes it up. Token offsets with no
 * `data` are only checked. */
fr_status tensor_fill(tensor_filler *filler, const tensor *each, fr_error *error);

/* Rebuilds the tensors that expand this packed weight. */
fr_status tensor_table_expand(const tensor_table *table, size_t weight, device on, fr_error *error);

#endif
