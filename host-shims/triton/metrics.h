/* The engine's statistics, among Triton's Prometheus metrics. */
#ifndef FERRULE_TRITON_METRICS_H
#define FERRULE_TRITON_METRICS_H

#include "triton.h"

#include <ferrule/host.h>

enum { METRIC_COUNT = 8 };

/* One engine's share of its model's metrics. Start from zeroes. */
typedef struct metrics {
    triton_metric *handles[METRIC_COUNT];
    double reported[METRIC_COUNT];
} metrics;

/* Keeps the families as the backend's state. A server that was built without metrics gets none. */
fr_status metrics_register(triton_backend *backend, fr_error *error);
void metrics_unregister(triton_backend *backend);

fr_status metrics_start(metrics *self, triton_model *model, fr_error *error);
void metrics_update(metrics *self, fr_engine *engine);
void metrics_stop(metrics *self);

#endif
