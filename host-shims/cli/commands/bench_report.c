#include "commands/bench_report.h"

#include "terminal.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

static void copy(json_object *to, const json_object *from, const char *key) {
    tree_set(to, key, json_object_get(tree_get(from, key)));
}

static void set_real(json_object *map, const char *key, double value) {
    tree_set(map, key, tree_new_real(value));
}

json_object *bench_report_start(const char *name, const json_object *model, double bandwidth) {
    static const char *const copied[] = {"model_type", "device",       "dtype",       "exact",
                                         "weights",    "weight_bytes", "decode_bytes"};
    json_object *report = tree_new_map();
    tree_set_text(report, "model", name);
    for (size_t i = 0; i < sizeof copied / sizeof *copied; i++) {
        copy(report, model, copied[i]);
    }
    set_real(report, "bandwidth_bytes_per_second", bandwidth);
    tree_set(report, "cases", tree_new_list());
    return report;
}

/* The cache that one sequence of this length fills, or the part of it that a decode step reads. */
static double cache_bytes(const json_object *model, double length, bool only_read) {
    json_object *groups = tree_get(model, "cache_groups");
    double bytes = 0;
    for (size_t i = 0; i < tree_length(groups); i++) {
        json_object *group = json_object_array_get_idx(groups, i);
        double window = tree_real(group, "window");
        double tokens = only_read && window > 0 ? fmin(length, window) : length;
        bytes += tokens * tree_real(group, "bytes_per_token");
    }
    return bytes;
}

json_object *bench_report_add(json_object *report, const json_object *model, const workload *work,
                              const timing *times) {
    double batch = work->batch;
    double length = (double)workload_length(work);
    double step_seconds =
        times->decode_seconds > 0 ? times->decode_seconds / work->output_tokens : NAN;
    double mean_context = length - (work->output_tokens + 1) / 2.0;
    double step_bytes =
        tree_real(model, "decode_bytes") + batch * cache_bytes(model, mean_context, true);

    json_object *one = tree_new_map();
    tree_set_integer(one, "batch", work->batch);
    tree_set_integer(one, "prompt_tokens", work->prompt_tokens);
    tree_set_integer(one, "output_tokens", work->output_tokens);
    tree_set_integer(one, "repeats", work->repeats);
    set_real(one, "prefill_ms", 1e3 * times->prefill_seconds);
    set_real(one, "prefill_tokens_per_second",
             batch * work->prompt_tokens / times->prefill_seconds);
    set_real(one, "decode_ms_per_step", 1e3 * step_seconds);
    set_real(one, "decode_tokens_per_second", batch / step_seconds);
    tree_set_integer(one, "decode_bytes_per_step", llround(step_bytes));
    set_real(one, "bandwidth_share",
             step_bytes / step_seconds / tree_real(report, "bandwidth_bytes_per_second"));
    tree_set_integer(one, "cache_bytes", llround(batch * cache_bytes(model, length, false)));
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
    tree_set_integer(memory, "cache_bytes", llround(cache));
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
    puts("\nbatch  prompt  output  prefill tok/s  prefill ms  decode tok/s  ms/step  of bandwidth");
    (void)fflush(stdout);
}

void bench_print_case(const json_object *one) {
    printf("%5s  %6s  %6s  %13.1f  %10.1f", tree_text(one, "batch"),
           tree_text(one, "prompt_tokens"), tree_text(one, "output_tokens"),
           tree_real(one, "prefill_tokens_per_second"), tree_real(one, "prefill_ms"));
    if (tree_get(one, "decode_ms_per_step")) {
        printf("  %12.1f  %7.3f  %11.0f%%", tree_real(one, "decode_tokens_per_second"),
               tree_real(one, "decode_ms_per_step"), 100 * tree_real(one, "bandwidth_share"));
    }
    putchar('\n');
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
    if (is_on_cpu(report)) {
        printf(": weights %s, cache in use %s, the rest %s\n", format_bytes(weights).text,
               format_bytes(cache).text, format_bytes(fmax(peak - weights - cache, 0)).text);
    } else {
        printf(" on the host; on the device, weights %s and cache in use %s\n",
               format_bytes(weights).text, format_bytes(cache).text);
    }
}
