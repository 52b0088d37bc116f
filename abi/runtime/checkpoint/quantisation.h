/* What a folder's configs say of how its weights were quantised. */
#ifndef FERRULE_CHECKPOINT_QUANTISATION_H
#define FERRULE_CHECKPOINT_QUANTISATION_H

#include "checkpoint/tensor_table.h"
#include "support/json.h"

/* Refuses a method that cannot be honoured. Otherwise tells the table the shape of FP8's blocks,
 * and to ignore the scales of activations and of the cache, which are never quantised to them. */
fr_status quantisation_read(const char *folder, json_object *config, tensor_table *table,
                            fr_error *error);

/* The same refusals, for a folder whose weights are to replace those of a table. */
fr_status quantisation_check(const char *folder, const tensor_table *loaded, fr_error *error);

fr_status quantisation_is_declared(const char *folder, json_object *config, bool *is_declared,
                                   fr_error *error);

#endif
