/* Prompt rewriting: turning a prompt with clips of sound into token ids, before it is scheduled.
 * Register it as FR_REQUIRED. */
#ifndef FERRULE_EXT_PROMPT_H
#define FERRULE_EXT_PROMPT_H

#include <ferrule/clip.h>
#include <ferrule/plugin/graph_api.h>

#define FR_PROMPT_HOOK "prompt/1"

/* One prompt, which has a marker for each clip, and at least one. Lives for the call. The runtime's
 * own state follows this struct. */
typedef struct fr_rewrite fr_rewrite;
struct fr_rewrite {
    uint32_t struct_size;
    int32_t marker;
    const int32_t *tokens;
    const fr_clip *const *clips; /* in the order of their markers */
    int32_t token_count;
    int32_t clip_count;
    /* Runs the host's recogniser. The text is UTF-8, and lives until this is next called. */
    fr_status (*transcribe)(fr_rewrite *job, const fr_clip *speech, const char **text,
                            uint64_t *size, fr_error *error);
    /* Text that spells an added token stays text, and no start or end token is added. The ids live
     * until this is next called. */
    fr_status (*encode)(fr_rewrite *job, const char *text, uint64_t size, const int32_t **ids,
                        int32_t *count, fr_error *error);
    /* Adds to the new prompt, which starts empty. */
    fr_status (*append)(fr_rewrite *job, const int32_t *ids, int32_t count, fr_error *error);
};

/* Arrives zeroed, and stays so for a model that takes no audio. Its strings live as long as the
 * process. */
typedef struct fr_prompt_rewriter {
    uint32_t struct_size;
    int32_t max_clips; /* in one prompt */
    /* The text of the added token that stands for a clip. The runtime finds its id in the model's
     * tokenizer, and refuses it in prompts as after fr_refuse_token. */
    const char *marker;
    /* Optional. The config's keys that start so are described to hosts, for their recogniser. */
    const char *settings_prefix;
    const char *default_settings; /* optional; a JSON object, for keys that are absent or null */
    /* [any] On a host's thread, and perhaps on several at once. It may allocate and wait. */
    fr_status (*rewrite)(const void *data, fr_rewrite *job, fr_error *error);
    void *data;
    void (*release)(void *data); /* optional; called when the model closes or fails to open */
} fr_prompt_rewriter;

typedef struct fr_prompt_hook {
    uint32_t struct_size;
    uint32_t reserved; /* zero */
    /* [build] Called once the graph is built. It may read the config and refuse the model. */
    void (*create)(fr_graph *graph, fr_prompt_rewriter *rewriter);
} fr_prompt_hook;

#endif
