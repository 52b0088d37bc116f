#include "validate/compare.h"

#include <math.h>
#include <string.h>

static bool same_bits(const rig *self, const void *a, const void *b) {
    return memcmp(a, b, (size_t)self->width * sizeof(float)) == 0;
}

bool same_bits_at(const rig *self, const sequence *expected, const sequence *actual,
                  int32_t position) {
    return same_bits(self, expected->logits[position], actual->logits[position]);
}

row_difference compare_row(const rig *self, const sequence *expected, const sequence *actual,
                           int32_t position) {
    row_difference found = {0};
    for (int32_t token = 0; token < self->width; token++) {
        double wanted = expected->logits[position][token];
        double got = actual->logits[position][token];
        found.largest = got == wanted ? found.largest : fmax(found.largest, fabs(got - wanted));
        found.scale = isfinite(wanted) ? fmax(found.scale, fabs(wanted)) : found.scale;
    }
    return found;
}

fr_status require_same_bits(rig *self, const sequence *expected, const sequence *actual,
                            const char *cause) {
    outcome *out = self->out;
    int32_t compared = 0;
    for (int32_t position = 0; position < actual->length; position++) {
        if (!actual->logits[position]) {
            continue;
        }
        if (!expected->logits[position]) {
            return outcome_fail(out, "", "while %s: position %d has nothing to compare with",
                                out->activity, position);
        }
        if (!same_bits_at(self, expected, actual, position)) {
            row_difference found = compare_row(self, expected, actual, position);
            return outcome_fail(out, cause,
                                "while %s: the logits at position %d of %d differ by up to %.3g, "
                                "where the largest is %.3g",
                                out->activity, position, actual->length, found.largest,
                                found.scale);
        }
        compared++;
    }
    return compared ? FR_OK : outcome_fail(out, "", "while %s: no logits came", out->activity);
}

fr_status require_difference(rig *self, const sequence *one, const sequence *other) {
    if (!same_bits(self, one->logits[one->length - 1], other->logits[other->length - 1])) {
        return FR_OK;
    }
    return outcome_fail(self->out,
                        "A layer does not write its output, or the result is not connected to the "
                        "tokens.",
                        "while %s: the embedding is the same whatever the tokens",
                        self->out->activity);
}

fr_status require_variety(rig *self, const sequence *run) {
    const float *first = NULL;
    for (int32_t position = 0; position < run->length; position++) {
        const float *row = run->logits[position];
        if (first && row && !same_bits(self, first, row)) {
            return FR_OK;
        }
        first = first ? first : row;
    }
    return outcome_fail(self->out,
                        "A layer does not write its output, or the logits are not connected to "
                        "the embedding.",
                        "while %s: the logits are the same whatever the tokens",
                        self->out->activity);
}
