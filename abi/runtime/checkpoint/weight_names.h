/* Every name by which a table's weights can arrive: their own and their aliases, in each spelling.
 */
#ifndef FERRULE_CHECKPOINT_WEIGHT_NAMES_H
#define FERRULE_CHECKPOINT_WEIGHT_NAMES_H

#include "checkpoint/tensor_table.h"

typedef struct weight_name {
    weight_alias place;
    bool is_alias;
    bool is_respelled;
} weight_name;

typedef ARRAY(weight_name) weight_names;

/* The weights that one tensor holds all or a part of. */
typedef struct name_match {
    const weight_name *names;
    size_t count;  /* 0 for an unknown name */
    int32_t piece; /* the matrix of a stack that it is, or -1 */
} name_match;

/* Release them whether or not this succeeds. */
fr_status weight_names_list(weight_names *names, const tensor_table *table, fr_error *error);
void weight_names_release(weight_names *names);

name_match weight_names_find(const weight_names *names, const tensor_table *table,
                             const char *name);

#endif
