/* Takes a model through some steps once for each allocation or read that they make, failing that
 * one. A step that fails must say why and work when it is repeated, the results must be those of an
 * undisturbed run, and nothing may be left over. Prints how many faults struck and were reported.
 *
 *     fail_in_turn memory|reads MODEL OPTIONS STEP...
 *
 * A "|" spares the steps that follow it, up to the next. */
#include "faults.h"
#include "support/msgpack_json.h"

#include <ferrule/host.h>
#include <ferrule/kit/error.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

enum { MOST_DIMENSIONS = 64, PATIENCE_MS = 600 * 1000 };

typedef struct session {
    const char *path;
    fr_buffer options;
    fr_buffer engine_options;
    fr_runtime *runtime;
    fr_model *model;
    fr_engine *engine;
    fr_embedder *embedder;
    const char *adapter;
    uint64_t digest; /* of every result */
} session;

static void note(session *s, const void *data, size_t size) {
    s->digest = XXH3_64bits_withSeed(data, size, s->digest);
}

static fr_status note_buffer(session *s, fr_status status, fr_buffer *result) {
    if (status == FR_OK) {
        note(s, result->data, result->size);
        fr_buffer_free(result);
    }
    return status;
}

/* A plugin that cannot be read is reported in the description. */
static fr_status check_none_skipped(fr_runtime *runtime, fr_error *error) {
    expose_to_faults(false);
    fr_buffer packed;
    json_object *description;
    FR_TRY(fr_runtime_describe(runtime, &packed, error));
    FR_TRY(msgpack_decode(&packed, &description, error));
    const char *reason = json_object_get_string(json_find(description, "skipped.0.reason"));
    fr_status status = reason ? FR_FAIL(error, FR_BAD_FILE, "%s", reason) : FR_OK;
    json_object_put(description);
    fr_buffer_free(&packed);
    return status;
}

static fr_status find_plugins(session *s, fr_error *error) {
    fr_runtime *runtime;
    FR_TRY(fr_runtime_create(FR_ABI_VERSION, NULL, &runtime, error));
    fr_status status = check_none_skipped(runtime, error);
    fr_buffer description;
    if (status == FR_OK) {
        status = note_buffer(s, fr_runtime_describe(runtime, &description, error), &description);
    }
    fr_runtime_destroy(runtime);
    return status;
}

static fr_status open_model(session *s, fr_error *error) {
    return fr_model_open(s->runtime, s->path, &s->options, &s->model, error);
}

static fr_status describe(session *s, fr_error *error) {
    fr_buffer packed;
    fr_buffer json;
    FR_TRY(fr_model_describe(s->model, &packed, error));
    fr_status status = fr_msgpack_to_json(&packed, &json, error);
    fr_buffer_free(&packed);
    return note_buffer(s, status, &json);
}

static fr_status export_tokenizer(session *s, fr_error *error) {
    fr_buffer json;
    return note_buffer(s, fr_runtime_read_gguf(s->runtime, s->path, "tokenizer.json", &json, error),
                       &json);
}

static fr_status load(session *s, fr_error *error) { return fr_model_load(s->model, error); }

static fr_status start_engine(session *s, fr_error *error) {
    return fr_engine_create(s->model, &s->engine_options, &s->engine, error);
}

static fr_status load_adapter(session *s, fr_error *error) {
    char folder[4096];
    (void)snprintf(folder, sizeof folder, "%s/adapter", s->path);
    FR_TRY(fr_engine_load_adapter(s->engine, "adapter", folder, error));
    s->adapter = "adapter";
    return FR_OK;
}

static fr_status generate(session *s, fr_error *error) {
    static const char prompt[] = "ab ab \xC3\xA9 ab ab";
    fr_sampling sampling = {FR_SIZED(fr_sampling)};
    FR_TRY(fr_model_default_sampling(s->model, &sampling, error));
    fr_request request = {FR_SIZED(fr_request),
                          .flags = FR_REQUEST_LOGPROBS | FR_REQUEST_IGNORE_EOS,
                          .text = prompt,
                          .text_size = sizeof prompt - 1,
                          .max_tokens = 3,
                          .sampling = &sampling,
                          .stop_strings = (const char *const[]){"never"},
                          .stop_string_count = 1,
                          .adapter = s->adapter};
    uint64_t id;
    fr_event *event;
    FR_TRY(fr_engine_submit(s->engine, &(const fr_request *){&request}, 1, &id, error));
    fr_status status = fr_engine_poll(s->engine, id, PATIENCE_MS, &event, error);
    if (status != FR_OK) { /* the event is still there */
        FR_TRY(fr_engine_poll(s->engine, id, PATIENCE_MS, &event, error));
    } else if (event->error) {
        *error = *event->error;
        status = error->status;
    } else {
        note(s, event->text, event->text_size);
        note(s, event->logprobs->logprobs, (size_t)event->token_count * sizeof(float));
    }
    fr_event_free(event);
    return status;
}

static fr_status embed(session *s, fr_error *error) {
    FR_TRY(s->embedder ? FR_OK : fr_embedder_create(s->model, &s->embedder, error));
    float vectors[2 * MOST_DIMENSIONS] = {0};
    fr_embed_request request = {FR_SIZED(fr_embed_request), .count = 2, .texts = "aAb b a",
                                .ends = (const uint64_t[]){1, 7}, .vectors = vectors};
    FR_TRY(fr_embedder_run(s->embedder, &request, error));
    note(s, vectors, sizeof vectors);
    return FR_OK;
}

static fr_status sleep_at(session *s, int32_t level, fr_error *error) {
    return s->engine ? fr_engine_sleep(s->engine, level, FR_WAIT_FOR_REQUESTS, error)
                     : fr_model_sleep(s->model, level, error);
}

static fr_status doze(session *s, fr_error *error) { return sleep_at(s, 1, error); }
static fr_status sleep_deeply(session *s, fr_error *error) { return sleep_at(s, 2, error); }

static fr_status wake(session *s, fr_error *error) {
    return s->engine ? fr_engine_wake(s->engine, FR_WAKE_ALL, error)
                     : fr_model_wake(s->model, FR_WAKE_ALL, error);
}

static fr_status reload(session *s, fr_error *error) {
    return s->engine ? fr_engine_reload(s->engine, NULL, FR_WAIT_FOR_REQUESTS, error)
                     : fr_model_reload(s->model, NULL, error);
}

static fr_status update(session *s, fr_error *error) {
    static const float repeated = 0.5F;
    fr_tensor gain = {
        FR_SIZED(fr_tensor), 1, "model.norm.weight", "F32", &repeated, (const int64_t[]){32},
        (const int64_t[]){0}};
    return fr_engine_update_weights(s->engine, &(const fr_tensor *){&gain}, 1, FR_WAIT_FOR_REQUESTS,
                                    error);
}

static const struct {
    const char *name;
    fr_status (*take)(session *s, fr_error *error);
} steps[] = {
    {"plugins", find_plugins},
    {"open", open_model},
    {"describe", describe},
    {"load", load},
    {"export", export_tokenizer},
    {"engine", start_engine},
    {"adapter", load_adapter},
    {"generate", generate},
    {"embed", embed},
    {"doze", doze},
    {"sleep", sleep_deeply},
    {"wake", wake},
    {"reload", reload},
    {"update", update},
};

typedef struct trial {
    fault_kind kind;
    long nth;
    long reported;
} trial;

_Noreturn static void give_up(const trial *t, const char *where, const char *what) {
    expose_to_faults(false);
    (void)fprintf(stderr, "fault %ld, %s: %s\n", t->nth, where, what);
    _Exit(1);
}

static void take_step(session *s, trial *t, const char *name, bool exposed) {
    size_t i = 0;
    while (strcmp(steps[i].name, name) != 0) {
        if (++i == sizeof steps / sizeof steps[0]) {
            give_up(t, name, "there is no such step");
        }
    }
    fr_error error = {0};
    bool struck_earlier = fault_has_struck();
    expose_to_faults(exposed);
    fr_status status = steps[i].take(s, &error);
    expose_to_faults(false);
    if (status == FR_OK) {
        return;
    }
    bool names_cause = t->kind == MEMORY_FAULT ? status == FR_OUT_OF_MEMORY && error.message[0]
                                               : strstr(error.message, "Input/output") != NULL;
    if (struck_earlier || !fault_has_struck() || !names_cause || error.status != status ||
        steps[i].take(s, &error) != FR_OK) {
        give_up(t, name, error.message);
    }
    t->reported++;
}

static uint64_t take_steps(session s, trial *t, char **names) {
    bool exposed = true;
    plant_fault(t->kind, t->nth);
    for (; *names; names++) {
        if (strcmp(*names, "|") == 0) {
            exposed = !exposed;
        } else {
            take_step(&s, t, *names, exposed);
        }
    }
    fr_engine_destroy(s.engine);
    fr_embedder_destroy(s.embedder);
    fr_model_close(s.model);
    return s.digest;
}

int main(int argc, char **argv) {
    if (argc < 5) {
        return 2;
    }
    trial t = {strcmp(argv[1], "memory") == 0 ? MEMORY_FAULT : READ_FAULT};
    session s = {argv[2]};
    fr_error error;
    if (fr_msgpack_from_json(argv[3], &s.options, &error) != FR_OK ||
        fr_msgpack_from_json("{\"cache_tokens\": 64}", &s.engine_options, &error) != FR_OK ||
        fr_runtime_create(FR_ABI_VERSION, NULL, &s.runtime, &error) != FR_OK) {
        give_up(&t, "starting", error.message);
    }
    uint64_t expected = take_steps(s, &t, argv + 4);
    holdings before = count_holdings();
    do {
        t.nth++;
        if (take_steps(s, &t, argv + 4) != expected) {
            give_up(&t, "at the end", "the results differ");
        }
        holdings after = count_holdings();
        if (memcmp(&before, &after, sizeof before) != 0) {
            (void)snprintf(error.message, sizeof error.message,
                           "%ld of the heap, %ld mapped bytes and %ld descriptors are left",
                           after.heap - before.heap, after.mapped_bytes - before.mapped_bytes,
                           after.descriptors - before.descriptors);
            give_up(&t, "at the end", error.message);
        }
    } while (fault_has_struck());
    fr_runtime_destroy(s.runtime);
    fr_buffer_free(&s.options);
    fr_buffer_free(&s.engine_options);
    return printf("%ld %ld\n", t.nth - 1, t.reported) < 0;
}
