/* The builder's faults, scopes and names, and running a plugin's build function. */
#include "graph/builder.h"

#include <ferrule/kit/error.h>
#include <inttypes.h>
#include <stdlib.h>

enum { MAX_NODES = 200000 };

fr_value builder_fail(graph *g, fr_status status, const char *format, ...) {
    if (builder_ok(g)) {
        char message[sizeof g->fault.message];
        FR_FORMAT_ARGUMENTS(message, format);
        fr_error_format(&g->fault, status, "%s%s%s%s", message, g->scope[0] ? " (in " : "",
                        g->scope, g->scope[0] ? ")" : "");
    }
    return (fr_value){0};
}

fr_value builder_fail_memory(graph *g) {
    return builder_fail(g, FR_OUT_OF_MEMORY, "out of host memory");
}

fr_status graph_status(const graph *g, fr_error *error) {
    if (error && !builder_ok(g)) {
        *error = g->fault;
    }
    return g->fault.status;
}

fr_value builder_add(graph *g, node added) {
    if (g->sealed) {
        builder_fail(g, FR_PLUGIN_ERROR, "a hook cannot add to the graph");
    } else if (g->weights_only && added.kind != NODE_TENSOR) {
        builder_fail(g, FR_PLUGIN_ERROR, "a transform cannot add layers");
    } else if (g->nodes.count >= MAX_NODES) {
        builder_fail(g, FR_UNSUPPORTED, "the graph has more than %d nodes", MAX_NODES);
    }
    if (!builder_ok(g)) {
        return (fr_value){0};
    }
    added.scope = strdup(g->scope);
    if (!added.scope || !ARRAY_PUSH(&g->nodes, added)) {
        free(added.scope);
        return builder_fail_memory(g);
    }
    return (fr_value){(int32_t)g->nodes.count - 1};
}

static const node *known_node(const graph *g, fr_value value) {
    return value.id > 0 && (size_t)value.id < g->nodes.count ? graph_node(g, value.id) : NULL;
}

int32_t builder_operand(graph *g, fr_value value, const char *layer) {
    const node *n = known_node(g, value);
    if (!n || n->kind == NODE_STORE || n->kind == NODE_LATENT_STORE || n->kind == NODE_SCRATCH) {
        builder_fail(g, FR_PLUGIN_ERROR, "%s was given no value", layer);
    } else if (n->kind == NODE_TENSOR && graph_tensor(g, value.id)->rows) {
        builder_fail(g, FR_PLUGIN_ERROR, "%s was given the matrix %s as a value", layer,
                     graph_tensor(g, value.id)->name);
    }
    return n && builder_ok(g) ? n->width : 0;
}

tensor *builder_tensor(graph *g, fr_value value, bool matrix, const char *role) {
    const node *n = known_node(g, value);
    if (!n || n->kind != NODE_TENSOR || (graph_tensor(g, value.id)->rows > 0) != matrix ||
        graph_tensor(g, value.id)->stacked) {
        builder_fail(g, FR_PLUGIN_ERROR, "%s must come from %s", role,
                     matrix ? "fr_matrix" : "fr_vector or fr_constant");
    }
    return builder_ok(g) ? graph_tensor(g, value.id) : NULL;
}

tensor *builder_vector(graph *g, fr_value value, int32_t size, const char *role) {
    tensor *vector = builder_tensor(g, value, false, role);
    if (vector && vector->columns != size) {
        builder_fail(g, FR_PLUGIN_ERROR, "%s has %d elements, where %d are needed", role,
                     vector->columns, size);
    }
    return builder_ok(g) ? vector : NULL;
}

tensor *builder_stack(graph *g, fr_value value, const char *role) {
    const node *n = known_node(g, value);
    if (!n || n->kind != NODE_TENSOR || !graph_tensor(g, value.id)->stacked) {
        builder_fail(g, FR_PLUGIN_ERROR, "%s must come from fr_stack", role);
    }
    return builder_ok(g) ? graph_tensor(g, value.id) : NULL;
}

fr_value builder_dense(graph *g, fr_value value) {
    return builder_add(g,
                       (node){NODE_DENSE, builder_operand(g, value, "an output"), 1, {value.id}});
}

bool builder_full_name(graph *g, const char *name, char full[FR_MAX_NAME]) {
    if (!name || !*name) {
        builder_fail(g, FR_PLUGIN_ERROR, "a name is empty");
    } else if (snprintf(full, FR_MAX_NAME, "%s%s%s", g->scope, g->scope[0] ? "." : "", name) >=
               FR_MAX_NAME) {
        builder_fail(g, FR_PLUGIN_ERROR, "the name %s is longer than %d bytes", full,
                     FR_MAX_NAME - 1);
    }
    return builder_ok(g);
}

void builder_remember(graph *g, json_object *map, const char *full_name, fr_value value) {
    json_object *id = json_object_new_int(value.id);
    if (!id || !json_insert(map, full_name, id)) {
        json_object_put(id);
        builder_fail_memory(g);
    }
}

fr_value builder_recall(json_object *map, const char *full_name) {
    return (fr_value){json_object_get_int(json_object_object_get(map, full_name))};
}

fr_value builder_name_after_scope(graph *g, fr_value value) {
    if (builder_ok(g) && g->scope[0] && !builder_recall(g->values_by_name, g->scope).id) {
        builder_remember(g, g->values_by_name, g->scope, value);
    }
    return value;
}

static void refuse(fr_graph *handle, fr_status status, const char *message) {
    builder_fail(graph_of(handle), status == FR_OK ? FR_PLUGIN_ERROR : status, "%s",
                 message ? message : "the plugin refused the model");
}

static void warn(fr_graph *handle, const char *message) {
    graph *g = graph_of(handle);
    char *copy = strdup(message ? message : "");
    if (!copy || !ARRAY_PUSH(&g->warnings, copy)) {
        free(copy);
        builder_fail_memory(g);
    }
}

static int32_t ok(fr_graph *handle) { return builder_ok(graph_of(handle)); }

static int32_t requested_context(fr_graph *handle) { return graph_of(handle)->requested_context; }

static void set_context(fr_graph *handle, int64_t tokens) {
    graph *g = graph_of(handle);
    if (g->sealed || g->attaching) {
        builder_fail(g, FR_PLUGIN_ERROR, "a hook cannot change the context");
    } else if (tokens < 1) {
        builder_fail(g, FR_BAD_FILE, "the context length is %" PRId64, tokens);
    }
    g->context = tokens < MAX_CONTEXT ? (int32_t)tokens : MAX_CONTEXT;
}

static void enter(fr_graph *handle, const char *name) {
    graph *g = graph_of(handle);
    char full[FR_MAX_NAME];
    if (!builder_full_name(g, name, full)) {
        return;
    }
    if (ARRAY_PUSH(&g->scope_lengths, strlen(g->scope))) {
        memcpy(g->scope, full, strlen(full) + 1);
    } else {
        builder_fail_memory(g);
    }
}

static void leave(fr_graph *handle) {
    graph *g = graph_of(handle);
    if (g->scope_lengths.count == 0) {
        builder_fail(g, FR_PLUGIN_ERROR, "fr_leave has no matching fr_enter");
    } else {
        g->scope[g->scope_lengths.items[--g->scope_lengths.count]] = '\0';
    }
}

static fr_value name(fr_graph *handle, fr_value value, const char *short_name) {
    graph *g = graph_of(handle);
    char full[FR_MAX_NAME];
    if (builder_operand(g, value, "fr_name") && builder_full_name(g, short_name, full)) {
        builder_remember(g, g->values_by_name, full, value);
    }
    return builder_ok(g) ? value : (fr_value){0};
}

static fr_value find(fr_graph *handle, const char *full_name) {
    return builder_recall(graph_of(handle)->values_by_name, full_name ? full_name : "");
}

static int32_t width(fr_graph *handle, fr_value value) {
    graph *g = graph_of(handle);
    const node *n = known_node(g, value);
    if (!n) {
        builder_fail(g, FR_PLUGIN_ERROR, "fr_width was given no value");
    }
    return n && builder_ok(g) ? n->width : 1;
}

static void set_logits(fr_graph *handle, fr_value logits) {
    graph *g = graph_of(handle);
    if (g->attaching) {
        builder_fail(g, FR_PLUGIN_ERROR, "a hook cannot change the logits");
        return;
    }
    g->logits = builder_dense(g, logits).id;
    g->vocabulary = graph_node(g, g->logits)->width;
}

const node *graph_head(const graph *g) {
    const node *n = graph_node(g, g->logits);
    while (n->kind == NODE_DENSE || n->kind == NODE_UNARY) {
        n = graph_node(g, n->inputs[0]);
    }
    return n->kind == NODE_LINEAR ? n : NULL;
}

static void check_complete(graph *g) {
    if (g->scope_lengths.count > 0) {
        builder_fail(g, FR_PLUGIN_ERROR, "fr_enter has no matching fr_leave");
    } else if (!g->vocabulary || !g->context) {
        builder_fail(g, FR_PLUGIN_ERROR, "the plugin did not call %s",
                     g->vocabulary ? "fr_set_context" : "fr_set_logits or fr_set_hidden");
    } else if (g->whole_sequences && g->logits && !g->embeds) {
        builder_fail(g, FR_UNSUPPORTED,
                     "a layer needs each sequence whole, so the model can embed but not generate");
    } else if (g->requested_context > g->context) {
        builder_fail(g, FR_INVALID_ARGUMENT, "max_context is %d, but the model's context is %d",
                     g->requested_context, g->context);
    } else if (g->requested_context) {
        g->context = g->requested_context;
    }
    for (size_t i = 0; i < g->nodes.count && builder_ok(g); i++) {
        const node *n = &g->nodes.items[i];
        if (n->kind != NODE_EMBED) {
            continue;
        }
        const tensor *table = graph_tensor(g, n->embed.table);
        int32_t needed = n->embed.by_position ? g->context : g->vocabulary;
        needed += n->embed.by_count ? n->embed.padding + 1 : 0;
        if (table->rows < needed) {
            builder_fail(g, FR_BAD_FILE, "the table %s has %d rows, but there are %d %s",
                         table->name, table->rows, needed,
                         n->embed.by_position ? "positions" : "tokens");
        }
    }
}

fr_status builder_start(graph *g, fr_error *error) {
    g->api = (fr_graph_api){
        FR_SIZED(fr_graph_api),
        .refuse = refuse,
        .ok = ok,
        .requested_context = requested_context,
        .set_context = set_context,
        .enter = enter,
        .leave = leave,
        .name = name,
        .find = find,
        .width = width,
        .set_logits = set_logits,
        .warn = warn,
    };
    add_config_slots(&g->api);
    add_weight_slots(&g->api);
    add_layer_slots(&g->api);
    add_expert_slots(&g->api);
    add_latent_slots(&g->api);
    add_state_slots(&g->api);
    add_token_slots(&g->api);
    add_adapter_slots(&g->api);
    add_encoder_slots(&g->api);
    g->handle.api = &g->api;
    g->values_by_name = json_object_new_object();
    g->weights_by_name = json_object_new_object();
    if (!g->values_by_name || !g->weights_by_name || !ARRAY_PUSH(&g->nodes, (node){NODE_NONE})) {
        return FR_FAIL_MEMORY(error);
    }
    return FR_OK;
}

fr_status graph_build(graph *g, const architecture *builder, fr_error *error) {
    FR_TRY(builder_start(g, error));
    builder->build(&g->handle, builder->data);
    check_complete(g);
    g->own_node_count = (int32_t)g->nodes.count;
    g->embeds |= !g->logits;
    g->sealed = true;
    return graph_status(g, error);
}

value_list builder_layer_inputs(graph *g, const hook_set *hooks) {
    value_list inputs = {0};
    while (hooks->taps.layer_input && inputs.count < g->nodes.count) {
        fr_value next = hooks->taps.layer_input(&g->handle, (int32_t)inputs.count);
        if (!next.id || !builder_operand(g, next, "a tap")) {
            break;
        }
        if (!ARRAY_PUSH(&inputs, next)) {
            builder_fail_memory(g);
        }
    }
    return inputs;
}

fr_status graph_add_tap(graph *g, const hook_set *hooks, json_object *which, fr_error *error) {
    tap added = {0};
    fr_value value = {0};
    int64_t layer;
    if (json_object_is_type(which, json_type_string)) {
        value = find(&g->handle, json_object_get_string(which));
    } else if (!hooks->taps.layer_input) {
        return FR_FAIL(error, FR_UNSUPPORTED,
                       "a tap by layer number needs the capability " FR_TAPS_HOOK
                       ", which this model's plugin does not offer");
    } else if (json_as_integer(which, &layer) && layer >= 0 && layer <= INT32_MAX) {
        value = hooks->taps.layer_input(&g->handle, (int32_t)layer);
    }
    FR_TRY(graph_status(g, error));
    if (!value.id) {
        return FR_FAIL(error, FR_INVALID_ARGUMENT, "the model has no value to tap for %.200s",
                       json_text(which));
    }
    (void)snprintf(added.name, sizeof added.name, "%s", json_object_get_string(which));
    g->sealed = false;
    added.value = builder_dense(g, value).id;
    g->sealed = true;
    FR_TRY(graph_status(g, error));
    return ARRAY_PUSH(&g->taps, added) ? FR_OK : FR_FAIL_MEMORY(error);
}

void graph_release(graph *g) {
    json_object_put(g->key_cursor.map);
    for (size_t i = 0; i < g->nodes.count; i++) {
        free(g->nodes.items[i].scope);
        if (g->nodes.items[i].kind == NODE_ATTENTION) {
            free((char *)g->nodes.items[i].attention.label);
        }
    }
    for (size_t i = 0; i < g->refused_tokens.count; i++) {
        free(g->refused_tokens.items[i].reason);
    }
    for (size_t i = 0; i < g->adapters.count; i++) {
        free(g->adapters.items[i].name);
    }
    for (size_t i = 0; i < g->warnings.count; i++) {
        free(g->warnings.items[i]);
    }
    free((void *)g->warnings.items);
    json_object_put(g->pooling.documents);
    json_object_put(g->pooling.prompts);
    json_object_put(g->pooling.modules);
    free(g->pooling.default_prompt);
    free(g->adapters.items);
    free((void *)g->transforms.items);
    free(g->deltas.items);
    free(g->invocation.items);
    free(g->refused_tokens.items);
    json_object_put(g->values_by_name);
    json_object_put(g->weights_by_name);
    free(g->scope_lengths.items);
    free(g->nodes.items);
    free(g->taps.items);
    free(g->groups.items);
    free(g->fusions.items);
}
