/* Sleep, wake and new weights, for a model whose engine may be running requests. */
#include "engine/loop.h"
#include "engine/reply.h"
#include "step/model.h"
#include "support/boundary.h"

typedef struct change {
    enum { SLEEP, UPDATE, RELOAD } kind;
    int32_t level;
    const fr_tensor *const *tensors;
    int32_t count;
    const char *folder;
} change;

static fr_status apply(fr_model *model, const change *wanted, change_extent extent,
                       fr_error *error) {
    switch (wanted->kind) {
    case SLEEP:
        return model_sleep(model, wanted->level, extent, error);
    case UPDATE:
        return model_update(model, wanted->tensors, wanted->count, extent, error);
    default:
        return model_reload(model, wanted->folder, extent, error);
    }
}

static void await_no_change(fr_engine *engine) {
    while (engine->changing) {
        pthread_cond_wait(&engine->news, &engine->lock);
    }
}

fr_status engine_await_runnable(fr_engine *engine, fr_error *error) {
    await_no_change(engine);
    return model_check_whole(engine->model, error);
}

static engine_request *first_unfinished(fr_engine *engine) {
    engine_request *running = TAILQ_FIRST(&engine->scheduler.running);
    return running ? running : TAILQ_FIRST(&engine->scheduler.waiting);
}

/* The thread is parked, so it is writing no request's logits. */
static void abort_requests(fr_engine *engine) {
    for (engine_request *request; (request = first_unfinished(engine));) {
        reply_finish(request, FR_FINISH_CANCELLED);
        engine_settle(engine, request);
    }
    pthread_cond_broadcast(&engine->news);
}

static bool is_idle(fr_engine *engine) {
    return engine->parked && !first_unfinished(engine) && engine->batches[0].entry_count == 0 &&
           engine->batches[1].entry_count == 0;
}

/* With the lock held. A call that will be refused must end no request, and wait for none. */
static fr_status make_idle(fr_engine *engine, const change *wanted, int32_t unfinished,
                           fr_error *error) {
    engine->borrowers++;
    while (!engine->parked) {
        pthread_cond_wait(&engine->news, &engine->lock);
    }
    fr_status status = is_idle(engine) ? FR_OK : apply(engine->model, wanted, ONLY_CHECK, error);
    if (status == FR_OK && unfinished == FR_ABORT_REQUESTS) {
        abort_requests(engine);
    }
    engine->borrowers--;
    pthread_cond_signal(&engine->work);
    while (status == FR_OK && !is_idle(engine)) {
        pthread_cond_wait(&engine->news, &engine->lock);
    }
    return status;
}

static fr_status change_model(fr_engine *engine, change wanted, int32_t unfinished,
                              fr_error *error) {
    REQUIRE_ARGUMENT(engine, error);
    FR_TRY(model_check_loaded(engine->model, error));
    if (unfinished != FR_WAIT_FOR_REQUESTS && unfinished != FR_ABORT_REQUESTS) {
        return FR_FAIL(error, FR_INVALID_ARGUMENT,
                       "unfinished must be FR_WAIT_FOR_REQUESTS or FR_ABORT_REQUESTS, not %d",
                       unfinished);
    }
    pthread_mutex_lock(&engine->lock);
    await_no_change(engine);
    engine->changing = true;
    fr_status status = make_idle(engine, &wanted, unfinished, error);
    if (status == FR_OK) {
        status = apply(engine->model, &wanted, CHECK_AND_CHANGE, error);
        /* These two can come after some of the writing. */
        if (status == FR_OK || status == FR_OUT_OF_MEMORY || status == FR_DEVICE_ERROR) {
            scheduler_reset_prefix_cache(&engine->scheduler);
        }
    }
    engine->changing = false;
    pthread_cond_broadcast(&engine->news);
    pthread_mutex_unlock(&engine->lock);
    return status;
}

fr_status fr_engine_sleep(fr_engine *engine, int32_t level, int32_t unfinished, fr_error *error) {
    return change_model(engine, (change){SLEEP, .level = level}, unfinished, error);
}

fr_status fr_engine_update_weights(fr_engine *engine, const fr_tensor *const *tensors,
                                   int32_t count, int32_t unfinished, fr_error *error) {
    return change_model(engine, (change){UPDATE, .tensors = tensors, .count = count}, unfinished,
                        error);
}

fr_status fr_engine_reload(fr_engine *engine, const char *path, int32_t unfinished,
                           fr_error *error) {
    return change_model(engine, (change){RELOAD, .folder = path}, unfinished, error);
}

fr_status fr_engine_wake(fr_engine *engine, uint32_t tags, fr_error *error) {
    REQUIRE_ARGUMENT(engine, error);
    FR_TRY(model_check_loaded(engine->model, error));
    engine_borrow_model(engine);
    fr_status status = fr_model_wake(engine->model, tags, error);
    engine_return_model(engine);
    return status;
}
