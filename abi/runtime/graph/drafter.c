/* Adding a drafter to a model's graph, behind ext/drafter.h. Its nodes follow the model's. */
#include "graph/builder.h"

#include <stdlib.h>

/* What the builder shows a plugin of its own checkpoint. */
typedef struct plugin_context {
    json_object *config;
    char section[FR_MAX_NAME];
    size_t refused_tokens;
} plugin_context;

static plugin_context switch_context(graph *g, plugin_context next) {
    plugin_context previous = {g->config, "", g->refused_tokens.count};
    memcpy(previous.section, g->config_section, FR_MAX_NAME);
    memcpy(g->config_section, next.section, FR_MAX_NAME);
    g->config = next.config;
    g->refused_tokens.count = next.refused_tokens;
    return previous;
}

bool graph_drafter_recognises(graph *g, const fr_drafter_hook *hook, json_object *config) {
    plugin_context of_model = switch_context(g, (plugin_context){config});
    bool recognised = hook->recognises(&g->handle) && builder_ok(g);
    g->fault = (fr_error){0}; /* another's config may be anything */
    switch_context(g, of_model);
    return recognised;
}

/* The one weight from whose rows, by token, this value is computed. */
static fr_value find_embedding(graph *g, node_id value) {
    bool *feeds = calloc((size_t)value + 1, sizeof *feeds);
    if (!feeds) {
        return builder_fail_memory(g);
    }
    node_id table = 0;
    int32_t tables = 0;
    feeds[value] = true;
    for (node_id id = value; id > 0; id--) {
        const node *n = graph_node(g, id);
        for (int32_t i = 0; feeds[id] && i < n->input_count; i++) {
            feeds[n->inputs[i]] = true;
        }
        if (feeds[id] && n->kind == NODE_EMBED && !n->embed.by_position &&
            n->embed.table != table && graph_tensor(g, n->embed.table)->kind == TENSOR_WEIGHT) {
            table = n->embed.table;
            tables++;
        }
    }
    free(feeds);
    return (fr_value){tables == 1 ? table : 0};
}

static void find_head(const graph *g, fr_draft_target *target) {
    const node *n = graph_head(g);
    if (n && !n->linear.bias) {
        target->head.id = n->linear.matrix;
        target->head_input.id = n->inputs[0];
    }
}

static fr_value begin(fr_graph *handle, fr_value from_model) {
    graph *g = graph_of(handle);
    if (g->draft.first_node) {
        return builder_fail(g, FR_PLUGIN_ERROR, "a drafter can begin only once");
    }
    g->draft.first_state = builder_dense(g, from_model).id;
    fr_value state = builder_add(g, (node){NODE_STATE, builder_operand(g, from_model, "begin")});
    g->draft.first_node = state.id;
    return state;
}

static void check_network_nodes(graph *g, int32_t vocabulary) {
    for (size_t id = (size_t)g->draft.first_node; id < g->nodes.count; id++) {
        const node *n = &g->nodes.items[id];
        for (int32_t i = 0; i < n->input_count; i++) {
            if (!graph_is_drafting(g, n->inputs[i]) &&
                graph_node(g, n->inputs[i])->kind != NODE_TENSOR) {
                builder_fail(g, FR_PLUGIN_ERROR, "the drafter's pass uses a value of the model's");
            }
        }
        if (n->kind == NODE_EMBED && graph_tensor(g, n->embed.table)->rows <
                                         (n->embed.by_position ? g->context : vocabulary)) {
            builder_fail(g, FR_BAD_FILE, "the table %s has too few rows",
                         graph_tensor(g, n->embed.table)->name);
        }
    }
}

static void finish_network(graph *g, const fr_drafter *made, int32_t vocabulary) {
    draft_nodes *draft = &g->draft;
    draft->logits = builder_dense(g, made->logits).id;
    draft->next_state = builder_dense(g, made->next_state).id;
    tensor *offsets = made->token_offsets.id
                          ? builder_tensor(g, made->token_offsets, false, "token_offsets")
                          : NULL;
    if (!builder_ok(g)) {
        return;
    }
    int32_t width = graph_node(g, draft->logits)->width;
    if (graph_node(g, draft->next_state)->width != graph_node(g, draft->first_state)->width) {
        builder_fail(
            g, FR_INVALID_ARGUMENT, "the drafter's state has width %d, but the model gives it %d",
            graph_node(g, draft->next_state)->width, graph_node(g, draft->first_state)->width);
    } else if (width > vocabulary ||
               (offsets && (offsets->columns != width || offsets->kind != TENSOR_WEIGHT))) {
        builder_fail(g, FR_PLUGIN_ERROR,
                     "the drafter has %d logits, which the vocabulary must hold, and "
                     "token_offsets, a weight, must match",
                     width);
    } else if (offsets) {
        offsets->offsets_within = vocabulary;
        draft->token_offsets = made->token_offsets.id;
    }
    check_network_nodes(g, vocabulary);
}

static void finish(graph *g, fr_drafter *made, int32_t vocabulary) {
    made->summary[sizeof made->summary - 1] = '\0';
    if (made->drafts < 1 || made->drafts > FR_MAX_DRAFTS ||
        !made->propose == !g->draft.first_node) {
        builder_fail(g, FR_PLUGIN_ERROR,
                     "a drafter sets 1 to %d drafts, and either begins a network or sets propose",
                     FR_MAX_DRAFTS);
    } else if (!made->propose) {
        finish_network(g, made, vocabulary);
    }
}

fr_status graph_attach_drafter(graph *g, const hook_set *hooks, const fr_drafter_hook *hook,
                               json_object *config, fr_drafter *made, fr_error *error) {
    fr_draft_target target = {FR_SIZED(fr_draft_target), g->vocabulary, .begin = begin};
    value_list inputs = builder_layer_inputs(g, hooks);
    if (inputs.count > 0) {
        target.layer_inputs = inputs.items;
        target.layer_count = (int32_t)inputs.count - 1;
        target.embedding = find_embedding(g, inputs.items[0].id);
    }
    find_head(g, &target);

    plugin_context of_model = switch_context(g, (plugin_context){config});
    made->struct_size = sizeof *made;
    g->sealed = false;
    g->attaching = true;
    fr_enter(&g->handle, DRAFTER_SCOPE);
    hook->build(&g->handle, &target, made);
    fr_leave(&g->handle);
    finish(g, made, target.vocabulary);
    g->sealed = true;
    switch_context(g, of_model);
    free(inputs.items);
    return graph_status(g, error);
}
