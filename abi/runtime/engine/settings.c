#include "engine/settings.h"

#include "engine/cache_size.h"
#include "support/msgpack_json.h"
#include "support/options.h"

#include <ferrule/kit/error.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_BLOCK_SIZE = 1 << 16, MAX_STATES = 1 << 20 };

typedef struct engine_options {
    int32_t cache_tokens;     /* 0 if not given */
    int32_t cache_states;     /* likewise */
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
    options->cache_states = options_integer(&reader, "cache_states", 1, MAX_STATES, 0);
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
    int64_t value;
    if (!json_as_integer(own, &value) || value < 1 || value > MAX_BLOCK_SIZE) {
        return FR_FAIL(error, FR_INVALID_ARGUMENT,
                       "block_size is %s, but must hold a size from 1 to %d for each of %zu groups",
                       json_text(given), MAX_BLOCK_SIZE, count);
    }
    *size = (int32_t)value;
    return FR_OK;
}

/* A snapshot is of use only where every group has a boundary. */
static void space_snapshots(engine_settings *settings, int32_t block_size) {
    int32_t step = settings->states.spacing ? settings->states.spacing : 1;
    settings->states.spacing = step;
    while (settings->states.spacing % block_size &&
           settings->states.spacing < settings->max_context) {
        settings->states.spacing += step;
    }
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
        int32_t block_size = integer_at(group, "block_size");
        if (block_sizes) {
            FR_TRY(read_block_size(block_sizes, i, count, &block_size, error));
        }
        int64_t state_bytes = json_object_get_int64(json_find(group, "state_bytes"));
        if (state_bytes || settings->states.groups) {
            space_snapshots(settings, block_size);
        }
        settings->states.groups += state_bytes > 0;
        settings->states.bytes += state_bytes;
        if (!state_bytes) {
            settings->groups[settings->group_count++] = (group_settings){
                .block_size = block_size,
                .window = integer_at(group, "window"),
                .lookahead = integer_at(group, "drafter"),
                .bytes_per_token = json_object_get_int64(json_find(group, "bytes_per_token")),
            };
        }
    }
    return FR_OK;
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
    cache_request request = {options->cache_tokens, options->cache_states,
                             json_find(description, "limits.memory_fraction") != NULL, on_cpu,
                             json_object_get_uint64(json_find(description, "weight_bytes"))};
    return size_cache(settings, model, request, error);
}

static fr_status allocate_cache(const engine_settings *settings, fr_model *model, fr_error *error) {
    int32_t count = settings->states.groups + settings->group_count;
    int32_t *block_counts = calloc(3 * (size_t)count + 1, sizeof *block_counts);
    if (!block_counts) {
        return FR_FAIL_MEMORY(error);
    }
    int32_t *arenas = block_counts + count;
    int32_t *block_sizes = arenas + count;
    for (int32_t g = 0; g < count; g++) {
        arenas[g] = g;
        block_counts[g] = settings->states.count + 1;
        if (g >= settings->states.groups) {
            const group_settings *group = &settings->groups[g - settings->states.groups];
            block_sizes[g] = group->block_size;
            block_counts[g] = blocks_for(group->tokens, group->block_size) + 1;
        }
    }
    fr_cache_layout layout = {FR_SIZED(fr_cache_layout), count, block_counts, arenas, block_sizes};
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
