/* The layer toy.echo, written rightly and wrongly. Its state is a fading sum of the inputs, and
 * then the last input: out[i] = x[i] + (sum[i] + last[i]) / 2. */
#ifndef FERRULE_TESTS_VALIDATE_STATE_LAYERS_H
#define FERRULE_TESTS_VALIDATE_STATE_LAYERS_H

#include <ferrule/plugin/layer.h>

#ifdef __cplusplus
extern "C" {
#endif

#define ECHO_FADE 0.875F

#define ECHO_PARAMETERS                                                                            \
    float *out, const float *x, int32_t width, const fr_run *runs, int32_t run_count,              \
        float *const *targets, int32_t offset, __attribute__((unused)) void *stream

typedef int32_t echo_function(ECHO_PARAMETERS);

echo_function echo_on_cpu, state_in_static, last_target_only, starts_from_target, zeroes_by_product,
    updates_source, writes_before_reading;

echo_function echo_on_cuda, padding_writes_state;

#ifdef __cplusplus
}
#endif

#endif
