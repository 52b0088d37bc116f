/* The engine API: what runs on the host's threads. */
#include "engine/loop.h"
#include "engine/reply.h"
#include "step/claim.h"
#include "step/pooler.h"
#include "support/boundary.h"
#include "support/report.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

/* Comes before any use of the lock, which a child may have inherited locked. */
static fr_status check_process(const fr_engine *engine, fr_error *error) {
    if (engine->process != getpid()) {
        return FR_FAIL(error, FR_WRONG_STATE,
                       "the engine was created before a fork, and cannot be used in the child");
    }
    return FR_OK;
}

static fr_engine *allocate_engine(fr_model *model) {
    fr_engine *engine = calloc(1, sizeof *engine);
    if (!engine) {
        return NULL;
    }
    engine->model = model;
    engine->process = getpid();
    mailbox_init(&engine->mailbox);
    pthread_mutex_init(&engine->lock, NULL);
    pthread_cond_init(&engine->work, NULL);
    pthread_condattr_t monotonic;
    pthread_condattr_init(&monotonic);
    pthread_condattr_setclock(&monotonic, CLOCK_MONOTONIC);
    pthread_cond_init(&engine->news, &monotonic);
    pthread_condattr_destroy(&monotonic);
    return engine;
}

static void free_engine(fr_engine *engine) {
    model_unclaim(engine->model);
    mailbox_free(&engine->mailbox);
    scheduler_free(&engine->scheduler);
    batch_free(&engine->batches[0]);
    batch_free(&engine->batches[1]);
    engine_settings_free(&engine->settings);
    pthread_cond_destroy(&engine->news);
    pthread_cond_destroy(&engine->work);
    pthread_mutex_destroy(&engine->lock);
    free(engine);
}

static fr_status start_engine(fr_engine *engine, const fr_buffer *options, fr_error *error) {
    FR_TRY(engine_settings_apply(&engine->settings, engine->model, options, error));
    if (!scheduler_init(&engine->scheduler, &engine->settings) ||
        !batch_init(&engine->batches[0], &engine->settings) ||
        !batch_init(&engine->batches[1], &engine->settings)) {
        return FR_FAIL_MEMORY(error);
    }
    return engine_loop_start(engine, error);
}

fr_status fr_engine_create(fr_model *model, const fr_buffer *options, fr_engine **engine,
                           fr_error *error) {
    REQUIRE_ARGUMENT(model, error);
    REQUIRE_ARGUMENT(engine, error);
    FR_TRY(model_check_generates(model, "generate", error));
    FR_TRY(model_claim(model, error));
    fr_engine *created = allocate_engine(model);
    if (!created) {
        model_unclaim(model);
        return FR_FAIL_MEMORY(error);
    }
    fr_status status = start_engine(created, options, error);
    if (status != FR_OK) {
        free_engine(created);
        return status;
    }
    *engine = created;
    return FR_OK;
}

void fr_engine_destroy(fr_engine *engine) {
    /* A child has no thread to join, and may have copied the state halfway through a change. */
    if (engine && check_process(engine, NULL) == FR_OK) {
        engine_loop_stop(engine);
        free_engine(engine);
    }
}

static fr_status blame(int32_t index, int32_t count, const fr_error *cause, fr_error *error) {
    return count == 1 ? FR_FAIL(error, cause->status, "%s", cause->message)
                      : FR_FAIL(error, cause->status, "request %d: %s", index, cause->message);
}

static fr_status create_requests(fr_engine *engine, const fr_request *const *given, int32_t count,
                                 engine_request **requests, fr_error *error) {
    for (int32_t i = 0; i < count; i++) {
        fr_error cause;
        if (request_create(engine->model, &engine->settings, given[i], &requests[i], &cause) !=
            FR_OK) {
            return blame(i, count, &cause, error);
        }
    }
    return FR_OK;
}

static fr_status enqueue(fr_engine *engine, const fr_request *const *given,
                         engine_request *const *requests, int32_t count, uint64_t *ids,
                         fr_error *error) {
    FR_TRY(engine_await_runnable(engine, error));
    for (int32_t i = 0; i < count; i++) {
        fr_error cause;
        if (request_choose_adapter(requests[i], engine->model, given[i], &cause) != FR_OK) {
            return blame(i, count, &cause, error);
        }
    }
    int32_t waiting = (int32_t)engine->scheduler.counts.waiting;
    if (count > engine->settings.max_queue - waiting) {
        return FR_FAIL(error, FR_BUSY, "the queue is full: %d requests wait, and max_queue is %d",
                       waiting, engine->settings.max_queue);
    }
    FR_TRY(mailbox_add(&engine->mailbox, requests, count, error));
    for (int32_t i = 0; i < count; i++) {
        ids[i] = requests[i]->id;
        scheduler_add(&engine->scheduler, requests[i]);
    }
    pthread_cond_signal(&engine->work);
    return FR_OK;
}

fr_status fr_engine_submit(fr_engine *engine, const fr_request *const *requests, int32_t count,
                           uint64_t *ids, fr_error *error) {
    REQUIRE_ARGUMENT(engine, error);
    FR_TRY(check_process(engine, error));
    if (count == 0) {
        return FR_OK;
    }
    REQUIRE_ARGUMENT(requests, error);
    REQUIRE_ARGUMENT(ids, error);
    if (count < 0 || count > engine->settings.max_queue) {
        return FR_FAIL(error, FR_INVALID_ARGUMENT,
                       "the count of requests must be from 0 to max_queue (%d), not %d",
                       engine->settings.max_queue, count);
    }
    engine_request **created = calloc((size_t)count, sizeof(engine_request *));
    if (!created) {
        return FR_FAIL_MEMORY(error);
    }
    fr_status status = create_requests(engine, requests, count, created, error);
    pthread_mutex_lock(&engine->lock);
    if (status == FR_OK) {
        status = enqueue(engine, requests, created, count, ids, error);
    }
    for (int32_t i = 0; i < count && created[i]; i++) {
        request_release(created[i]);
    }
    pthread_mutex_unlock(&engine->lock);
    free((void *)created);
    return status;
}

static struct timespec deadline_after(int32_t milliseconds) {
    enum { NANOSECONDS_PER_MILLISECOND = 1000000, NANOSECONDS_PER_SECOND = 1000000000 };
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    int64_t nanoseconds = now.tv_nsec + (int64_t)milliseconds * NANOSECONDS_PER_MILLISECOND;
    return (struct timespec){.tv_sec = now.tv_sec + nanoseconds / NANOSECONDS_PER_SECOND,
                             .tv_nsec = nanoseconds % NANOSECONDS_PER_SECOND};
}

static fr_status await_event(fr_engine *engine, uint64_t request, int32_t timeout_ms,
                             fr_event **event, fr_error *error) {
    struct timespec deadline = deadline_after(timeout_ms > 0 ? timeout_ms : 0);
    for (bool expired = timeout_ms == 0; !engine->stopping;) {
        fr_event *taken;
        FR_TRY(mailbox_take(&engine->mailbox, request, &taken, error));
        if (taken) {
            *event = taken;
            return FR_OK;
        }
        if (expired) {
            return FR_FAIL(error, FR_TIMEOUT, "no event came within %d ms", timeout_ms);
        }
        if (timeout_ms == FR_WAIT_FOREVER) {
            pthread_cond_wait(&engine->news, &engine->lock);
        } else {
            expired = pthread_cond_timedwait(&engine->news, &engine->lock, &deadline) == ETIMEDOUT;
        }
    }
    return FR_FAIL(error, FR_WRONG_STATE, "the engine was destroyed during the poll");
}

fr_status fr_engine_poll(fr_engine *engine, uint64_t request, int32_t timeout_ms, fr_event **event,
                         fr_error *error) {
    REQUIRE_ARGUMENT(engine, error);
    REQUIRE_ARGUMENT(event, error);
    FR_TRY(check_process(engine, error));
    if (timeout_ms < FR_WAIT_FOREVER) {
        return FR_FAIL(error, FR_INVALID_ARGUMENT,
                       "timeout_ms must be at least 0, or FR_WAIT_FOREVER, not %d", timeout_ms);
    }
    pthread_mutex_lock(&engine->lock);
    engine->pollers++;
    fr_status status = await_event(engine, request, timeout_ms, event, error);
    engine->pollers--;
    if (engine->stopping) {
        pthread_cond_broadcast(&engine->news);
    }
    pthread_mutex_unlock(&engine->lock);
    return status;
}

/* NULL if it has finished, which another thread may have caused and polled since the host looked.
 */
static engine_request *find_unfinished(const fr_engine *engine, uint64_t id) {
    engine_request *request;
    bool known = mailbox_find(&engine->mailbox, id, &request, NULL) == FR_OK;
    return known && !request_finished(request) ? request : NULL;
}

static fr_status set_bitmasks(fr_engine *engine, const uint64_t *ids,
                              const uint32_t *const *bitmasks, int32_t count, fr_error *error) {
    for (int32_t i = 0; i < count; i++) {
        REQUIRE_ARGUMENT(bitmasks[i], error);
        if (ids[i] == 0 || ids[i] > engine->mailbox.last_id) {
            return FR_FAIL(error, FR_NOT_FOUND, "no request has had the id %" PRIu64, ids[i]);
        }
        const engine_request *request = find_unfinished(engine, ids[i]);
        if (request && !request_awaits_bitmask(request)) {
            return FR_FAIL(error, FR_WRONG_STATE,
                           "request %" PRIu64 " is not waiting for a bitmask", ids[i]);
        }
    }
    for (int32_t i = 0; i < count; i++) {
        engine_request *request = find_unfinished(engine, ids[i]);
        if (request) {
            memcpy(request->bitmask.items, bitmasks[i], request->bitmask.count * sizeof(uint32_t));
            request->masked_length = request_length(request);
        }
    }
    pthread_cond_signal(&engine->work);
    return FR_OK;
}

fr_status fr_engine_set_bitmasks(fr_engine *engine, const uint64_t *requests,
                                 const uint32_t *const *bitmasks, int32_t count, fr_error *error) {
    REQUIRE_ARGUMENT(engine, error);
    FR_TRY(check_process(engine, error));
    if (count < 0) {
        return FR_FAIL(error, FR_INVALID_ARGUMENT, "the count of requests is %d", count);
    }
    if (count == 0) {
        return FR_OK;
    }
    REQUIRE_ARGUMENT(requests, error);
    REQUIRE_ARGUMENT(bitmasks, error);
    pthread_mutex_lock(&engine->lock);
    fr_status status = set_bitmasks(engine, requests, bitmasks, count, error);
    pthread_mutex_unlock(&engine->lock);
    return status;
}

static fr_status cancel(fr_engine *engine, uint64_t id, fr_error *error) {
    while (engine->copying_logits && engine->copying_logits->id == id) {
        pthread_cond_wait(&engine->news, &engine->lock);
    }
    engine_request *request;
    FR_TRY(mailbox_find(&engine->mailbox, id, &request, error));
    if (!request_finished(request)) {
        reply_finish(request, FR_FINISH_CANCELLED);
        engine_settle(engine, request);
        pthread_cond_signal(&engine->work); /* others may have been waiting behind it */
        pthread_cond_broadcast(&engine->news);
    }
    return FR_OK;
}

fr_status fr_engine_cancel(fr_engine *engine, uint64_t request, fr_error *error) {
    REQUIRE_ARGUMENT(engine, error);
    FR_TRY(check_process(engine, error));
    pthread_mutex_lock(&engine->lock);
    fr_status status = cancel(engine, request, error);
    pthread_mutex_unlock(&engine->lock);
    return status;
}

fr_status fr_engine_reset_prefix_cache(fr_engine *engine, fr_error *error) {
    REQUIRE_ARGUMENT(engine, error);
    FR_TRY(check_process(engine, error));
    pthread_mutex_lock(&engine->lock);
    scheduler_reset_prefix_cache(&engine->scheduler);
    pthread_mutex_unlock(&engine->lock);
    return FR_OK;
}

/* Without a folder, unloads. */
static fr_status change_adapter(fr_engine *engine, const char *name, const char *folder,
                                fr_error *error) {
    REQUIRE_ARGUMENT(engine, error);
    REQUIRE_ARGUMENT(name, error);
    FR_TRY(check_process(engine, error));
    engine_borrow_model(engine);
    int32_t id = model_adapter_id(engine->model, name);
    fr_status status;
    if (id && scheduler_uses_adapter(&engine->scheduler, id)) {
        status = FR_FAIL(error, FR_BUSY, "unfinished requests use the adapter %.200s", name);
    } else {
        status = folder ? fr_model_load_adapter(engine->model, name, folder, error)
                        : fr_model_unload_adapter(engine->model, name, error);
    }
    engine_return_model(engine);
    return status;
}

fr_status fr_engine_load_adapter(fr_engine *engine, const char *name, const char *folder,
                                 fr_error *error) {
    REQUIRE_ARGUMENT(folder, error);
    return change_adapter(engine, name, folder, error);
}

fr_status fr_engine_unload_adapter(fr_engine *engine, const char *name, fr_error *error) {
    return change_adapter(engine, name, NULL, error);
}

static void report_counts(report *out, const char *key, const int64_t *counts, int32_t length) {
    report_open_list(out, key);
    for (int32_t i = 0; i < length; i++) {
        report_integer(out, NULL, counts[i]);
    }
    report_close(out);
}

fr_status fr_engine_statistics(fr_engine *engine, fr_buffer *statistics, fr_error *error) {
    REQUIRE_ARGUMENT(engine, error);
    REQUIRE_ARGUMENT(statistics, error);
    FR_TRY(check_process(engine, error));
    pthread_mutex_lock(&engine->lock);
    scheduler_counts counts = engine->scheduler.counts;
    block_counts blocks = block_tables_count(&engine->scheduler.tables);
    block_pool states = engine->scheduler.states.pool;
    pthread_mutex_unlock(&engine->lock);

    report out;
    report_start(&out);
    report_integer(&out, "waiting", counts.waiting);
    report_integer(&out, "running", counts.running);
    report_integer(&out, "blocks_total", blocks.total);
    report_integer(&out, "blocks_used", blocks.held);
    report_integer(&out, "blocks_cached", blocks.cached);
    report_integer(&out, "states_total", states.capacity);
    report_integer(&out, "states_used", states.held);
    report_integer(&out, "states_cached", states.cached);
    report_integer(&out, "cache_bytes_used",
                   blocks.held_bytes + states.held * engine->settings.states.bytes);
    report_integer(&out, "cache_tokens", engine->settings.cache_tokens);
    report_integer(&out, "steps", counts.steps);
    report_integer(&out, "prompt_tokens", counts.prompt_tokens);
    report_integer(&out, "cached_tokens", counts.cached_tokens);
    report_integer(&out, "generated_tokens", counts.generated_tokens);
    report_integer(&out, "preemptions", counts.preemptions);
    report_counts(&out, "verified_drafts", counts.verified_drafts, engine->settings.max_drafts);
    report_counts(&out, "accepted_drafts", counts.accepted_drafts, engine->settings.max_drafts);
    return report_finish(&out, statistics, error);
}
