/* Recurrent groups: each block holds one sequence's state, for all the layers of its group. */
#include "graph/graph.h"

#include <ferrule/kit/error.h>

enum { STATE_ALIGNMENT = 64, SNAPSHOT_SPACING = 32 };

static bool has_room(const cache_group *group, int32_t most_layers, int32_t floats) {
    return group->layer_count != most_layers &&
           floats <= MAX_STATE_FLOATS - group->shape.state_floats;
}

fr_status graph_assign_states(graph *g, int32_t layers_per_group, fr_error *error) {
    for (node_id id = 1; (size_t)id < g->nodes.count; id++) {
        node *n = graph_node(g, id);
        if (n->demand == DEMAND_NONE || !n->state.floats) {
            continue;
        }
        if (g->has_shadows || graph_is_drafting(g, id)) {
            return FR_FAIL(error, FR_UNSUPPORTED, "%s has recurrent state, which %s cannot have",
                           n->scope, g->has_shadows ? "a model with two streams" : "a drafter");
        }
        int32_t floats = (int32_t)frk_round_up((size_t)n->state.floats, STATE_ALIGNMENT);
        if (g->groups.count == 0 ||
            !has_room(&g->groups.items[g->groups.count - 1], layers_per_group, floats)) {
            if (!ARRAY_RESERVE(&g->groups, 1)) {
                return FR_FAIL_MEMORY(error);
            }
            g->groups.items[g->groups.count++] = (cache_group){
                "", 0, {.block_size = SNAPSHOT_SPACING, .type = FR_FLOAT32}, FR_CAPTURE_ALWAYS};
        }
        n->state.group = (int32_t)g->groups.count - 1;
        cache_group *group = &g->groups.items[n->state.group];
        n->state.offset = group->shape.state_floats;
        group->shape.state_floats += floats;
        group->layer_count++;
    }
    return FR_OK;
}

size_t cache_group_state_bytes(const cache_group *group) {
    return (size_t)group->shape.state_floats * sizeof(float);
}
