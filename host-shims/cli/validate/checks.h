/* The table of checks. To add one, write its function in checks/ and give it a row in checks.c. */
#ifndef FERRULE_CLI_VALIDATE_CHECKS_H
#define FERRULE_CLI_VALIDATE_CHECKS_H

#include "validate/blocks.h"
#include "validate/rig.h"

#include <ferrule/kit/error.h>

/* Each includes those before it. A check whose need is not met is skipped. */
typedef enum check_need {
    NEEDS_NOTHING,
    NEEDS_MODEL, /* the rig comes open, but not loaded */
    NEEDS_CUDA,
    NEEDS_GRAPHS,
} check_need;

/* Runs in a child. Whatever it returns, it leaves a message in the outcome. */
typedef fr_status check_function(rig *self);

typedef struct check {
    const char *name; /* NULL ends the table */
    check_need need;
    check_function *run;
    check_function *run_whole; /* instead, for a model of whole sequences; NULL skips the check */
} check;

extern const check checks[];

check_function check_exports;
check_function check_batching;
check_function check_prefix;
check_function check_leftovers;
check_function check_rollback;
check_function check_drafts;
check_function check_sleep;
check_function check_padding;
check_function check_graphs;
check_function check_devices;
check_function check_whole_batching;
check_function check_whole_leftovers;

/* Evaluates to FR_OK, with a message that says what was compared. */
#define CHECK_PASSED(self, ...) FR_FAIL(&(self)->out->result, FR_OK, __VA_ARGS__)

#define CHECK_SKIP(self, ...) FR_FAIL(&(self)->out->result, CHECK_SKIPPED, __VA_ARGS__)

/* Skips it, or runs it in a process of its own. Fails only if there can be no such process. */
fr_status check_run(const check *which, const subject *tested, double time_limit, outcome *out,
                    fr_error *error);

#endif
