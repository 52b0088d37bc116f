/* A model's adapters: those that its checkpoint has built in, and those loaded from folders. */
#ifndef FERRULE_STEP_ADAPTERS_H
#define FERRULE_STEP_ADAPTERS_H

#include "graph/graph.h"

#include <ferrule/host/adapter.h>
#include <pthread.h>

typedef struct model_adapter {
    int32_t id;
    char *name;
    uint64_t cache_key[2];
    const frk_delta *sites; /* on the device, once the model is loaded */

    /* Only one that was loaded from a folder has the rest. */
    char *folder;
    const char *transform; /* that read it */
    json_object *config;
    checkpoint files; /* until it is on the device */
    tensor_table table;
    graph graph;
} model_adapter;

typedef struct adapter_set {
    pthread_mutex_t lock;       /* for changing `all`, and for reading it as other than the owner */
    ARRAY(model_adapter *) all; /* in order of id. The built-in ones are first, from 1 */
    int32_t last_id;
    tensor_table built_in_sites; /* its derived region */
} adapter_set;

/* Lists the built-in adapters, once the graph is fused. */
fr_status adapters_open(fr_model *model, fr_error *error);
void adapters_close(fr_model *model);

/* The last stage of fr_model_load, and its undoing. */
fr_status adapters_load(fr_model *model, fr_error *error);
void adapters_unload(fr_model *model);

/* Points the built-in adapters at their weights again, after those have changed. */
fr_status adapters_bind_built_in(fr_model *model, fr_error *error);

/* NULL if there is none. For the owner. */
const model_adapter *adapter_with_id(const fr_model *model, int32_t id);

/* On the device, beside the model's own table. */
size_t adapters_bytes(const fr_model *model);

void report_adapters(report *out, const fr_model *model);

/* adapter_folder.c. Describes and checks an adapter, without reading it onto a device. Free it
 * whether or not this succeeds. */
fr_status adapter_read(model_adapter *adapter, const fr_model *model, const char *folder,
                       fr_error *error);
void adapter_free(model_adapter *adapter);

#endif
