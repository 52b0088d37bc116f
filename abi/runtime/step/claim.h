/* What the engine asks of a model beyond the public API. Above all it must be its only engine: a
 * second would replace the cache under the first. */
#ifndef FERRULE_STEP_CLAIM_H
#define FERRULE_STEP_CLAIM_H

#include <ferrule/host/model.h>

/* FR_WRONG_STATE if the model is already claimed. */
fr_status model_claim(fr_model *model, fr_error *error);
void model_unclaim(fr_model *model);

/* [any] The id of the adapter that has this name, or 0. */
int32_t model_adapter_id(fr_model *model, const char *name);

#endif
