#include "engine/cache_size.h"

#include <ferrule/kit/error.h>
#include <inttypes.h>

enum {
    MIN_IDLE_BYTES = 96 * 1000 * 1000,
    IDLE_PERCENT_OF_WEIGHTS = 10,
    STATES_PER_SEQUENCE = 3, /* its own, and snapshots of its prompt and its reply */
    TOKENS_PER_STATE = 1024, /* when memory is short of both */
    ASKED_TOKENS_PER_STATE = 64,
    FEW_STATES = 8,
};

static uint64_t least(uint64_t a, uint64_t b) { return a < b ? a : b; }
static uint64_t most_of(uint64_t a, uint64_t b) { return a > b ? a : b; }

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

static fr_status size_groups(engine_settings *settings, uint64_t budget, int32_t asked,
                             bool fill_budget, fr_error *error) {
    group_share share = asked ? equal_share : share_by_need;
    int32_t most = tokens_within(settings, share, budget);
    if (most == 0) {
        return FR_FAIL(error, FR_OUT_OF_MEMORY,
                       "the smallest cache takes %" PRIu64 " bytes of memory, and only %" PRIu64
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

/* Leaves the other groups what was asked for them or, with up to half of the budget, a context. */
static uint64_t states_within(const engine_settings *settings, uint64_t budget, int32_t tokens) {
    uint64_t bytes = (uint64_t)settings->states.bytes;
    uint64_t for_tokens =
        tokens ? cache_bytes(settings, equal_share, tokens)
               : least(cache_bytes(settings, share_by_need, settings->max_context), budget / 2);
    uint64_t room = budget - least(budget, for_tokens + bytes);
    if (tokens) {
        return least(room / bytes, most_of((uint64_t)tokens / ASKED_TOKENS_PER_STATE, FEW_STATES));
    }
    return room / (bytes + cache_bytes(settings, equal_share, TOKENS_PER_STATE));
}

/* Takes their bytes, with the null block's, from the budget. */
static fr_status size_states(engine_settings *settings, cache_request request, uint64_t *budget,
                             fr_error *error) {
    uint64_t wanted =
        (uint64_t)settings->max_sequences * (uint64_t)(STATES_PER_SEQUENCE + settings->max_drafts);
    uint64_t count =
        request.states
            ? (uint64_t)request.states
            : most_of(least(wanted, states_within(settings, *budget, request.tokens)), 1);
    uint64_t bytes = (count + 1) * (uint64_t)settings->states.bytes;
    if (bytes > *budget) {
        return FR_FAIL(error, FR_OUT_OF_MEMORY,
                       "%" PRIu64 " recurrent states (cache_states) take %" PRIu64
                       " bytes of memory, and only %" PRIu64 " are left beside the model",
                       count, bytes, *budget);
    }
    settings->states.count = (int32_t)count;
    *budget -= bytes;
    return FR_OK;
}

/* A CPU block takes memory from its first use, so unused prefixes would grow the process. */
static void limit_idle(engine_settings *settings, cache_request request) {
    uint64_t bytes = most_of(request.weight_bytes / 100 * IDLE_PERCENT_OF_WEIGHTS, MIN_IDLE_BYTES);
    if (!request.tokens) {
        settings->idle_tokens =
            (int32_t)most_of((uint64_t)tokens_within(settings, equal_share, bytes), 1);
    }
    if (!request.states && settings->states.groups) {
        settings->states.most_idle =
            (int32_t)most_of(bytes / (uint64_t)settings->states.bytes, FEW_STATES / 2);
    }
}

fr_status size_cache(engine_settings *settings, fr_model *model, cache_request request,
                     fr_error *error) {
    if (settings->group_count == 0 && settings->states.groups == 0) {
        return FR_OK;
    }
    uint64_t budget;
    FR_TRY(fr_model_cache_budget(model, &budget, error));
    if (request.on_cpu && !request.fills_budget) {
        limit_idle(settings, request);
    }
    if (settings->states.groups > 0) {
        FR_TRY(size_states(settings, request, &budget, error));
    }
    return settings->group_count > 0
               ? size_groups(settings, budget, request.tokens, request.fills_budget, error)
               : FR_OK;
}
