/* Weights that are stored as FP8 or NVFP4 codes, with their scales in other tensors. Each of those
 * is a weight of the table in its own right, whose data lies in the rows of its owner. The format
 * follows from the tensors alone, so no list of excluded layers can disagree with them. */
#ifndef FERRULE_CHECKPOINT_SCALES_H
#define FERRULE_CHECKPOINT_SCALES_H

#include "checkpoint/tensor_table.h"

/* compressed-tensors keeps NVFP4's codes under the weight's name and this. */
#define PACKED_SUFFIX "_packed"

/* For a weight whose first stored matrix is `stored`. If that holds codes, sets the weight's format
 * and appends its scales to the table, which may move. Refuses what would change the weight's
 * meaning and cannot be honoured. */
fr_status scales_attach(tensor_table *table, const checkpoint *files, size_t weight,
                        const stored_tensor *stored, fr_error *error);

/* That refusal alone, for a matrix of the table and any checkpoint. */
fr_status scales_check_beside(tensor_table *table, const checkpoint *files, size_t weight,
                              fr_error *error);

bool stored_is_all_zeroes(const stored_tensor *stored);

/* tensor_check_stored's check of the type, for codes and for scales. */
fr_status scales_check_type(const tensor *wanted, const stored_tensor *stored, fr_error *error);

/* Writes the factors of each row of one of the owner's matrices. */
void scales_spread(const tensor *scales, const stored_tensor *stored, size_t matrix, float *to);

#endif
