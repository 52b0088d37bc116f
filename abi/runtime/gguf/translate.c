/* From a GGUF file's keys to the config that a plugin reads. */
#include "gguf/file.h"
#include "graph/builder.h"

#include <fnmatch.h>
#include <stdlib.h>

enum { MAX_LISTED_ELEMENTS = 4096 };

typedef struct translator {
    fr_gguf_config handle;
    const gguf_file *file;
    checkpoint *tensors;
    json_object *config;
    /* Its config holds the architecture's keys, and its table the patterns of the tensors that are
     * not weights. */
    graph asked;
} translator;

static fr_status add_own_key(translator *job, const char *key, fr_error *error) {
    size_t length = strlen(job->file->architecture);
    if (strncmp(key, job->file->architecture, length) != 0 || key[length] != '.') {
        return FR_OK;
    }
    json_object *value;
    FR_TRY(gguf_value(&job->file->header, key, &value, error));
    FR_TRY(json_add(job->asked.config, key + length + 1, value, error));
    return json_add(job->asked.unread_keys, key + length + 1, json_object_get(value), error);
}

static bool is_zero(json_object *value) {
    double number;
    return json_as_real(value, &number) && number == 0;
}

static fr_status find_common_value(json_object *stored, const char *key, json_object **common,
                                   fr_error *error) {
    bool is_list = json_object_is_type(stored, json_type_array);
    *common = NULL;
    for (size_t i = 0; i < (is_list ? json_object_array_length(stored) : 1); i++) {
        json_object *value = is_list ? json_object_array_get_idx(stored, i) : stored;
        if (is_zero(value)) {
            continue;
        }
        if (*common && !json_object_equal(*common, value)) {
            return FR_FAIL(error, FR_UNSUPPORTED, "%s differs between layers: %.200s", key,
                           json_text(stored));
        }
        *common = value;
    }
    return FR_OK;
}

static fr_status copy_key(translator *job, const fr_gguf_key *entry, fr_error *error) {
    json_object_object_del(job->asked.unread_keys, entry->stored);
    if (!entry->config_key) {
        return FR_OK;
    }
    json_object *value;
    FR_TRY(find_common_value(json_object_object_get(job->asked.config, entry->stored),
                             entry->stored, &value, error));
    if (!value && entry->source == FR_GGUF_REQUIRED_KEY) {
        return FR_FAIL(error, FR_BAD_FILE, "%s.%s is missing or zero", job->file->architecture,
                       entry->stored);
    }
    return value ? json_set(job->config, entry->config_key, json_object_get(value), error) : FR_OK;
}

static fr_status copy_elements(translator *job, const stored_tensor *vector, const char *key,
                               fr_error *error) {
    if (vector->rank != 1 || vector->shape[0] > MAX_LISTED_ELEMENTS || !vector->type) {
        return FR_FAIL(error, FR_BAD_FILE, "the tensor %s must be a vector of at most %d reals",
                       vector->name, MAX_LISTED_ELEMENTS);
    }
    json_object *list = json_object_new_array();
    FR_TRY(json_set(job->config, key, list, error));
    int32_t count = (int32_t)vector->shape[0];
    for (int32_t i = 0; i < count; i++) {
        float element;
        frk_decode_row(vector->type, vector->data, count, i, 1, &element);
        FR_TRY(json_append(list, json_object_new_double(element), error));
    }
    job->asked.api.ignore(&job->asked.handle, vector->name);
    return FR_OK;
}

static const stored_tensor *find_tensor(const checkpoint *tensors, const char *pattern) {
    for (size_t i = 0; i < tensors->tensors.count; i++) {
        if (fnmatch(pattern, tensors->tensors.items[i].name, 0) == 0) {
            return &tensors->tensors.items[i];
        }
    }
    return NULL;
}

static fr_status apply_entry(translator *job, const fr_gguf_key *entry, fr_error *error) {
    if (entry->source == FR_GGUF_KEY || entry->source == FR_GGUF_REQUIRED_KEY) {
        return copy_key(job, entry, error);
    }
    const stored_tensor *found = find_tensor(job->tensors, entry->stored);
    const char *key = entry->config_key;
    if (entry->source == FR_GGUF_IF_PRESENT || entry->source == FR_GGUF_IF_ABSENT) {
        bool holds = (found != NULL) == (entry->source == FR_GGUF_IF_PRESENT);
        return json_set(job->config, key, json_object_new_boolean(holds), error);
    }
    if (!found) {
        return FR_OK;
    }
    int64_t rows = found->rank > 1 ? found->shape[found->rank - 2] : 1;
    return entry->source == FR_GGUF_ROWS
               ? json_set(job->config, key, json_object_new_int64(rows), error)
               : copy_elements(job, found, key, error);
}

static void set(const fr_gguf_config *handle, const char *key, json_object *value) {
    translator *job = (translator *)handle;
    fr_error cause;
    fr_status status = json_set(job->config, key ? key : "", value, &cause);
    if (status != FR_OK) {
        builder_fail(&job->asked, status, "%s", cause.message);
    }
}

static void set_number(const fr_gguf_config *handle, const char *key, double value) {
    bool is_whole = value == floor(value) && fabs(value) < 0x1p53;
    set(handle, key,
        is_whole ? json_object_new_int64((int64_t)value) : json_object_new_double(value));
}

static void set_bool(const fr_gguf_config *handle, const char *key, int32_t value) {
    set(handle, key, json_object_new_boolean(value != 0));
}

static void set_string(const fr_gguf_config *handle, const char *key, const char *value) {
    set(handle, key, json_object_new_string(value ? value : ""));
}

static void drop_ignored(checkpoint *tensors, const tensor_table *table) {
    size_t kept = 0;
    for (size_t i = 0; i < tensors->tensors.count; i++) {
        if (tensor_table_ignores(table, tensors->tensors.items[i].name)) {
            free(tensors->tensors.items[i].name);
        } else {
            tensors->tensors.items[kept++] = tensors->tensors.items[i];
        }
    }
    tensors->tensors.count = kept;
}

static fr_status translate(translator *job, const fr_gguf_hook *hook, name_list *unread,
                           fr_error *error) {
    graph *g = &job->asked;
    if (!g->config || !g->unread_keys) {
        return FR_FAIL_MEMORY(error);
    }
    FR_TRY(builder_start(g, error));
    g->sealed = true;
    json_object_iter each;
    json_object_object_foreachC(job->file->header.values, each) {
        FR_TRY(add_own_key(job, each.key, error));
    }
    for (const fr_gguf_key *entry = hook->keys; entry->stored; entry++) {
        FR_TRY(apply_entry(job, entry, error));
    }
    if (hook->complete) {
        hook->complete(&g->handle, &job->handle);
    }
    FR_TRY(graph_status(g, error));
    json_object_object_foreachC(g->unread_keys, each) {
        name_list_add(unread, each.key);
    }
    drop_ignored(job->tensors, g->table);
    return gguf_rename(hook->tensors, job->config, job->tensors, error);
}

fr_status gguf_translate(const fr_runtime *runtime, const gguf_file *file, gguf_translation *out,
                         checkpoint *tensors, fr_error *error) {
    const fr_gguf_hook *hook;
    FR_TRY(gguf_find_hook(runtime, file, &hook, error));
    FR_TRY(gguf_read_tensors(file, tensors, error));
    if (tensors->tensors.count == 0) {
        return FR_FAIL(error, FR_BAD_FILE, "it holds no tensors");
    }
    FR_TRY(json_parse_object(hook->config, strlen(hook->config), "the config of the plugin's hook",
                             &out->config, error));
    tensor_table ignored = {0};
    translator job = {{FR_SIZED(fr_gguf_config), 0, set_number, set_bool, set_string},
                      file,
                      tensors,
                      out->config,
                      {.runtime = runtime,
                       .config = json_object_new_object(),
                       .config_name = file->architecture,
                       .unread_keys = json_object_new_object(),
                       .files = tensors,
                       .table = &ignored}};
    fr_status status = translate(&job, hook, &out->unread_keys, error);
    json_object_put(job.asked.config);
    json_object_put(job.asked.unread_keys);
    graph_release(&job.asked);
    tensor_table_release(&ignored);
    return status;
}
