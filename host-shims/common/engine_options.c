#include "common/engine_options.h"

#include <stdio.h>
#include <string.h>

static const char *const engine_keys[] = {
    "cache_tokens", "cache_states", "block_size", "prefix_cache",
    "max_queue",    "overlap",      "warm_up",    NULL,
};

bool is_engine_option(const char *key) {
    for (const char *const *each = engine_keys; *each; each++) {
        if (strcmp(key, *each) == 0) {
            return true;
        }
    }
    return false;
}

void name_engine_options(fr_error *error) {
    static const char start[] = "unknown option";
    if (strncmp(error->message, start, sizeof start - 1) != 0) {
        return;
    }
    for (const char *const *each = engine_keys; *each; each++) {
        size_t used = strlen(error->message);
        (void)snprintf(error->message + used, sizeof error->message - used, ", %s", *each);
    }
}
