/* The environment variables that huggingface_hub reads, with the same defaults. */
#ifndef FERRULE_CLI_HUB_SETTINGS_H
#define FERRULE_CLI_HUB_SETTINGS_H

#include <ferrule/base.h>
#include <limits.h>
#include <stdbool.h>

typedef struct hub_settings {
    char cache[PATH_MAX];
    char endpoint[1024]; /* without a final slash */
    char token[4096];    /* empty if there is none */
    bool offline;
    long lookup_timeout; /* the seconds of silence after which a request fails */
    long download_timeout;
} hub_settings;

fr_status hub_settings_read(hub_settings *settings, fr_error *error);

#endif
