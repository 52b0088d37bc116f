#include "engine/scheduler.h"

#include "engine/entropy.h"

#include <string.h>

static int32_t smaller(int32_t a, int32_t b) { return a < b ? a : b; }
static int32_t larger(int32_t a, int32_t b) { return a > b ? a : b; }

bool scheduler_init(engine_scheduler *scheduler, const engine_settings *settings) {
    *scheduler = (engine_scheduler){.settings = settings};
    TAILQ_INIT(&scheduler->running);
    TAILQ_INIT(&scheduler->waiting);
    /* The hash is not cryptographic; a secret root keeps clients from choosing collisions. */
    prefix_key root = {entropy_bits(), entropy_bits()};
    if (!block_tables_init(&scheduler->tables, settings, root) ||
        !state_tables_init(&scheduler->states, settings, root)) {
        return false;
    }
    for (int32_t g = 0; g < settings->states.groups; g++) {
        scheduler->tables.matrices[g] = scheduler->states.table;
        scheduler->tables.widths[g] = STATE_COLUMNS;
    }
    return true;
}

void scheduler_free(engine_scheduler *scheduler) {
    block_tables_free(&scheduler->tables);
    state_tables_free(&scheduler->states);
}

static state_history history_of(const engine_scheduler *scheduler, const engine_request *request) {
    return (state_history){request->progress.unshared ? NULL : request_keys(request),
                           request_length(request), (uint64_t)scheduler->counts.steps};
}

void scheduler_add(engine_scheduler *scheduler, engine_request *request) {
    TAILQ_INSERT_TAIL(&scheduler->waiting, request, progress.link);
    scheduler->counts.waiting++;
}

static void leave_waiting(engine_scheduler *scheduler, engine_request *request) {
    TAILQ_REMOVE(&scheduler->waiting, request, progress.link);
    scheduler->counts.waiting--;
}

static void leave_running(engine_scheduler *scheduler, engine_request *request) {
    TAILQ_REMOVE(&scheduler->running, request, progress.link);
    scheduler->counts.running--;
    block_tables_close(&scheduler->tables, request->progress.table_row);
    state_tables_close(&scheduler->states, request->progress.table_row, request->progress.scheduled,
                       history_of(scheduler, request));
    request->progress.table_row = NO_TABLE_ROW;
}

void scheduler_remove(engine_scheduler *scheduler, engine_request *request) {
    if (request->progress.table_row == NO_TABLE_ROW) {
        leave_waiting(scheduler, request);
    } else {
        leave_running(scheduler, request);
    }
    scheduler->cache_full = false;
}

/* The results of a step that it is already in remain good, and are still taken. */
static engine_request *preempt_youngest(engine_scheduler *scheduler) {
    engine_request *request = TAILQ_LAST(&scheduler->running, request_queue);
    scheduler_remove(scheduler, request);
    TAILQ_INSERT_HEAD(&scheduler->waiting, request, progress.link);
    scheduler->counts.waiting++;
    scheduler->counts.preemptions++;
    request->progress.preemptions++;
    request->progress.drafts = 0;
    return request;
}

void scheduler_preempt_all(engine_scheduler *scheduler) {
    while (scheduler->counts.running > 0) {
        TAILQ_LAST(&scheduler->running, request_queue)->progress.scheduled = 0;
        preempt_youngest(scheduler);
    }
}

void scheduler_publish(engine_scheduler *scheduler, engine_request *request) {
    const request_progress *progress = &request->progress;
    if (progress->table_row != NO_TABLE_ROW && !progress->unshared) {
        block_tables_publish(&scheduler->tables, progress->table_row, request_keys(request),
                             request_length(request), progress->scheduled,
                             (uint64_t)scheduler->counts.steps);
    }
}

static bool any_uses(const request_queue *queue, int32_t adapter) {
    const engine_request *request;
    TAILQ_FOREACH(request, queue, progress.link) {
        if (request->adapter.adapter == adapter) {
            return true;
        }
    }
    return false;
}

bool scheduler_uses_adapter(const engine_scheduler *scheduler, int32_t adapter) {
    return any_uses(&scheduler->running, adapter) || any_uses(&scheduler->waiting, adapter);
}

void scheduler_withdraw(engine_scheduler *scheduler, uint64_t first_step) {
    block_tables_withdraw(&scheduler->tables, first_step);
    block_pool_withdraw(&scheduler->states.pool, first_step);
}

void scheduler_reset_prefix_cache(engine_scheduler *scheduler) {
    scheduler_withdraw(scheduler, 0);
    engine_request *request;
    TAILQ_FOREACH(request, &scheduler->running, progress.link) {
        request->progress.unshared = true;
    }
    TAILQ_FOREACH(request, &scheduler->waiting, progress.link) {
        request->progress.unshared |= request->progress.started;
    }
}

/* The first position, from `start` on, whose logits are wanted. `length` counts the tokens that
 * there are to compute, and is the answer if there is no such position. */
static int32_t first_wanted(const engine_request *request, int32_t start, int32_t length) {
    start = larger(start, request->progress.reported);
    if (request_scores(request, start)) {
        return start;
    }
    int32_t first = length < request->max_length ? length - 1 : length;
    if (start < request->logits_end) {
        first = smaller(first, larger(start, request->logits_start));
    }
    return first;
}

static bool has_room(const engine_scheduler *scheduler, const engine_batch *batch) {
    return batch->token_count < scheduler->settings->max_batch_tokens &&
           batch->output_count < scheduler->settings->max_outputs;
}

static int32_t others_to_come(const engine_scheduler *scheduler, const engine_batch *batch) {
    return (int32_t)scheduler->counts.running - batch->entry_count - 1;
}

/* Drafts get only the rows and blocks that are to spare: those that are now to be verified, and the
 * positions that the next ones will be drafted in. */
static void add_drafts(engine_scheduler *scheduler, batch_entry *entry, int32_t spare_rows) {
    const engine_request *request = entry->request;
    int32_t drafts = smaller(request->progress.drafts, larger(spare_rows, 0));
    drafts = state_tables_room(&scheduler->states, drafts);
    int32_t wanted =
        smaller(entry->end + drafts + scheduler->settings->max_drafts, request->max_length);
    entry->covered = block_tables_extend(&scheduler->tables, request->progress.table_row, wanted);
    entry->drafts = smaller(drafts, entry->covered - entry->end);
    entry->end += entry->drafts;
}

/* Adds as much of the request's first `length` positions as the batch has room for. */
static void add_chunk(engine_scheduler *scheduler, engine_batch *batch, engine_request *request,
                      int32_t length) {
    request_progress *progress = &request->progress;
    int32_t token_room = scheduler->settings->max_batch_tokens - batch->token_count;
    int32_t output_room = scheduler->settings->max_outputs - batch->output_count;
    int32_t start = progress->scheduled;
    int32_t end = block_tables_extend(&scheduler->tables, progress->table_row,
                                      start + smaller(length - start, token_room));
    int32_t first_output = smaller(first_wanted(request, start, length), end);
    end = first_output + smaller(end - first_output, output_room);

    if (batch->entry_count == 0) {
        batch->number = (uint64_t)++scheduler->counts.steps;
    }
    batch_entry entry = {request, start, first_output, end,
                         .samples = end == length && length < request->max_length};
    if (entry.samples && scheduler->settings->max_drafts) {
        add_drafts(scheduler, &entry,
                   smaller(token_room, output_room) - 1 - others_to_come(scheduler, batch));
    }
    entry.snapshots = state_tables_plan(&scheduler->states, progress->table_row, entry.end,
                                        entry.drafts, batch->snapshot_ends + batch->snapshot_count);
    int32_t unknown = FR_PREVIOUS_TOKEN(progress->sampled_row);
    batch_add(batch, entry,
              start < request_length(request) ? request->tokens.items + start : &unknown);
    progress->sampled_row = batch->output_count - 1;
    progress->scheduled = entry.end;
    scheduler_publish(scheduler, request);
}

/* False if the request was itself the youngest, and so was preempted. */
static bool make_room(engine_scheduler *scheduler, engine_request *request, int32_t length) {
    while (!block_tables_reserve(&scheduler->tables, request->progress.table_row,
                                 request->progress.scheduled, length) ||
           !state_tables_reserve(&scheduler->states, request->progress.table_row)) {
        if (preempt_youngest(scheduler) == request) {
            return false;
        }
    }
    return true;
}

static void plan_running(engine_scheduler *scheduler, engine_batch *batch) {
    engine_request *request;
    TAILQ_FOREACH(request, &scheduler->running, progress.link) {
        if (request_awaits_bitmask(request)) {
            continue;
        }
        int32_t length = request_length(request);
        if (request->progress.scheduled == length) {
            /* The latest step is sampling its next token. Run ahead, unless that is its last or the
             * host has to see it. */
            if (length >= request->max_length - 1 || request_is_masked(request)) {
                continue;
            }
            length++;
        }
        if (!has_room(scheduler, batch) || !make_room(scheduler, request, length)) {
            return;
        }
        add_chunk(scheduler, batch, request, length);
    }
}

/* The longest prefix within `hit` that has both its blocks and a state. */
static int32_t match_state(engine_scheduler *scheduler, const engine_request *request, int32_t row,
                           int32_t hit) {
    for (int32_t with_state = -1; with_state != hit;) {
        with_state = state_tables_match(&scheduler->states, row, request_keys(request), hit);
        hit = block_tables_shorten(&scheduler->tables, row, with_state);
    }
    return hit;
}

/* Whether this batch takes a snapshot after the request's first `length` tokens, for another. */
static bool is_being_snapshot(const engine_batch *batch, const engine_request *request,
                              int32_t length) {
    const int32_t *end = batch->snapshot_ends;
    for (int32_t i = 0; i < batch->entry_count; i++) {
        const engine_request *other = batch->entries[i].request;
        for (int32_t k = 0; k < batch->entries[i].snapshots; k++) {
            if (*end++ == length && length <= request_length(other) &&
                memcmp(request_keys(other), request_keys(request),
                       (size_t)length * sizeof(int32_t)) == 0) {
                return true;
            }
        }
    }
    return false;
}

/* Takes the blocks for all of its tokens, or for a whole window, at once, so that no prefill is
 * begun only to be preempted by its own next chunk. */
static bool admit(engine_scheduler *scheduler, const engine_batch *batch, engine_request *request) {
    request_progress *progress = &request->progress;
    block_tables *tables = &scheduler->tables;
    state_tables *states = &scheduler->states;
    int32_t length = request_length(request);
    bool shares = !progress->unshared && (tables->group_count > 0 || states->in_use);
    int32_t reusable = shares ? smaller(first_wanted(request, 0, length), length - 1) : 0;
    prefix_salt salt = {{request->adapter.cache_key[0], request->adapter.cache_key[1]}};
    salt.start = salt.key.low || salt.key.high ? request->adapter.start : 0;
    int32_t row = block_tables_open(tables, salt);
    state_tables_open(states, row, salt);
    int32_t shared = block_tables_match(tables, row, request_keys(request), reusable);
    int32_t reused = match_state(scheduler, request, row, shared);
    /* A step later, it can start from there. */
    int32_t fork = states->in_use ? shared - shared % scheduler->settings->states.spacing : 0;
    if (fork > reused && is_being_snapshot(batch, request, fork)) {
        block_tables_close(tables, row);
        return false;
    }
    block_tables_reuse(tables, row, reused);
    state_tables_reuse(states, row, shared, shares ? request->prompt_length : 0,
                       shares ? length : 0);
    if (!block_tables_reserve(tables, row, reused, length) || !state_tables_reserve(states, row)) {
        block_tables_close(tables, row);
        state_tables_close(states, row, 0, (state_history){0});
        scheduler->cache_full = true;
        return false;
    }
    leave_waiting(scheduler, request);
    TAILQ_INSERT_TAIL(&scheduler->running, request, progress.link);
    scheduler->counts.running++;
    progress->table_row = row;
    progress->scheduled = reused;
    if (!progress->started) {
        progress->started = true;
        progress->cached_tokens = reused;
        scheduler->counts.prompt_tokens += length;
        scheduler->counts.cached_tokens += reused;
    }
    return true;
}

static void plan_waiting(engine_scheduler *scheduler, engine_batch *batch) {
    while (scheduler->counts.waiting > 0 && !scheduler->cache_full &&
           scheduler->counts.running < scheduler->settings->max_sequences &&
           has_room(scheduler, batch)) {
        engine_request *request = TAILQ_FIRST(&scheduler->waiting);
        if (request_awaits_bitmask(request) || !admit(scheduler, batch, request)) {
            return;
        }
        add_chunk(scheduler, batch, request, request_length(request));
    }
}

/* Comes before any request takes a block, so that none is preempted for what another has passed. */
static void release_passed(engine_scheduler *scheduler) {
    int32_t held_states = scheduler->states.pool.held;
    engine_request *request;
    TAILQ_FOREACH(request, &scheduler->running, progress.link) {
        state_tables_settle(&scheduler->states, request->progress.table_row,
                            request->progress.scheduled, history_of(scheduler, request));
        int32_t published = smaller(request->progress.scheduled, request_length(request) - 1);
        if (block_tables_slide(&scheduler->tables, request->progress.table_row, published)) {
            scheduler->cache_full = false;
        }
    }
    scheduler->cache_full &= scheduler->states.pool.held == held_states;
}

void scheduler_plan(engine_scheduler *scheduler, engine_batch *batch) {
    int64_t preemptions = scheduler->counts.preemptions;
    release_passed(scheduler);
    plan_running(scheduler, batch);
    /* A request that was just preempted may have results outstanding, so it cannot return yet. */
    if (scheduler->counts.preemptions == preemptions) {
        plan_waiting(scheduler, batch);
    }
}
