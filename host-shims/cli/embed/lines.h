/* Reads texts one at a time, from a file of plain lines or of JSON Lines. */
#ifndef FERRULE_CLI_EMBED_LINES_H
#define FERRULE_CLI_EMBED_LINES_H

#include "tree.h"

#include <stdio.h>

typedef struct line_reader {
    FILE *file;
    const char *name;
    const char *field; /* that holds the text in a JSON object; NULL for plain lines */
    int64_t size;      /* negative if unknown */
    int64_t bytes_read;
    int64_t line_number;
    bool has_paused;
    char *line;
    size_t capacity;
    json_object *parsed;
} line_reader;

/* The path "-" is standard input. Close the reader whether or not this succeeds. */
fr_status lines_open(line_reader *self, const char *path, const char *field, fr_error *error);
void lines_close(line_reader *self);

/* Whether a pipe or a terminal has gone quiet, so that the next text may be long in coming. */
bool lines_have_paused(line_reader *self);

/* The text lives until the next call, and is NULL after the last. */
fr_status lines_next(line_reader *self, const char **text, size_t *size, fr_error *error);

#endif
