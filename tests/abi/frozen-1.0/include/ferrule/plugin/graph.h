/* Describing a forward pass. The plugin does not run it: the runtime compiles it for each device.
 *
 * Every call here is [build], copies what it is given, and returns values that are valid in this
 * graph alone. None returns an error. The first fault, such as widths that do not agree, sticks to
 * the graph and fails fr_model_open; after it, calls do nothing and return no value. */
#ifndef FERRULE_PLUGIN_GRAPH_H
#define FERRULE_PLUGIN_GRAPH_H

#include <ferrule/plugin/graph_api.h>
#include <stdarg.h>
#include <stdio.h>

#define FR_MAX_NAME 256

#define FR_PRINTF(format_index) __attribute__((format(printf, format_index, (format_index) + 1)))

/* Formats the enclosing function's variable arguments into a char array. */
#define FR_FORMAT_ARGUMENTS(text, pattern)                                                         \
    do {                                                                                           \
        va_list arguments;                                                                         \
        va_start(arguments, pattern);                                                              \
        (void)vsnprintf(text, sizeof(text), pattern, arguments);                                   \
        va_end(arguments);                                                                         \
    } while (0)

/* Refuses the model: FR_BAD_FILE for an inconsistent config, or FR_UNSUPPORTED. */
FR_PRINTF(3) static inline void fr_refuse(fr_graph *g, fr_status status, const char *pattern, ...) {
    char message[1024];
    FR_FORMAT_ARGUMENTS(message, pattern);
    g->api->refuse(g, status, message);
}

/* Adds to the warnings that the host shows. */
FR_PRINTF(2) static inline void fr_warn(fr_graph *g, const char *pattern, ...) {
    char message[1024];
    FR_FORMAT_ARGUMENTS(message, pattern);
    g->api->warn(g, message);
}

/* A prompt may not hold this token, such as the placeholder of an image. The model can still sample
 * it, and fr_embed then takes the row of `stand_in`, which may be the token itself. Call it before
 * fr_embed. */
static inline void fr_refuse_token(fr_graph *g, int32_t token, int32_t stand_in,
                                   const char *reason) {
    g->api->refuse_token(g, token, stand_in, reason);
}

/* False once a fault has stuck. Test it in loops whose length comes from the config. */
static inline int32_t fr_ok(fr_graph *g) { return g->api->ok(g); }

/* The host's "max_context", or 0 if it leaves the choice to the model. */
static inline int32_t fr_requested_context(fr_graph *g) { return g->api->requested_context(g); }

/* The longest sequence that this graph is right for. Every architecture must call it. */
static inline void fr_set_context(fr_graph *g, int64_t tokens) { g->api->set_context(g, tokens); }

/* Marks the result. Its width is the vocabulary. Every architecture must call this or
 * fr_set_hidden.
 */
static inline void fr_set_logits(fr_graph *g, fr_value logits) { g->api->set_logits(g, logits); }

/* Whether the host or the folder asks for embeddings, so that the checkpoint may have no head. */
static inline int32_t fr_wants_embeddings(fr_graph *g) { return g->api->wants_embeddings(g); }

/* Ends a model that has no logits with its last hidden states, for ext/pooling.h. */
static inline void fr_set_hidden(fr_graph *g, fr_value hidden, int64_t vocabulary) {
    g->api->set_hidden(g, hidden, vocabulary);
}

/* Adapters that are part of the checkpoint */

/* Returns its number, from 1 up. ext/routing.h chooses among them. The control token is only for
 * telling users, and may be -1. */
static inline int32_t fr_declare_adapter(fr_graph *g, const char *name, int32_t control_token) {
    return g->api->declare_adapter(g, name, control_token);
}

/* Has the plugin that registered this name with ext/transform.h change the graph once it is built.
 */
static inline void fr_request_transform(fr_graph *g, const char *name) {
    g->api->request_transform(g, name);
}

/* Names */

/* Until the matching fr_leave, the names of weights and values begin with this one and a dot. */
FR_PRINTF(2) static inline void fr_enter(fr_graph *g, const char *pattern, ...) {
    char name[FR_MAX_NAME + 1];
    FR_FORMAT_ARGUMENTS(name, pattern);
    g->api->enter(g, name);
}

static inline void fr_leave(fr_graph *g) { g->api->leave(g); }

/* Names a value so that a host can tap it, and returns it. Costs nothing at run time. */
static inline fr_value fr_name(fr_graph *g, fr_value value, const char *name) {
    return g->api->name(g, value, name);
}

/* The value with this full name; no value, and no fault, if there is none. */
FR_PRINTF(2) static inline fr_value fr_find(fr_graph *g, const char *pattern, ...) {
    char name[FR_MAX_NAME + 1];
    FR_FORMAT_ARGUMENTS(name, pattern);
    return g->api->find(g, name);
}

/* A value's length, or a matrix's columns; 1 after a fault, so that dividing by it is safe. */
static inline int32_t fr_width(fr_graph *g, fr_value value) { return g->api->width(g, value); }

/* Weights. The checkpoint must hold each in this shape, dimensions of size 1 aside. Declaring one
 * twice gives the same weight. */

/* A checkpoint may leave this prefix, such as "transformer.", off the full names that begin with
 * it. The graph's names keep it either way. Call it before naming any weight. */
static inline void fr_optional_prefix(fr_graph *g, const char *prefix) {
    g->api->stored_prefix(g, prefix, "");
}

/* A checkpoint may have `stored` in the place of this prefix. A name is tried as it is, and then in
 * each such spelling, in the order of these calls. Make them before naming any weight. */
static inline void fr_stored_prefix(fr_graph *g, const char *prefix, const char *stored) {
    g->api->stored_prefix(g, prefix, stored);
}

/* False for every name if the model has dummy weights, or none. */
static inline int32_t fr_has_weight(fr_graph *g, const char *name) {
    return g->api->has_weight(g, name);
}

static inline fr_value fr_matrix(fr_graph *g, const char *name, int64_t rows, int64_t columns) {
    return g->api->matrix(g, name, rows, columns);
}

/* A matrix of [rows, columns] that the checkpoint holds as [columns, rows]. It is turned as it is
 * loaded, and is then like any other. */
static inline fr_value fr_transposed_matrix(fr_graph *g, const char *name, int64_t rows,
                                            int64_t columns) {
    return g->api->transposed_matrix(g, name, rows, columns);
}

/* A matrix for each expert: one tensor of [count, rows, columns]. If the name holds a "*", as in
 * "experts.*.up_proj.weight", it is `count` tensors, with their index in that place. */
static inline fr_value fr_stack(fr_graph *g, const char *name, int64_t count, int64_t rows,
                                int64_t columns) {
    return g->api->stack(g, name, count, rows, columns);
}

/* Another name by which an update or a reload may bring a weight, such as the one that a trainer
 * has for it in memory. For a stack, a "*" in it stands for each matrix's index. */
static inline void fr_alias(fr_graph *g, fr_value weight, const char *name) {
    g->api->alias(g, weight, name, 0, 0);
}

/* Likewise for a stack, where the matrices of that name have another number of rows. The shorter
 * kind lies within the longer, from first_row on. */
static inline void fr_alias_rows(fr_graph *g, fr_value stack, const char *name, int64_t rows,
                                 int64_t first_row) {
    g->api->alias(g, stack, name, rows, first_row);
}

/* Makes the name an alias of the matrix and returns true, unless the checkpoint has a tensor of
 * that name which is not a copy of the matrix: fine-tuning can untie what a config says is tied. */
static inline int32_t fr_tie(fr_graph *g, fr_value matrix, const char *name) {
    return g->api->tie(g, matrix, name);
}

/* A vector can stand wherever a value can, as the same vector for every token. */
static inline fr_value fr_vector(fr_graph *g, const char *name, int64_t size) {
    return g->api->vector(g, name, size);
}

/* One row of a weight from fr_matrix, as a vector. */
static inline fr_value fr_row(fr_graph *g, fr_value matrix, int64_t index) {
    return g->api->row(g, matrix, index);
}

/* A vector that the plugin computed from the config. */
static inline fr_value fr_constant(fr_graph *g, const float *elements, int64_t size) {
    return g->api->constant(g, elements, size);
}

/* Tensors whose full name matches this shell pattern may be in the checkpoint unused. Any other
 * unused tensor is reported to the host. */
static inline void fr_ignore(fr_graph *g, const char *pattern) { g->api->ignore(g, pattern); }

/* Built-in layers */

/* The table's row for each token's id, or for its position. */
static inline fr_value fr_embed(fr_graph *g, fr_value table, fr_embed_index index) {
    return g->api->embed(g, table, index);
}

/* The table's row padding + n for the nth token of a sequence, counting from 1. The token whose id
 * is `padding` is not counted, and takes row `padding`. Each sequence must come whole in one step.
 */
static inline fr_value fr_embed_by_count(fr_graph *g, fr_value table, int32_t padding) {
    return g->api->embed_by_count(g, table, padding);
}

/* matrix * x + bias, for a matrix of [outputs, inputs]. The bias is optional. */
static inline fr_value fr_matmul(fr_graph *g, fr_value x, fr_value matrix, fr_value bias) {
    return g->api->matmul(g, x, matrix, bias);
}

/* What the next two share. `declare` is fr_matrix or fr_transposed_matrix. */
static inline fr_value
fr_linear_with(fr_graph *g, fr_value x, const char *name, int64_t outputs, int32_t biased,
               fr_value (*declare)(fr_graph *g, const char *name, int64_t rows, int64_t columns)) {
    fr_enter(g, "%s", name);
    fr_value matrix = declare(g, "weight", outputs, fr_width(g, x));
    fr_value bias = {0};
    if (biased) {
        bias = fr_vector(g, "bias", outputs);
    }
    fr_value y = fr_matmul(g, x, matrix, bias);
    fr_leave(g);
    return y;
}

/* fr_matmul with the weights NAME.weight and, if biased, NAME.bias. */
static inline fr_value fr_linear(fr_graph *g, fr_value x, const char *name, int64_t outputs,
                                 int32_t biased) {
    return fr_linear_with(g, x, name, outputs, biased, fr_matrix);
}

/* The same, where NAME.weight is stored as [inputs, outputs]. */
static inline fr_value fr_transposed_linear(fr_graph *g, fr_value x, const char *name,
                                            int64_t outputs, int32_t biased) {
    return fr_linear_with(g, x, name, outputs, biased, fr_transposed_matrix);
}

static inline fr_value fr_norm(fr_graph *g, fr_value x, fr_norm_desc desc) {
    desc.struct_size = sizeof desc;
    return g->api->norm(g, x, &desc);
}

/* RMSNorm over each run of `size` elements, with the gain NAME.weight. */
static inline fr_value fr_rms_norm(fr_graph *g, fr_value x, const char *name, int32_t size,
                                   float epsilon) {
    fr_enter(g, "%s", name);
    fr_norm_desc desc = {0, size, epsilon, 0, fr_vector(g, "weight", size), {0}, 0, 0};
    fr_value y = fr_norm(g, x, desc);
    fr_leave(g);
    return y;
}

/* LayerNorm over each run of `size` elements, with the gain NAME.weight and, if biased, NAME.bias.
 */
static inline fr_value fr_layer_norm(fr_graph *g, fr_value x, const char *name, int32_t size,
                                     float epsilon, int32_t biased) {
    fr_enter(g, "%s", name);
    fr_norm_desc desc = {0, size, epsilon, 1, fr_vector(g, "weight", size), {0}, 0, 0};
    if (biased) {
        desc.bias = fr_vector(g, "bias", size);
    }
    fr_value y = fr_norm(g, x, desc);
    fr_leave(g);
    return y;
}

static inline fr_value fr_rope(fr_graph *g, fr_value x, fr_rope_desc desc) {
    desc.struct_size = sizeof desc;
    return g->api->rope(g, x, &desc);
}

/* Stores the keys and values in the cache, and attends over all that it holds for the sequence. */
static inline fr_value fr_attention(fr_graph *g, fr_value queries, fr_value keys, fr_value values,
                                    fr_attention_desc desc) {
    desc.struct_size = sizeof desc;
    return g->api->attention(g, queries, keys, values, &desc);
}

/* Attends over the cache of an earlier layer, with that layer's settings and as many query heads,
 * and stores nothing. `source` is what fr_attention returned for that layer. */
static inline fr_value fr_shared_attention(fr_graph *g, fr_value queries, fr_value source) {
    return g->api->shared_attention(g, queries, source);
}

/* Only for a model that embeds. */
static inline fr_value fr_bidirectional_attention(fr_graph *g, fr_value queries, fr_value keys,
                                                  fr_value values, fr_bidirectional_desc desc) {
    desc.struct_size = sizeof desc;
    return g->api->bidirectional_attention(g, queries, keys, values, &desc);
}

static inline fr_value fr_latent_attention(fr_graph *g, fr_value queries, fr_value compressed,
                                           fr_latent_attention_desc desc) {
    desc.struct_size = sizeof desc;
    return g->api->latent_attention(g, queries, compressed, &desc);
}

/* Its state is float32, and lives in a recurrent cache group. */
static inline fr_value fr_mamba2(fr_graph *g, fr_value projected, fr_mamba2_desc desc) {
    desc.struct_size = sizeof desc;
    return g->api->mamba2(g, projected, &desc);
}

/* From a score for each expert, a routing: the ids of the chosen ones, and then their weights. */
static inline fr_value fr_route(fr_graph *g, fr_value scores, fr_route_desc desc) {
    desc.struct_size = sizeof desc;
    return g->api->route(g, scores, &desc);
}

/* The weighted sum of the chosen experts' outputs; no other expert is read. The routing may be any
 * value that is laid out as fr_route's. An id that names no expert makes the row NaN. */
static inline fr_value fr_experts(fr_graph *g, fr_value x, fr_value routing, fr_experts_desc desc) {
    desc.struct_size = sizeof desc;
    return g->api->experts(g, x, routing, &desc);
}

static inline fr_value fr_unary(fr_graph *g, fr_unary_function function, fr_value x,
                                float parameter) {
    return g->api->unary(g, function, x, parameter);
}

/* The widths are equal, or one is 1 and is repeated. */
static inline fr_value fr_binary(fr_graph *g, fr_binary_function function, fr_value left,
                                 fr_value right) {
    return g->api->binary(g, function, left, right);
}

static inline fr_value fr_add(fr_graph *g, fr_value left, fr_value right) {
    return fr_binary(g, FR_ADD, left, right);
}

static inline fr_value fr_multiply(fr_graph *g, fr_value left, fr_value right) {
    return fr_binary(g, FR_MULTIPLY, left, right);
}

static inline fr_value fr_scale(fr_graph *g, fr_value x, float factor) {
    return fr_unary(g, FR_SCALE, x, factor);
}

/* fr_scale, with the factor first rounded to the dtype that the model runs in, for a reference that
 * keeps the factor in that type. */
static inline fr_value fr_rounded_scale(fr_graph *g, fr_value x, float factor) {
    return g->api->rounded_scale(g, x, factor);
}

/* Cuts each vector into equal runs, and reduces each run to one element. */
static inline fr_value fr_reduce(fr_graph *g, fr_reduce_function function, fr_value x,
                                 int64_t runs) {
    return g->api->reduce(g, function, x, runs);
}

static inline fr_value fr_slice(fr_graph *g, fr_value x, int64_t first, int64_t width) {
    return g->api->slice(g, x, first, width);
}

static inline fr_value fr_concat(fr_graph *g, fr_value left, fr_value right) {
    return g->api->concat(g, left, right);
}

/* Uses a layer that any plugin registered. */
static inline fr_value fr_call_layer(fr_graph *g, const char *layer, fr_call call) {
    call.struct_size = sizeof call;
    return g->api->call_layer(g, layer, &call);
}

#endif
