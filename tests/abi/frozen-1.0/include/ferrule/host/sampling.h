/* How a token is chosen from logits, for both the step API and the engine. */
#ifndef FERRULE_HOST_SAMPLING_H
#define FERRULE_HOST_SAMPLING_H

#include <ferrule/base.h>
#include <ferrule/host/model.h>

#define FR_MAX_TOP_LOGPROBS 32

enum {
    FR_MIN_P_FIRST = 1 << 0, /* top-p is a share of what min-p leaves, as in vLLM */
};

/* All zeroes is greedy. The order is: bias, repetition penalty, frequency and presence penalties,
 * bitmask, temperature, top-k, top-p, min-p. Tokens that tie at a cut are all kept, and greedy
 * takes the lowest id among equals. The draw depends on the seed and the token's position alone. */
typedef struct fr_sampling {
    uint32_t struct_size;
    float temperature; /* 0 is greedy */
    uint64_t seed;
    int32_t top_k;            /* 0 keeps all */
    float top_p;              /* 0 or 1 keeps all */
    float min_p;              /* a share of the likeliest token's probability; 0 keeps all */
    float repetition_penalty; /* on tokens of the prompt and the output; 0 or 1 is none */
    float frequency_penalty;  /* subtracted for each time that a token is in the output */
    float presence_penalty;   /* subtracted once if a token is in the output */
    uint32_t flags;
    int32_t bias_count;
    const int32_t *bias_tokens;
    const float *bias_values; /* added to the logits; -INFINITY forbids a token */
} fr_sampling;

/* [any] Fills sampling, whose struct_size the caller has set, from generation_config.json. The
 * bias arrays (its suppressed tokens) live as long as the model. The seed is left zero. */
FR_API fr_status fr_model_default_sampling(const fr_model *model, fr_sampling *sampling,
                                           fr_error *error);

/* [any] Checks the settings as fr_step_sample would, so that a scheduler can refuse one request
 * before it shares a step with others. Errors: FR_INVALID_ARGUMENT, naming the setting. */
FR_API fr_status fr_model_check_sampling(const fr_model *model, const fr_sampling *sampling,
                                         fr_error *error);

#endif
