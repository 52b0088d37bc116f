/* A Mamba-2 mixer with its projections, and Hugging Face's weight names. [build]; faults stick to
 * the graph. */
#ifndef FERRULE_KIT_MAMBA2_H
#define FERRULE_KIT_MAMBA2_H

#include <ferrule/plugin.h>

typedef struct fr_kit_mamba2 {
    fr_mamba2_desc desc; /* without its weights */
    int32_t taps;
    int32_t convolution_bias;
    int32_t projection_bias;
} fr_kit_mamba2;

/* Reads the pair [least, most] under this key, if it is there. */
static inline void fr_kit_read_step_limits(fr_graph *g, const char *key, fr_mamba2_desc *desc) {
    if (!fr_config_has(g, key)) {
        return;
    }
    char entry[FR_MAX_NAME];
    (void)snprintf(entry, sizeof entry, "%s.0", key);
    desc->least_step = (float)fr_config_real(g, entry);
    (void)snprintf(entry, sizeof entry, "%s.1", key);
    desc->most_step = (float)fr_config_real(g, entry);
    if (fr_config_length(g, key) != 2 || !(desc->most_step > 0)) {
        fr_refuse(g, FR_BAD_FILE, "config.json: %s must be two numbers, the second positive", key);
    }
}

static inline fr_value fr_kit_mamba2_mixer(fr_graph *g, fr_value x, const char *name,
                                           const fr_kit_mamba2 *block) {
    fr_mamba2_desc desc = block->desc;
    int64_t width = (int64_t)desc.heads * desc.head_size;
    int64_t of_groups = (int64_t)desc.groups * desc.state_size;
    if (width > INT32_MAX || of_groups > INT32_MAX) {
        fr_refuse(g, FR_BAD_FILE, "config.json: the Mamba-2 layers are too wide");
        return x;
    }
    int64_t channels = width + 2 * of_groups;
    fr_enter(g, "%s", name);
    fr_value projected =
        fr_linear(g, x, "in_proj", width + channels + desc.heads, block->projection_bias);
    desc.convolution = fr_matrix(g, "conv1d.weight", channels, block->taps);
    if (block->convolution_bias) {
        desc.convolution_bias = fr_vector(g, "conv1d.bias", channels);
    }
    desc.step_bias = fr_vector(g, "dt_bias", desc.heads);
    desc.log_decay = fr_vector(g, "A_log", desc.heads);
    desc.skip = fr_vector(g, "D", desc.heads);
    desc.gain = fr_vector(g, "norm.weight", width);
    fr_value mixed = fr_name(g, fr_mamba2(g, projected, desc), "norm");
    fr_value y = fr_linear(g, mixed, "out_proj", fr_width(g, x), block->projection_bias);
    fr_leave(g);
    return y;
}

#endif
