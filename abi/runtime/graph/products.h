/* The products of a model's graph, by each name that an adapter may know them by. */
#ifndef FERRULE_GRAPH_PRODUCTS_H
#define FERRULE_GRAPH_PRODUCTS_H

#include "graph/graph.h"

typedef struct product_list {
    ARRAY(fr_product) products; /* a site is its node */
    ARRAY(char *) ignored;      /* ends with NULL */
} product_list;

/* False if memory ran out. Either way, product_list_free releases it. */
bool product_list_make(product_list *list, const graph *model);
void product_list_free(product_list *list);

/* The matrix of a product, or of a slice of one; NULL for any other node. */
const tensor *product_matrix(const graph *model, node_id id);

#endif
