/* Packing a program's values into one scratch region. Two values share bytes only if no operation
 * touches both or lies within both lifetimes. */
#include "graph/program.h"

#include <ferrule/kit/error.h>
#include <stdlib.h>

enum { ALIGNMENT = 256 };

static int by_first_use(const void *left, const void *right) {
    const buffer *a = *(buffer *const *)left;
    const buffer *b = *(buffer *const *)right;
    if (a->first_op != b->first_op) {
        return a->first_op < b->first_op ? -1 : 1;
    }
    return (a > b) - (a < b);
}

static size_t end_of(const buffer *placed) { return placed->offset + placed->bytes; }

/* Drops the dead from `live`, which is in order of offset, then puts the buffer in the first gap
 * that holds it. Returns the new length. */
static size_t place(buffer *next, buffer **live, size_t count, size_t start) {
    size_t kept = 0;
    for (size_t i = 0; i < count; i++) {
        if (live[i]->last_op >= next->first_op) {
            live[kept++] = live[i];
        }
    }
    size_t at = 0;
    next->offset = start;
    while (at < kept && end_of(next) > live[at]->offset) {
        next->offset = end_of(live[at++]);
    }
    memmove(&live[at + 1], &live[at], (kept - at) * sizeof(buffer *));
    live[at] = next;
    return kept + 1;
}

fr_status program_plan_memory(program *p, const int32_t max_rows[FRK_ROW_SET_COUNT], bool narrow,
                              size_t *scratch_bytes, fr_error *error) {
    size_t node_count = p->graph->nodes.count;
    buffer **transient = malloc(2 * node_count * sizeof(buffer *));
    if (!transient) {
        return FR_FAIL_MEMORY(error);
    }
    /* Kept values share with nothing: the other slot's step runs while the host still reads them.
     */
    size_t kept_bytes = 0;
    size_t count = 0;
    for (size_t id = 0; id < node_count; id++) {
        buffer *each = &p->buffers[id];
        const node *n = &p->graph->nodes.items[id];
        if (!each->used) {
            continue;
        }
        each->type = narrow && !each->needs_wide ? FR_BFLOAT16 : FR_FLOAT32;
        each->bytes = frk_round_up(
            (size_t)max_rows[rows_of(n)] * (size_t)n->width * frk_type_size(each->type), ALIGNMENT);
        if (each->kept) {
            each->offset = kept_bytes;
            kept_bytes += FRK_SLOTS * each->bytes;
        } else {
            transient[count++] = each;
        }
    }
    qsort(transient, count, sizeof(buffer *), by_first_use);

    buffer **live = transient + node_count;
    size_t live_count = 0;
    *scratch_bytes = kept_bytes;
    for (size_t i = 0; i < count; i++) {
        live_count = place(transient[i], live, live_count, kept_bytes);
        if (end_of(transient[i]) > *scratch_bytes) {
            *scratch_bytes = end_of(transient[i]);
        }
    }
    free(transient);
    return FR_OK;
}
