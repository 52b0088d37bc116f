/* Dividing the memory that is left beside the model among its cache groups. */
#ifndef FERRULE_ENGINE_CACHE_SIZE_H
#define FERRULE_ENGINE_CACHE_SIZE_H

#include "engine/settings.h"

enum { MAX_CACHE_TOKENS = 1 << 30 };

typedef struct cache_request {
    int32_t tokens; /* these two are 0 if the host leaves them open */
    int32_t states;
    bool fills_budget;
    bool on_cpu;
    uint64_t weight_bytes;
} cache_request;

/* Sets the sizes of the groups and of the states, and the limits that follow from them. */
fr_status size_cache(engine_settings *settings, fr_model *model, cache_request request,
                     fr_error *error);

#endif
