/* frk_backend.convert, in each of its three directions. */
#include "kernel_rig.h"
#include "quantise.h"

enum { ROWS = 5 };

static const fr_dtype plain_types[] = {FR_FLOAT32, FR_BFLOAT16, FR_FLOAT16};
static const frk_format quantised_formats[] = {FRK_Q8_0, FRK_Q4_0, FRK_FP8_ROW};

static int32_t width_from(int32_t least, frk_format format) {
    return (int32_t)frk_round_up((size_t)least, (size_t)frk_packing_of(format).block_columns);
}

/* Leaves the result in its host copy too, and fails if the row after it changed. */
static frk_matrix converted(kernel_rig *rig, frk_matrix from, frk_format format) {
    size_t row_bytes = rig->backend->row_bytes(format, from.columns);
    void *to = rig_allocate(rig, (ROWS + 1) * row_bytes);
    uint8_t *host = memset(rig_host(rig, to), 0x5A, (ROWS + 1) * row_bytes);
    rig_upload(rig);
    frk_conversion conversion = {to, format, from.data, from.type, ROWS, from.columns};
    assert_ok(rig->backend->convert(rig->device, &conversion, &error));
    assert_ok(rig->backend->download(rig->device, host, to, (ROWS + 1) * row_bytes, &error));
    for (size_t i = 0; i < row_bytes; i++) {
        assert_int_equal(host[ROWS * row_bytes + i], 0x5A);
    }
    return (frk_matrix){to, ROWS, from.columns, format};
}

static float value_at(const kernel_rig *rig, const frk_matrix *matrix, int32_t row,
                      int32_t column) {
    return frk_load(rig_plain_row(rig, matrix, row), rig_plain_type(matrix->type), (size_t)column);
}

static void expect_element(const kernel_rig *rig, const frk_matrix *found, int32_t row,
                           int32_t column, float expected) {
    float value = value_at(rig, found, row, column);
    if (value != expected) {
        fail_msg("%s, row %d, column %d: %.9g, not %.9g", rig->label, row, column, (double)value,
                 (double)expected);
    }
}

static frk_matrix plain_matrix(kernel_rig *rig, int32_t columns, fr_dtype type) {
    void *data = rig_allocate(rig, ROWS * frk_row_bytes(type, columns));
    rig_fill(rig, data, type, ROWS * (size_t)columns, 3.0F);
    return (frk_matrix){data, ROWS, columns, type};
}

/* The rig has put those that are stored in blocks into the device's layout. */
static void every_format_expands_to_its_values(void **state) {
    for (frk_format format = FRK_Q8_0; format < FRK_FORMAT_COUNT; format++) {
        for (size_t t = 0; t < COUNT_OF(plain_types); t++) {
            kernel_rig *rig = rig_start(state, (rig_limits){0});
            rig_label(rig, "format %d to %d", format, plain_types[t]);
            frk_matrix packed = rig_matrix(rig, ROWS, width_from(1101, format), format);
            frk_matrix plain = converted(rig, packed, plain_types[t]);
            for (int32_t i = 0; i < ROWS * plain.columns; i++) {
                float rounded = 0;
                frk_store(&rounded, plain.type, 0, value_at(rig, &packed, i % ROWS, i / ROWS));
                expect_element(rig, &plain, i % ROWS, i / ROWS, frk_load(&rounded, plain.type, 0));
            }
        }
    }
}

static void expect_quantised_row(const kernel_rig *rig, const frk_matrix *plain,
                                 const frk_matrix *found, int32_t row, frk_format format) {
    float farthest = 0;
    for (int32_t i = 0; i < plain->columns; i++) {
        farthest = frk_farther(farthest, value_at(rig, plain, row, i));
    }
    float largest_step = fabsf(farthest) / (format == FRK_Q8_0 ? 127.0F : 8.0F);
    for (int32_t first = 0; first < plain->columns; first += FRK_UNIT) {
        float values[FRK_UNIT] = {0};
        for (int32_t i = 0; i < FRK_UNIT && first + i < plain->columns; i++) {
            values[i] = value_at(rig, plain, row, first + i);
        }
        frk_unit unit;
        float expected[FRK_UNIT];
        frk_quantise_unit(format, values, farthest, &unit);
        frk_decode_unit(format, &unit, expected);
        for (int32_t i = 0; i < FRK_UNIT && first + i < plain->columns; i++) {
            expect_element(rig, found, row, first + i, expected[i]);
            assert_true(fabsf(expected[i] - values[i]) <= 1.01F * largest_step);
        }
    }
}

static void plain_rows_are_quantised(void **state) {
    for (size_t i = 0; i < COUNT_OF(quantised_formats) * COUNT_OF(plain_types); i++) {
        frk_format format = quantised_formats[i / COUNT_OF(plain_types)];
        kernel_rig *rig = rig_start(state, (rig_limits){0});
        frk_matrix plain =
            plain_matrix(rig, width_from(4201, format), plain_types[i % COUNT_OF(plain_types)]);
        rig_label(rig, "format %d to %d", plain.type, format);
        memset(rig_host(rig, plain.data), 0, frk_row_bytes(plain.type, plain.columns));
        frk_matrix found = converted(rig, converted(rig, plain, format), FR_FLOAT32);
        for (int32_t row = 0; row < ROWS; row++) {
            expect_quantised_row(rig, &plain, &found, row, format);
        }
    }
}

static void what_is_not_finite_spoils_its_unit_or_row(void **state) {
    enum { COLUMNS = 3 * FRK_UNIT, SPOILED = 3 };
    const float spoilers[SPOILED] = {NAN, INFINITY, -INFINITY};
    for (size_t f = 0; f < COUNT_OF(quantised_formats); f++) {
        frk_format format = quantised_formats[f];
        kernel_rig *rig = rig_start(state, (rig_limits){0});
        frk_matrix plain = plain_matrix(rig, COLUMNS, FR_FLOAT32);
        for (size_t row = 0; row < SPOILED; row++) {
            frk_store(rig_host(rig, plain.data), FR_FLOAT32, row * (COLUMNS + FRK_UNIT) + 5,
                      spoilers[row]);
        }
        frk_matrix found = converted(rig, converted(rig, plain, format), FR_FLOAT32);
        for (int32_t i = 0; i < ROWS * COLUMNS; i++) {
            int32_t row = i / COLUMNS;
            bool spoiled =
                row < SPOILED && (format == FRK_FP8_ROW || i % COLUMNS / FRK_UNIT == row);
            assert_int_equal(isfinite(value_at(rig, &found, row, i % COLUMNS)) == 0, spoiled);
        }
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        rig_test(every_format_expands_to_its_values),
        rig_test(plain_rows_are_quantised),
        rig_test(what_is_not_finite_spoils_its_unit_or_row),
    };
    return rig_run_tests(tests, COUNT_OF(tests));
}
