/* Which requests run in a step, and with which blocks. It calls neither the model nor the system.
 *
 * Requests are served in order of arrival: the running, then the waiting. When blocks run out, the
 * youngest gives up its own and is computed again later. Any one request fits the cache, so the
 * oldest always advances, unless it waits for a bitmask.
 *
 * Steps run in the order of planning. So a block can be reused as soon as it is released, and be
 * shared as soon as a step that fills it is planned, even by requests in that same step. A
 * recurrent state can be shared from the step after. */
#ifndef FERRULE_ENGINE_SCHEDULER_H
#define FERRULE_ENGINE_SCHEDULER_H

#include "engine/batch.h"

typedef struct scheduler_counts {
    int64_t waiting;
    int64_t running;
    int64_t steps;
    int64_t prompt_tokens;
    int64_t cached_tokens;
    int64_t generated_tokens;
    int64_t preemptions;
    int64_t verified_drafts[FR_MAX_DRAFTS]; /* by position in a round */
    int64_t accepted_drafts[FR_MAX_DRAFTS];
} scheduler_counts;

typedef struct engine_scheduler {
    const engine_settings *settings;
    block_tables tables;
    state_tables states;
    request_queue running; /* oldest first, and all older than the waiting */
    request_queue waiting;
    bool cache_full; /* the first waiting request did not fit, and nothing has left since */
    scheduler_counts counts;
} engine_scheduler;

/* Borrows the settings. False if memory ran out. Either way, scheduler_free releases it. */
bool scheduler_init(engine_scheduler *scheduler, const engine_settings *settings);
void scheduler_free(engine_scheduler *scheduler);

/* The request is borrowed until it is removed, which gives back its blocks. */
void scheduler_add(engine_scheduler *scheduler, engine_request *request);
void scheduler_remove(engine_scheduler *scheduler, engine_request *request);

/* Fills an empty batch, unless there is nothing to do. The results of the latest step may be
 * outstanding, but no earlier ones. */
void scheduler_plan(engine_scheduler *scheduler, engine_batch *batch);

/* Offers the request's full blocks to others. Planning does that too, except for a block whose last
 * token was still being sampled. */
void scheduler_publish(engine_scheduler *scheduler, engine_request *request);

/* Forgets the blocks of a failed step and of those planned after it. */
void scheduler_withdraw(engine_scheduler *scheduler, uint64_t first_step);

/* Sends every running request back to be computed again, and keeps nothing of its last step. */
void scheduler_preempt_all(engine_scheduler *scheduler);

void scheduler_reset_prefix_cache(engine_scheduler *scheduler);

bool scheduler_uses_adapter(const engine_scheduler *scheduler, int32_t adapter);

#endif
