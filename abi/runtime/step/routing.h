/* Giving each row of a step its token and its adapter, and adding the shadow rows. */
#ifndef FERRULE_STEP_ROUTING_H
#define FERRULE_STEP_ROUTING_H

#include "step/adapters.h"

typedef struct routed_sequence {
    uint64_t carry;
    const model_adapter *named; /* by the host; may be NULL */
    int32_t named_start;
    int32_t row_offset; /* from a position to its index among all rows */
} routed_sequence;

typedef struct model_routing {
    fr_token_router router;

    /* From fr_model_load on: the latest step that had a router or a named adapter. */
    routed_sequence *sequences;
    int32_t *given;    /* each row's token, as the host gave it */
    int32_t *embedded; /* and as the device gets it, shadow rows included */
    int32_t *adapters; /* each row's, by the router */
    frk_step step;     /* as it was before routing */
    bool is_guess;     /* it ran on tokens that were still being sampled */
} model_routing;

/* Asks the architecture for its router, once the graph is built. */
fr_status routing_open(fr_model *model, fr_error *error);
void routing_close(fr_model *model);

fr_status routing_load(fr_model *model, fr_error *error);
void routing_unload(fr_model *model);

/* Completes a step that batch_lay_out made in this slot's rows. */
fr_status routing_apply(fr_model *model, const fr_batch *batch, frk_step *laid_out,
                        fr_error *error);

/* If the latest step was a guess, waits for its tokens, and submits it again if it was wrong. This
 * must come before anything that reads its results or reuses its arrays. */
fr_status routing_settle(fr_model *model, fr_error *error);

/* FR_INVALID_ARGUMENT if the router gives a prompt's token an adapter, or embeds it as another. */
fr_status routing_check_unswitched(const fr_model *model, const int32_t *prompt, int32_t count,
                                   fr_error *error);

#endif
