#include "generator.h"

#include "errors.h"

/* Triton gives no notice of a cancellation, so it is asked this often. */
enum { TICK_MILLISECONDS = 20, NANOSECONDS_PER_MILLISECOND = 1000000 };

/* The engine serves in order of arrival, so the search ends among the running requests. */
static choice *find_choice(generator *self, uint64_t id) {
    choice *found = NULL;
    pthread_mutex_lock(&self->worker.lock);
    for (generation *each = TAILQ_FIRST(&self->generations); each && !found;
         each = TAILQ_NEXT(each, link)) {
        for (int32_t i = 0; i < each->choice_count && !found; i++) {
            found = each->choices[i].id == id ? &each->choices[i] : NULL;
        }
    }
    pthread_mutex_unlock(&self->worker.lock);
    return found;
}

static void deliver(generator *self, fr_event *event) {
    choice *subject = find_choice(self, event->request);
    generation *owner = subject->owner;
    generation_advance(subject, event, self->engine);
    if (owner->unfinished > 0) {
        return;
    }
    pthread_mutex_lock(&self->worker.lock);
    TAILQ_REMOVE(&self->generations, owner, link);
    worker_remove_call(&self->worker);
    bool is_last = TAILQ_EMPTY(&self->generations);
    pthread_mutex_unlock(&self->worker.lock);
    if (is_last) { /* no tick follows */
        metrics_update(&self->metrics, self->engine);
    }
    generation_end(owner);
}

static void stop_cancelled(generator *self) {
    generation *each;
    pthread_mutex_lock(&self->worker.lock);
    TAILQ_FOREACH(each, &self->generations, link) {
        if (call_is_cancelled(&each->call)) {
            generation_stop(each, self->engine, NULL);
        }
    }
    pthread_mutex_unlock(&self->worker.lock);
}

static void work(void *context) {
    generator *self = context;
    fr_event *event;
    /* After any failure the news is still there for the next poll. */
    if (fr_engine_poll(self->engine, FR_ANY_REQUEST, TICK_MILLISECONDS, &event, NULL) == FR_OK) {
        deliver(self, event);
    }
    uint64_t now = monotonic_nanoseconds();
    if (now >= self->next_tick) {
        self->next_tick = now + (uint64_t)TICK_MILLISECONDS * NANOSECONDS_PER_MILLISECOND;
        stop_cancelled(self);
        metrics_update(&self->metrics, self->engine);
    }
}

fr_status generator_start(generator *self, triton_model *owner, fr_model *model,
                          json_object *options, fr_error *error) {
    self->model = model;
    TAILQ_INIT(&self->generations);
    fr_buffer msgpack;
    FR_TRY(map_to_msgpack(options, &msgpack, error));
    fr_status status = fr_engine_create(model, &msgpack, &self->engine, error);
    fr_buffer_free(&msgpack);
    FR_TRY(status);
    FR_TRY(metrics_start(&self->metrics, owner, error));
    metrics_update(&self->metrics, self->engine);
    return worker_start(&self->worker, work, self, error);
}

fr_status generator_add(generator *self, const call *source, fr_error *error) {
    generation *created;
    FR_TRY(generation_create(source, self->model, &created, error));
    /* The lock keeps the worker from looking for an id before it is in the list. */
    pthread_mutex_lock(&self->worker.lock);
    fr_status status = generation_submit(created, self->engine, error);
    if (status == FR_OK) {
        TAILQ_INSERT_TAIL(&self->generations, created, link);
        worker_add_call(&self->worker);
    }
    pthread_mutex_unlock(&self->worker.lock);
    if (status != FR_OK) {
        generation_free(created);
    }
    return status;
}

void generator_stop(generator *self) {
    worker_stop(&self->worker);
    metrics_stop(&self->metrics);
    fr_engine_destroy(self->engine);
}
