#include "validate/checks.h"

#include <string.h>

const check checks[] = {
    {"exports", NEEDS_NOTHING, check_exports, check_exports},
    {"batching", NEEDS_MODEL, check_batching, check_whole_batching},
    {"prefix", NEEDS_MODEL, check_prefix},
    {"leftovers", NEEDS_MODEL, check_leftovers, check_whole_leftovers},
    {"rollback", NEEDS_MODEL, check_rollback},
    {"drafts", NEEDS_MODEL, check_drafts},
    {"sleep", NEEDS_MODEL, check_sleep, check_sleep},
    {"padding", NEEDS_GRAPHS, check_padding},
    {"graphs", NEEDS_GRAPHS, check_graphs},
    {"devices", NEEDS_CUDA, check_devices, check_devices},
    {0},
};

static fr_status meet_need(check_need need, const survey *found, fr_error *reason) {
    if (need >= NEEDS_MODEL && !found->opens) {
        return FR_FAIL(reason, CHECK_SKIPPED, "the model does not open with this plugin");
    }
    if (need >= NEEDS_MODEL && found->context < RIG_SHORT_LENGTH) {
        return FR_FAIL(reason, CHECK_SKIPPED, "it needs a context of %d tokens, not %d",
                       RIG_SHORT_LENGTH, found->context);
    }
    if (need >= NEEDS_GRAPHS && strcmp(found->graph_capture, "never") == 0) {
        return FR_FAIL(reason, CHECK_SKIPPED,
                       "it needs CUDA graphs, but the model's graph_capture is \"never\"");
    }
    if (need >= NEEDS_CUDA && strcmp(found->device_kind, "cuda") != 0) {
        return FR_FAIL(reason, CHECK_SKIPPED, "it needs CUDA, but %s", found->why_no_cuda);
    }
    return FR_OK;
}

typedef struct check_job {
    const check *which;
    const subject *tested;
} check_job;

static fr_status check_in_child(const void *context, outcome *out) {
    const check_job *job = context;
    rig host = {.tested = job->tested, .out = out};
    fr_status status = job->which->need >= NEEDS_MODEL ? rig_open(&host) : FR_OK;
    if (status == FR_OK) {
        check_function *run = host.whole_sequences ? job->which->run_whole : job->which->run;
        status = run ? run(&host) : CHECK_SKIP(&host, "the model takes each sequence whole");
    }
    rig_end(&host);
    return status;
}

fr_status check_run(const check *which, const subject *tested, double time_limit, outcome *out,
                    fr_error *error) {
    memset(out, 0, sizeof *out);
    if (meet_need(which->need, &tested->found, &out->result) != FR_OK) {
        return FR_OK;
    }
    return run_isolated(check_in_child, &(check_job){which, tested}, time_limit, out, error);
}
