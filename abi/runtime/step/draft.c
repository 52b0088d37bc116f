/* Drafting after a step.
 *
 * A network's first pass catches up: it runs each position that the model ran and kept, from the
 * model's own states, over whatever it had guessed there. Each later pass runs one position from
 * the pass before, whose token and state stay on the device. */
#include "step/model.h"
#include "support/boundary.h"

/* The size of fr_draft_row in the first ABI that had it. */
#define FIRST_ROW_SIZE (offsetof(fr_draft_row, reserved) + sizeof(int32_t))

static int32_t smaller(int32_t a, int32_t b) { return a < b ? a : b; }

static int32_t slot_of_pass(int32_t pass) { return FRK_SLOTS + pass % FRK_SLOTS; }

/* The step's positions whose following token is known. */
static int32_t kept_positions(const draft_sequence *sequence) {
    return sequence->given.history_length - 1 - sequence->start;
}

static fr_status check_sequence(const fr_model *model, int32_t index,
                                const draft_sequence *sequence, int32_t count, fr_error *error) {
    const fr_draft_row *row = &sequence->given;
    int32_t least = sequence->start + 1 + (row->wanted > 0);
    if (!row->history || row->history_length < least ||
        row->history_length - 1 > sequence->start + count) {
        return FR_FAIL(error, FR_INVALID_ARGUMENT,
                       "sequence %d needs a history of %d to %d tokens to draft from, not %d",
                       index, least, sequence->start + count + 1,
                       row->history ? row->history_length : 0);
    }
    if (row->wanted < 0 || row->verified < 0 || row->verified > smaller(count - 1, FR_MAX_DRAFTS) ||
        row->reserved) {
        return FR_FAIL(
            error, FR_INVALID_ARGUMENT,
            "sequence %d has %d tokens in the step, and so cannot have verified %d drafts "
            "and want %d, with reserved %d",
            index, count, row->verified, row->wanted, row->reserved);
    }
    for (int32_t i = sequence->start + 1; i < row->history_length; i++) {
        FR_TRY(model_check_token(model, row->history[i], error));
    }
    return FR_OK;
}

static int32_t rows_of_sequence(const fr_step *step, int32_t first) {
    const frk_row *rows = step->rows[FRK_ALL_ROWS];
    int32_t end = first;
    while (end < step->row_counts[FRK_ALL_ROWS] && rows[end].sequence == rows[first].sequence) {
        end++;
    }
    return end - first;
}

static fr_status read_sequences(const fr_step *step, const fr_batch *batch,
                                const fr_draft_row *rows, uint32_t row_size, fr_error *error) {
    model_drafter *drafter = &step->model->drafter;
    const frk_row *all = step->rows[FRK_ALL_ROWS];
    int32_t count = all[step->row_counts[FRK_ALL_ROWS] - 1].sequence + 1;
    if (batch->sequence_count != count) {
        return FR_FAIL(error, FR_INVALID_ARGUMENT,
                       "the batch has %d sequences, but the step had %d", batch->sequence_count,
                       count);
    }
    drafter->step = NULL;
    drafter->sequence_count = count;
    for (int32_t s = 0, first = 0; s < count; s++) {
        draft_sequence *sequence = &drafter->sequences[s];
        *sequence = (draft_sequence){.start = all[first].position, .first_row = first};
        copy_known_fields(&sequence->given, sizeof sequence->given,
                          (const char *)rows + (size_t)s * row_size, row_size);
        int32_t tokens = rows_of_sequence(step, first);
        FR_TRY(check_sequence(step->model, s, sequence, tokens, error));
        first += tokens;
    }
    return FR_OK;
}

static void note_acceptance(const fr_step *step) {
    model_drafter *drafter = &step->model->drafter;
    for (int32_t s = 0; s < drafter->sequence_count; s++) {
        const draft_sequence *sequence = &drafter->sequences[s];
        int32_t verified = sequence->given.verified;
        int32_t rejected = rows_of_sequence(step, sequence->first_row) - kept_positions(sequence);
        draft_length_note(&drafter->length, verified, verified - smaller(rejected, verified));
    }
}

/* Returns the largest. */
static int32_t choose_counts(fr_model *model) {
    model_drafter *drafter = &model->drafter;
    int32_t drafting = 0;
    for (int32_t s = 0; s < drafter->sequence_count; s++) {
        drafting += drafter->sequences[s].given.wanted > 0;
    }
    int32_t most = drafter->max_drafts;
    if (drafting > 0 && model->settings.draft_adapts) {
        most = draft_length_choose(&drafter->length, drafting, most);
    }
    int32_t largest = 0;
    for (int32_t s = 0; s < drafter->sequence_count; s++) {
        const fr_draft_row *row = &drafter->sequences[s].given;
        int32_t room = model->graph.context - row->history_length;
        drafter->counts[s] = room > 0 ? smaller(smaller(most, room), row->wanted) : 0;
        largest = drafter->counts[s] > largest ? drafter->counts[s] : largest;
    }
    return largest;
}

static fr_status propose(fr_model *model, fr_error *error) {
    model_drafter *drafter = &model->drafter;
    for (int32_t s = 0; s < drafter->sequence_count; s++) {
        const fr_draft_row *row = &drafter->sequences[s].given;
        int32_t *drafts = drafter->drafts + (size_t)s * FR_MAX_DRAFTS;
        int32_t wanted = drafter->counts[s];
        int32_t count = wanted ? drafter->made.propose(drafter->made.data, row->history,
                                                       row->history_length, wanted, drafts)
                               : 0;
        bool sound = count >= 0 && count <= wanted;
        for (int32_t i = 0; sound && i < count; i++) {
            sound = model_check_token(model, drafts[i], NULL) == FR_OK;
        }
        if (!sound) {
            return FR_FAIL(error, FR_PLUGIN_ERROR,
                           "the drafter %s gave a token out of range, or %d drafts for %d wanted",
                           drafter->hook->name, count, wanted);
        }
        drafter->counts[s] = count;
    }
    return FR_OK;
}

static const float *row_of(const frk_view *view, int32_t slot, int32_t row) {
    return (const float *)(frk_view_data(view, slot) + (size_t)row * view->stride);
}

/* Writes one sequence's tokens and states for a pass, from this row on, and returns their number.
 */
static int32_t write_inputs(const fr_step *step, int32_t pass, int32_t s, int32_t first) {
    const fr_model *model = step->model;
    const draft_batch *to = &model->drafter.batch;
    const draft_sequence *sequence = &model->drafter.sequences[s];
    if (pass > 0) {
        if (model->drafter.counts[s] <= pass) {
            return 0;
        }
        to->tokens[first] = FR_PREVIOUS_TOKEN(sequence->output_row);
        to->states[first] =
            row_of(&model->program.draft_next_state, slot_of_pass(pass - 1), sequence->output_row);
        return 1;
    }
    for (int32_t i = 0; i < kept_positions(sequence); i++) {
        to->tokens[first + i] = sequence->given.history[sequence->start + i + 1];
        to->states[first + i] =
            row_of(&model->program.draft_first_state, step->sampling.slot, sequence->first_row + i);
    }
    return kept_positions(sequence);
}

static fr_batch describe_pass(const fr_step *step, int32_t pass, const fr_batch *hosts) {
    model_drafter *drafter = &step->model->drafter;
    const draft_batch *to = &drafter->batch;
    fr_batch batch = {FR_SIZED(fr_batch), 0,           to->tokens,          to->starts,
                      to->counts,         to->outputs, hosts->block_tables, hosts->table_widths,
                      to->table_rows};
    for (int32_t s = 0, rows = 0, outputs = 0; s < drafter->sequence_count; s++) {
        draft_sequence *sequence = &drafter->sequences[s];
        int32_t count = write_inputs(step, pass, s, rows);
        if (count > 0) {
            int32_t index = batch.sequence_count++;
            to->starts[index] = sequence->given.history_length - 1 + pass - count;
            to->counts[index] = count;
            to->outputs[index] = drafter->counts[s] > pass;
            to->table_rows[index] = hosts->table_rows ? hosts->table_rows[s] : s;
            sequence->output_row = outputs;
            rows += count;
            outputs += to->outputs[index];
        }
    }
    return batch;
}

static fr_status submit_pass(const fr_step *step, int32_t pass, const fr_batch *hosts,
                             fr_error *error) {
    fr_model *model = step->model;
    model_drafter *drafter = &model->drafter;
    device on = model->device;
    fr_batch batch = describe_pass(step, pass, hosts);
    if (batch.sequence_count == 0) {
        return FR_OK;
    }
    frk_step laid_out;
    bool replayed = false;
    FR_TRY(batch_lay_out(model, slot_of_pass(pass), drafter->batch.rows, &batch, &laid_out, error));
    laid_out.previous_slot = slot_of_pass(pass + FRK_SLOTS - 1);
    laid_out.states = drafter->batch.states;
    FR_TRY(on.backend->forward(on.handle, &laid_out, &replayed, error));
    model->draft_step_count++;
    model->draft_graph_step_count += replayed;
    frk_sampling sampling = {.slot = laid_out.slot,
                             .row_count = laid_out.row_counts[FRK_OUTPUT_ROWS],
                             .rows = drafter->greedy_rows,
                             .tokens =
                                 drafter->sampled + (size_t)pass * (size_t)model->max_sequences};
    return sampling.row_count > 0 ? on.backend->sample(on.handle, &sampling, error) : FR_OK;
}

fr_status fr_step_draft(fr_step *step, const fr_batch *batch, const fr_draft_row *rows,
                        uint32_t row_size, fr_error *error) {
    FR_TRY(step_enter(step, error));
    REQUIRE_ARGUMENT(rows, error);
    FR_TRY(routing_settle(step->model, error));
    model_drafter *drafter = &step->model->drafter;
    if (!drafter->plugin) {
        return FR_FAIL(error, FR_WRONG_STATE, "the model has no drafter; open it with \"draft\"");
    }
    if (row_size < FIRST_ROW_SIZE || row_size % sizeof(void *) != 0) {
        return FR_FAIL(error, FR_INVALID_ARGUMENT, "row_size is %u; pass sizeof(fr_draft_row)",
                       row_size);
    }
    fr_batch given;
    FR_TRY(import_struct(&given, sizeof given, batch, "fr_batch", error));
    FR_TRY(read_sequences(step, &given, rows, row_size, error));
    if (!step->drafted) {
        note_acceptance(step);
        step->drafted = true;
    }
    drafter->passes = choose_counts(step->model);
    drafter->collected = drafter->made.propose || drafter->passes == 0;
    if (drafter->made.propose) {
        FR_TRY(propose(step->model, error));
    }
    for (int32_t pass = 0; !drafter->made.propose && (pass == 0 || pass < drafter->passes);
         pass++) {
        FR_TRY(submit_pass(step, pass, &given, error));
    }
    drafter->step = step;
    return FR_OK;
}

/* The drafts end before the first whose logits were NaN. */
static void collect(fr_model *model) {
    model_drafter *drafter = &model->drafter;
    for (int32_t pass = 0; pass < drafter->passes; pass++) {
        const int32_t *sampled = drafter->sampled + (size_t)pass * (size_t)model->max_sequences;
        for (int32_t s = 0; s < drafter->sequence_count; s++) {
            drafter->drafts[s * FR_MAX_DRAFTS + pass] =
                drafter->counts[s] > pass ? *sampled++ : FR_NO_TOKEN;
        }
    }
    for (int32_t s = 0; s < drafter->sequence_count; s++) {
        int32_t sound = 0;
        while (sound < drafter->counts[s] &&
               drafter->drafts[s * FR_MAX_DRAFTS + sound] != FR_NO_TOKEN) {
            sound++;
        }
        drafter->counts[s] = sound;
    }
}

fr_status draft_await(const fr_step *step, fr_step_result *result, fr_error *error) {
    model_drafter *drafter = &step->model->drafter;
    if (drafter->step != step || !step->drafted) {
        return FR_OK;
    }
    if (!drafter->collected) {
        device on = step->model->device;
        FR_TRY(on.backend->wait(on.handle, slot_of_pass(drafter->passes - 1), error));
        collect(step->model);
        drafter->collected = true;
    }
    result->draft_counts = drafter->counts;
    result->drafts = drafter->drafts;
    return FR_OK;
}

fr_status fr_step_read_draft_logits(fr_step *step, int32_t sequence, float *logits,
                                    fr_error *error) {
    FR_TRY(step_enter(step, error));
    REQUIRE_ARGUMENT(logits, error);
    const model_drafter *drafter = &step->model->drafter;
    fr_step_result result = {0};
    FR_TRY(draft_await(step, &result, error));
    if (!result.drafts || drafter->made.propose) {
        return FR_FAIL(error, FR_WRONG_STATE, "the step has no drafts that came from logits");
    }
    if (sequence < 0 || sequence >= drafter->sequence_count || drafter->passes == 0 ||
        drafter->counts[sequence] != drafter->passes) {
        return FR_FAIL(error, FR_INVALID_ARGUMENT,
                       "sequence %d had no row in the drafter's last step", sequence);
    }
    const frk_view *view = &step->model->program.draft_logits;
    const float *from =
        row_of(view, slot_of_pass(drafter->passes - 1), drafter->sequences[sequence].output_row);
    device on = step->model->device;
    return on.backend->download(on.handle, logits, from, view->stride, error);
}
