/* The operations that a backend runs: what a model's graph is compiled to.
 *
 * Every backend runs every operation, at every size. Pointers here are device addresses. Only
 * frk_cross writes over its input. Sums, norms and epilogues are computed in float32. */
#ifndef FERRULE_KERNELS_OPS_H
#define FERRULE_KERNELS_OPS_H

#include "formats.h"

#include <ferrule/base.h>
#include <ferrule/plugin/functions.h>
#include <ferrule/plugin/layer.h>
#include <stdbool.h>

/* An operation runs on one set of a step's rows. */
typedef enum frk_row_set {
    FRK_ALL_ROWS,
    FRK_OUTPUT_ROWS, /* those whose logits are wanted */
    FRK_ROW_SET_COUNT,
} frk_row_set;

/* One vector for each row. Row r starts at frk_view_data + r * stride. */
typedef struct frk_view {
    char *data;
    size_t slot_stride; /* bytes; not 0 for a value that its step keeps, such as the logits */
    size_t stride;      /* bytes; 0 gives every row the same vector */
    int32_t width;
    fr_dtype type; /* float32, except as frk_backend.narrows_activations allows */
    bool gathered; /* an input that holds all rows, read by an operation on fewer: r is
                      frk_row.source */
} frk_view;

/* Dense and row-major, aligned to its element. A packed one is in its backend's layout, and is not
 * aligned where that is the stored one. */
typedef struct frk_matrix {
    const void *data;
    int32_t rows;
    int32_t columns;
    frk_format type;
} frk_matrix;

/* Scales each run of `size` elements to unit mean square, then applies gain and bias. */
typedef struct frk_norm {
    int32_t size; /* 0 leaves the values as they are */
    float epsilon;
    bool centred;      /* subtract the mean first */
    int32_t period;    /* length of gain and bias, which repeat: size, or the whole width */
    const float *gain; /* may be NULL */
    const float *bias; /* may be NULL */
} frk_norm;

/* Turns pair j of each head by the float32 product position * frequencies[j]. The pair is elements
 * (j, j + pairs), or (2j, 2j + 1) if interleaved; the head's other elements pass unchanged. */
typedef struct frk_rope {
    int32_t pairs; /* 0 leaves the values as they are */
    bool interleaved;
    float magnitude; /* multiplies the sine and the cosine */
    const float *frequencies;
} frk_rope;

typedef struct frk_embed {
    frk_matrix table;
    bool by_position; /* instead of by token */
    frk_view out;
    bool by_count; /* instead of either, as fr_embed_by_count says; needs whole sequences */
    int32_t padding;
} frk_embed;

/* Copies each row's entry of frk_step.states. Padding rows get zeroes. */
typedef struct frk_state {
    frk_view out;
} frk_state;

typedef enum frk_destination { FRK_TO_VIEW, FRK_TO_KEYS, FRK_TO_VALUES } frk_destination;

/* One layer's share of a cache group. */
typedef struct frk_cache_layer {
    int32_t group;
    int32_t layer;
} frk_cache_layer;

/* What happens to each head of a projection: norm, then rotation, then its destination. */
typedef struct frk_head_steps {
    int32_t head_size;
    frk_norm norm; /* size and period are head_size; not centred, and no bias */
    frk_rope rope;
    frk_destination destination;
    frk_cache_layer cache; /* for keys and values */
} frk_head_steps;

#define FRK_MAX_RANK 512

/* What one adapter adds at one site: scale * up (down x). Every adapter has an array of these on
 * the device, indexed by site, and frk_row.deltas says which a row uses. They may come and go
 * between any two steps. The shapes follow from the operation, and the matrices are aligned to
 * their elements. When computing in bfloat16, down x may be rounded to it. */
typedef struct frk_delta {
    const void *down;  /* [rank, inputs], dense */
    const void *up;    /* [outputs, rank] */
    int32_t rank;      /* up to FRK_MAX_RANK; 0 is no delta, as if the row had no adapter */
    int32_t up_stride; /* in elements */
    fr_dtype down_type;
    fr_dtype up_type;
    float scale;
} frk_delta;

typedef struct frk_segment {
    frk_matrix weight;    /* [outputs, inputs] */
    const float *bias;    /* may be NULL */
    frk_head_steps heads; /* with FRK_HEADS */
    frk_view out;
    int32_t site; /* of its deltas; 0 takes none */
} frk_segment;

/* With y[i] = segments[i].weight * norm(in) + the row's delta of norm(in) + segments[i].bias: */
typedef enum frk_epilogue {
    FRK_PLAIN,    /* one segment:  out = activation(y[0]) */
    FRK_GATED,    /* two segments: segments[0].out = activation(y[0]) * y[1] */
    FRK_RESIDUAL, /* one segment:  out = residual + scale * y[0] */
    FRK_HEADS,    /* each y[i] goes through segments[i].heads; they share one head_size */
} frk_epilogue;

#define FRK_MAX_SEGMENTS 3

typedef struct frk_linear {
    frk_view in;
    frk_norm norm; /* over the whole width; not centred, and no bias */
    frk_epilogue epilogue;
    fr_unary_function activation; /* one that takes no parameter */
    frk_view residual;
    float scale;
    int32_t segment_count;
    frk_segment segments[FRK_MAX_SEGMENTS]; /* each in its own format */
} frk_linear;

/* FRK_HEADS without a product, for values that did not come straight from one. */
typedef struct frk_heads {
    frk_view in;
    frk_head_steps steps;
    frk_view out;
} frk_heads;

/* Causal attention over the cache, which already holds this step's keys and values. The group gives
 * the geometry, the window and the schedule. */
typedef struct frk_attention {
    frk_view queries;
    frk_cache_layer cache;
    float scale;
    float soft_cap; /* scores become soft_cap * tanh(score / soft_cap); 0 is none */
    frk_view out;
} frk_attention;

/* As fr_bidirectional_desc says, on all rows, which are whole sequences. */
typedef struct frk_bidirectional {
    frk_view queries;
    frk_view keys;
    frk_view values;
    int32_t head_size;
    int32_t window;
    float scale;
    float soft_cap;
    const float *bias;    /* [buckets][heads]; may be NULL */
    const float *buckets; /* of the distances from -bias_reach to bias_reach */
    int32_t bias_reach;
    frk_view out;
} frk_bidirectional;

/* Runs on the output rows of whole sequences, and reads all rows. If no token is pooled, the first
 * is that at position 0, the maximum is -INFINITY, and the means are zero. */
typedef struct frk_pool {
    frk_view in;               /* not gathered */
    fr_pool_function function; /* not FR_POOL_LAST, which is any value on the output rows */
    frk_view out;
} frk_pool;

/* Puts [norm(latent) | rope(rotary key)] in a latent group's cache, in that order. */
typedef struct frk_latent_store {
    frk_view in;
    frk_norm norm; /* over the latent; not centred, and no bias */
    frk_rope rope; /* has a pair for each two elements of the rotary key */
    frk_cache_layer cache;
} frk_latent_store;

/* As fr_latent_attention_desc says, over a cache that already holds this step's entries. */
typedef struct frk_latent_attention {
    frk_view queries; /* not yet turned */
    frk_rope rope;
    frk_matrix expansion; /* not packed */
    int32_t key_size;
    int32_t value_size;
    frk_cache_layer cache;
    float scale;
    frk_view out;
} frk_latent_attention;

/* One layer's share of each block of a recurrent group. */
typedef struct frk_state_layer {
    int32_t group;
    int32_t offset; /* in floats */
    int32_t floats; /* 0 for a layer without state */
} frk_state_layer;

#define FRK_MAX_STATE_HEAD 128
#define FRK_MAX_STATE_SIZE 256
#define FRK_MAX_TAPS 4

/* As fr_mamba2_desc says, on all rows. Its state is S as [heads][head_size][state_size], and then
 * the convolution's last inputs, oldest first, as [taps - 1][channels]. A backend that
 * promises no equal bits may scan a long run, and round x, B and C to a bfloat16 input's type. */
typedef struct frk_mamba2 {
    frk_view in;
    int32_t heads;
    int32_t head_size;
    int32_t state_size;
    int32_t groups;
    int32_t taps;
    const float *convolution;
    const float *convolution_bias; /* may be NULL */
    const float *step_bias;
    const float *log_decay;
    const float *skip;
    float least_step;
    float most_step;
    frk_norm norm; /* over whole groups; not centred, no bias, and a gain for the whole width */
    frk_state_layer state;
    frk_view out;
} frk_mamba2;

typedef struct frk_normalise {
    frk_view in;
    frk_norm norm;
    frk_view out;
} frk_normalise;

typedef struct frk_unary {
    frk_view in;
    fr_unary_function function;
    float parameter;
    frk_view out;
} frk_unary;

/* An input of width 1 is repeated across the row. */
typedef struct frk_binary {
    frk_view left;
    frk_view right;
    fr_binary_function function;
    frk_view out;
} frk_binary;

/* Each of out.width equal runs of the input gives one element. */
typedef struct frk_reduce {
    frk_view in;
    fr_reduce_function function;
    frk_view out;
} frk_reduce;

/* out = (residual + norm(in)) * scalar, for layers that normalise a branch's output. */
typedef struct frk_add_norm {
    frk_view in;
    frk_norm norm; /* over the whole width; not centred, and no bias */
    frk_view residual;
    const float *scalar; /* one number; may be NULL */
    frk_view out;
} frk_add_norm;

#define FRK_MAX_EXPERTS 1024
#define FRK_MAX_CHOSEN_EXPERTS 32
#define FRK_MAX_EXPERT_GROUPS 32
#define FRK_LEAST_SIGMOID_TOTAL 1e-20F /* so that weights that are all zero stay so */

/* Chooses a row's experts. A routing is an ordinary value of 2k elements: the ids of k experts,
 * then their weights. The ids are those of the highest scores, best first and the lowest id first
 * among equals. Their weights come from a softmax over all the scores. A NaN among the scores makes
 * every weight NaN, and the ids are valid all the same. Zero in any option is its absence. */
typedef struct frk_route {
    frk_view scores;            /* one for each expert */
    bool renormalise;           /* makes the chosen weights sum to 1 */
    const float *expert_scales; /* then multiplies each by its expert's entry; may be NULL */
    frk_view out;               /* k is at most the number of experts in the kept groups */
    float factor;               /* these five are as in fr_route_desc */
    bool sigmoid;
    const float *choice_bias;
    int32_t groups; /* each has at least two experts */
    int32_t kept_groups;
} frk_route;

/* One matrix for each expert. */
typedef struct frk_stack {
    frk_matrix first;
    size_t stride; /* bytes from one expert's to the next */
} frk_stack;

/* With x = norm(in), out is the sum of weight * down(activation(gate x) * up x) over the routing,
 * in its order. Without a gate, a term is weight * down(activation(up x)). An id may repeat. One
 * that names no expert makes the row NaN. Every view is float32. */
typedef struct frk_experts {
    frk_view in;
    frk_norm norm; /* over the whole width; not centred, and no bias */
    frk_view routing;
    int32_t count;
    frk_stack gate; /* first.data may be NULL */
    frk_stack up;
    frk_stack down;
    fr_unary_function activation; /* one that takes no parameter */
    frk_view out;
    frk_view residual; /* if it has a width, out = residual + scale * that sum */
    float scale;
} frk_experts;

/* Changes a value in place, on shadow rows alone, from the value in their base rows. The view is
 * float32 and not gathered. */
typedef struct frk_cross {
    frk_view value;
    int32_t site; /* adds the shadow row's delta of it; 0 copies it instead */
} frk_cross;

/* What a backend tells foreign code about the rows that it is to process. */
typedef struct frk_call_site {
    int32_t slot;
    int32_t rows;             /* padding included */
    const int32_t *positions; /* on the device, one for each row; -1 for padding */
    void *stream;
    int32_t task;
    /* For a layer with state; on the device. */
    const fr_run *runs;
    int32_t run_count;
    float *const *targets;
} frk_call_site;

/* A plugin's layer. Called in order with the other operations: on the submitting thread, unless the
 * CPU shares out its tasks. */
typedef struct frk_call {
    fr_status (*function)(void *context, const frk_call_site *site, fr_error *error);
    void *context;
    int32_t cpu_tasks;
    frk_state_layer state;
} frk_call;

typedef enum frk_op_kind {
    FRK_OP_EMBED,
    FRK_OP_LINEAR,
    FRK_OP_HEADS,
    FRK_OP_ATTENTION,
    FRK_OP_NORMALISE,
    FRK_OP_UNARY,
    FRK_OP_BINARY,
    FRK_OP_REDUCE,
    FRK_OP_STATE,
    FRK_OP_ADD_NORM,
    FRK_OP_ROUTE,
    FRK_OP_EXPERTS,
    FRK_OP_CROSS,
    FRK_OP_LATENT_STORE,
    FRK_OP_LATENT_ATTENTION,
    FRK_OP_MAMBA2,
    FRK_OP_BIDIRECTIONAL,
    FRK_OP_POOL,
    FRK_OP_CALL,
} frk_op_kind;

typedef struct frk_op {
    frk_op_kind kind;
    frk_row_set rows; /* skipped in a step where this set is empty */
    union {
        frk_embed embed;
        frk_linear linear;
        frk_heads heads;
        frk_attention attention;
        frk_normalise normalise;
        frk_unary unary;
        frk_binary binary;
        frk_reduce reduce;
        frk_state state;
        frk_add_norm add_norm;
        frk_route route;
        frk_experts experts;
        frk_cross cross;
        frk_latent_store latent_store;
        frk_latent_attention latent_attention;
        frk_mamba2 mamba2;
        frk_bidirectional bidirectional;
        frk_pool pool;
        frk_call call;
    };
} frk_op;

#endif
