/* A sequence that starts on another's cached blocks, against the same one from position 0. */
#include "validate/checks.h"
#include "validate/compare.h"

#include <string.h>

enum { USUAL_BLOCK_SIZE = 16 };

static const char stateless_cause[] = "A layer remembers earlier tokens outside the cache, or "
                                      "assumes that it sees every sequence from position 0.";

static const char state_cause[] =
    "A layer skips a target in the middle of a run, writes to a source that is not a target, or "
    "keeps some of its state outside the cache.";

static fr_status compare_hit(rig *self, const sequence *whole, const sequence *donor, int32_t hit) {
    outcome_announce(self->out, "comparing a hit of %d tokens with no hit", hit);
    sequence *resumed = rig_twin(self, whole);
    FR_TRY(rig_hit_prefix(self, resumed, donor, hit));
    FR_TRY(rig_advance(self, resumed, resumed->length));
    return require_same_bits(self, whole, resumed,
                             self->state_groups ? state_cause : stateless_cause);
}

/* If another prompt's blocks serve as well, the hits have shown nothing about the cache. */
static fr_status require_effect(rig *self, const sequence *whole, const sequence *stranger,
                                int32_t hit) {
    outcome_announce(self->out, "running on the blocks of another prompt");
    sequence *misled = rig_twin(self, whole);
    FR_TRY(rig_hit_prefix(self, misled, stranger, hit));
    FR_TRY(rig_advance(self, misled, 1));
    return same_bits_at(self, whole, misled, hit)
               ? CHECK_SKIP(self, "the logits do not depend on what the cache holds")
               : FR_OK;
}

static fr_status write_keys(rig *self, const sequence *of, int32_t *keys) {
    return fr_model_route_tokens(self->opened.model, &(uint64_t){0}, of->tokens, of->length, keys,
                                 &self->out->result);
}

/* A router that gives other tokens the same keys promises that their blocks serve as well. */
static fr_status compare_hit_by_keys(rig *self, const sequence *whole, int32_t hit) {
    size_t bytes = (size_t)hit * sizeof(int32_t);
    sequence *donor = rig_twin(self, whole);
    sequence *keys_of_donor = rig_twin(self, whole);
    FR_TRY(write_keys(self, whole, donor->tokens));
    if (memcmp(donor->tokens, whole->tokens, bytes) == 0 ||
        write_keys(self, donor, keys_of_donor->tokens) != FR_OK ||
        memcmp(donor->tokens, keys_of_donor->tokens, bytes) != 0) {
        return FR_OK;
    }
    outcome_announce(self->out, "comparing a hit on other tokens of the same keys with no hit");
    rig_free_blocks(self);
    FR_TRY(rig_advance(self, donor, hit));
    sequence *resumed = rig_twin(self, whole);
    FR_TRY(rig_hit_prefix(self, resumed, donor, hit));
    FR_TRY(rig_advance(self, resumed, resumed->length));
    return require_same_bits(self, whole, resumed,
                             "The router's key leaves out something that changes the cache, such "
                             "as an adapter that is not on a second stream.");
}

fr_status check_prefix(rig *self) {
    int32_t length = self->window_length;
    int32_t fork = (length - RIG_WATCHED) / USUAL_BLOCK_SIZE * USUAL_BLOCK_SIZE + USUAL_BLOCK_SIZE;
    FR_TRY(rig_load(self));
    sequence *donor = rig_sequence(self, 1, length);
    sequence *forked = rig_sequence(self, 2, length);
    sequence *stranger = rig_sequence(self, 3, length);
    memcpy(forked->tokens, donor->tokens, (size_t)fork * sizeof(int32_t));

    donor->keeps_state[fork] = donor->keeps_state[fork + 5] = donor->keeps_state[length - 1] = true;
    stranger->keeps_state[fork] = true;

    outcome_announce(self->out, "running each sequence whole");
    FR_TRY(rig_advance(self, forked, length));
    FR_TRY(require_variety(self, forked));
    rig_free_blocks(self);
    FR_TRY(rig_advance(self, donor, length));
    /* It replaces whatever a layer has kept of the donor. */
    FR_TRY(rig_advance(self, stranger, length));

    FR_TRY(compare_hit(self, forked, donor, fork));
    if (self->state_groups) {
        /* The first hit must have left the state as it was. */
        FR_TRY(compare_hit(self, donor, donor, fork));
    }
    FR_TRY(compare_hit(self, donor, donor, fork + 5));
    FR_TRY(compare_hit(self, donor, donor, length - 1));
    FR_TRY(require_effect(self, donor, stranger, fork));
    FR_TRY(compare_hit_by_keys(self, donor, fork));
    return CHECK_PASSED(self, "the same bits after hits of %d, %d and %d of %d tokens", fork,
                        fork + 5, length - 1, length);
}
