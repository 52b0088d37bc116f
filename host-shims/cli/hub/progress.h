/* A download's progress on standard error: a bar on a terminal, and otherwise one line. */
#ifndef FERRULE_CLI_HUB_PROGRESS_H
#define FERRULE_CLI_HUB_PROGRESS_H

#include <stdbool.h>
#include <stdint.h>

typedef struct progress {
    int64_t total; /* negative if unknown */
    int64_t resumed_at;
    double started;
    double drawn;
    bool has_bar;
} progress;

progress progress_start(const char *name, int64_t done, int64_t total);
void progress_update(progress *self, int64_t done);
void progress_finish(progress *self, int64_t done);

#endif
