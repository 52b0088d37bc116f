/* The layer toy.wave, out[i] = x[i] + sin(position / (i + 1)) / 2, written rightly and wrongly. */
#ifndef FERRULE_TESTS_VALIDATE_LAYERS_H
#define FERRULE_TESTS_VALIDATE_LAYERS_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define WAVE_PARAMETERS                                                                            \
    float *out, const float *x, int32_t rows, int32_t width, const int32_t *positions,             \
        __attribute__((unused)) void *scratch, __attribute__((unused)) void *stream

typedef int32_t wave_function(WAVE_PARAMETERS);

wave_function sound_on_cpu, one_sequence, row_as_position, own_state, never_rewinds, dirty_scratch,
    divides_by_zero, writes_zeroes, gives_up, aborts, exits, hangs;

wave_function sound_on_cuda, skips_tiles, counts_on_host, waits_for_device, takes_cosine;

#ifdef __cplusplus
}
#endif

#endif
