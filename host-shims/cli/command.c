#include "command.h"

#include "terminal.h"

#include <ctype.h>
#include <errno.h>
#include <ferrule/kit/error.h>
#include <getopt.h>
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

static const flag model_flags[] = {
    {"device", FLAG_TEXT, "NAME", "auto, cpu, cuda or cuda:N"},
    {"dtype", FLAG_TEXT, "NAME", "auto, float32 or bfloat16"},
    {"quantize", FLAG_TEXT, "NAME", "quantise the weights as they load: fp8, q8_0 or q4_0"},
    {"exact", FLAG_SWITCH, NULL, "on CUDA, make the logits independent of batching"},
    {"threads", FLAG_COUNT, "N", "CPU threads (default: all usable cores)"},
    {"max-context", FLAG_COUNT, "N", "the longest sequence (default: the model's)"},
    {"dummy-weights", FLAG_SWITCH, NULL, "make random weights and read no weight file"},
    {"draft", FLAG_TEXT, "MODEL", "speculate with this head, or with a drafter such as ngram"},
    {"draft-tokens", FLAG_COUNT, "N", "drafts in each round (default: adapts)"},
    {"option", FLAG_PAIRS, "KEY=VALUE", "any other model or engine option; repeatable"},
    {0},
};

static const flag general_flags[] = {
    {"plugin", FLAG_TEXTS, "PATH", "a plugin, or a folder of them, to search first; repeatable"},
    {"json", FLAG_SWITCH, NULL, "print one line of JSON"},
    {"help", FLAG_SWITCH, NULL, "print this help"},
    {0},
};

bool parse_unsigned(const char *text, uint64_t highest, uint64_t *value) {
    char *end;
    errno = 0;
    *value = strtoull(text, &end, 10);
    return isdigit((unsigned char)*text) && !*end && errno == 0 && *value <= highest;
}

static fr_status read_integer(const flag *which, const char *text, json_object **value,
                              fr_error *error) {
    uint64_t highest = which->kind == FLAG_UINT64 ? UINT64_MAX : INT32_MAX;
    uint64_t number;
    if (!parse_unsigned(text, highest, &number)) {
        return FR_FAIL(error, USAGE_ERROR,
                       "--%s takes a whole number from 0 to %" PRIu64 ", not \"%s\"", which->name,
                       highest, text);
    }
    *value = allocated(json_object_new_uint64(number));
    return FR_OK;
}

static fr_status read_real(const flag *which, const char *text, json_object **value,
                           fr_error *error) {
    char *end;
    double number = strtod(text, &end);
    if (end == text || *end || !isfinite(number)) {
        return FR_FAIL(error, USAGE_ERROR, "--%s takes a number, not \"%s\"", which->name, text);
    }
    *value = tree_new_real(number);
    return FR_OK;
}

static fr_status add_counts(const flag *which, const char *text, json_object *list,
                            fr_error *error) {
    char *copy = allocated(strdup(text));
    fr_status status = FR_OK;
    for (char *rest = copy; rest && status == FR_OK;) {
        json_object *item = NULL;
        status = read_integer(which, strsep(&rest, ","), &item, error);
        tree_append(list, item);
    }
    free(copy);
    return status;
}

static json_object *json_or_string(const char *text) {
    json_tokener *tokener = allocated(json_tokener_new());
    size_t size = strlen(text);
    json_object *value = json_tokener_parse_ex(tokener, text, (int)size + 1);
    if (json_tokener_get_error(tokener) != json_tokener_success ||
        json_tokener_get_parse_end(tokener) < size) {
        json_object_put(value);
        value = allocated(json_object_new_string(text));
    }
    json_tokener_free(tokener);
    return value;
}

static fr_status add_pair(const flag *which, const char *text, json_object *map, fr_error *error) {
    const char *equals = strchr(text, '=');
    if (!equals || equals == text) {
        return FR_FAIL(error, USAGE_ERROR, "--%s takes %s, not \"%s\"", which->name,
                       which->placeholder, text);
    }
    char *key = allocated(strndup(text, (size_t)(equals - text)));
    tree_set(map, key, json_or_string(equals + 1));
    free(key);
    return FR_OK;
}

/* What earlier uses of a repeatable flag left under the key, or else a new container. */
static json_object *container(json_object *values, const char *key, json_object *(*create)(void)) {
    if (!tree_get(values, key)) {
        tree_set(values, key, create());
    }
    return tree_get(values, key);
}

static fr_status store(const flag *which, const char *text, json_object *values, fr_error *error) {
    char key[32];
    (void)snprintf(key, sizeof key, "%s", which->name);
    for (char *dash = strchr(key, '-'); dash; dash = strchr(dash, '-')) {
        *dash = '_';
    }
    json_object *value = NULL;
    switch (which->kind) {
    case FLAG_SWITCH:
        value = allocated(json_object_new_boolean(true));
        break;
    case FLAG_TEXT:
        value = allocated(json_object_new_string(text));
        break;
    case FLAG_REAL:
        FR_TRY(read_real(which, text, &value, error));
        break;
    case FLAG_COUNT:
    case FLAG_UINT64:
        FR_TRY(read_integer(which, text, &value, error));
        break;
    case FLAG_TEXTS:
        tree_append(container(values, key, tree_new_list), allocated(json_object_new_string(text)));
        return FR_OK;
    case FLAG_COUNTS:
        return add_counts(which, text, container(values, key, tree_new_list), error);
    case FLAG_PAIRS:
        return add_pair(which, text, container(values, key, tree_new_map), error);
    }
    tree_set(values, key, value);
    return FR_OK;
}

/* getopt_long returns a flag's index plus FIRST_FLAG, which is above its own codes. */
enum { MAX_FLAGS = 64, FIRST_FLAG = 256, OPERAND = 1 };

typedef struct flag_index {
    struct option options[MAX_FLAGS + 1];
    const flag *flags[MAX_FLAGS];
    json_object *destinations[MAX_FLAGS];
    int count;
} flag_index;

static void index_flags(flag_index *index, const flag *table, json_object *destination) {
    for (; table && table->name && index->count < MAX_FLAGS; table++) {
        int i = index->count++;
        int argument = table->kind == FLAG_SWITCH ? no_argument : required_argument;
        index->options[i] = (struct option){table->name, argument, NULL, FIRST_FLAG + i};
        index->flags[i] = table;
        index->destinations[i] = destination;
    }
}

static fr_status refuse_word(int code, const char *word, fr_error *error) {
    if (code == ':') {
        return FR_FAIL(error, USAGE_ERROR, "%s needs a value", word);
    }
    if (optopt >= FIRST_FLAG) {
        return FR_FAIL(error, USAGE_ERROR, "%.*s takes no value", (int)strcspn(word, "="), word);
    }
    return FR_FAIL(error, USAGE_ERROR, "unknown flag %s (text that starts with - goes after --)",
                   word);
}

static fr_status parse(const command *chosen, int count, char **words, const command_line *line,
                       fr_error *error) {
    flag_index index = {0};
    index_flags(&index, chosen->flags, line->flags);
    index_flags(&index, general_flags, line->flags);
    index_flags(&index, model_flags, line->model_flags);
    for (;;) {
        const char *word = words[optind];
        int code = getopt_long(count, words, "-:h", index.options, NULL);
        if (code == -1) {
            break;
        }
        if (code == OPERAND) {
            tree_append(line->operands, allocated(json_object_new_string(optarg)));
        } else if (code == 'h') {
            tree_set_integer(line->flags, "help", 1);
        } else if (code >= FIRST_FLAG) {
            int i = code - FIRST_FLAG;
            FR_TRY(store(index.flags[i], optarg, index.destinations[i], error));
        } else {
            return refuse_word(code, word, error);
        }
    }
    for (int i = optind; i < count; i++) {
        tree_append(line->operands, allocated(json_object_new_string(words[i])));
    }
    return FR_OK;
}

static void print_flags(const flag *table) {
    for (; table && table->name; table++) {
        char usage[48];
        (void)snprintf(usage, sizeof usage, "--%s %s", table->name,
                       table->placeholder ? table->placeholder : "");
        printf("  %-26s%s\n", usage, table->help);
    }
}

static void print_help(const command *chosen) {
    printf("Usage: ferrule %s [FLAGS] %s\n\n%s.\n\n", chosen->name, chosen->operands,
           chosen->summary);
    print_flags(chosen->flags);
    print_flags(chosen->opens_model ? model_flags : NULL);
    print_flags(general_flags);
}

static fr_status run_parsed(const command *chosen, const command_line *line, fr_error *error) {
    size_t count = tree_length(line->operands);
    if (tree_bool(line->flags, "help")) {
        print_help(chosen);
        return FR_OK;
    }
    if (count < chosen->min_operands) {
        return FR_FAIL(error, USAGE_ERROR, "%s needs %s", chosen->name, chosen->operands);
    }
    if (count > chosen->max_operands) {
        return FR_FAIL(error, USAGE_ERROR, "unexpected argument \"%s\"",
                       tree_text_at(line->operands, chosen->max_operands));
    }
    return chosen->run(line, error);
}

fr_status command_execute(const command *chosen, int count, char **words, fr_error *error) {
    command_line line = {tree_new_list(), tree_new_map(), tree_new_map()};
    fr_status status = parse(chosen, count, words, &line, error);
    if (status == FR_OK) {
        status = run_parsed(chosen, &line, error);
    }
    json_object_put(line.operands);
    json_object_put(line.flags);
    json_object_put(line.model_flags);
    return status;
}
