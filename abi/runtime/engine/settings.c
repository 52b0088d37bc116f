#include "engine/settings.h"

#include "support/msgpack_json.h"
#include "support/options.h"

#include <ferrule/kit/error.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_CACHE_TOKENS = 1 << 30, MAX_BLOCK_SIZE = 1 << 16 };
enum { MIN_IDLE_BYTES = 96 * 1000 * 1000, IDLE_PERCENT_OF_WEIGHTS = 10 };

typedef struct engine_options {
    int32_t cache_tokens;     /* 0 if not given */
    json_object *block_sizes; /* a number, a list of them, or NULL */
    int32_t max_queue;
    bool prefix_cache;
    bool warm_up;
    bool overlap_given;
    bool overlap;
} engine_options;

static fr_status read_options(const fr_buffer *msgpack, engine_options *options, fr_error *error) {
    options_reader reader;
    options_start(&reader, msgpack, error);
    options->cache_tokens = options_integer(&reader, "cache_tokens", 1, MAX_CACHE_TOKENS, 0);
    if (json_object_is_type(json_find(reader.map, "block_size"), json_type_array)) {
        options_list(&reader, "block_size");
    } else {
        options_integer(&reader, "block_size", 1, MAX_BLOCK_SIZE, 0);
    }
    options->block_sizes = json_object_get(json_find(reader.map, "block_size"));
    options->prefix_cache = options_bool(&reader, "prefix_cache", true);
    options->max_queue = options_integer(&reader, "max_queue", 1, INT32_MAX, INT32_MAX);
    options->warm_up = options_bool(&reader, "warm_up", false);
    options->overlap = options_bool(&reader, "overlap", false);
    options->overlap_given = json_find(reader.map, "overlap") != NULL;
    return options_finish(&reader);
}

static fr_status describe(const fr_model *model, json_object **description, fr_error *error) {
    fr_buffer msgpack;
    FR_TRY(fr_model_describe(model, &msgpack, error));
    fr_status status = msgpack_decode(&msgpack, description, error);
    fr_buffer_free(&msgpack);
    return status;
}

static int32_t integer_at(json_object *map, const char *path) {
    return json_object_get_int(json_find(map, path));
}

static fr_status read_end_tokens(engine_settings *settings, json_object *list, fr_error *error) {
    size_t count = json_object_array_length(list);
    settings->end_tokens = calloc(count + 1, sizeof *settings->end_tokens);
    if (!settings->end_tokens) {
        return FR_FAIL_MEMORY(error);
    }
    for (size_t i = 0; i < count; i++) {
        settings->end_tokens[i] = json_object_get_int(json_object_array_get_idx(list, i));
    }
    settings->end_token_count = (int32_t)count;
    return FR_OK;
}

static fr_status read_block_size(json_object *given, size_t index, size_t count, int32_t *size,
                                 fr_error *error) {
    json_object *own = given;
    if (json_object_is_type(given, json_type_array)) {
        own = json_object_array_length(given) == count ? json_object_array_get_idx(given, index)
                                                       : NULL;
    }
    int64_t value = json_object_is_type(own, json_type_int) ? json_object_get_int64(own) : 0;
    if (value < 1 || value > MAX_BLOCK_SIZE) {
        return FR_FAIL(error, FR_INVALID_ARGUMENT,
                       "block_size is %s, but must hold a size from 1 to %d for each of %zu groups",
                       json_text(given), MAX_BLOCK_SIZE, count);
    }
    *size = (int32_t)value;
    return FR_OK;
}

static fr_status read_groups(engine_settings *settings, json_object *list, json_object *block_sizes,
                             fr_error *error) {
    size_t count = json_object_array_length(list);
    settings->groups = calloc(count + 1, sizeof *settings->groups);
    if (!settings->groups) {
        return FR_FAIL_MEMORY(error);
    }
    for (size_t i = 0; i < count; i++) {
        json_object *group = json_object_array_get_idx(list, i);
        settings->groups[i] = (group_settings){
            .block_size = integer_at(group, "block_size"),
            .window = integer_at(group, "window"),
            .lookahead = integer_at(group, "drafter"),
            .bytes_per_token = json_object_get_int64(json_find(group, "bytes_per_token")),
        };
        if (block_sizes) {
            FR_TRY(read_block_size(block_sizes, i, count, &settings->groups[i].block_size, error));
        }
    }
    settings->group_count = (int32_t)count;
    return FR_OK;
}

/* What lets one request of any length advance. It may be a step ahead, and across a boundary. */
static int64_t least_window_tokens(const group_settings *group) {
    return ((int64_t)blocks_for(group->window + 1, group->block_size) + 1) * group->block_size;
}

typedef int32_t (*group_share)(const engine_settings *, const group_settings *, int32_t tokens);

static int32_t equal_share(const engine_settings *settings, const group_settings *group,
                           int32_t tokens) {
    (void)settings;
    (void)group;
    return tokens;
}

/* A window needs little for the first full context, and as much as any group for short requests. */
static int32_t share_by_need(const engine_settings *settings, const group_settings *group,
                             int32_t tokens) {
    int32_t beyond_context = tokens - settings->max_context;
    int64_t need = least_window_tokens(group) + settings->max_batch_tokens +
                   (beyond_context > tokens / 8 ? beyond_context : tokens / 8);
    return group->window && need < tokens ? (int32_t)need : tokens;
}

static uint64_t cache_bytes(const engine_settings *settings, group_share share, int32_t tokens) {
    uint64_t bytes = 0;
    for (int32_t g = 0; g < settings->group_count; g++) {
        const group_settings *group = &settings->groups[g];
        int32_t blocks = blocks_for(share(settings, group, tokens), group->block_size);
        uint64_t with_null = (uint64_t)blocks + 1;
        bytes += with_null * (uint64_t)group->block_size * (uint64_t)group->bytes_per_token;
    }
    return bytes;
}

static int32_t tokens_within(const engine_settings *settings, group_share share, uint64_t budget) {
    int32_t fits = 0;
    int32_t too_many = MAX_CACHE_TOKENS + 1;
    while (too_many - fits > 1) {
        int32_t middle = fits + (too_many - fits) / 2;
        if (cache_bytes(settings, share, middle) <= budget) {
            fits = middle;
        } else {
            too_many = middle;
        }
    }
    return fits;
}

static void divide_cache(engine_settings *settings, group_share share, int32_t tokens) {
    for (int32_t g = 0; g < settings->group_count; g++) {
        group_settings *group = &settings->groups[g];
        group->tokens = share(settings, group, tokens);
        bool slides = group->window && group->tokens >= least_window_tokens(group);
        if (!slides && group->tokens < settings->max_length) {
            settings->max_length = group->tokens;
        }
        if (group->tokens > settings->cache_tokens) {
            settings->cache_tokens = group->tokens;
        }
    }
}

static fr_status size_cache(engine_settings *settings, fr_model *model, int32_t asked,
                            bool fill_budget, fr_error *error) {
    uint64_t budget;
    FR_TRY(fr_model_cache_budget(model, &budget, error));
    group_share share = asked ? equal_share : share_by_need;
    int32_t most = tokens_within(settings, share, budget);
    if (most == 0) {
        return FR_FAIL(error, FR_OUT_OF_MEMORY,
                       "the smallest cache takes %" PRIu64 " bytes, and only %" PRIu64
                       " are left beside the model",
                       cache_bytes(settings, share, 1), budget);
    }
    if (asked > most) {
        return FR_FAIL(error, FR_OUT_OF_MEMORY,
                       "cache_tokens is %d, but the %" PRIu64 " bytes left beside the model hold "
                       "%d; lower it or raise memory_fraction",
                       asked, budget, most);
    }
    int64_t usable = (int64_t)settings->max_sequences * settings->max_context;
    int32_t chosen = fill_budget || most < usable ? most : (int32_t)usable;
    divide_cache(settings, share, asked ? asked : chosen);
    return FR_OK;
}

/* A CPU block takes memory from its first use, so unused prefixes would grow the process. */
static int32_t idle_allowance(const engine_settings *settings, json_object *description) {
    uint64_t weight_bytes = json_object_get_uint64(json_find(description, "weight_bytes"));
    uint64_t share = weight_bytes / 100 * IDLE_PERCENT_OF_WEIGHTS;
    int32_t tokens =
        tokens_within(settings, equal_share, share > MIN_IDLE_BYTES ? share : MIN_IDLE_BYTES);
    return tokens > 0 ? tokens : 1;
}

static fr_status resolve(engine_settings *settings, fr_model *model, json_object *description,
                         const engine_options *options, fr_error *error) {
    const char *device = json_object_get_string(json_find(description, "device.kind"));
    bool on_cpu = strcmp(device, "cpu") == 0;
    int32_t max_drafts = integer_at(description, "drafter.max_drafts");
    if (max_drafts && options->overlap) {
        return FR_FAIL(
            error, FR_UNSUPPORTED,
            "overlap cannot be used with a drafter, whose next step needs this one's result");
    }
    *settings = (engine_settings){
        .vocabulary = integer_at(description, "vocabulary"),
        .max_context = integer_at(description, "max_context"),
        .max_length = integer_at(description, "max_context"),
        .max_batch_tokens = integer_at(description, "limits.max_batch_tokens"),
        .max_sequences = integer_at(description, "limits.max_sequences"),
        .max_outputs = integer_at(description, "limits.max_outputs"),
        .max_queue = options->max_queue,
        .max_drafts = max_drafts,
        .routes = json_object_get_boolean(json_find(description, "routes")),
        .prefix_cache = options->prefix_cache,
        /* A CPU step is over when its call returns, so running ahead would only delay tokens. */
        .overlap = options->overlap_given ? options->overlap : !on_cpu && !max_drafts,
    };
    FR_TRY(read_end_tokens(settings, json_find(description, "end_tokens"), error));
    FR_TRY(
        read_groups(settings, json_find(description, "cache_groups"), options->block_sizes, error));
    if (settings->group_count == 0) {
        return FR_OK;
    }
    bool fill_budget = json_find(description, "limits.memory_fraction") != NULL;
    if (on_cpu && !fill_budget && options->cache_tokens == 0) {
        settings->idle_tokens = idle_allowance(settings, description);
    }
    return size_cache(settings, model, options->cache_tokens, fill_budget, error);
}

static fr_status allocate_cache(const engine_settings *settings, fr_model *model, fr_error *error) {
    size_t count = (size_t)settings->group_count;
    int32_t *block_counts = calloc(3 * count + 1, sizeof *block_counts);
    if (!block_counts) {
        return FR_FAIL_MEMORY(error);
    }
    int32_t *arenas = block_counts + count;
    int32_t *block_sizes = arenas + count;
    for (int32_t g = 0; g < settings->group_count; g++) {
        arenas[g] = g;
        block_sizes[g] = settings->groups[g].block_size;
        block_counts[g] = blocks_for(settings->groups[g].tokens, block_sizes[g]) + 1;
    }
    fr_cache_layout layout = {FR_SIZED(fr_cache_layout), .arena_count = settings->group_count,
                              .block_counts = block_counts, .arenas = arenas,
                              .block_sizes = block_sizes};
    fr_status status = fr_model_allocate_cache(model, &layout, error);
    free(block_counts);
    return status;
}

static fr_status apply(engine_settings *settings, fr_model *model, const engine_options *given,
                       fr_error *error) {
    FR_TRY(fr_model_load(model, error));
    json_object *description;
    FR_TRY(describe(model, &description, error));
    fr_status status = resolve(settings, model, description, given, error);
    json_object_put(description);
    FR_TRY(status);
    FR_TRY(allocate_cache(settings, model, error));
    return given->warm_up ? fr_model_warm_up(model, error) : FR_OK;
}

fr_status engine_settings_apply(engine_settings *settings, fr_model *model,
                                const fr_buffer *options, fr_error *error) {
    *settings = (engine_settings){0};
    engine_options given;
    fr_status status = read_options(options, &given, error);
    if (status == FR_OK) {
        status = apply(settings, model, &given, error);
    }
    json_object_put(given.block_sizes);
    return status;
}

void engine_settings_free(engine_settings *settings) {
    free(settings->groups);
    free(settings->end_tokens);
}
