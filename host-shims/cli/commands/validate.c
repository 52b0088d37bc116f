#include "clock.h"
#include "terminal.h"
#include "validate/checks.h"

#include <stdlib.h>
#include <string.h>

static const double default_time_limit = 120;

static const flag validate_flags[] = {
    {"adapter", FLAG_TEXT, "DIR", "load this adapter, and use it on most rows"},
    {"only", FLAG_TEXTS, "CHECK,...", "run just these checks; repeatable"},
    {"time-limit", FLAG_REAL, "SECONDS", "for each load or step of a check (default: 120)"},
    {0},
};

typedef struct tally {
    int passed;
    int failed;
    int skipped;
} tally;

static fr_status select_check(const char *name, json_object *selected, fr_error *error) {
    char known[256] = "";
    for (const check *each = checks; each->name; each++) {
        if (strcmp(each->name, name) == 0) {
            tree_set_bool(selected, name, true);
            return FR_OK;
        }
        size_t used = strlen(known);
        (void)snprintf(known + used, sizeof known - used, "%s%s", used ? ", " : "", each->name);
    }
    return FR_FAIL(error, USAGE_ERROR, "there is no check \"%s\"; the checks are %s", name, known);
}

/* Fills a map whose keys are the checks to run. */
static fr_status select_checks(const json_object *only, json_object *selected, fr_error *error) {
    for (const check *each = checks; !only && each->name; each++) {
        tree_set_bool(selected, each->name, true);
    }
    fr_status status = FR_OK;
    for (size_t i = 0; i < tree_length(only) && status == FR_OK; i++) {
        char *names = allocated(strdup(tree_text_at(only, i)));
        for (char *rest = names; rest && status == FR_OK;) {
            status = select_check(strsep(&rest, ","), selected, error);
        }
        free(names);
    }
    return status;
}

static void set_if_known(json_object *map, const char *key, const char *text) {
    tree_set(map, key, *text ? allocated(json_object_new_string(text)) : NULL);
}

static void start_report(const subject *tested, json_object *report) {
    tree_set_text(report, "plugin", tested->plugin);
    tree_set_text(report, "model", tree_text_at(tested->line.operands, 0));
    set_if_known(report, "model_type", tested->found.model_type);
    set_if_known(report, "weights", tested->found.weights);
    set_if_known(report, "dtype", tested->found.dtype);
    set_if_known(report, "device", tested->found.device_kind);
    tree_set(report, "checks", tree_new_list());
}

static void print_heading(const subject *tested) {
    const survey *found = &tested->found;
    print_line("%-9s%s", "plugin", tested->plugin);
    print_line("%-9s%s", "model", tree_text_at(tested->line.operands, 0));
    if (found->opens) {
        print_line("%-9s%s in %s, with %s weights, on %s (%s)", "run as", found->model_type,
                   found->dtype, strcmp(found->weights, "dummy") == 0 ? "random" : "its own",
                   found->device_kind, found->device_name);
    }
    putchar('\n');
}

static json_object *describe_outcome(const check *which, const outcome *out, double seconds,
                                     tally *counts) {
    bool passed = out->result.status == FR_OK;
    bool skipped = out->result.status == CHECK_SKIPPED;
    counts->passed += passed;
    counts->skipped += skipped;
    counts->failed += !passed && !skipped;
    json_object *entry = tree_new_map();
    tree_set_text(entry, "name", which->name);
    tree_set_text(entry, "status", passed ? "passed" : skipped ? "skipped" : "failed");
    tree_set_text(entry, "detail", out->result.message);
    set_if_known(entry, "usual_cause", passed || skipped ? "" : out->cause);
    tree_set(entry, "seconds", tree_new_real(seconds));
    return entry;
}

static void print_entry(const json_object *entry) {
    const char *status = tree_text(entry, "status");
    print_line("%-9s%-11s%s", strcmp(status, "failed") == 0 ? "FAILED" : status,
               tree_text(entry, "name"), tree_text(entry, "detail"));
    if (tree_get(entry, "usual_cause")) {
        print_line("%-20sUsual cause: %s", "", tree_text(entry, "usual_cause"));
    }
}

/* A failed check has said its piece in the report, so it leaves the message empty. */
static fr_status conclude(const subject *tested, tally counts, fr_error *error) {
    if (counts.failed > 0) {
        return FR_FAIL(error, FR_PLUGIN_ERROR, "%s", "");
    }
    if (!tested->found.opens) {
        return FR_FAIL(error, FR_PLUGIN_ERROR, "%s", tested->start.result.message);
    }
    return counts.passed > 0 ? FR_OK : FR_FAIL(error, FR_UNSUPPORTED, "no check could run");
}

static fr_status run_checks(const command_line *line, subject *tested, json_object *selected,
                            json_object *report, fr_error *error) {
    bool readable = !tree_bool(line->flags, "json");
    double time_limit = tree_get(line->flags, "time_limit") ? tree_real(line->flags, "time_limit")
                                                            : default_time_limit;
    if (time_limit <= 0) {
        return FR_FAIL(error, USAGE_ERROR, "--time-limit must be above 0");
    }
    FR_TRY(select_checks(tree_get(line->flags, "only"), selected, error));
    FR_TRY(subject_prepare(tested, line, time_limit, error));
    start_report(tested, report);
    if (readable) {
        print_heading(tested);
    }
    tally counts = {0};
    for (const check *each = checks; each->name; each++) {
        if (!tree_bool(selected, each->name)) {
            continue;
        }
        outcome out;
        double started = monotonic_seconds();
        FR_TRY(check_run(each, tested, time_limit, &out, error));
        json_object *entry = describe_outcome(each, &out, monotonic_seconds() - started, &counts);
        tree_append(tree_get(report, "checks"), entry);
        if (readable) {
            print_entry(entry);
        }
    }
    fr_status status = conclude(tested, counts, error);
    tree_set_bool(report, "passed", status == FR_OK);
    if (readable) {
        printf("\n%d passed, %d failed, %d skipped\n", counts.passed, counts.failed,
               counts.skipped);
    } else {
        tree_print(report);
    }
    return status;
}

static fr_status validate(const command_line *line, fr_error *error) {
    subject tested = {0};
    json_object *selected = tree_new_map();
    json_object *report = tree_new_map();
    fr_status status = run_checks(line, &tested, selected, report, error);
    json_object_put(report);
    json_object_put(selected);
    subject_end(&tested);
    return status;
}

const command validate_command = {
    .name = "validate",
    .operands = "PLUGIN.so MODEL",
    .min_operands = 2,
    .max_operands = 2,
    .summary = "Check that a plugin keeps the promises that hosts rely on",
    .flags = validate_flags,
    .opens_model = true,
    .run = validate,
};
