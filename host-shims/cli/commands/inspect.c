#include "session.h"
#include "terminal.h"

#include <ctype.h>
#include <ferrule/kit/error.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

static void print_list(const char *label, const json_object *list) {
    char *items = tree_join(list);
    print_line("%-16s%s", label, items);
    free(items);
}

static void print_sampling(const json_object *sampling) {
    print_line("%-16stemperature %g, top-k %" PRId64 ", top-p %g, min-p %g, repetition penalty %g",
               "sampling", tree_real(sampling, "temperature"), tree_integer(sampling, "top_k"),
               tree_real(sampling, "top_p"), tree_real(sampling, "min_p"),
               tree_real(sampling, "repetition_penalty"));
}

static void print_embedding(const json_object *embedding) {
    print_line("%-16s%s dimensions: %s", "embedding", tree_text(embedding, "dimensions"),
               tree_text(embedding, "summary"));
    print_line("%-16s%s (%s)", "pooler", tree_text(embedding, "pooler"),
               tree_text(embedding, "plugin_path"));
    json_object *prompts = tree_get(embedding, "prompts");
    json_object_iter prompt;
    json_object_object_foreachC(prompts, prompt) {
        bool is_default = strcmp(prompt.key, tree_text(embedding, "default_prompt")) == 0;
        if (json_object_get_string_len(prompt.val) > 0) {
            print_line("%-16s%s%s: \"%s\"%s", "prompt", prompt.key, is_default ? " (default)" : "",
                       json_object_get_string(prompt.val),
                       tree_bool(embedding, "skips_prompt") ? ", not pooled" : "");
        }
    }
}

static void print_formats(const json_object *model) {
    json_object *formats = tree_get(model, "weight_formats");
    const char *label = "formats";
    json_object_iter format;
    json_object_object_foreachC(formats, format) {
        print_line("%-16s%s: %.3g%% of the parameters", label, format.key,
                   100 * json_object_get_double(format.val) / tree_real(model, "parameters"));
        label = "";
    }
}

static void print_summary(const json_object *model) {
    double parameters = tree_real(model, "parameters");
    bool billions = parameters >= 1e9;
    print_line("%-16s%s", "model type", tree_text(model, "model_type"));
    print_line("%-16s%s (%s)", "plugin", tree_text(model, "plugin"),
               tree_text(model, "plugin_path"));
    print_line("%-16s%.4g %s", "parameters", parameters / (billions ? 1e9 : 1e6),
               billions ? "billion" : "million");
    print_line("%-16s%s (%s); a %sstep reads %s", "weights",
               format_bytes(tree_real(model, "weight_bytes")).text, tree_text(model, "weights"),
               tree_get(model, "embedding") ? "" : "decode ",
               format_bytes(tree_real(model, "decode_bytes")).text);
    print_formats(model);
    print_line("%-16s%s%s", "dtype", tree_text(model, "dtype"),
               tree_bool(model, "exact") ? ", exact" : "");
    print_line("%-16s%s", "vocabulary", tree_text(model, "vocabulary"));
    print_line("%-16s%s", "context", tree_text(model, "max_context"));
    if (tree_get(model, "embedding")) {
        print_embedding(tree_get(model, "embedding"));
    } else {
        print_list("end tokens", tree_get(model, "end_tokens"));
        print_sampling(tree_get(model, "sampling"));
    }
    print_list("capabilities", tree_get(model, "capabilities"));
    print_line("%-16s%s", "graph capture", tree_text(model, "graph_capture"));
}

static void print_refused_tokens(const json_object *tokens) {
    for (size_t i = 0; i < tree_length(tokens); i++) {
        json_object *token = json_object_array_get_idx(tokens, i);
        print_line("%-16s%s: %s", "refused token", tree_text(token, "id"),
                   tree_text(token, "reason"));
    }
}

static void print_adapters(const json_object *model) {
    json_object *adapters = tree_get(model, "adapters");
    for (size_t i = 0; i < tree_length(adapters); i++) {
        json_object *adapter = json_object_array_get_idx(adapters, i);
        print_line("%-16s%s, on %s, with control token %s", "adapter", tree_text(adapter, "name"),
                   tree_integer(model, "streams") > 1 ? "a second stream" : "the model's stream",
                   tree_text(adapter, "control_token"));
    }
}

static void print_drafter(const json_object *drafter) {
    putchar('\n');
    print_line("%-16s%s (%s)", "drafter", tree_text(drafter, "name"),
               tree_text(drafter, "plugin_path"));
    if (*tree_text(drafter, "summary")) {
        print_line("  %-14s%s", "summary", tree_text(drafter, "summary"));
    }
    print_line("  %-14s%s%s a round", "drafts",
               tree_bool(drafter, "adapts") ? "adapts, up to " : "",
               tree_text(drafter, "max_drafts"));
    if (tree_integer(drafter, "vocabulary") > 0) {
        print_line("  %-14s%s", "vocabulary", tree_text(drafter, "vocabulary"));
    }
}

static void print_cache_group(size_t index, const json_object *group) {
    const char *label = tree_text(group, "label");
    putchar('\n');
    print_line("cache group %zu%s%s%s", index,
               tree_bool(group, "drafter") ? " (the drafter's)" : "", *label ? ": " : "", label);
    if (tree_integer(group, "window") > 0) {
        print_line("  %-14s%s of %s tokens", "kind", tree_text(group, "kind"),
                   tree_text(group, "window"));
    } else {
        print_line("  %-14s%s", "kind", tree_text(group, "kind"));
    }
    print_line("  %-14s%s", "layers", tree_text(group, "layers"));
    if (tree_integer(group, "state_bytes") > 0) {
        print_line("  %-14s%s a sequence, in %s", "size",
                   format_bytes(tree_real(group, "state_bytes")).text, tree_text(group, "dtype"));
        return;
    }
    print_line("  %-14s%s query, %s key-value, of size %s", "heads", tree_text(group, "heads"),
               tree_text(group, "kv_heads"), tree_text(group, "head_size"));
    print_line("  %-14s%s a token", "size", format_bytes(tree_real(group, "bytes_per_token")).text);
    print_line("  %-14sblock_size %s, dtype %s, graph_capture %s", "settings",
               tree_text(group, "block_size"), tree_text(group, "dtype"),
               tree_text(group, "graph_capture"));
    print_line("  %-14ssplit_tokens %s, heads_per_task %s", "schedule",
               tree_text(group, "split_tokens"), tree_text(group, "heads_per_task"));
    print_list("  overrides", tree_get(group, "overrides"));
}

static bool same_but_for_numbers(const char *a, const char *b) {
    while (*a || *b) {
        if (isdigit((unsigned char)*a) && isdigit((unsigned char)*b)) {
            a += strspn(a, "0123456789");
            b += strspn(b, "0123456789");
        } else if (*a++ != *b++) {
            return false;
        }
    }
    return true;
}

static bool operations_alike(const json_object *operations, size_t i, size_t k) {
    json_object *a = json_object_array_get_idx(operations, i);
    json_object *b = json_object_array_get_idx(operations, k);
    return strcmp(tree_text(a, "kind"), tree_text(b, "kind")) == 0 &&
           strcmp(tree_text(a, "rows"), tree_text(b, "rows")) == 0 &&
           same_but_for_numbers(tree_text(a, "name"), tree_text(b, "name"));
}

typedef struct repetition {
    size_t length;
    size_t times;
} repetition;

/* The run of operations from start whose repeats cover the most. */
static repetition find_repetition(const json_object *operations, size_t start) {
    enum { LONGEST_RUN = 256 };
    size_t left = tree_length(operations) - start;
    repetition best = {1, 1};
    for (size_t length = 1; length <= LONGEST_RUN && 2 * length <= left; length++) {
        size_t covered = length;
        while (covered < left &&
               operations_alike(operations, start + covered, start + covered - length)) {
            covered++;
        }
        size_t times = covered / length;
        if (times > 1 && times * length > best.times * best.length) {
            best = (repetition){length, times};
        }
    }
    return best;
}

static void print_operations(const json_object *operations) {
    printf("\noperations (%zu)\n", tree_length(operations));
    for (size_t start = 0; start < tree_length(operations);) {
        repetition run = find_repetition(operations, start);
        int indent = run.times > 1 ? 4 : 2;
        if (run.times > 1) {
            printf("  %zu times, of which the first:\n", run.times);
        }
        for (size_t i = start; i < start + run.length; i++) {
            json_object *operation = json_object_array_get_idx(operations, i);
            bool all_rows = strcmp(tree_text(operation, "rows"), "all") == 0;
            print_line("%*s%-*s %-13s%s", indent, "", 26 - indent, tree_text(operation, "kind"),
                       all_rows ? "all rows" : "output rows", tree_text(operation, "name"));
        }
        start += run.length * run.times;
    }
}

static void print_description(const json_object *model) {
    print_summary(model);
    json_object *taps = tree_get(model, "taps");
    for (size_t i = 0; i < tree_length(taps); i++) {
        json_object *tap = json_object_array_get_idx(taps, i);
        print_line("%-16s%s, of width %s", "tap", tree_text(tap, "name"), tree_text(tap, "width"));
    }
    print_refused_tokens(tree_get(model, "refused_tokens"));
    print_adapters(model);
    if (tree_get(model, "drafter")) {
        print_drafter(tree_get(model, "drafter"));
    }
    json_object *groups = tree_get(model, "cache_groups");
    for (size_t i = 0; i < tree_length(groups); i++) {
        print_cache_group(i, json_object_array_get_idx(groups, i));
    }
    print_operations(tree_get(model, "operations"));
    json_object *warnings = tree_get(model, "warnings");
    for (size_t i = 0; i < tree_length(warnings); i++) {
        (void)fputs(i ? "" : "\nwarnings\n", stdout);
        print_line("  %s", tree_text_at(warnings, i));
    }
}

static fr_status inspect(const command_line *line, fr_error *error) {
    session opened = {0};
    fr_status status = session_open(&opened, line, false, error);
    if (status == FR_OK && json_object_object_length(opened.engine_options) > 0) {
        status = FR_FAIL(error, USAGE_ERROR, "inspect starts no engine, so it cannot apply %s",
                         json_object_to_json_string(opened.engine_options));
    }
    if (status == FR_OK && tree_bool(line->flags, "json")) {
        tree_print(opened.description);
    } else if (status == FR_OK) {
        print_description(opened.description);
    }
    session_end(&opened);
    return status;
}

const command inspect_command = {
    .name = "inspect",
    .operands = "MODEL",
    .min_operands = 1,
    .max_operands = 1,
    .summary = "Show how a model would run, without loading or downloading its weights",
    .opens_model = true,
    .run = inspect,
};
