#include "gating.h"

#include <string.h>

static const char *shape_rule(fr_layer_shape *shape) {
    int32_t head_size = shape->integers[0];
    int32_t width = shape->input_widths[0] / 2;
    if (head_size < 1 || width % head_size != 0 || shape->input_widths[0] != 2 * width) {
        return "its input is not pairs of heads";
    }
    if (shape->input_count > 1 && shape->input_widths[1] != width) {
        return "the gates and what they gate differ in width";
    }
    shape->output_width = width;
    return NULL;
}

static int32_t queries_on_cpu(float *out, const float *pairs, int32_t rows, int32_t width,
                              int32_t head_size, void *stream) {
    (void)stream;
    size_t size = (size_t)head_size;
    for (size_t first = 0; first < (size_t)rows * (size_t)width; first += size) {
        memcpy(out + first, pairs + 2 * first, size * sizeof(float));
    }
    return 0;
}

static int32_t gate_on_cpu(float *out, const float *pairs, const float *x, int32_t rows,
                           int32_t width, int32_t head_size, void *stream) {
    (void)stream;
    size_t size = (size_t)head_size;
    for (size_t first = 0; first < (size_t)rows * (size_t)width; first += size) {
        for (size_t i = 0; i < size; i++) {
            out[first + i] = x[first + i] * sigmoid(pairs[2 * first + size + i]);
        }
    }
    return 0;
}

void add_gating_layers(fr_registry *registry) {
    static const int32_t of_queries[] = {FR_ARG_OUTPUT,       FR_ARG_INPUT(0),   FR_ARG_ROWS,
                                         FR_ARG_OUTPUT_WIDTH, FR_ARG_INTEGER(0), FR_ARG_STREAM};
    static const int32_t of_gate[] = {FR_ARG_OUTPUT, FR_ARG_INPUT(0),     FR_ARG_INPUT(1),
                                      FR_ARG_ROWS,   FR_ARG_OUTPUT_WIDTH, FR_ARG_INTEGER(0),
                                      FR_ARG_STREAM};
    fr_add_layer(registry, (fr_layer){.name = QUERIES_LAYER,
                                      .shape = shape_rule,
                                      .signature = of_queries,
                                      .signature_length = sizeof of_queries / sizeof of_queries[0],
                                      .graph_capture = FR_CAPTURE_ALWAYS,
                                      .cpu = (fr_layer_function)queries_on_cpu,
                                      .cuda = IF_BUILT_WITH_CUDA(queries_on_cuda)});
    fr_add_layer(registry, (fr_layer){.name = GATE_LAYER,
                                      .shape = shape_rule,
                                      .signature = of_gate,
                                      .signature_length = sizeof of_gate / sizeof of_gate[0],
                                      .graph_capture = FR_CAPTURE_ALWAYS,
                                      .cpu = (fr_layer_function)gate_on_cpu,
                                      .cuda = IF_BUILT_WITH_CUDA(gate_on_cuda)});
}
