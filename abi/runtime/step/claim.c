#include "step/claim.h"

#include "step/model.h"

#include <ferrule/kit/error.h>

fr_status model_claim(fr_model *model, fr_error *error) {
    if (atomic_exchange(&model->claimed, true)) {
        return FR_FAIL(error, FR_WRONG_STATE, "the model already has an %s; destroy it first",
                       model->graph.embeds ? "embedder" : "engine");
    }
    return FR_OK;
}

void model_unclaim(fr_model *model) { model->claimed = false; }
