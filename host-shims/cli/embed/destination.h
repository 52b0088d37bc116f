/* An output file that replaces an earlier one only once it is complete. One is open at a time. */
#ifndef FERRULE_CLI_EMBED_DESTINATION_H
#define FERRULE_CLI_EMBED_DESTINATION_H

#include <ferrule/base.h>
#include <stdio.h>

/* A device or a pipe is written directly. A signal that ends the program leaves no new file. */
fr_status destination_open(const char *path, FILE **file, fr_error *error);

/* Keeps the file if `status` is FR_OK. Returns that status, or its own failure. */
fr_status destination_close(const char *path, FILE *file, fr_status status, fr_error *error);

#endif
