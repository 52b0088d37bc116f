/* Loading a model onto its device, and taking it off again. */
#include "step/model.h"
#include "support/boundary.h"

#include <stdlib.h>
#include <unistd.h>

enum {
    CPU_BATCH_TOKENS = 512,
    GPU_BATCH_TOKENS = 8192,
    GPU_EMBEDDING_TOKENS = 16384,
    DEFAULT_SEQUENCES = 256,
    SHORT_TEXT_TOKENS = 8,
    LEAST_DEFAULT_OUTPUTS = 64,
    OUTPUTS_FOR_DRAFTS = 128,
};

static int32_t limit_or(int32_t given, int32_t fallback, int32_t most) {
    int32_t limit = given ? given : fallback;
    return limit < most ? limit : most;
}

static int32_t default_rows(const fr_model *model) {
    const graph *g = &model->graph;
    int32_t on_gpu = g->embeds ? GPU_EMBEDDING_TOKENS : GPU_BATCH_TOKENS;
    int32_t rows = model->device.backend->uses_host_memory ? CPU_BATCH_TOKENS : on_gpu;
    return g->whole_sequences && g->context > rows ? g->context : rows;
}

static void choose_limits(fr_model *model) {
    const model_settings *given = &model->settings;
    int32_t rows = limit_or(given->max_batch_tokens, default_rows(model), INT32_MAX);
    int32_t texts = model->graph.embeds ? rows / SHORT_TEXT_TOKENS : 0;
    int32_t sequences =
        limit_or(given->max_sequences, texts > DEFAULT_SEQUENCES ? texts : DEFAULT_SEQUENCES, rows);
    int32_t outputs = sequences > LEAST_DEFAULT_OUTPUTS ? sequences : LEAST_DEFAULT_OUTPUTS;
    outputs += model->drafter.plugin ? OUTPUTS_FOR_DRAFTS : 0;
    model->max_rows[FRK_ALL_ROWS] = rows;
    model->max_rows[FRK_OUTPUT_ROWS] = limit_or(given->max_outputs, outputs, rows);
    model->max_sequences = sequences;
    int32_t twins = model->graph.has_shadows ? model->max_rows[FRK_OUTPUT_ROWS] : 0;
    for (int set = 0; set < FRK_ROW_SET_COUNT; set++) {
        model->row_capacity[set] = model->max_rows[set] + twins;
    }
}

static fr_status load(fr_model *model, fr_error *error) {
    FR_TRY(model_open_device(model, error));
    const frk_backend *backend = model->device.backend;
    fr_dtype compute = model->settings.backend.compute;
    FR_TRY(backend->describe(model->device.handle, &model->device_info, error));
    choose_limits(model);
    FR_TRY(program_plan_memory(&model->program, model->row_capacity,
                               backend->narrows_activations && compute == FR_BFLOAT16,
                               &model->activation_bytes, error));
    FR_TRY(tensor_table_load(&model->table, model->device, compute, error));
    for (int32_t slot = 0; slot < FRK_SLOTS; slot++) {
        FR_TRY(step_allocate(model, slot, error));
    }
    FR_TRY(drafter_load(model, error));
    FR_TRY(routing_load(model, error));
    model->adjustment_of_token = calloc((size_t)model->vocabulary, sizeof(int32_t));
    if (!model->adjustment_of_token) {
        return FR_FAIL_MEMORY(error);
    }
    /* With no scratch yet, this gives the operations their final types and weights. */
    FR_TRY(program_bind(&model->program, NULL, !backend->uses_host_memory, error));
    return adapters_load(model, error);
}

fr_status fr_model_load(fr_model *model, fr_error *error) {
    REQUIRE_ARGUMENT(model, error);
    if (model->device.handle) {
        return model_check_loaded(model, error);
    }
    if (!model->settings.dummy_weights && model->files.files.count == 0) {
        return FR_FAIL(error, FR_NOT_FOUND,
                       "%s has no weights: there is no model.safetensors, pytorch_model.bin or "
                       "index of either",
                       model->folder);
    }
    model->process = getpid();
    fr_status status = load(model, error);
    if (status != FR_OK) {
        model_unload(model);
    }
    return status;
}

void model_unload(fr_model *model) {
    /* A forked child has neither the threads nor the CUDA context, so it leaves them alone. */
    if (!model->device.handle || model->process != getpid()) {
        return;
    }
    model_release_cache(model);
    tensor_table_unload(&model->table, model->device);
    for (int32_t slot = 0; slot < FRK_SLOTS; slot++) {
        step_free(&model->steps[slot]);
    }
    drafter_unload(model);
    routing_unload(model);
    adapters_unload(model);
    free(model->adjustment_of_token);
    model->adjustment_of_token = NULL;
    model->device.backend->close(model->device.handle);
    model->device = (device){0};
}

fr_status model_check_loaded(const fr_model *model, fr_error *error) {
    REQUIRE_ARGUMENT(model, error);
    if (!model->device.handle) {
        return FR_FAIL(error, FR_WRONG_STATE, "the model is not loaded; call fr_model_load first");
    }
    if (model->process != getpid()) {
        return FR_FAIL(error, FR_WRONG_STATE,
                       "the model was loaded before this process was forked; open it again here");
    }
    return FR_OK;
}

fr_status fr_model_measure_bandwidth(fr_model *model, double *bytes_per_second, fr_error *error) {
    REQUIRE_ARGUMENT(bytes_per_second, error);
    FR_TRY(model_check_loaded(model, error));
    return model->device.backend->measure_bandwidth(model->device.handle, bytes_per_second, error);
}
