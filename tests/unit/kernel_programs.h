/* Operations with random weights, for the kernel tests to build programs from. */
#ifndef FERRULE_TESTS_KERNEL_PROGRAMS_H
#define FERRULE_TESTS_KERNEL_PROGRAMS_H

#include "kernel_rig.h"

extern const fr_dtype stored_types[3];

/* Plain, gated or residual. It has biases, and a norm if its input is float32 and it is not
 * residual. */
frk_linear make_linear(kernel_rig *rig, frk_epilogue epilogue, frk_view in, int32_t outputs,
                       fr_dtype type);

/* Queries, keys and values for a layer of the cache, with norms and rotation on the first two. */
frk_linear make_projections(kernel_rig *rig, frk_view in, frk_cache_layer cache, fr_dtype type);

/* These return the first output. */
frk_view add_linear(kernel_rig *rig, frk_row_set rows, frk_linear linear);
frk_view add_embedding(kernel_rig *rig, int32_t width);

/* From tokens to logits, through one layer for each geometry. Past the last layer's projections,
 * it runs on the output rows. */
void add_decoder(kernel_rig *rig, int32_t width, const frk_cache_group *geometries, int32_t count);

frk_view gathered(frk_view view);

#endif
