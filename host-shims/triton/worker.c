#include "worker.h"

#include <ferrule/kit/error.h>
#include <string.h>

static bool await_calls(worker *self) {
    pthread_mutex_lock(&self->lock);
    while (self->calls == 0 && !self->stopping) {
        pthread_cond_wait(&self->changed, &self->lock);
    }
    bool has_calls = self->calls > 0;
    pthread_mutex_unlock(&self->lock);
    return has_calls;
}

static void *run(void *argument) {
    worker *self = argument;
    while (await_calls(self)) {
        self->work(self->context);
    }
    return NULL;
}

fr_status worker_start(worker *self, void (*work)(void *context), void *context, fr_error *error) {
    *self = (worker){.work = work,
                     .context = context,
                     .lock = PTHREAD_MUTEX_INITIALIZER,
                     .changed = PTHREAD_COND_INITIALIZER};
    int failure = pthread_create(&self->thread, NULL, run, self);
    if (failure) {
        return FR_FAIL(error, FR_OUT_OF_MEMORY, "cannot start a thread: %s", strerror(failure));
    }
    pthread_setname_np(self->thread, "ferrule-triton");
    self->running = true;
    return FR_OK;
}

void worker_add_call(worker *self) {
    self->calls++;
    pthread_cond_signal(&self->changed);
}

void worker_remove_call(worker *self) { self->calls--; }

void worker_stop(worker *self) {
    if (!self->running) {
        return;
    }
    pthread_mutex_lock(&self->lock);
    self->stopping = true;
    pthread_cond_signal(&self->changed);
    pthread_mutex_unlock(&self->lock);
    pthread_join(self->thread, NULL);
    pthread_cond_destroy(&self->changed);
    pthread_mutex_destroy(&self->lock);
}
