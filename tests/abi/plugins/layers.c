/* A plugin with layers and no architecture. A negative shift makes them fail. */
#include "layers.h"

#include <ferrule/plugin.h>

static int32_t twist_on_cpu(float *out, const float *x, const float *gain, int32_t rows,
                            int32_t width, int32_t shift, float slope, const int32_t *positions,
                            void *scratch, void *stream) {
    if (shift < 0 || stream) {
        return -shift;
    }
    float *turned = scratch;
    for (int32_t i = 0; i < rows * width; i++) {
        turned[i] = x[i / width * width + (i + shift) % width];
        int32_t position = positions[i / width];
        out[i] = turned[i] * gain[i % width] + slope * (float)position;
    }
    return 0;
}

static const char *twist_shape(fr_layer_shape *shape) {
    if (shape->input_widths[0] != shape->input_widths[1] || shape->input_rows[1] != 0) {
        return "the gain must be a vector as wide as the input";
    }
    shape->output_width = shape->input_widths[0];
    shape->scratch_bytes_per_row = shape->output_width * (int32_t)sizeof(float);
    return NULL;
}

static void register_all(fr_registry *registry) {
    static const int32_t signature[] = {
        FR_ARG_OUTPUT,     FR_ARG_INPUT(0), FR_ARG_WEIGHT(1), FR_ARG_ROWS,    FR_ARG_INPUT_WIDTH(0),
        FR_ARG_INTEGER(0), FR_ARG_REAL(0),  FR_ARG_POSITIONS, FR_ARG_SCRATCH, FR_ARG_STREAM};
    fr_layer layer = {.name = "test.twist_on_cpu",
                      .shape = twist_shape,
                      .signature = signature,
                      .signature_length = sizeof signature / sizeof signature[0],
                      .cpu = (fr_layer_function)twist_on_cpu};
    fr_add_layer(registry, layer);
#ifdef WITH_CUDA
    layer.cuda = (fr_layer_function)twist_on_cuda;
#endif
    layer.name = "test.twist_uncaptured";
    fr_add_layer(registry, layer);
    layer.name = "test.twist";
    layer.graph_capture = FR_CAPTURE_ALWAYS;
    fr_add_layer(registry, layer);
}

FR_PLUGIN("layers", "1", register_all)
