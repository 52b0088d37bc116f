/* The request that the flags of `ferrule run` describe. */
#ifndef FERRULE_CLI_RUN_REQUEST_H
#define FERRULE_CLI_RUN_REQUEST_H

#include "command.h"
#include "common/logit_bias.h"

extern const flag run_flags[];

/* Start from zeroes. It points into itself, so it must not move. */
typedef struct run_request {
    fr_request request;
    fr_sampling sampling;
    char *prompt;
    const char **stop_strings;
    int32_t *stop_tokens;
    logit_bias bias;
} run_request;

/* Takes the prompt from the second operand, or else from standard input. */
fr_status run_request_read_prompt(run_request *self, const command_line *line, fr_error *error);

/* Takes the rest from the flags, which must outlive it, and from the model's defaults. */
fr_status run_request_configure(run_request *self, const json_object *flags, const fr_model *model,
                                fr_error *error);

void run_request_free(run_request *self);

#endif
