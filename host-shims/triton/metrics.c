#include "metrics.h"

#include "errors.h"
#include "values.h"

#include <inttypes.h>
#include <stdlib.h>

static const struct {
    const char *statistic;
    int kind;
    const char *name;
    const char *help;
} kinds[METRIC_COUNT] = {
    {"running", TRITON_GAUGE, "ferrule_requests_running", "Sequences that are being computed"},
    {"waiting", TRITON_GAUGE, "ferrule_requests_waiting", "Sequences in the engine's queue"},
    {"blocks_total", TRITON_GAUGE, "ferrule_cache_blocks", "Blocks in the cache"},
    {"blocks_used", TRITON_GAUGE, "ferrule_cache_blocks_used",
     "Blocks that running sequences hold"},
    {"prompt_tokens", TRITON_COUNTER, "ferrule_prompt_tokens_total", "Tokens of prompts"},
    {"cached_tokens", TRITON_COUNTER, "ferrule_cached_tokens_total",
     "Tokens of prompts that the prefix cache had"},
    {"generated_tokens", TRITON_COUNTER, "ferrule_generated_tokens_total", "Tokens generated"},
    {"preemptions", TRITON_COUNTER, "ferrule_preemptions_total",
     "Times that a sequence gave up its blocks"},
};

typedef struct families {
    triton_metric_family *handles[METRIC_COUNT];
} families;

fr_status metrics_register(triton_backend *backend, fr_error *error) {
    families *all = calloc(1, sizeof *all);
    if (!all) {
        return FR_FAIL_MEMORY(error);
    }
    fr_status status = from_triton(TRITONBACKEND_BackendSetState(backend, all), error);
    if (status != FR_OK) {
        free(all);
        return status;
    }
    for (int i = 0; i < METRIC_COUNT; i++) {
        log_failure(TRITONSERVER_MetricFamilyNew(&all->handles[i], kinds[i].kind, kinds[i].name,
                                                 kinds[i].help));
    }
    return FR_OK;
}

static families *families_of(triton_backend *backend) {
    void *state = NULL;
    log_failure(TRITONBACKEND_BackendState(backend, &state));
    return state;
}

void metrics_unregister(triton_backend *backend) {
    families *all = families_of(backend);
    for (int i = 0; all && i < METRIC_COUNT; i++) {
        if (all->handles[i]) {
            log_failure(TRITONSERVER_MetricFamilyDelete(all->handles[i]));
        }
    }
    free(all);
}

fr_status metrics_start(metrics *self, triton_model *model, fr_error *error) {
    triton_backend *backend;
    const char *name;
    uint64_t version;
    TRITON_TRY(TRITONBACKEND_ModelBackend(model, &backend), error);
    TRITON_TRY(TRITONBACKEND_ModelName(model, &name), error);
    TRITON_TRY(TRITONBACKEND_ModelVersion(model, &version), error);
    char version_text[24];
    (void)snprintf(version_text, sizeof version_text, "%" PRIu64, version);
    triton_label *labels[] = {
        TRITONSERVER_ParameterNew("model", TRITON_TEXT_PARAMETER, name),
        TRITONSERVER_ParameterNew("version", TRITON_TEXT_PARAMETER, version_text),
    };
    families *all = families_of(backend);
    for (int i = 0; all && i < METRIC_COUNT; i++) {
        if (all->handles[i]) {
            log_failure(TRITONSERVER_MetricNew(&self->handles[i], all->handles[i], labels, 2));
        }
    }
    TRITONSERVER_ParameterDelete(labels[0]);
    TRITONSERVER_ParameterDelete(labels[1]);
    return FR_OK;
}

/* A model's instances share each metric, as do the two sides of a reload, so each adds its change.
 */
static void report(metrics *self, int index, double value) {
    if (self->handles[index] && value != self->reported[index]) {
        log_failure(
            TRITONSERVER_MetricIncrement(self->handles[index], value - self->reported[index]));
        self->reported[index] = value;
    }
}

void metrics_update(metrics *self, fr_engine *engine) {
    fr_buffer msgpack;
    json_object *statistics;
    if (fr_engine_statistics(engine, &msgpack, NULL) != FR_OK ||
        map_from_msgpack(&msgpack, &statistics, NULL) != FR_OK) {
        return; /* the next update makes up for it */
    }
    for (int i = 0; i < METRIC_COUNT; i++) {
        report(self, i, json_object_get_double(map_get(statistics, kinds[i].statistic)));
    }
    json_object_put(statistics);
}

void metrics_stop(metrics *self) {
    for (int i = 0; i < METRIC_COUNT; i++) {
        if (kinds[i].kind == TRITON_GAUGE) {
            report(self, i, 0);
        }
        if (self->handles[i]) {
            log_failure(TRITONSERVER_MetricDelete(self->handles[i]));
        }
    }
}
