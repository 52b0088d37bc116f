/* A folder that appears whole or not at all. */
#ifndef FERRULE_CLI_OUTPUT_H
#define FERRULE_CLI_OUTPUT_H

#include "tree.h"

#include <limits.h>
#include <stdio.h>

/* Starts from zeroes. */
typedef struct output {
    char target[PATH_MAX];
    char partial[PATH_MAX];
    char path[PATH_MAX]; /* of the open file, as it will be named in the end */
    FILE *file;
} output;

/* Refuses a target that exists. Writes nothing. */
fr_status output_choose(output *self, const char *target, fr_error *error);

/* From here on, an interrupt makes the next write fail, so that nothing is left behind. */
fr_status output_begin(output *self, fr_error *error);
fr_status output_commit(output *self, fr_error *error);

/* Removes whatever was not committed. */
void output_end(output *self);

/* One file is open at a time. */
fr_status output_open(output *self, const char *name, fr_error *error);
fr_status output_write(output *self, const void *data, size_t size, fr_error *error);
fr_status output_close(output *self, fr_error *error);

fr_status output_text(output *self, const char *name, const char *text, fr_error *error);
fr_status output_copy(output *self, const char *name, const char *folder, const char *source,
                      fr_error *error);

/* Takes over the tree. */
fr_status output_json(output *self, const char *name, json_object *tree, fr_error *error);

#endif
