/* Gated DeltaNet, between its projections: a registered layer with state.
 *
 * [q | k | v] goes through a causal convolution and SiLU. Each head of q and k is scaled to unit
 * length, and q by key_size^-0.5 too. Then each value head, with its key head's q and k, takes a
 * step on its matrix S of [key_size, value_size]:
 *
 *   decay = exp(-exp(log_decay) * softplus(a + step_bias))
 *   u = sigmoid(b) * (v - decay * S^T k)
 *   o = decay * S^T q + (q . k) * u          which is S^T q after the next line
 *   S = decay * S + k u^T
 *
 * The result is RMSNorm(o) * gain * SiLU(z), for each head.
 *
 * Both devices work in three stages: prepare each row's operands in the scratch, scan each run, and
 * finish each row. A token meets the same arithmetic wherever it lies in a step, so its bits do not
 * depend on the batch or the chunking. */
#ifndef QWEN3_5_DELTANET_H
#define QWEN3_5_DELTANET_H

#include "portable.h"

#include <ferrule/plugin.h>

#define DELTANET_LAYER "qwen3_5.deltanet"

/* Of its fr_call. The one real is the norm's epsilon. */
enum { IN_QKV, IN_Z, IN_B, IN_A, IN_CONVOLUTION, IN_LOG_DECAY, IN_STEP_BIAS, IN_GAIN, INPUT_COUNT };
enum { KEY_HEADS, VALUE_HEADS, KEY_SIZE, VALUE_SIZE };

enum {
    MAX_HEADS = 1024,
    MAX_HEAD_SIZE = 256,
    WINDOW = 3, /* the convolution sees at most this many earlier rows */
    /* The columns of S do not affect one another, so they are scanned in strips of this many. Both
     * head sizes are padded with zeroes to its multiples, which spares the scan any odd ends. */
    STRIP = 32,
};

typedef struct deltanet_sizes {
    int32_t key_heads, value_heads, key_size, value_size;
} deltanet_sizes;

/* The arguments of one call. */
typedef struct deltanet {
    deltanet_sizes sizes;
    int32_t taps;
    float epsilon;
    const float *qkv, *z, *b, *a;
    const float *convolution, *log_decay, *step_bias, *gain;
    float *out, *scratch;
    int32_t rows, run_count, state_offset;
    const fr_run *runs;
    float *const *targets;
} deltanet;

/* Does all that belongs to one key head and its value heads. */
void deltanet_on_cpu(const deltanet *d, int32_t key_head);
EXTERN_C int32_t deltanet_on_cuda(const deltanet *d, void *stream);
void add_deltanet_layer(fr_registry *registry);

PORTABLE int32_t padded(int32_t size) { return (size + STRIP - 1) / STRIP * STRIP; }

PORTABLE int32_t group_size(deltanet_sizes s) { return s.value_heads / s.key_heads; }

PORTABLE int32_t channel_count(deltanet_sizes s) {
    return 2 * s.key_heads * s.key_size + s.value_heads * s.value_size;
}

/* A state is every strip of every S, and then the last WINDOW rows of qkv. These two give where
 * those parts start. */

PORTABLE int32_t strip_start(deltanet_sizes s, int32_t value_head, int32_t first_column) {
    return (value_head * padded(s.value_size) + first_column) * padded(s.key_size);
}

PORTABLE int32_t window_start(deltanet_sizes s) { return strip_start(s, s.value_heads, 0); }

/* The scratch has a record for each key head and row: q, k, the v of each of its value heads, and
 * then their scalars. */

enum { DECAY, STRENGTH, Q_DOT_K, HAS_TARGET, SCALARS };

PORTABLE int32_t values_start(deltanet_sizes s, int32_t member) {
    return 2 * padded(s.key_size) + member * padded(s.value_size);
}

PORTABLE int32_t scalars_start(deltanet_sizes s, int32_t member) {
    return values_start(s, group_size(s)) + member * SCALARS;
}

PORTABLE int32_t record_floats(deltanet_sizes s) { return scalars_start(s, group_size(s)); }

PORTABLE float *record_of(const deltanet *d, int32_t key_head, int32_t row) {
    size_t index = (size_t)key_head * (size_t)d->rows + (size_t)row;
    return d->scratch + index * (size_t)record_floats(d->sizes);
}

/* The channel of qkv from which an element of q, k or v in a record comes; -1 for padding. */
PORTABLE int32_t channel_of(deltanet_sizes s, int32_t key_head, int32_t element) {
    int32_t in_values = element - values_start(s, 0);
    if (in_values < 0) {
        int32_t head = element / padded(s.key_size) * s.key_heads + key_head;
        int32_t i = element % padded(s.key_size);
        return i < s.key_size ? head * s.key_size + i : -1;
    }
    int32_t head = key_head * group_size(s) + in_values / padded(s.value_size);
    int32_t i = in_values % padded(s.value_size);
    return i < s.value_size ? 2 * s.key_heads * s.key_size + head * s.value_size + i : -1;
}

PORTABLE const float *inputs_of(const deltanet *d, int32_t row) {
    return d->qkv + (size_t)row * (size_t)channel_count(d->sizes);
}

/* A place counts from the oldest row of the window; at WINDOW is the row itself. */

PORTABLE int32_t window_index(const deltanet *d, int32_t place, int32_t channel) {
    return d->state_offset + window_start(d->sizes) + place * channel_count(d->sizes) + channel;
}

PORTABLE float weight_at(const deltanet *d, int32_t place, int32_t channel) {
    int32_t tap = place + d->taps - (WINDOW + 1);
    return tap < 0 ? 0 : d->convolution[channel * d->taps + tap];
}

/* What k and q are multiplied by, given their sums of squares. */
PORTABLE float key_scale(float squares) { return 1 / sqrtf(squares + 1e-6F); }

PORTABLE float query_scale(deltanet_sizes s, float squares) {
    return key_scale(squares) / sqrtf((float)s.key_size);
}

/* All but Q_DOT_K. */
PORTABLE void write_scalars(const deltanet *d, int32_t row, int32_t value_head, float *scalars) {
    size_t at = (size_t)row * (size_t)d->sizes.value_heads + (size_t)value_head;
    float x = d->a[at] + d->step_bias[value_head];
    float softplus = x > 20 ? x : log1pf(expf(x));
    scalars[DECAY] = expf(-expf(d->log_decay[value_head]) * softplus);
    scalars[STRENGTH] = sigmoid(d->b[at]);
    scalars[HAS_TARGET] = d->targets[row] ? 1 : 0;
}

/* Where a head starts in the output, and in z. */
PORTABLE size_t head_start(deltanet_sizes s, int32_t row, int32_t value_head) {
    return ((size_t)row * (size_t)s.value_heads + (size_t)value_head) * (size_t)s.value_size;
}

#endif
