#include "validate/blocks.h"

#include <ferrule/kit/error.h>
#include <string.h>

int32_t blocks_for(const rig_group *group, int32_t tokens) {
    return (tokens + group->block_size - 1) / group->block_size;
}

void rig_free_blocks(rig *self) {
    for (int32_t g = 0; g < self->group_count; g++) {
        rig_group *group = &self->groups[g];
        for (int32_t i = 0; i < group->deck_size; i++) {
            int32_t other = draw_below(&self->shuffle_state, i + 1);
            group->deck[i] = group->deck[other];
            group->deck[other] = i + 1;
        }
        group->dealt = 0;
    }
}

static int32_t *blocks_of(const rig *self, const sequence *of, int32_t group) {
    return of->blocks + (ptrdiff_t)group * self->columns;
}

static fr_status deal_block(rig *self, int32_t g, int32_t *block) {
    rig_group *group = &self->groups[g];
    if (group->dealt == group->deck_size) {
        return FR_FAIL(&self->out->result, FR_OUT_OF_MEMORY, "the check has used up its cache");
    }
    *block = group->deck[group->dealt++];
    return FR_OK;
}

/* It is the next to be dealt, so snapshots land on old states. */
static void release_state(rig *self, sequence *of, int32_t length) {
    for (int32_t g = 0; g < self->state_groups; g++) {
        int32_t *block = &blocks_of(self, of, g)[length];
        if (*block) {
            self->groups[g].deck[--self->groups[g].dealt] = *block;
            *block = 0;
        }
    }
}

void release_states(rig *self, sequence *of) {
    for (int32_t length = 1; length <= of->length + RIG_OVERHANG; length++) {
        bool is_current = length == of->computed && length < of->length;
        if (!is_current && !of->keeps_state[length]) {
            release_state(self, of, length);
        }
    }
}

fr_status rig_hit_prefix(rig *self, sequence *fresh, const sequence *donor, int32_t length) {
    fresh->computed = length;
    fresh->keeps_state[length] = true;
    for (int32_t g = 0; g < self->state_groups; g++) {
        blocks_of(self, fresh, g)[length] = blocks_of(self, donor, g)[length];
    }
    for (int32_t g = self->state_groups; g < self->group_count; g++) {
        int32_t whole = length / self->groups[g].block_size;
        const int32_t *from = blocks_of(self, donor, g);
        int32_t *to = blocks_of(self, fresh, g);
        memcpy(to, from, (size_t)whole * sizeof *to);
        if (length % self->groups[g].block_size) {
            FR_TRY(deal_block(self, g, &to[whole]));
            FR_TRY(fr_cache_copy_blocks(self->opened.model, g, &from[whole], &to[whole], 1,
                                        &self->out->result));
        }
    }
    return FR_OK;
}

void rig_inherit_blocks(rig *self, sequence *fresh, sequence *finished) {
    for (int32_t length = 1; length <= finished->length; length++) {
        release_state(self, finished, length);
    }
    memcpy(fresh->blocks, finished->blocks,
           (size_t)self->group_count * (size_t)self->columns * sizeof(int32_t));
}

/* A host does not know which of a round's tokens it will keep, so it takes a snapshot after each.
 * One that knows a sequence to be at its end takes none. */
static bool has_snapshot(const piece *of, int32_t length) {
    bool goes_on = length == of->of->computed + of->count && length < of->of->length;
    return goes_on || of->rejected > 0 || of->of->keeps_state[length];
}

int32_t list_snapshots(const piece *of, int32_t *ends) {
    int32_t count = 0;
    for (int32_t i = 1; i <= of->count + of->rejected; i++) {
        if (has_snapshot(of, of->of->computed + i)) {
            ends[count++] = of->of->computed + i;
        }
    }
    return count;
}

/* Any one snapshot, or none, overwrites a state that is not kept. */
static fr_status fill_state_row(rig *self, int32_t g, const piece *of, int32_t *row) {
    int32_t *states = blocks_of(self, of->of, g);
    int32_t start = of->of->computed;
    int32_t count = list_snapshots(of, row + 1);
    bool may_overwrite = start > 0 && !of->of->keeps_state[start];
    int32_t in_place = may_overwrite ? draw_below(&self->shuffle_state, count + 1) : 0;
    row[0] = states[start];
    for (int32_t column = 1; column <= count; column++) {
        int32_t *state = &states[row[column]];
        if (!*state && column == in_place) {
            *state = states[start];
            states[start] = 0;
        } else if (!*state) {
            FR_TRY(deal_block(self, g, state));
        }
        row[column] = *state;
    }
    return FR_OK;
}

/* Columns before the window stay null, as under a host that has freed those blocks. */
static fr_status fill_attention_row(rig *self, int32_t g, const piece *of, int32_t *row) {
    const rig_group *group = &self->groups[g];
    int32_t *blocks = blocks_of(self, of->of, g);
    int32_t start = of->of->computed;
    int32_t first_visible = group->window && start >= group->window ? start - group->window + 1 : 0;
    int32_t drafts = self->drafts ? self->max_drafts : 0;
    int32_t guesses = of->rejected > drafts ? of->rejected : drafts;
    int32_t end = blocks_for(group, start + of->count + guesses);
    for (int32_t column = first_visible / group->block_size; column < end; column++) {
        if (!blocks[column]) {
            FR_TRY(deal_block(self, g, &blocks[column]));
        }
        row[column] = blocks[column];
    }
    return FR_OK;
}

fr_status fill_row(rig *self, int32_t group, const piece *of, int32_t *row) {
    return group < self->state_groups ? fill_state_row(self, group, of, row)
                                      : fill_attention_row(self, group, of, row);
}
