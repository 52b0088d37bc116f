/* Downloading one file's content into the cache. */
#ifndef FERRULE_CLI_HUB_BLOB_H
#define FERRULE_CLI_HUB_BLOB_H

#include "hub/http.h"

typedef struct blob {
    const char *name; /* for messages */
    const char *url;
    int64_t size; /* negative if unknown */
    char path[PATH_MAX];
    char lock[PATH_MAX];
} blob;

/* Makes the blob exist, holding its lock. It appears whole or not at all: what an interrupted
 * download got stays in PATH.incomplete, and the next one goes on from there. */
fr_status blob_fetch(http_client *client, const blob *wanted, fr_error *error);

#endif
