/* Calling a plugin's layer through libffi, with the arguments that its signature lists. */
#ifndef FERRULE_GRAPH_LAYER_CALL_H
#define FERRULE_GRAPH_LAYER_CALL_H

#include "graph/graph.h"

typedef struct layer_call layer_call;

/* `inputs` has a view for each of the node's. The node must outlive the call; free() releases it.
 * The layer has a function for the device. */
fr_status layer_call_create(const node *n, bool on_cuda, const frk_view *inputs, frk_view output,
                            layer_call **call, fr_error *error);

fr_status layer_call_run(void *call, const frk_call_site *site, fr_error *error);

#endif
