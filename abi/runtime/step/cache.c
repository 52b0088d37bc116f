/* The paged cache: its budget, its arenas, and whole-page operations. */
#include "step/model.h"
#include "support/boundary.h"

#include <stdlib.h>

enum { PAGE_ALIGNMENT = 256, ARENA_ALIGNMENT = 4096 };

/* Of free memory. The CPU's is shared with everything else on the machine. */
static const double default_gpu_share = 0.9;
static const double default_cpu_share = 0.5;

static void free_layout(model_cache *cache) {
    for (int32_t i = 0; cache->arenas && i < cache->arena_count; i++) {
        free(cache->arenas[i].writers);
    }
    free(cache->arenas);
    free(cache->group_arenas);
    free(cache->groups);
    free(cache->table_starts);
    free(cache->blocks);
    *cache = (model_cache){0};
}

void model_release_cache(fr_model *model) {
    tensor_table_resize(&model->table, model->device, TENSOR_CACHE, 0, NULL);
    tensor_table_resize(&model->table, model->device, TENSOR_SCRATCH, 0, NULL);
    free_layout(&model->cache);
    model->routing.is_guess = false;
}

static fr_status choose_block_size(const cache_group *group, size_t index,
                                   const int32_t *block_sizes, int32_t *size, fr_error *error) {
    *size = block_sizes ? block_sizes[index] : group->shape.block_size;
    if (*size < 1 || *size > MAX_BLOCK_SIZE) {
        return FR_FAIL(error, FR_INVALID_ARGUMENT,
                       "cache group %zu has block size %d; the range is 1 to %d", index, *size,
                       MAX_BLOCK_SIZE);
    }
    if (group->overrides.block_size && *size != group->overrides.block_size) {
        return FR_FAIL(
            error, FR_UNSUPPORTED,
            "the plugin fixes the block size of cache group %zu at %d, so it cannot be %d", index,
            group->overrides.block_size, *size);
    }
    return FR_OK;
}

/* Fills the groups and the program, without pages. */
static fr_status describe_program(const fr_model *model, const int32_t *block_sizes,
                                  model_cache *cache, fr_error *error) {
    const graph *g = &model->graph;
    cache->groups = calloc(g->groups.count + 1, sizeof *cache->groups);
    if (!cache->groups) {
        return FR_FAIL_MEMORY(error);
    }
    size_t max_blocks = 0;
    for (size_t i = 0; i < g->groups.count; i++) {
        frk_cache_group *group = &cache->groups[i];
        *group = g->groups.items[i].shape;
        if (group->state_floats) {
            max_blocks += (size_t)model->max_sequences + (size_t)model->max_rows[FRK_ALL_ROWS];
            continue;
        }
        FR_TRY(choose_block_size(&g->groups.items[i], i, block_sizes, &group->block_size, error));
        max_blocks += (size_t)model->max_sequences * (size_t)(g->context / group->block_size + 1);
    }
    cache->program = (frk_program){
        .ops = model->program.ops.items,
        .op_count = (int32_t)model->program.ops.count,
        .groups = cache->groups,
        .group_count = (int32_t)g->groups.count,
        .logits = model->program.logits,
        .drafter = program_drafter(&model->program),
        .max_rows = {model->row_capacity[FRK_ALL_ROWS], model->row_capacity[FRK_OUTPUT_ROWS]},
        .max_sequences = model->max_sequences,
        .max_context = g->context,
        .max_blocks = max_blocks < MAX_STEP_BLOCKS ? max_blocks : MAX_STEP_BLOCKS,
        .has_shadows = g->has_shadows,
        .whole_sequences = g->whole_sequences,
    };
    return FR_OK;
}

static size_t workspace_offset(const fr_model *model) {
    return frk_round_up(model->activation_bytes, ARENA_ALIGNMENT);
}

static size_t scratch_bytes(const fr_model *model, const model_cache *cache) {
    return workspace_offset(model) +
           model->device.backend->workspace_bytes(model->device.handle, &cache->program);
}

fr_status fr_model_cache_budget(fr_model *model, uint64_t *bytes, fr_error *error) {
    REQUIRE_ARGUMENT(bytes, error);
    FR_TRY(model_check_loaded(model, error));
    frk_device_info info;
    FR_TRY(model->device.backend->describe(model->device.handle, &info, error));
    model_cache trial = {0};
    fr_status status = describe_program(model, NULL, &trial, error);
    double scratch = status == FR_OK ? (double)scratch_bytes(model, &trial) : 0;
    free_layout(&trial);
    FR_TRY(status);

    const tensor_region *regions = model->table.regions;
    double weights = (double)(model->table.mapped_bytes + regions[TENSOR_WEIGHT].bytes +
                              regions[TENSOR_CONSTANT].bytes + regions[TENSOR_DERIVED].bytes +
                              adapters_bytes(model));
    bool on_cpu = model->device.backend->uses_host_memory;
    /* On the CPU, mapped weights and untouched regions still count as free. */
    double room = (double)info.free_bytes - scratch +
                  (on_cpu ? -(double)model->table.mapped_bytes
                          : (double)(regions[TENSOR_SCRATCH].bytes + regions[TENSOR_CACHE].bytes));
    double fraction = model->settings.memory_fraction;
    double budget = fraction > 0 ? fraction * (double)info.total_bytes - weights - scratch
                                 : room * (on_cpu ? default_cpu_share : default_gpu_share);
    if (fraction > 0 && (budget < 0 || budget > room)) {
        return FR_FAIL(error, FR_OUT_OF_MEMORY,
                       "memory_fraction %g is %.2f GB of %s, but weights and scratch take %.2f GB "
                       "and %.2f GB more is free",
                       fraction, fraction * (double)info.total_bytes / 1e9, info.name,
                       (weights + scratch) / 1e9, fmax(room, 0) / 1e9);
    }
    *bytes = (uint64_t)fmax(budget, 0);
    return FR_OK;
}

static fr_status size_arenas(const fr_model *model, const fr_cache_layout *layout,
                             model_cache *cache, size_t *total, fr_error *error) {
    size_t group_count = model->graph.groups.count;
    if (layout->arena_count < 0 || (layout->arena_count > 0 && !layout->block_counts)) {
        return FR_FAIL(error, FR_INVALID_ARGUMENT, "the cache layout lacks its block counts");
    }
    cache->arena_count = layout->arena_count;
    cache->arenas = calloc((size_t)layout->arena_count + 1, sizeof *cache->arenas);
    cache->group_arenas = calloc(group_count + 1, sizeof *cache->group_arenas);
    if (!cache->arenas || !cache->group_arenas) {
        return FR_FAIL_MEMORY(error);
    }
    for (size_t i = 0; i < group_count; i++) {
        int32_t index = cache->group_arenas[i] = layout->arenas ? layout->arenas[i] : 0;
        if (index < 0 || index >= layout->arena_count) {
            return FR_FAIL(error, FR_INVALID_ARGUMENT,
                           "cache group %zu is in arena %d, but there are %d", i, index,
                           layout->arena_count);
        }
        const cache_group *group = &model->graph.groups.items[i];
        size_t block_bytes = cache_group_token_bytes(group) * (size_t)cache->groups[i].block_size +
                             cache_group_state_bytes(group);
        if (block_bytes > cache->arenas[index].page_bytes) {
            cache->arenas[index].page_bytes = frk_round_up(block_bytes, PAGE_ALIGNMENT);
        }
    }
    for (int32_t i = 0; i < layout->arena_count; i++) {
        cache_arena *arena = &cache->arenas[i];
        size_t bytes;
        arena->block_count = layout->block_counts[i];
        if (arena->block_count < 2 ||
            __builtin_mul_overflow(arena->page_bytes, (size_t)arena->block_count, &bytes) ||
            bytes > PTRDIFF_MAX - *total) {
            return FR_FAIL(error, FR_INVALID_ARGUMENT,
                           "arena %d cannot have %d blocks; it needs the null block and one more",
                           i, arena->block_count);
        }
        *total += bytes;
    }
    return FR_OK;
}

static fr_status lay_out(const fr_model *model, const fr_cache_layout *layout, model_cache *cache,
                         size_t *total, fr_error *error) {
    FR_TRY(describe_program(model, layout->block_sizes, cache, error));
    FR_TRY(size_arenas(model, layout, cache, total, error));
    for (int32_t g = 0; cache->groups[g].state_floats; g++) {
        cache_arena *arena = &cache->arenas[cache->group_arenas[g]];
        if (!arena->writers) {
            arena->writers = calloc((size_t)arena->block_count + 1, sizeof *arena->writers);
        }
        if (!arena->writers) {
            return FR_FAIL_MEMORY(error);
        }
    }
    size_t tables = model->graph.groups.count * (size_t)model->max_sequences;
    cache->table_starts = malloc((tables + 1) * sizeof *cache->table_starts);
    cache->blocks = malloc((cache->program.max_blocks + 1) * sizeof *cache->blocks);
    return cache->table_starts && cache->blocks ? FR_OK : FR_FAIL_MEMORY(error);
}

fr_status device_poison(device on, char *pages, size_t bytes, fr_error *error) {
    FR_TRY(on.backend->upload(on.handle, pages, &(uint32_t){UINT32_MAX}, sizeof(uint32_t), error));
    for (size_t done = sizeof(uint32_t); done < bytes; done *= 2) {
        size_t count = done < bytes - done ? done : bytes - done;
        FR_TRY(on.backend->copy(on.handle, pages + done, pages, count, error));
    }
    return FR_OK;
}

static fr_status allocate(fr_model *model, size_t cache_bytes, fr_error *error) {
    model_cache *cache = &model->cache;
    tensor_table *table = &model->table;
    device on = model->device;
    FR_TRY(tensor_table_resize(table, on, TENSOR_SCRATCH, scratch_bytes(model, cache), error));
    FR_TRY(tensor_table_resize(table, on, TENSOR_CACHE, cache_bytes, error));
    char *pages = table->regions[TENSOR_CACHE].base;
    if (model->settings.poison_cache && cache_bytes > 0) {
        FR_TRY(device_poison(on, pages, cache_bytes, error));
    }
    for (int32_t i = 0; pages && i < cache->arena_count; i++) {
        cache->arenas[i].pages = pages;
        pages += cache->arenas[i].page_bytes * (size_t)cache->arenas[i].block_count;
    }
    for (int32_t i = 0; i < cache->program.group_count; i++) {
        cache->groups[i].pages = cache->arenas[cache->group_arenas[i]].pages;
        cache->groups[i].page_bytes = cache->arenas[cache->group_arenas[i]].page_bytes;
    }
    char *scratch = table->regions[TENSOR_SCRATCH].base;
    FR_TRY(program_bind(&model->program, scratch, !on.backend->uses_host_memory, error));
    cache->program.ops = model->program.ops.items;
    cache->program.logits = model->program.logits;
    cache->program.drafter = program_drafter(&model->program);
    return on.backend->prepare(on.handle, &cache->program, scratch + workspace_offset(model),
                               error);
}

fr_status model_check_no_step_held(const fr_model *model, fr_error *error) {
    for (int32_t slot = 0; slot < FRK_SLOTS; slot++) {
        if (model->steps[slot].held) {
            return FR_FAIL(error, FR_WRONG_STATE, "a step is still held; release it first");
        }
    }
    return FR_OK;
}

fr_status fr_model_allocate_cache(fr_model *model, const fr_cache_layout *layout, fr_error *error) {
    fr_cache_layout given;
    FR_TRY(model_check_loaded(model, error));
    FR_TRY(import_struct(&given, sizeof given, layout, "fr_cache_layout", error));
    FR_TRY(model_check_no_step_held(model, error));
    FR_TRY(model_check_awake(model, FR_WAKE_ALL, error));
    model_cache cache = {0};
    size_t bytes = 0;
    fr_status status = lay_out(model, &given, &cache, &bytes, error);
    if (status != FR_OK) {
        free_layout(&cache);
        return status;
    }
    model_release_cache(model);
    model->cache = cache;
    for (int32_t slot = 0; slot < FRK_SLOTS; slot++) {
        model->steps[slot].sampled = false;
    }
    status = allocate(model, bytes, error);
    if (status == FR_OK) {
        model->cache.ready = true;
    } else {
        model_release_cache(model);
    }
    return status;
}

fr_status model_check_ready(const fr_model *model, fr_error *error) {
    FR_TRY(model_check_loaded(model, error));
    if (!model->cache.ready) {
        return FR_FAIL(error, FR_WRONG_STATE,
                       "the model has no cache; call fr_model_allocate_cache first");
    }
    return model_check_whole(model, error);
}

fr_status fr_model_warm_up(fr_model *model, fr_error *error) {
    FR_TRY(model_check_ready(model, error));
    FR_TRY(model_check_no_step_held(model, error));
    model->cache.program.has_adapters = model->adapters.all.count > 0;
    bool may_capture = model->settings.graphs && model->graph.graph_capture != FR_CAPTURE_NEVER;
    return model->device.backend->warm_up(model->device.handle, may_capture, error);
}

static fr_status check_blocks(const fr_model *model, int32_t arena, const int32_t *blocks,
                              int32_t count, fr_error *error) {
    FR_TRY(model_check_ready(model, error));
    if (arena < 0 || arena >= model->cache.arena_count || count < 0 || (count > 0 && !blocks)) {
        return FR_FAIL(error, FR_INVALID_ARGUMENT, "there is no arena %d, or no list of %d blocks",
                       arena, count);
    }
    int32_t block_count = model->cache.arenas[arena].block_count;
    for (int32_t i = 0; i < count; i++) {
        if (blocks[i] < 1 || blocks[i] >= block_count) {
            return FR_FAIL(error, FR_INVALID_ARGUMENT, "block id %d is not in the range 1 to %d",
                           blocks[i], block_count - 1);
        }
    }
    return FR_OK;
}

fr_status fr_cache_copy_blocks(fr_model *model, int32_t arena, const int32_t *sources,
                               const int32_t *destinations, int32_t count, fr_error *error) {
    FR_TRY(check_blocks(model, arena, sources, count, error));
    FR_TRY(check_blocks(model, arena, destinations, count, error));
    FR_TRY(routing_settle(model, error));
    char *pages = model->cache.arenas[arena].pages;
    size_t bytes = model->cache.arenas[arena].page_bytes;
    for (int32_t i = 0; bytes > 0 && i < count; i++) {
        if (sources[i] != destinations[i]) {
            FR_TRY(model->device.backend->copy(model->device.handle,
                                               pages + (size_t)destinations[i] * bytes,
                                               pages + (size_t)sources[i] * bytes, bytes, error));
        }
    }
    return FR_OK;
}
