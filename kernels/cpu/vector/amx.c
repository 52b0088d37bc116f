/* The product of bfloat16 on Intel's matrix unit. Sixteen rows of weights are its left operand as
 * they lie, so each result has outputs down and rows across. Every sum takes its columns in order.
 *
 * Registers 0 to 3 hold sums, 4 and 5 weights, and 6 and 7 inputs. */
#include "avx512.h"

#include <stdalign.h>

enum { SIDE = CPU_TILE_SIDE, TILE_REGISTERS = 8, FIRST_INPUT_REGISTER = 6, WEIGHTS_AHEAD = 256 };

typedef struct tile_configuration {
    uint8_t palette; /* 0 while the registers are not in use */
    uint8_t first_row, reserved[14];
    uint16_t row_bytes[16];
    uint8_t rows[16];
} tile_configuration;

/* GCC 12's intrinsics for these two tell the compiler of only the first 8 bytes. */
static void load_configuration(const tile_configuration *configuration) {
    __asm__ volatile("ldtilecfg %0" : : "m"(*configuration) : "memory");
}

static tile_configuration current_configuration(void) {
    tile_configuration configuration;
    __asm__ volatile("sttilecfg %0" : "=m"(configuration));
    return configuration;
}

/* With fewer outputs than a side, no weights past the last are read. */
static void configure_tiles(int32_t outputs) {
    tile_configuration configuration = {.palette = 1};
    for (int i = 0; i < TILE_REGISTERS; i++) {
        configuration.row_bytes[i] = LINE_BYTES;
        configuration.rows[i] = (uint8_t)(i < FIRST_INPUT_REGISTER ? outputs : SIDE);
    }
    load_configuration(&configuration);
}

static void store_on_side(const cpu_tile_product *product, const float *tile, int32_t first_row,
                          int32_t first_output) {
    lane_rows by_output = rows_from((const char *)tile, LINE_BYTES);
    int32_t rows = cpu_min(SIDE, product->rows - first_row);
    for (int32_t r = 0; r < rows; r += 4) {
        vec_bits words[4];
        vec_transpose(&by_output, (size_t)r * sizeof(float), words);
        for (int32_t i = 0; i < cpu_min(4, rows - r); i++) {
            vec_store(cpu_row(product->sums, first_row + r + i) + first_output, (vec)words[i]);
        }
    }
}

/* Near the end of the rows, it moves on to those that follow them. */
INLINE void prefetch_weights(const char *first_row, size_t stride, size_t rows, size_t offset) {
    size_t ahead = offset + WEIGHTS_AHEAD;
    const char *start = first_row + ahead + (ahead < stride ? 0 : (rows - 1) * stride);
    for (size_t i = 0; i < rows; i++) {
        __builtin_prefetch(start + i * stride);
    }
}

/* One or two tiles of outputs, by one or two of rows. */
INLINE void multiply_square(const cpu_tile_product *product, int32_t first_row, int32_t first,
                            bool two_of_outputs) {
    bool two_of_rows = product->rows - first_row > SIDE;
    size_t stride = product->weights.stride;
    size_t pairs = (size_t)product->weights.width / 2;
    size_t lanes = cpu_tile_lanes(product->rows);
    const char *weights = product->weights.data + (size_t)first * stride;
    const float *inputs = product->inputs + (size_t)first_row * pairs;
    _tile_zero(0);
    _tile_zero(1);
    _tile_zero(2);
    _tile_zero(3);
    for (size_t pair = 0; pair < pairs; pair += SIDE) {
        size_t offset = pair * sizeof(float);
        if (first_row == 0) {
            prefetch_weights(weights, stride, two_of_outputs ? 2 * SIDE : SIDE, offset);
        }
        _tile_stream_loadd(4, weights + offset, stride);
        _tile_loadd(6, inputs + pair * lanes, lanes * sizeof(float));
        _tile_dpbf16ps(0, 4, 6);
        if (two_of_rows) {
            _tile_loadd(7, inputs + (pairs + pair) * SIDE, LINE_BYTES);
            _tile_dpbf16ps(1, 4, 7);
        }
        if (two_of_outputs) {
            _tile_stream_loadd(5, weights + SIDE * stride + offset, stride);
            _tile_dpbf16ps(2, 5, 6);
        }
        if (two_of_rows && two_of_outputs) {
            _tile_dpbf16ps(3, 5, 7);
        }
    }
    alignas(LINE_BYTES) float sums[4][SIDE * SIDE];
    _tile_stored(0, sums[0], LINE_BYTES);
    _tile_stored(1, sums[1], LINE_BYTES);
    _tile_stored(2, sums[2], LINE_BYTES);
    _tile_stored(3, sums[3], LINE_BYTES);
    for (int32_t i = 0; i < 4; i++) {
        if ((i % 2 == 0 || two_of_rows) && (i < 2 || two_of_outputs)) {
            store_on_side(product, sums[i], first_row + i % 2 * SIDE, first + i / 2 * SIDE);
        }
    }
}

/* A host may configure its thread's registers once, and count on that ever after. */
static void multiply(const cpu_tile_product *product) {
    tile_configuration of_host = current_configuration();
    int32_t count = product->weights.count;
    int32_t configured = 0;
    for (int32_t first = 0, outputs = 0; first < count; first += outputs) {
        bool has_two_tiles = product->rows > SIDE && count - first >= 2 * SIDE;
        outputs = has_two_tiles ? 2 * SIDE : cpu_min(SIDE, count - first);
        if (configured != cpu_min(SIDE, outputs)) {
            configured = cpu_min(SIDE, outputs);
            configure_tiles(configured);
        }
        for (int32_t row = 0; row < product->rows; row += 2 * SIDE) {
            multiply_square(product, row, first, has_two_tiles);
        }
    }
    if (of_host.palette) {
        load_configuration(&of_host);
    } else {
        _tile_release(); /* or every switch of threads would save the registers */
    }
}

static void round_on_side(float *out, size_t lanes, const float *in, size_t pairs) {
    for (size_t first = 0; first < pairs; first += LANES) {
        const float *next = in + 2 * first;
        vec rounded = (vec)_mm512_cvtne2ps_pbh(vec_load(next + LANES), vec_load(next));
        alignas(LINE_BYTES) float words[LANES];
        vec_store(words, rounded);
        UNROLL_LANES for (size_t i = 0; i < LANES; i++) {
            memcpy(out + (first + i) * lanes, &words[i], sizeof *out);
        }
    }
}

const cpu_tile_kernels cpu_amx_kernels = {round_on_side, multiply};
