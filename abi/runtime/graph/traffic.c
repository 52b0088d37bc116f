/* How many bytes of weights a step reads. */
#include "graph/graph.h"

/* Rows of a matrix that two segments share count once. */
static size_t fusion_bytes(const graph *g, const fusion *fused) {
    size_t bytes = 0;
    for (int32_t s = 0; s < fused->segment_count; s++) {
        const node *product = graph_node(g, fused->segments[s].linear);
        bool repeated = false;
        for (int32_t earlier = 0; earlier < s; earlier++) {
            const node *other = graph_node(g, fused->segments[earlier].linear);
            repeated |= other->linear.matrix == product->linear.matrix &&
                        other->linear.first_row == product->linear.first_row;
        }
        if (!repeated) {
            bytes += (size_t)product->width *
                     tensor_nominal_row_bytes(graph_tensor(g, product->linear.matrix));
        }
    }
    return bytes;
}

static size_t matrix_bytes(const graph *g, node_id stack) {
    return stack ? (size_t)graph_tensor(g, stack)->rows *
                       tensor_nominal_row_bytes(graph_tensor(g, stack))
                 : 0;
}

weight_traffic graph_traffic(const graph *g, bool of_drafter) {
    weight_traffic traffic = {0};
    for (node_id id = 1; (size_t)id < g->nodes.count; id++) {
        const node *n = graph_node(g, id);
        if (graph_is_drafting(g, id) != of_drafter) {
            continue;
        }
        if (n->fusion) {
            traffic.shared += fusion_bytes(g, &g->fusions.items[n->fusion - 1]);
        } else if (n->kind == NODE_LATENT_ATTENTION && n->demand != DEMAND_NONE) {
            traffic.shared += matrix_bytes(g, n->latent.desc.expansion.id);
        } else if (n->kind == NODE_EXPERTS && n->demand != DEMAND_NONE && !n->absorbed) {
            size_t one = matrix_bytes(g, n->experts.up) + matrix_bytes(g, n->experts.down) +
                         (n->experts.joined ? 0 : matrix_bytes(g, n->experts.gate));
            traffic.experts += one * (size_t)graph_tensor(g, n->experts.down)->stacked;
            traffic.experts_of_row += one * (size_t)(graph_node(g, n->inputs[1])->width / 2);
        }
    }
    return traffic;
}
