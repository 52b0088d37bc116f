/* A step's life: its slot, submitting it, and reading what it made. */
#include "step/model.h"
#include "support/boundary.h"

#include <stdlib.h>

/* Beyond one row's worst case. A step that needs more samples its rows in several goes. */
enum { SPARE_ADJUSTMENTS = 1 << 18 };

size_t step_adjustment_capacity(const fr_model *model) {
    return (size_t)model->vocabulary + SPARE_ADJUSTMENTS;
}

/* Takes the next `bytes` of the block, or only counts them while there is no block. */
static void *carve(fr_step *step, size_t bytes) {
    char *start = step->shared ? (char *)step->shared + step->shared_bytes : NULL;
    step->shared_bytes += frk_round_up(bytes, 256);
    return start;
}

static void carve_arrays(fr_step *step) {
    size_t rows = (size_t)step->model->max_rows[FRK_OUTPUT_ROWS];
    frk_sampling *sampling = &step->sampling;
    step->shared_bytes = 0;
    if (step->model->graph.embeds) {
        const graph *g = &step->model->graph;
        step->embeddings =
            carve(step, rows * (size_t)graph_node(g, g->logits)->width * sizeof(float));
        return;
    }
    sampling->tokens = carve(step, rows * sizeof(int32_t));
    sampling->logprobs = carve(step, rows * sizeof(float));
    sampling->ranks = carve(step, rows * sizeof(int32_t));
    sampling->top_tokens = carve(step, rows * FR_MAX_TOP_LOGPROBS * sizeof(int32_t));
    sampling->top_logprobs = carve(step, rows * FR_MAX_TOP_LOGPROBS * sizeof(float));
    sampling->rows = step->sample_rows = carve(step, rows * sizeof(frk_sample_row));
    sampling->masks = step->masks = carve(step, rows * mask_words(step->model) * sizeof(uint32_t));
    sampling->adjustments = step->adjustments =
        carve(step, step_adjustment_capacity(step->model) * sizeof(frk_adjustment));
}

fr_status step_allocate(fr_model *model, int32_t slot, fr_error *error) {
    fr_step *step = &model->steps[slot];
    *step = (fr_step){.model = model, .sampling = {.slot = slot}};
    for (int set = 0; set < FRK_ROW_SET_COUNT; set++) {
        step->rows[set] = malloc((size_t)model->row_capacity[set] * sizeof(frk_row));
        if (!step->rows[set]) {
            return FR_FAIL_MEMORY(error);
        }
    }
    carve_arrays(step);
    FR_TRY(model->device.backend->allocate_shared(model->device.handle, step->shared_bytes,
                                                  &step->shared, error));
    carve_arrays(step);
    return FR_OK;
}

void step_free(fr_step *step) {
    if (step->shared) {
        device on = step->model->device;
        on.backend->release_shared(on.handle, step->shared, step->shared_bytes);
    }
    for (int set = 0; set < FRK_ROW_SET_COUNT; set++) {
        free(step->rows[set]);
    }
    *step = (fr_step){0};
}

fr_status step_enter(const fr_step *step, fr_error *error) {
    REQUIRE_ARGUMENT(step, error);
    FR_TRY(model_check_ready(step->model, error));
    if (!step->held) {
        return FR_FAIL(error, FR_WRONG_STATE, "the step has been released");
    }
    return step->sampling.slot == step->model->last_slot ? routing_settle(step->model, error)
                                                         : FR_OK;
}

fr_status step_await(fr_step *step, fr_error *error) {
    device on = step->model->device;
    FR_TRY(on.backend->wait(on.handle, step->sampling.slot, error));
    step->shared_in_use = false;
    return FR_OK;
}

/* A device that runs ahead needs the slots in turn. One that does not is better off reusing the
 * same slot, whose logits are already resident. */
static fr_step *free_step(fr_model *model) {
    int32_t first = model->device.backend->uses_host_memory ? 0 : model->last_slot + 1;
    for (int32_t i = 0; i < FRK_SLOTS; i++) {
        fr_step *step = &model->steps[(first + i) % FRK_SLOTS];
        if (!step->held) {
            return step;
        }
    }
    return NULL;
}

fr_status fr_step_forward(fr_model *model, const fr_batch *batch, fr_step **step, fr_error *error) {
    REQUIRE_ARGUMENT(step, error);
    FR_TRY(model_check_ready(model, error));
    fr_batch given;
    FR_TRY(import_struct(&given, sizeof given, batch, "fr_batch", error));
    fr_step *chosen = free_step(model);
    if (!chosen) {
        return FR_FAIL(error, FR_BUSY, "two steps are held; release one first");
    }
    frk_step laid_out;
    bool replayed = false;
    FR_TRY(routing_settle(model, error));
    FR_TRY(batch_lay_out(model, chosen->sampling.slot, chosen->rows, &given, &laid_out, error));
    FR_TRY(batch_check_tokens(model, &laid_out, error));
    laid_out.results = chosen->embeddings;
    frk_step routed = laid_out;
    FR_TRY(routing_apply(model, &given, &routed, error));
    fr_status status =
        model->device.backend->forward(model->device.handle, &routed, &replayed, error);
    if (status != FR_OK) {
        model->routing.is_guess = false;
        return status;
    }

    chosen->held = true;
    chosen->sampled = chosen->drafted = false;
    model->last_slot = laid_out.slot;
    for (int set = 0; set < FRK_ROW_SET_COUNT; set++) {
        chosen->row_counts[set] = laid_out.row_counts[set];
        model->row_totals[set] += laid_out.row_counts[set];
    }
    model->shadow_row_total += routed.row_counts[FRK_ALL_ROWS] - laid_out.row_counts[FRK_ALL_ROWS];
    model->step_count++;
    model->graph_step_count += replayed;
    *step = chosen;
    return FR_OK;
}

fr_status fr_step_wait(fr_step *step, fr_step_result *result, fr_error *error) {
    FR_TRY(step_enter(step, error));
    FR_TRY(step_await(step, error));
    fr_step_result ours = {sizeof ours, step->row_counts[FRK_OUTPUT_ROWS],
                           .embeddings = step->embeddings};
    FR_TRY(draft_await(step, &ours, error));
    if (!result) {
        return FR_OK;
    }
    if (step->sampled) {
        ours.tokens = step->sampling.tokens;
        ours.logprobs = step->sampling.logprobs;
        ours.ranks = step->sampling.ranks;
        ours.top_tokens = step->sampling.top_tokens;
        ours.top_logprobs = step->sampling.top_logprobs;
    }
    return export_struct(result, &ours, sizeof ours, "fr_step_result", error);
}

static fr_status read_rows(fr_step *step, const frk_view *view, int32_t first, int32_t count,
                           float *to, fr_error *error) {
    REQUIRE_ARGUMENT(to, error);
    FR_TRY(step_await(step, error));
    device on = step->model->device;
    const char *from = frk_view_data(view, step->sampling.slot) + (size_t)first * view->stride;
    return on.backend->download(on.handle, to, from, (size_t)count * view->stride, error);
}

fr_status fr_step_read_logits(fr_step *step, int32_t first, int32_t count, float *logits,
                              fr_error *error) {
    FR_TRY(step_enter(step, error));
    FR_TRY(model_check_generates(step->model, "give logits", error));
    int32_t rows = step->row_counts[FRK_OUTPUT_ROWS];
    if (first < 0 || count < 0 || count > rows - first) {
        return FR_FAIL(error, FR_INVALID_ARGUMENT,
                       "cannot read %d rows of logits from row %d on: the step has %d", count,
                       first, rows);
    }
    return read_rows(step, &step->model->program.logits, first, count, logits, error);
}

fr_status fr_step_read_tap(fr_step *step, int32_t tap_index, float *values, fr_error *error) {
    FR_TRY(step_enter(step, error));
    const program *p = &step->model->program;
    if (tap_index < 0 || (size_t)tap_index >= p->taps.count) {
        return FR_FAIL(error, FR_INVALID_ARGUMENT, "there is no tap %d: the model was given %zu",
                       tap_index, p->taps.count);
    }
    return read_rows(step, &p->taps.items[tap_index], 0, step->row_counts[FRK_ALL_ROWS], values,
                     error);
}

void fr_step_release(fr_step *step) {
    if (step) {
        step->held = false;
    }
}
