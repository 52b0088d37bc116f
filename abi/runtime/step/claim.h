/* The one thing that the engine asks of a model beyond the public API: to be its only engine. A
 * second would replace the cache under the first. */
#ifndef FERRULE_STEP_CLAIM_H
#define FERRULE_STEP_CLAIM_H

#include <ferrule/host/model.h>

/* FR_WRONG_STATE if the model is already claimed. */
fr_status model_claim(fr_model *model, fr_error *error);
void model_unclaim(fr_model *model);

#endif
