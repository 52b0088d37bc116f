/* Running a stranger's code in a child process, so that a crash or a hang is only a result. */
#ifndef FERRULE_CLI_VALIDATE_ISOLATE_H
#define FERRULE_CLI_VALIDATE_ISOLATE_H

#include <ferrule/base.h>
#include <stdatomic.h>
#include <stdbool.h>

/* Statuses beside the library's and USAGE_ERROR. Any status but FR_OK and CHECK_SKIPPED fails. */
enum { CHECK_FAILED = -2, CHECK_SKIPPED = -3 };

/* The child writes it in shared memory, so the parent still has it after a crash. */
typedef struct outcome {
    fr_error result;    /* with FR_OK, the message says what was compared */
    char cause[512];    /* what usually lies behind the failure; may be empty */
    char activity[128]; /* completes "it crashed while ..." */
    atomic_uint heartbeats;
    bool finished;
} outcome;

typedef fr_status isolated_work(const void *context, outcome *out);

/* Ends the child after time_limit seconds without a heartbeat. Fails only if there can be no
 * child. */
fr_status run_isolated(isolated_work *work, const void *context, double time_limit, outcome *out,
                       fr_error *error);

/* Zeroes that a later child shares with this process. Release them with munmap. */
void *new_shared_memory(size_t bytes);

/* Also a heartbeat. */
__attribute__((format(printf, 2, 3))) void outcome_announce(outcome *out, const char *format, ...);

/* Sets the cause, and returns CHECK_FAILED. */
__attribute__((format(printf, 3, 4))) fr_status outcome_fail(outcome *out, const char *cause,
                                                             const char *format, ...);

#endif
