#include "step/model.h"
#include "support/boundary.h"

#include <stdlib.h>

fr_status routing_open(fr_model *model, fr_error *error) {
    const fr_routing_hook *hook = &model->architecture->hooks.routing;
    model->routing.router.struct_size = sizeof model->routing.router;
    if (hook->create) {
        hook->create(&model->graph.handle, &model->routing.router);
    }
    if (model->routing.router.route) {
        FR_TRY(model_check_generates(model, "route its tokens", error));
    }
    return graph_status(&model->graph, error);
}

void routing_close(fr_model *model) {
    if (model->routing.router.release) {
        model->routing.router.release(model->routing.router.data);
    }
}

fr_status routing_load(fr_model *model, fr_error *error) {
    model_routing *routing = &model->routing;
    size_t rows = (size_t)model->row_capacity[FRK_ALL_ROWS];
    routing->sequences = calloc((size_t)model->max_sequences, sizeof *routing->sequences);
    routing->given = calloc(3 * rows, sizeof *routing->given);
    if (!routing->sequences || !routing->given) {
        return FR_FAIL_MEMORY(error);
    }
    routing->embedded = routing->given + rows;
    routing->adapters = routing->embedded + rows;
    return FR_OK;
}

void routing_unload(fr_model *model) {
    free(model->routing.sequences);
    free(model->routing.given);
    model->routing = (model_routing){model->routing.router};
}

static fr_status route_token(const fr_model *model, uint64_t carry, int32_t token,
                             fr_routed_token *routed, fr_error *error) {
    const fr_token_router *router = &model->routing.router;
    FR_TRY(model_check_token(model, token, error));
    *routed = router->route ? router->route(router->data, carry, token)
                            : (fr_routed_token){carry, token, 0, token};
    if (routed->embedded < 0 || routed->embedded >= model->vocabulary || routed->adapter < 0 ||
        (size_t)routed->adapter > model->graph.adapters.count) {
        return FR_FAIL(
            error, FR_PLUGIN_ERROR,
            "the plugin routes token %d to token %d and adapter %d, which is out of range", token,
            routed->embedded, routed->adapter);
    }
    return FR_OK;
}

fr_status fr_model_route_tokens(const fr_model *model, uint64_t *carry, const int32_t *tokens,
                                int32_t count, int32_t *keys, fr_error *error) {
    REQUIRE_ARGUMENT(model, error);
    REQUIRE_ARGUMENT(carry, error);
    REQUIRE_ARGUMENT(tokens, error);
    fr_routed_token routed = {*carry};
    for (int32_t i = 0; i < count; i++) {
        FR_TRY(route_token(model, routed.carry, tokens[i], &routed, error));
        if (keys) {
            keys[i] = routed.key;
        }
    }
    *carry = routed.carry;
    return FR_OK;
}

fr_status routing_check_unswitched(const fr_model *model, const int32_t *prompt, int32_t count,
                                   fr_error *error) {
    fr_routed_token routed = {0};
    for (int32_t i = 0; i < count; i++) {
        FR_TRY(route_token(model, routed.carry, prompt[i], &routed, error));
        if (routed.adapter) {
            return FR_FAIL(error, FR_INVALID_ARGUMENT,
                           "an adapter is named, but the prompt switches to %s at position %d",
                           model->graph.adapters.items[routed.adapter - 1].name, i);
        }
        /* A return to the base has no adapter, and would leave the named one on. */
        if (routed.embedded != prompt[i]) {
            return FR_FAIL(
                error, FR_INVALID_ARGUMENT,
                "an adapter is named, but the prompt has the control token %d at position %d",
                prompt[i], i);
        }
    }
    return FR_OK;
}

static fr_status read_sequences(fr_model *model, const fr_batch *batch, fr_error *error) {
    for (int32_t s = 0, row = 0; s < batch->sequence_count; row += batch->counts[s++]) {
        int32_t id = batch->adapters ? batch->adapters[s] : 0;
        routed_sequence *sequence = &model->routing.sequences[s];
        *sequence = (routed_sequence){
            batch->carries ? batch->carries[s] : 0, adapter_with_id(model, id),
            batch->adapter_starts ? batch->adapter_starts[s] : 0, row - batch->starts[s]};
        if (id && !sequence->named) {
            return FR_FAIL(error, FR_INVALID_ARGUMENT,
                           "sequence %d has the adapter %d, which is unknown or was unloaded", s,
                           id);
        }
        if (model->routing.router.route && !batch->carries && batch->starts[s] > 0) {
            return FR_FAIL(
                error, FR_INVALID_ARGUMENT,
                "the model routes by its tokens, so sequence %d needs the carry of those "
                "before position %d, from fr_model_route_tokens",
                s, batch->starts[s]);
        }
    }
    return FR_OK;
}

/* Token 0 stands in for one that is not known yet. Sets `changed` if a row differs from what the
 * arrays held. */
static fr_status route_rows(fr_model *model, bool *changed, fr_error *error) {
    model_routing *routing = &model->routing;
    const frk_row *rows = routing->step.rows[FRK_ALL_ROWS];
    fr_routed_token routed = {0};
    for (int32_t i = 0; i < routing->step.row_counts[FRK_ALL_ROWS]; i++) {
        bool is_first = i == 0 || rows[i].sequence != rows[i - 1].sequence;
        uint64_t carry = is_first ? routing->sequences[rows[i].sequence].carry : routed.carry;
        int32_t token = routing->given[i];
        FR_TRY(route_token(model, carry, token < 0 ? 0 : token, &routed, error));
        int32_t embedded = token < 0 ? token : routed.embedded;
        *changed |= embedded != routing->embedded[i] || routed.adapter != routing->adapters[i];
        routing->embedded[i] = embedded;
        routing->adapters[i] = routed.adapter;
    }
    return FR_OK;
}

/* The deltas of a base row, or of its shadow. In each stream, an adapter that a token switched on
 * wins over the host's choice. */
static const frk_delta *deltas_of(const fr_model *model, const frk_row *row, bool shadow) {
    const routed_sequence *sequence = &model->routing.sequences[row->sequence];
    int32_t routed = model->routing.adapters[row->source];
    const model_adapter *candidates[] = {
        routed ? model->adapters.all.items[routed - 1] : NULL,
        row->position >= sequence->named_start ? sequence->named : NULL,
    };
    for (size_t i = 0; i < COUNT_OF(candidates); i++) {
        if (candidates[i] && shadow == (model->graph.has_shadows && !candidates[i]->folder)) {
            return candidates[i]->sites;
        }
    }
    return NULL;
}

/* Appends the twin of a row to its set. */
static void pair(frk_step *step, frk_row *const *rows, frk_row_set set, int32_t index,
                 frk_row twin) {
    twin.twin = index + 1;
    rows[set][step->row_counts[set]++] = twin;
    rows[set][index].twin = step->row_counts[set];
}

static frk_step assign_adapters(fr_model *model) {
    model_routing *routing = &model->routing;
    frk_step step = routing->step;
    frk_row *const *rows = model->steps[step.slot].rows;
    step.tokens = routing->embedded;
    for (int32_t i = 0; i < step.row_counts[FRK_ALL_ROWS]; i++) {
        frk_row *row = &rows[FRK_ALL_ROWS][i];
        row->twin = 0;
        row->deltas = deltas_of(model, row, false);
    }
    for (int32_t i = 0; i < routing->step.row_counts[FRK_OUTPUT_ROWS]; i++) {
        frk_row *output = &rows[FRK_OUTPUT_ROWS][i];
        int32_t source = routing->sequences[output->sequence].row_offset + output->position;
        frk_row base = *output = rows[FRK_ALL_ROWS][source];
        const frk_delta *deltas = deltas_of(model, &base, true);
        if (deltas) {
            *output = (frk_row){base.sequence, base.position, step.row_counts[FRK_ALL_ROWS],
                                .shadow = true, .deltas = deltas};
            routing->embedded[output->source] = routing->embedded[source];
            pair(&step, rows, FRK_ALL_ROWS, source, *output);
            pair(&step, rows, FRK_OUTPUT_ROWS, i, base);
        }
    }
    return step;
}

/* Waits for the tokens that the previous step sampled. */
static fr_status learn_tokens(fr_model *model, fr_error *error) {
    model_routing *routing = &model->routing;
    fr_step *previous = &model->steps[routing->step.previous_slot];
    FR_TRY(step_await(previous, error));
    for (int32_t i = 0; i < routing->step.row_counts[FRK_ALL_ROWS]; i++) {
        if (routing->given[i] < 0) {
            int32_t sampled = previous->sampling.tokens[FR_PREVIOUS_TOKEN(routing->given[i])];
            routing->given[i] = routing->embedded[i] = sampled == FR_NO_TOKEN ? 0 : sampled;
        }
    }
    return FR_OK;
}

fr_status routing_apply(fr_model *model, const fr_batch *batch, frk_step *laid_out,
                        fr_error *error) {
    model_routing *routing = &model->routing;
    if (!routing->router.route && !batch->adapters) {
        return FR_OK;
    }
    FR_TRY(read_sequences(model, batch, error));
    routing->step = *laid_out;
    bool has_unknown = false;
    for (int32_t i = 0; i < laid_out->row_counts[FRK_ALL_ROWS]; i++) {
        routing->given[i] = batch->tokens[i];
        has_unknown |= batch->tokens[i] < 0;
    }
    /* A step that overwrites its states cannot be run again. */
    if (has_unknown && routing->router.route && graph_has_state(&model->graph)) {
        FR_TRY(learn_tokens(model, error));
        has_unknown = false;
    }
    FR_TRY(route_rows(model, &(bool){false}, error));
    *laid_out = assign_adapters(model);
    routing->is_guess = has_unknown && routing->router.route;
    return FR_OK;
}

fr_status routing_settle(fr_model *model, fr_error *error) {
    model_routing *routing = &model->routing;
    if (!routing->is_guess) {
        return FR_OK;
    }
    routing->is_guess = false;
    FR_TRY(learn_tokens(model, error));
    bool changed = false;
    FR_TRY(route_rows(model, &changed, error));
    if (!changed) {
        return FR_OK;
    }
    model->repeated_step_count++;
    frk_step again = assign_adapters(model);
    return model->device.backend->forward(model->device.handle, &again, &(bool){false}, error);
}
