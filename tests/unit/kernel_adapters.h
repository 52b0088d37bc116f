/* Random adapters for the kernel tests' programs, and comparing logits between steps. */
#ifndef FERRULE_TESTS_KERNEL_ADAPTERS_H
#define FERRULE_TESTS_KERNEL_ADAPTERS_H

#include "kernel_rig.h"

typedef struct adapter_shape {
    int32_t rank;
    int32_t gap; /* NaN elements after each row of up */
    fr_dtype down_type;
    fr_dtype up_type;
    bool down_misaligned;
    bool up_misaligned;
    int32_t skipped; /* sites that are multiples of it have no delta; 0 skips none */
} adapter_shape;

/* One that suits tensor cores. */
adapter_shape usual_adapter(int32_t rank);

/* Numbers the segments of every product so far, and the crosses whose site is not 0. */
void give_sites(kernel_rig *rig);
/* Its deltas are about as large as the products. They reach the device with the next upload. */
const frk_delta *make_adapter(kernel_rig *rig, adapter_shape shape);

/* The logits that each sequence's id has had at each position, as base row and as shadow. */
typedef struct logit_record {
    char *logits;
    bool *seen;
    int32_t compared;
} logit_record;

/* After the step of these chunks has run: fails if a row has other bits than it had before. */
void record_logits(kernel_rig *rig, const rig_chunk *chunks, logit_record *record);
/* Fails unless that many rows were met again. */
void close_record(logit_record *record, int32_t compared);

#endif
