#include "common/logit_bias.h"

#include <ferrule/kit/error.h>
#include <stdlib.h>

fr_status logit_bias_start(logit_bias *self, fr_sampling *sampling, int32_t more, fr_error *error) {
    size_t capacity = (size_t)sampling->bias_count + (size_t)more + 1;
    self->tokens = calloc(capacity, sizeof *self->tokens);
    self->values = calloc(capacity, sizeof *self->values);
    if (!self->tokens || !self->values) {
        return FR_FAIL_MEMORY(error);
    }
    self->default_count = sampling->bias_count;
    for (int32_t i = 0; i < sampling->bias_count; i++) {
        self->tokens[i] = sampling->bias_tokens[i];
        self->values[i] = sampling->bias_values[i];
    }
    sampling->bias_tokens = self->tokens;
    sampling->bias_values = self->values;
    return FR_OK;
}

void logit_bias_set(logit_bias *self, fr_sampling *sampling, int32_t token, float value) {
    int32_t i = 0;
    while (i < self->default_count && self->tokens[i] != token) {
        i++;
    }
    if (i == self->default_count) {
        i = sampling->bias_count++;
    }
    self->tokens[i] = token;
    self->values[i] = value;
}

void logit_bias_free(logit_bias *self) {
    free(self->tokens);
    free(self->values);
}
