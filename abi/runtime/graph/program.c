/* Emitting operations from nodes and fusions. */
#include "graph/program.h"

#include <ferrule/kit/error.h>
#include <stdlib.h>

typedef enum precision { WIDE, MAY_BE_NARROW } precision;

static const node *node_at(const program *p, node_id id) { return graph_node(p->graph, id); }

/* Addresses are null in the first emission, and adding to a null pointer is undefined. */
static char *advance(char *address, size_t bytes) { return address ? address + bytes : NULL; }

static const float *vector_data(const program *p, node_id id, int32_t first) {
    char *data = id ? graph_tensor(p->graph, id)->data : NULL;
    return (const float *)advance(data, (size_t)first * sizeof(float));
}

static bool is_dense_already(const program *p, const node *dense) {
    const node *source = node_at(p, dense->inputs[0]);
    return source->kind != NODE_SLICE && source->kind != NODE_TENSOR &&
           source->demand == dense->demand;
}

static frk_view columns_of(frk_view whole, int32_t first, int32_t width) {
    whole.data = advance(whole.data, (size_t)first * frk_type_size(whole.type));
    whole.width = width;
    return whole;
}

/* How the next operation, which runs on these rows, sees a value. Records that it does. */
static frk_view view_of(program *p, node_id id, frk_row_set rows, precision allowed) {
    const node *n = node_at(p, id);
    if (n->kind == NODE_TENSOR) {
        return (frk_view){graph_tensor(p->graph, id)->data, .width = n->width, .type = FR_FLOAT32};
    }
    if (n->kind == NODE_SLICE) {
        return columns_of(view_of(p, n->inputs[0], rows, WIDE), n->slice_first, n->width);
    }
    if (n->kind == NODE_DENSE && is_dense_already(p, n)) {
        return view_of(p, n->inputs[0], rows, WIDE);
    }
    buffer *storage = &p->buffers[id];
    if (!storage->used) {
        *storage = (buffer){.used = true, .first_op = p->ops.count, .type = FR_FLOAT32};
    }
    storage->last_op = p->ops.count;
    storage->needs_wide |= allowed == WIDE;
    return (frk_view){.data = advance(p->scratch, storage->offset),
                      .slot_stride = storage->kept ? storage->bytes : 0,
                      .stride = (size_t)n->width * frk_type_size(storage->type),
                      .width = n->width,
                      .type = storage->type,
                      .gathered = rows_of(n) != rows};
}

static frk_view kept_view(program *p, node_id dense) {
    frk_view view = view_of(p, dense, rows_of(node_at(p, dense)), WIDE);
    node_id stored = dense;
    while (node_at(p, stored)->kind == NODE_DENSE && is_dense_already(p, node_at(p, stored))) {
        stored = node_at(p, stored)->inputs[0];
    }
    p->buffers[stored].kept = true;
    return view;
}

static frk_matrix matrix_rows(const program *p, node_id id, int32_t first, int32_t count) {
    const tensor *whole = graph_tensor(p->graph, id);
    return (frk_matrix){tensor_row_data(whole, (size_t)first), count, whole->columns, whole->type};
}

static frk_norm norm_of(const program *p, node_id id) {
    if (!id) {
        return (frk_norm){0};
    }
    const fr_norm_desc *desc = &node_at(p, id)->norm;
    node_id vector = desc->gain.id ? desc->gain.id : desc->bias.id;
    return (frk_norm){desc->size,
                      desc->epsilon,
                      desc->centred != 0,
                      vector ? node_at(p, vector)->width : desc->size,
                      vector_data(p, desc->gain.id, 0),
                      vector_data(p, desc->bias.id, 0)};
}

static frk_head_steps head_steps_of(const program *p, const fused_segment *segment,
                                    int32_t head_size) {
    frk_head_steps steps = {head_size, norm_of(p, segment->norm)};
    if (segment->rope) {
        const fr_rope_desc *desc = &node_at(p, segment->rope)->rope;
        steps.rope = (frk_rope){node_at(p, desc->frequencies.id)->width, desc->interleaved != 0,
                                desc->magnitude, vector_data(p, desc->frequencies.id, 0)};
    }
    if (segment->store) {
        steps.destination = node_at(p, segment->store)->store.destination;
        steps.cache = node_at(p, segment->store)->store.cache;
    }
    return steps;
}

static frk_linear linear_of(program *p, const fusion *fused, frk_row_set rows) {
    frk_linear op = {.in = view_of(p, fused->input, rows, fused->norm ? WIDE : MAY_BE_NARROW),
                     .norm = norm_of(p, fused->norm),
                     .epilogue = fused->epilogue,
                     .activation = fused->activation,
                     .scale = fused->scale,
                     .segment_count = fused->segment_count};
    if (fused->residual) {
        op.residual = view_of(p, fused->residual, rows, WIDE);
    }
    for (int32_t i = 0; i < fused->segment_count; i++) {
        const fused_segment *from = &fused->segments[i];
        const node *product = node_at(p, from->linear);
        frk_segment *to = &op.segments[i];
        to->weight =
            matrix_rows(p, product->linear.matrix, product->linear.first_row, product->width);
        to->bias = vector_data(p, product->linear.bias, product->linear.first_row);
        to->site = product->linear.site;
        to->heads = head_steps_of(p, from, fused->head_size);
        if (from->result) {
            to->out = view_of(p, from->result, rows, fused->residual ? WIDE : MAY_BE_NARROW);
        }
    }
    return op;
}

static frk_stack stack_rows(const program *p, node_id id, int32_t first, int32_t count) {
    if (!id) {
        return (frk_stack){0};
    }
    const tensor *whole = graph_tensor(p->graph, id);
    return (frk_stack){matrix_rows(p, id, first, count), (size_t)whole->rows * whole->row_bytes};
}

static frk_experts experts_of(program *p, const node *n, frk_view in, frk_view out) {
    const tensor *down = graph_tensor(p->graph, n->experts.down);
    int32_t width = down->columns;
    return (frk_experts){.in = in,
                         .norm = norm_of(p, n->experts.norm),
                         .routing = view_of(p, n->inputs[1], rows_of(n), WIDE),
                         .count = down->stacked,
                         .gate = stack_rows(p, n->experts.gate, 0, width),
                         .up = stack_rows(p, n->experts.up, n->experts.joined ? width : 0, width),
                         .down = stack_rows(p, n->experts.down, 0, down->rows),
                         .activation = n->experts.activation,
                         .out = out,
                         .residual = n->experts.unfused ? view_of(p, n->inputs[2], rows_of(n), WIDE)
                                                        : (frk_view){0},
                         .scale = n->experts.scale};
}

static frk_route route_of(const program *p, const fr_route_desc *desc, frk_view in, frk_view out) {
    return (frk_route){.scores = in,
                       .renormalise = desc->renormalise != 0,
                       .expert_scales = vector_data(p, desc->expert_scales.id, 0),
                       .out = out,
                       .factor = desc->factor,
                       .sigmoid = desc->sigmoid != 0,
                       .choice_bias = vector_data(p, desc->choice_bias.id, 0),
                       .groups = desc->groups,
                       .kept_groups = desc->kept_groups};
}

static frk_op latent_operation(const program *p, const node *n, frk_view in, frk_view out) {
    const fr_latent_attention_desc *desc = &n->latent.desc;
    const tensor *expansion = graph_tensor(p->graph, desc->expansion.id);
    frk_rope rope = {node_at(p, desc->frequencies.id)->width, desc->interleaved != 0,
                     desc->magnitude, vector_data(p, desc->frequencies.id, 0)};
    if (n->kind == NODE_LATENT_STORE) {
        frk_norm norm = {expansion->columns, desc->epsilon, false, expansion->columns,
                         vector_data(p, desc->gain.id, 0)};
        return (frk_op){FRK_OP_LATENT_STORE, rows_of(n),
                        .latent_store = {in, norm, rope, n->latent.cache}};
    }
    frk_matrix matrix = matrix_rows(p, desc->expansion.id, 0, expansion->rows);
    return (frk_op){FRK_OP_LATENT_ATTENTION, rows_of(n),
                    .latent_attention = {in, rope, matrix, desc->key_size, desc->value_size,
                                         n->latent.cache, desc->scale, out}};
}

static frk_mamba2 mamba2_of(const program *p, const node *n, frk_view in, frk_view out) {
    const fr_mamba2_desc *desc = &n->mamba2;
    frk_norm norm = {n->width / (desc->norm_per_group ? desc->groups : 1), desc->epsilon, false,
                     n->width, vector_data(p, desc->gain.id, 0)};
    return (frk_mamba2){.in = in,
                        .heads = desc->heads,
                        .head_size = desc->head_size,
                        .state_size = desc->state_size,
                        .groups = desc->groups,
                        .taps = node_at(p, desc->convolution.id)->width,
                        .convolution = vector_data(p, desc->convolution.id, 0),
                        .convolution_bias = vector_data(p, desc->convolution_bias.id, 0),
                        .step_bias = vector_data(p, desc->step_bias.id, 0),
                        .log_decay = vector_data(p, desc->log_decay.id, 0),
                        .skip = vector_data(p, desc->skip.id, 0),
                        .least_step = desc->least_step,
                        .most_step = desc->most_step,
                        .norm = norm,
                        .state = n->state,
                        .out = out};
}

static frk_bidirectional bidirectional_of(program *p, const node *n, frk_view queries,
                                          frk_view out) {
    const fr_bidirectional_desc *desc = &n->bidirectional;
    return (frk_bidirectional){.queries = queries,
                               .keys = view_of(p, n->inputs[1], FRK_ALL_ROWS, MAY_BE_NARROW),
                               .values = view_of(p, n->inputs[2], FRK_ALL_ROWS, MAY_BE_NARROW),
                               .head_size = desc->head_size,
                               .window = desc->window,
                               .scale = desc->scale,
                               .soft_cap = desc->soft_cap,
                               .bias = vector_data(p, desc->bias.id, 0),
                               .buckets = vector_data(p, desc->buckets.id, 0),
                               .bias_reach = node_at(p, desc->buckets.id)->width / 2,
                               .out = out};
}

static fr_status push(program *p, node_id origin, frk_op op, fr_error *error) {
    return ARRAY_PUSH(&p->origins, origin) && ARRAY_PUSH(&p->ops, op) ? FR_OK
                                                                      : FR_FAIL_MEMORY(error);
}

static fr_status emit_call(program *p, node_id id, fr_error *error) {
    const node *n = node_at(p, id);
    frk_view inputs[FR_MAX_LAYER_INPUTS + 1];
    for (int32_t i = 0; i < n->input_count; i++) {
        inputs[i] = view_of(p, n->inputs[i], rows_of(n), WIDE);
    }
    frk_view output = view_of(p, id, rows_of(n), WIDE);
    frk_op op = {FRK_OP_CALL, rows_of(n), .call = {NULL, NULL, n->call.cpu_tasks, n->state}};
    if (p->scratch) {
        if (!ARRAY_RESERVE(&p->calls, 1)) {
            return FR_FAIL_MEMORY(error);
        }
        layer_call *call;
        FR_TRY(layer_call_create(n, p->on_cuda, inputs, output, &call, error));
        p->calls.items[p->calls.count++] = call;
        op.call.function = layer_call_run;
        op.call.context = call;
    }
    return push(p, id, op, error);
}

/* Copies each input to its place in the output. */
static fr_status emit_copies(program *p, node_id id, fr_error *error) {
    const node *n = node_at(p, id);
    int32_t first = 0;
    for (int32_t i = 0; i < n->input_count; i++) {
        frk_view in = view_of(p, n->inputs[i], rows_of(n), WIDE);
        frk_view out = columns_of(view_of(p, id, rows_of(n), WIDE), first, in.width);
        FR_TRY(push(p, id, (frk_op){FRK_OP_UNARY, rows_of(n), .unary = {in, FR_IDENTITY, 0, out}},
                    error));
        first += in.width;
    }
    return FR_OK;
}

/* For a node that is one operation of its own. */
static frk_op operation_of(program *p, node_id id) {
    const node *n = node_at(p, id);
    frk_row_set rows = rows_of(n);
    bool mixes_tokens = n->kind == NODE_ATTENTION || n->kind == NODE_LATENT_ATTENTION ||
                        n->kind == NODE_MAMBA2 || n->kind == NODE_BIDIRECTIONAL;
    bool stores = n->kind == NODE_STORE || n->kind == NODE_LATENT_STORE;
    precision allowed = mixes_tokens ? MAY_BE_NARROW : WIDE;
    frk_row_set read = n->kind == NODE_POOL ? FRK_ALL_ROWS : rows;
    /* Whole sequences make steps long, and the branch's traffic then matters. */
    bool narrows_branch = n->kind == NODE_ADD_NORM && p->graph->whole_sequences;
    frk_view in = n->input_count
                      ? view_of(p, n->inputs[0], read, narrows_branch ? MAY_BE_NARROW : allowed)
                      : (frk_view){0};
    frk_view out = stores ? (frk_view){0} : view_of(p, id, rows, allowed);
    switch (n->kind) {
    case NODE_EMBED: {
        int32_t table_rows = graph_tensor(p->graph, n->embed.table)->rows;
        frk_matrix table = matrix_rows(p, n->embed.table, 0, table_rows);
        return (frk_op){
            FRK_OP_EMBED, rows,
            .embed = {table, n->embed.by_position, out, n->embed.by_count, n->embed.padding}};
    }
    case NODE_STATE:
        return (frk_op){FRK_OP_STATE, rows, .state = {out}};
    case NODE_NORM:
        return (frk_op){FRK_OP_NORMALISE, rows, .normalise = {in, norm_of(p, id), out}};
    case NODE_ROPE: {
        frk_head_steps steps = head_steps_of(p, &(fused_segment){.rope = id}, n->rope.head_size);
        return (frk_op){FRK_OP_HEADS, rows, .heads = {in, steps, out}};
    }
    case NODE_STORE: {
        frk_head_steps steps = head_steps_of(p, &(fused_segment){.store = id}, n->store.head_size);
        return (frk_op){FRK_OP_HEADS, rows, .heads = {in, steps, out}};
    }
    case NODE_ATTENTION:
        return (frk_op){FRK_OP_ATTENTION, rows,
                        .attention = {in, node_at(p, n->inputs[1])->store.cache, n->attention.scale,
                                      n->attention.soft_cap, out}};
    case NODE_UNARY:
        return (frk_op){FRK_OP_UNARY, rows,
                        .unary = {in, n->unary.function, n->unary.parameter, out}};
    case NODE_BINARY:
        return (frk_op){FRK_OP_BINARY, rows,
                        .binary = {in, view_of(p, n->inputs[1], rows, WIDE), n->binary, out}};
    case NODE_ADD_NORM:
        return (frk_op){FRK_OP_ADD_NORM, rows,
                        .add_norm = {in, norm_of(p, n->add_norm.norm),
                                     view_of(p, n->inputs[1], rows, WIDE),
                                     vector_data(p, n->add_norm.scalar, 0), out}};
    case NODE_ROUTE:
        return (frk_op){FRK_OP_ROUTE, rows, .route = route_of(p, &n->route, in, out)};
    case NODE_LATENT_STORE:
    case NODE_LATENT_ATTENTION:
        return latent_operation(p, n, in, out);
    case NODE_MAMBA2:
        return (frk_op){FRK_OP_MAMBA2, rows, .mamba2 = mamba2_of(p, n, in, out)};
    case NODE_BIDIRECTIONAL:
        return (frk_op){FRK_OP_BIDIRECTIONAL, rows,
                        .bidirectional = bidirectional_of(p, n, in, out)};
    case NODE_POOL:
        return (frk_op){FRK_OP_POOL, rows, .pool = {in, n->pool, out}};
    case NODE_EXPERTS:
        return (frk_op){FRK_OP_EXPERTS, rows, .experts = experts_of(p, n, in, out)};
    default:
        return (frk_op){FRK_OP_REDUCE, rows, .reduce = {in, n->reduce, out}};
    }
}

static fr_status emit_node(program *p, node_id id, fr_error *error) {
    const node *n = node_at(p, id);
    if (n->fusion) {
        const fusion *fused = &p->graph->fusions.items[n->fusion - 1];
        frk_op op = {FRK_OP_LINEAR, rows_of(n), .linear = linear_of(p, fused, rows_of(n))};
        return push(p, fused->segments[0].linear, op, error);
    }
    if (n->absorbed || n->demand == DEMAND_NONE) {
        return FR_OK;
    }
    switch (n->kind) {
    case NODE_TENSOR:
    case NODE_SCRATCH:
    case NODE_SLICE:
        return FR_OK;
    case NODE_DENSE:
        return is_dense_already(p, n) ? FR_OK : emit_copies(p, id, error);
    case NODE_CONCAT:
        return emit_copies(p, id, error);
    case NODE_CALL:
        return emit_call(p, id, error);
    case NODE_ADD_NORM:
        return push(p, n->add_norm.norm, operation_of(p, id), error);
    case NODE_EXPERTS:
        return push(p, n->experts.unfused ? n->experts.unfused : id, operation_of(p, id), error);
    default:
        return push(p, id, operation_of(p, id), error);
    }
}

static fr_status emit_crossing(program *p, node_id id, fr_error *error) {
    const node *n = node_at(p, id);
    if (!n->crossing || n->demand == DEMAND_NONE) {
        return FR_OK;
    }
    frk_cross op = {view_of(p, id, rows_of(n), WIDE), n->cross_site};
    return push(p, id, (frk_op){FRK_OP_CROSS, rows_of(n), .cross = op}, error);
}

static void forget_calls(program *p) {
    while (p->calls.count > 0) {
        free(p->calls.items[--p->calls.count]);
    }
}

static fr_status emit(program *p, fr_error *error) {
    forget_calls(p);
    p->ops.count = p->origins.count = p->taps.count = 0;
    for (node_id id = 1; (size_t)id < p->graph->nodes.count; id++) {
        FR_TRY(emit_node(p, id, error));
        FR_TRY(emit_crossing(p, id, error));
        p->model_op_count = graph_is_drafting(p->graph, id) ? p->model_op_count : p->ops.count;
    }
    const draft_nodes *draft = &p->graph->draft;
    if (draft->first_node) {
        p->draft_first_state = kept_view(p, draft->first_state);
        p->draft_next_state = kept_view(p, draft->next_state);
        p->draft_logits = kept_view(p, draft->logits);
    }
    p->logits = kept_view(p, p->graph->logits);
    for (size_t i = 0; i < p->graph->taps.count; i++) {
        if (!ARRAY_PUSH(&p->taps, kept_view(p, p->graph->taps.items[i].value))) {
            return FR_FAIL_MEMORY(error);
        }
    }
    return FR_OK;
}

fr_status program_trace(program *p, const graph *g, fr_error *error) {
    *p = (program){.graph = g, .buffers = calloc(g->nodes.count, sizeof *p->buffers)};
    return p->buffers ? emit(p, error) : FR_FAIL_MEMORY(error);
}

fr_status program_bind(program *p, char *scratch, bool on_cuda, fr_error *error) {
    p->scratch = scratch;
    p->on_cuda = on_cuda;
    return emit(p, error);
}

frk_drafter program_drafter(const program *p) {
    frk_drafter drafter = {.op_count = (int32_t)(p->ops.count - p->model_op_count),
                           .logits = p->draft_logits,
                           .token_offsets = vector_data(p, p->graph->draft.token_offsets, 0)};
    for (size_t i = 0; i < p->graph->groups.count; i++) {
        drafter.group_count += p->graph->groups.items[i].of_drafter;
    }
    return drafter;
}

void program_release(program *p) {
    forget_calls(p);
    free(p->buffers);
    free(p->ops.items);
    free(p->origins.items);
    free(p->calls.items);
    free(p->taps.items);
}
