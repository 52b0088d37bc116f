/* Packs texts end to end into one step's batch, and gives them cache blocks if the model has any.
 *
 * Only a text that is longer than a step is cut into chunks, and it is the first in each of its
 * steps. So every step can number its blocks from 1 again, and that text finds its own. */
#ifndef FERRULE_EMBEDDER_PACKER_H
#define FERRULE_EMBEDDER_PACKER_H

#include "step/model.h"

typedef struct packer {
    const fr_model *model;
    fr_batch batch;
    int32_t row_count;
    int32_t *tokens;
    int32_t *starts, *counts, *outputs, *pool_starts; /* in one allocation */
    int32_t **tables;                                 /* these three are by cache group */
    int32_t *widths;
    int32_t *blocks_used;
} packer;

/* Also allocates the loaded model's cache. Free the packer whether or not this succeeds. */
fr_status packer_init(packer *self, fr_model *model, fr_error *error);
void packer_free(packer *self);

void packer_clear(packer *self);

/* Adds a text from position `start` on, and returns how many tokens it took: all that are left,
 * unless the batch was empty, or else none. */
int32_t packer_add(packer *self, const int32_t *tokens, int32_t count, int32_t start,
                   int32_t pool_start);

#endif
