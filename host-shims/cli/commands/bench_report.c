#include "commands/bench_report.h"

#include "terminal.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static void copy(json_object *to, const json_object *from, const char *key) {
    tree_set(to, key, json_object_get(tree_get(from, key)));
}

static void set_real(json_object *map, const char *key, double value) {
    tree_set(map, key, tree_new_real(value));
}

static void set_if_seen(json_object *map, const char *key, int64_t bytes) {
    tree_set(map, key, bytes > 0 ? allocated(json_object_new_int64(bytes)) : NULL);
}

json_object *bench_report_start(const char *name, const json_object *model, double bandwidth) {
    static const char *const copied[] = {"model_type", "device",       "dtype",        "exact",
                                         "weights",    "weight_bytes", "decode_bytes", "drafter"};
    json_object *report = tree_new_map();
    tree_set_text(report, "model", name);
    for (size_t i = 0; i < sizeof copied / sizeof *copied; i++) {
        copy(report, model, copied[i]);
    }
    set_real(report, "bandwidth_bytes_per_second", bandwidth);
    tree_set(report, "cases", tree_new_list());
    return report;
}

/* The cache that a decode step reads for one sequence of this length. A state is written too. */
static double cache_bytes_read(const json_object *model, double length) {
    json_object *groups = tree_get(model, "cache_groups");
    double bytes = 0;
    for (size_t i = 0; i < tree_length(groups); i++) {
        json_object *group = json_object_array_get_idx(groups, i);
        double window = tree_real(group, "window");
        bytes += (window > 0 ? fmin(length, window) : length) * tree_real(group, "bytes_per_token");
        bytes += 2 * tree_real(group, "state_bytes");
    }
    return bytes;
}

static void add_steps(json_object *one, const workload *work, const timing *times,
                      double bandwidth) {
    double step_seconds =
        times->decode_seconds > 0 ? times->decode_seconds / work->output_tokens : NAN;
    double mean_context = (double)workload_length(work) - (work->output_tokens + 1) / 2.0;
    double step_bytes = tree_real(work->model, "decode_bytes") +
                        work->batch * cache_bytes_read(work->model, mean_context);
    set_real(one, "decode_ms_per_step", 1e3 * step_seconds);
    set_real(one, "decode_tokens_per_second", work->batch / step_seconds);
    tree_set_integer(one, "decode_bytes_per_step", llround(step_bytes));
    set_real(one, "bandwidth_share", step_bytes / step_seconds / bandwidth);
}

/* What a round reads depends on its drafts, so it has no share of the bandwidth. */
static void add_rounds(json_object *one, const workload *work, const timing *times) {
    double rounds = times->rounds > 0 ? times->rounds : NAN;
    double seconds = times->round_seconds > 0 ? times->round_seconds : NAN;
    double tokens = work->output_tokens / rounds;
    set_real(one, "decode_ms_per_round", 1e3 * seconds);
    set_real(one, "decode_tokens_per_second", work->batch * tokens / seconds);
    set_real(one, "tokens_per_round", tokens);
    set_real(one, "drafts_per_round", times->drafts / work->batch / rounds);
    tree_set(one, "acceptance", acceptance_list(&times->by_position));
}

json_object *bench_report_add(json_object *report, const workload *work, const timing *times) {
    json_object *one = tree_new_map();
    tree_set_integer(one, "batch", work->batch);
    tree_set_integer(one, "prompt_tokens", work->prompt_tokens);
    tree_set_integer(one, "output_tokens", work->output_tokens);
    tree_set_integer(one, "repeats", work->repeats);
    set_real(one, "prefill_ms", 1e3 * times->prefill_seconds);
    set_real(one, "prefill_tokens_per_second",
             (double)work->batch * work->prompt_tokens / times->prefill_seconds);
    if (tree_get(report, "drafter")) {
        add_rounds(one, work, times);
    } else {
        add_steps(one, work, times, tree_real(report, "bandwidth_bytes_per_second"));
    }
    set_if_seen(one, "cache_bytes", times->cache_bytes);
    tree_set_integer(one, "preemptions", times->preemptions);
    tree_append(tree_get(report, "cases"), one);
    return one;
}

void bench_report_finish(json_object *report, const json_object *model, double peak_bytes) {
    json_object *cases = tree_get(report, "cases");
    double cache = 0;
    for (size_t i = 0; i < tree_length(cases); i++) {
        cache = fmax(cache, tree_real(json_object_array_get_idx(cases, i), "cache_bytes"));
    }
    json_object *memory = tree_new_map();
    set_real(memory, "peak_resident_bytes", peak_bytes);
    copy(memory, model, "weight_bytes");
    set_if_seen(memory, "cache_bytes", llround(cache));
    tree_set(report, "memory", memory);
}

static bool is_on_cpu(const json_object *report) {
    return strcmp(tree_text(tree_get(report, "device"), "kind"), "cpu") == 0;
}

void bench_print_start(const json_object *report) {
    json_object *device = tree_get(report, "device");
    bool dummy = strcmp(tree_text(report, "weights"), "dummy") == 0;
    print_line("model      %s: %s, %s of %sweights, %s%s", tree_text(report, "model"),
               tree_text(report, "model_type"),
               format_bytes(tree_real(report, "weight_bytes")).text, dummy ? "random " : "",
               tree_text(report, "dtype"), tree_bool(report, "exact") ? ", exact" : "");
    print_line("device     %s, %s kernels%s%s", tree_text(device, "name"),
               tree_text(device, "kernels"), is_on_cpu(report) ? ", threads: " : "",
               is_on_cpu(report) ? tree_text(device, "threads") : "");
    print_line("bandwidth  %s/s",
               format_bytes(tree_real(report, "bandwidth_bytes_per_second")).text);
    json_object *drafter = tree_get(report, "drafter");
    if (drafter) {
        print_line("drafter    %s, %s %s drafts a round", tree_text(drafter, "name"),
                   tree_bool(drafter, "adapts") ? "adapting up to" : "asked for",
                   tree_text(drafter, "max_drafts"));
        print_line("           %s are random, so acceptance and tok/s are not those of real text",
                   dummy ? "weights and prompts" : "prompts");
    }
    printf("\nbatch  prompt  output  prefill tok/s  prefill ms  decode tok/s  %s\n",
           drafter ? "ms/round  drafts/round  tokens/round" : "ms/step  of bandwidth");
    (void)fflush(stdout);
}

void bench_print_case(const json_object *one) {
    printf("%5s  %6s  %6s  %13.1f  %10.1f", tree_text(one, "batch"),
           tree_text(one, "prompt_tokens"), tree_text(one, "output_tokens"),
           tree_real(one, "prefill_tokens_per_second"), tree_real(one, "prefill_ms"));
    if (tree_get(one, "decode_ms_per_step")) {
        printf("  %12.1f  %7.3f  %11.0f%%", tree_real(one, "decode_tokens_per_second"),
               tree_real(one, "decode_ms_per_step"), 100 * tree_real(one, "bandwidth_share"));
    } else if (tree_get(one, "decode_tokens_per_second")) {
        printf("  %12.1f  %8.3f  %12.2f  %12.2f", tree_real(one, "decode_tokens_per_second"),
               tree_real(one, "decode_ms_per_round"), tree_real(one, "drafts_per_round"),
               tree_real(one, "tokens_per_round"));
    }
    putchar('\n');
    if (tree_get(one, "acceptance")) {
        char *text = acceptance_text(tree_get(one, "acceptance"));
        printf("       accepted, by position: %s\n", text);
        free(text);
    }
    (void)fflush(stdout);
}

void bench_print_finish(const json_object *report) {
    json_object *memory = tree_get(report, "memory");
    if (!tree_get(memory, "peak_resident_bytes")) {
        return;
    }
    double peak = tree_real(memory, "peak_resident_bytes");
    double weights = tree_real(memory, "weight_bytes");
    double cache = tree_real(memory, "cache_bytes");
    printf("\npeak resident memory %s", format_bytes(peak).text);
    if (!tree_get(memory, "cache_bytes")) {
        puts("; decode ended before the cache in use was seen");
    } else if (is_on_cpu(report)) {
        printf(": weights %s, cache in use %s, the rest %s\n", format_bytes(weights).text,
               format_bytes(cache).text, format_bytes(fmax(peak - weights - cache, 0)).text);
    } else {
        printf(" on the host; on the device, weights %s and cache in use %s\n",
               format_bytes(weights).text, format_bytes(cache).text);
    }
}
