/* The rig's cache: which blocks each sequence holds, and the tables that tell a step so. */
#ifndef FERRULE_CLI_VALIDATE_BLOCKS_H
#define FERRULE_CLI_VALIDATE_BLOCKS_H

#include "validate/rig.h"

/* Makes every block free, in a new order, with its content left in it. Earlier sequences cannot be
 * continued. */
void rig_free_blocks(rig *self);

/* Starts a new sequence after a prefix of the donor: it shares whole blocks and the state that the
 * donor kept there, and copies a part of a block. */
fr_status rig_hit_prefix(rig *self, sequence *fresh, const sequence *donor, int32_t length);

/* Gives a new sequence the blocks of a finished one, to overwrite. */
void rig_inherit_blocks(rig *self, sequence *fresh, sequence *finished);

/* The rest serves the rig's steps. */

int32_t blocks_for(const rig_group *group, int32_t tokens);

/* Writes the lengths at which the piece leaves a state, and returns how many there are. */
int32_t list_snapshots(const piece *of, int32_t *ends);

/* A sequence's row of one group's table, which starts as zeroes. */
fr_status fill_row(rig *self, int32_t group, const piece *of, int32_t *row);

/* After a step, frees the states that the sequence can no longer start from. */
void release_states(rig *self, sequence *of);

#endif
