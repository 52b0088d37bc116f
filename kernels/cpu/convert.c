/* Changing the format of rows. The CPU's layout is the stored one. */
#include "device.h"
#include "quantise.h"

enum { SPAN = 16 * FRK_UNIT };

/* Zero past the row's end. */
static int32_t read_span(const frk_conversion *job, const char *row, int32_t first,
                         float values[SPAN]) {
    int32_t count = cpu_min(SPAN, job->columns - first);
    frk_decode_row(job->from_type, row, job->columns, first, count, values);
    memset(values + count, 0, (size_t)(SPAN - count) * sizeof *values);
    return count;
}

static float farthest_in_row(const frk_conversion *job, const char *row) {
    float values[SPAN];
    uint32_t size = 0; /* whose bits order as the sizes do, with NaN last */
    for (int32_t first = 0; first < job->columns; first += SPAN) {
        read_span(job, row, first, values);
        for (int i = 0; i < SPAN; i++) {
            uint32_t bits = frk_float_bits(fabsf(values[i]));
            size = bits > size ? bits : size;
        }
    }
    return frk_bits_float(size);
}

static void write_block(frk_format format, uint8_t *block, const frk_unit *unit) {
    frk_put_bytes(block, unit->scales, 2);
    if (format == FRK_Q8_0) {
        memcpy(block + 2, unit->codes, FRK_UNIT);
        return;
    }
    for (int i = 0; i < 16; i++) {
        block[2 + i] = (uint8_t)(unit->codes[i] | unit->codes[i + 16] << 4);
    }
}

static void quantise_row(const frk_conversion *job, const char *from, uint8_t *to) {
    frk_format format = job->to_type;
    float farthest = format == FRK_FP8_ROW ? farthest_in_row(job, from) : 0;
    float values[SPAN];
    for (int32_t first = 0; first < job->columns; first += SPAN) {
        int32_t count = read_span(job, from, first, values);
        for (int32_t column = first; column < first + count; column += FRK_UNIT) {
            frk_unit unit;
            frk_quantise_unit(format, values + (column - first), farthest, &unit);
            if (format == FRK_FP8_ROW) {
                frk_write_planar_unit(FRK_FP8_ROW, to, job->columns, column / FRK_UNIT, &unit);
            } else {
                write_block(format, to + frk_row_bytes(format, column), &unit);
            }
        }
    }
}

static void expand_row(const frk_conversion *job, const char *from, char *to) {
    float values[SPAN];
    for (int32_t first = 0; first < job->columns; first += SPAN) {
        int32_t count = read_span(job, from, first, values);
        for (int32_t i = 0; i < count; i++) {
            frk_store(to, job->to_type, (size_t)first + (size_t)i, values[i]);
        }
    }
}

static void convert_rows(const void *context, cpu_share *share) {
    const frk_conversion *job = context;
    size_t from_bytes = frk_row_bytes(job->from_type, job->columns);
    size_t to_bytes = frk_row_bytes(job->to_type, job->columns);
    do {
        for (size_t row = share->first; row < share->end; row++) {
            const char *from = (const char *)job->from + row * from_bytes;
            char *to = (char *)job->to + row * to_bytes;
            if (job->to_type == job->from_type) {
                memcpy(to, from, to_bytes);
            } else if (frk_is_packed(job->to_type)) {
                quantise_row(job, from, (uint8_t *)to);
            } else {
                expand_row(job, from, to);
            }
        }
    } while (cpu_share_next(share));
}

fr_status cpu_convert(frk_device *device, const frk_conversion *conversion, fr_error *error) {
    (void)error;
    fenv_t hosts = cpu_use_default_arithmetic();
    cpu_pool_run(device->pool, convert_rows, conversion, (size_t)conversion->rows,
                 cpu_grain((size_t)conversion->columns));
    fesetenv(&hosts);
    return FR_OK;
}
