/* A model's prompt rewriter, from ext/prompt.h. */
#ifndef FERRULE_STEP_PROMPT_H
#define FERRULE_STEP_PROMPT_H

#include "support/report.h"

#include <ferrule/ext/prompt.h>
#include <ferrule/host/model.h>

/* All zeroes for a model that takes no audio. */
typedef struct model_rewriter {
    fr_prompt_rewriter plugin;
    int32_t marker;
    json_object *settings;
    const char *warning; /* why the model takes no audio although its plugin would, or NULL */
} model_rewriter;

fr_status rewriter_attach(fr_model *model, fr_error *error);
const model_rewriter *rewriter_of(const fr_model *model);
void rewriter_release(model_rewriter *rewriter);
void report_rewriter(report *out, const model_rewriter *rewriter);

#endif
