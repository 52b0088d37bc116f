#include "validate/rig.h"

#include "terminal.h"
#include "validate/blocks.h"

#include <ferrule/kit/error.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

enum {
    PAST_WINDOW = 96, /* enough for whole blocks to leave the window before the watched positions */
    WIDEST_WINDOW = 1 << 16,
    WIDEST_SPLIT = 1024,
    UNSEEN_WINDOW = 512, /* assumed of bidirectional layers, which no cache group describes */
    MAX_OUTPUTS = 128,
    TOKENS_PER_SWITCH = 9,
    ADAPTER_START = 3,
};

static const char not_a_number[] =
    "A layer divides by zero, overflows, or reads memory that it has not written.";

static int32_t smaller(int32_t a, int32_t b) { return a < b ? a : b; }

static int32_t larger(int32_t a, int32_t b) { return a > b ? a : b; }

static int32_t *new_integers(int32_t count) {
    return allocated(calloc((size_t)count + 1, sizeof(int32_t)));
}

/* Knuth's 64-bit linear congruential generator, of which only the high bits are good. */
int32_t draw_below(uint64_t *state, int32_t limit) {
    *state = *state * 6364136223846793005U + 1442695040888963407U;
    return (int32_t)(((*state >> 32) * (uint64_t)limit) >> 32);
}

static void choose_lengths(rig *self) {
    const json_object *model = self->opened.description;
    int32_t context = (int32_t)tree_integer(model, "max_context");
    const json_object *embedding = tree_get(model, "embedding");
    self->whole_sequences = tree_bool(embedding, "whole_sequences");
    int32_t window = self->whole_sequences ? UNSEEN_WINDOW : 0;
    int32_t split = 0;
    self->vocabulary = (int32_t)tree_integer(model, "vocabulary");
    self->width = embedding ? (int32_t)tree_integer(embedding, "dimensions") : self->vocabulary;
    self->group_count = (int32_t)tree_length(tree_get(model, "cache_groups"));
    self->groups = allocated(calloc((size_t)self->group_count + 1, sizeof *self->groups));
    for (int32_t g = 0; g < self->group_count; g++) {
        json_object *described =
            json_object_array_get_idx(tree_get(model, "cache_groups"), (size_t)g);
        rig_group *group = &self->groups[g];
        group->window = (int32_t)tree_integer(described, "window");
        group->block_size = (int32_t)tree_integer(described, "block_size");
        self->state_groups += tree_integer(described, "state_bytes") > 0;
        window = larger(window, group->window);
        split = larger(split, (int32_t)tree_integer(described, "split_tokens"));
    }
    self->window_length = smaller(context, smaller(window, WIDEST_WINDOW) + PAST_WINDOW);
    self->long_length = larger(larger(self->long_length, self->window_length),
                               smaller(context, smaller(split, WIDEST_SPLIT) + RIG_WATCHED / 2));
}

static fr_status find_switches(rig *self) {
    if (!tree_bool(self->opened.description, "routes")) {
        return FR_OK;
    }
    self->switches = new_integers(self->vocabulary);
    for (int32_t token = 0; token < self->vocabulary; token++) {
        /* From the carry after the last switch too, to find those that only switch back. */
        for (int32_t before = 0; before < (self->switch_count ? 2 : 1); before++) {
            uint64_t start = 0;
            FR_TRY(fr_model_route_tokens(self->opened.model, &start, self->switches, before, NULL,
                                         &self->out->result));
            uint64_t carry = start;
            int32_t key = 0;
            FR_TRY(fr_model_route_tokens(self->opened.model, &carry, &token, 1, &key,
                                         &self->out->result));
            if (carry != start || key != token) {
                self->switches[self->switch_count++] = token;
                break;
            }
        }
    }
    return FR_OK;
}

fr_status rig_open(rig *self) {
    FR_TRY(subject_open(self->tested, &self->opened, self->out));
    json_object *options = self->opened.model_options;
    if (self->without_drafter) {
        json_object_object_del(options, "draft");
        json_object_object_del(options, "draft_tokens");
        json_object_object_del(options, "draft_config");
        FR_TRY(session_reopen(&self->opened, &self->out->result));
    }
    const json_object *drafter = tree_get(self->opened.description, "drafter");
    if (drafter) {
        self->max_drafts = (int32_t)tree_integer(drafter, "max_drafts");
        self->draft_vocabulary = (int32_t)tree_integer(drafter, "vocabulary");
        tree_set_bool(options, "draft_adapts", false);
    }
    choose_lengths(self);
    for (int32_t g = 0; g < self->group_count; g++) {
        rig_group *group = &self->groups[g];
        int32_t longest = self->long_length + RIG_OVERHANG;
        bool is_recurrent = g < self->state_groups;
        self->columns =
            larger(self->columns, is_recurrent ? longest + 1 : blocks_for(group, longest));
        group->deck_size = is_recurrent ? RIG_STATES
                                        : 2 * blocks_for(group, self->long_length) +
                                              RIG_SEQUENCES * blocks_for(group, RIG_SHORT_LENGTH);
        group->deck = new_integers(group->deck_size);
    }
    tree_set_bool(options, "graphs", false);
    tree_set_integer(options, "max_sequences", RIG_SEQUENCES);
    tree_set_integer(options, "max_outputs", MAX_OUTPUTS);
    if (self->whole_sequences) {
        tree_set_integer(options, "max_context", self->long_length);
    }
    tree_set_integer(options, "max_batch_tokens",
                     self->long_length + RIG_SEQUENCES * RIG_SHORT_LENGTH);
    return find_switches(self);
}

fr_status rig_load(rig *self) {
    fr_error *error = &self->out->result;
    outcome_announce(self->out, "loading the model on %s",
                     tree_text(self->opened.model_options, "device"));
    FR_TRY(session_reopen(&self->opened, error));
    FR_TRY(fr_model_load(self->opened.model, error));
    int32_t *counts = new_integers(self->group_count);
    int32_t *arenas = new_integers(self->group_count);
    for (int32_t g = 0; g < self->group_count; g++) {
        counts[g] = self->groups[g].deck_size + 1;
        arenas[g] = g;
    }
    fr_cache_layout layout = {FR_SIZED(fr_cache_layout), self->group_count, counts, arenas};
    fr_status status = fr_model_allocate_cache(self->opened.model, &layout, error);
    free(counts);
    free(arenas);
    rig_free_blocks(self);
    return status;
}

void rig_end(rig *self) {
    outcome_announce(self->out, "closing the model");
    session_end(&self->opened);
    while (self->newest) {
        sequence *each = self->newest;
        self->newest = each->older;
        for (int32_t i = 0; i < each->length; i++) {
            free(each->logits[i]);
        }
        free(each->logits);
        free(each->drafted.logits);
        free(each->tokens);
        free(each->blocks);
        free(each->keeps_state);
        free(each);
    }
    for (int32_t g = 0; g < self->group_count; g++) {
        free(self->groups[g].deck);
    }
    free(self->groups);
    free(self->switches);
}

sequence *rig_sequence(rig *self, uint64_t seed, int32_t length) {
    sequence *made = allocated(malloc(sizeof *made));
    *made = (sequence){.length = length,
                       .tokens = new_integers(length),
                       .blocks = new_integers(self->group_count * self->columns),
                       .keeps_state =
                           allocated(calloc((size_t)length + RIG_OVERHANG + 1, sizeof(bool))),
                       .logits = allocated(calloc((size_t)length, sizeof(float *))),
                       .older = self->newest};
    for (int32_t i = 0; i <= length; i++) {
        bool switches = self->switch_count && draw_below(&seed, TOKENS_PER_SWITCH) == 0;
        int32_t token = switches ? self->switches[draw_below(&seed, self->switch_count)]
                                 : draw_below(&seed, self->vocabulary);
        made->tokens[i] = allowed_token(self->opened.description, token);
    }
    return self->newest = made;
}

sequence *rig_twin(rig *self, const sequence *original) {
    sequence *twin = rig_sequence(self, 0, original->length);
    memcpy(twin->tokens, original->tokens, ((size_t)original->length + 1) * sizeof(int32_t));
    return twin;
}

piece next_piece(sequence *of, int32_t most) {
    int32_t count = smaller(most, of->length - of->computed);
    int32_t watched = of->computed + count - (of->length - RIG_WATCHED);
    return (piece){of, count, larger(0, smaller(count, watched)), 0};
}

static fr_status fill_table(rig *self, int32_t g, const piece *pieces, int32_t count,
                            int32_t *table) {
    for (int32_t s = 0; s < count; s++) {
        FR_TRY(fill_row(self, g, &pieces[s], table + (ptrdiff_t)s * self->columns));
    }
    return FR_OK;
}

static void write_tokens(const rig *self, const piece *from, int32_t *tokens) {
    const sequence *of = from->of;
    memcpy(tokens, of->tokens + of->computed, (size_t)from->count * sizeof *tokens);
    for (int32_t i = from->count; i < from->count + from->rejected; i++) {
        int32_t right = of->tokens[smaller(of->computed + i, of->length)];
        int32_t wrong = self->switch_count && i == from->count
                            ? self->switches[right % self->switch_count]
                            : (right + 1) % self->vocabulary;
        tokens[i] = allowed_token(self->opened.description, wrong);
    }
}

static fr_status keep_drafts(rig *self, fr_step *step, const fr_step_result *result, int32_t s,
                             int32_t wanted, draft_result *kept) {
    free(kept->logits);
    *kept = (draft_result){.count = result->draft_counts[s]};
    memcpy(kept->tokens, result->drafts + (ptrdiff_t)s * FR_MAX_DRAFTS,
           (size_t)kept->count * sizeof(int32_t));
    if (self->draft_vocabulary == 0 || wanted == 0) {
        return FR_OK;
    }
    if (kept->count < wanted) {
        return outcome_fail(self->out, not_a_number,
                            "while %s: the drafter's logits gave no token for draft %d of %d",
                            self->out->activity, kept->count + 1, wanted);
    }
    kept->logits = allocated(malloc((size_t)self->draft_vocabulary * sizeof(float)));
    return fr_step_read_draft_logits(step, s, kept->logits, &self->out->result);
}

static fr_status draft(rig *self, const piece *pieces, const fr_batch *batch, fr_step *step) {
    fr_draft_row rows[RIG_SEQUENCES];
    int32_t count = batch->sequence_count;
    for (int32_t s = 0; s < count; s++) {
        rows[s] = (fr_draft_row){.history = pieces[s].of->tokens,
                                 .history_length = batch->starts[s] + pieces[s].count + 1,
                                 .verified = pieces[s].rejected,
                                 .wanted = pieces[s].outputs > 0 ? self->max_drafts : 0};
    }
    fr_step_result result = {FR_SIZED(fr_step_result)};
    FR_TRY(fr_step_draft(step, batch, rows, sizeof *rows, &self->out->result));
    FR_TRY(fr_step_wait(step, &result, &self->out->result));
    for (int32_t s = 0; s < count; s++) {
        FR_TRY(keep_drafts(self, step, &result, s, rows[s].wanted, &pieces[s].of->drafted));
    }
    return FR_OK;
}

typedef struct adapter_arrays {
    uint64_t carries[RIG_SEQUENCES];
    int32_t ids[RIG_SEQUENCES];
    int32_t starts[RIG_SEQUENCES];
} adapter_arrays;

static fr_status fill_adapters(rig *self, const piece *pieces, int32_t count, adapter_arrays *to) {
    fr_model *model = self->opened.model;
    fr_adapter_choice choice = {FR_SIZED(fr_adapter_choice)};
    if (self->opened.adapter) {
        FR_TRY(fr_model_choose_adapter(model, self->opened.adapter, pieces->of->tokens, 0, 0,
                                       &choice, &self->out->result));
    }
    for (int32_t s = 0; s < count; s++) {
        to->ids[s] = choice.adapter;
        to->starts[s] = ADAPTER_START;
        FR_TRY(fr_model_route_tokens(model, &to->carries[s], pieces[s].of->tokens,
                                     pieces[s].of->computed, NULL, &self->out->result));
    }
    return FR_OK;
}

static fr_status submit(rig *self, const piece *pieces, int32_t count, fr_step **step) {
    int32_t starts[RIG_SEQUENCES];
    int32_t counts[RIG_SEQUENCES];
    int32_t outputs[RIG_SEQUENCES];
    adapter_arrays adapters = {0};
    FR_TRY(fill_adapters(self, pieces, count, &adapters));
    int32_t *tokens = new_integers(count * (self->long_length + RIG_OVERHANG));
    int32_t snapshot_counts[RIG_SEQUENCES];
    int32_t *snapshot_ends = new_integers(count * (self->long_length + RIG_OVERHANG));
    for (int32_t s = 0, row = 0, listed = 0; s < count; row += counts[s++]) {
        snapshot_counts[s] = list_snapshots(&pieces[s], snapshot_ends + listed);
        listed += snapshot_counts[s];
        starts[s] = pieces[s].of->computed;
        counts[s] = pieces[s].count + pieces[s].rejected;
        outputs[s] = pieces[s].outputs + pieces[s].rejected;
        write_tokens(self, &pieces[s], tokens + row);
    }
    int32_t *widths = new_integers(self->group_count);
    int32_t **tables = allocated(calloc((size_t)self->group_count + 1, sizeof *tables));
    fr_status status = FR_OK;
    for (int32_t g = 0; g < self->group_count && status == FR_OK; g++) {
        widths[g] = self->columns;
        tables[g] = new_integers(count * self->columns);
        status = fill_table(self, g, pieces, count, tables[g]);
    }
    if (status == FR_OK) {
        fr_batch batch = {FR_SIZED(fr_batch),
                          .sequence_count = count,
                          .tokens = tokens,
                          .starts = starts,
                          .counts = counts,
                          .outputs = outputs,
                          .block_tables = (const int32_t *const *)tables,
                          .table_widths = widths,
                          .carries = adapters.carries,
                          .adapters = adapters.ids,
                          .adapter_starts = adapters.starts,
                          .snapshot_counts = snapshot_counts,
                          .snapshot_ends = snapshot_ends};
        status = fr_step_forward(self->opened.model, &batch, step, &self->out->result);
        if (status == FR_OK && self->drafts) {
            status = draft(self, pieces, &batch, *step);
        }
    }
    for (int32_t g = 0; g < self->group_count; g++) {
        free(tables[g]);
    }
    free(tables);
    free(widths);
    free(snapshot_ends);
    free(tokens);
    return status;
}

/* Minus infinity is how a model forbids a token. */
static fr_status require_numbers(rig *self, const sequence *of, int32_t position) {
    bool any_finite = false;
    for (int32_t token = 0; token < self->width; token++) {
        float logit = of->logits[position][token];
        if (isnan(logit) || logit == INFINITY) {
            return outcome_fail(self->out, self->nan_cause ? self->nan_cause : not_a_number,
                                "while %s: the logit of token %d is %s at position %d of %d",
                                self->out->activity, token, isnan(logit) ? "NaN" : "infinite",
                                position, of->length);
        }
        any_finite |= logit != -INFINITY;
    }
    return any_finite ? FR_OK
                      : outcome_fail(self->out, not_a_number,
                                     "while %s: no logit is finite at position %d of %d",
                                     self->out->activity, position, of->length);
}

static fr_status collect(rig *self, const piece *pieces, int32_t count, fr_step *step) {
    fr_step_result result = {FR_SIZED(fr_step_result)};
    size_t bytes = (size_t)self->width * sizeof(float);
    FR_TRY(fr_step_wait(step, &result, &self->out->result));
    for (int32_t s = 0, row = 0; s < count; row += pieces[s++].rejected) {
        sequence *of = pieces[s].of;
        of->computed += pieces[s].count;
        release_states(self, of);
        for (int32_t position = of->computed - pieces[s].outputs; position < of->computed;
             position++) {
            free(of->logits[position]);
            of->logits[position] = allocated(malloc(bytes));
            if (result.embeddings) {
                memcpy(of->logits[position],
                       (const char *)result.embeddings + (size_t)row++ * bytes, bytes);
            } else {
                FR_TRY(
                    fr_step_read_logits(step, row++, 1, of->logits[position], &self->out->result));
            }
            FR_TRY(require_numbers(self, of, position));
        }
    }
    return FR_OK;
}

fr_status rig_step(rig *self, const piece *pieces, int32_t count) {
    self->out->heartbeats++;
    fr_step *step = NULL;
    fr_status status = submit(self, pieces, count, &step);
    if (status == FR_OK) {
        status = collect(self, pieces, count, step);
    }
    fr_step_release(step);
    if (status == FR_OK || status == CHECK_FAILED) {
        return status;
    }
    fr_error refusal = self->out->result;
    return outcome_fail(self->out,
                        status == FR_DEVICE_ERROR
                            ? "A kernel goes outside its buffers, as by indexing with the position "
                              "of a padding row, which is -1."
                            : "",
                        "while %s: %s", self->out->activity, refusal.message);
}

fr_status rig_advance(rig *self, sequence *of, int32_t most) {
    piece alone = next_piece(of, most);
    return rig_step(self, &alone, 1);
}

fr_status rig_run_whole(rig *self, sequence *const *sequences, int32_t count) {
    piece pieces[RIG_SEQUENCES];
    int32_t s = 0;
    do {
        pieces[s] = (piece){sequences[s], sequences[s]->length, 1, 0};
    } while (++s < count);
    rig_free_blocks(self);
    return rig_step(self, pieces, count);
}

bool rig_has_graphs(const rig *self) {
    const survey *found = &self->tested->found;
    return strcmp(found->device_kind, "cuda") == 0 && strcmp(found->graph_capture, "never") != 0;
}

fr_status rig_statistic(rig *self, const char *key, int64_t *value) {
    fr_buffer msgpack = {0};
    json_object *statistics = NULL;
    FR_TRY(fr_model_statistics(self->opened.model, &msgpack, &self->out->result));
    FR_TRY(tree_from_msgpack(&msgpack, &statistics, &self->out->result));
    *value = tree_integer(statistics, key);
    json_object_put(statistics);
    return FR_OK;
}
