#include "commands/bench_report.h"
#include "session.h"
#include "terminal.h"

#include <ferrule/kit/error.h>
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

static const flag bench_flags[] = {
    {"batch", FLAG_COUNTS, "N,...", "sequences at once; one case for each (default: 1)"},
    {"prompt-tokens", FLAG_COUNTS, "N,...", "for all cases, or for each (default: 128)"},
    {"output-tokens", FLAG_COUNT, "N", "decode steps to time (default: 64)"},
    {"repeats", FLAG_COUNT, "N", "runs to take the median of (default: 3)"},
    {0},
};

/* The flag's value for one case. A single value serves them all. */
static int32_t value_for(const json_object *flags, const char *key, size_t index,
                         int32_t fallback) {
    json_object *value = tree_get(flags, key);
    if (tree_length(value) > 0) {
        value = json_object_array_get_idx(value, tree_length(value) > 1 ? index : 0);
    }
    return value ? json_object_get_int(value) : fallback;
}

static workload workload_at(const json_object *flags, const json_object *model, size_t index) {
    return (workload){.batch = value_for(flags, "batch", index, 1),
                      .prompt_tokens = value_for(flags, "prompt_tokens", index, 128),
                      .output_tokens = value_for(flags, "output_tokens", index, 64),
                      .repeats = value_for(flags, "repeats", index, 3),
                      .model = model};
}

static fr_status count_cases(const json_object *flags, size_t *count, fr_error *error) {
    size_t batches = tree_length(tree_get(flags, "batch"));
    size_t prompts = tree_length(tree_get(flags, "prompt_tokens"));
    if (batches > 1 && prompts > 1 && batches != prompts) {
        return FR_FAIL(error, USAGE_ERROR, "--batch has %zu values, but --prompt-tokens has %zu",
                       batches, prompts);
    }
    *count = batches > 1 ? batches : prompts > 1 ? prompts : 1;
    return FR_OK;
}

static fr_status check_workload(const workload *work, const json_object *model, fr_error *error) {
    if (!work->batch || !work->prompt_tokens || !work->output_tokens || !work->repeats) {
        return FR_FAIL(
            error, USAGE_ERROR,
            "--batch, --prompt-tokens, --output-tokens and --repeats must be at least 1");
    }
    if (workload_length(work) > tree_integer(model, "max_context")) {
        return FR_FAIL(error, FR_INVALID_ARGUMENT,
                       "%d prompt tokens and %d + %d output tokens exceed the context of %s",
                       work->prompt_tokens, SHORT_GENERATION, work->output_tokens,
                       tree_text(model, "max_context"));
    }
    static const char *const limits[] = {"max_sequences", "max_outputs", "max_batch_tokens"};
    for (size_t i = 0; i < sizeof limits / sizeof *limits; i++) {
        int64_t limit = tree_integer(tree_get(model, "limits"), limits[i]);
        if (work->batch > limit) {
            return FR_FAIL(error, FR_INVALID_ARGUMENT,
                           "a batch of %d exceeds the limit of %" PRId64 "; pass --option %s=%d",
                           work->batch, limit, limits[i], work->batch);
        }
    }
    return FR_OK;
}

/* NAN if the kernel does not say. */
static double peak_resident_bytes(void) {
    static const char label[] = "VmHWM:";
    FILE *status = fopen("/proc/self/status", "re");
    if (!status) {
        return NAN;
    }
    double bytes = NAN;
    for (char line[256]; fgets(line, sizeof line, status);) {
        if (strncmp(line, label, strlen(label)) == 0) {
            bytes = 1024 * strtod(line + strlen(label), NULL);
        }
    }
    (void)fclose(status);
    return bytes;
}

static bool reset_peak_resident_bytes(void) {
    FILE *control = fopen("/proc/self/clear_refs", "we");
    if (!control) {
        return false;
    }
    bool written = fputs("5", control) >= 0;
    return fclose(control) == 0 && written;
}

static void set_default(json_object *options, const char *key, bool value) {
    if (!tree_get(options, key)) {
        tree_set_bool(options, key, value);
    }
}

static fr_status load(session *opened, const command_line *line, fr_error *error) {
    FR_TRY(session_open(opened, line, true, error));
    if (strcmp(tree_text(opened->description, "weights"), "absent") == 0) {
        print_notice("%s holds no weights, so random ones are used", opened->folder);
        set_default(opened->model_options, "dummy_weights", true);
        FR_TRY(session_reopen(opened, error));
    }
    set_default(opened->engine_options, "prefix_cache", false);
    return session_load(opened, error);
}

static fr_status run_case(session *opened, const workload *work, json_object *report, bool readable,
                          fr_error *error) {
    timing times;
    FR_TRY(time_workload(opened->engine, work, &times, error));
    json_object *one = bench_report_add(report, work, &times);
    if (readable) {
        bench_print_case(one);
    }
    if (!tree_get(one, "decode_tokens_per_second")) {
        print_notice("warning: noise hid the decode time; raise --output-tokens");
    }
    if (times.preemptions > 0 || times.lacks_states) {
        print_notice("warning: a batch of %d does not fit the cache, so its requests took turns",
                     work->batch);
    }
    return FR_OK;
}

static fr_status measure(session *opened, const command_line *line, json_object **report,
                         fr_error *error) {
    size_t count = 0;
    FR_TRY(count_cases(line->flags, &count, error));
    FR_TRY(load(opened, line, error));
    for (size_t i = 0; i < count; i++) {
        workload work = workload_at(line->flags, opened->description, i);
        FR_TRY(check_workload(&work, opened->description, error));
    }

    /* The bandwidth's buffer comes before the cache takes the memory, and is no part of the peak.
     */
    double peak_of_load = peak_resident_bytes();
    double bandwidth = 0;
    FR_TRY(fr_model_measure_bandwidth(opened->model, &bandwidth, error));
    bool knows_peak = reset_peak_resident_bytes();
    if (!knows_peak) {
        print_notice("warning: /proc/self/clear_refs cannot be written, so peak memory is unknown");
    }
    FR_TRY(session_start_engine(opened, error));

    bool readable = !tree_bool(line->flags, "json");
    *report = bench_report_start(tree_text_at(line->operands, 0), opened->description, bandwidth);
    if (readable) {
        bench_print_start(*report);
    }
    for (size_t i = 0; i < count; i++) {
        workload work = workload_at(line->flags, opened->description, i);
        FR_TRY(run_case(opened, &work, *report, readable, error));
    }
    bench_report_finish(*report, opened->description,
                        knows_peak ? fmax(peak_of_load, peak_resident_bytes()) : NAN);
    if (readable) {
        bench_print_finish(*report);
    } else {
        tree_print(*report);
    }
    return FR_OK;
}

static fr_status bench(const command_line *line, fr_error *error) {
    session opened = {0};
    json_object *report = NULL;
    fr_status status = measure(&opened, line, &report, error);
    json_object_put(report);
    session_end(&opened);
    return status;
}

const command bench_command = {
    .name = "bench",
    .operands = "MODEL",
    .min_operands = 1,
    .max_operands = 1,
    .summary = "Time prefill and decode, next to the memory bandwidth",
    .flags = bench_flags,
    .opens_model = true,
    .run = bench,
};
