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

fr_status check_leftovers(rig *self) {
    FR_TRY(rig_load(self));
    outcome_announce(self->out, "running the first step");
    sequence *fresh = rig_sequence(self, 1, LENGTH);
    FR_TRY(rig_advance(self, fresh, LENGTH));
    FR_TRY(require_variety(self, fresh));
    FR_TRY(compare_in_used_memory(self, fresh));
    FR_TRY(compare_with_fewer_rows(self, fresh, 6));
    FR_TRY(compare_with_fewer_rows(self, fresh, 1));
    return CHECK_PASSED(self, "the same bits in used scratch and cache, and with rows left out");
}
