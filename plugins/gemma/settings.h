/* What a Gemma config says, whichever generation it is of and however it is spelled. */
#ifndef FERRULE_GEMMA_SETTINGS_H
#define FERRULE_GEMMA_SETTINGS_H

#include <ferrule/plugin.h>
#include <stdbool.h>

/* A text model, with the defaults of its config class. */
typedef struct family {
    int32_t generation;
    int32_t vocabulary;
    int32_t layers;
    int32_t context;
    int32_t window;
    bool has_extras; /* per-layer embeddings and experts */
} family;

typedef enum layer_type { SLIDING, FULL, LAYER_TYPE_COUNT } layer_type;

typedef struct settings {
    const family *family;
    int32_t vocabulary;
    int32_t hidden;
    int32_t layers;
    int32_t caching_layers; /* the later ones read the caches of these */
    int32_t heads;
    int32_t context;
    int32_t per_layer_width; /* of the per-layer embeddings; 0 if there are none */
    int32_t experts;         /* 0 if there are none */
    int32_t chosen_experts;
    int32_t expert_width;
    bool attention_bias;
    bool bidirectional;
    fr_unary_function activation;
    float epsilon;
    float score_scale;
    float score_cap; /* 0 is none */
} settings;

typedef struct layer_shape {
    layer_type type;
    int32_t window;
    int32_t head_size;
    int32_t kv_heads;
    int32_t mlp_width;
    bool shares_cache;
    bool values_from_keys; /* k_proj serves as v_proj too */
} layer_shape;

settings read_settings(fr_graph *g, const family *f);
layer_shape read_layer_shape(fr_graph *g, const settings *s, int32_t layer);
fr_rope_desc read_rope(fr_graph *g, const settings *s, const layer_shape *shape);

/* 0 if the logits are not capped. */
float read_logit_cap(fr_graph *g, const settings *s);

bool is_bidirectional(fr_graph *g);

/* Lets use_bidirectional_attention take effect. */
void allow_bidirectional(fr_graph *g, settings *s);

#endif
