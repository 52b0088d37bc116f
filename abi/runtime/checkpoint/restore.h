/* Undoing what a converter did to a tensor. */
#ifndef FERRULE_CHECKPOINT_RESTORE_H
#define FERRULE_CHECKPOINT_RESTORE_H

#include "checkpoint/checkpoint.h"

/* For a tensor that has a change. Points it at a copy without the change, which the caller frees.
 */
fr_status stored_restore(stored_tensor *stored, void **copy, fr_error *error);

#endif
