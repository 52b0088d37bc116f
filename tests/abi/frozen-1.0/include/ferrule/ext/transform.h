/* Graph transforms: how an adapter changes another plugin's model. Each row of a step has one
 * adapter or none, and gets that adapter's low-rank deltas. A row without one costs nothing more.
 *
 * A transform belongs to no architecture, so register it with a NULL model_type, as FR_REQUIRED. */
#ifndef FERRULE_EXT_TRANSFORM_H
#define FERRULE_EXT_TRANSFORM_H

#include <ferrule/plugin/graph_api.h>

#define FR_TRANSFORM_HOOK "transform/1"

#define FR_MAX_RANK 512

/* One of the model's products, or a named slice of one. Never grows. */
typedef struct fr_product {
    const char *name; /* its weight's without ".weight", or its value's */
    int32_t site;     /* the same under each of its names, and in each spelling of a checkpoint */
    int32_t inputs;
    int32_t outputs;
    int32_t reserved;
} fr_product;

/* Adds scale * up(down x) to a site's result, on the rows of one adapter. */
typedef struct fr_delta {
    uint32_t struct_size;
    int32_t site;
    int32_t adapter; /* as fr_declare_adapter numbered it; 1 in `load` */
    /* Weights of [r, inputs] and [outputs, r]. Of a stack, the adapter takes matrix adapter - 1. */
    fr_value down;
    fr_value up;
    int32_t rank; /* how much of r is used: 1 to FR_MAX_RANK */
    float scale;
} fr_delta;

/* The model that is changed. Lives for the call. Faults stick to the graph. */
typedef struct fr_transform_target {
    uint32_t struct_size;
    int32_t product_count;
    const fr_product *products;
    void (*attach)(fr_graph *graph, const fr_delta *delta);

    /* For `load` alone. */
    const char *const *ignored; /* the model's patterns from fr_ignore; ends with NULL */
    /* The adapter begins at the last place where these ids stand in a prompt, not at its start. */
    void (*set_invocation)(fr_graph *graph, const int32_t *tokens, int32_t count);

    /* For `apply` alone. */
    int32_t adapter_count;
    int32_t layer_count;
    const fr_value *layer_inputs; /* from ext/taps.h: layer_count + 1 values, or NULL */
    const fr_value *routings;     /* those given to fr_experts; ends with no value */
    /* Moves the model's adapters to a second stream. A row that has an adapter, and whose logits
     * are wanted, is then run twice in the same operations. Its base row has no deltas, and alone
     * writes the cache and the taps. Its shadow row has the deltas, and gives the logits. */
    void (*add_stream)(fr_graph *graph);
    /* From then on, a shadow row takes this value from its base row. */
    void (*share)(fr_graph *graph, fr_value value);
    /* Returns a new site, whose input is this value in the base row, and whose result is this value
     * in the shadow row. */
    int32_t (*cross)(fr_graph *graph, fr_value value);
} fr_transform_target;

/* It has `apply`, `load` or both. Their strings live as long as the process. */
typedef struct fr_transform_hook {
    uint32_t struct_size;
    uint32_t reserved; /* zero */
    const char *name;
    /* [build] For adapters in the model's own checkpoint. Called once the graph is built, if the
     * architecture asked for this transform with fr_request_transform. */
    void (*apply)(fr_graph *graph, const fr_transform_target *target);
    /* [build] For an adapter in a folder that has config_file. The graph is a new one, with that
     * config and the tensors of weights_file, a safetensors file. It takes weights and no layers. A
     * tensor that is neither declared nor ignored fails the load. */
    void (*load)(fr_graph *graph, const fr_transform_target *target);
    const char *config_file;
    const char *weights_file;
} fr_transform_hook;

#endif
