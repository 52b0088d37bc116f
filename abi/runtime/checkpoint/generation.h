/* What a model's publisher says about generating with it. */
#ifndef FERRULE_CHECKPOINT_GENERATION_H
#define FERRULE_CHECKPOINT_GENERATION_H

#include "support/array.h"
#include "support/json.h"
#include "support/name_list.h"

#include <ferrule/host/sampling.h>

typedef ARRAY(int32_t) token_list;

typedef struct generation_defaults {
    fr_sampling sampling; /* its bias points into the two arrays below */
    token_list suppressed;
    ARRAY(float) suppressing_bias;
    token_list end_tokens;
    name_list unsupported; /* settings that the file has and the sampler does not */
} generation_defaults;

/* Reads generation_config.json if there is one. The caller releases it. */
fr_status generation_find(const char *folder, json_object **document, fr_error *error);

/* The document may be NULL. Release the result whether or not this succeeds. */
fr_status generation_read(json_object *document, json_object *config, json_object *section,
                          int32_t vocabulary, generation_defaults *defaults, fr_error *error);
void generation_release(generation_defaults *defaults);

#endif
