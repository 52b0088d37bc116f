/* Serving a graph transform, behind ext/transform.h. It adds no nodes: it marks them, and records
 * deltas for sites.c. A product's site is its node, and a crossing's is minus its node. */
#include "graph/builder.h"
#include "graph/products.h"

#include <ferrule/kit/error.h>
#include <stdlib.h>

_Static_assert(FR_MAX_RANK == FRK_MAX_RANK, "the kernels take every rank that a plugin may give");

static int32_t add_adapter(fr_graph *handle, const char *name, int32_t control_token) {
    graph *g = graph_of(handle);
    if (!name || !*name || g->sealed || g->attaching) {
        builder_fail(g, FR_PLUGIN_ERROR, "fr_declare_adapter takes a name, during the build");
        return 0;
    }
    for (size_t i = 0; i < g->adapters.count; i++) {
        if (strcmp(g->adapters.items[i].name, name) == 0) {
            builder_fail(g, FR_BAD_FILE, "two adapters are named %s", name);
        }
    }
    declared_adapter added = {strdup(name), control_token};
    if (!added.name || !ARRAY_PUSH(&g->adapters, added)) {
        free(added.name);
        builder_fail_memory(g);
    }
    return (int32_t)g->adapters.count;
}

static void request_transform(fr_graph *handle, const char *name) {
    graph *g = graph_of(handle);
    const fr_transform_hook *hook = name ? runtime_find_transform(g->runtime, name) : NULL;
    if (g->sealed || g->attaching) {
        builder_fail(g, FR_PLUGIN_ERROR, "a hook cannot ask for a transform");
    } else if (!hook) {
        builder_fail(g, FR_UNSUPPORTED, "the model needs the transform %s, which no plugin has",
                     name ? name : "(null)");
    } else if (!ARRAY_PUSH(&g->transforms, hook)) {
        builder_fail_memory(g);
    }
}

void add_adapter_slots(fr_graph_api *api) {
    api->declare_adapter = add_adapter;
    api->request_transform = request_transform;
}

static bool find_site_shape(const graph *model, int32_t site, int32_t *inputs, int32_t *outputs) {
    const tensor *matrix = product_matrix(model, site);
    bool crossed =
        site < 0 && site > -model->logits && graph_node(model, -site)->crossing == CROSSING_DELTA;
    if (!matrix && !crossed) {
        return false;
    }
    *outputs = graph_node(model, abs(site))->width;
    *inputs = matrix ? matrix->columns : *outputs;
    return true;
}

static const tensor *factor_of(graph *g, fr_value value, int32_t adapter) {
    bool known = value.id > 0 && (size_t)value.id < g->nodes.count &&
                 graph_node(g, value.id)->kind == NODE_TENSOR;
    tensor *factor = known ? graph_tensor(g, value.id) : NULL;
    if (!factor || !factor->rows || factor->transposed ||
        (factor->stacked && adapter > factor->stacked)) {
        builder_fail(
            g, FR_PLUGIN_ERROR,
            "a delta takes weights from fr_matrix, or from an fr_stack with its adapter's");
        return NULL;
    }
    if (!factor->zero_rows && !(factor->zero_rows = calloc(tensor_rows(factor), sizeof(bool)))) {
        builder_fail_memory(g);
        return NULL;
    }
    return factor;
}

static void attach(fr_graph *handle, const fr_delta *theirs) {
    graph *g = graph_of(handle);
    fr_delta given;
    if (!builder_import(g, &given, sizeof given, theirs, "fr_delta")) {
        return;
    }
    int32_t inputs;
    int32_t outputs;
    if (!find_site_shape(g->adapted ? g->adapted : g, given.site, &inputs, &outputs) ||
        given.adapter < 1 || (size_t)given.adapter > (g->adapted ? 1 : g->adapters.count)) {
        builder_fail(g, FR_PLUGIN_ERROR, "there is no site %d, or no adapter %d", given.site,
                     given.adapter);
        return;
    }
    const tensor *down = factor_of(g, given.down, given.adapter);
    const tensor *up = factor_of(g, given.up, given.adapter);
    if (!down || !up) {
        return;
    }
    if (down->columns != inputs || up->rows != outputs || up->columns != down->rows ||
        given.rank < 1 || given.rank > down->rows) {
        builder_fail(g, FR_PLUGIN_ERROR,
                     "%s and %s make no delta of rank %d from %d to %d elements", down->name,
                     up->name, given.rank, inputs, outputs);
    } else if (given.rank > FR_MAX_RANK || !isfinite(given.scale)) {
        builder_fail(g, FR_UNSUPPORTED,
                     "%s has rank %d and scale %g; a rank is at most %d, and a scale finite",
                     down->name, given.rank, (double)given.scale, FR_MAX_RANK);
    } else if (!ARRAY_PUSH(&g->deltas,
                           (delta){given.site, given.adapter, graph_node(g, given.down.id)->tensor,
                                   graph_node(g, given.up.id)->tensor, given.rank, given.scale})) {
        builder_fail_memory(g);
    }
}

static void set_invocation(fr_graph *handle, const int32_t *tokens, int32_t count) {
    graph *g = graph_of(handle);
    if (!g->adapted || !tokens || count < 1) {
        builder_fail(g, FR_PLUGIN_ERROR, "set_invocation takes tokens, in a transform's load");
        return;
    }
    int32_t vocabulary = g->adapted->vocabulary;
    for (int32_t i = 0; i < count; i++) {
        if (tokens[i] < 0 || tokens[i] >= vocabulary) {
            builder_fail(g, FR_BAD_FILE,
                         "the invocation has token id %d, but the vocabulary has %d", tokens[i],
                         vocabulary);
        }
    }
    g->invocation.count = 0;
    if (!ARRAY_APPEND(&g->invocation, tokens, (size_t)count)) {
        builder_fail_memory(g);
    }
}

static void add_stream(fr_graph *handle) {
    graph *g = graph_of(handle);
    if (g->adapted) {
        builder_fail(g, FR_PLUGIN_ERROR, "an adapter that is loaded later cannot add a stream");
    }
    g->has_shadows = true;
}

static void mark(graph *g, fr_value value, crossing how) {
    if (!builder_operand(g, value, "a transform's share or cross")) {
        return;
    }
    node *n = graph_node(g, value.id);
    if (!g->has_shadows || n->kind == NODE_TENSOR || n->kind == NODE_SLICE ||
        n->kind == NODE_DENSE || n->crossing) {
        builder_fail(g, FR_PLUGIN_ERROR,
                     "share and cross follow add_stream, and take a layer's result, once");
    }
    n->crossing = how;
}

static void share(fr_graph *handle, fr_value value) {
    mark(graph_of(handle), value, CROSSING_COPY);
}

static int32_t cross(fr_graph *handle, fr_value value) {
    mark(graph_of(handle), value, CROSSING_DELTA);
    return -value.id;
}

static void call_transform(graph *g, void (*function)(fr_graph *, const fr_transform_target *),
                           fr_transform_target target) {
    product_list list;
    if (!product_list_make(&list, g->adapted ? g->adapted : g)) {
        builder_fail_memory(g);
    }
    target.struct_size = sizeof target;
    target.product_count = (int32_t)list.products.count;
    target.products = list.products.items;
    target.ignored = (const char *const *)list.ignored.items;
    target.attach = attach;
    target.set_invocation = set_invocation;
    target.add_stream = add_stream;
    target.share = share;
    target.cross = cross;
    if (builder_ok(g)) {
        g->sealed = false;
        g->attaching = g->weights_only = true;
        function(&g->handle, &target);
        g->sealed = true;
        g->weights_only = false;
    }
    if (g->scope_lengths.count > 0) {
        builder_fail(g, FR_PLUGIN_ERROR, "fr_enter has no matching fr_leave");
    }
    product_list_free(&list);
}

static void list_routings(graph *g, value_list *routings) {
    bool listed = true;
    for (size_t id = 1; id < g->nodes.count; id++) {
        const node *n = &g->nodes.items[id];
        bool is_new = n->kind == NODE_EXPERTS && graph_node(g, n->inputs[1])->kind != NODE_TENSOR;
        for (size_t i = 0; is_new && i < routings->count; i++) {
            is_new = routings->items[i].id != n->inputs[1];
        }
        listed &= !is_new || ARRAY_PUSH(routings, (fr_value){n->inputs[1]});
    }
    if (!listed || !ARRAY_PUSH(routings, (fr_value){0})) {
        builder_fail_memory(g);
    }
}

fr_status graph_apply_transforms(graph *g, const hook_set *hooks, fr_error *error) {
    if (g->transforms.count == 0) {
        return FR_OK;
    }
    value_list inputs = builder_layer_inputs(g, hooks);
    value_list routings = {0};
    list_routings(g, &routings);
    fr_transform_target target = {.adapter_count = (int32_t)g->adapters.count,
                                  .layer_count = inputs.count ? (int32_t)inputs.count - 1 : 0,
                                  .layer_inputs = inputs.items,
                                  .routings = routings.items};
    for (size_t i = 0; i < g->transforms.count; i++) {
        call_transform(g, g->transforms.items[i]->apply, target);
    }
    free(inputs.items);
    free(routings.items);
    return graph_status(g, error);
}

fr_status graph_describe_adapter(graph *g, const fr_transform_hook *hook, fr_error *error) {
    FR_TRY(builder_start(g, error));
    call_transform(g, hook->load, (fr_transform_target){.adapter_count = 1});
    return graph_status(g, error);
}
