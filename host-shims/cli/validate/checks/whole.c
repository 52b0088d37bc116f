/* Batching and leftovers, for an embedding model that takes each sequence whole. */
#include "validate/checks.h"
#include "validate/compare.h"

enum { SEQUENCES = 6 };

static fr_status run_alone(rig *self, sequence **alone) {
    const int32_t lengths[SEQUENCES] = {7, 1, 37, self->long_length, 23, RIG_SHORT_LENGTH};
    FR_TRY(rig_load(self));
    outcome_announce(self->out, "running each sequence alone");
    for (int32_t s = 0; s < SEQUENCES; s++) {
        alone[s] = rig_sequence(self, (uint64_t)s, lengths[s]);
        FR_TRY(rig_run_whole(self, &alone[s], 1));
    }
    return require_difference(self, alone[0], alone[2]);
}

fr_status check_whole_batching(rig *self) {
    static const int32_t orders[][SEQUENCES] = {{0, 1, 2, 3, 4, 5}, {3, 5, 1, 4, 0, 2}};
    sequence *alone[SEQUENCES];
    FR_TRY(run_alone(self, alone));
    outcome_announce(self->out, "comparing packed with alone");
    for (size_t turn = 0; turn < sizeof orders / sizeof *orders; turn++) {
        sequence *packed[SEQUENCES];
        for (int32_t s = 0; s < SEQUENCES; s++) {
            packed[s] = rig_twin(self, alone[orders[turn][s]]);
        }
        FR_TRY(rig_run_whole(self, packed, SEQUENCES));
        for (int32_t s = 0; s < SEQUENCES; s++) {
            FR_TRY(
                require_same_bits(self, alone[orders[turn][s]], packed[s],
                                  "A layer assumes that a step's rows are one sequence, takes a "
                                  "row's index for its position, or keeps state between calls."));
        }
    }
    return CHECK_PASSED(self, "the same bits alone and packed, up to %d tokens", self->long_length);
}

/* The first sequence ran in fresh scratch, and all the others have used it since. */
fr_status check_whole_leftovers(rig *self) {
    sequence *alone[SEQUENCES];
    FR_TRY(run_alone(self, alone));
    outcome_announce(self->out, "comparing used scratch with fresh");
    sequence *again = rig_twin(self, alone[0]);
    FR_TRY(rig_run_whole(self, &again, 1));
    FR_TRY(require_same_bits(self, alone[0], again,
                             "A layer reads scratch that it has not written, leaves some of its "
                             "output unwritten, or keeps state between calls."));
    return CHECK_PASSED(self, "the same bits in used scratch");
}
