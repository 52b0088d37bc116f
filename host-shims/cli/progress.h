/* Progress through some bytes, as a bar on standard error if that is a terminal. */
#ifndef FERRULE_CLI_PROGRESS_H
#define FERRULE_CLI_PROGRESS_H

#include <stdbool.h>
#include <stdint.h>

typedef struct progress {
    int64_t total; /* negative if unknown */
    int64_t resumed_at;
    double started;
    double drawn;
    bool has_bar;
} progress;

/* Also writes a line that names the file. Small ones get no bar. */
progress progress_start_download(const char *name, int64_t done, int64_t total);
progress progress_start(int64_t total);
void progress_update(progress *self, int64_t done);
void progress_finish(progress *self, int64_t done);

#endif
