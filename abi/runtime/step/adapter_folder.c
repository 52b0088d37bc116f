/* Reading an adapter's folder, through the transform that knows its files. */
#include "step/model.h"

#include <ferrule/kit/error.h>
#include <stdlib.h>
#include <xxhash.h>

static fr_status find_hook(const fr_runtime *runtime, const char *folder,
                           const fr_transform_hook **found, fr_error *error) {
    name_list known = {0};
    for (size_t p = 0; p < runtime->plugins.count; p++) {
        const plugin *owner = &runtime->plugins.items[p];
        for (size_t i = 0; i < owner->transforms.count; i++) {
            *found = &owner->transforms.items[i];
            bool exists = false;
            if ((*found)->load) {
                FR_TRY(folder_has_file(folder, (*found)->config_file, &exists, error));
                name_list_add(&known, (*found)->config_file);
            }
            if (exists) {
                return FR_OK;
            }
        }
    }
    return FR_FAIL(error, FR_NOT_FOUND, "it has none of the files that describe an adapter: %s",
                   known.count ? known.text : "no plugin reads any");
}

static fr_status open_files(model_adapter *adapter, const fr_transform_hook *hook,
                            fr_error *error) {
    FR_TRY(json_read(adapter->folder, hook->config_file, 0, &adapter->config, error));
    return checkpoint_open_file(adapter->folder, hook->weights_file, &adapter->files, error);
}

static fr_status match_tensors(model_adapter *adapter, fr_error *error) {
    name_list unused = {0};
    FR_TRY(tensor_table_match(&adapter->table, &adapter->files, &unused, error));
    if (unused.count) {
        return FR_FAIL(error, FR_UNSUPPORTED, "the model has no place for %d of its tensors: %s",
                       unused.count, unused.text);
    }
    if (adapter->graph.deltas.count == 0) {
        return FR_FAIL(error, FR_UNSUPPORTED, "it changes none of the model's linear layers");
    }
    for (size_t i = 0; i < adapter->table.tensors.count; i++) {
        adapter->table.tensors.items[i].copied = true; /* trainers write over their files */
    }
    return FR_OK;
}

static void mix_in(uint64_t key[2], const void *data, size_t size) {
    XXH128_hash_t hash = XXH3_128bits(data, size);
    const uint64_t both[] = {key[0], key[1], hash.low64, hash.high64};
    hash = XXH3_128bits(both, sizeof both);
    key[0] = hash.low64;
    key[1] = hash.high64;
}

static void mix_in_weight(uint64_t key[2], const tensor *weight) {
    const stored_tensor *stored = weight->pieces ? weight->pieces[0] : weight->stored;
    mix_in(key, &stored->type, sizeof stored->type);
    mix_in(key, stored->data, stored->bytes);
}

static void hash_content(model_adapter *adapter) {
    for (size_t i = 0; i < adapter->graph.deltas.count; i++) {
        const delta *each = &adapter->graph.deltas.items[i];
        const uint32_t settings[] = {(uint32_t)each->site, (uint32_t)each->rank,
                                     frk_float_bits(each->scale)};
        mix_in(adapter->cache_key, settings, sizeof settings);
        mix_in_weight(adapter->cache_key, &adapter->table.tensors.items[each->down]);
        mix_in_weight(adapter->cache_key, &adapter->table.tensors.items[each->up]);
    }
}

fr_status adapter_read(model_adapter *adapter, const fr_model *model, const char *folder,
                       fr_error *error) {
    path_kind kind;
    FR_TRY(path_kind_of(folder, &kind, error));
    if (kind != PATH_FOLDER) {
        return FR_FAIL(error, FR_NOT_FOUND, "it is not a folder");
    }
    FR_TRY(path_resolve(folder, &adapter->folder, error));
    const fr_transform_hook *hook = NULL;
    FR_TRY(find_hook(model->runtime, adapter->folder, &hook, error));
    adapter->transform = hook->name;
    FR_TRY(open_files(adapter, hook, error));
    adapter->graph = (graph){.runtime = model->runtime,
                             .config = adapter->config,
                             .config_name = hook->config_file,
                             .files = &adapter->files,
                             .table = &adapter->table,
                             .adapted = &model->graph};
    FR_TRY(graph_describe_adapter(&adapter->graph, hook, error));
    FR_TRY(match_tensors(adapter, error));
    hash_content(adapter);
    return FR_OK;
}

void adapter_free(model_adapter *adapter) {
    if (adapter) {
        graph_release(&adapter->graph);
        tensor_table_release(&adapter->table);
        checkpoint_close(&adapter->files);
        json_object_put(adapter->config);
        free(adapter->folder);
        free(adapter->name);
        free(adapter);
    }
}
