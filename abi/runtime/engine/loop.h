/* The engine's state, and the thread that runs its steps.
 *
 * One lock guards the scheduler, the mailbox and the requests. The thread lets go of it for every
 * call that runs or awaits the model. Those calls read only the batch, the block tables and the
 * requests' tokens and settings, none of which a host's thread writes. It does write a bitmask, but
 * only while no step can sample for that request. */
#ifndef FERRULE_ENGINE_LOOP_H
#define FERRULE_ENGINE_LOOP_H

#include "engine/mailbox.h"
#include "engine/scheduler.h"

#include <pthread.h>
#include <sys/types.h>

struct fr_engine {
    fr_model *model;
    engine_settings settings;
    pid_t process;
    pthread_t thread;
    engine_batch batches[2];

    pthread_mutex_t lock;
    pthread_cond_t work; /* for the engine's thread */
    pthread_cond_t news; /* for the host's threads */
    engine_scheduler scheduler;
    engine_mailbox mailbox;
    const engine_request *copying_logits; /* whose buffer is being written, outside the lock */
    int32_t pollers;
    int32_t borrowers;
    bool changing; /* the model, for host/lifecycle.h; no request is taken meanwhile */
    bool parked;   /* the thread is between two steps, and waits for work */
    bool stopping;
};

fr_status engine_loop_start(fr_engine *engine, fr_error *error);

/* Joins the thread, once every poll has returned. */
void engine_loop_stop(fr_engine *engine);

/* Takes the lock, at a time when the caller can be the model's owner. */
void engine_borrow_model(fr_engine *engine);
void engine_return_model(fr_engine *engine);

/* With the lock held, waits out any change of the model. FR_WRONG_STATE if it then cannot run. */
fr_status engine_await_runnable(fr_engine *engine, fr_error *error);

/* With the lock held, follows up a change to the reply of a request that had not finished. True if
 * there is news to announce. */
bool engine_settle(fr_engine *engine, engine_request *request);

#endif
