/* A fused graph as the list of operations that a backend runs.
 *
 * It is emitted twice. The first time, before any memory exists, shows when each value is written
 * and last read. The memory plan follows from that, and the second time uses its addresses. */
#ifndef FERRULE_GRAPH_PROGRAM_H
#define FERRULE_GRAPH_PROGRAM_H

#include "graph/graph.h"
#include "graph/layer_call.h"

/* The storage of one node's value. */
typedef struct buffer {
    bool used;
    bool kept;       /* the host reads it after the step, so each slot has its own */
    bool needs_wide; /* something writes or reads it that takes only float32 */
    size_t first_op;
    size_t last_op;

    fr_dtype type;
    size_t bytes; /* for one slot */
    size_t offset;
} buffer;

typedef struct program {
    const graph *graph;
    buffer *buffers; /* by node */
    char *scratch;   /* NULL in the first emission */
    bool on_cuda;
    ARRAY(frk_op) ops;
    ARRAY(node_id) origins; /* for each operation, the node that names it */
    ARRAY(layer_call *) calls;
    ARRAY(frk_view) taps;
    frk_view logits;
    /* With a drafter's network. */
    size_t model_op_count;
    frk_view draft_first_state;
    frk_view draft_next_state;
    frk_view draft_logits;
} program;

/* The first emission. Release the program whether or not this succeeds. */
fr_status program_trace(program *p, const graph *g, fr_error *error);

/* Gives each buffer a type and an offset, and the size of the scratch that holds them all. */
fr_status program_plan_memory(program *p, const int32_t max_rows[FRK_ROW_SET_COUNT], bool narrow,
                              size_t *scratch_bytes, fr_error *error);

/* The second emission, once the tensors are loaded. */
fr_status program_bind(program *p, char *scratch, bool on_cuda, fr_error *error);

frk_drafter program_drafter(const program *p);

void program_release(program *p);

static inline frk_row_set rows_of(const node *n) {
    return n->demand == DEMAND_ALL_ROWS ? FRK_ALL_ROWS : FRK_OUTPUT_ROWS;
}

#endif
