/* Hidden-state taps: lets a host read the residual stream by layer number, through the "taps"
 * option, without knowing how the plugin names its values. */
#ifndef FERRULE_EXT_TAPS_H
#define FERRULE_EXT_TAPS_H

#include <ferrule/plugin/graph_api.h>

#define FR_TAPS_HOOK "taps/1"

typedef struct fr_taps_hook {
    uint32_t struct_size;
    uint32_t reserved; /* zero */
    /* [build] Called once the graph is built. Returns the stream as it enters this layer, or for
     * the layer count, as it leaves the last one. No value means that there is no such layer. */
    fr_value (*layer_input)(fr_graph *graph, int32_t layer);
} fr_taps_hook;

#endif
