/* Running requests through an engine, for its tests. Options are JSON members, and may be "". */
#ifndef FERRULE_TESTS_ENGINE_RIG_H
#define FERRULE_TESTS_ENGINE_RIG_H

#include "tiny_model.h"
#include "unit.h"

enum { RIG_MAX_TOKENS = 256, RIG_MAX_TOP = 3, RIG_MAX_REQUESTS = 16, RIG_PATIENCE_MS = 60000 };

typedef struct scored_token {
    int32_t token;
    float logprob;
    int32_t rank;
    int32_t top_tokens[RIG_MAX_TOP];
    float top_logprobs[RIG_MAX_TOP];
} scored_token;

/* All the events of one request, joined. */
typedef struct outcome {
    int32_t tokens[RIG_MAX_TOKENS];
    scored_token scores[RIG_MAX_TOKENS];
    scored_token prompt_scores[RIG_MAX_TOKENS];
    char text[16 * RIG_MAX_TOKENS];
    size_t text_size;
    int32_t token_count;
    int32_t score_count;
    int32_t prompt_score_count;
    int32_t finish_reason;
    int32_t prompt_tokens;
    int32_t cached_tokens;
    int32_t preemptions;
    int32_t events;
    fr_error error;
} outcome;

/* Runs a test twice, with *state set to the engine option for each way. */
#define WITH_AND_WITHOUT_OVERLAP(test)                                                             \
    {#test, test, NULL, NULL, "\"overlap\": false"}, {                                             \
#test " (overlap)", test, NULL, NULL, "\"overlap\": true"                                  \
    }

fr_status rig_try_start(fr_model *model, const char *options, fr_engine **engine,
                        fr_error *error_out);
/* Takes two sets of options. The cache is small unless they say otherwise. */
fr_engine *rig_start_engine(fr_model *model, const char *options, const char *more_options);
/* Checks that no request is left and every block is back, then destroys the engine. */
void rig_stop(fr_engine *engine);

int64_t rig_statistic(fr_engine *engine, const char *key);
int64_t rig_model_statistic(const fr_model *model, const char *key);

/* RIG_MAX_TOKENS fixed ids for each of RIG_MAX_REQUESTS numbers, no two starting alike. */
const int32_t *rig_prompt(int number);

/* A greedy request for ids alone. */
fr_request rig_request(const int32_t *prompt, int32_t length, int32_t max_tokens);

void rig_submit(fr_engine *engine, const fr_request *requests, int32_t count, uint64_t *ids);
void rig_add_event(outcome *result, const fr_event *event);
/* Polls one event into the outcome. */
void rig_poll(fr_engine *engine, uint64_t id, outcome *result);
/* Polls a request that has had no event polled until its last. */
outcome rig_collect(fr_engine *engine, uint64_t id);
outcome rig_run(fr_engine *engine, fr_request request);

/* Compares tokens, text, log-probabilities and the reason for finishing. */
void assert_same_outcome(const outcome *actual, const outcome *expected);

#endif
