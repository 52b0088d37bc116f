#include "engine/loop.h"

#include "engine/reply.h"
#include "support/numbers.h"
#include "support/thread.h"

#include <ferrule/kit/error.h>

static bool is_empty(const engine_batch *batch) { return batch->entry_count == 0; }
static bool has_failed(const engine_batch *batch) { return batch->error.status != FR_OK; }

bool engine_settle(fr_engine *engine, engine_request *request) {
    if (request_finished(request)) {
        scheduler_remove(&engine->scheduler, request);
    }
    return mailbox_post(&engine->mailbox, request);
}

static void submit_forward(fr_engine *engine, engine_batch *batch) {
    fr_batch description = batch_describe(batch, &engine->scheduler.tables);
    pthread_mutex_unlock(&engine->lock);
    fr_step *step;
    if (fr_step_forward(engine->model, &description, &step, &batch->error) == FR_OK) {
        batch->step = step;
    }
    pthread_mutex_lock(&engine->lock);
}

static void submit_sampling(fr_engine *engine, engine_batch *batch) {
    if (!has_failed(batch) && batch_prepare_sampling(batch)) {
        pthread_mutex_unlock(&engine->lock);
        fr_step_sample(batch->step, batch->sample_rows, sizeof(fr_sample_row), &batch->error);
        pthread_mutex_lock(&engine->lock);
    }
}

/* The end of an entry's positions that stand: all but those of drafts that were not sampled. */
static int32_t verified_end(const batch_entry *entry, const fr_step_result *result) {
    int32_t end = entry->end - entry->drafts;
    while (end < entry->end && !request_finished(entry->request) &&
           result->tokens[entry->first_row + end - 1 - entry->first_output] ==
               entry->request->tokens.items[end]) {
        end++;
    }
    return end;
}

static void copy_logits(fr_engine *engine, engine_batch *batch, const batch_entry *entry,
                        int32_t end) {
    engine_request *request = entry->request;
    int32_t first =
        entry->first_output > request->logits_start ? entry->first_output : request->logits_start;
    end = end < request->logits_end ? end : request->logits_end;
    if (first >= end || request_finished(request)) {
        return;
    }
    size_t width = (size_t)engine->settings.vocabulary;
    size_t count = (size_t)(end - first) * width;
    float *to = request->logits + (size_t)(first - request->logits_start) * width;
    engine->copying_logits = request;
    pthread_mutex_unlock(&engine->lock);
    fr_step_read_logits(batch->step, entry->first_row + first - entry->first_output, end - first,
                        to, &batch->error);
    size_t nan = has_failed(batch) ? count : numbers_find_nan(to, count);
    pthread_mutex_lock(&engine->lock);
    if (nan < count && !request_finished(request)) {
        fr_error error;
        (void)FR_FAIL(&error, FR_NUMERIC_ERROR, "the logits at position %zu hold a NaN",
                      (size_t)first + nan / width);
        reply_fail(request, &error);
        engine_settle(engine, request);
    }
    engine->copying_logits = NULL;
    pthread_cond_broadcast(&engine->news);
}

static void await_results(fr_engine *engine, engine_batch *batch, fr_step_result *result) {
    pthread_mutex_unlock(&engine->lock);
    fr_step_wait(batch->step, result, &batch->error);
    pthread_mutex_lock(&engine->lock);
    for (int32_t i = 0; i < batch->entry_count && !has_failed(batch); i++) {
        copy_logits(engine, batch, &batch->entries[i], verified_end(&batch->entries[i], result));
    }
}

static void take_results(fr_engine *engine, batch_entry *entry, const fr_step_result *result) {
    engine_request *request = entry->request;
    request_progress *progress = &request->progress;
    int32_t length = request_length(request);
    int32_t end = verified_end(entry, result);
    int32_t row = entry->first_row;
    for (int32_t position = entry->first_output; position < end && !request_finished(request);
         position++, row++) {
        if (request_scores(request, position)) {
            reply_add_score(request, result, row);
        } else if (entry_samples(entry, position)) {
            reply_add_token(request, result, row);
            progress->accepted_drafts += position + 1 < end;
        }
    }
    entry->verified = request_length(request) == end + 1 ? entry->drafts : 0;
    for (int32_t i = 0; i < entry->verified; i++) {
        engine->scheduler.counts.verified_drafts[i]++;
        engine->scheduler.counts.accepted_drafts[i] += entry->end - entry->drafts + i < end;
    }
    progress->scheduled -= entry->end - end;
    progress->drafts = 0;
    if (end > progress->reported) {
        progress->reported = end;
    }
    if (end == request->max_length && !request_finished(request)) {
        reply_finish(request, FR_FINISH_LENGTH); /* it had no room for a token, or wanted none */
    }
    engine->scheduler.counts.generated_tokens += request_length(request) - length;
    scheduler_publish(&engine->scheduler, request);
}

/* Gives the step's results, or its failure, to those of its requests that have not finished. */
static void hand_out(fr_engine *engine, engine_batch *batch, const fr_step_result *result) {
    bool news = false;
    for (int32_t i = 0; i < batch->entry_count; i++) {
        engine_request *request = batch->entries[i].request;
        if (request_finished(request)) {
            continue;
        }
        if (has_failed(batch)) {
            reply_fail(request, &batch->error);
        } else {
            take_results(engine, &batch->entries[i], result);
        }
        news |= engine_settle(engine, request);
    }
    if (news) {
        pthread_cond_broadcast(&engine->news);
    }
}

/* A request without memory for its drafts goes on without them. */
static void keep_drafts(engine_request *request, const int32_t *drafts, int32_t count) {
    if (count > 0 && ARRAY_APPEND(&request->tokens, drafts, (size_t)count)) {
        request->tokens.count -= (size_t)count;
        request->progress.drafts = count;
    }
}

static void draft(fr_engine *engine, engine_batch *batch) {
    fr_batch description = batch_describe(batch, &engine->scheduler.tables);
    fr_step_result result = {FR_SIZED(fr_step_result)};
    batch_prepare_drafting(batch, engine->settings.max_drafts);
    pthread_mutex_unlock(&engine->lock);
    if (fr_step_draft(batch->step, &description, batch->draft_rows, sizeof(fr_draft_row),
                      &batch->error) == FR_OK) {
        fr_step_wait(batch->step, &result, &batch->error);
    }
    pthread_mutex_lock(&engine->lock);
    for (int32_t i = 0; result.drafts && i < batch->entry_count; i++) {
        keep_drafts(batch->entries[i].request, result.drafts + (size_t)i * FR_MAX_DRAFTS,
                    result.draft_counts[i]);
    }
}

/* Finishes a step, and empties its batch. False if the step failed. */
static bool complete(fr_engine *engine, engine_batch *batch) {
    fr_step_result result = {FR_SIZED(fr_step_result)};
    if (!has_failed(batch)) {
        await_results(engine, batch, &result);
    }
    if (!has_failed(batch)) {
        hand_out(engine, batch, &result);
    }
    if (!has_failed(batch) && engine->settings.max_drafts) {
        draft(engine, batch);
    }
    bool failed = has_failed(batch);
    if (failed) {
        hand_out(engine, batch, &result);
        scheduler_withdraw(&engine->scheduler, batch->number);
    }
    batch_clear(batch);
    return !failed;
}

/* Starts the next step and completes the one in flight, if any. The next one's sampling is
 * submitted after that, while its forward pass runs, because penalties need the token before.
 * False if nothing can happen until the host acts, as when every request waits for a bitmask. */
static bool advance(fr_engine *engine, engine_batch *in_flight, engine_batch *next) {
    int64_t preemptions = engine->scheduler.counts.preemptions;
    scheduler_plan(&engine->scheduler, next);
    if (is_empty(in_flight) && is_empty(next)) {
        return engine->scheduler.counts.preemptions != preemptions;
    }
    if (!is_empty(next)) {
        submit_forward(engine, next);
    }
    if (!is_empty(in_flight) && !complete(engine, in_flight) && !is_empty(next)) {
        /* The next step may have read blocks that the failed one was to fill. */
        scheduler_preempt_all(&engine->scheduler);
        batch_clear(next);
    }
    if (!is_empty(next)) {
        submit_sampling(engine, next);
        if (has_failed(next) || !engine->settings.overlap) {
            complete(engine, next);
        }
    }
    return true;
}

static void *run(void *argument) {
    fr_engine *engine = argument;
    engine_batch *in_flight = &engine->batches[0];
    engine_batch *next = &engine->batches[1];
    bool has_work = true;
    pthread_mutex_lock(&engine->lock);
    while (!engine->stopping) {
        if (engine->borrowers > 0 || engine->changing) {
            pthread_cond_broadcast(&engine->news);
        }
        if (engine->borrowers > 0 || !has_work) {
            engine->parked = true;
            pthread_cond_wait(&engine->work, &engine->lock);
            engine->parked = false;
            has_work = true;
            continue;
        }
        has_work = advance(engine, in_flight, next);
        engine_batch *emptied = in_flight;
        in_flight = next;
        next = emptied;
    }
    batch_clear(in_flight);
    pthread_mutex_unlock(&engine->lock);
    return NULL;
}

void engine_borrow_model(fr_engine *engine) {
    pthread_mutex_lock(&engine->lock);
    engine->borrowers++;
    while (!engine->parked) {
        pthread_cond_wait(&engine->news, &engine->lock);
    }
}

void engine_return_model(fr_engine *engine) {
    engine->borrowers--;
    pthread_cond_signal(&engine->work);
    pthread_mutex_unlock(&engine->lock);
}

fr_status engine_loop_start(fr_engine *engine, fr_error *error) {
    if (!thread_start(&engine->thread, "ferrule-engine", run, engine)) {
        return FR_FAIL(error, FR_OUT_OF_MEMORY, "the system refused a thread for the engine");
    }
    return FR_OK;
}

void engine_loop_stop(fr_engine *engine) {
    pthread_mutex_lock(&engine->lock);
    engine->stopping = true;
    pthread_cond_signal(&engine->work);
    pthread_cond_broadcast(&engine->news);
    while (engine->pollers > 0) {
        pthread_cond_wait(&engine->news, &engine->lock);
    }
    pthread_mutex_unlock(&engine->lock);
    pthread_join(engine->thread, NULL);
}
