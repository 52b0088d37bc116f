/* Token routing: the tokens of a sequence choose, row by row, among the adapters that the
 * architecture declared with fr_declare_adapter. Register it as FR_REQUIRED. */
#ifndef FERRULE_EXT_ROUTING_H
#define FERRULE_EXT_ROUTING_H

#include <ferrule/plugin/graph_api.h>

#define FR_ROUTING_HOOK "routing/1"

/* What becomes of one token. Never grows. */
typedef struct fr_routed_token {
    uint64_t carry;   /* for the next token. That of a sequence's first token is 0 */
    int32_t embedded; /* the id that fr_embed looks up */
    int32_t adapter;  /* as fr_declare_adapter numbered it, or 0 for none */
    /* Stands for the token in the prefix cache. Sequences whose keys agree up to a position must
     * cache the same up to there. The token itself is always right. */
    int32_t key;
    int32_t reserved; /* zero */
} fr_routed_token;

/* Arrives zeroed, and stays so for a model that needs no routing. */
typedef struct fr_token_router {
    uint32_t struct_size;
    uint32_t reserved; /* zero */
    /* [any] A pure function, of any id in the vocabulary. */
    fr_routed_token (*route)(const void *data, uint64_t carry, int32_t token);
    void *data;
    void (*release)(void *data); /* optional; called when the model closes or fails to open */
} fr_token_router;

typedef struct fr_routing_hook {
    uint32_t struct_size;
    uint32_t reserved; /* zero */
    /* [build] Called once the graph is built. It may read the config and refuse the model. */
    void (*create)(fr_graph *graph, fr_token_router *router);
} fr_routing_hook;

#endif
