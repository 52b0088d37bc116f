/* Behind host/lifecycle.h: sleep.c gives memory back and takes it again, update.c checks and writes
 * weights, and reload.c finds them in folders. */
#ifndef FERRULE_STEP_LIFECYCLE_H
#define FERRULE_STEP_LIFECYCLE_H

#include "checkpoint/incoming.h"
#include "checkpoint/missing_rows.h"
#include "checkpoint/weight_names.h"
#include "support/report.h"

typedef struct model_lifecycle {
    atomic_uint asleep; /* tags */
    atomic_int_fast64_t update_count;

    /* From the first change of the weights on. */
    bool is_prepared;
    weight_names names;
    missing_rows missing;
    ARRAY(const tensor *) derived; /* sorted by the name of their weight */
    /* Its weight region has a place for each mapped weight, which takes no memory until the weight
     * changes and so has to leave its file. */
    tensor_table unmapped;
    size_t *unmapped_offsets;
    bool needs_binding; /* the operations or built-in adapters may point at what has gone */
} model_lifecycle;

/* Runs a call's checks alone, or all of it. */
typedef enum change_extent { ONLY_CHECK, CHECK_AND_CHANGE } change_extent;

fr_status model_sleep(fr_model *model, int32_t level, change_extent extent, fr_error *error);
fr_status model_update(fr_model *model, const fr_tensor *const *tensors, int32_t count,
                       change_extent extent, fr_error *error);
fr_status model_reload(fr_model *model, const char *folder, change_extent extent, fr_error *error);

/* FR_WRONG_STATE if one of these tags is asleep. */
fr_status model_check_awake(const fr_model *model, uint32_t tags, fr_error *error);
/* Likewise if any is, or a weight is missing. */
fr_status model_check_whole(const fr_model *model, fr_error *error);
/* Comes first in a change: no step is held, or still to be repeated. */
fr_status model_settle(fr_model *model, fr_error *error);

fr_status lifecycle_prepare(fr_model *model, fr_error *error);
void lifecycle_unload(fr_model *model);

/* Makes every weight missing, and lets go of the mapped ones. The lifecycle is prepared. */
void lifecycle_forget_weights(fr_model *model);

/* With `unused`, the tensors are a whole checkpoint, and that lists those that have no place. */
fr_status lifecycle_replace(fr_model *model, const incoming *tensors, size_t count,
                            name_list *unused, change_extent extent, fr_error *error);

void report_lifecycle(report *out, const fr_model *model);

#endif
