/* A user's biases, laid over those that the model's default sampling has. */
#ifndef FERRULE_COMMON_LOGIT_BIAS_H
#define FERRULE_COMMON_LOGIT_BIAS_H

#include <ferrule/host/sampling.h>

/* Start from zeroes. */
typedef struct logit_bias {
    int32_t *tokens;
    float *values;
    int32_t default_count;
} logit_bias;

/* Points the sampling at a copy of its biases, with room for `more`. */
fr_status logit_bias_start(logit_bias *self, fr_sampling *sampling, int32_t more, fr_error *error);

/* Replaces the model's bias for this token, or adds one. */
void logit_bias_set(logit_bias *self, fr_sampling *sampling, int32_t token, float value);

void logit_bias_free(logit_bias *self);

#endif
