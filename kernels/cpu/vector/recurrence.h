/* cpu_isa.recur. Four rows share each load of the two vectors. */
#ifndef FERRULE_CPU_VECTOR_RECURRENCE_H
#define FERRULE_CPU_VECTOR_RECURRENCE_H

#include "lanes.h"

static void recur(const cpu_recurrence *given) {
    const cpu_recurrence step = *given; /* which no store to the state can alias */
    size_t width = (size_t)step.width;
    vec decay = vec_splat(step.decay);
    for (size_t first = 0; first < (size_t)step.rows; first += 4) {
        vec inputs[4];
        vec sums[4] = {0};
        UNROLL for (size_t r = 0; r < 4; r++) { inputs[r] = vec_splat(step.inputs[first + r]); }
        for (size_t i = 0; i < width; i += LANES) {
            vec write = vec_load(step.write + i);
            vec read = vec_load(step.read + i);
            UNROLL for (size_t r = 0; r < 4; r++) {
                size_t at = (first + r) * width + i;
                vec state = vec_multiply_add(inputs[r], write, vec_load(step.from + at) * decay);
                vec_store(step.to + at, state);
                sums[r] = vec_multiply_add(state, read, sums[r]);
            }
        }
        quad outputs = vec_sums(sums[0], sums[1], sums[2], sums[3]);
        memcpy(step.outputs + first, &outputs, sizeof outputs);
    }
}

#endif
