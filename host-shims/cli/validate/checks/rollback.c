/* Steps that end in wrong tokens, as when drafts are rejected, against the same steps without. */
#include "validate/checks.h"
#include "validate/compare.h"

enum { WIDEST_ROUND = 8, MAX_CASES = 4 };

/* Each sum is the size of a graph, which leaves faults of padding to their own check. */
static const struct {
    int32_t kept;
    int32_t rejected;
} rounds[] = {{1, 3}, {1, 0}, {2, 2}, {1, 7}, {3, 1}, {1, 1}, {4, 4}, {2, 6}};

static const char stateless_cause[] =
    "A layer assumes that a sequence's positions only rise, keeps something of rejected tokens, or "
    "lets a row see later ones. If another check fails too, mend that first.";

static const char state_cause[] =
    "A layer skips a target in the middle of a run, reads its source after a target has replaced "
    "it, or keeps state elsewhere. If another check fails too, mend that first.";

/* Returns how many lengths. The rounds of each cross the split of attention, or the position where
 * a window starts to slide. */
static int32_t choose_lengths(const rig *self, int32_t *lengths) {
    int32_t count = 0;
    lengths[count++] = self->long_length;
    for (int32_t g = 0; g < self->group_count && count < MAX_CASES; g++) {
        int32_t window = self->groups[g].window;
        bool is_new = window > 0 && window < self->long_length - RIG_WATCHED / 2;
        for (int32_t earlier = 0; earlier < g; earlier++) {
            is_new &= self->groups[earlier].window != window;
        }
        if (is_new) {
            int32_t length = window + RIG_WATCHED / 2;
            lengths[count++] = length > RIG_SHORT_LENGTH ? length : RIG_SHORT_LENGTH;
        }
    }
    return count;
}

static fr_status run_rounds(rig *self, sequence *of, bool rejects) {
    rig_free_blocks(self);
    int32_t prompt = of->length - RIG_WATCHED;
    FR_TRY(rig_advance(self, of, prompt > RIG_EAGER_TOKENS ? prompt : RIG_EAGER_TOKENS));
    for (size_t i = 0; of->computed + WIDEST_ROUND <= of->length; i++) {
        size_t turn = i % (sizeof rounds / sizeof *rounds);
        piece next = next_piece(of, rounds[turn].kept);
        next.rejected = rejects ? rounds[turn].rejected : 0;
        FR_TRY(rig_step(self, &next, 1));
    }
    return FR_OK;
}

static fr_status compare(rig *self, sequence *const *straight, int32_t count, const char *where) {
    outcome_announce(self->out, "comparing rollbacks%s with none", where);
    for (int32_t i = 0; i < count; i++) {
        sequence *rolled_back = rig_twin(self, straight[i]);
        FR_TRY(run_rounds(self, rolled_back, true));
        FR_TRY(require_same_bits(self, straight[i], rolled_back,
                                 self->state_groups ? state_cause : stateless_cause));
    }
    return FR_OK;
}

fr_status check_rollback(rig *self) {
    int32_t lengths[MAX_CASES];
    sequence *straight[MAX_CASES];
    int32_t count = choose_lengths(self, lengths);
    FR_TRY(rig_load(self));
    outcome_announce(self->out, "running without rollbacks");
    for (int32_t i = 0; i < count; i++) {
        straight[i] = rig_sequence(self, (uint64_t)i, lengths[i]);
        FR_TRY(run_rounds(self, straight[i], false));
        FR_TRY(require_variety(self, straight[i]));
    }
    FR_TRY(compare(self, straight, count, ""));
    int64_t replayed = 0;
    if (rig_has_graphs(self)) {
        tree_set_bool(self->opened.model_options, "graphs", true);
        FR_TRY(rig_load(self));
        FR_TRY(compare(self, straight, count, " in graphs"));
        FR_TRY(rig_statistic(self, "graph_steps", &replayed));
    }
    return CHECK_PASSED(self, "the same bits after rollbacks of 1 to %d tokens%s", WIDEST_ROUND - 1,
                        replayed > 0 ? ", also in graphs" : "");
}
