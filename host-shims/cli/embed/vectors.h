/* Writes vectors as they come: as JSON Lines, or as one float32 array in NumPy's format. */
#ifndef FERRULE_CLI_EMBED_VECTORS_H
#define FERRULE_CLI_EMBED_VECTORS_H

#include <ferrule/host.h>
#include <stdbool.h>
#include <stdio.h>

typedef struct vector_writer {
    FILE *file;
    const char *path; /* NULL for standard output */
    bool is_array;
    bool has_details; /* each line is an object, not a bare list */
    size_t dimensions;
    int64_t rows;
} vector_writer;

/* A path that ends in .npy gets an array. Close the writer whether or not this succeeds. */
fr_status vectors_open(vector_writer *self, const char *path, size_t dimensions, bool has_details,
                       fr_error *error);

/* The results of a request that has run. */
fr_status vectors_write(vector_writer *self, const fr_embed_request *done, fr_error *error);

/* Completes the file if the status is FR_OK, and otherwise leaves any earlier one as it was.
 * Returns that status, or its own failure. */
fr_status vectors_close(vector_writer *self, fr_status status, fr_error *error);

#endif
