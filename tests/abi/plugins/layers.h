/* The layer test.twist: out[i] = x[(i + shift) % width] * gain[i] + slope * position. */
#ifndef FERRULE_TESTS_LAYERS_H
#define FERRULE_TESTS_LAYERS_H

#include <stdint.h>

#ifdef __cplusplus
extern "C"
#endif
    int32_t
    twist_on_cuda(float *out, const float *x, const float *gain, int32_t rows, int32_t width,
                  int32_t shift, float slope, const int32_t *positions, void *scratch,
                  void *stream);

#endif
