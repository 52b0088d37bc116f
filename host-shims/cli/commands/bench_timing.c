#include "commands/bench_timing.h"

#include "clock.h"
#include "terminal.h"

#include <ferrule/kit/error.h>
#include <stdlib.h>

typedef struct runner {
    fr_engine *engine;
    const workload *work;
    int32_t *tokens;
    fr_request *requests;
    const fr_request **pointers;
    uint64_t *ids;
    unsigned short random[3];
    int64_t preemptions;
} runner;

static void prepare(runner *self, int32_t max_tokens) {
    static const fr_sampling greedy = {FR_SIZED(fr_sampling)};
    const workload *work = self->work;
    int32_t *token = self->tokens;
    for (int32_t i = 0; i < work->batch; i++) {
        self->requests[i] = (fr_request){
            FR_SIZED(fr_request),     .flags = FR_REQUEST_IGNORE_EOS | FR_REQUEST_NO_TEXT,
            .tokens = token,          .token_count = work->prompt_tokens,
            .max_tokens = max_tokens, .sampling = &greedy};
        self->pointers[i] = &self->requests[i];
        for (int32_t k = 0; k < work->prompt_tokens; k++) {
            *token++ = (int32_t)(nrand48(self->random) % work->vocabulary);
        }
    }
}

static fr_status await(runner *self, uint64_t id, int32_t max_tokens, fr_error *error) {
    fr_event *event = NULL;
    FR_TRY(fr_engine_poll(self->engine, id, FR_WAIT_FOREVER, &event, error));
    fr_status status = FR_OK;
    if (event->finish_reason == FR_FINISH_ERROR) {
        status = FR_FAIL(error, event->error->status, "%s", event->error->message);
    } else if (event->token_count != max_tokens) {
        status = FR_FAIL(error, FR_OUT_OF_MEMORY, "the cache was full after %d of %d output tokens",
                         event->token_count, max_tokens);
    }
    self->preemptions += event->preemptions;
    fr_event_free(event);
    return status;
}

static fr_status time_once(runner *self, int32_t max_tokens, double *seconds, fr_error *error) {
    prepare(self, max_tokens);
    double start = monotonic_seconds();
    FR_TRY(fr_engine_submit(self->engine, self->pointers, self->work->batch, self->ids, error));
    for (int32_t i = 0; i < self->work->batch; i++) {
        FR_TRY(await(self, self->ids[i], max_tokens, error));
    }
    *seconds = monotonic_seconds() - start;
    return FR_OK;
}

static int compare(const void *a, const void *b) {
    double first = *(const double *)a;
    double second = *(const double *)b;
    return (first > second) - (first < second);
}

static double median(double *values, size_t count) {
    qsort(values, count, sizeof *values, compare);
    return (values[(count - 1) / 2] + values[count / 2]) / 2;
}

/* The three lengths take turns, so that a drift in the machine's speed touches them alike. */
static fr_status time_repeats(runner *self, double *samples, timing *result, fr_error *error) {
    size_t repeats = (size_t)self->work->repeats;
    double *prefills = samples;
    double *shorts = prefills + repeats;
    double *longs = shorts + repeats;
    FR_TRY(time_once(self, SHORT_GENERATION, shorts, error));
    for (size_t i = 0; i < repeats; i++) {
        FR_TRY(time_once(self, 1, &prefills[i], error));
        FR_TRY(time_once(self, SHORT_GENERATION, &shorts[i], error));
        FR_TRY(time_once(self, SHORT_GENERATION + self->work->output_tokens, &longs[i], error));
    }
    *result = (timing){.prefill_seconds = median(prefills, repeats),
                       .decode_seconds = median(longs, repeats) - median(shorts, repeats),
                       .preemptions = self->preemptions};
    return FR_OK;
}

fr_status time_workload(fr_engine *engine, const workload *work, timing *result, fr_error *error) {
    size_t batch = (size_t)work->batch;
    runner self = {
        .engine = engine,
        .work = work,
        .tokens = allocated(calloc(batch * (size_t)work->prompt_tokens, sizeof(int32_t))),
        .requests = allocated(calloc(batch, sizeof(fr_request))),
        .pointers = allocated(calloc(batch, sizeof(fr_request *))),
        .ids = allocated(calloc(batch, sizeof(uint64_t))),
    };
    double *samples = allocated(calloc(3 * (size_t)work->repeats, sizeof *samples));
    fr_status status = time_repeats(&self, samples, result, error);
    free(samples);
    free(self.tokens);
    free(self.requests);
    free(self.pointers);
    free(self.ids);
    return status;
}
