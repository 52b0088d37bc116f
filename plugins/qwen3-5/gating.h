/* Gated attention projects each head to [query | gate]. The built-in layers cannot part such pairs
 * in one operation, so two registered layers do. Their one integer is the head's size. */
#ifndef QWEN3_5_GATING_H
#define QWEN3_5_GATING_H

#include "portable.h"

#include <ferrule/plugin.h>

#define QUERIES_LAYER "qwen3_5.queries" /* of the pairs */
#define GATE_LAYER "qwen3_5.gate"       /* of the pairs and a value x: x * sigmoid(gate) */

void add_gating_layers(fr_registry *registry);

EXTERN_C int32_t queries_on_cuda(float *out, const float *pairs, int32_t rows, int32_t width,
                                 int32_t head_size, void *stream);
EXTERN_C int32_t gate_on_cuda(float *out, const float *pairs, const float *x, int32_t rows,
                              int32_t width, int32_t head_size, void *stream);

#endif
