/* Deciding whether a model embeds, and attaching the pooler that makes it do so. */
#ifndef FERRULE_STEP_POOLER_H
#define FERRULE_STEP_POOLER_H

#include "registry/registry.h"

typedef struct model_pooler {
    const plugin *plugin; /* NULL if no plugin has a pooler */
    const fr_pooling_hook *hook;
    bool is_marked; /* the folder has its marker file */
} model_pooler;

/* Chooses the pooler that the model would use, and sets the model's folder. */
fr_status pooler_find(fr_model *model, fr_error *error);

/* Whether the host or the folder asks for embeddings. */
bool pooler_is_wanted(const fr_model *model);

/* Once the graph is built. Does nothing to a model that generates. */
fr_status pooler_attach(fr_model *model, fr_error *error);

/* FR_UNSUPPORTED, saying that the model cannot do this, if it embeds. */
fr_status model_check_generates(const fr_model *model, const char *action, fr_error *error);

/* Adds "task" and, if the model embeds, "embedding". */
void report_pooler(report *out, const fr_model *model);

#endif
