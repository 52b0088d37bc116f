/* A job ends when its tasks are done, not when every thread has arrived. So a thread that is asleep
 * or has lost its core delays nobody, unless it holds a task. */
#include "pool.h"

#include <ferrule/kit/error.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdalign.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
    SEPARATION = 128, /* processors fetch cache lines in pairs */
    SPINS = 1024,     /* some tens of microseconds: the gap between two operations */
    YIELDS = 512,     /* some hundreds: the gap between two steps */
    MAX_ROUNDS = 7,
};

/* A number that threads can wait to see above zero. */
typedef struct counter {
    alignas(SEPARATION) atomic_int value;
    atomic_int sleepers;
    pthread_mutex_t mutex;
    pthread_cond_t raised;
} counter;

/* Written only between jobs, and read only by a worker that holds a task. */
typedef struct schedule {
    cpu_job *job; /* NULL stops the worker */
    const void *context;
    size_t items;
    int32_t tasks;
    int32_t rounds; /* 0 makes the tasks equal */
} schedule;

typedef struct worker {
    cpu_pool *pool;
    pthread_t thread;
} worker;

struct cpu_pool {
    counter unclaimed;
    counter finished; /* counts up to 1 */
    alignas(SEPARATION) schedule current;
    int32_t threads; /* those started, and the caller */
    pid_t process;
    worker workers[];
};

static void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb");
#endif
}

static bool is_raised(counter *awaited) { return atomic_load(&awaited->value) > 0; }

/* May return early. A worker that wakes too late for one job then spins for the next. */
static void await(counter *awaited) {
    for (int attempt = 0; attempt < SPINS + YIELDS; attempt++) {
        if (is_raised(awaited)) {
            return;
        }
        if (attempt < SPINS) {
            relax();
        } else {
            sched_yield();
        }
    }
    pthread_mutex_lock(&awaited->mutex);
    atomic_fetch_add(&awaited->sleepers, 1);
    if (!is_raised(awaited)) {
        pthread_cond_wait(&awaited->raised, &awaited->mutex);
    }
    atomic_fetch_sub(&awaited->sleepers, 1);
    pthread_mutex_unlock(&awaited->mutex);
}

static void wake(counter *raised) {
    if (atomic_load(&raised->sleepers) > 0) {
        pthread_mutex_lock(&raised->mutex);
        pthread_cond_broadcast(&raised->raised);
        pthread_mutex_unlock(&raised->mutex);
    }
}

/* A round has one task for each thread. It takes half of what is left, and the last takes all. */
static size_t first_item(const cpu_pool *pool, int32_t task) {
    const schedule *current = &pool->current;
    if (current->rounds == 0 || task == current->tasks) {
        return current->items * (size_t)task / (size_t)current->tasks;
    }
    int32_t round = task / pool->threads;
    size_t left = current->items >> round;
    size_t taken = round + 1 == current->rounds ? left : left - left / 2;
    return current->items - left + taken * (size_t)(task % pool->threads) / (size_t)pool->threads;
}

bool cpu_share_next(cpu_share *share) {
    cpu_pool *pool = share->pool;
    if (!pool || !is_raised(&pool->unclaimed)) {
        return false;
    }
    int32_t unclaimed = atomic_fetch_sub(&pool->unclaimed.value, 1);
    if (unclaimed <= 0) {
        return false;
    }
    int32_t task = pool->current.tasks - unclaimed;
    share->first = first_item(pool, task);
    share->end = first_item(pool, task + 1);
    share->tasks_claimed++;
    return true;
}

/* False if the worker is to stop. */
static bool take_part(cpu_pool *pool, int32_t index) {
    cpu_share share = {.worker = index, .pool = pool};
    if (!cpu_share_next(&share)) {
        return true;
    }
    if (!pool->current.job) {
        return false;
    }
    pool->current.job(pool->current.context, &share);
    if (atomic_fetch_add(&pool->finished.value, share.tasks_claimed) + share.tasks_claimed > 0) {
        wake(&pool->finished);
    }
    return true;
}

static void *work(void *argument) {
    worker *self = argument;
    cpu_pool *pool = self->pool;
    cpu_use_default_arithmetic();
    do {
        await(&pool->unclaimed);
    } while (take_part(pool, (int32_t)(self - pool->workers)));
    return NULL;
}

static void run(cpu_pool *pool, schedule next) {
    if (next.items == 0) {
        return;
    }
    if (next.tasks <= 1 || pool->threads == 1) {
        next.job(next.context, &(cpu_share){.end = next.items});
        return;
    }
    pool->current = next;
    atomic_store(&pool->finished.value, 1 - next.tasks);
    atomic_store(&pool->unclaimed.value, next.tasks);
    wake(&pool->unclaimed);
    take_part(pool, 0);
    while (!is_raised(&pool->finished)) {
        await(&pool->finished);
    }
}

void cpu_pool_run(cpu_pool *pool, cpu_job *job, const void *context, size_t items, size_t grain) {
    size_t grains = items / grain;
    int32_t rounds = 0;
    while (rounds < MAX_ROUNDS && grains >> rounds >= (size_t)pool->threads) {
        rounds++;
    }
    int32_t tasks = rounds > 0 ? rounds * pool->threads : (int32_t)grains;
    run(pool, (schedule){job, context, items, tasks, rounds});
}

void cpu_pool_run_each(cpu_pool *pool, cpu_job *job, const void *context, size_t items) {
    run(pool, (schedule){job, context, items, items < INT32_MAX ? (int32_t)items : INT32_MAX, 0});
}

/* Threads inherit the signal mask, and the host's handlers must not run on ours. */
static int start_workers(cpu_pool *pool, int32_t threads) {
    sigset_t blocked;
    sigset_t previous;
    sigfillset(&blocked);
    pthread_sigmask(SIG_SETMASK, &blocked, &previous);
    int code = 0;
    while (pool->threads < threads && code == 0) {
        worker *next = &pool->workers[pool->threads];
        next->pool = pool;
        code = pthread_create(&next->thread, NULL, work, next);
        if (code == 0) {
            pthread_setname_np(next->thread, "ferrule-cpu");
            pool->threads++;
        }
    }
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
    return code;
}

fr_status cpu_pool_create(int32_t threads, cpu_pool **created, fr_error *error) {
    void *memory;
    size_t bytes = sizeof(cpu_pool) + (size_t)threads * sizeof(worker);
    if (posix_memalign(&memory, alignof(cpu_pool), bytes) != 0) {
        return FR_FAIL_MEMORY(error);
    }
    cpu_pool *pool = memory;
    *pool = (cpu_pool){
        .unclaimed = {.mutex = PTHREAD_MUTEX_INITIALIZER, .raised = PTHREAD_COND_INITIALIZER},
        .finished = {.mutex = PTHREAD_MUTEX_INITIALIZER, .raised = PTHREAD_COND_INITIALIZER},
        .threads = 1,
        .process = getpid(),
    };
    int code = start_workers(pool, threads);
    if (code != 0) {
        cpu_pool_destroy(pool);
        char reason[128];
        return FR_FAIL(error, FR_OUT_OF_MEMORY, "cannot start %d threads: %s", threads,
                       strerror_r(code, reason, sizeof reason));
    }
    *created = pool;
    return FR_OK;
}

void cpu_pool_destroy(cpu_pool *pool) {
    /* A forked child has none of the threads, and its copy of a mutex may be held. */
    if (pool->process == getpid()) {
        /* Each worker takes one of these tasks, which tells it to stop. */
        pool->current = (schedule){.tasks = pool->threads};
        atomic_store(&pool->unclaimed.value, pool->threads);
        wake(&pool->unclaimed);
        for (int32_t index = 1; index < pool->threads; index++) {
            pthread_join(pool->workers[index].thread, NULL);
        }
    }
    free(pool);
}
