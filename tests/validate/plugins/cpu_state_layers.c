#include "state_layers.h"

#include <stddef.h>

enum { MOST_FLOATS = 1024 };

typedef enum mistake {
    NONE,
    STATE_IN_STATIC,
    LAST_TARGET_ONLY,
    STARTS_FROM_TARGET,
    ZEROES_BY_PRODUCT,
    UPDATES_SOURCE,
    WRITES_BEFORE_READING,
} mistake;

static float kept_outside[MOST_FLOATS];

static float initial(mistake made, const fr_run *run, const float *last_target, int32_t index) {
    if (run->source) {
        return made == STATE_IN_STATIC ? kept_outside[index] : run->source[index];
    }
    if (last_target && made == ZEROES_BY_PRODUCT) {
        return 0 * last_target[index];
    }
    return last_target && made == STARTS_FROM_TARGET ? last_target[index] : 0;
}

static void store(float *state, int32_t width, float sum, float last) {
    state[0] = sum;
    state[width] = last;
}

/* One element of each row of a run. `index` is its place in a state. */
static void echo_element(mistake made, float *out, const float *x, int32_t width, const fr_run *run,
                         float *const *targets, int32_t index) {
    int32_t last_row = run->first_row + run->row_count - 1;
    if (made == WRITES_BEFORE_READING && targets[last_row]) {
        targets[last_row][index + width] = x[(ptrdiff_t)last_row * width];
    }
    float sum = initial(made, run, targets[last_row], index);
    float last = initial(made, run, targets[last_row], index + width);
    for (int32_t row = run->first_row; row <= last_row; row++) {
        float input = x[(ptrdiff_t)row * width];
        out[(ptrdiff_t)row * width] = input + (sum + last) / 2;
        sum = ECHO_FADE * sum + input;
        last = input;
        if (targets[row] && (made != LAST_TARGET_ONLY || row == last_row)) {
            store(targets[row] + index, width, sum, last);
        }
    }
    if (made == STATE_IN_STATIC) {
        store(kept_outside + index, width, sum, last);
    } else if (made == UPDATES_SOURCE && run->source) {
        store((float *)run->source + index, width, sum, last);
    }
}

#define ECHO_WITH(name, made)                                                                      \
    int32_t name(ECHO_PARAMETERS) {                                                                \
        for (const fr_run *run = runs; run < runs + run_count; run++) {                            \
            for (int32_t i = 0; run->row_count > 0 && i < width; i++) {                            \
                echo_element(made, out + i, x + i, width, run, targets, offset + i);               \
            }                                                                                      \
        }                                                                                          \
        return 0;                                                                                  \
    }

ECHO_WITH(echo_on_cpu, NONE)
ECHO_WITH(state_in_static, STATE_IN_STATIC)
ECHO_WITH(last_target_only, LAST_TARGET_ONLY)
ECHO_WITH(starts_from_target, STARTS_FROM_TARGET)
ECHO_WITH(zeroes_by_product, ZEROES_BY_PRODUCT)
ECHO_WITH(updates_source, UPDATES_SOURCE)
ECHO_WITH(writes_before_reading, WRITES_BEFORE_READING)
