/* Every kernel, for the instruction set that includes this file. */
#ifndef FERRULE_CPU_VECTOR_KERNELS_H
#define FERRULE_CPU_VECTOR_KERNELS_H

#include "blend.h"
#include "byte_product.h"
#include "functions.h"
#include "product.h"
#include "recurrence.h"
#include "score.h"
#include "unpacked_product.h"

static void multiply(const cpu_product *product) {
    frk_format format = product->weights.type;
    if (!frk_is_packed(format)) {
        WITH_STORED_TYPE(format, multiply_in_chunks, product);
    } else if (frk_is_fp8(format)) {
        multiply_in_chunks(product, ANY_FP8);
    } else {
        multiply_unpacked(product);
    }
}

static const cpu_byte_kernels byte_kernels = {quantise, multiply_bytes};

/* Along as many streams as the product of one row. */
static float stream(const float *data, size_t bytes) {
    enum { STREAMS = MAX_TILE_OUTPUTS };
    size_t length = bytes / sizeof *data / STREAMS;
    vec sums[STREAMS] = {0};
    for (size_t i = 0; i < length; i += CPU_LINE_FLOATS) {
        UNROLL for (size_t s = 0; s < STREAMS; s++) {
            const float *line = data + s * length + i;
            prefetch((const char *)line + STREAM_AHEAD);
            UNROLL for (size_t at = 0; at < CPU_LINE_FLOATS; at += LANES) {
                sums[s] += vec_load(line + at);
            }
        }
    }
    UNROLL for (size_t s = 1; s < STREAMS; s++) { sums[0] += sums[s]; }
    return vec_sum(sums[0]);
}

#define KERNELS_NAMED(name, bytes, pairs, tiles)                                                   \
    {                                                                                              \
        name, MAX_CHUNK, bytes, pairs, tiles, multiply, score, blend, recur, maximum,              \
            exponentiate, scale, add, apply, stream                                                \
    }

#endif
