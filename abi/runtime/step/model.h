/* A model, as the files that implement host/model.h and host/step.h see it. */
#ifndef FERRULE_STEP_MODEL_H
#define FERRULE_STEP_MODEL_H

#include "checkpoint/generation.h"
#include "gguf/file.h"
#include "graph/program.h"
#include "step/claim.h"
#include "step/drafter.h"
#include "step/lifecycle.h"
#include "step/pooler.h"
#include "step/prompt.h"
#include "step/routing.h"

#include <ferrule/host/step.h>
#include <ferrule/host/text.h>
#include <pthread.h>
#include <sys/types.h>

/* Block ids that one step can list, over all its sequences and groups. */
enum { MAX_STEP_BLOCKS = 1 << 24 };

typedef enum device_choice { DEVICE_AUTO, DEVICE_CPU, DEVICE_CUDA } device_choice;

typedef enum task_choice { TASK_AUTO, TASK_GENERATE, TASK_EMBED } task_choice;

/* The host's options. A limit of 0 is left to the device's default. */
typedef struct model_settings {
    device_choice device;
    task_choice task;
    frk_settings backend; /* its compute type is the resolved one */
    fr_dtype named_dtype;
    frk_format quantize; /* 0 keeps the stored formats */
    bool dummy_weights;
    bool graphs;
    bool fuse;
    bool poison_cache;
    double memory_fraction;
    int32_t max_context;
    int32_t max_batch_tokens;
    int32_t max_sequences;
    int32_t max_outputs;
    int32_t state_group_layers;
    json_object *taps;         /* a list, or NULL */
    char *draft;               /* a folder, a drafter's name, or NULL */
    json_object *draft_config; /* a map, or NULL */
    int32_t draft_tokens;      /* 0 leaves it to the drafter */
    bool draft_adapts;
} model_settings;

struct fr_step {
    fr_model *model;
    bool held;
    bool sampled;
    bool drafted;
    int32_t row_counts[FRK_ROW_SET_COUNT];
    frk_row *rows[FRK_ROW_SET_COUNT];

    /* In one block of memory that the device shares. */
    void *shared;
    size_t shared_bytes;
    frk_sample_row *sample_rows;
    frk_adjustment *adjustments;
    uint32_t *masks;
    frk_sampling sampling;
    float *embeddings;  /* in the place of all those, if the model embeds */
    bool shared_in_use; /* by work that has not been awaited */
};

typedef struct cache_arena {
    char *pages;
    size_t page_bytes;
    int32_t block_count;
    uint64_t *writers; /* with recurrent groups, for each block: who last wrote it */
} cache_arena;

/* What exists from fr_model_allocate_cache on. */
typedef struct model_cache {
    bool ready;
    int32_t arena_count;
    cache_arena *arenas;
    int32_t *group_arenas;
    frk_cache_group *groups;
    frk_program program;
    /* The step that is being submitted. */
    int32_t *table_starts;
    int32_t *blocks;
    uint64_t batch_number;
} model_cache;

struct fr_model {
    fr_runtime *runtime;
    char *named_folder; /* by the host */
    char *folder;       /* of the config, weights and tokenizer: that one, or one within it */
    gguf_file gguf;     /* if the host named a file; both folders are then its path */
    name_list unread_gguf_keys;
    model_settings settings;
    json_object *config;
    const plugin *plugin;
    const architecture *architecture;
    checkpoint files;
    tensor_table table;
    graph graph;
    program program;
    model_drafter drafter;
    model_pooler pooler;
    adapter_set adapters;
    model_routing routing;
    generation_defaults generation;
    model_rewriter rewriter;
    bool has_unread_quantisation; /* declared, but there are no weights to show it */
    bool has_widened_gguf;        /* its dummy weights stand for narrower types */
    name_list unused_tensors;
    name_list left_plain; /* in spite of the option quantize */
    int32_t vocabulary;

    pthread_mutex_t tokenizer_lock;
    fr_tokenizer *tokenizer;
    atomic_bool claimed; /* by an engine or an embedder */

    /* From fr_model_load on. */
    device device;
    frk_device_info device_info;
    char device_warning[sizeof(fr_error)];
    pid_t process;
    int32_t max_rows[FRK_ROW_SET_COUNT];     /* that a host may ask for */
    int32_t row_capacity[FRK_ROW_SET_COUNT]; /* with their twins */
    int32_t max_sequences;
    size_t activation_bytes; /* the backend's workspace follows them in the scratch region */
    fr_step steps[FRK_SLOTS];
    int32_t last_slot;
    int32_t *adjustment_of_token; /* the sampler's index; all zero between rows */
    model_cache cache;
    model_lifecycle lifecycle;

    atomic_int_fast64_t step_count;
    atomic_int_fast64_t row_totals[FRK_ROW_SET_COUNT];
    atomic_int_fast64_t shadow_row_total;
    atomic_int_fast64_t repeated_step_count;
    atomic_int_fast64_t graph_step_count;
    atomic_int_fast64_t draft_step_count;
    atomic_int_fast64_t draft_graph_step_count;
};

fr_status settings_read(const fr_buffer *options, model_settings *settings, fr_error *error);
void settings_release(model_settings *settings);

/* Opens the device that the settings choose. */
fr_status model_open_device(fr_model *model, fr_error *error);

/* FR_WRONG_STATE unless the model is loaded, and in this process. */
fr_status model_check_loaded(const fr_model *model, fr_error *error);
/* Likewise, and it has a cache, is awake and lacks no weight. */
fr_status model_check_ready(const fr_model *model, fr_error *error);
fr_status model_check_no_step_held(const fr_model *model, fr_error *error);

/* Fills memory with what is a NaN in every type, for the option "poison_cache". */
fr_status device_poison(device on, char *pages, size_t bytes, fr_error *error);

/* Undoes as much of fr_model_load as has happened. */
void model_unload(fr_model *model);
void model_release_cache(fr_model *model);

/* A slot's rows and sampling arrays. */
fr_status step_allocate(fr_model *model, int32_t slot, fr_error *error);
void step_free(fr_step *step);
/* How many adjustments a slot has room for: at least the vocabulary. */
size_t step_adjustment_capacity(const fr_model *model);
fr_status step_await(fr_step *step, fr_error *error);
/* Begins each call on a step: FR_WRONG_STATE unless the host holds it, in this process. Then
 * settles its routing. */
fr_status step_enter(const fr_step *step, fr_error *error);

/* Checks the batch, but for its tokens, and lays it out for this slot's pass, in `rows` and in the
 * cache's arrays. */
fr_status batch_lay_out(fr_model *model, int32_t slot, frk_row *const rows[FRK_ROW_SET_COUNT],
                        const fr_batch *batch, frk_step *laid_out, fr_error *error);
/* Its two parts for recurrent groups: marking the rows, and listing the groups' blocks. */
fr_status snapshots_mark(frk_row *rows, const fr_batch *batch, fr_error *error);
fr_status snapshots_list(fr_model *model, const fr_batch *batch, frk_step *out, fr_error *error);
/* After those, for valid blocks of a group of attention layers, which may share their arena. */
fr_status snapshots_check_apart(const model_cache *cache, int32_t group, int32_t sequence,
                                const int32_t *blocks, int32_t count, fr_error *error);
/* The row of a sequence in a group's block table, which must have this many columns. */
fr_status batch_table_row(const fr_batch *batch, int32_t group, int32_t sequence, int32_t columns,
                          const int32_t **row, fr_error *error);
fr_status batch_append_block(fr_model *model, int32_t block, frk_step *out, fr_error *error);
/* Checks a column of that row, and appends it. */
fr_status batch_add_block(fr_model *model, int32_t group, int32_t sequence, const int32_t *row,
                          int32_t column, frk_step *out, fr_error *error);
fr_status batch_check_tokens(const fr_model *model, const frk_step *laid_out, fr_error *error);
fr_status model_check_token(const fr_model *model, int32_t token, fr_error *error);

static inline size_t mask_words(const fr_model *model) {
    return ((size_t)model->vocabulary + 31) / 32;
}

#endif
