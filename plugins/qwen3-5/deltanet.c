/* What the runtime is told of DeltaNet: its shape rule, its signature and its function. */
#include "deltanet.h"

#include <stdbool.h>

static bool within(int32_t value, int32_t most) { return value >= 1 && value <= most; }

/* Any plugin can call the layer, so this trusts nothing. */
static const char *shape_rule(fr_layer_shape *shape) {
    const int32_t *given = shape->integers;
    deltanet_sizes s = {given[KEY_HEADS], given[VALUE_HEADS], given[KEY_SIZE], given[VALUE_SIZE]};
    if (!within(s.key_heads, MAX_HEADS) || !within(s.value_heads, MAX_HEADS) ||
        !within(s.key_size, MAX_HEAD_SIZE) || !within(s.value_size, MAX_HEAD_SIZE) ||
        s.value_heads % s.key_heads != 0) {
        return "it takes up to 1024 heads of up to 256, and as many value heads for each key head";
    }
    const struct {
        int32_t rows, width;
    } wanted[INPUT_COUNT] = {
        [IN_QKV] = {0, channel_count(s)},
        [IN_Z] = {0, s.value_heads * s.value_size},
        [IN_B] = {0, s.value_heads},
        [IN_A] = {0, s.value_heads},
        [IN_CONVOLUTION] = {channel_count(s), shape->input_widths[IN_CONVOLUTION]},
        [IN_LOG_DECAY] = {0, s.value_heads},
        [IN_STEP_BIAS] = {0, s.value_heads},
        [IN_GAIN] = {0, s.value_size},
    };
    for (int32_t i = 0; i < INPUT_COUNT; i++) {
        if (shape->input_rows[i] != wanted[i].rows || shape->input_widths[i] != wanted[i].width) {
            return "an input's shape does not agree with the heads";
        }
    }
    if (wanted[IN_CONVOLUTION].width > WINDOW + 1) {
        return "its convolution has more than 4 taps";
    }
    shape->output_width = wanted[IN_Z].width;
    shape->scratch_bytes_per_row = s.key_heads * record_floats(s) * (int32_t)sizeof(float);
    shape->state_floats = window_start(s) + WINDOW * channel_count(s);
    shape->cpu_tasks = s.key_heads;
    return NULL;
}

/* clang-format off */
static const int32_t signature[] = {
    FR_ARG_INTEGER(KEY_HEADS), FR_ARG_INTEGER(VALUE_HEADS), FR_ARG_INTEGER(KEY_SIZE),
    FR_ARG_INTEGER(VALUE_SIZE), FR_ARG_INPUT_WIDTH(IN_CONVOLUTION), FR_ARG_REAL(0),
    FR_ARG_INPUT(IN_QKV), FR_ARG_INPUT(IN_Z), FR_ARG_INPUT(IN_B), FR_ARG_INPUT(IN_A),
    FR_ARG_WEIGHT(IN_CONVOLUTION), FR_ARG_WEIGHT(IN_LOG_DECAY), FR_ARG_WEIGHT(IN_STEP_BIAS),
    FR_ARG_WEIGHT(IN_GAIN), FR_ARG_OUTPUT, FR_ARG_SCRATCH, FR_ARG_ROWS, FR_ARG_RUN_COUNT,
    FR_ARG_STATE_OFFSET, FR_ARG_RUNS, FR_ARG_TARGETS, FR_ARG_TASK, FR_ARG_STREAM};

/* Serves both devices: only CUDA has a stream. */
/* NOLINTBEGIN(readability-non-const-parameter): it overlooks what an initialiser stores. */
static int32_t run(int32_t key_heads, int32_t value_heads, int32_t key_size,
                   int32_t value_size, int32_t taps, float epsilon,
                   const float *qkv, const float *z, const float *b, const float *a,
                   const float *convolution, const float *log_decay, const float *step_bias,
                   const float *gain, float *out, void *scratch, int32_t rows, int32_t run_count,
                   int32_t state_offset, const fr_run *runs, float *const *targets, int32_t task,
                   void *stream) {
    /* NOLINTEND(readability-non-const-parameter) */
    deltanet d = {{key_heads, value_heads, key_size, value_size}, taps, epsilon, qkv, z, b, a,
                  convolution, log_decay, step_bias, gain, out, scratch, rows, run_count,
                  state_offset, runs, targets};
    /* clang-format on */
#ifdef WITH_CUDA
    if (stream) {
        return deltanet_on_cuda(&d, stream);
    }
#endif
    (void)stream;
    deltanet_on_cpu(&d, task);
    return 0;
}

void add_deltanet_layer(fr_registry *registry) {
    fr_add_layer(registry, (fr_layer){.name = DELTANET_LAYER,
                                      .shape = shape_rule,
                                      .signature = signature,
                                      .signature_length = sizeof signature / sizeof signature[0],
                                      .graph_capture = FR_CAPTURE_ALWAYS,
                                      .cpu = (fr_layer_function)run,
                                      .cuda = IF_BUILT_WITH_CUDA(run)});
}
