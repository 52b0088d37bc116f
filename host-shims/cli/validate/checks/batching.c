/* Whole against chunked against batched. */
#include "validate/checks.h"
#include "validate/compare.h"

enum { SEQUENCES = 4, DECODES = 5 };

static const char state_cause[] =
    "A layer leaves part of its state out of a target, overwrites its source before reading it, "
    "keeps state elsewhere, or sums in an order that depends on the rows of a run.";

/* The rest of the prompt, up to `chunk` tokens, and then one token at a time. */
static int32_t next_count(const sequence *of, int32_t chunk) {
    int32_t prompt_left = of->length - DECODES - of->computed;
    return prompt_left < 1 ? 1 : prompt_left < chunk ? prompt_left : chunk;
}

static fr_status run_whole(rig *self, sequence **whole) {
    const int32_t lengths[SEQUENCES] = {self->long_length, 37, 23, 7};
    outcome_announce(self->out, "running each sequence whole");
    for (int32_t s = 0; s < SEQUENCES; s++) {
        whole[s] = rig_sequence(self, (uint64_t)s, lengths[s]);
        FR_TRY(rig_advance(self, whole[s], lengths[s]));
    }
    return require_variety(self, whole[0]);
}

/* The chunks grow through 1, 4, 13, 40 and so on, to end inside blocks and to cross them. */
static fr_status compare_chunked(rig *self, const sequence *whole) {
    outcome_announce(self->out, "comparing chunked with whole");
    rig_free_blocks(self);
    sequence *chunked = rig_twin(self, whole);
    for (int32_t chunk = 1; chunked->computed < chunked->length;) {
        FR_TRY(rig_advance(self, chunked, next_count(chunked, chunk)));
        chunk = chunk < chunked->length ? 3 * chunk + 1 : chunk;
    }
    return require_same_bits(
        self, whole, chunked,
        self->state_groups ? state_cause
                           : "A layer takes a row's index for its position, reads other rows, or "
                             "sums in an order that depends on the row count.");
}

/* Chunks and decodes share steps, sequences overtake each other, and their order turns. */
static fr_status compare_batched(rig *self, sequence *const *whole) {
    const int32_t chunks[SEQUENCES] = {self->long_length / 4 + 1, 11, 18, 1};
    outcome_announce(self->out, "comparing batched with whole");
    rig_free_blocks(self);
    sequence *batched[SEQUENCES];
    for (int32_t s = 0; s < SEQUENCES; s++) {
        batched[s] = rig_twin(self, whole[s]);
    }
    for (int32_t turn = 0;; turn++) {
        piece pieces[SEQUENCES];
        int32_t count = 0;
        for (int32_t i = 0; i < SEQUENCES; i++) {
            int32_t s = (i + turn) % SEQUENCES;
            if (batched[s]->computed < batched[s]->length) {
                pieces[count++] = next_piece(batched[s], next_count(batched[s], chunks[s]));
            }
        }
        if (count == 0) {
            break;
        }
        FR_TRY(rig_step(self, pieces, count));
    }
    for (int32_t s = SEQUENCES - 1; s >= 0; s--) {
        FR_TRY(require_same_bits(
            self, whole[s], batched[s],
            self->state_groups ? state_cause
                               : "A layer assumes that a step's rows are one sequence, or keeps "
                                 "state between calls. Each row has its own entry in "
                                 "FR_ARG_POSITIONS, and its output must depend on it alone."));
    }
    return FR_OK;
}

fr_status check_batching(rig *self) {
    sequence *whole[SEQUENCES];
    FR_TRY(rig_load(self));
    FR_TRY(run_whole(self, whole));
    FR_TRY(compare_chunked(self, whole[0]));
    FR_TRY(compare_chunked(self, whole[1]));
    FR_TRY(compare_batched(self, whole));
    bool within_window = false;
    for (int32_t g = 0; g < self->group_count; g++) {
        within_window |= self->groups[g].window >= self->long_length;
    }
    return CHECK_PASSED(self, "the same bits whole, chunked and batched, up to %d tokens%s",
                        self->long_length, within_window ? ", which is within a window" : "");
}
