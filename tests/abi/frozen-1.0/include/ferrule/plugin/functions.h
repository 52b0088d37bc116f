/* The functions that the elementwise, reducing and pooling layers offer. */
#ifndef FERRULE_PLUGIN_FUNCTIONS_H
#define FERRULE_PLUGIN_FUNCTIONS_H

#include <stdint.h>

typedef int32_t fr_unary_function;
enum {
    FR_IDENTITY = 0,
    FR_SILU = 1,
    FR_GELU = 2,
    FR_GELU_TANH = 3,
    FR_RELU = 4,
    FR_RELU_SQUARED = 5,
    FR_SIGMOID = 6,
    FR_TANH = 7,
    FR_EXP = 8,
    FR_SOFTPLUS = 9,
    FR_RSQRT = 10,
    /* These take a parameter p. */
    FR_SCALE = 64,    /* x * p */
    FR_SHIFT = 65,    /* x + p */
    FR_SOFT_CAP = 66, /* p * tanh(x / p) */
};

typedef int32_t fr_binary_function;
enum {
    FR_ADD = 0,
    FR_SUBTRACT = 1,
    FR_MULTIPLY = 2,
    FR_DIVIDE = 3,
};

typedef int32_t fr_reduce_function;
enum {
    FR_REDUCE_SUM = 0,
    FR_REDUCE_MEAN = 1,
    FR_REDUCE_MAX = 2,
};

/* From the vectors of a sequence's pooled tokens to one. */
typedef int32_t fr_pool_function;
enum {
    FR_POOL_LAST = 0,
    FR_POOL_FIRST = 1,
    FR_POOL_MAX = 2,
    FR_POOL_MEAN = 3,
    FR_POOL_ROOT_MEAN = 4,     /* the sum over the square root of the count */
    FR_POOL_WEIGHTED_MEAN = 5, /* each token weighs its position plus 1 */
};

#endif
