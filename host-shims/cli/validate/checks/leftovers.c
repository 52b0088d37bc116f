/* What no row asked for must not count: the content of reused memory, and rows that are left out.
 * These are the faults of padding that show on any device. */
#include "validate/checks.h"
#include "validate/compare.h"

enum { LENGTH = 21 }; /* ends inside a block, and every position is watched */

static fr_status compare_in_used_memory(rig *self, const sequence *fresh) {
    outcome_announce(self->out, "comparing used scratch and cache with fresh ones");
    sequence *earlier = rig_sequence(self, 2, RIG_SHORT_LENGTH);
    FR_TRY(rig_advance(self, earlier, earlier->length));
    sequence *again = rig_twin(self, fresh);
    rig_inherit_blocks(self, again, earlier);
    FR_TRY(rig_advance(self, again, LENGTH));
    return require_same_bits(self, fresh, again,
                             "A layer reads scratch that it has not written, leaves some of its "
                             "output unwritten, or keeps state between calls.");
}

static fr_status compare_with_fewer_rows(rig *self, const sequence *all, int32_t outputs) {
    outcome_announce(self->out, "comparing %d wanted rows with all %d", outputs, LENGTH);
    piece some = {rig_twin(self, all), LENGTH, outputs, 0};
    FR_TRY(rig_step(self, &some, 1));
    return require_same_bits(self, all, some.of,
                             "A layer that feeds only the logits expects every row of a sequence, "
                             "but gets only those whose logits are wanted.");
}

/* The first runs are shorter than a layer's memory, and each state has a block of its own. */
static fr_status run_from_kept_states(rig *self, sequence *of) {
    for (int32_t count = 1; of->computed < of->length; count *= 2) {
        piece next = next_piece(of, count);
        of->keeps_state[of->computed + next.count] = true;
        FR_TRY(rig_step(self, &next, 1));
    }
    return FR_OK;
}

static fr_status compare_in_used_states(rig *self) {
    static const char cause[] =
        "A layer reads a target, as when its source is NULL, or writes only a part of one. Zero "
        "times an old value is not zero if that is NaN.";
    sequence *clean = rig_sequence(self, 1, LENGTH);
    sequence *earlier = rig_sequence(self, 2, RIG_SHORT_LENGTH);
    sequence *again = rig_twin(self, clean);
    sequence *poisoned = rig_twin(self, clean);
    FR_TRY(rig_load(self));
    outcome_announce(self->out, "comparing states in used blocks with fresh ones");
    FR_TRY(run_from_kept_states(self, clean));
    FR_TRY(run_from_kept_states(self, earlier));
    rig_inherit_blocks(self, again, earlier);
    FR_TRY(run_from_kept_states(self, again));
    FR_TRY(require_same_bits(self, clean, again, cause));

    tree_set_bool(self->opened.model_options, "poison_cache", true);
    FR_TRY(rig_load(self));
    outcome_announce(self->out, "running in blocks that are full of NaN");
    self->nan_cause = cause;
    FR_TRY(run_from_kept_states(self, poisoned));
    return require_same_bits(self, clean, poisoned, cause);
}

fr_status check_leftovers(rig *self) {
    FR_TRY(rig_load(self));
    outcome_announce(self->out, "running the first step");
    sequence *fresh = rig_sequence(self, 1, LENGTH);
    FR_TRY(rig_advance(self, fresh, LENGTH));
    FR_TRY(require_variety(self, fresh));
    FR_TRY(compare_in_used_memory(self, fresh));
    FR_TRY(compare_with_fewer_rows(self, fresh, 6));
    FR_TRY(compare_with_fewer_rows(self, fresh, 1));
    if (self->state_groups) {
        FR_TRY(compare_in_used_states(self));
    }
    return CHECK_PASSED(self, "the same bits in used scratch and cache, %sand with rows left out",
                        self->state_groups ? "in blocks of NaN, " : "");
}
