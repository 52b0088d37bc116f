/* Pooling: turns a model's hidden states into one vector for each text, which then takes the place
 * of the logits.
 *
 * A pooler belongs to no architecture, so register it with a NULL model_type, as FR_REQUIRED. The
 * first whose marker file is in the folder is used. Without such a file, the first of all serves a
 * model that has no logits, or that the host opens with the task "embed". */
#ifndef FERRULE_EXT_POOLING_H
#define FERRULE_EXT_POOLING_H

#include <ferrule/plugin/graph_api.h>

#define FR_POOLING_HOOK "pooling/1"

/* Lives for the call. Paths are relative to the folder that the host named, and may not leave it.
 * Faults stick to the graph. */
typedef struct fr_pooling_target {
    uint32_t struct_size;
    /* From fr_set_hidden, or else what the model's head multiplies. No value in `locate`. */
    fr_value hidden;
    /* From now on, config.h reads this JSON file, whose top may be a list. Returns 0 if there is
     * none, and the config is then empty. */
    int32_t (*read_config)(fr_graph *graph, const char *file);

    /* For `build` alone. */
    /* Adds the tensors of this folder's checkpoint, with the current scope before their names. */
    void (*add_weights)(fr_graph *graph, const char *folder);
    /* The result has one vector for each sequence, and cannot be pooled or attended to. But for
     * FR_POOL_LAST, each sequence must come whole in one step. */
    fr_value (*pool)(fr_graph *graph, fr_pool_function function, fr_value x);
    /* Text that a host can have put before its own, by this name. Both are copied. */
    void (*add_prompt)(fr_graph *graph, const char *name, const char *text, int32_t is_default);
} fr_pooling_target;

/* Arrives zeroed. */
typedef struct fr_pooler {
    uint32_t struct_size;
    fr_value embedding;
    int32_t max_tokens; /* lowers the context, unless the host names one; 0 leaves it */
    int32_t cuts_start; /* 1: a long text loses its start; 0: its end; -1: as tokenizer.json says */
    int32_t lowercases; /* before the tokenizer's own steps */
    int32_t skips_prompt; /* its tokens are attended to, but not pooled */
    int32_t normalises;   /* so a vector that a host shortens gets unit length again */
    char summary[256];    /* optional: the stages, for a user to see */
} fr_pooler;

/* Its strings live as long as the process. */
typedef struct fr_pooling_hook {
    uint32_t struct_size;
    uint32_t reserved; /* zero */
    const char *name;
    const char *marker_file;
    /* [build] Optional. Called before the model is built, if the folder has the marker file.
     * Returns the folder that has the model's config.json, weights and tokenizer, or "" for the
     * same one. It may be a string of a config. The graph takes no weights and no layers. */
    const char *(*locate)(fr_graph *graph, const fr_pooling_target *target);
    /* [build] Called once the model is built, with its config.json as the config. */
    void (*build)(fr_graph *graph, const fr_pooling_target *target, fr_pooler *pooler);
} fr_pooling_hook;

#endif
