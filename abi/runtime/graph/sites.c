/* Sites: the places of a fused graph where a row's adapter can add a delta. Every product has one,
 * so an adapter that is loaded later changes no operation. */
#include "graph/graph.h"

#include <ferrule/kit/error.h>
#include <stdlib.h>

void graph_number_sites(graph *g) {
    g->site_count = 1;
    for (node_id id = 1; id < g->logits; id++) {
        node *n = graph_node(g, id);
        const fusion *fused = n->fusion ? &g->fusions.items[n->fusion - 1] : NULL;
        for (int32_t s = 0; fused && s < fused->segment_count; s++) {
            graph_node(g, fused->segments[s].linear)->linear.site = g->site_count++;
        }
        if (n->crossing == CROSSING_DELTA) {
            n->cross_site = g->site_count++;
        }
    }
}

/* The adapter's own matrix of a weight. Its data is NULL until it is on the device. */
typedef struct factor {
    const char *data;
    const bool *zero_rows;
} factor;

static factor factor_of(const tensor *weight, int32_t adapter, int32_t first_row) {
    size_t index = weight->stacked ? (size_t)adapter - 1 : 0;
    size_t row = index * (size_t)weight->rows + (size_t)first_row;
    return (factor){tensor_row_data(weight, row), weight->zero_rows + row};
}

static bool are_zero(factor of, int32_t first_row, int32_t rows) {
    return !memchr(of.zero_rows + first_row, false, (size_t)rows);
}

/* A checkpoint pads with zeroes the ranks, and the sites, that an adapter does not use. */
static frk_delta bind(const tensor_table *table, const delta *given, int32_t first_output,
                      int32_t outputs) {
    const tensor *down = &table->tensors.items[given->down];
    const tensor *up = &table->tensors.items[given->up];
    factor downs = factor_of(down, given->adapter, 0);
    factor ups = factor_of(up, given->adapter, first_output);
    int32_t rank = !ups.data || are_zero(ups, 0, outputs) ? 0 : given->rank;
    while (rank > 0 && are_zero(downs, rank - 1, 1)) {
        rank--;
    }
    return rank == 0 ? (frk_delta){0} : (frk_delta){downs.data, ups.data, rank,        up->columns,
                                                    down->type, up->type, given->scale};
}

static fr_status refuse(const tensor_table *table, const delta *given, const char *reason,
                        fr_error *error) {
    return FR_FAIL(error, FR_UNSUPPORTED, "%s cannot be applied: %s",
                   table->tensors.items[given->down].name, reason);
}

static const char *const twice = "the adapter has another delta for the same product";

/* `by_site` is indexed by a transform's site, and so reaches below zero. */
static fr_status index_deltas(const graph *g, const tensor_table *table, const delta_list *deltas,
                              int32_t adapter, const delta **by_site, fr_error *error) {
    for (size_t i = 0; i < deltas->count; i++) {
        const delta *each = &deltas->items[i];
        if (each->adapter != adapter) {
            continue;
        }
        const node *n = graph_node(g, abs(each->site));
        if (by_site[each->site]) {
            return refuse(table, each, twice, error);
        }
        if (n->kind == NODE_SLICE && n->demand != DEMAND_NONE) {
            return refuse(table, each,
                          "it is for a slice of a product that is also used, or tapped, whole",
                          error);
        }
        by_site[each->site] = each;
    }
    return FR_OK;
}

/* The delta may be for the product itself, or for one that it was split from. */
static fr_status bind_product(const graph *g, const tensor_table *table, const delta **by_site,
                              node_id id, frk_delta *site, fr_error *error) {
    const node *n = graph_node(g, id);
    bool found = false;
    for (node_id whole = id; whole; whole = graph_node(g, whole)->linear.whole) {
        if (!by_site[whole]) {
            continue;
        }
        if (found) {
            return refuse(table, by_site[whole], twice, error);
        }
        found = true;
        *site = bind(table, by_site[whole],
                     n->linear.first_row - graph_node(g, whole)->linear.first_row, n->width);
    }
    return FR_OK;
}

fr_status graph_bind_deltas(const graph *g, const tensor_table *table, const delta_list *deltas,
                            int32_t adapter, frk_delta *sites, fr_error *error) {
    const delta **room = calloc(2 * (size_t)g->logits, sizeof(const delta *));
    if (!room) {
        return FR_FAIL_MEMORY(error);
    }
    const delta **by_site = room + g->logits;
    memset(sites, 0, (size_t)g->site_count * sizeof *sites);
    fr_status status = index_deltas(g, table, deltas, adapter, by_site, error);
    for (node_id id = 1; id < g->logits && status == FR_OK; id++) {
        const node *n = graph_node(g, id);
        if (n->kind == NODE_LINEAR && n->linear.site) {
            status = bind_product(g, table, by_site, id, &sites[n->linear.site], error);
        }
        if (by_site[-id]) {
            sites[n->cross_site] = bind(table, by_site[-id], 0, n->width);
        }
    }
    free((void *)room);
    return status;
}
