/* The tensors of the composed checkpoint: each is planned first, and made as it is written. */
#ifndef FERRULE_CLI_COMPOSE_LAYOUT_H
#define FERRULE_CLI_COMPOSE_LAYOUT_H

#include "compose/composition.h"

enum { MAX_TENSOR_NAME = 128, MAX_PARTS = 3, CODE_COUNT = 2048, CODE_SIZE = 64 };

typedef struct planned planned;
typedef fr_status tensor_writer(const composition *from, const planned *tensor, output *out,
                                fr_error *error);

struct planned {
    char name[MAX_TENSOR_NAME];
    element type;
    shape shape;
    tensor_writer *write;
    const stored *parts[MAX_PARTS];
    int64_t layer;
    site site;
};

/* Starts from zeroes. The caller frees the tensors. */
typedef struct layout {
    planned *tensors;
    size_t count;
} layout;

/* Fails unless each tensor of the base has a place, and each place a tensor. */
fr_status layout_plan(layout *self, const composition *from, fr_error *error);

/* shards.c */
uint64_t planned_size(const planned *tensor);
fr_status write_shards(const layout *self, const composition *from, output *out, fr_error *error);

/* contents.c */
tensor_writer write_parts;      /* one after another */
tensor_writer write_token_rows; /* its part, with rows for the new tokens */
tensor_writer write_zeroes;
tensor_writer write_stacked_a; /* every adapter's matrix for a layer and site */
tensor_writer write_stacked_b;
tensor_writer write_substitutes; /* by token id */
tensor_writer write_codebook;

#endif
