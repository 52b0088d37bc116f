/* The slot for the built-in recurrent layer. */
#include "graph/builder.h"

static bool check_sizes(graph *g, const fr_mamba2_desc *desc) {
    if (desc->heads < 1 || desc->groups < 1 || desc->heads % desc->groups != 0) {
        builder_fail(g, FR_BAD_FILE, "Mamba-2 cannot share %d groups among %d heads", desc->groups,
                     desc->heads);
    } else if (desc->head_size < 4 || desc->head_size > FRK_MAX_STATE_HEAD || desc->head_size % 4) {
        builder_fail(g, FR_UNSUPPORTED,
                     "Mamba-2's head size is %d; it must be a multiple of 4, up to %d",
                     desc->head_size, FRK_MAX_STATE_HEAD);
    } else if (desc->state_size < 16 || desc->state_size > FRK_MAX_STATE_SIZE ||
               desc->state_size % 16) {
        builder_fail(g, FR_UNSUPPORTED,
                     "Mamba-2's state size is %d; it must be a multiple of 16, up to %d",
                     desc->state_size, FRK_MAX_STATE_SIZE);
    } else if ((int64_t)desc->heads * desc->head_size * desc->state_size > MAX_STATE_FLOATS / 4) {
        builder_fail(g, FR_UNSUPPORTED, "Mamba-2 has too many heads: %d", desc->heads);
    } else if (!is_non_negative(desc->epsilon) || !is_non_negative(desc->least_step) ||
               !(desc->most_step >= desc->least_step)) {
        builder_fail(g, FR_BAD_FILE, "Mamba-2 has the epsilon %g, and steps from %g to %g",
                     (double)desc->epsilon, (double)desc->least_step, (double)desc->most_step);
    }
    return builder_ok(g);
}

/* Returns the number of taps. */
static int32_t check_weights(graph *g, const fr_mamba2_desc *desc, int32_t channels) {
    builder_vector(g, desc->step_bias, desc->heads, "Mamba-2's step_bias");
    builder_vector(g, desc->log_decay, desc->heads, "Mamba-2's log_decay");
    builder_vector(g, desc->skip, desc->heads, "Mamba-2's skip");
    if (desc->convolution_bias.id) {
        builder_vector(g, desc->convolution_bias, channels, "the convolution's bias");
    }
    tensor *gain = builder_vector(g, desc->gain, desc->heads * desc->head_size, "Mamba-2's gain");
    tensor *convolution = builder_tensor(g, desc->convolution, true, "the convolution");
    if (!gain || !convolution) {
        return 0;
    }
    if (convolution->rows != channels || convolution->columns < 2 ||
        convolution->columns > FRK_MAX_TAPS) {
        builder_fail(g, FR_UNSUPPORTED,
                     "the convolution has %d channels and %d taps, but Mamba-2 needs %d channels "
                     "and 2 to %d taps",
                     convolution->rows, convolution->columns, channels, FRK_MAX_TAPS);
    }
    gain->is_gain = convolution->needs_float32 = true;
    return convolution->columns;
}

static fr_value mamba2(fr_graph *handle, fr_value projected, const fr_mamba2_desc *theirs) {
    graph *g = graph_of(handle);
    fr_mamba2_desc desc;
    int32_t given = builder_operand(g, projected, "Mamba-2");
    if (!builder_import(g, &desc, sizeof desc, theirs, "fr_mamba2_desc")) {
        return (fr_value){0};
    }
    desc.most_step = desc.most_step != 0 ? desc.most_step : INFINITY;
    if (!check_sizes(g, &desc)) {
        return (fr_value){0};
    }
    int32_t width = desc.heads * desc.head_size;
    int32_t channels = width + 2 * desc.groups * desc.state_size;
    if (given != width + channels + desc.heads) {
        return builder_fail(g, FR_PLUGIN_ERROR, "Mamba-2 needs an input of %d elements, not %d",
                            width + channels + desc.heads, given);
    }
    int32_t taps = check_weights(g, &desc, channels);
    node added = {NODE_MAMBA2, width, 1, {projected.id}, .mamba2 = desc};
    added.state.floats = builder_ok(g) ? width * desc.state_size + (taps - 1) * channels : 0;
    return builder_add(g, added);
}

void add_state_slots(fr_graph_api *api) { api->mamba2 = mamba2; }
