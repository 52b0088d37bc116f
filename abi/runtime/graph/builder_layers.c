/* The slots that add layers. Each checks its shapes, so that no kernel has to. */
#include "graph/builder.h"
#include "support/boundary.h"

#include <inttypes.h>
#include <stdlib.h>

static const fr_value no_value = {0};

bool builder_import(graph *g, void *ours, size_t size, const void *theirs, const char *type) {
    fr_error cause;
    if (import_struct(ours, size, theirs, type, &cause) != FR_OK) {
        builder_fail(g, FR_PLUGIN_ERROR, "%s", cause.message);
    }
    return builder_ok(g);
}

static fr_value embed(fr_graph *handle, fr_value table, fr_embed_index index) {
    graph *g = graph_of(handle);
    const tensor *rows = builder_tensor(g, table, true, "an embedding table");
    if (!rows) {
        return no_value;
    }
    if (index != FR_BY_TOKEN && index != FR_BY_POSITION) {
        return builder_fail(g, FR_PLUGIN_ERROR, "fr_embed has no index %d", index);
    }
    fr_value embedded = builder_add(
        g, (node){NODE_EMBED, rows->columns, .embed = {table.id, index == FR_BY_POSITION}});
    return index == FR_BY_TOKEN ? builder_apply_stand_ins(g, embedded, table) : embedded;
}

static fr_value linear(fr_graph *handle, fr_value x, fr_value matrix, fr_value bias) {
    graph *g = graph_of(handle);
    int32_t width = builder_operand(g, x, "a product");
    const tensor *weight = builder_tensor(g, matrix, true, "a product's matrix");
    const tensor *offsets = bias.id ? builder_tensor(g, bias, false, "a bias") : NULL;
    if (!weight || !builder_ok(g)) {
        return no_value;
    }
    if (weight->columns != width || (offsets && offsets->columns != weight->rows)) {
        return builder_fail(g, FR_PLUGIN_ERROR,
                            "%s is [%d, %d], which does not fit an input of %d or its bias",
                            weight->name, weight->rows, weight->columns, width);
    }
    node added = {NODE_LINEAR, weight->rows, 1, {x.id}, .linear = {matrix.id, bias.id}};
    return builder_name_after_scope(g, builder_add(g, added));
}

/* The length of an optional gain or bias; 0 if there is none. */
static int32_t norm_period(graph *g, fr_value vector, int32_t size, int32_t width) {
    const tensor *given = vector.id ? builder_tensor(g, vector, false, "a gain or bias") : NULL;
    if (given && given->columns != size && given->columns != width) {
        builder_fail(g, FR_PLUGIN_ERROR, "a norm over %d of %d elements has a vector of %d", size,
                     width, given->columns);
    }
    return given ? given->columns : 0;
}

static fr_value norm(fr_graph *handle, fr_value x, const fr_norm_desc *theirs) {
    graph *g = graph_of(handle);
    fr_norm_desc desc;
    int32_t width = builder_operand(g, x, "a norm");
    if (!builder_import(g, &desc, sizeof desc, theirs, "fr_norm_desc")) {
        return no_value;
    }
    desc.size = desc.size ? desc.size : width;
    if (desc.size < 1 || width % desc.size != 0 || !is_non_negative(desc.epsilon)) {
        return builder_fail(g, FR_BAD_FILE,
                            "cannot normalise %d elements in runs of %d, epsilon %g", width,
                            desc.size, (double)desc.epsilon);
    }
    int32_t gain_period = norm_period(g, desc.gain, desc.size, width);
    int32_t bias_period = norm_period(g, desc.bias, desc.size, width);
    desc.gain_factor = desc.gain_factor != 0 ? desc.gain_factor : 1;
    bool adjusts_gain = desc.gain_offset != 0 || desc.gain_factor != 1;
    if ((gain_period && bias_period && gain_period != bias_period) ||
        (!gain_period && adjusts_gain)) {
        builder_fail(g, FR_PLUGIN_ERROR,
                     "a norm's gain does not fit its bias, gain_offset or gain_factor");
    }
    if (builder_ok(g) && adjusts_gain) {
        desc.gain = builder_derive(g, desc.gain, desc.gain_offset, desc.gain_factor);
    }
    if (builder_ok(g) && desc.gain.id) {
        graph_tensor(g, desc.gain.id)->is_gain = true;
    }
    return builder_name_after_scope(
        g, builder_add(g, (node){NODE_NORM, width, 1, {x.id}, .norm = desc}));
}

static bool check_heads(graph *g, int32_t head_size, int32_t width) {
    if (head_size < 8 || head_size > FRK_MAX_HEAD_SIZE || head_size % 8 != 0) {
        builder_fail(g, FR_UNSUPPORTED, "the head size is %d; it must be a multiple of 8, up to %d",
                     head_size, FRK_MAX_HEAD_SIZE);
    } else if (width % head_size != 0) {
        builder_fail(g, FR_PLUGIN_ERROR, "%d elements are not whole heads of %d", width, head_size);
    }
    return builder_ok(g);
}

static fr_value rope(fr_graph *handle, fr_value x, const fr_rope_desc *theirs) {
    graph *g = graph_of(handle);
    fr_rope_desc desc;
    int32_t width = builder_operand(g, x, "RoPE");
    if (!builder_import(g, &desc, sizeof desc, theirs, "fr_rope_desc") ||
        !check_heads(g, desc.head_size, width)) {
        return no_value;
    }
    const tensor *frequencies = builder_tensor(g, desc.frequencies, false, "RoPE's frequencies");
    if (frequencies && 2 * frequencies->columns > desc.head_size) {
        return builder_fail(g, FR_PLUGIN_ERROR, "RoPE has %d pairs for a head of %d",
                            frequencies->columns, desc.head_size);
    }
    desc.magnitude = desc.magnitude != 0 ? desc.magnitude : 1;
    return builder_add(g, (node){NODE_ROPE, width, 1, {x.id}, .rope = desc});
}

/* The node gets its own copy of the label. */
static fr_value add_attention(graph *g, node added, fr_attention_desc desc) {
    fr_value mixed = builder_add(g, added);
    if (!mixed.id) {
        return no_value;
    }
    fr_attention_desc *kept = &graph_node(g, mixed.id)->attention;
    *kept = desc;
    kept->label = strdup(desc.label ? desc.label : "");
    return kept->label ? mixed : builder_fail_memory(g);
}

bool builder_check_attention(graph *g, int32_t head_size, fr_value queries, fr_value keys,
                             fr_value values) {
    int32_t width = builder_operand(g, queries, "attention");
    int32_t kv_width = builder_operand(g, keys, "attention");
    int32_t value_width = builder_operand(g, values, "attention");
    if (check_heads(g, head_size, width) && check_heads(g, head_size, kv_width) &&
        (value_width != kv_width || width % kv_width != 0)) {
        builder_fail(g, FR_BAD_FILE, "%d query heads cannot share %d key heads and %d value heads",
                     width / head_size, kv_width / head_size, value_width / head_size);
    }
    return builder_ok(g);
}

static fr_value attention(fr_graph *handle, fr_value queries, fr_value keys, fr_value values,
                          const fr_attention_desc *theirs) {
    graph *g = graph_of(handle);
    fr_attention_desc desc;
    if (!builder_import(g, &desc, sizeof desc, theirs, "fr_attention_desc") ||
        !builder_check_attention(g, desc.head_size, queries, keys, values)) {
        return no_value;
    }
    int32_t width = graph_node(g, queries.id)->width;
    int32_t kv_width = graph_node(g, keys.id)->width;
    if (desc.window < 0 || !is_non_negative(desc.scale) || !is_non_negative(desc.soft_cap)) {
        return builder_fail(g, FR_BAD_FILE, "attention's window, scale or soft cap is negative");
    }
    desc.scale = desc.scale != 0 ? desc.scale : (float)(1 / sqrt(desc.head_size));
    node store = {NODE_STORE, kv_width, 1, {keys.id}, .store = {FRK_TO_KEYS, desc.head_size}};
    fr_value stored_keys = builder_add(g, store);
    store.inputs[0] = values.id;
    store.store.destination = FRK_TO_VALUES;
    fr_value stored_values = builder_add(g, store);
    return add_attention(
        g, (node){NODE_ATTENTION, width, 3, {queries.id, stored_keys.id, stored_values.id}}, desc);
}

static fr_value shared_attention(fr_graph *handle, fr_value queries, fr_value source) {
    graph *g = graph_of(handle);
    int32_t width = builder_operand(g, queries, "fr_shared_attention");
    if (!builder_operand(g, source, "fr_shared_attention")) {
        return no_value;
    }
    const node *owner = graph_node(g, source.id);
    if (owner->kind != NODE_ATTENTION) {
        return builder_fail(g, FR_PLUGIN_ERROR,
                            "the source of fr_shared_attention must come from fr_attention");
    }
    if (width != owner->width) {
        return builder_fail(
            g, FR_BAD_FILE,
            "queries of %d elements cannot share the cache of %s, whose queries have %d", width,
            owner->scope, owner->width);
    }
    node added = {NODE_ATTENTION,
                  width,
                  3,
                  {queries.id, owner->inputs[1], owner->inputs[2]},
                  .shares_stores = true};
    return add_attention(g, added, owner->attention);
}

static fr_value unary(fr_graph *handle, fr_unary_function function, fr_value x, float parameter) {
    graph *g = graph_of(handle);
    if ((function < FR_IDENTITY || function > FR_RSQRT) &&
        (function < FR_SCALE || function > FR_SOFT_CAP)) {
        return builder_fail(g, FR_PLUGIN_ERROR, "there is no unary function %d", function);
    }
    if (!isfinite(parameter) || (function == FR_SOFT_CAP && parameter <= 0)) {
        return builder_fail(g, FR_BAD_FILE, "a unary function has the parameter %g",
                            (double)parameter);
    }
    return builder_add(g, (node){NODE_UNARY,
                                 builder_operand(g, x, "fr_unary"),
                                 1,
                                 {x.id},
                                 .unary = {function, parameter}});
}

static fr_value rounded_scale(fr_graph *handle, fr_value x, float factor) {
    fr_value scaled = unary(handle, FR_SCALE, x, factor);
    if (scaled.id) {
        graph_node(graph_of(handle), scaled.id)->unary.rounded = true;
    }
    return scaled;
}

void graph_round_factors(graph *g, fr_dtype compute) {
    for (size_t i = 0; i < g->nodes.count; i++) {
        node *n = &g->nodes.items[i];
        if (n->kind == NODE_UNARY && n->unary.rounded) {
            union {
                float single;
                uint16_t half;
            } narrowed;
            frk_store(&narrowed, compute, 0, n->unary.parameter);
            n->unary.parameter = frk_load(&narrowed, compute, 0);
        }
    }
}

static fr_value binary(fr_graph *handle, fr_binary_function function, fr_value left,
                       fr_value right) {
    graph *g = graph_of(handle);
    int32_t left_width = builder_operand(g, left, "fr_binary");
    int32_t right_width = builder_operand(g, right, "fr_binary");
    if (function < FR_ADD || function > FR_DIVIDE) {
        return builder_fail(g, FR_PLUGIN_ERROR, "there is no binary function %d", function);
    }
    if (left_width != right_width && left_width != 1 && right_width != 1) {
        return builder_fail(g, FR_PLUGIN_ERROR, "cannot combine widths %d and %d", left_width,
                            right_width);
    }
    if (function == FR_MULTIPLY && builder_ok(g) && graph_node(g, right.id)->kind == NODE_TENSOR) {
        graph_tensor(g, right.id)->is_gain = true;
    }
    return builder_add(g, (node){NODE_BINARY,
                                 left_width > 1 ? left_width : right_width,
                                 2,
                                 {left.id, right.id},
                                 .binary = function});
}

static fr_value reduce(fr_graph *handle, fr_reduce_function function, fr_value x, int64_t runs) {
    graph *g = graph_of(handle);
    int32_t width = builder_operand(g, x, "fr_reduce");
    if (function < FR_REDUCE_SUM || function > FR_REDUCE_MAX) {
        return builder_fail(g, FR_PLUGIN_ERROR, "there is no reducing function %d", function);
    }
    if (runs < 1 || width % runs != 0) {
        return builder_fail(g, FR_PLUGIN_ERROR, "cannot cut %d elements into %" PRId64 " runs",
                            width, runs);
    }
    return builder_add(g, (node){NODE_REDUCE, (int32_t)runs, 1, {x.id}, .reduce = function});
}

static fr_value slice(fr_graph *handle, fr_value x, int64_t first, int64_t width) {
    graph *g = graph_of(handle);
    int32_t whole = builder_operand(g, x, "fr_slice");
    if (first < 0 || width < 1 || width > whole - first) {
        return builder_fail(g, FR_PLUGIN_ERROR,
                            "cannot take %" PRId64 " elements from %" PRId64 " on, out of %d",
                            width, first, whole);
    }
    return builder_add(
        g, (node){NODE_SLICE, (int32_t)width, 1, {x.id}, .slice_first = (int32_t)first});
}

static fr_value concat(fr_graph *handle, fr_value left, fr_value right) {
    graph *g = graph_of(handle);
    int32_t width = builder_operand(g, left, "fr_concat") + builder_operand(g, right, "fr_concat");
    if (width > MAX_WIDTH) {
        return builder_fail(g, FR_UNSUPPORTED, "a value is wider than %d", MAX_WIDTH);
    }
    return builder_add(g, (node){NODE_CONCAT, width, 2, {left.id, right.id}});
}

static bool takes(const registered_layer *layer, int32_t parameter) {
    for (int32_t i = 0; i < layer->layer.signature_length; i++) {
        if (layer->signature[i] == parameter) {
            return true;
        }
    }
    return false;
}

static node_id layer_input(graph *g, const registered_layer *layer, int32_t index, fr_value input) {
    if (!takes(layer, FR_ARG_WEIGHT(index))) {
        return builder_operand(g, input, layer->name) ? builder_dense(g, input).id : 0;
    }
    if (input.id < 1 || (size_t)input.id >= g->nodes.count ||
        graph_node(g, input.id)->kind != NODE_TENSOR || takes(layer, FR_ARG_INPUT(index))) {
        return builder_fail(g, FR_PLUGIN_ERROR,
                            "input %d of the layer %s must be a weight, and only that", index,
                            layer->name)
            .id;
    }
    graph_tensor(g, input.id)->needs_float32 = true;
    return input.id;
}

static const char *shape_fault(const registered_layer *layer, fr_layer_shape *shape) {
    for (int32_t i = shape->input_count; i < FR_MAX_LAYER_INPUTS; i++) {
        if (takes(layer, FR_ARG_INPUT(i)) || takes(layer, FR_ARG_WEIGHT(i)) ||
            takes(layer, FR_ARG_INPUT_WIDTH(i))) {
            return "its signature needs more inputs";
        }
    }
    const char *fault = layer->layer.shape(shape);
    if (!fault && (shape->output_width < 1 || shape->output_width > MAX_WIDTH ||
                   shape->scratch_bytes_per_row < 0 || shape->state_floats < 0 ||
                   shape->state_floats > MAX_STATE_FLOATS || shape->cpu_tasks < 0)) {
        return "its shape rule gave a size out of range";
    }
    if (!fault && shape->cpu_tasks > 1 && !takes(layer, FR_ARG_TASK)) {
        return "it has several tasks, but its signature lacks FR_ARG_TASK";
    }
    for (int32_t code = FR_ARG_RUNS; !fault && code <= FR_ARG_STATE_OFFSET; code++) {
        if (takes(layer, code) != (shape->state_floats > 0)) {
            return "a layer with state, and no other, takes FR_ARG_RUNS, FR_ARG_RUN_COUNT, "
                   "FR_ARG_TARGETS and FR_ARG_STATE_OFFSET";
        }
    }
    return fault;
}

static fr_value call(fr_graph *handle, const char *name, const fr_call *theirs) {
    graph *g = graph_of(handle);
    fr_call desc;
    const registered_layer *layer = name ? runtime_find_layer(g->runtime, name) : NULL;
    if (!layer) {
        return builder_fail(g, FR_UNSUPPORTED, "no plugin has registered the layer %s",
                            name ? name : "(null)");
    }
    if (!builder_import(g, &desc, sizeof desc, theirs, "fr_call")) {
        return no_value;
    }
    node added = {NODE_CALL, .call = {layer}};
    memcpy(added.call.integers, desc.integers, sizeof desc.integers);
    memcpy(added.call.reals, desc.reals, sizeof desc.reals);
    int32_t widths[FR_MAX_LAYER_INPUTS];
    int32_t rows[FR_MAX_LAYER_INPUTS];
    for (int32_t i = 0; i < FR_MAX_LAYER_INPUTS && desc.inputs[i].id; i++) {
        added.inputs[added.input_count++] = layer_input(g, layer, i, desc.inputs[i]);
        const node *input = graph_node(g, added.inputs[i]);
        widths[i] = input->width;
        rows[i] = input->kind == NODE_TENSOR ? graph_tensor(g, added.inputs[i])->rows : 0;
    }
    fr_layer_shape shape = {sizeof shape, added.input_count, widths,
                            rows,         desc.integers,     desc.reals};
    const char *fault = builder_ok(g) ? shape_fault(layer, &shape) : NULL;
    if (fault) {
        return builder_fail(g, FR_PLUGIN_ERROR, "the layer %s cannot be used here: %s", name,
                            fault);
    }
    added.width = shape.output_width;
    added.state.floats = shape.state_floats;
    added.call.cpu_tasks = shape.cpu_tasks;
    int32_t scratch_floats = shape.scratch_bytes_per_row / (int32_t)sizeof(float) + 1;
    added.inputs[added.input_count++] = builder_add(g, (node){NODE_SCRATCH, scratch_floats}).id;
    return builder_add(g, added);
}

void add_layer_slots(fr_graph_api *api) {
    api->embed = embed;
    api->matmul = linear;
    api->norm = norm;
    api->rope = rope;
    api->attention = attention;
    api->unary = unary;
    api->binary = binary;
    api->reduce = reduce;
    api->slice = slice;
    api->concat = concat;
    api->call_layer = call;
    api->shared_attention = shared_attention;
    api->rounded_scale = rounded_scale;
}
