/* Fusion: gathers each product with the norm before it and the work after it. A node is absorbed
 * only if nothing outside the fusion needs its value. */
#include "graph/graph.h"

#include <ferrule/kit/error.h>
#include <stdlib.h>

/* The node, if it is of this kind, has one use, and belongs to no fusion yet. */
static node *available(const graph *g, node_id id, node_kind kind) {
    node *n = graph_node(g, id);
    return n->kind == kind && n->uses == 1 && !n->absorbed && !n->fusion ? n : NULL;
}

static void absorb(graph *g, node_id id) {
    if (id) {
        graph_node(g, id)->absorbed = true;
    }
}

/* The fusion runs in the place of `anchor`, by which point all of its inputs exist. */
static bool add_fusion(graph *g, fusion added, node_id anchor) {
    demand rows = DEMAND_NONE;
    for (int32_t i = 0; i < added.segment_count; i++) {
        const fused_segment *segment = &added.segments[i];
        const node *product = graph_node(g, segment->linear);
        rows = product->demand > rows ? product->demand : rows;
        absorb(g, segment->linear);
        absorb(g, segment->norm);
        absorb(g, segment->rope);
        absorb(g, segment->store);
        absorb(g, segment->result);
    }
    /* Queries wanted on few rows are made on all, with the keys: the input is read once. */
    for (int32_t i = 0; i < added.segment_count; i++) {
        if (added.segments[i].result) {
            graph_node(g, added.segments[i].result)->demand = rows;
        }
    }
    added.input = graph_node(g, added.segments[0].linear)->inputs[0];
    graph_node(g, anchor)->demand = rows;
    graph_node(g, anchor)->fusion = (int32_t)g->fusions.count + 1;
    return ARRAY_PUSH(&g->fusions, added);
}

/* Turns the slices of a product that is used only in slices into products with those rows of its
 * matrix, so that a checkpoint's joined qkv or gate_up fuses, and takes deltas, as separate
 * matrices do. */
static bool split_sliced_products(graph *g) {
    int32_t *slices = calloc(g->nodes.count, sizeof *slices);
    if (!slices) {
        return false;
    }
    for (size_t id = 1; id < g->nodes.count; id++) {
        const node *n = &g->nodes.items[id];
        slices[n->inputs[0]] += n->kind == NODE_SLICE && n->demand != DEMAND_NONE;
    }
    for (size_t id = 1; id < g->nodes.count; id++) {
        node *n = &g->nodes.items[id];
        node_id whole_id = n->inputs[0];
        node *whole = graph_node(g, whole_id);
        if (n->kind != NODE_SLICE || n->demand == DEMAND_NONE || whole->kind != NODE_LINEAR ||
            slices[whole_id] != whole->uses || whole->uses > FRK_MAX_SEGMENTS) {
            continue;
        }
        int32_t first = n->slice_first;
        n->kind = NODE_LINEAR;
        n->inputs[0] = whole->inputs[0];
        n->linear = whole->linear;
        n->linear.first_row += first;
        n->linear.whole = whole_id;
        /* The first slice takes over the whole product's use of the input. */
        graph_node(g, n->inputs[0])->uses += whole->absorbed;
        whole->absorbed = true;
    }
    free(slices);
    return true;
}

static bool is_plain_rms(const node *norm, int32_t size) {
    return norm->norm.size == size && !norm->norm.centred && !norm->norm.bias.id;
}

/* Follows an input of attention back through RoPE and a norm of each head. No linear: no match. */
static fused_segment trace_head_steps(const graph *g, node_id id, int32_t head_size) {
    fused_segment segment = {.result = id};
    const node *n = graph_node(g, id);
    if (n->kind == NODE_STORE) {
        segment = (fused_segment){.store = id};
        id = n->inputs[0];
    }
    n = available(g, id, NODE_ROPE);
    if (n && n->rope.head_size == head_size) {
        segment.rope = id;
        id = n->inputs[0];
    }
    n = available(g, id, NODE_NORM);
    if (n && is_plain_rms(n, head_size) &&
        (!n->norm.gain.id || graph_node(g, n->norm.gain.id)->width == head_size)) {
        segment.norm = id;
        id = n->inputs[0];
    }
    segment.linear = available(g, id, NODE_LINEAR) ? id : 0;
    return segment;
}

static node_id input_of(const graph *g, node_id id) { return graph_node(g, id)->inputs[0]; }

/* Whether two products can be one. Packed and plain matrices are read in different steps. */
static bool can_join(const graph *g, node_id one, node_id other) {
    return input_of(g, one) == input_of(g, other) &&
           frk_is_packed(graph_tensor(g, graph_node(g, one)->linear.matrix)->type) ==
               frk_is_packed(graph_tensor(g, graph_node(g, other)->linear.matrix)->type);
}

static bool fuse_heads(graph *g, const node *attention, int32_t head_size) {
    fused_segment traced[FRK_MAX_SEGMENTS] = {0};
    for (int i = 0; i < (attention->shares_stores ? 1 : FRK_MAX_SEGMENTS); i++) {
        traced[i] = trace_head_steps(g, attention->inputs[i], head_size);
    }
    for (int i = 0; i < FRK_MAX_SEGMENTS; i++) {
        node_id anchor = traced[i].linear;
        if (!anchor) {
            continue;
        }
        fusion fused = {.epilogue = FRK_HEADS, .head_size = head_size};
        for (int j = i; j < FRK_MAX_SEGMENTS; j++) {
            if (traced[j].linear && can_join(g, traced[j].linear, anchor)) {
                anchor = traced[j].linear < anchor ? traced[j].linear : anchor;
                fused.segments[fused.segment_count++] = traced[j];
                traced[j].linear = 0;
            }
        }
        if (!add_fusion(g, fused, anchor)) {
            return false;
        }
    }
    return true;
}

/* Products of one input that go straight into a plugin's layer, as heads to which nothing is done.
 * Narrow ones gain the most, and tend to come last. */
static bool fuse_layer_inputs(graph *g, const node *call) {
    enum { HEAD_SIZE = 16 };
    fusion fused = {.epilogue = FRK_HEADS, .head_size = HEAD_SIZE};
    node_id anchor = 0;
    for (int32_t i = call->input_count - 1; i >= 0 && fused.segment_count < FRK_MAX_SEGMENTS; i--) {
        node_id id = available(g, call->inputs[i], NODE_DENSE) ? input_of(g, call->inputs[i]) : 0;
        const node *product = available(g, id, NODE_LINEAR);
        if (product && product->width % HEAD_SIZE == 0 && (!anchor || can_join(g, id, anchor))) {
            anchor = anchor && anchor < id ? anchor : id;
            memmove(fused.segments + 1, fused.segments,
                    (size_t)fused.segment_count++ * sizeof *fused.segments);
            fused.segments[0] = (fused_segment){id, .result = id};
        }
    }
    return fused.segment_count < 2 || add_fusion(g, fused, anchor);
}

/* Queries and compressed keys of one input are one product, whose heads are only copied. */
static bool fuse_latent_inputs(graph *g, const node *attention) {
    node_id queries = attention->inputs[0];
    node_id compressed = input_of(g, attention->inputs[1]);
    if (!available(g, queries, NODE_LINEAR) || !available(g, compressed, NODE_LINEAR) ||
        !can_join(g, queries, compressed)) {
        return true;
    }
    int32_t widths = graph_node(g, queries)->width | graph_node(g, compressed)->width | 64;
    fusion fused = {.epilogue = FRK_HEADS,
                    .head_size = widths & -widths,
                    .segment_count = 2,
                    .segments = {{queries, .result = queries}, {compressed, .result = compressed}}};
    return add_fusion(g, fused, queries < compressed ? queries : compressed);
}

static bool is_activation(const node *n) {
    return n && n->kind == NODE_UNARY && n->unary.function < FR_SCALE;
}

/* activation(linear(x)) * linear(x) */
static bool fuse_gate(graph *g, node_id product, node_id gate, node_id up) {
    const node *activation = available(g, gate, NODE_UNARY);
    if (!is_activation(activation) || !available(g, activation->inputs[0], NODE_LINEAR) ||
        !available(g, up, NODE_LINEAR) || !can_join(g, activation->inputs[0], up) ||
        activation->width != graph_node(g, up)->width) {
        return true;
    }
    absorb(g, gate);
    fusion fused = {.epilogue = FRK_GATED,
                    .activation = activation->unary.function,
                    .segment_count = 2,
                    .segments = {{activation->inputs[0], .result = product}, {up}}};
    return add_fusion(g, fused, product);
}

/* The sum's node becomes the experts', so that it runs once the residual exists. */
static void fuse_experts_residual(graph *g, node *sum, node_id experts_id, node_id residual,
                                  float scale) {
    const node *experts = graph_node(g, experts_id);
    absorb(g, experts_id);
    sum->kind = NODE_EXPERTS;
    sum->experts = experts->experts;
    sum->experts.unfused = experts_id;
    sum->experts.scale = scale;
    sum->input_count = 3;
    sum->inputs[0] = experts->inputs[0];
    sum->inputs[1] = experts->inputs[1];
    sum->inputs[2] = residual;
}

/* residual + scale * linear(x), or the same with experts. */
static bool fuse_residual(graph *g, node_id sum, node_id residual, node_id branch) {
    fusion fused = {.epilogue = FRK_RESIDUAL, .residual = residual, .scale = 1, .segment_count = 1};
    const node *scaling = available(g, branch, NODE_UNARY);
    node_id product = branch;
    if (scaling && scaling->unary.function == FR_SCALE) {
        fused.scale = scaling->unary.parameter;
        product = scaling->inputs[0];
    }
    if (graph_node(g, residual)->width != graph_node(g, product)->width) {
        return true;
    }
    if (available(g, product, NODE_EXPERTS)) {
        absorb(g, branch);
        fuse_experts_residual(g, graph_node(g, sum), product, residual, fused.scale);
    }
    if (!available(g, product, NODE_LINEAR)) {
        return true;
    }
    absorb(g, branch);
    fused.segments[0] = (fused_segment){product, .result = sum};
    return add_fusion(g, fused, sum);
}

static bool is_whole_rms(const graph *g, node_id id) {
    const node *norm = available(g, id, NODE_NORM);
    return norm && is_plain_rms(norm, norm->width);
}

/* Turns the node `result` into (residual + norm(x)) * scalar, if `sum` is such a sum. */
static bool fuse_add_norm(graph *g, node_id result, node_id sum, node_id scalar) {
    const node *add = graph_node(g, sum);
    for (int side = 1; add->kind == NODE_BINARY && add->binary == FR_ADD && side >= 0; side--) {
        node_id norm = add->inputs[side];
        node_id residual = add->inputs[1 - side];
        if (is_whole_rms(g, norm) && graph_node(g, norm)->width == graph_node(g, residual)->width) {
            absorb(g, norm);
            absorb(g, sum == result ? 0 : sum);
            node *n = graph_node(g, result);
            n->kind = NODE_ADD_NORM;
            n->inputs[0] = input_of(g, norm);
            n->inputs[1] = residual;
            n->add_norm.norm = norm;
            n->add_norm.scalar = scalar;
            return true;
        }
    }
    return false;
}

/* For a binary node that no product has claimed. */
static void fuse_post_norm(graph *g, node_id id) {
    const node *n = graph_node(g, id);
    if (n->binary != FR_MULTIPLY) {
        fuse_add_norm(g, id, id, 0);
        return;
    }
    for (int side = 0; side < 2; side++) {
        const node *scalar = graph_node(g, n->inputs[1 - side]);
        if (scalar->kind == NODE_TENSOR && scalar->width == 1 &&
            available(g, n->inputs[side], NODE_BINARY) &&
            fuse_add_norm(g, id, n->inputs[side], n->inputs[1 - side])) {
            return;
        }
    }
}

static bool fuse_into(graph *g, node_id id) {
    const node *n = graph_node(g, id);
    if (n->kind == NODE_ATTENTION) {
        return fuse_heads(g, n, n->attention.head_size);
    }
    if (n->kind == NODE_BIDIRECTIONAL) {
        return fuse_heads(g, n, n->bidirectional.head_size);
    }
    if (n->kind == NODE_CALL) {
        return fuse_layer_inputs(g, n);
    }
    if (n->kind == NODE_LATENT_ATTENTION) {
        return fuse_latent_inputs(g, n);
    }
    for (int side = 0; n->kind == NODE_BINARY && side < 2 && !n->fusion; side++) {
        node_id one = n->inputs[side];
        node_id other = n->inputs[1 - side];
        if ((n->binary == FR_MULTIPLY && !fuse_gate(g, id, one, other)) ||
            (n->binary == FR_ADD && !fuse_residual(g, id, one, other))) {
            return false;
        }
    }
    if (n->kind == NODE_BINARY && !n->fusion) {
        fuse_post_norm(g, id);
    } else if (is_activation(n) && available(g, n->inputs[0], NODE_LINEAR)) {
        fusion fused = {.epilogue = FRK_PLAIN,
                        .activation = n->unary.function,
                        .segment_count = 1,
                        .segments = {{n->inputs[0], .result = id}}};
        return add_fusion(g, fused, id);
    }
    return true;
}

static bool runs_experts(const node *n) {
    return n->kind == NODE_EXPERTS && n->demand != DEMAND_NONE && !n->absorbed;
}

static void take_norm(graph *g, node_id *input, node_id *norm) {
    node *n = graph_node(g, *input);
    if (n->kind == NODE_NORM && n->uses == 0 && is_plain_rms(n, n->width)) {
        n->absorbed = true;
        *norm = *input;
        *input = n->inputs[0];
    }
}

/* A norm that feeds nothing but products and experts is done inside each of them. */
static void absorb_input_norms(graph *g) {
    for (size_t i = 0; i < g->fusions.count; i++) {
        graph_node(g, g->fusions.items[i].input)->uses -= g->fusions.items[i].segment_count;
    }
    for (size_t id = 1; id < g->nodes.count; id++) {
        graph_node(g, g->nodes.items[id].inputs[0])->uses -= runs_experts(&g->nodes.items[id]);
    }
    for (size_t i = 0; i < g->fusions.count; i++) {
        take_norm(g, &g->fusions.items[i].input, &g->fusions.items[i].norm);
    }
    for (size_t id = 1; id < g->nodes.count; id++) {
        node *n = &g->nodes.items[id];
        if (runs_experts(n)) {
            take_norm(g, &n->inputs[0], &n->experts.norm);
        }
    }
}

fr_status graph_fuse(graph *g, bool merge, fr_error *error) {
    bool allocated = split_sliced_products(g);
    /* Backwards, so that the larger pattern claims a product first. */
    for (node_id id = (node_id)g->nodes.count - 1; allocated && id > 0; id--) {
        const node *n = graph_node(g, id);
        if (n->demand == DEMAND_NONE || n->absorbed) {
            continue;
        }
        if (n->kind == NODE_LINEAR) {
            fusion alone = {.segment_count = 1, .segments = {{id, .result = id}}};
            allocated = add_fusion(g, alone, id);
        } else if (merge) {
            allocated = fuse_into(g, id);
        }
    }
    if (!allocated) {
        return FR_FAIL_MEMORY(error);
    }
    if (merge) {
        absorb_input_norms(g);
    }
    return FR_OK;
}
