/* Running a plugin's layer, with its tasks shared among the threads. */
#include "device.h"

#include <stdatomic.h>

typedef struct call_job {
    const frk_call *call;
    frk_call_site site;
    atomic_int *status; /* of the first task to fail, which also writes the error */
    fr_error *error;
} call_job;

static void run_tasks(const void *context, cpu_share *share) {
    const call_job *job = context;
    frk_call_site site = job->site;
    do {
        for (site.task = (int32_t)share->first; site.task < (int32_t)share->end; site.task++) {
            fr_error cause;
            fr_status status = job->call->function(job->call->context, &site, &cause);
            if (status != FR_OK &&
                atomic_compare_exchange_strong(job->status, &(int){FR_OK}, status) && job->error) {
                *job->error = cause;
            }
        }
    } while (cpu_share_next(share));
}

fr_status cpu_call(const cpu_run *run, fr_error *error) {
    frk_device *device = run->device;
    const frk_call *call = &run->op->call;
    for (int32_t row = 0; row < run->row_count; row++) {
        device->row_list[row] = run->rows[row].position;
    }
    frk_call_site site = {run->step->slot, run->row_count, device->row_list};
    if (call->state.floats) {
        frk_list_runs(device->program, run->step, call->state.group, device->runs, device->targets);
        site.runs = device->runs;
        site.run_count = run->step->sequence_count;
        site.targets = device->targets;
    }
    if (call->cpu_tasks <= 1) {
        return call->function(call->context, &site, error);
    }
    atomic_int status = FR_OK;
    cpu_pool_run(device->pool, run_tasks, &(call_job){call, site, &status, error},
                 (size_t)call->cpu_tasks, 1);
    return status;
}
