/* DeltaNet on the CPU. A key head shares no channel, state or scratch with another, so each is a
 * task. Loops run across independent elements: the compiler can vectorise them without reordering
 * any sum, and every instruction set gives the same bits. */
#include "deltanet.h"

#include <string.h>

#define INLINED static inline __attribute__((always_inline))

INLINED int32_t end_of(fr_run run) { return run.first_row + run.row_count; }

/* The size is a multiple of STRIP. */
INLINED float dot(const float *left, const float *right, int32_t size) {
    float sums[STRIP] = {0};
    for (int32_t first = 0; first < size; first += STRIP) {
        for (int32_t i = 0; i < STRIP; i++) {
            sums[i] += left[first + i] * right[first + i];
        }
    }
    float sum = 0;
    for (int32_t i = 0; i < STRIP; i++) {
        sum += sums[i];
    }
    return sum;
}

typedef union float_bits {
    float real;
    uint32_t bits;
} float_bits;

/* Unlike expf, this vectorises. It stays between 2^-126 and 2^126. */
INLINED float exponential(float x) {
    const float_bits limit = {126};
    const uint32_t sign = 1U << 31;
    float_bits power = {x * 1.44269504F};
    uint32_t magnitude = power.bits & ~sign;
    power.bits = (power.bits & sign) | (magnitude < limit.bits ? magnitude : limit.bits);
    /* Adding this rounds to an integer, and leaves it in the lowest bits. */
    const float rounder = 0x1.8p23F;
    float_bits whole = {power.real + rounder};
    float rest = (power.real - (whole.real - rounder)) * 0.693147181F;
    float series = 1;
    for (int32_t term = 6; term > 0; term--) {
        series = 1 + series * (rest * (1.0F / (float)term));
    }
    whole.bits = (whole.bits + 127) << 23;
    return series * whole.real;
}

INLINED float silu(float x) { return x / (1 + exponential(-x)); }

/* Fills STRIP elements of the run's records. The window is read before any target is written. */
INLINED void convolve(const deltanet *d, fr_run run, int32_t key_head, int32_t first_element) {
    int32_t first = channel_of(d->sizes, key_head, first_element);
    int32_t count = STRIP;
    while (channel_of(d->sizes, key_head, first_element + count - 1) < 0) {
        count--;
    }
    size_t bytes = (size_t)count * sizeof(float);
    float weights[WINDOW + 1][STRIP] = {{0}};
    float inputs[WINDOW + 1][STRIP] = {{0}};
    for (int32_t place = 0; place <= WINDOW; place++) {
        for (int32_t i = 0; i < count; i++) {
            weights[place][i] = weight_at(d, place, first + i);
        }
        if (run.source && place < WINDOW) {
            memcpy(inputs[place], run.source + window_index(d, place, first), bytes);
        }
    }
    for (int32_t row = run.first_row; row < end_of(run); row++) {
        float *to = record_of(d, key_head, row) + first_element;
        memcpy(inputs[WINDOW], inputs_of(d, row) + first, bytes);
        for (int32_t i = 0; i < STRIP; i++) {
            float sum = 0;
            for (int32_t place = 0; place <= WINDOW; place++) {
                sum += weights[place][i] * inputs[place][i];
            }
            to[i] = silu(sum);
        }
        for (int32_t place = 0; place < WINDOW; place++) {
            memcpy(inputs[place], inputs[place + 1], sizeof inputs[place]);
            if (d->targets[row]) {
                memcpy(d->targets[row] + window_index(d, place, first), inputs[place], bytes);
            }
        }
    }
}

INLINED void complete_record(const deltanet *d, int32_t key_head, int32_t row) {
    deltanet_sizes s = d->sizes;
    int32_t size = padded(s.key_size);
    float *record = record_of(d, key_head, row);
    float *q = record;
    float *k = record + size;
    float of_q = query_scale(s, dot(q, q, size));
    float of_k = key_scale(dot(k, k, size));
    for (int32_t i = 0; i < size; i++) {
        q[i] *= of_q;
        k[i] *= of_k;
    }
    float q_dot_k = dot(q, k, size);
    for (int32_t member = 0; member < group_size(s); member++) {
        float *scalars = record + scalars_start(s, member);
        write_scalars(d, row, key_head * group_size(s) + member, scalars);
        scalars[Q_DOT_K] = q_dot_k;
    }
}

/* One token's step on a strip of [size][STRIP]. `to` may be `from`. It replaces v with o. */
INLINED void step(const float *from, float *to, int32_t size, const float *record,
                  const float *scalars, float *v) {
    const float *q = record;
    const float *k = record + size;
    float decay = scalars[DECAY];
    float with_q[STRIP] = {0};
    float with_k[STRIP] = {0};
    for (int32_t i = 0; i < size; i++) {
        for (int32_t j = 0; j < STRIP; j++) {
            with_q[j] += q[i] * from[i * STRIP + j];
            with_k[j] += k[i] * from[i * STRIP + j];
        }
    }
    float u[STRIP];
    for (int32_t j = 0; j < STRIP; j++) {
        u[j] = scalars[STRENGTH] * (v[j] - decay * with_k[j]);
        v[j] = decay * with_q[j] + scalars[Q_DOT_K] * u[j];
    }
    for (int32_t i = 0; i < size; i++) {
        float key = k[i];
        for (int32_t j = 0; j < STRIP; j++) {
            to[i * STRIP + j] = decay * from[i * STRIP + j] + key * u[j];
        }
    }
}

/* The strip stays in the nearest cache for the whole run. A row with a target writes straight to
 * it, and the next row reads it there, so nothing is ever copied. */
INLINED void scan(const deltanet *d, fr_run run, int32_t value_head, int32_t first_column) {
    deltanet_sizes s = d->sizes;
    int32_t size = padded(s.key_size);
    int32_t member = value_head % group_size(s);
    int32_t start = d->state_offset + strip_start(s, value_head, first_column);
    _Alignas(64) float unsaved[MAX_HEAD_SIZE * STRIP];
    const float *from =
        run.source ? run.source + start : memset(unsaved, 0, (size_t)size * STRIP * sizeof(float));
    for (int32_t row = run.first_row; row < end_of(run); row++) {
        float *record = record_of(d, value_head / group_size(s), row);
        float *to = d->targets[row] ? d->targets[row] + start : unsaved;
        step(from, to, size, record, record + scalars_start(s, member),
             record + values_start(s, member) + first_column);
        from = to;
    }
}

INLINED void finish(const deltanet *d, int32_t row, int32_t value_head) {
    deltanet_sizes s = d->sizes;
    const float *o =
        record_of(d, value_head / group_size(s), row) + values_start(s, value_head % group_size(s));
    const float *z = d->z + head_start(s, row, value_head);
    float *out = d->out + head_start(s, row, value_head);
    float scale = 1 / sqrtf(dot(o, o, padded(s.value_size)) / (float)s.value_size + d->epsilon);
    for (int32_t i = 0; i < s.value_size; i++) {
        out[i] = o[i] * scale * d->gain[i] * silu(z[i]);
    }
}

INLINED void run_key_head(const deltanet *d, int32_t key_head) {
    deltanet_sizes s = d->sizes;
    for (int32_t r = 0; r < d->run_count; r++) {
        fr_run run = d->runs[r];
        for (int32_t element = 0; element < scalars_start(s, 0); element += STRIP) {
            convolve(d, run, key_head, element);
        }
        for (int32_t row = run.first_row; row < end_of(run); row++) {
            complete_record(d, key_head, row);
        }
        for (int32_t member = 0; member < group_size(s); member++) {
            int32_t value_head = key_head * group_size(s) + member;
            for (int32_t column = 0; column < s.value_size; column += STRIP) {
                scan(d, run, value_head, column);
            }
            for (int32_t row = run.first_row; row < end_of(run); row++) {
                finish(d, row, value_head);
            }
        }
    }
}

#ifdef __x86_64__
__attribute__((target("avx2"))) static void run_with_avx2(const deltanet *d, int32_t key_head) {
    run_key_head(d, key_head);
}
#endif

void deltanet_on_cpu(const deltanet *d, int32_t key_head) {
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx2")) {
        run_with_avx2(d, key_head);
        return;
    }
#endif
    run_key_head(d, key_head);
}
