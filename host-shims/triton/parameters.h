/* From vLLM's sampling parameters to a request for the engine. */
#ifndef FERRULE_TRITON_PARAMETERS_H
#define FERRULE_TRITON_PARAMETERS_H

#include "call.h"
#include "common/logit_bias.h"

enum { MAX_CHOICES = 128 };

typedef struct parameters {
    fr_request request; /* without its prompt and its sampling */
    fr_sampling sampling;
    int32_t choices;
    /* What those point to. */
    json_object *given;
    logit_bias bias;
    const char **stop_strings;
    int32_t *stop_tokens;
} parameters;

/* Free them even if this fails. */
fr_status parameters_read(parameters *self, const call *source, const fr_model *model,
                          fr_error *error);
void parameters_free(parameters *self);

#endif
