/* Turning a host's sampling settings into what a backend's sampler takes. Bias and penalties become
 * a short list for each row, so the device needs no token history. */
#include "step/model.h"
#include "support/boundary.h"

/* The size of fr_sample_row in the first ABI. */
#define FIRST_ROW_SIZE (offsetof(fr_sample_row, reserved) + sizeof(int32_t))

static fr_status check_range(const char *name, float value, float least, float most,
                             fr_error *error) {
    if (value >= least && value <= most) {
        return FR_OK;
    }
    return FR_FAIL(error, FR_INVALID_ARGUMENT, "%s must be from %g to %g, not %g", name,
                   (double)least, (double)most, (double)value);
}

static fr_status check_ids(const fr_model *model, const char *name, const int32_t *ids,
                           int32_t count, fr_error *error) {
    if (count < 0 || (count > 0 && !ids)) {
        return FR_FAIL(error, FR_INVALID_ARGUMENT, "the %s has no array of %d ids", name, count);
    }
    for (int32_t i = 0; i < count; i++) {
        if (ids[i] < 0 || ids[i] >= model->vocabulary) {
            return FR_FAIL(error, FR_INVALID_ARGUMENT,
                           "token id %d in the %s is out of range: the vocabulary has %d", ids[i],
                           name, model->vocabulary);
        }
    }
    return FR_OK;
}

static fr_status check_settings(const fr_model *model, const fr_sampling *s, fr_error *error) {
    const float large = 1e9F;
    FR_TRY(check_range("fr_sampling.flags", (float)s->flags, 0, FR_MIN_P_FIRST, error));
    FR_TRY(check_range("temperature", s->temperature, 0, large, error));
    FR_TRY(check_range("top_k", (float)s->top_k, 0, (float)INT32_MAX, error));
    FR_TRY(check_range("top_p", s->top_p, 0, 1, error));
    FR_TRY(check_range("min_p", s->min_p, 0, 1, error));
    FR_TRY(check_range("repetition_penalty", s->repetition_penalty, 0, large, error));
    FR_TRY(check_range("frequency_penalty", s->frequency_penalty, -large, large, error));
    FR_TRY(check_range("presence_penalty", s->presence_penalty, -large, large, error));
    FR_TRY(check_ids(model, "logit bias", s->bias_tokens, s->bias_count, error));
    if (s->bias_count > 0 && !s->bias_values) {
        return FR_FAIL(error, FR_INVALID_ARGUMENT, "the logit bias has no values");
    }
    for (int32_t i = 0; i < s->bias_count; i++) {
        FR_TRY(check_range("a logit bias", s->bias_values[i], -INFINITY, large, error));
    }
    return FR_OK;
}

fr_status fr_model_check_sampling(const fr_model *model, const fr_sampling *sampling,
                                  fr_error *error) {
    REQUIRE_ARGUMENT(model, error);
    fr_sampling given;
    FR_TRY(import_struct(&given, sizeof given, sampling, "fr_sampling", error));
    return check_settings(model, &given, error);
}

fr_status fr_model_default_sampling(const fr_model *model, fr_sampling *sampling, fr_error *error) {
    REQUIRE_ARGUMENT(model, error);
    return export_struct(sampling, &model->generation.sampling, sizeof *sampling, "fr_sampling",
                         error);
}

/* One row of the host's, at our sizes. */
typedef struct row_request {
    fr_sample_row row;
    fr_sampling settings;
} row_request;

static bool has_penalty(const fr_sampling *s) {
    return s->repetition_penalty != 1 || s->frequency_penalty != 0 || s->presence_penalty != 0;
}

static fr_status import_row(const fr_sample_row *rows, uint32_t row_size, int32_t index,
                            row_request *request, fr_error *error) {
    *request = (row_request){0};
    fr_sample_row *row = &request->row;
    fr_sampling *settings = &request->settings;
    if (rows) {
        copy_known_fields(row, sizeof *row, (const char *)rows + (size_t)index * row_size,
                          row_size);
    }
    if (row->flags & FR_ROW_SCORE) {
        row->bitmask = NULL;
    } else if (row->sampling) {
        FR_TRY(import_struct(settings, sizeof *settings, row->sampling, "fr_sampling", error));
    }
    settings->top_p = settings->top_p != 0 ? settings->top_p : 1;
    settings->repetition_penalty =
        settings->repetition_penalty != 0 ? settings->repetition_penalty : 1;
    if (!has_penalty(settings)) {
        row->history_length = row->prompt_length = 0;
    }
    return FR_OK;
}

static fr_status check_row(const fr_model *model, const row_request *request, fr_error *error) {
    const fr_sample_row *row = &request->row;
    if (row->flags & ~(uint32_t)(FR_ROW_LOGPROBS | FR_ROW_SCORE)) {
        return FR_FAIL(error, FR_INVALID_ARGUMENT, "a sample row has unknown flags %#x",
                       row->flags);
    }
    FR_TRY(check_range("fr_sample_row.reserved", (float)row->reserved, 0, 0, error));
    FR_TRY(check_range("top_logprobs", (float)row->top_logprobs, 0, FR_MAX_TOP_LOGPROBS, error));
    FR_TRY(check_ids(model, "row to score", &row->token, (row->flags & FR_ROW_SCORE) != 0, error));
    FR_TRY(check_ids(model, "history", row->history, row->history_length, error));
    FR_TRY(check_range("prompt_length", (float)row->prompt_length, 0, (float)row->history_length,
                       error));
    return check_settings(model, &request->settings, error);
}

typedef struct adjustment_list {
    frk_adjustment *entries;
    int32_t count;
    int32_t *index_of_token; /* plus 1 */
} adjustment_list;

static frk_adjustment *adjustment_for(adjustment_list *list, int32_t token) {
    if (!list->index_of_token[token]) {
        list->entries[list->count] = (frk_adjustment){.token = token, .repetition = 1};
        list->index_of_token[token] = ++list->count;
    }
    return &list->entries[list->index_of_token[token] - 1];
}

static void list_adjustments(const row_request *request, adjustment_list *list) {
    const fr_sampling *s = &request->settings;
    const fr_sample_row *row = &request->row;
    for (int32_t i = row->prompt_length; i < row->history_length; i++) {
        adjustment_for(list, row->history[i])->penalty += 1;
    }
    for (int32_t i = 0; i < list->count; i++) {
        frk_adjustment *seen = &list->entries[i];
        seen->penalty = seen->penalty * s->frequency_penalty + s->presence_penalty;
        seen->repetition = s->repetition_penalty;
    }
    for (int32_t i = 0; s->repetition_penalty != 1 && i < row->prompt_length; i++) {
        adjustment_for(list, row->history[i])->repetition = s->repetition_penalty;
    }
    for (int32_t i = 0; i < s->bias_count; i++) {
        adjustment_for(list, s->bias_tokens[i])->bias += s->bias_values[i];
    }
    for (int32_t i = 0; i < list->count; i++) {
        list->index_of_token[list->entries[i].token] = 0;
    }
}

/* Returns how many adjustments the row added after the first `used`. */
static int32_t stage_row(fr_step *step, int32_t index, const row_request *request, int32_t used) {
    const fr_model *model = step->model;
    const fr_sampling *s = &request->settings;
    const fr_sample_row *row = &request->row;
    adjustment_list list = {step->adjustments + used, 0, model->adjustment_of_token};
    list_adjustments(request, &list);
    if (row->bitmask) {
        memcpy(step->masks + (size_t)index * mask_words(model), row->bitmask,
               mask_words(model) * sizeof *row->bitmask);
    }
    step->sample_rows[index] = (frk_sample_row){
        .seed = s->seed,
        .position = step->rows[FRK_OUTPUT_ROWS][index].position + 1,
        .given_token = row->flags & FR_ROW_SCORE ? row->token : FR_NO_TOKEN,
        .temperature = s->temperature,
        .top_k = s->top_k < model->vocabulary ? s->top_k : 0,
        .top_p = s->top_p,
        .min_p = s->min_p,
        .min_p_first = s->flags & FR_MIN_P_FIRST,
        .first_adjustment = used,
        .adjustment_count = list.count,
        .top_logprobs = row->flags & FR_ROW_LOGPROBS ? row->top_logprobs : -1,
        .masked = row->bitmask != NULL,
    };
    return list.count;
}

static fr_status submit(fr_step *step, int32_t first, int32_t end, fr_error *error) {
    device on = step->model->device;
    step->sampling.first_row = first;
    step->sampling.row_count = end - first;
    step->shared_in_use = true;
    return end > first ? on.backend->sample(on.handle, &step->sampling, error) : FR_OK;
}

static bool has_room(const fr_model *model, const row_request *request, int32_t used) {
    size_t most = (size_t)request->row.history_length + (size_t)request->settings.bias_count;
    most = most < (size_t)model->vocabulary ? most : (size_t)model->vocabulary;
    return (size_t)used + most <= step_adjustment_capacity(model);
}

fr_status fr_step_sample(fr_step *step, const fr_sample_row *rows, uint32_t row_size,
                         fr_error *error) {
    FR_TRY(step_enter(step, error));
    FR_TRY(model_check_generates(step->model, "be sampled", error));
    if (step->sampled) {
        return FR_FAIL(error, FR_WRONG_STATE, "the step has already been sampled");
    }
    if (rows && (row_size < FIRST_ROW_SIZE || row_size % sizeof(void *) != 0)) {
        return FR_FAIL(error, FR_INVALID_ARGUMENT, "row_size is %u; pass sizeof(fr_sample_row)",
                       row_size);
    }
    if (step->shared_in_use) {
        FR_TRY(step_await(step, error));
    }
    int32_t first = 0;
    int32_t used = 0;
    for (int32_t i = 0; i < step->row_counts[FRK_OUTPUT_ROWS]; i++) {
        row_request request;
        FR_TRY(import_row(rows, row_size, i, &request, error));
        FR_TRY(check_row(step->model, &request, error));
        if (!has_room(step->model, &request, used)) {
            FR_TRY(submit(step, first, i, error));
            FR_TRY(step_await(step, error));
            first = i;
            used = 0;
        }
        used += stage_row(step, i, &request, used);
    }
    FR_TRY(submit(step, first, step->row_counts[FRK_OUTPUT_ROWS], error));
    step->sampled = true;
    return FR_OK;
}
