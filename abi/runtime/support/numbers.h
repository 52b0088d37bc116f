/* Checking results before they go to a host. */
#ifndef FERRULE_SUPPORT_NUMBERS_H
#define FERRULE_SUPPORT_NUMBERS_H

#include <math.h>
#include <stddef.h>

/* The index of the first, or `count` if there is none. */
static inline size_t numbers_find_nan(const float *values, size_t count) {
    size_t index = 0;
    while (index < count && !isnan(values[index])) {
        index++;
    }
    return index;
}

#endif
