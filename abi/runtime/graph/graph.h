/* A model's forward pass as the plugin described it, and the passes that prepare it for a device:
 *
 *   graph_build -> graph_attach_pooler -> graph_apply_transforms -> graph_choose_formats
 *   -> graph_find_demand -> graph_assign_groups -> graph_fuse -> graph_number_sites -> program.h */
#ifndef FERRULE_GRAPH_GRAPH_H
#define FERRULE_GRAPH_GRAPH_H

#include "checkpoint/tensor_table.h"
#include "registry/registry.h"

#include <ferrule/plugin/graph.h>

enum {
    MAX_BLOCK_SIZE = 65536,
    MAX_STATE_FLOATS = 1 << 30, /* of one block */
    MAX_CONTEXT = 1 << 24,      /* past this, float32 cannot tell one position from the next */
};

/* An index into the nodes. A node's inputs come before it, and 0 is none. */
typedef int32_t node_id;

typedef enum node_kind {
    NODE_NONE,
    NODE_TENSOR,
    NODE_SCRATCH, /* a registered layer's, as its last input */
    NODE_EMBED,
    NODE_STATE, /* what a drafter's row starts from */
    NODE_LINEAR,
    NODE_NORM,
    NODE_ROPE,
    NODE_STORE,     /* puts its input in the cache */
    NODE_ATTENTION, /* of queries, a store of keys and a store of values */
    NODE_UNARY,
    NODE_BINARY,
    NODE_REDUCE,
    NODE_SLICE,
    NODE_CONCAT,
    NODE_DENSE, /* its input, contiguous and on this node's rows: a copy only if need be */
    NODE_CALL,
    NODE_ROUTE,
    NODE_EXPERTS, /* of a value and a routing */
    NODE_LATENT_STORE,
    NODE_LATENT_ATTENTION, /* of queries and a latent store */
    NODE_MAMBA2,
    NODE_BIDIRECTIONAL, /* attention of queries, keys and values */
    NODE_POOL,
    NODE_ADD_NORM, /* of a branch and a residual; only fusion makes these */
} node_kind;

/* The rows on which a value must be computed. */
typedef enum demand { DEMAND_NONE, DEMAND_OUTPUT_ROWS, DEMAND_ALL_ROWS } demand;

/* What a shadow row's value takes from its base row's, once both are computed. */
typedef enum crossing { CROSSING_NONE, CROSSING_COPY, CROSSING_DELTA } crossing;

typedef struct node {
    node_kind kind;
    int32_t width;
    int32_t input_count;
    node_id inputs[FR_MAX_LAYER_INPUTS + 1]; /* the values; weights are in the settings below */
    char *scope;
    bool shares_stores; /* attention over those of an earlier layer */
    union {
        size_t tensor; /* an index into the table */
        struct {
            node_id table;
            bool by_position;
            bool by_count;
            int32_t padding;
        } embed;
        struct {
            node_id matrix, bias;
            int32_t first_row; /* of both, when only a slice of the product is used */
            node_id whole;     /* the product that it then is a slice of */
            int32_t site;      /* 0 unless it runs in the model's own pass */
        } linear;
        fr_norm_desc norm;
        fr_rope_desc rope;
        struct {
            frk_destination destination;
            int32_t head_size;
            frk_cache_layer cache;
            bool placed; /* `cache` is set */
        } store;
        fr_attention_desc attention; /* its label is owned here, and never NULL */
        struct {
            fr_unary_function function;
            float parameter;
            bool rounded; /* to the compute type, once that is known */
        } unary;
        fr_binary_function binary;
        fr_reduce_function reduce;
        int32_t slice_first;
        struct {
            fr_latent_attention_desc desc;
            frk_cache_layer cache;
        } latent; /* of both its kinds */
        fr_mamba2_desc mamba2;
        fr_bidirectional_desc bidirectional;
        fr_pool_function pool;
        fr_route_desc route;
        struct {
            node_id gate, up, down; /* stacks; the first two are one if they are joined */
            bool joined;
            fr_unary_function activation;
            node_id norm;    /* absorbed, before the input */
            node_id unfused; /* once it has taken in a sum: then its third input is the residual */
            float scale;
        } experts;
        struct {
            node_id norm, scalar;
        } add_norm;
        struct {
            const registered_layer *layer;
            int32_t integers[FR_MAX_LAYER_SETTINGS];
            float reals[FR_MAX_LAYER_SETTINGS];
            int32_t cpu_tasks;
        } call;
    };

    frk_state_layer state; /* its place is set with the groups */
    crossing crossing;
    int32_t cross_site;

    demand demand;
    int32_t uses;   /* by nodes in demand */
    bool absorbed;  /* a fusion computes it, or has no need of it */
    int32_t fusion; /* 1 + the index of the fusion that runs in this node's place, or 0 */
} node;

/* One product of a fusion, with the nodes that its epilogue absorbs. */
typedef struct fused_segment {
    node_id linear, norm, rope, store;
    node_id result; /* the value that it yields, unless it is stored */
} fused_segment;

typedef struct fusion {
    node_id input;
    node_id norm; /* absorbed, between the input and the products */
    frk_epilogue epilogue;
    fr_unary_function activation;
    node_id residual;
    float scale;
    int32_t head_size;
    int32_t segment_count;
    fused_segment segments[FRK_MAX_SEGMENTS];
} fusion;

typedef struct cache_group {
    const char *label;
    int32_t layer_count;
    frk_cache_group shape; /* with the preferred block size, and no pages */
    fr_graph_capture graph_capture;
    fr_group_override overrides;
    bool of_drafter;
} cache_group;

typedef struct tap {
    char name[FR_MAX_NAME];
    node_id value;
} tap;

typedef struct refused_token {
    int32_t id;
    int32_t stand_in;
    char *reason;
} refused_token;

typedef struct declared_adapter {
    char *name;
    int32_t control_token;
} declared_adapter;

/* An fr_delta, with its weights as indices into its graph's table. */
typedef struct delta {
    int32_t site;
    int32_t adapter;
    size_t down, up;
    int32_t rank;
    float scale;
} delta;

typedef ARRAY(delta) delta_list;

/* The names of a drafter's weights and values begin with this and a dot. */
#define DRAFTER_SCOPE "draft"

/* A drafter's network, in the terms of ext/drafter.h. All zero without one. */
typedef struct draft_nodes {
    node_id first_node; /* those from here on are its pass */
    node_id first_state;
    node_id next_state;
    node_id logits;
    node_id token_offsets;
} draft_nodes;

/* What a pooler reads, and what it has said. All zero in a model that generates. */
typedef struct pooling {
    const fr_pooling_hook *hook;
    const char *folder;
    checkpoint *files;      /* NULL if the model has no weights to read */
    json_object *documents; /* while the hook runs: the configs that it has read */
    json_object *prompts;   /* by name */
    char *default_prompt;   /* a name, or NULL */
    json_object *modules; /* the folders that it took weights from, each with its prefix after it */
    fr_pooler made;
} pooling;

/* Bytes of weights, for one step. */
typedef struct weight_traffic {
    size_t shared; /* by all its rows */
    size_t experts;
    size_t experts_of_row;
} weight_traffic;

typedef struct graph {
    fr_graph handle;
    fr_graph_api api;
    fr_error fault;    /* the first; its status is FR_OK until then */
    bool attaching;    /* the model's own part is finished, and another plugin adds to it */
    bool sealed;       /* the build function has returned */
    bool weights_only; /* a transform is running */

    const fr_runtime *runtime;
    json_object *config;
    const char *config_name;
    json_object *unread_keys; /* if set, reading a top-level key of the config removes it here */
    const checkpoint *files;
    int32_t requested_context;
    bool embeds; /* by the host's wish or the folder's, and once built also for lack of logits */
    bool whole_sequences; /* some layer needs all of a sequence's tokens in one step */
    tensor_table *table;
    const struct graph *adapted; /* the model's, if this graph is only an adapter's weights */

    /* Where fr_config_key last was, so that listing a map takes one pass. It holds the map. */
    struct {
        json_object *map;
        struct lh_entry *entry;
        int32_t index;
    } key_cursor;
    char config_section[FR_MAX_NAME]; /* a key, or empty */
    char scope[FR_MAX_NAME];
    ARRAY(size_t) scope_lengths;
    json_object *values_by_name;
    json_object *weights_by_name;

    ARRAY(node) nodes;
    int32_t own_node_count; /* the first ones, which the architecture made */
    int32_t context;
    int32_t vocabulary;
    node_id logits; /* or the embedding */
    node_id hidden;
    pooling pooling;
    ARRAY(char *) warnings;
    ARRAY(tap) taps;
    draft_nodes draft;
    ARRAY(refused_token) refused_tokens;

    ARRAY(declared_adapter) adapters;
    ARRAY(const fr_transform_hook *) transforms;
    delta_list deltas;
    ARRAY(int32_t) invocation;
    bool has_shadows;

    ARRAY(cache_group) groups;
    fr_graph_capture graph_capture;
    ARRAY(fusion) fusions;
    int32_t site_count; /* site 0, which is none, included */
} graph;

static inline node *graph_node(const graph *g, node_id id) { return &g->nodes.items[id]; }

static inline tensor *graph_tensor(const graph *g, node_id id) {
    return &g->table->tensors.items[graph_node(g, id)->tensor];
}

static inline bool graph_is_drafting(const graph *g, node_id id) {
    return g->draft.first_node && id >= g->draft.first_node;
}

/* Has the architecture describe itself. The caller has set the members from `runtime` to `table`,
 * and releases the graph whether or not this succeeds. */
fr_status graph_build(graph *g, const architecture *builder, fr_error *error);
void graph_release(graph *g);

/* Hands on a fault that has stuck, as after calling a hook. */
fr_status graph_status(const graph *g, fr_error *error);

/* Those that the architecture asked for. */
fr_status graph_apply_transforms(graph *g, const hook_set *hooks, fr_error *error);

/* As graph_build, for an adapter's folder. The caller has set `adapted` too. */
fr_status graph_describe_adapter(graph *g, const fr_transform_hook *hook, fr_error *error);

/* Keeps a value for the host: `which` is a layer's number or a value's name. */
fr_status graph_add_tap(graph *g, const hook_set *hooks, json_object *which, fr_error *error);

/* The part of the config that the plugin is reading. */
json_object *graph_config(const graph *g);

/* Why a prompt may not hold this token, or NULL if it may. */
const char *graph_token_refusal(const graph *g, int32_t token);

/* Marks the matrices of the graph so far that the host may have quantised: those of products and
 * experts, but for tables, routers and the head. */
void graph_mark_quantisable(graph *g);

/* Once the weights are matched. `wanted` is 0, or the format that the host asks for. `left_plain`
 * lists the matrices whose width that does not fit. */
fr_status graph_choose_formats(graph *g, frk_format wanted, name_list *left_plain, fr_error *error);

/* Settles the factors of fr_rounded_scale. */
void graph_round_factors(graph *g, fr_dtype compute);

/* Asks a pooler where the model is. The caller has set `runtime`, `table`, and the hook and folder
 * of `pooling` in a graph that serves nothing else, releases it, and frees the path. */
fr_status graph_locate_model(graph *g, char **path, fr_error *error);

/* Makes the embedding the result. The caller has set the hook, folder and files of `pooling`. */
fr_status graph_attach_pooler(graph *g, fr_error *error);

/* The product that the logits come from, or NULL. */
const node *graph_head(const graph *g);

bool graph_drafter_recognises(graph *g, const fr_drafter_hook *hook, json_object *config);

/* Comes after the taps, since all that follows is the drafter's. The caller releases `made` whether
 * or not this succeeds. */
fr_status graph_attach_drafter(graph *g, const hook_set *hooks, const fr_drafter_hook *hook,
                               json_object *config, fr_drafter *made, fr_error *error);

/* Of the model's pass or the drafter's, once fused. */
weight_traffic graph_traffic(const graph *g, bool of_drafter);

fr_status graph_find_demand(graph *g, fr_error *error);

/* Puts the layers that have state into recurrent groups of at most this many; 0 is any number. */
fr_status graph_assign_states(graph *g, int32_t layers_per_group, fr_error *error);

static inline bool graph_has_state(const graph *g) {
    return g->groups.count > 0 && g->groups.items[0].shape.state_floats;
}

/* Derives the groups of attention layers, lets the plugin override them, and sets graph_capture.
 * With compute_is_named, the host asked for that type by name. */
fr_status graph_assign_groups(graph *g, const hook_set *hooks, fr_dtype compute,
                              bool compute_is_named, fr_error *error);

/* The name of a registered layer in use that has no function for the device, or NULL. */
const char *graph_missing_layer(const graph *g, bool on_cuda);

size_t cache_group_token_bytes(const cache_group *group);
size_t cache_group_state_bytes(const cache_group *group);

/* Gives every linear node a fusion; without `merge`, one that holds that node alone. */
fr_status graph_fuse(graph *g, bool merge, fr_error *error);

void graph_number_sites(graph *g);

/* Writes site_count entries for one of the adapters that have these deltas, whose weights are in
 * `table`. Until those are on a device, it only checks that each delta can be applied. */
fr_status graph_bind_deltas(const graph *g, const tensor_table *table, const delta_list *deltas,
                            int32_t adapter, frk_delta *sites, fr_error *error);

#endif
