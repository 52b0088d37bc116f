#include "commands/bench_timing.h"

#include "clock.h"
#include "session.h"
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
    unsigned short seed; /* of the prompts */
    int64_t preemptions;
    int64_t cache_bytes;
} runner;

static void prepare(runner *self, int32_t max_tokens) {
    static const fr_sampling greedy = {FR_SIZED(fr_sampling)};
    const workload *work = self->work;
    int64_t vocabulary = tree_integer(work->model, "vocabulary");
    unsigned short random[3] = {0, self->seed, 0};
    int32_t *token = self->tokens;
    for (int32_t i = 0; i < work->batch; i++) {
        self->requests[i] = (fr_request){
            FR_SIZED(fr_request),     .flags = FR_REQUEST_IGNORE_EOS | FR_REQUEST_NO_TEXT,
            .tokens = token,          .token_count = work->prompt_tokens,
            .max_tokens = max_tokens, .sampling = &greedy};
        self->pointers[i] = &self->requests[i];
        for (int32_t k = 0; k < work->prompt_tokens; k++) {
            *token++ = allowed_token(work->model, (int32_t)(nrand48(random) % vocabulary));
        }
    }
}

static fr_status look_at_cache(runner *self, fr_error *error) {
    json_object *statistics = NULL;
    FR_TRY(engine_statistics(self->engine, &statistics, error));
    int64_t used = tree_integer(statistics, "cache_bytes_used");
    self->cache_bytes = used > self->cache_bytes ? used : self->cache_bytes;
    json_object_put(statistics);
    return FR_OK;
}

/* Only a request that streams has events before its last. At its first token, the windows still
 * hold the prompt's last chunk. */
static fr_status await(runner *self, uint64_t id, int32_t max_tokens, fr_error *error) {
    fr_status status = FR_OK;
    int32_t tokens = 0;
    for (bool finished = false; !finished && status == FR_OK;) {
        fr_event *event = NULL;
        FR_TRY(fr_engine_poll(self->engine, id, FR_WAIT_FOREVER, &event, error));
        tokens += event->token_count;
        finished = event->finish_reason != FR_UNFINISHED;
        if (event->finish_reason == FR_FINISH_ERROR) {
            status = FR_FAIL(error, event->error->status, "%s", event->error->message);
        } else if (!finished) {
            status = tokens > 1 ? look_at_cache(self, error) : FR_OK;
        } else if (tokens != max_tokens) {
            status = FR_FAIL(error, FR_OUT_OF_MEMORY,
                             "the cache was full after %d of %d output tokens", tokens, max_tokens);
        }
        self->preemptions += finished ? event->preemptions : 0;
        fr_event_free(event);
    }
    return status;
}

/* It also watches the cache, which would disturb a timed run. All are decoding once the last is. */
static fr_status warm_up(runner *self, fr_error *error) {
    int32_t batch = self->work->batch;
    int32_t max_tokens = SHORT_GENERATION + self->work->output_tokens;
    prepare(self, max_tokens);
    self->requests[batch - 1].flags |= FR_REQUEST_STREAM;
    FR_TRY(fr_engine_submit(self->engine, self->pointers, batch, self->ids, error));
    for (int32_t i = batch - 1; i >= 0; i--) {
        FR_TRY(await(self, self->ids[i], max_tokens, error));
    }
    return FR_OK;
}

static fr_status time_once(runner *self, int32_t max_tokens, double *seconds, fr_error *error) {
    prepare(self, max_tokens);
    FR_TRY(fr_engine_reset_prefix_cache(self->engine, error));
    double start = monotonic_seconds();
    FR_TRY(fr_engine_submit(self->engine, self->pointers, self->work->batch, self->ids, error));
    for (int32_t i = 0; i < self->work->batch; i++) {
        FR_TRY(await(self, self->ids[i], max_tokens, error));
    }
    *seconds = monotonic_seconds() - start;
    return FR_OK;
}

typedef struct totals {
    int64_t steps;
    int64_t drafts;
    int64_t states;
} totals;

/* Also adds the engine's acceptance so far to by_position, times the sign. */
static fr_status read_totals(runner *self, totals *now, acceptance *by_position, int sign,
                             fr_error *error) {
    json_object *statistics = NULL;
    FR_TRY(engine_statistics(self->engine, &statistics, error));
    acceptance so_far = {0};
    acceptance_add(&so_far, statistics, 1);
    acceptance_add(by_position, statistics, sign);
    *now = (totals){.steps = tree_integer(statistics, "steps"),
                    .states = tree_integer(statistics, "states_total")};
    for (size_t i = 0; i < so_far.positions; i++) {
        now->drafts += so_far.verified[i];
    }
    json_object_put(statistics);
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

/* The three lengths take turns, so that a drift in the machine's speed touches them alike. They
 * share their prompts, so that the long generation starts with the short one's rounds. Both end
 * with rounds that draft fewer, which cancel too. */
static fr_status time_repeats(runner *self, double *samples, timing *result, fr_error *error) {
    size_t repeats = (size_t)self->work->repeats;
    double *prefills = samples;
    double *shorts = prefills + repeats;
    double *longs = shorts + repeats;
    double *each_round = longs + repeats;
    *result = (timing){0};
    FR_TRY(warm_up(self, error));
    for (size_t i = 0; i < repeats; i++) {
        totals start;
        totals middle;
        totals end;
        self->seed++;
        FR_TRY(time_once(self, 1, &prefills[i], error));
        FR_TRY(read_totals(self, &start, &result->by_position, 0, error));
        FR_TRY(time_once(self, SHORT_GENERATION, &shorts[i], error));
        FR_TRY(read_totals(self, &middle, &result->by_position, -1, error));
        FR_TRY(time_once(self, SHORT_GENERATION + self->work->output_tokens, &longs[i], error));
        FR_TRY(read_totals(self, &end, &result->by_position, 1, error));
        double rounds = (double)((end.steps - middle.steps) - (middle.steps - start.steps));
        double drafts = (double)((end.drafts - middle.drafts) - (middle.drafts - start.drafts));
        each_round[i] = rounds > 0 ? (longs[i] - shorts[i]) / rounds : 0;
        result->rounds += rounds / (double)repeats;
        result->drafts += drafts / (double)repeats;
        result->lacks_states = end.states > 0 && end.states < self->work->batch;
    }
    result->prefill_seconds = median(prefills, repeats);
    result->decode_seconds = median(longs, repeats) - median(shorts, repeats);
    result->round_seconds = median(each_round, repeats);
    result->preemptions = self->preemptions;
    result->cache_bytes = self->cache_bytes;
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
    double *samples = allocated(calloc(4 * (size_t)work->repeats, sizeof *samples));
    fr_status status = time_repeats(&self, samples, result, error);
    free(samples);
    free(self.tokens);
    free(self.requests);
    free(self.pointers);
    free(self.ids);
    return status;
}
