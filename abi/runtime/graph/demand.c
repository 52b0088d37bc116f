/* Rows on demand: a node runs on the rows that something downstream needs, and no others. */
#include "graph/graph.h"

#include <ferrule/kit/error.h>

static void need(graph *g, node_id id, demand rows) {
    node *n = graph_node(g, id);
    n->uses++;
    if (rows > n->demand) {
        n->demand = rows;
    }
}

fr_status graph_find_demand(graph *g, fr_error *error) {
    need(g, g->logits, DEMAND_OUTPUT_ROWS);
    for (size_t i = 0; i < g->taps.count; i++) {
        need(g, g->taps.items[i].value, DEMAND_ALL_ROWS);
    }
    if (g->draft.first_node) {
        need(g, g->draft.first_state, DEMAND_ALL_ROWS);
        need(g, g->draft.next_state, DEMAND_OUTPUT_ROWS);
        need(g, g->draft.logits, DEMAND_OUTPUT_ROWS);
    }
    for (node_id id = (node_id)g->nodes.count - 1; id > 0; id--) {
        node *n = graph_node(g, id);
        if (n->demand == DEMAND_NONE) {
            continue;
        }
        n->uses += n->crossing != CROSSING_NONE; /* so that no fusion does without its value */
        if (n->kind == NODE_STORE || n->kind == NODE_LATENT_STORE || n->state.floats) {
            n->demand = DEMAND_ALL_ROWS; /* later tokens read what it writes */
        }
        if (n->kind == NODE_BIDIRECTIONAL) {
            n->demand = DEMAND_ALL_ROWS;
        }
        if (n->kind == NODE_POOL && n->demand == DEMAND_ALL_ROWS) {
            return FR_FAIL(error, FR_PLUGIN_ERROR,
                           "a pooled value is pooled again, or attended to");
        }
        for (int32_t i = 0; i < n->input_count; i++) {
            need(g, n->inputs[i], n->kind == NODE_POOL ? DEMAND_ALL_ROWS : n->demand);
        }
    }
    return FR_OK;
}

const char *graph_missing_layer(const graph *g, bool on_cuda) {
    for (size_t i = 0; i < g->nodes.count; i++) {
        const node *n = &g->nodes.items[i];
        if (n->kind == NODE_CALL && n->demand != DEMAND_NONE &&
            !(on_cuda ? n->call.layer->layer.cuda : n->call.layer->layer.cpu)) {
            return n->call.layer->name;
        }
    }
    return NULL;
}
