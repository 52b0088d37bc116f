/* The parts of sampling that both backends share, so that a seed means the same on each.
 *
 * With x the adjusted logits and m their maximum, a token's score is (x - m) / temperature. Among
 * the tokens that pass the cuts, the one with the highest score plus noise is drawn. Top-p keeps a
 * token if those with a higher score hold less than top_p of the mass that top-k left. */
#ifndef FERRULE_KERNELS_SAMPLING_H
#define FERRULE_KERNELS_SAMPLING_H

#include "backend.h"

/* The noise spans less than this, so a token with a lower score cannot be drawn. */
#define FRK_HOPELESS_SCORE (-27.0F)

FRK_INLINE float frk_adjust_logit(float logit, const frk_adjustment *adjustment) {
    float x = logit + adjustment->bias;
    x = x > 0.0F ? x / adjustment->repetition : x * adjustment->repetition;
    return x - adjustment->penalty;
}

FRK_INLINE uint64_t frk_noise_key(uint64_t seed, int32_t position) {
    return frk_mix(frk_mix(seed) ^ (uint64_t)position);
}

/* In (0, 1]. It is finest near 0, which is where rare tokens win. */
FRK_INLINE float frk_uniform(uint64_t key, int32_t token) {
    return ((float)(uint32_t)(frk_mix(key + (uint64_t)token) >> 32) + 0.5F) * 0x1p-32F;
}

/* Gumbel noise. */
FRK_INLINE float frk_noise(uint64_t key, int32_t token) {
    return -logf(-log1pf(-fminf(frk_uniform(key, token), 0x1.fffffep-1F)));
}

#endif
