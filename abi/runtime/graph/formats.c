/* Which matrices are held packed: those that are stored so, and those that the host has quantised.
 */
#include "graph/graph.h"

#include <ferrule/kit/error.h>
#include <stdlib.h>

static void set_quantisable(graph *g, node_id matrix, bool may) {
    if (matrix) {
        graph_tensor(g, matrix)->is_quantisable = may;
    }
}

/* The product that a value comes from, through steps that take one value. */
static node_id matrix_behind(const graph *g, node_id id) {
    const node *n = graph_node(g, id);
    while (n->kind != NODE_LINEAR && n->input_count == 1) {
        n = graph_node(g, n->inputs[0]);
    }
    return n->kind == NODE_LINEAR ? n->linear.matrix : 0;
}

void graph_mark_quantisable(graph *g) {
    for (node_id id = 1; (size_t)id < g->nodes.count; id++) {
        const node *n = graph_node(g, id);
        if (n->kind == NODE_LINEAR) {
            set_quantisable(g, n->linear.matrix, true);
        } else if (n->kind == NODE_EXPERTS) {
            set_quantisable(g, n->experts.gate, true);
            set_quantisable(g, n->experts.up, true);
            set_quantisable(g, n->experts.down, true);
        }
    }
    for (node_id id = 1; (size_t)id < g->nodes.count; id++) {
        const node *n = graph_node(g, id);
        if (n->kind == NODE_EMBED) {
            set_quantisable(g, n->embed.table, false);
        } else if (n->kind == NODE_ROUTE) {
            set_quantisable(g, matrix_behind(g, n->inputs[0]), false);
        }
    }
    const node *head = graph_head(g);
    set_quantisable(g, head ? head->linear.matrix : 0, false);
}

static fr_status quantise(graph *g, frk_format format, name_list *left_plain, fr_error *error) {
    tensor_table *table = g->table;
    bool is_packed_already = false;
    for (size_t i = 0; i < table->tensors.count; i++) {
        const tensor *each = &table->tensors.items[i];
        if (each->is_quantisable && frk_is_packed(each->type)) {
            is_packed_already = true;
            if (each->type != format && !(frk_is_fp8(each->type) && frk_is_fp8(format))) {
                return FR_FAIL(error, FR_INVALID_ARGUMENT,
                               "the option quantize asks for %s, but %s is already %s",
                               format_name(format), each->name, format_name(each->type));
            }
        }
    }
    /* What such a checkpoint leaves plain, it leaves so on purpose. */
    bool took_effect = is_packed_already;
    for (size_t i = 0; i < table->tensors.count && !is_packed_already; i++) {
        tensor *each = &table->tensors.items[i];
        if (!each->is_quantisable || !tensor_may_be_packed(each)) {
            continue;
        }
        if (each->columns % frk_packing_of(format).block_columns == 0) {
            each->type = format;
            took_effect = true;
        } else {
            name_list_add(left_plain, each->name);
        }
    }
    return took_effect ? FR_OK
                       : FR_FAIL(error, FR_UNSUPPORTED,
                                 "the option quantize asks for %s, but no matrix of this model has "
                                 "a multiple of %d columns",
                                 format_name(format), frk_packing_of(format).block_columns);
}

/* Latent attention multiplies by its expansion from both sides, so it takes a plain copy. */
static fr_status expand(graph *g, node_id matrix, fr_error *error) {
    tensor *packed = &g->table->tensors.items[graph_node(g, matrix)->tensor];
    packed->is_expanded = true;
    tensor copy = {strdup(packed->name),
                   TENSOR_DERIVED,
                   packed->rows,
                   packed->columns,
                   .expands = graph_node(g, matrix)->tensor + 1,
                   .stored_type = packed->type};
    if (!copy.name || !ARRAY_PUSH(&g->table->tensors, copy)) {
        free(copy.name);
        return FR_FAIL_MEMORY(error);
    }
    graph_node(g, matrix)->tensor = g->table->tensors.count - 1;
    return FR_OK;
}

fr_status graph_choose_formats(graph *g, frk_format wanted, name_list *left_plain,
                               fr_error *error) {
    FR_TRY(wanted ? quantise(g, wanted, left_plain, error) : FR_OK);
    for (node_id id = 1; (size_t)id < g->nodes.count; id++) {
        const node *n = graph_node(g, id);
        node_id matrix = n->kind == NODE_LATENT_ATTENTION ? n->latent.desc.expansion.id : 0;
        if (matrix && frk_is_packed(graph_tensor(g, matrix)->type)) {
            FR_TRY(expand(g, matrix, error));
        }
    }
    return FR_OK;
}
