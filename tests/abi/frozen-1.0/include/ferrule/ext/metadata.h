/* Backend-metadata overrides. The runtime derives how each group of attention layers is cached and
 * scheduled from the layers' own shapes; this hook changes that for one model. Register it as
 * FR_REQUIRED. An override takes effect or fails the load, and `ferrule inspect` shows it. */
#ifndef FERRULE_EXT_METADATA_H
#define FERRULE_EXT_METADATA_H

#include <ferrule/plugin/graph_api.h>

#define FR_METADATA_HOOK "metadata/1"

typedef struct fr_group_info {
    uint32_t struct_size;
    int32_t layer_count;
    const char *label; /* from fr_attention_desc; empty if it had none */
    int32_t heads;
    int32_t kv_heads;
    int32_t head_size;
    int32_t window;
} fr_group_info;

/* Arrives zeroed, and a field left zero keeps the derived setting. */
typedef struct fr_group_override {
    uint32_t struct_size;
    int32_t block_size; /* in tokens, up to 65536; the host can then choose no other */
    /* A host that asked for float32 by name conflicts with a narrower cache. */
    fr_dtype cache_dtype;
    /* The schedule's shape. Keys are cut at the multiples of split_tokens, itself a multiple of 16,
     * and the pieces are attended in parallel. One pass over a piece serves heads_per_task query
     * heads: at most 8, and a divisor of heads / kv_heads. */
    int32_t split_tokens;
    int32_t heads_per_task;
    fr_graph_capture graph_capture; /* the model follows the strictest of its groups and layers */
} fr_group_override;

typedef struct fr_metadata_hook {
    uint32_t struct_size;
    uint32_t reserved; /* zero */
    /* [build] Called for each group of attention layers once the graph is built. It may read the
     * config and refuse the model, but not add layers. The arguments live for the call. */
    void (*override_group)(fr_graph *graph, const fr_group_info *group, fr_group_override *changes);
} fr_metadata_hook;

#endif
