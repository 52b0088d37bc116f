/* The Granite model that adapters are composed onto. */
#ifndef FERRULE_CLI_COMPOSE_BASE_H
#define FERRULE_CLI_COMPOSE_BASE_H

#include "compose/stored.h"

#include <limits.h>

/* The products of a layer that an adapter can update. */
typedef enum site { QUERY, KEY, VALUE, ATTENDED, GATE, UP, DOWN, CROSS, SITE_COUNT } site;

typedef struct projection {
    const char *module; /* in a layer of the base, or NULL if it has none */
    int64_t inputs;
    int64_t outputs;
    int64_t module_outputs; /* more, where two sites are rows of one module */
    int64_t first_row;
} projection;

/* Starts from zeroes. */
typedef struct base_model {
    char folder[PATH_MAX];
    json_object *config;
    store weights;
    element type;
    int64_t vocabulary;
    int64_t hidden;
    int64_t layers;
    int64_t head_size;
    int64_t experts;
    int64_t expert_width;
    int64_t mlp_width; /* 0 if there are only experts */
    bool rotary;
    projection sites[SITE_COUNT];
} base_model;

/* `model` is a folder or a hub name. */
fr_status base_open(base_model *self, const char *model, fr_error *error);
void base_close(base_model *self);

#endif
