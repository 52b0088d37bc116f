/* Bringing a model up as the command line asks, stage by stage. */
#ifndef FERRULE_CLI_SESSION_H
#define FERRULE_CLI_SESSION_H

#include "command.h"

#include <limits.h>

/* Start from zeroes, and call session_end whichever stage fails. */
typedef struct session {
    char folder[PATH_MAX];
    const char *adapter; /* the folder that --adapter names, and its name in the model; or NULL */
    json_object *model_options;
    json_object *engine_options;
    fr_runtime *runtime;
    fr_model *model;
    fr_engine *engine;
    json_object *description; /* of the model, as of the latest stage */
} session;

/* Loads the plugins and describes them. */
fr_status describe_runtime(const command_line *line, json_object **description, fr_error *error);

/* Replaces a hub name in the option "draft" with its folder, downloading what is needed. */
fr_status resolve_draft(json_object *options, bool needs_weights, fr_error *error);

/* This token, or the next one that the described model does not refuse in a prompt. */
int32_t allowed_token(const json_object *model, int32_t token);

/* Finds the model that the first operand names, downloading what is needed, and opens it. */
fr_status session_open(session *self, const command_line *line, bool needs_weights,
                       fr_error *error);

/* Opens the model again, with its adapter, after a change to model_options. */
fr_status session_reopen(session *self, fr_error *error);

/* Loads the weights, and prints the model's warnings. */
fr_status session_load(session *self, fr_error *error);

fr_status session_start_engine(session *self, fr_error *error);

/* The caller puts the map. */
fr_status engine_statistics(fr_engine *engine, json_object **statistics, fr_error *error);

void session_end(session *self);

#endif
