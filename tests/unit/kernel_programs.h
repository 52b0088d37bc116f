/* Operations with random weights, for the kernel tests to build programs from. */
#ifndef FERRULE_TESTS_KERNEL_PROGRAMS_H
#define FERRULE_TESTS_KERNEL_PROGRAMS_H

#include "kernel_rig.h"

extern const fr_dtype stored_types[3];

/* Plain, gated or residual. It has biases, and a norm if its input is float32 and it is not
 * residual. */
frk_linear make_linear(kernel_rig *rig, frk_epilogue epilogue, frk_view in, int32_t outputs,
                       frk_format type);

/* Queries, keys and values for a layer of the cache, with norms and rotation on the first two. */
frk_linear make_projections(kernel_rig *rig, frk_view in, frk_cache_layer cache, frk_format type);

/* These return the first output. */
frk_view add_linear(kernel_rig *rig, frk_row_set rows, frk_linear linear);
frk_view add_embedding(kernel_rig *rig, int32_t width);

typedef struct expert_shape {
    int32_t inputs; /* and outputs */
    int32_t width;
    int32_t count;
    int32_t chosen;
    frk_format type;
} expert_shape;

/* Gated, with a norm. The gate and up matrices are halves of one tensor. */
frk_experts make_experts(kernel_rig *rig, frk_view in, frk_view routing, expert_shape shape);
frk_stack make_stack(kernel_rig *rig, int32_t count, int32_t rows, int32_t columns,
                     frk_format type);
frk_view add_experts(kernel_rig *rig, frk_row_set rows, frk_experts experts);
/* Renormalised and scaled. */
frk_view add_route(kernel_rig *rig, frk_row_set rows, frk_view scores, int32_t chosen);
/* With a gain and a scalar. */
frk_view add_post_norm(kernel_rig *rig, frk_row_set rows, frk_view residual, frk_view in);

/* From tokens to logits, through one layer for each geometry. Past the last layer's projections,
 * it runs on the output rows. */
void add_decoder(kernel_rig *rig, int32_t width, const frk_cache_group *geometries, int32_t count);

frk_view gathered(frk_view view);

#endif
