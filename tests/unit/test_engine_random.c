/* Seeded random calls on a crowded engine. A model of its state says what each call returns, and an
 * engine that runs one request at a time, with no prefix cache, says what each request gives. A
 * second thread makes requests of its own meanwhile. FERRULE_TEST_SEEDS raises the number of seeds.
 */
#include "engine_rig.h"
#include "step/model.h"
#include "tiny_adapter.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { CALLS = 600, JOBS = 8, VERSIONS = 2, CONTENTS = 2, NAMES = 2, BURST = 4, MOST_LIVE = 12 };
enum { MOST_WEIGHTS = 64, POOL_FLOATS = 1 << 15 };

static const char *const adapter_names[NAMES] = {"a", "b"};

typedef struct setting {
    const char *config;
    const char *adapted_module;
    const char *model_options;
    const char *engine_options;
} setting;

typedef struct live_request {
    uint64_t id;
    const outcome *expected;
    outcome seen;
    int name; /* of its adapter, or -1 */
    bool may_be_cancelled;
    bool has_ended; /* whether or not its last event has been polled */
} live_request;

typedef struct world {
    unsigned seed;
    fr_model *model;
    fr_engine *engine;
    tiny_adapter folders[CONTENTS];
    fr_request jobs[JOBS];
    fr_sampling samplings[JOBS];
    outcome expected[VERSIONS][1 + CONTENTS][JOBS];

    /* What the engine's state should be. */
    int version;
    int contents[NAMES]; /* 0 if that name is not loaded */
    uint32_t asleep;
    bool lacks_weights;
    live_request live[MOST_LIVE];
    int live_count;

    atomic_bool is_over;
    int completed, cancelled, refused;
} world;

static int draw(world *w, int count) { return rand_r(&w->seed) % count; }

/* Each weight is a stretch of one pool of random numbers. */
static fr_status write_weights(const fr_model *model, fr_engine *engine, int version,
                               int32_t unfinished) {
    static float pool[POOL_FLOATS];
    unsigned seed = 1;
    for (int i = 0; i < POOL_FLOATS; i++) {
        pool[i] = (float)(rand_r(&seed) % 129 - 64) / 256;
    }
    int64_t shapes[MOST_WEIGHTS][2];
    fr_tensor tensors[MOST_WEIGHTS];
    const fr_tensor *list[MOST_WEIGHTS];
    int32_t count = 0;
    for (size_t i = 0; i < model->table.tensors.count; i++) {
        const tensor *each = &model->table.tensors.items[i];
        if (each->kind == TENSOR_WEIGHT) {
            size_t start = 100 * (size_t)count + (size_t)version;
            assert_true(count < MOST_WEIGHTS && start + tensor_elements(each) <= POOL_FLOATS);
            shapes[count][each->transposed] = each->rows ? each->rows : 1;
            shapes[count][!each->transposed] = each->columns;
            tensors[count] =
                (fr_tensor){FR_SIZED(fr_tensor), 2, each->name, "F32", pool + start, shapes[count]};
            list[count] = &tensors[count];
            count++;
        }
    }
    return fr_engine_update_weights(engine, list, count, unfinished, NULL);
}

/* Any BURST of them outgrow the cache, and they share two prompts. */
static void make_jobs(world *w) {
    static const int32_t stops[] = {3, 30, 60};
    for (int i = 0; i < JOBS; i++) {
        w->samplings[i] = (fr_sampling){FR_SIZED(fr_sampling), .temperature = (float)(i % 3 > 0),
                                        .seed = (uint64_t)i, .presence_penalty = (float)(i % 2)};
        fr_request *job = &w->jobs[i];
        *job = rig_request(rig_prompt(i % 2), 1 + draw(w, 22), 12 + draw(w, 8));
        job->flags |= FR_REQUEST_LOGPROBS | (i % 4 ? FR_REQUEST_STREAM : 0) |
                      (i == 5 ? FR_REQUEST_PROMPT_LOGPROBS : 0);
        job->sampling = &w->samplings[i];
        job->stop_tokens = stops;
        job->stop_token_count = i % 4;
    }
}

static void find_expected(world *w, const setting *how) {
    fr_model *model = tiny_model_open(how->config, "\"threads\": 1, \"max_context\": 64");
    fr_engine *engine = rig_start_engine(model, "\"overlap\": false", "\"prefix_cache\": false");
    for (int version = 0; version < VERSIONS; version++) {
        assert_int_equal(write_weights(model, engine, version, FR_WAIT_FOR_REQUESTS), FR_OK);
        for (int content = 0; content <= CONTENTS; content++) {
            if (content) {
                assert_ok(
                    fr_engine_load_adapter(engine, "a", w->folders[content - 1].folder, &error));
            }
            for (int i = 0; i < JOBS; i++) {
                fr_request job = w->jobs[i];
                job.adapter = content ? "a" : NULL;
                w->expected[version][content][i] = rig_run(engine, job);
            }
        }
    }
    rig_stop(engine);
    fr_model_close(model);
    /* Otherwise stale weights, or the wrong adapter, would pass. */
    const outcome *others[] = {w->expected[1][0], w->expected[0][1], w->expected[0][2]};
    for (size_t i = 0; i < COUNT_OF(others); i++) {
        assert_int_equal(others[i]->error.status, FR_OK);
        assert_memory_not_equal(others[i]->scores, w->expected[0][i > 1]->scores,
                                sizeof others[i]->scores);
    }
}

static bool is_start_of(const outcome *part, const outcome *whole) {
    return part->token_count <= whole->token_count &&
           !memcmp(part->scores, whole->scores, (size_t)part->token_count * sizeof(scored_token));
}

static void submit(world *w) {
    int count = draw(w, 2) ? BURST : 1;
    if (w->live_count + count > MOST_LIVE) {
        return;
    }
    fr_request jobs[BURST];
    const fr_request *list[BURST];
    uint64_t ids[BURST];
    live_request *added = w->live + w->live_count;
    fr_status expected = FR_OK;
    for (int i = 0; i < count; i++) {
        int job = draw(w, JOBS);
        int name = draw(w, NAMES + 1) - 1;
        name = name >= 0 && !w->contents[name] && draw(w, 8) ? -1 : name;
        int content = name < 0 ? 0 : w->contents[name];
        jobs[i] = w->jobs[job];
        jobs[i].adapter = name < 0 ? NULL : adapter_names[name];
        list[i] = &jobs[i];
        added[i] = (live_request){.expected = &w->expected[w->version][content][job], .name = name};
        expected = name >= 0 && !content ? FR_NOT_FOUND : expected;
    }
    expected = w->asleep || w->lacks_weights ? FR_WRONG_STATE : expected;
    assert_int_equal(fr_engine_submit(w->engine, list, count, ids, NULL), expected);
    w->refused += expected != FR_OK;
    for (int i = 0; expected == FR_OK && i < count; i++) {
        w->live[w->live_count++].id = ids[i];
    }
}

/* Takes one event, and forgets the request if that is its last. */
static void poll_request(world *w, live_request *request) {
    fr_event *event = NULL;
    assert_ok(fr_engine_poll(w->engine, request->id, request->has_ended ? 0 : RIG_PATIENCE_MS,
                             &event, &error));
    rig_add_event(&request->seen, event);
    fr_event_free(event);
    assert_true(is_start_of(&request->seen, request->expected));
    if (request->seen.finish_reason == FR_UNFINISHED) {
        assert_false(request->has_ended);
        return;
    }
    if (request->seen.finish_reason == FR_FINISH_CANCELLED) {
        assert_true(request->may_be_cancelled);
        w->cancelled++;
    } else {
        assert_same_outcome(&request->seen, request->expected);
        w->completed++;
    }
    assert_int_equal(fr_engine_cancel(w->engine, request->id, NULL), FR_NOT_FOUND);
    *request = w->live[--w->live_count];
}

static void poll_one(world *w) {
    if (w->live_count > 0) {
        poll_request(w, &w->live[draw(w, w->live_count)]);
    }
}

static void poll_all(world *w) {
    while (w->live_count > 0) {
        poll_one(w);
    }
}

static void cancel(world *w) {
    if (w->live_count > 0) {
        live_request *request = &w->live[draw(w, w->live_count)];
        assert_ok(fr_engine_cancel(w->engine, request->id, &error));
        request->may_be_cancelled |= !request->has_ended;
        request->has_ended = true;
    }
}

static void end_requests(world *w, int32_t unfinished) {
    for (int i = 0; i < w->live_count; i++) {
        w->live[i].may_be_cancelled |= !w->live[i].has_ended && unfinished == FR_ABORT_REQUESTS;
        w->live[i].has_ended = true;
    }
}

static void fall_asleep(world *w) {
    int32_t level = 1 + draw(w, 2);
    int32_t unfinished = draw(w, 2);
    assert_ok(fr_engine_sleep(w->engine, level, unfinished, &error));
    end_requests(w, unfinished);
    w->asleep = FR_WAKE_ALL;
    w->lacks_weights |= level == 2;
}

static void wake(world *w) {
    uint32_t tags = draw(w, 2) ? FR_WAKE_ALL : 1U << draw(w, 2);
    assert_ok(fr_engine_wake(w->engine, tags, &error));
    w->asleep &= ~tags;
}

static void update(world *w) {
    int version = draw(w, VERSIONS);
    int32_t unfinished = draw(w, 2);
    fr_status expected = w->asleep & FR_WAKE_WEIGHTS ? FR_WRONG_STATE : FR_OK;
    assert_int_equal(write_weights(w->model, w->engine, version, unfinished), expected);
    if (expected == FR_OK) {
        end_requests(w, unfinished);
        w->version = version;
        w->lacks_weights = false;
    }
}

static void change_adapter(world *w) {
    int name = draw(w, NAMES);
    int content = draw(w, 4) ? 1 + draw(w, CONTENTS) : 0;
    fr_status status = content ? fr_engine_load_adapter(w->engine, adapter_names[name],
                                                        w->folders[content - 1].folder, NULL)
                               : fr_engine_unload_adapter(w->engine, adapter_names[name], NULL);
    bool may_be_used = false;
    for (int i = 0; i < w->live_count; i++) {
        may_be_used |= w->live[i].name == name && !w->live[i].has_ended;
        w->live[i].has_ended |= w->live[i].name == name && status == FR_OK;
    }
    if (status != FR_BUSY || !may_be_used) {
        assert_int_equal(status, content || w->contents[name] ? FR_OK : FR_NOT_FOUND);
        w->contents[name] = content;
    }
}

static void reset_prefixes(world *w) { assert_ok(fr_engine_reset_prefix_cache(w->engine, &error)); }

static void make_a_call(world *w) {
    static void (*const calls[])(world *) = {
        submit,   submit,   submit,   submit,         poll_one,       poll_one,      poll_one,
        poll_one, poll_one, poll_one, poll_all,       cancel,         cancel,        fall_asleep,
        wake,     update,   update,   change_adapter, change_adapter, reset_prefixes};
    if (w->asleep && draw(w, 2)) {
        wake(w);
    } else if (w->lacks_weights && draw(w, 2)) {
        update(w);
    } else {
        calls[draw(w, COUNT_OF(calls))](w);
    }
    assert_int_equal(rig_model_statistic(w->model, "missing_weights") > 0, w->lacks_weights);
}

/* It cannot know the version of the weights, but each of its requests must see only one. */
static void *make_other_requests(void *argument) {
    world *w = argument;
    for (int job = 0; !w->is_over; job = (job + 1) % JOBS) {
        uint64_t id;
        const fr_request *request = &w->jobs[job];
        fr_status status = fr_engine_submit(w->engine, &request, 1, &id, NULL);
        assert_in_range(rig_statistic(w->engine, "running"), 0, BURST);
        assert_true(rig_model_statistic(w->model, "steps") >= 0);
        if (status != FR_OK) {
            assert_int_equal(status, FR_WRONG_STATE);
            usleep(1000);
            continue;
        }
        outcome seen = rig_collect(w->engine, id);
        const outcome *expected = &w->expected[is_start_of(&seen, &w->expected[1][0][job])][0][job];
        assert_true(is_start_of(&seen, expected));
        if (seen.finish_reason != FR_FINISH_CANCELLED) {
            assert_same_outcome(&seen, expected);
        }
    }
    return NULL;
}

static void run_seed(const setting *how, unsigned seed) {
    static world w;
    w = (world){.seed = seed};
    for (int i = 0; i < CONTENTS; i++) {
        w.folders[i] = tiny_adapter_write(how->adapted_module, i);
    }
    make_jobs(&w);
    find_expected(&w, how);
    char options[256];
    (void)snprintf(options, sizeof options,
                   "\"max_context\": 64, \"max_batch_tokens\": 16, \"max_sequences\": %d, "
                   "\"poison_cache\": true, %s",
                   BURST, how->model_options);
    w.model = tiny_model_open(how->config, options);
    w.engine =
        rig_start_engine(w.model, "\"cache_tokens\": 48, \"block_size\": 4", how->engine_options);
    assert_int_equal(write_weights(w.model, w.engine, 0, FR_WAIT_FOR_REQUESTS), FR_OK);

    pthread_t other;
    assert_int_equal(pthread_create(&other, NULL, make_other_requests, &w), 0);
    for (int i = 0; i < CALLS; i++) {
        make_a_call(&w);
    }
    poll_all(&w);
    w.is_over = true;
    assert_int_equal(pthread_join(other, NULL), 0);

    int64_t preemptions = rig_statistic(w.engine, "preemptions");
    int64_t cached = rig_statistic(w.engine, "cached_tokens");
    print_message("seed %u: %d completed, %d cancelled, %d refused, %d preemptions, %d cached\n",
                  seed, w.completed, w.cancelled, w.refused, (int)preemptions, (int)cached);
    assert_true(w.completed > 0 && preemptions > 0 && cached > 0);
    assert_int_equal(rig_statistic(w.engine, "states_used"), 0);
    rig_stop(w.engine);
    fr_model_close(w.model);
    for (int i = 0; i < CONTENTS; i++) {
        tiny_adapter_remove(&w.folders[i]);
    }
}

static void random_calls_agree_with_the_model(void **state) {
    const char *seeds = getenv("FERRULE_TEST_SEEDS");
    for (unsigned seed = 1; seed <= (seeds ? strtoul(seeds, NULL, 10) : 2); seed++) {
        run_seed(*state, seed);
    }
}

#define SMALLER ", \"num_hidden_layers\": 2, \"intermediate_size\": 32"
#define WINDOWS TINY_TWO_GROUPS SMALLER ", \"sliding_window\": 6", "model.layers.0.self_attn.o_proj"
#define HYBRID                                                                                     \
    TINY_HYBRID SMALLER ", \"hybrid_override_pattern\": \"*M\"", "model.layers.0.mixer.o_proj"
#define ALONE "\"threads\": 1"
#define IN_SETTING(name, ...)                                                                      \
    {                                                                                              \
        name, random_calls_agree_with_the_model, NULL, NULL, &(setting) { __VA_ARGS__ }            \
    }

int main(void) {
    const struct CMUnitTest tests[] = {
        IN_SETTING("windows, on two threads", WINDOWS, "\"threads\": 2", "\"overlap\": false"),
        IN_SETTING("windows, with overlap", WINDOWS, ALONE, "\"overlap\": true"),
        IN_SETTING("states, with overlap", HYBRID, ALONE, "\"overlap\": true"),
        IN_SETTING("states, with drafts", HYBRID, ALONE ", \"draft\": \"ngram\"", ""),
    };
    /* After a failure the other thread would go on, and the next test would wait for it. */
    setenv("CMOCKA_TEST_ABORT", "1", 1);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
