/* What an engine works within: the host's options, resolved against the model's description. */
#ifndef FERRULE_ENGINE_SETTINGS_H
#define FERRULE_ENGINE_SETTINGS_H

#include <ferrule/host/model.h>
#include <stdbool.h>

typedef struct group_settings {
    int32_t block_size;
    int32_t tokens;    /* that its arena holds */
    int32_t window;    /* 0 for a group that keeps every position */
    int32_t lookahead; /* how many tokens after a position decide what is cached there */
    int64_t bytes_per_token;
} group_settings;

/* Of the recurrent groups together. All zero if there are none. */
typedef struct state_settings {
    int32_t groups;
    int32_t count;     /* of states that the arenas hold */
    int32_t spacing;   /* of snapshots, in tokens: a multiple of every block size */
    int32_t most_idle; /* as idle_tokens */
    int64_t bytes;     /* of one */
} state_settings;

typedef struct engine_settings {
    state_settings states;
    group_settings *groups; /* the others */
    int32_t *end_tokens;
    int32_t group_count;
    int32_t end_token_count;
    int32_t vocabulary;
    int32_t max_context;
    int32_t cache_tokens; /* of the largest group; 0 if there is none */
    int32_t idle_tokens;  /* of unused prefixes that the cache may grow to keep; 0 is no limit */
    int32_t max_length;   /* of one request: the context, or less if the cache cannot hold that */
    int32_t max_batch_tokens;
    int32_t max_sequences;
    int32_t max_outputs;
    int32_t max_queue;
    int32_t max_drafts; /* 0 without a drafter */
    bool routes;
    bool prefix_cache;
    bool overlap;
} engine_settings;

static inline int32_t blocks_for(int32_t tokens, int32_t block_size) {
    return tokens / block_size + (tokens % block_size != 0);
}

/* Loads the model and gives it the cache that the settings describe, one arena for each group.
 * Whether or not it fails, engine_settings_free releases the settings. */
fr_status engine_settings_apply(engine_settings *settings, fr_model *model,
                                const fr_buffer *options, fr_error *error);
void engine_settings_free(engine_settings *settings);

#endif
