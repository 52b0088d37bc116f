/* Every kernel, for the instruction set that includes this file. */
#ifndef FERRULE_CPU_VECTOR_KERNELS_H
#define FERRULE_CPU_VECTOR_KERNELS_H

#include "blend.h"
#include "functions.h"
#include "product.h"

/* A core keeps more reads in flight along several streams than along one. */
static float stream(const float *data, size_t bytes) {
    enum { STREAMS = 4, AHEAD_BYTES = 1024 };
    size_t length = bytes / sizeof *data / STREAMS;
    vec sums[STREAMS] = {0};
    for (size_t i = 0; i < length; i += CPU_LINE_FLOATS) {
        UNROLL for (size_t s = 0; s < STREAMS; s++) {
            const float *line = data + s * length + i;
            prefetch((const char *)line + AHEAD_BYTES);
            UNROLL for (size_t at = 0; at < CPU_LINE_FLOATS; at += LANES) {
                sums[s] += vec_load(line + at);
            }
        }
    }
    return vec_sum(sums[0] + sums[1] + sums[2] + sums[3]);
}

#define KERNELS_NAMED(name)                                                                        \
    { name, MAX_CHUNK, multiply, blend, maximum, exponentiate, apply, stream }

#endif
