#include "acceptance.h"
#include "commands/run_request.h"
#include "session.h"
#include "terminal.h"

#include <errno.h>
#include <ferrule/kit/error.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>

enum { POLL_MILLISECONDS = 50 };

static volatile sig_atomic_t interrupted;

static void note_interrupt(int number) { interrupted = number; }

/* Ctrl-C cancels the request, so that what there is gets printed. */
static void catch_interrupt(void) {
    struct sigaction action = {.sa_handler = note_interrupt, .sa_flags = SA_RESTART};
    sigaction(SIGINT, &action, NULL);
}

static json_object *start_result(uint32_t flags) {
    json_object *result = tree_new_map();
    tree_set_text(result, "text", "");
    tree_set(result, "token_ids", tree_new_list());
    tree_set(result, "finish_reason", NULL);
    tree_set(result, "logprobs", flags & FR_REQUEST_LOGPROBS ? tree_new_list() : NULL);
    tree_set(result, "prompt_logprobs",
             flags & FR_REQUEST_PROMPT_LOGPROBS ? tree_new_list() : NULL);
    if (flags & FR_REQUEST_PROMPT_LOGPROBS) {
        tree_append(tree_get(result, "prompt_logprobs"), NULL);
    }
    return result;
}

static void set_logprob(json_object *entry, int32_t token, float logprob) {
    char key[16];
    (void)snprintf(key, sizeof key, "%d", token);
    tree_set(entry, key, tree_new_real(logprob));
}

static void add_logprobs(json_object *list, const fr_logprobs *run) {
    for (int32_t i = 0; list && run && i < run->count; i++) {
        json_object *entry = tree_new_map();
        set_logprob(entry, run->tokens[i], run->logprobs[i]);
        for (int32_t k = i * run->top_count; k < (i + 1) * run->top_count; k++) {
            set_logprob(entry, run->top_tokens[k], run->top_logprobs[k]);
        }
        tree_append(list, entry);
    }
}

static void add_event(json_object *result, const fr_event *event) {
    for (int32_t i = 0; i < event->token_count; i++) {
        tree_append(tree_get(result, "token_ids"),
                    allocated(json_object_new_int(event->tokens[i])));
    }
    add_logprobs(tree_get(result, "logprobs"), event->logprobs);
    add_logprobs(tree_get(result, "prompt_logprobs"), event->prompt_logprobs);
    if (event->finish_reason != FR_UNFINISHED) {
        tree_set_text(result, "finish_reason",
                      event->finish_reason == FR_FINISH_STOP     ? "stop"
                      : event->finish_reason == FR_FINISH_LENGTH ? "length"
                                                                 : "cancelled");
        tree_set_integer(result, "prompt_tokens", event->prompt_tokens);
        tree_set_integer(result, "cached_tokens", event->cached_tokens);
        tree_set_integer(result, "accepted_drafts", event->accepted_drafts);
        tree_set_integer(result, "preemptions", event->preemptions);
    }
}

static fr_status next_event(fr_engine *engine, uint64_t id, fr_event **event, fr_error *error) {
    fr_status status = FR_TIMEOUT;
    while (status == FR_TIMEOUT) {
        if (interrupted) {
            FR_TRY(fr_engine_cancel(engine, id, error));
        }
        status = fr_engine_poll(engine, id, POLL_MILLISECONDS, event, error);
    }
    return status;
}

static fr_status write_text(const fr_event *event, FILE *stream, fr_error *error) {
    if (event->text_size > 0 &&
        (fwrite(event->text, event->text_size, 1, stream) != 1 || fflush(stream) != 0)) {
        return FR_FAIL(error, FR_BAD_FILE, "cannot write the output: %s", strerror(errno));
    }
    return FR_OK;
}

/* The engine has run only this request, so its totals are the request's. */
static fr_status add_acceptance(fr_engine *engine, json_object *result, fr_error *error) {
    json_object *statistics = NULL;
    FR_TRY(engine_statistics(engine, &statistics, error));
    acceptance counts = {0};
    acceptance_add(&counts, statistics, 1);
    json_object_put(statistics);
    if (counts.positions > 0) {
        tree_set(result, "acceptance", acceptance_list(&counts));
    }
    return FR_OK;
}

/* Writes the text to the stream as it comes, and all else to the result. */
static fr_status generate(fr_engine *engine, const fr_request *request, FILE *stream,
                          json_object *result, fr_error *error) {
    uint64_t id;
    catch_interrupt();
    FR_TRY(fr_engine_submit(engine, &request, 1, &id, error));
    fr_status status = FR_OK;
    while (status == FR_OK && !tree_get(result, "finish_reason")) {
        fr_event *event = NULL;
        FR_TRY(next_event(engine, id, &event, error));
        add_event(result, event);
        status = write_text(event, stream, error);
        if (event->finish_reason == FR_FINISH_ERROR) {
            status = FR_FAIL(error, event->error->status, "%s", event->error->message);
        }
        fr_event_free(event);
    }
    return status == FR_OK ? add_acceptance(engine, result, error) : status;
}

static fr_status generate_json(fr_engine *engine, const fr_request *request, json_object *result,
                               fr_error *error) {
    char *text = NULL;
    size_t size = 0;
    FILE *stream = allocated(open_memstream(&text, &size));
    fr_status status = generate(engine, request, stream, result, error);
    allocated(fclose(stream) == 0 ? text : NULL);
    if (status == FR_OK) {
        tree_set(result, "text", allocated(json_object_new_string_len(text, (int)size)));
        tree_print(result);
    }
    free(text);
    return status;
}

static bool ended_at_once(const json_object *result, const json_object *description) {
    json_object *tokens = tree_get(result, "token_ids");
    json_object *ends = tree_get(description, "end_tokens");
    if (tree_length(tokens) != 1 || strcmp(tree_text(result, "finish_reason"), "stop") != 0) {
        return false;
    }
    int32_t token = json_object_get_int(json_object_array_get_idx(tokens, 0));
    for (size_t i = 0; i < tree_length(ends); i++) {
        if (json_object_get_int(json_object_array_get_idx(ends, i)) == token) {
            return true;
        }
    }
    return false;
}

static void end_output(const json_object *result, const json_object *description) {
    putchar('\n');
    if (ended_at_once(result, description)) {
        print_notice("the model ended at once, with no text. No chat template is applied: give "
                     "text for it to continue, or write the prompt in the model's chat format");
    }
    if (tree_get(result, "acceptance")) {
        char *text = acceptance_text(tree_get(result, "acceptance"));
        (void)fflush(stdout);
        print_notice("drafts accepted, by position: %s", text);
        free(text);
    }
}

static fr_status load_and_generate(session *opened, run_request *job, const command_line *line,
                                   fr_error *error) {
    FR_TRY(session_open(opened, line, true, error));
    FR_TRY(run_request_read_prompt(job, line, error));
    FR_TRY(run_request_configure(job, line->flags, opened->model, error));
    job->request.adapter = opened->adapter;
    FR_TRY(session_load(opened, error));
    FR_TRY(session_start_engine(opened, error));

    json_object *result = start_result(job->request.flags);
    fr_status status;
    if (tree_bool(line->flags, "json")) {
        status = generate_json(opened->engine, &job->request, result, error);
    } else {
        status = generate(opened->engine, &job->request, stdout, result, error);
        if (tree_get(result, "finish_reason")) {
            end_output(result, opened->description);
        }
    }
    json_object_put(result);
    return status;
}

static fr_status run(const command_line *line, fr_error *error) {
    session opened = {0};
    run_request job = {0};
    fr_status status = load_and_generate(&opened, &job, line, error);
    if (interrupted) {
        /* Dying of the signal tells a calling shell to stop too, and waits for no running step. */
        (void)fflush(stdout);
        (void)signal(SIGINT, SIG_DFL);
        (void)raise(SIGINT);
    }
    session_end(&opened);
    run_request_free(&job);
    return status;
}

const command run_command = {
    .name = "run",
    .operands = "MODEL [PROMPT]",
    .min_operands = 1,
    .max_operands = 2,
    .summary = "Continue a prompt, which is read from standard input if it is not given",
    .flags = run_flags,
    .opens_model = true,
    .run = run,
};
