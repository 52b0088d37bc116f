/* A program whose logits a test chooses, and a sampler that sorts, to check the backend's by. */
#ifndef FERRULE_TESTS_KERNEL_SAMPLER_H
#define FERRULE_TESTS_KERNEL_SAMPLER_H

#include "kernel_rig.h"

typedef struct sampler_rig {
    kernel_rig *rig;
    int32_t vocabulary;
    frk_view source;   /* copied to the logits by each step */
    frk_view embedded; /* a step's input tokens, as numbers */
    frk_sampling sampling;
    frk_sample_row *rows;
    frk_adjustment *adjustments; /* room for the whole vocabulary in each row */
    uint32_t *masks;
} sampler_rig;

/* Every row starts greedy, with random logits within `spread` of zero. */
sampler_rig sampler_start(void **state, int32_t rows, int32_t vocabulary, float spread);
float *sampler_logits(const sampler_rig *sampler, int32_t row);
void sampler_adjust(sampler_rig *sampler, int32_t row, frk_adjustment adjustment);
/* Makes the row masked; it then allows only the tokens given to this function. */
void sampler_allow(sampler_rig *sampler, int32_t row, int32_t token);

/* Runs a step that gives the logits. */
void sampler_forward(sampler_rig *sampler);
void sampler_sample(sampler_rig *sampler);
/* Both, then checks every result against the reference, and that the logits are unchanged. */
void sampler_check(sampler_rig *sampler);

#endif
