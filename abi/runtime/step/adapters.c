/* Keeping a model's adapters, putting them on its device, and choosing one for a prompt. */
#include "step/model.h"
#include "support/boundary.h"

#include <stdlib.h>

static size_t sites_bytes(const fr_model *model) {
    return (size_t)model->graph.site_count * sizeof(frk_delta);
}

/* Without a device address to write them to, this only checks the deltas. */
static fr_status write_sites(const fr_model *model, model_adapter *adapter, char *to,
                             fr_error *error) {
    const graph *owner = adapter->folder ? &adapter->graph : &model->graph;
    frk_delta *sites = malloc(sites_bytes(model));
    fr_status status = sites ? graph_bind_deltas(&model->graph, owner->table, &owner->deltas,
                                                 adapter->folder ? 1 : adapter->id, sites, error)
                             : FR_FAIL_MEMORY(error);
    if (status == FR_OK && to) {
        device on = model->device;
        status = on.backend->upload(on.handle, to, sites, sites_bytes(model), error);
        adapter->sites = (const frk_delta *)to;
    }
    free(sites);
    return status;
}

static fr_status place_loaded(const fr_model *model, model_adapter *adapter, fr_error *error) {
    tensor_table *table = &adapter->table;
    FR_TRY(tensor_table_load(table, model->device, model->settings.backend.compute, error));
    FR_TRY(tensor_table_resize(table, model->device, TENSOR_DERIVED, sites_bytes(model), error));
    return write_sites(model, adapter, table->regions[TENSOR_DERIVED].base, error);
}

static void let_go_of_files(model_adapter *adapter) {
    tensor_table_forget_files(&adapter->table);
    checkpoint_close(&adapter->files);
}

static model_adapter *create(const char *name) {
    model_adapter *adapter = calloc(1, sizeof *adapter);
    if (adapter && !(adapter->name = strdup(name))) {
        free(adapter);
        return NULL;
    }
    return adapter;
}

fr_status adapters_open(fr_model *model, fr_error *error) {
    adapter_set *set = &model->adapters;
    for (size_t i = 0; i < model->graph.adapters.count; i++) {
        model_adapter *adapter = create(model->graph.adapters.items[i].name);
        if (!adapter || !ARRAY_PUSH(&set->all, adapter)) {
            adapter_free(adapter);
            return FR_FAIL_MEMORY(error);
        }
        adapter->id = ++set->last_id;
        /* Their content is the model's, so the number tells them apart. */
        adapter->cache_key[0] = model->graph.has_shadows ? 0 : (uint64_t)adapter->id;
        FR_TRY(write_sites(model, adapter, NULL, error));
    }
    return FR_OK;
}

void adapters_close(fr_model *model) {
    for (size_t i = 0; i < model->adapters.all.count; i++) {
        adapter_free(model->adapters.all.items[i]);
    }
    free((void *)model->adapters.all.items);
}

fr_status adapters_bind_built_in(fr_model *model, fr_error *error) {
    adapter_set *set = &model->adapters;
    char *sites = set->built_in_sites.regions[TENSOR_DERIVED].base;
    for (size_t i = 0; i < model->graph.adapters.count; i++) {
        FR_TRY(write_sites(model, set->all.items[i], sites + i * sites_bytes(model), error));
    }
    return FR_OK;
}

fr_status adapters_load(fr_model *model, fr_error *error) {
    adapter_set *set = &model->adapters;
    FR_TRY(tensor_table_resize(&set->built_in_sites, model->device, TENSOR_DERIVED,
                               model->graph.adapters.count * sites_bytes(model), error));
    FR_TRY(adapters_bind_built_in(model, error));
    for (size_t i = model->graph.adapters.count; i < set->all.count; i++) {
        FR_TRY(place_loaded(model, set->all.items[i], error));
    }
    for (size_t i = 0; i < set->all.count; i++) {
        let_go_of_files(set->all.items[i]);
    }
    return FR_OK;
}

void adapters_unload(fr_model *model) {
    for (size_t i = 0; i < model->adapters.all.count; i++) {
        tensor_table_unload(&model->adapters.all.items[i]->table, model->device);
    }
    tensor_table_unload(&model->adapters.built_in_sites, model->device);
}

static int by_id(const void *id, const void *item) {
    return *(const int32_t *)id - (*(const model_adapter *const *)item)->id;
}

const model_adapter *adapter_with_id(const fr_model *model, int32_t id) {
    const adapter_set *set = &model->adapters;
    model_adapter *const *found =
        id > 0 && set->all.count
            ? bsearch(&id, (const void *)set->all.items, set->all.count, sizeof(void *), by_id)
            : NULL;
    return found ? *found : NULL;
}

/* Sets the index to the count if there is no such adapter. */
static fr_status find(const adapter_set *set, const char *name, size_t *index, fr_error *error) {
    for (*index = 0; *index < set->all.count; ++*index) {
        if (strcmp(set->all.items[*index]->name, name) == 0) {
            return FR_OK;
        }
    }
    name_list known = {0};
    for (size_t i = 0; i < set->all.count; i++) {
        name_list_add(&known, set->all.items[i]->name);
    }
    return FR_FAIL(error, FR_NOT_FOUND, "unknown adapter \"%.200s\"; the model has %s", name,
                   known.count ? known.text : "none");
}

int32_t model_adapter_id(fr_model *model, const char *name) {
    size_t index;
    pthread_mutex_lock(&model->adapters.lock);
    int32_t id = find(&model->adapters, name, &index, NULL) == FR_OK
                     ? model->adapters.all.items[index]->id
                     : 0;
    pthread_mutex_unlock(&model->adapters.lock);
    return id;
}

static fr_status check_changeable(fr_model *model, const char *name, fr_error *error) {
    int32_t id = model_adapter_id(model, name);
    if (!*name || (id > 0 && (size_t)id <= model->graph.adapters.count)) {
        return FR_FAIL(error, FR_INVALID_ARGUMENT,
                       "the adapter name \"%.200s\" is empty, or built into the checkpoint", name);
    }
    if (model->device.handle) {
        FR_TRY(model_check_loaded(model, error));
    }
    return routing_settle(model, error);
}

static void discard(const fr_model *model, model_adapter *adapter) {
    if (adapter) {
        tensor_table_unload(&adapter->table, model->device);
        adapter_free(adapter);
    }
}

/* Takes out the adapter of this name, if there is one, and adds the other, if there is one. Returns
 * the one that is to be discarded. */
static model_adapter *exchange(adapter_set *set, const char *name, model_adapter *added) {
    model_adapter *removed = NULL;
    size_t index;
    if (find(set, name, &index, NULL) == FR_OK) {
        removed = set->all.items[index];
        memmove((void *)&set->all.items[index], (void *)&set->all.items[index + 1],
                (--set->all.count - index) * sizeof(model_adapter *));
    }
    if (added) {
        added->id = ++set->last_id;
        set->all.items[set->all.count++] = added;
    }
    return removed;
}

static fr_status prepare(const fr_model *model, model_adapter *adapter, const char *folder,
                         fr_error *error) {
    FR_TRY(adapter_read(adapter, model, folder, error));
    if (!model->device.handle) {
        return write_sites(model, adapter, NULL, error);
    }
    FR_TRY(place_loaded(model, adapter, error));
    let_go_of_files(adapter);
    return FR_OK;
}

fr_status fr_model_load_adapter(fr_model *model, const char *name, const char *folder,
                                fr_error *error) {
    REQUIRE_ARGUMENT(model, error);
    REQUIRE_ARGUMENT(name, error);
    REQUIRE_ARGUMENT(folder, error);
    FR_TRY(check_changeable(model, name, error));
    adapter_set *set = &model->adapters;
    fr_error cause;
    model_adapter *spare = create(name);
    fr_status status = spare ? prepare(model, spare, folder, &cause) : FR_FAIL_MEMORY(&cause);
    pthread_mutex_lock(&set->lock);
    if (status == FR_OK && !ARRAY_RESERVE(&set->all, 1)) {
        status = FR_FAIL_MEMORY(&cause);
    }
    if (status == FR_OK) {
        spare = exchange(set, name, spare);
    }
    pthread_mutex_unlock(&set->lock);
    discard(model, spare);
    return status == FR_OK
               ? FR_OK
               : FR_FAIL(error, status, "cannot load the adapter %s: %s", folder, cause.message);
}

fr_status fr_model_unload_adapter(fr_model *model, const char *name, fr_error *error) {
    REQUIRE_ARGUMENT(model, error);
    REQUIRE_ARGUMENT(name, error);
    FR_TRY(check_changeable(model, name, error));
    size_t index;
    FR_TRY(find(&model->adapters, name, &index, error));
    pthread_mutex_lock(&model->adapters.lock);
    model_adapter *removed = exchange(&model->adapters, name, NULL);
    pthread_mutex_unlock(&model->adapters.lock);
    discard(model, removed);
    return FR_OK;
}

static fr_status find_start(const fr_model *model, const model_adapter *adapter,
                            const int32_t *prompt, int32_t count, int32_t *start, fr_error *error) {
    if (!adapter->folder) {
        return FR_FAIL(error, FR_INVALID_ARGUMENT,
                       "the adapter %s is built in, and only its chat template knows where it "
                       "starts: give that position, or put its control token (%d) in the prompt",
                       adapter->name, model->graph.adapters.items[adapter->id - 1].control_token);
    }
    const int32_t *invocation = adapter->graph.invocation.items;
    size_t length = adapter->graph.invocation.count;
    *start = length ? count - (int32_t)length : 0;
    while (length && *start >= 0 &&
           memcmp(prompt + *start, invocation, length * sizeof *prompt) != 0) {
        --*start;
    }
    if (*start >= 0) {
        return FR_OK;
    }
    name_list ids = {0};
    for (size_t i = 0; i < length; i++) {
        char id[16];
        (void)snprintf(id, sizeof id, "%d", invocation[i]);
        name_list_add(&ids, id);
    }
    return FR_FAIL(error, FR_INVALID_ARGUMENT,
                   "the adapter %s starts at its invocation, the token ids %s, which the prompt "
                   "does not have",
                   adapter->name, ids.text);
}

static fr_status choose(const fr_model *model, const char *name, const int32_t *prompt,
                        int32_t count, fr_adapter_choice *choice, fr_error *error) {
    size_t index;
    FR_TRY(find(&model->adapters, name, &index, error));
    const model_adapter *adapter = model->adapters.all.items[index];
    choice->adapter = adapter->id;
    memcpy(choice->cache_key, adapter->cache_key, sizeof choice->cache_key);
    return choice->start == FR_FIND_START
               ? find_start(model, adapter, prompt, count, &choice->start, error)
               : FR_OK;
}

fr_status fr_model_choose_adapter(fr_model *model, const char *name, const int32_t *prompt,
                                  int32_t count, int32_t start, fr_adapter_choice *choice,
                                  fr_error *error) {
    REQUIRE_ARGUMENT(model, error);
    REQUIRE_ARGUMENT(name, error);
    REQUIRE_ARGUMENT(prompt, error);
    if (count < 0 || start < FR_FIND_START || start > count) {
        return FR_FAIL(error, FR_INVALID_ARGUMENT,
                       "an adapter cannot start at position %d of a prompt of %d tokens", start,
                       count);
    }
    fr_adapter_choice ours = {sizeof ours, .start = start};
    pthread_mutex_lock(&model->adapters.lock);
    fr_status status = choose(model, name, prompt, count, &ours, error);
    pthread_mutex_unlock(&model->adapters.lock);
    FR_TRY(status);
    FR_TRY(routing_check_unswitched(model, prompt, count, error));
    return export_struct(choice, &ours, sizeof ours, "fr_adapter_choice", error);
}

static size_t table_bytes(const tensor_table *table) {
    size_t bytes = 0;
    for (int kind = 0; kind < TENSOR_CLASS_COUNT; kind++) {
        bytes += table->regions[kind].bytes;
    }
    return bytes;
}

/* Locking changes nothing that a caller can see. */
static pthread_mutex_t *lock_of(const fr_model *model) {
    return (pthread_mutex_t *)&model->adapters.lock;
}

size_t adapters_bytes(const fr_model *model) {
    size_t bytes = table_bytes(&model->adapters.built_in_sites);
    pthread_mutex_lock(lock_of(model));
    for (size_t i = 0; i < model->adapters.all.count; i++) {
        bytes += table_bytes(&model->adapters.all.items[i]->table);
    }
    pthread_mutex_unlock(lock_of(model));
    return bytes;
}

void report_adapters(report *out, const fr_model *model) {
    report_bool(out, "routes", model->routing.router.route != NULL);
    report_integer(out, "streams", model->graph.has_shadows ? 2 : 1);
    report_open_list(out, "transforms");
    for (size_t i = 0; i < model->graph.transforms.count; i++) {
        report_string(out, NULL, model->graph.transforms.items[i]->name);
    }
    report_close(out);
    report_open_list(out, "adapters");
    pthread_mutex_lock(lock_of(model));
    for (size_t i = 0; i < model->adapters.all.count; i++) {
        const model_adapter *each = model->adapters.all.items[i];
        report_open_map(out, NULL);
        report_string(out, "name", each->name);
        report_bool(out, "built_in", !each->folder);
        report_integer(out, "control_token",
                       each->folder ? -1 : model->graph.adapters.items[i].control_token);
        report_string(out, "path", each->folder);
        report_string(out, "transform", each->transform);
        report_open_list(out, "invocation");
        for (size_t t = 0; t < each->graph.invocation.count; t++) {
            report_integer(out, NULL, each->graph.invocation.items[t]);
        }
        report_close(out);
        report_close(out);
    }
    pthread_mutex_unlock(lock_of(model));
    report_close(out);
}
