/* The rig's packed matrices. */
#include "kernel_rig.h"

#include <stdlib.h>

static uint8_t random_byte(kernel_rig *rig) { return (uint8_t)frk_mix(rig->random_state++); }

/* Of either sign, and within a third of the size. */
static float near(kernel_rig *rig, float size) {
    float value = size * (1.0F + rig_random(rig) / 3.0F);
    return rig_random(rig) < 0.0F ? -value : value;
}

/* The usual size of a weight whose bytes are random, if its float scales are 1. */
static float usual_size(frk_format format) {
    static const float sizes[FRK_FORMAT_COUNT] = {
        [FRK_Q8_0] = 74,   [FRK_Q4_0] = 4.6F,   [FRK_Q4_1] = 9,      [FRK_Q5_0] = 9.2F,
        [FRK_Q5_1] = 18,   [FRK_IQ4_NL] = 67,   [FRK_Q4_K] = 320,    [FRK_Q5_K] = 660,
        [FRK_Q6_K] = 1370, [FRK_IQ4_XS] = 1240, [FRK_FP8_ROW] = 100, [FRK_FP8_BLOCK] = 100,
        [FRK_NVFP4] = 290};
    return sizes[format];
}

/* Every byte but the float16 scales is random, so every code and every small scale occurs. */
static void fill_block(kernel_rig *rig, frk_format format, float scale, uint8_t *block) {
    for (int32_t i = 0; i < frk_packing_of(format).block_bytes; i++) {
        block[i] = random_byte(rig);
    }
    uint16_t scales[] = {frk_to_float16(near(rig, scale)), frk_to_float16(near(rig, 4 * scale))};
    bool has_minimum =
        format == FRK_Q4_1 || format == FRK_Q5_1 || format == FRK_Q4_K || format == FRK_Q5_K;
    memcpy(block + (format == FRK_Q6_K ? 208 : 0), scales, has_minimum ? 4 : 2);
}

static uint8_t finite_e4m3(kernel_rig *rig) {
    uint8_t code = random_byte(rig);
    return isnan(frk_from_e4m3(code)) ? code - 1 : code;
}

static void fill_planes(kernel_rig *rig, frk_format format, int32_t columns, float scale,
                        uint8_t *row) {
    frk_planes at = frk_planes_of(format, columns);
    for (int32_t i = 0; i < frk_factor_count(format, columns); i++) {
        frk_store(row, FR_FLOAT32, (size_t)i, near(rig, scale));
    }
    for (int32_t i = 0; format == FRK_NVFP4 && i < columns / 16; i++) {
        row[at.scales + i] = finite_e4m3(rig);
    }
    for (int32_t i = 0; i < (format == FRK_NVFP4 ? columns / 2 : columns); i++) {
        row[at.codes + i] = format == FRK_NVFP4 ? random_byte(rig) : finite_e4m3(rig);
    }
}

uint8_t *rig_random_rows(kernel_rig *rig, int32_t rows, int32_t columns, frk_format format) {
    frk_packing packing = frk_packing_of(format);
    assert_int_equal(columns % packing.block_columns, 0);
    size_t row_bytes = frk_row_bytes(format, columns);
    size_t step = packing.block_bytes ? (size_t)packing.block_bytes : row_bytes;
    float scale = 0.5F / sqrtf((float)columns) / usual_size(format);
    uint8_t *stored = rig_zeroes((size_t)rows, row_bytes);
    for (size_t at = 0; at < (size_t)rows * row_bytes; at += step) {
        if (packing.block_bytes) {
            fill_block(rig, format, scale, stored + at);
        } else {
            fill_planes(rig, format, columns, scale, stored + at);
        }
    }
    return stored;
}

/* Leaves the matrix in its buffer's host copy too, from which every step starts. */
static void convert_blocks(kernel_rig *rig, const uint8_t *stored, frk_matrix matrix,
                           size_t bytes) {
    const frk_backend *backend = rig->backend;
    size_t stored_bytes = (size_t)matrix.rows * frk_row_bytes(matrix.type, matrix.columns);
    void *to = (void *)matrix.data;
    void *from = NULL;
    assert_ok(backend->allocate(rig->device, stored_bytes, &from, &error));
    assert_ok(backend->upload(rig->device, from, stored, stored_bytes, &error));
    frk_conversion conversion = {to, matrix.type, from, matrix.type, matrix.rows, matrix.columns};
    assert_ok(backend->convert(rig->device, &conversion, &error));
    assert_ok(backend->download(rig->device, rig_host(rig, to), to, bytes, &error));
    backend->release(rig->device, from, stored_bytes);
}

frk_matrix rig_packed_matrix(kernel_rig *rig, uint8_t *stored, int32_t rows, int32_t columns,
                             frk_format format) {
    size_t bytes = (size_t)rows * rig->backend->row_bytes(format, columns);
    bool misaligned = rig->misaligned;
    rig->misaligned &= rig->backend->uses_host_memory;
    frk_matrix matrix = {rig_allocate(rig, bytes), rows, columns, format};
    rig->misaligned = misaligned;
    rig_buffer *buffer = &rig->buffers[rig_buffer_index(rig, matrix.data)];
    buffer->decoded = rig_zeroes((size_t)rows * (size_t)columns, sizeof(float));
    buffer->first_row = matrix.data;
    for (size_t row = 0; row < (size_t)rows; row++) {
        frk_decode_row(format, stored + row * frk_row_bytes(format, columns), columns, 0, columns,
                       buffer->decoded + row * (size_t)columns);
    }
    if (frk_is_in_blocks(format)) {
        convert_blocks(rig, stored, matrix, bytes);
    } else {
        memcpy(rig_host(rig, matrix.data), stored, bytes);
    }
    free(stored);
    return matrix;
}

const void *rig_plain_row(const kernel_rig *rig, const frk_matrix *matrix, int32_t row) {
    const rig_buffer *buffer = &rig->buffers[rig_buffer_index(rig, matrix->data)];
    size_t row_bytes = rig->backend->row_bytes(matrix->type, matrix->columns);
    if (!buffer->decoded) {
        return (const char *)rig_host(rig, matrix->data) + (size_t)row * row_bytes;
    }
    size_t before = (size_t)((const char *)matrix->data - buffer->first_row) / row_bytes;
    return buffer->decoded + (before + (size_t)row) * (size_t)matrix->columns;
}
