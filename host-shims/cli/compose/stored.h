/* The tensors in a folder's safetensors files. Only their headers are held in memory. */
#ifndef FERRULE_CLI_COMPOSE_STORED_H
#define FERRULE_CLI_COMPOSE_STORED_H

#include "compose/elements.h"
#include "tree.h"

enum { MAX_AXES = 4 };

/* Zeroes follow the last axis. */
typedef struct shape {
    int64_t axes[MAX_AXES];
} shape;

typedef struct stored {
    char *name;
    char *path;
    element type;
    shape shape;
    uint64_t offset;
    uint64_t size;
    bool taken;
} stored;

/* Starts from zeroes. */
typedef struct store {
    stored *tensors; /* by name; empty ones are left out */
    size_t count;
} store;

/* Reads STEM.safetensors, or the shards that STEM.safetensors.index.json lists. */
fr_status store_open(store *self, const char *folder, const char *stem, fr_error *error);
void store_close(store *self);

stored *store_find(const store *self, const char *name);

fr_status stored_expect(const stored *tensor, shape expected, fr_error *error);
fr_status stored_read(const stored *tensor, uint64_t start, size_t size, void *data,
                      fr_error *error);

int shape_length(shape of);
uint64_t shape_elements(shape of);

#endif
