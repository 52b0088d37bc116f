/* Timing the engine from submit to last event: greedy, with random ids in and ids out. */
#ifndef FERRULE_CLI_BENCH_TIMING_H
#define FERRULE_CLI_BENCH_TIMING_H

#include "acceptance.h"

/* Decode time is the difference between a generation of this many tokens and a longer one, which
 * leaves out the prefill and the steps that it shares with the first decodes. */
enum { SHORT_GENERATION = 16 };

typedef struct workload {
    int32_t batch;
    int32_t prompt_tokens;
    int32_t output_tokens; /* timed, after the first SHORT_GENERATION */
    int32_t repeats;
    const json_object *model; /* its description */
} workload;

/* Medians, after one run to warm up. */
typedef struct timing {
    double prefill_seconds;
    double decode_seconds; /* noise can make it negative if output_tokens is small */
    int64_t preemptions;
    bool lacks_states;   /* there are fewer recurrent states than sequences */
    int64_t cache_bytes; /* the most seen in use during decode; 0 if it ended before a look */
    /* The rest only with a drafter. A round is one step of the engine, with its drafting. */
    double round_seconds;   /* 0 or less if noise hid it */
    double rounds;          /* the mean that the timed tokens took */
    double drafts;          /* the mean number verified in those rounds, for the whole batch */
    acceptance by_position; /* of the long generations */
} timing;

static inline int64_t workload_length(const workload *work) {
    return (int64_t)work->prompt_tokens + SHORT_GENERATION + work->output_tokens;
}

fr_status time_workload(fr_engine *engine, const workload *work, timing *result, fr_error *error);

#endif
