/* Comparing the logits of two runs of the same tokens. */
#ifndef FERRULE_CLI_VALIDATE_COMPARE_H
#define FERRULE_CLI_VALIDATE_COMPARE_H

#include "validate/rig.h"

typedef struct row_difference {
    double largest; /* max |actual - expected| */
    double scale;   /* max |expected|, of those that are finite */
} row_difference;

/* Both must have the logits of that position. */
row_difference compare_row(const rig *self, const sequence *expected, const sequence *actual,
                           int32_t position);

bool same_bits_at(const rig *self, const sequence *expected, const sequence *actual,
                  int32_t position);

/* At each position that `actual` has logits for, of which there must be one. A failure names the
 * current activity and the first such position. */
fr_status require_same_bits(rig *self, const sequence *expected, const sequence *actual,
                            const char *cause);

/* Logits that are the same at every position would agree with any other run. */
fr_status require_variety(rig *self, const sequence *run);

/* The same for whole sequences, which have one output each. */
fr_status require_difference(rig *self, const sequence *one, const sequence *other);

#endif
