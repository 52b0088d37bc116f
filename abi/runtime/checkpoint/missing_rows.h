/* Which rows of a table's weights have yet to arrive. Each has a flag of its own, so a part that
 * arrives twice cannot stand in for another. */
#ifndef FERRULE_CHECKPOINT_MISSING_ROWS_H
#define FERRULE_CHECKPOINT_MISSING_ROWS_H

#include "checkpoint/tensor_table.h"

#include <stdatomic.h>

typedef struct missing_rows {
    size_t *starts; /* of each tensor's flags, and then their end */
    bool *flags;
    atomic_int weights; /* that lack any row */
} missing_rows;

/* With none missing. Release it whether or not this succeeds. */
fr_status missing_rows_init(missing_rows *missing, const tensor_table *table, fr_error *error);
void missing_rows_release(missing_rows *missing);

/* Rows count on through the matrices of a stack. */
void missing_rows_set(missing_rows *missing, size_t weight, size_t first, size_t count,
                      bool are_missing);
void missing_rows_set_all(missing_rows *missing, const tensor_table *table);

name_list missing_rows_names(const missing_rows *missing, const tensor_table *table);

#endif
