/* A model's drafter: drafter.c attaches and sizes it, and draft.c runs it. */
#ifndef FERRULE_STEP_DRAFTER_H
#define FERRULE_STEP_DRAFTER_H

#include "backend.h"
#include "registry/registry.h"
#include "step/draft_length.h"

/* One sequence of the step that is drafting. */
typedef struct draft_sequence {
    fr_draft_row given;
    int32_t start;      /* of its tokens in the step */
    int32_t first_row;  /* of those, among all rows */
    int32_t output_row; /* in the drafter's latest step */
} draft_sequence;

/* The drafter's next step, in fr_batch's arrays. */
typedef struct draft_batch {
    int32_t *tokens;
    const float **states;
    int32_t *starts;
    int32_t *counts;
    int32_t *outputs;
    int32_t *table_rows;
    frk_row *rows[FRK_ROW_SET_COUNT];
} draft_batch;

typedef struct model_drafter {
    const plugin *plugin; /* NULL if the model has no drafter */
    const fr_drafter_hook *hook;
    json_object *config;
    char *folder; /* absolute; NULL if it has none */
    fr_drafter made;
    int32_t max_drafts;

    /* From fr_model_load on. */
    draft_length length;
    draft_batch batch;
    draft_sequence *sequences;
    int32_t *counts; /* these two are fr_step_result's */
    int32_t *drafts;
    void *shared; /* with the device; holds the next two */
    size_t shared_bytes;
    frk_sample_row *greedy_rows;
    int32_t *sampled; /* [draft][output row], max_sequences apart */

    /* The latest call of fr_step_draft. */
    const fr_step *step;
    int32_t sequence_count;
    int32_t passes;
    bool collected;
} model_drafter;

/* Does nothing unless the model was given the option "draft". */
fr_status drafter_attach(fr_model *model, fr_error *error);
void drafter_release(model_drafter *drafter);

fr_status drafter_load(fr_model *model, fr_error *error);
void drafter_unload(fr_model *model);

/* Waits for the drafts, if this step has submitted any, and points the result at them. */
fr_status draft_await(const fr_step *step, fr_step_result *result, fr_error *error);

void report_drafter(report *out, const fr_model *model);

#endif
