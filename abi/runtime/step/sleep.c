/* Giving a model's regions back, and taking them again. */
#include "step/model.h"
#include "support/boundary.h"

#include <stdlib.h>

enum { NEVER_DISCARDED = 3 };

typedef struct sleeper {
    tensor_region *region;
    uint32_t tag;
    int32_t discarding_level;
} sleeper;

typedef ARRAY(sleeper) sleeper_list;

/* `weights_level` discards the table's weights, and what is derived from them. */
static bool add_table(sleeper_list *list, tensor_table *table, int32_t weights_level) {
    for (int kind = 0; kind < TENSOR_CLASS_COUNT; kind++) {
        sleeper each = {&table->regions[kind], FR_WAKE_WEIGHTS,
                        kind == TENSOR_CONSTANT ? NEVER_DISCARDED : weights_level};
        if (kind == TENSOR_SCRATCH || kind == TENSOR_CACHE) {
            each = (sleeper){each.region, FR_WAKE_CACHE, 1};
        }
        if (each.region->base && !ARRAY_PUSH(list, each)) {
            return false;
        }
    }
    return true;
}

/* A loaded adapter's files may be gone, so nothing could bring its weights back. */
static fr_status list_regions(fr_model *model, sleeper_list *list, fr_error *error) {
    adapter_set *adapters = &model->adapters;
    bool listed = add_table(list, &model->table, 2) &&
                  add_table(list, &model->lifecycle.unmapped, 2) &&
                  add_table(list, &adapters->built_in_sites, NEVER_DISCARDED);
    for (size_t i = 0; listed && i < adapters->all.count; i++) {
        listed = add_table(list, &adapters->all.items[i]->table, NEVER_DISCARDED);
    }
    return listed ? FR_OK : FR_FAIL_MEMORY(error);
}

static fr_status back_up(tensor_region *region, device on, fr_error *error) {
    if (!region->backup) {
        void *backup;
        FR_TRY(on.backend->allocate_shared(on.handle, region->bytes, &backup, error));
        region->backup = backup;
    }
    return on.backend->download(on.handle, region->backup, region->base, region->bytes, error);
}

static fr_status fall_asleep(fr_model *model, const sleeper_list *list, int32_t level,
                             fr_error *error) {
    device on = model->device;
    bool stays = on.backend->uses_host_memory; /* what is kept is in host memory already */
    for (size_t i = 0; i < list->count && !stays; i++) {
        if (level < list->items[i].discarding_level && !list->items[i].region->asleep) {
            FR_TRY(back_up(list->items[i].region, on, error));
        }
    }
    for (size_t i = 0; i < list->count; i++) {
        tensor_region *region = list->items[i].region;
        bool discards = level >= list->items[i].discarding_level;
        if (!region->asleep && (discards || !stays)) {
            on.backend->decommit(on.handle, region->base, region->bytes);
            region->asleep = true;
        }
        if (discards) {
            tensor_region_drop_backup(region, on);
        }
    }
    if (level == 2) {
        lifecycle_forget_weights(model);
    }
    for (size_t i = 0; i < model->files.files.count; i++) {
        file_drop_pages(model->files.files.items[i].data, model->files.files.items[i].size);
    }
    for (int32_t slot = 0; slot < FRK_SLOTS; slot++) {
        model->steps[slot].sampled = false;
    }
    model->lifecycle.asleep = FR_WAKE_ALL;
    return FR_OK;
}

fr_status model_settle(fr_model *model, fr_error *error) {
    FR_TRY(model_check_no_step_held(model, error));
    return routing_settle(model, error);
}

fr_status model_sleep(fr_model *model, int32_t level, change_extent extent, fr_error *error) {
    FR_TRY(model_check_loaded(model, error));
    if (level != 1 && level != 2) {
        return FR_FAIL(error, FR_INVALID_ARGUMENT, "the level of sleep must be 1 or 2, not %d",
                       level);
    }
    if (extent == ONLY_CHECK) {
        return FR_OK;
    }
    FR_TRY(model_settle(model, error));
    FR_TRY(level == 2 ? lifecycle_prepare(model, error) : FR_OK);
    sleeper_list list = {0};
    fr_status status = list_regions(model, &list, error);
    if (status == FR_OK) {
        status = fall_asleep(model, &list, level, error);
    }
    free(list.items);
    return status;
}

fr_status fr_model_sleep(fr_model *model, int32_t level, fr_error *error) {
    return model_sleep(model, level, CHECK_AND_CHANGE, error);
}

/* Counts the regions that it has committed, also if it fails. */
static fr_status restore(fr_model *model, const sleeper_list *list, size_t *committed,
                         fr_error *error) {
    device on = model->device;
    for (; *committed < list->count; ++*committed) {
        const tensor_region *region = list->items[*committed].region;
        FR_TRY(on.backend->commit(on.handle, region->base, region->bytes, error));
    }
    for (size_t i = 0; i < list->count; i++) {
        const tensor_region *region = list->items[i].region;
        if (region->backup) {
            FR_TRY(
                on.backend->upload(on.handle, region->base, region->backup, region->bytes, error));
        } else if (model->settings.poison_cache) {
            FR_TRY(device_poison(on, region->base, region->bytes, error));
        }
        if (region == &model->table.regions[TENSOR_SCRATCH]) {
            FR_TRY(on.backend->reset_workspace(on.handle, error));
        }
    }
    return FR_OK;
}

fr_status fr_model_wake(fr_model *model, uint32_t tags, fr_error *error) {
    FR_TRY(model_check_loaded(model, error));
    if (tags & ~(uint32_t)FR_WAKE_ALL) {
        return FR_FAIL(error, FR_INVALID_ARGUMENT, "there are no tags %#x to wake", tags);
    }
    sleeper_list list = {0};
    fr_status status = list_regions(model, &list, error);
    size_t wanted = 0;
    for (size_t i = 0; i < list.count; i++) {
        if (list.items[i].region->asleep && list.items[i].tag & tags) {
            list.items[wanted++] = list.items[i];
        }
    }
    list.count = wanted;
    size_t committed = 0;
    if (status == FR_OK) {
        status = restore(model, &list, &committed, error);
    }
    for (size_t i = 0; i < committed; i++) {
        tensor_region *region = list.items[i].region;
        region->asleep = status != FR_OK;
        if (region->asleep) {
            model->device.backend->decommit(model->device.handle, region->base, region->bytes);
        }
    }
    free(list.items);
    if (status == FR_OK) {
        model->lifecycle.asleep &= ~tags;
    }
    return status;
}

fr_status model_check_awake(const fr_model *model, uint32_t tags, fr_error *error) {
    static const char *const parts[] = {"", "weights", "kv_cache", "weights and kv_cache"};
    uint32_t asleep = model->lifecycle.asleep & tags;
    return asleep ? FR_FAIL(error, FR_WRONG_STATE, "the model is asleep; wake its %s first",
                            parts[asleep])
                  : FR_OK;
}

fr_status model_check_whole(const fr_model *model, fr_error *error) {
    const model_lifecycle *life = &model->lifecycle;
    FR_TRY(model_check_awake(model, FR_WAKE_ALL, error));
    if (life->missing.weights > 0) {
        name_list names = missing_rows_names(&life->missing, &model->table);
        return FR_FAIL(error, FR_WRONG_STATE,
                       "the model is missing %d weight%s; reload it, or update %s", names.count,
                       names.count == 1 ? "" : "s", names.text);
    }
    return life->needs_binding
               ? FR_FAIL(error, FR_WRONG_STATE, "an update of the weights failed; repeat it")
               : FR_OK;
}

void report_lifecycle(report *out, const fr_model *model) {
    const model_lifecycle *life = &model->lifecycle;
    report_bool(out, "weights_asleep", life->asleep & FR_WAKE_WEIGHTS);
    report_bool(out, "cache_asleep", life->asleep & FR_WAKE_CACHE);
    report_integer(out, "missing_weights", life->missing.weights);
    report_integer(out, "weight_updates", life->update_count);
}
