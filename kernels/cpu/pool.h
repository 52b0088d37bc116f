/* Threads that share out the items of one job at a time. The caller is worker 0. */
#ifndef FERRULE_CPU_POOL_H
#define FERRULE_CPU_POOL_H

#include <fenv.h>
#include <ferrule/base.h>
#include <stdbool.h>

typedef struct cpu_pool cpu_pool;

/* One worker's part in a job. */
typedef struct cpu_share {
    int32_t worker;
    size_t first; /* the items to process now */
    size_t end;
    cpu_pool *pool; /* NULL if the job is too small to share */
    int32_t tasks_claimed;
} cpu_share;

/* Starts with items in the share: do { ... } while (cpu_share_next(share)); */
typedef void cpu_job(const void *context, cpu_share *share);

/* Claims more items. False once there are none. */
bool cpu_share_next(cpu_share *share);

fr_status cpu_pool_create(int32_t threads, cpu_pool **created, fr_error *error);
void cpu_pool_destroy(cpu_pool *pool);

/* For items of equal cost: hands out long runs, then ever shorter ones, down to about `grain`
 * items. Returns when all are done. */
void cpu_pool_run(cpu_pool *pool, cpu_job *job, const void *context, size_t items, size_t grain);

/* For items of unequal cost: hands them out one by one, in order. */
void cpu_pool_run_each(cpu_pool *pool, cpu_job *job, const void *context, size_t items);

/* Every worker must round alike, whatever mode the host has put its thread in. Returns that mode,
 * for fesetenv. */
static inline fenv_t cpu_use_default_arithmetic(void) {
    fenv_t previous;
    fegetenv(&previous);
    fesetenv(FE_DFL_ENV);
    return previous;
}

#endif
