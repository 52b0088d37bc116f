/* Drafting: guessing a model's next tokens, so that one step can verify several. A wrong guess
 * costs time and changes no output.
 *
 * A drafter belongs to no architecture, so register it with a NULL model_type, as FR_REQUIRED. It
 * either adds a small network to the model's graph, or is a function of the tokens so far. */
#ifndef FERRULE_EXT_DRAFTER_H
#define FERRULE_EXT_DRAFTER_H

#include <ferrule/plugin/graph_api.h>

#define FR_DRAFTER_HOOK "drafter/1"

/* The model that a drafter attaches to. Lives for the call. */
typedef struct fr_draft_target {
    uint32_t struct_size;
    int32_t vocabulary;
    /* From ext/taps.h: layer_count + 1 values, or NULL if the model does not offer them. */
    const fr_value *layer_inputs;
    int32_t layer_count;
    /* Each is no value if the model's graph has no single such thing. */
    fr_value embedding;  /* the table that layer_inputs[0] is drawn from */
    fr_value head;       /* the matrix that the logits come from */
    fr_value head_input; /* what it multiplies */
    /* Call once, to begin the network. Until then, layers are added to the model's own pass and may
     * use its values. From then on they form the drafter's pass, and may use only its weights.
     *
     * The drafter's row at position p embeds token p + 1, and the result is that row's state. Where
     * the model has run position p, the state is its value `from_model`. Beyond, it is the
     * next_state of row p - 1. */
    fr_value (*begin)(fr_graph *graph, fr_value from_model);
} fr_draft_target;

/* Arrives zeroed. A drafter sets either logits and next_state, or propose. */
typedef struct fr_drafter {
    uint32_t struct_size;
    int32_t drafts;  /* the most in a round, unless the host names a number: 1 to 16 */
    fr_value logits; /* the likeliest is the draft */
    fr_value next_state;
    /* Optional vector: logit i stands for token i + token_offsets[i]. Checked when it is loaded. */
    fr_value token_offsets;
    int32_t reserved; /* zero */
    /* [step] Writes up to `wanted` tokens that may follow the history, and returns how many. */
    int32_t (*propose)(const void *data, const int32_t *history, int32_t history_length,
                       int32_t wanted, int32_t *drafts);
    void *data;
    void (*release)(void *data); /* optional; called when the model closes or fails to open */
    /* Optional; copied. Choices that a user should see, such as which layers are tapped. */
    char summary[256];
} fr_drafter;

/* In both functions, config and weights are those of the drafter's folder, if it has one. */
typedef struct fr_drafter_hook {
    uint32_t struct_size;
    uint32_t reserved; /* zero */
    const char *name;  /* lives as long as the process */
    /* [build] Whether this config is one of its checkpoints. If NULL, the drafter has no files, and
     * a host chooses it by name. */
    int32_t (*recognises)(fr_graph *graph);
    /* [build] */
    void (*build)(fr_graph *graph, const fr_draft_target *target, fr_drafter *drafter);
} fr_drafter_hook;

#endif
