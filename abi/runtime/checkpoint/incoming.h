/* A tensor on its way into a loaded model, from a file or from a host's memory of any kind. */
#ifndef FERRULE_CHECKPOINT_INCOMING_H
#define FERRULE_CHECKPOINT_INCOMING_H

#include "checkpoint/strided.h"
#include "checkpoint/tensor_fill.h"

#include <ferrule/host/lifecycle.h>

typedef struct incoming {
    stored_tensor stored; /* its data is the first element */
    bool on_device;
    bool is_strided;
    strided_view view; /* if so */
} incoming;

/* Checks the description, and waits for the producer's stream. Borrows its name and data. */
fr_status incoming_import(incoming *in, const fr_tensor *theirs, device on, fr_error *error);

/* The same tensor, row-major, in host memory and with no change. */
typedef struct host_copy {
    incoming tensor;
    void *allocated;
    mapped_file gathered;
} host_copy;

/* Copies only if it must. Release the copy whether or not this succeeds. */
fr_status incoming_to_host(const incoming *in, device on, host_copy *copy, fr_error *error);
void host_copy_release(host_copy *copy);

/* Builds the tensor from this range of one that is not strided. */
fr_status incoming_fill(const incoming *in, size_t offset, size_t bytes, tensor target,
                        tensor_filler *filler, fr_error *error);

/* Whether its values, rounded to the type, equal those of `other`, which may be itself. */
fr_status incoming_equals(const incoming *in, fr_dtype rounded_to, const incoming *other, device on,
                          bool *equal, fr_error *error);

#endif
