/* The same bits after each level of sleep, with all that it discards filled with NaN. */
#include "validate/checks.h"
#include "validate/compare.h"

#include <string.h>

enum { DECODE_STEPS = 3 };

static const char cause[] = "A layer expects its scratch to keep something from an earlier step, "
                            "or keeps a weight's address or a copy of it between calls.";

static fr_status run(rig *self, sequence *each) {
    if (self->whole_sequences) {
        return rig_run_whole(self, &each, 1);
    }
    rig_free_blocks(self);
    FR_TRY(rig_advance(self, each, each->length - DECODE_STEPS));
    while (each->computed < each->length) {
        FR_TRY(rig_advance(self, each, 1));
    }
    return FR_OK;
}

static bool have_same_drafts(const rig *self, const draft_result *one, const draft_result *other) {
    return one->count == other->count &&
           memcmp(one->tokens, other->tokens, sizeof one->tokens) == 0 &&
           (!one->logits || memcmp((const void *)one->logits, (const void *)other->logits,
                                   (size_t)self->draft_vocabulary * sizeof(float)) == 0);
}

static fr_status compare_after_sleep(rig *self, const sequence *before, int32_t level) {
    fr_model *model = self->opened.model;
    fr_error *error = &self->out->result;
    outcome_announce(self->out, "comparing after level %d of sleep with before", level);
    FR_TRY(fr_model_sleep(model, level, error));
    FR_TRY(fr_model_wake(model, FR_WAKE_ALL, error));
    FR_TRY(level == 2 ? fr_model_reload(model, NULL, error) : FR_OK);
    sequence *after = rig_twin(self, before);
    FR_TRY(run(self, after));
    FR_TRY(require_same_bits(self, before, after, cause));
    return have_same_drafts(self, &before->drafted, &after->drafted)
               ? FR_OK
               : outcome_fail(self->out, cause, "while %s: the drafts differ", self->out->activity);
}

fr_status check_sleep(rig *self) {
    tree_set_bool(self->opened.model_options, "poison_cache", true);
    self->drafts = self->max_drafts > 0;
    FR_TRY(rig_load(self));
    outcome_announce(self->out, "running before any sleep");
    sequence *before = rig_sequence(self, 0, RIG_SHORT_LENGTH);
    FR_TRY(run(self, before));
    if (self->whole_sequences) {
        sequence *other = rig_sequence(self, 1, RIG_SHORT_LENGTH);
        FR_TRY(run(self, other));
        FR_TRY(require_difference(self, before, other));
    } else {
        FR_TRY(require_variety(self, before));
    }
    self->nan_cause = cause;
    FR_TRY(compare_after_sleep(self, before, 1));
    if (strcmp(self->tested->found.weights, "files") != 0) {
        return CHECK_PASSED(self, "the same bits after level 1; level 2 needs weights to reload");
    }
    FR_TRY(compare_after_sleep(self, before, 2));
    return CHECK_PASSED(self, "the same bits after level 1, and after level 2 and a reload");
}
