/* A host with its own block tables, for tests of the step API. */
#ifndef FERRULE_TESTS_STEP_RIG_H
#define FERRULE_TESTS_STEP_RIG_H

#include "tiny_model.h"
#include "unit.h"

enum { STEP_COLUMNS = 128, STEP_PROMPT = 70 };

/* One sequence on a model of two groups, which share an arena and differ in block size. */
typedef struct step_host {
    fr_model *model;
    int32_t tables[2][STEP_COLUMNS];
    int32_t prompt[STEP_PROMPT];

    /* The batch last described. */
    fr_batch batch;
    const int32_t *table_pointers[2];
    int32_t start, count, outputs;
} step_host;

enum { STEP_FULL_BLOCK = 7, STEP_WINDOW_BLOCK = 1, STEP_BLOCKS = 2 * STEP_COLUMNS + 1 };

/* `config` adds to TINY_TWO_GROUPS, and starts with a comma unless it is empty. */
void step_host_open(step_host *host, const char *config, const char *options);

/* A batch of the prompt's tokens [start, start + count), with logits for the last `outputs`. */
fr_batch *step_host_batch(step_host *host, int32_t start, int32_t count, int32_t outputs);

fr_step *step_host_forward(step_host *host, const fr_batch *batch);

/* Runs those tokens, and reads the last one's logits. */
void step_host_logits(step_host *host, int32_t start, int32_t count, float *logits);

#endif
