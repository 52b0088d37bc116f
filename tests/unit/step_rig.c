#include "step_rig.h"

#include <stdio.h>

void step_host_open(step_host *host, const char *config, const char *options) {
    char members[512];
    (void)snprintf(members, sizeof members, "%s%s", TINY_TWO_GROUPS, config);
    *host = (step_host){tiny_model_open(members, options)};
    for (int32_t i = 0; i < STEP_COLUMNS; i++) {
        host->tables[0][i] = 2 * (STEP_COLUMNS - i);
        host->tables[1][i] = 2 * i + 1;
    }
    for (int32_t i = 0; i < STEP_PROMPT; i++) {
        host->prompt[i] = (i * i + 3) % TINY_VOCABULARY;
    }
    const fr_cache_layout layout = {FR_SIZED(fr_cache_layout), 1, (const int32_t[]){STEP_BLOCKS},
                                    NULL, (const int32_t[]){STEP_FULL_BLOCK, STEP_WINDOW_BLOCK}};
    assert_ok(fr_model_load(host->model, &error));
    assert_ok(fr_model_allocate_cache(host->model, &layout, &error));
}

fr_batch *step_host_batch(step_host *host, int32_t start, int32_t count, int32_t outputs) {
    static const int32_t widths[] = {STEP_COLUMNS, STEP_COLUMNS};
    host->start = start;
    host->count = count;
    host->outputs = outputs;
    host->table_pointers[0] = host->tables[0];
    host->table_pointers[1] = host->tables[1];
    host->batch = (fr_batch){FR_SIZED(fr_batch),
                             .sequence_count = 1,
                             .tokens = host->prompt + start,
                             .starts = &host->start,
                             .counts = &host->count,
                             .outputs = &host->outputs,
                             .block_tables = host->table_pointers,
                             .table_widths = widths};
    return &host->batch;
}

fr_step *step_host_forward(step_host *host, const fr_batch *batch) {
    fr_step *step = NULL;
    assert_ok(fr_step_forward(host->model, batch, &step, &error));
    return step;
}

void step_host_logits(step_host *host, int32_t start, int32_t count, float *logits) {
    fr_step *step = step_host_forward(host, step_host_batch(host, start, count, 1));
    assert_ok(fr_step_read_logits(step, 0, 1, logits, &error));
    fr_step_release(step);
}
