/* What the files behind fr_graph_api share. Each adds its own slots to the table. */
#ifndef FERRULE_GRAPH_BUILDER_H
#define FERRULE_GRAPH_BUILDER_H

#include "graph/graph.h"

/* Wide enough for any model, and small enough that sums of widths stay in int32_t. */
enum { MAX_WIDTH = 1 << 24 };

static inline graph *graph_of(fr_graph *handle) { return (graph *)handle; }

static inline bool builder_ok(const graph *g) { return g->fault.status == FR_OK; }

typedef ARRAY(fr_value) value_list;

/* Makes an empty graph ready for a plugin. */
fr_status builder_start(graph *g, fr_error *error);

/* What ext/taps.h gives for each layer and after the last; empty without it. The caller frees it.
 */
value_list builder_layer_inputs(graph *g, const hook_set *hooks);

/* Records a fault, with the current scope, unless one has stuck. Returns no value. */
__attribute__((format(printf, 3, 4))) fr_value builder_fail(graph *g, fr_status status,
                                                            const char *format, ...);
fr_value builder_fail_memory(graph *g);

/* Appends a node; no value if a fault has stuck. */
fr_value builder_add(graph *g, node added);

/* The width of a per-token value or a vector. For anything else it records a fault and returns 0.
 */
int32_t builder_operand(graph *g, fr_value value, const char *layer);

/* A weight or constant, or NULL and a fault. */
tensor *builder_tensor(graph *g, fr_value value, bool matrix, const char *role);

/* A vector of this length, or NULL and a fault. */
tensor *builder_vector(graph *g, fr_value value, int32_t size, const char *role);

static inline bool is_non_negative(float value) { return value >= 0 && isfinite(value); }

/* A weight from fr_stack, or NULL and a fault. */
tensor *builder_stack(graph *g, fr_value value, const char *role);

/* Copies a plugin's struct of any size; false and a fault if it cannot be read. */
bool builder_import(graph *g, void *ours, size_t size, const void *theirs, const char *type);

/* (vector + offset) * factor, as a derived tensor. */
fr_value builder_derive(graph *g, fr_value vector, float offset, float factor);

/* One row of a matrix, as a derived vector. */
fr_value builder_derive_row(graph *g, fr_value matrix, int32_t row);

/* A float32 matrix that takes over these elements, which are NULL if memory ran out. */
fr_value builder_constant_matrix(graph *g, float *elements, int32_t rows, int32_t columns);

/* The rows that a table gave by token, with those of refused tokens exchanged for their stand-ins'.
 */
fr_value builder_apply_stand_ins(graph *g, fr_value embedded, fr_value table);

/* Checks the widths of attention's queries, keys and values; false and a fault if they do not fit.
 */
bool builder_check_attention(graph *g, int32_t head_size, fr_value queries, fr_value keys,
                             fr_value values);

fr_value builder_dense(graph *g, fr_value value);

/* Names the value after the current scope, as a module's output is, if that name is free. */
fr_value builder_name_after_scope(graph *g, fr_value value);

/* The scope and the name joined by a dot; false and a fault if that is too long. */
bool builder_full_name(graph *g, const char *name, char full[FR_MAX_NAME]);

/* For the two maps from a full name to a value. Recalling an unknown name gives no value. */
void builder_remember(graph *g, json_object *map, const char *full_name, fr_value value);
fr_value builder_recall(json_object *map, const char *full_name);

void add_config_slots(fr_graph_api *api);
void add_weight_slots(fr_graph_api *api);
void add_layer_slots(fr_graph_api *api);
void add_expert_slots(fr_graph_api *api);
void add_latent_slots(fr_graph_api *api);
void add_state_slots(fr_graph_api *api);
void add_token_slots(fr_graph_api *api);
void add_adapter_slots(fr_graph_api *api);
void add_encoder_slots(fr_graph_api *api);

#endif
