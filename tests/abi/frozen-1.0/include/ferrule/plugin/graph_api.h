/* The table behind the calls in graph.h and config.h, which say what each slot does. */
#ifndef FERRULE_PLUGIN_GRAPH_API_H
#define FERRULE_PLUGIN_GRAPH_API_H

#include <ferrule/base.h>
#include <ferrule/plugin/functions.h>
#include <ferrule/plugin/layer.h>

typedef struct fr_graph fr_graph;

/* A float32 vector for each token, or a weight. Zero is no value. Never grows. */
typedef struct fr_value {
    int32_t id;
} fr_value;

/* Scales each run of `size` elements to unit mean square, then applies the gain and the bias. */
typedef struct fr_norm_desc {
    uint32_t struct_size;
    int32_t size; /* 0 is the whole width; a head's size gives a norm for each head */
    float epsilon;
    int32_t centred;   /* subtract the mean first, as LayerNorm does */
    fr_value gain;     /* optional vector, as long as size or as the width */
    fr_value bias;     /* likewise */
    float gain_offset; /* added to the gain, in float32 */
    float gain_factor; /* multiplies that sum; 0 is 1 */
} fr_norm_desc;

/* Turns pair j of each head by the float32 product position * frequencies[j]. With n frequencies,
 * the pair is elements (j, j + n), or (2j, 2j + 1) if interleaved. Other elements pass unchanged.
 */
typedef struct fr_rope_desc {
    uint32_t struct_size;
    int32_t head_size;
    fr_value frequencies;
    int32_t interleaved;
    float magnitude; /* multiplies the sine and the cosine; 0 is 1 */
} fr_rope_desc;

/* Causal attention over the paged cache. The head counts follow from the inputs' widths. */
typedef struct fr_attention_desc {
    uint32_t struct_size;
    int32_t head_size; /* a multiple of 8, up to 512 */
    int32_t window;    /* a query sees this many positions, its own included; 0 is all */
    float scale;       /* 0 is head_size^-0.5 */
    float soft_cap;    /* scores become soft_cap * tanh(score / soft_cap); 0 is none */
    int32_t reserved;  /* zero */
    /* Layers share a cache group if their geometry, window and label agree. A label lets
     * ext/metadata.h single some of them out. May be NULL. */
    const char *label;
} fr_attention_desc;

/* Attention in which a token sees those after it too. It has no cache, so each sequence must come
 * whole in one step. The head counts follow from the inputs' widths. */
typedef struct fr_bidirectional_desc {
    uint32_t struct_size;
    int32_t head_size; /* a multiple of 8, up to 512 */
    int32_t window;    /* a query sees the keys that are less than this far away; 0 is all */
    float scale;       /* these two are as in fr_attention_desc */
    float soft_cap;
    /* Optional: a matrix of [buckets, heads] that is added to the scores last, and a constant of
     * 2n + 1 buckets, for a key from n before the query to n after. Keys further off take the
     * end's.
     */
    fr_value bias;
    fr_value buckets;
} fr_bidirectional_desc;

/* Causal attention that caches one short vector a token, from which every head's key and value
 * follow. Its second input is [latent | rotary key]; with c = RMSNorm(latent) * gain, head h's rows
 * of `expansion` turn c into [key | value]. Each head of the queries is [key_size | rotary], and is
 * matched against [key | rotary key]. Both rotary parts are turned here. */
typedef struct fr_latent_attention_desc {
    uint32_t struct_size;
    int32_t key_size;   /* a multiple of 8, up to 256 */
    int32_t value_size; /* likewise */
    fr_value expansion; /* [heads * (key_size + value_size), latent]; latent is a multiple of 8, up
                           to 512 */
    fr_value gain;
    float epsilon;
    float scale; /* 0 is (key_size + rotary)^-0.5 */
    /* As in fr_rope_desc. There is one for each pair of the rotary part, whose size is a multiple
     * of 8, up to 64. */
    fr_value frequencies;
    int32_t interleaved;
    float magnitude;
} fr_latent_attention_desc;

/* A Mamba-2 mixer between its two projections. With I = heads * head_size, its input is
 * [z: I | x: I | B: groups * state_size | C: likewise | dt: heads]. x, B and C go through a causal
 * convolution and SiLU. Then each head, with its group's B and C, takes a step:
 *
 *   d = clamp(softplus(dt + step_bias))    S = exp(-d * exp(log_decay)) * S + d * x B^T
 *   y = S C + skip * x
 *
 * The result is RMSNorm(y * SiLU(z)) * gain. */
typedef struct fr_mamba2_desc {
    uint32_t struct_size;
    int32_t heads;
    int32_t head_size;  /* a multiple of 4, up to 128 */
    int32_t state_size; /* a multiple of 16, up to 256 */
    int32_t groups;
    fr_value convolution;      /* [channels, taps], with 2 to 4 taps; the last is the newest */
    fr_value convolution_bias; /* optional */
    fr_value step_bias;        /* these three have an element for each head */
    fr_value log_decay;
    fr_value skip;
    fr_value gain;
    int32_t norm_per_group; /* instead of over all heads */
    float epsilon;
    float least_step;
    float most_step; /* 0 is no limit */
} fr_mamba2_desc;

/* Chooses the experts with the highest scores, the lowest id first among equals. Their weights
 * come from a softmax over all the scores. */
typedef struct fr_route_desc {
    uint32_t struct_size;
    int32_t chosen;         /* up to 32, of up to 1024 experts */
    int32_t renormalise;    /* make the chosen weights sum to 1 */
    fr_value expert_scales; /* optional vector: each weight is then multiplied by its expert's */
    float factor;           /* multiplies every weight last; 0 is 1 */
    /* A weight is the sigmoid of its own score instead, and the choice is by that plus choice_bias.
     * The rest need this. */
    int32_t sigmoid;
    fr_value choice_bias; /* optional vector */
    /* Cuts the experts into this many equal runs, and chooses only within the kept_groups whose two
     * best add up to the most. 0 is 1. */
    int32_t groups;
    int32_t kept_groups;
} fr_route_desc;

/* Each expert computes down(activation(gate x) * up x), or without a gate, down(activation(up x)).
 * The matrices come from fr_stack. */
typedef struct fr_experts_desc {
    uint32_t struct_size;
    fr_unary_function activation; /* one that takes no parameter */
    fr_value gate;
    fr_value up;
    fr_value gate_up; /* instead of those two: each expert's gate rows, then its up rows */
    fr_value down;
} fr_experts_desc;

/* One use of a registered layer. */
typedef struct fr_call {
    uint32_t struct_size;
    fr_value inputs[FR_MAX_LAYER_INPUTS]; /* up to the first that is no value */
    int32_t integers[FR_MAX_LAYER_SETTINGS];
    float reals[FR_MAX_LAYER_SETTINGS];
} fr_call;

typedef int32_t fr_config_kind;
enum {
    FR_CONFIG_ABSENT = 0,
    FR_CONFIG_NULL = 1,
    FR_CONFIG_BOOL = 2,
    FR_CONFIG_NUMBER = 3,
    FR_CONFIG_STRING = 4,
    FR_CONFIG_LIST = 5,
    FR_CONFIG_MAP = 6,
};

typedef int32_t fr_embed_index;
enum {
    FR_BY_TOKEN = 0,
    FR_BY_POSITION = 1,
};

typedef struct fr_graph_api {
    uint32_t struct_size;
    uint32_t reserved;

    void (*refuse)(fr_graph *graph, fr_status status, const char *message);
    void (*warn)(fr_graph *graph, const char *message);
    int32_t (*ok)(fr_graph *graph);

    void (*config_section)(fr_graph *graph, const char *key);
    fr_config_kind (*config_kind)(fr_graph *graph, const char *key);
    int32_t (*config_length)(fr_graph *graph, const char *key);
    const char *(*config_key)(fr_graph *graph, const char *key, int32_t index);
    int32_t (*config_bool)(fr_graph *graph, const char *key);
    int64_t (*config_integer)(fr_graph *graph, const char *key, int64_t least, int64_t most);
    double (*config_real)(fr_graph *graph, const char *key);
    const char *(*config_string)(fr_graph *graph, const char *key);

    int32_t (*requested_context)(fr_graph *graph);
    int32_t (*wants_embeddings)(fr_graph *graph);
    void (*set_context)(fr_graph *graph, int64_t tokens);
    void (*set_logits)(fr_graph *graph, fr_value logits);
    void (*set_hidden)(fr_graph *graph, fr_value hidden, int64_t vocabulary);
    void (*refuse_token)(fr_graph *graph, int32_t token, int32_t stand_in, const char *reason);
    int32_t (*declare_adapter)(fr_graph *graph, const char *name, int32_t control_token);
    void (*request_transform)(fr_graph *graph, const char *name);

    void (*enter)(fr_graph *graph, const char *name);
    void (*leave)(fr_graph *graph);
    fr_value (*name)(fr_graph *graph, fr_value value, const char *name);
    fr_value (*find)(fr_graph *graph, const char *full_name);
    int32_t (*width)(fr_graph *graph, fr_value value);

    void (*stored_prefix)(fr_graph *graph, const char *prefix, const char *stored);
    int32_t (*has_weight)(fr_graph *graph, const char *name);
    fr_value (*matrix)(fr_graph *graph, const char *name, int64_t rows, int64_t columns);
    fr_value (*transposed_matrix)(fr_graph *graph, const char *name, int64_t rows, int64_t columns);
    fr_value (*stack)(fr_graph *graph, const char *name, int64_t count, int64_t rows,
                      int64_t columns);
    fr_value (*vector)(fr_graph *graph, const char *name, int64_t size);
    fr_value (*row)(fr_graph *graph, fr_value matrix, int64_t index);
    fr_value (*constant)(fr_graph *graph, const float *elements, int64_t size);
    void (*alias)(fr_graph *graph, fr_value weight, const char *name, int64_t rows,
                  int64_t first_row);
    int32_t (*tie)(fr_graph *graph, fr_value matrix, const char *name);
    void (*ignore)(fr_graph *graph, const char *pattern);

    fr_value (*embed)(fr_graph *graph, fr_value table, fr_embed_index index);
    fr_value (*embed_by_count)(fr_graph *graph, fr_value table, int32_t padding);
    fr_value (*matmul)(fr_graph *graph, fr_value x, fr_value matrix, fr_value bias);
    fr_value (*norm)(fr_graph *graph, fr_value x, const fr_norm_desc *desc);
    fr_value (*rope)(fr_graph *graph, fr_value x, const fr_rope_desc *desc);
    fr_value (*attention)(fr_graph *graph, fr_value queries, fr_value keys, fr_value values,
                          const fr_attention_desc *desc);
    fr_value (*shared_attention)(fr_graph *graph, fr_value queries, fr_value source);
    fr_value (*bidirectional_attention)(fr_graph *graph, fr_value queries, fr_value keys,
                                        fr_value values, const fr_bidirectional_desc *desc);
    fr_value (*latent_attention)(fr_graph *graph, fr_value queries, fr_value compressed,
                                 const fr_latent_attention_desc *desc);
    fr_value (*mamba2)(fr_graph *graph, fr_value projected, const fr_mamba2_desc *desc);
    fr_value (*route)(fr_graph *graph, fr_value scores, const fr_route_desc *desc);
    fr_value (*experts)(fr_graph *graph, fr_value x, fr_value routing, const fr_experts_desc *desc);
    fr_value (*unary)(fr_graph *graph, fr_unary_function function, fr_value x, float parameter);
    fr_value (*binary)(fr_graph *graph, fr_binary_function function, fr_value left, fr_value right);
    fr_value (*rounded_scale)(fr_graph *graph, fr_value x, float factor);
    fr_value (*reduce)(fr_graph *graph, fr_reduce_function function, fr_value x, int64_t runs);
    fr_value (*slice)(fr_graph *graph, fr_value x, int64_t first, int64_t width);
    fr_value (*concat)(fr_graph *graph, fr_value left, fr_value right);
    fr_value (*call_layer)(fr_graph *graph, const char *layer, const fr_call *call);
} fr_graph_api;

/* The runtime's own state follows this member. */
struct fr_graph {
    const fr_graph_api *api;
};

#endif
