/* A sentence-transformers pipeline while it is added to a model's graph. */
#ifndef FERRULE_PROJECTOR_PIPELINE_H
#define FERRULE_PROJECTOR_PIPELINE_H

#include <ferrule/ext/pooling.h>
#include <ferrule/plugin.h>
#include <stdbool.h>
#include <string.h>

#define COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))

typedef struct pipeline {
    fr_graph *g;
    const fr_pooling_target *target;
    fr_pooler *pooler;  /* its embedding is the feature "sentence_embedding" */
    fr_value tokens;    /* the feature "token_embeddings" */
    const char *folder; /* of the module being added; empty for the root */
} pipeline;

/* Switches to a config in the module's folder. False if there is none. */
bool read_module_file(const pipeline *p, const char *name);

/* Adds to the summary of the stages. */
FR_PRINTF(2) void note_stage(const pipeline *p, const char *pattern, ...);

/* stages.c. Each reads its module's config, and adds its layers. */
void add_pooling(pipeline *p);
void add_dense(pipeline *p);
void add_layer_norm(pipeline *p);
void add_normalize(pipeline *p);

/* text.c. How the Transformer module treats a text, and the prompts that may go before it. */
void read_text_settings(const pipeline *p);
void read_prompts(const pipeline *p);

#endif
