/* A thread that answers an instance's calls, so that Triton's own is free to bring the next. */
#ifndef FERRULE_TRITON_WORKER_H
#define FERRULE_TRITON_WORKER_H

#include <ferrule/base.h>
#include <pthread.h>
#include <stdbool.h>

typedef struct worker {
    void (*work)(
        void *context); /* is run again and again while there are calls, without the lock */
    void *context;
    pthread_t thread;
    pthread_mutex_t lock; /* also for the owner's list of calls */
    pthread_cond_t changed;
    size_t calls;
    bool running;
    bool stopping;
} worker;

fr_status worker_start(worker *self, void (*work)(void *context), void *context, fr_error *error);

/* With the lock held. */
void worker_add_call(worker *self);
void worker_remove_call(worker *self);

/* Returns once every call is answered. Does nothing to a worker of zeroes. */
void worker_stop(worker *self);

#endif
