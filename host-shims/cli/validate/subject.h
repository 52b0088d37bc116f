/* The plugin and the model under test, and a first look at what can be checked of them here. */
#ifndef FERRULE_CLI_VALIDATE_SUBJECT_H
#define FERRULE_CLI_VALIDATE_SUBJECT_H

#include "session.h"
#include "validate/isolate.h"

/* Texts are empty where the survey did not get that far. */
typedef struct survey {
    bool opens; /* and uses the plugin */
    char model_type[128];
    char dtype[16];
    char weights[16];
    char graph_capture[16];
    int32_t context;
    char device_kind[16];
    char device_name[128];
    char why_no_cuda[512];
} survey;

typedef struct subject {
    char plugin[PATH_MAX]; /* resolved, as the runtime reports it */
    /* As for `ferrule run`: the model's folder, with the plugin first among the plugins. */
    command_line line;
    survey found;
    outcome start; /* how the survey ended */
} subject;

/* Start from zeroes, and call subject_end whatever happens. It downloads the model, and surveys it
 * in a child. A model that does not open with the plugin is a finding, and no error. */
fr_status subject_prepare(subject *self, const command_line *line, double time_limit,
                          fr_error *error);

void subject_end(subject *self);

/* Only in a child. Opens the model, and fails unless it uses the plugin. */
fr_status subject_open(const subject *self, session *opened, outcome *out);

/* Only in a child. The plugin's entry in the runtime's description; the caller puts it. */
fr_status subject_describe_plugin(const subject *self, json_object **plugin, fr_error *error);

/* Whether the plugin is the described model's drafter. */
bool subject_drafts(const subject *self, const json_object *model);
/* Or its pooler. */
bool subject_pools(const subject *self, const json_object *model);

/* The names of the plugin's layers that the model calls, or does not; the caller puts the list. */
json_object *list_layers(const json_object *plugin, const json_object *model, bool called);

#endif
