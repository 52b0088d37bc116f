/* What Granite Switch adds to a Granite decoder: adapters, and the tokens that choose them. */
#ifndef FERRULE_GRANITE_SWITCH_H
#define FERRULE_GRANITE_SWITCH_H

#include <ferrule/ext/routing.h>
#include <stdbool.h>

#define SWITCH_MODEL_TYPE "granite_switch"

/* Checks the format and declares the adapters. Returns the number of decoder layers. */
int32_t switch_declare(fr_graph *g);

/* fr_linear, for a module whose weight moves to "base_layer" if adapters target its group. */
fr_value switch_linear(fr_graph *g, fr_value x, const char *name, const char *group,
                       int64_t outputs, bool biased);

void switch_router(fr_graph *g, fr_token_router *router);

#endif
