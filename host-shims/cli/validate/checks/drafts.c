/* The drafts that follow a sequence, however it was run, and the model with and without them. */
#include "validate/checks.h"
#include "validate/compare.h"

#include <string.h>

enum {
    SEQUENCES = 3,
    ECHO = 6, /* the last tokens, which also come early, for a drafter that copies */
};

static const char drafter_cause[] =
    "The drafter keeps state between calls, or one of its layers takes a row's index for its "
    "position or a step's rows for one sequence. If another check fails too, mend that first.";

static const char overwrites_cause[] =
    "The drafter writes outside its buffers, or changes state that the model's layers read. If "
    "another check fails too, mend that first.";

static fr_status require_same_drafts(rig *self, const sequence *expected, const sequence *actual) {
    const draft_result *wanted = &expected->drafted;
    const draft_result *got = &actual->drafted;
    const char *differing = NULL;
    if (got->count != wanted->count ||
        memcmp(got->tokens, wanted->tokens, sizeof got->tokens) != 0) {
        differing = "drafts";
    } else if (got->logits && memcmp((const void *)got->logits, (const void *)wanted->logits,
                                     (size_t)self->draft_vocabulary * sizeof(float)) != 0) {
        differing = "drafter's logits";
    }
    return differing
               ? outcome_fail(self->out, drafter_cause, "while %s: the %s after %d tokens differ",
                              self->out->activity, differing, actual->length + 1)
               : FR_OK;
}

/* Between blocks, and before the last two tokens. */
static int32_t last_boundary(const rig *self, const sequence *of) {
    int32_t block_size = self->group_count ? self->groups[self->group_count - 1].block_size : 1;
    return (of->length - 2) / block_size * block_size;
}

static void make_sequences(rig *self, sequence **whole) {
    int32_t room = self->tested->found.context - RIG_OVERHANG - 1;
    const int32_t lengths[SEQUENCES] = {self->long_length < room ? self->long_length : room, 29,
                                        18};
    for (int32_t s = 0; s < SEQUENCES; s++) {
        whole[s] = rig_sequence(self, (uint64_t)s, lengths[s]);
        memcpy(whole[s]->tokens + 1, whole[s]->tokens + lengths[s] + 1 - ECHO,
               ECHO * sizeof(int32_t));
    }
    whole[0]->keeps_state[lengths[0] - 1] = true;
    whole[0]->keeps_state[last_boundary(self, whole[0])] = true;
}

static fr_status run_whole(rig *self, sequence *const *whole) {
    FR_TRY(rig_load(self));
    outcome_announce(self->out, "running each sequence whole");
    for (int32_t s = 0; s < SEQUENCES; s++) {
        FR_TRY(rig_advance(self, whole[s], whole[s]->length));
    }
    return FR_OK;
}

static fr_status compare_chunked(rig *self, const sequence *whole) {
    outcome_announce(self->out, "comparing chunked with whole");
    rig_free_blocks(self);
    sequence *chunked = rig_twin(self, whole);
    for (int32_t chunk = 1; chunked->computed < chunked->length; chunk = 3 * chunk + 1) {
        FR_TRY(rig_advance(self, chunked, chunk));
    }
    return require_same_drafts(self, whole, chunked);
}

/* The sequences end together, so that each pass of the drafter has rows of all. With `rejects`, the
 * short steps end in wrong tokens. */
static fr_status run_together(rig *self, sequence *const *twins, int32_t count, bool rejects) {
    static const int32_t left_after[] = {12, 11, 9, 6, 5, 3, 0};
    for (int32_t turn = 0; turn < (int32_t)(sizeof left_after / sizeof *left_after); turn++) {
        piece pieces[SEQUENCES];
        for (int32_t i = 0; i < count; i++) {
            sequence *of = twins[(i + turn) % count];
            pieces[i] = next_piece(of, of->length - left_after[turn] - of->computed);
            pieces[i].rejected = rejects && turn > 0 ? 1 + (i + turn) % 4 : 0;
        }
        FR_TRY(rig_step(self, pieces, count));
    }
    return FR_OK;
}

static fr_status compare_rounds(rig *self, sequence *const *whole, int32_t count, bool rejects,
                                const char *how) {
    outcome_announce(self->out, "comparing %s with whole", how);
    rig_free_blocks(self);
    sequence *twins[SEQUENCES];
    for (int32_t s = 0; s < count; s++) {
        twins[s] = rig_twin(self, whole[s]);
    }
    FR_TRY(run_together(self, twins, count, rejects));
    for (int32_t s = 0; s < count; s++) {
        FR_TRY(require_same_drafts(self, whole[s], twins[s]));
        FR_TRY(require_same_bits(self, whole[s], twins[s], overwrites_cause));
    }
    return FR_OK;
}

static fr_status compare_hit(rig *self, const sequence *whole, int32_t hit) {
    outcome_announce(self->out, "comparing a hit of %d tokens with no hit", hit);
    sequence *resumed = rig_twin(self, whole);
    FR_TRY(rig_hit_prefix(self, resumed, whole, hit));
    FR_TRY(rig_advance(self, resumed, resumed->length));
    return require_same_drafts(self, whole, resumed);
}

static fr_status compare_ways(rig *self, sequence *const *whole) {
    FR_TRY(compare_hit(self, whole[0], whole[0]->length - 1));
    FR_TRY(compare_hit(self, whole[0], last_boundary(self, whole[0])));
    FR_TRY(compare_chunked(self, whole[0]));
    FR_TRY(compare_rounds(self, whole, SEQUENCES, false, "batched"));
    FR_TRY(compare_rounds(self, whole, 1, true, "rollbacks"));
    return compare_rounds(self, whole, SEQUENCES, true, "batched rollbacks");
}

static fr_status compare_in_graphs(rig *self, sequence *const *whole, int64_t *replayed) {
    tree_set_bool(self->opened.model_options, "graphs", true);
    FR_TRY(rig_load(self));
    FR_TRY(compare_rounds(self, whole, 1, true, "rollbacks in graphs"));
    FR_TRY(compare_rounds(self, whole, SEQUENCES, true, "batched rollbacks in graphs"));
    return rig_statistic(self, "draft_graph_steps", replayed);
}

static fr_status compare_with_plain(rig *self, rig *plain, sequence *const *whole) {
    sequence *alone[SEQUENCES];
    FR_TRY(rig_open(plain));
    for (int32_t s = 0; s < SEQUENCES; s++) {
        alone[s] = rig_twin(plain, whole[s]);
    }
    FR_TRY(run_whole(plain, alone));
    /* The device may not have room for the model twice. */
    fr_model_close(plain->opened.model);
    plain->opened.model = NULL;
    FR_TRY(run_whole(self, whole));
    outcome_announce(self->out, "comparing the model with and without the drafter");
    for (int32_t s = 0; s < SEQUENCES; s++) {
        FR_TRY(require_same_bits(self, alone[s], whole[s], overwrites_cause));
    }
    return FR_OK;
}

static bool drafted_any(sequence *const *whole) {
    bool any = false;
    for (int32_t s = 0; s < SEQUENCES; s++) {
        any |= whole[s]->drafted.count > 0;
    }
    return any;
}

/* Logits that are the same after any tokens would agree with any other run. */
static fr_status require_draft_variety(rig *self, sequence *const *whole) {
    const void *first = whole[0]->drafted.logits;
    const void *second = whole[1]->drafted.logits;
    return first && memcmp(first, second, (size_t)self->draft_vocabulary * sizeof(float)) == 0
               ? outcome_fail(self->out, "A layer of the drafter does not write its output.",
                              "the drafter's logits are the same whatever the tokens")
               : FR_OK;
}

fr_status check_drafts(rig *self) {
    if (self->max_drafts == 0) {
        return CHECK_SKIP(self, "it needs a drafter, from --draft");
    }
    sequence *whole[SEQUENCES];
    int64_t replayed = 0;
    self->drafts = true;
    make_sequences(self, whole);
    rig plain = {.tested = self->tested,
                 .out = self->out,
                 .without_drafter = true,
                 .long_length = self->long_length};
    fr_status status = compare_with_plain(self, &plain, whole);
    rig_end(&plain);
    FR_TRY(status);
    FR_TRY(require_draft_variety(self, whole));
    FR_TRY(compare_ways(self, whole));
    if (rig_has_graphs(self)) {
        FR_TRY(compare_in_graphs(self, whole, &replayed));
    }
    if (!drafted_any(whole)) {
        return CHECK_SKIP(self, "the drafter proposed nothing, even where the tokens repeat");
    }
    return CHECK_PASSED(self,
                        "the same %s whole, chunked, batched, after hits and after rollbacks%s; "
                        "the model's logits are unchanged",
                        self->draft_vocabulary ? "drafts and logits" : "drafts",
                        replayed > 0 ? ", also in graphs" : "");
}
