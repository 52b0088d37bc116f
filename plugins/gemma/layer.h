/* One decoder layer, and the norm that every part of a Gemma model uses. */
#ifndef FERRULE_GEMMA_LAYER_H
#define FERRULE_GEMMA_LAYER_H

#include "settings.h"

/* What a layer leaves for the later ones of its type. Starts as zeros. */
typedef struct layer_history {
    fr_rope_desc rope[LAYER_TYPE_COUNT];
    fr_value attention[LAYER_TYPE_COUNT]; /* of the last layer that has a cache */
} layer_history;

/* RMSNorm over each run of `size` elements, with the gain NAME.weight. */
fr_value gemma_norm(fr_graph *g, const settings *s, fr_value x, const char *name, int32_t size);

/* `embedding` is the layer's own embedding of the token, if the model has those. */
fr_value gemma_layer(fr_graph *g, const settings *s, int32_t layer, fr_value x, fr_value embedding,
                     layer_history *history);

#endif
