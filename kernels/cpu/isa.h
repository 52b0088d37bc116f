/* The inner loops, which exist once for each instruction set. */
#ifndef FERRULE_CPU_ISA_H
#define FERRULE_CPU_ISA_H

#include "backend.h"

/* Floats in a cache line. A multiple of every vector's lanes and of every tile's outputs. */
#define CPU_LINE_FLOATS 16

/* The rows that a linear takes at once: one chunk of each stays in the second-level cache. */
#define CPU_BLOCK_ROWS 48
/* The same where the weights are first converted, which more rows then pay for. */
#define CPU_TALL_BLOCK_ROWS 96

/* Whole blocks of every packed format, and within every max_chunk. */
#define CPU_PACKED_SPAN 512

/* Vectors in their stored type: rows of a matrix, or one head's tokens in a cache block. */
typedef struct cpu_stored {
    const char *data;
    size_t stride; /* bytes */
    int32_t count;
    int32_t width;
    frk_format type; /* packed only in a product */
    ptrdiff_t ahead; /* bytes from data to the vectors that are wanted next; 0 if they follow */
} cpu_stored;

/* Rows of scratch, each padded to whole cache lines. The stride counts floats. */
typedef struct cpu_rows {
    float *data;
    size_t stride;
} cpu_rows;

/* sums[r][i] = inputs[r] . weights[i], with the same bits for any r, i, rows and weights.count. */
typedef struct cpu_product {
    cpu_stored weights;
    cpu_rows inputs; /* zero from the width to the end of its cache line */
    cpu_rows sums;   /* up to CPU_LINE_FLOATS past weights.count are overwritten */
    int32_t rows;
    /* Each run of this many columns is summed by itself, and the results are added in order. At
     * most max_chunk, and a multiple of CPU_LINE_FLOATS unless it is the whole width. */
    int32_t chunk;
    bool accumulate; /* sums holds the result of earlier chunks */
    /* A packed row is given from its start, and has `columns`. The product begins at first_column,
     * a multiple of CPU_PACKED_SPAN. Only FP8 is summed in chunks. */
    int32_t first_column;
    int32_t columns;
} cpu_product;

/* FRK_UNIT inputs of one row, rounded to 8 bits for the weights of one format. */
typedef struct cpu_byte_unit {
    int8_t codes[FRK_UNIT];
    float scale;
    float total;       /* scale times the sum of the codes, which multiplies the weights' offset */
    int32_t starts[2]; /* of the sum under each weight scale; they cancel the codes' bias */
} cpu_byte_unit;

/* A product of whole rows that are stored in blocks, with the same promise as cpu_product. */
typedef struct cpu_byte_product {
    cpu_stored weights;
    const cpu_byte_unit *inputs;     /* [unit][row] */
    const cpu_byte_unit *remainders; /* the same, but valid only in refined_rows */
    const uint64_t *refined_rows;    /* [unit], a bit for each row */
    cpu_rows sums;
    int32_t rows;
} cpu_byte_product;

typedef struct cpu_byte_kernels {
    /* Writes up to 32 units at out[0], out[spacing], ... One that is not finite makes its products
     * NaN. Returns a bit for each that stands out enough to have been given a remainder too. */
    uint32_t (*quantise)(cpu_byte_unit *out, cpu_byte_unit *remainders, size_t spacing,
                         const float *in, size_t units, frk_format format);
    void (*multiply)(const cpu_byte_product *product);
} cpu_byte_kernels;

/* For bfloat16 weights. Two neighbours, of weights or of inputs, count as one float32 column. */
typedef struct cpu_pair_kernels {
    void (*round)(float *out, const float *in, size_t pairs);
    void (*multiply)(const cpu_product *product);
} cpu_pair_kernels;

/* Of a matrix unit's tile: its rows, and the pairs of bfloat16 in each. */
#define CPU_TILE_SIDE 16

/* How many rows' pairs lie side by side. */
static inline size_t cpu_tile_lanes(int32_t rows) {
    return rows < CPU_TILE_SIDE ? (size_t)rows : CPU_TILE_SIDE;
}

/* A product of bfloat16 weights, with the same promise as cpu_product. Their width is a multiple of
 * 2 * CPU_TILE_SIDE. */
typedef struct cpu_tile_product {
    cpu_stored weights;
    const float *inputs; /* [row / lanes][pair][row % lanes]; a line more is read, to no effect */
    cpu_rows sums;
    int32_t rows;
} cpu_tile_product;

typedef struct cpu_tile_kernels {
    void (*round)(float *out, size_t lanes, const float *in, size_t pairs); /* of one row */
    void (*multiply)(const cpu_tile_product *product);
} cpu_tile_kernels;

/* sums[r][i] = queries[r] . keys[i], with the same promise as cpu_product. The keys are plain and
 * adjacent, and their width is a head's. */
typedef struct cpu_scores {
    cpu_stored keys;
    cpu_rows queries;
    cpu_rows sums; /* up to CPU_LINE_FLOATS past keys.count are overwritten */
    int32_t rows;
} cpu_scores;

/* sums[r] += shares[r][i] * values[i], for each i in order. The width is a multiple of 8. */
typedef struct cpu_blend {
    cpu_stored values;
    cpu_rows shares;
    cpu_rows sums;
    int32_t rows;
} cpu_blend;

/* One token's step of some rows of a recurrent state, each a multiple of 16 long:
 * to[r] = decay * from[r] + inputs[r] * write, and outputs[r] = to[r] . read. A row's bits do not
 * depend on the others. */
typedef struct cpu_recurrence {
    const float *from;
    float *to;    /* may be from */
    int32_t rows; /* a multiple of 4 */
    int32_t width;
    float decay;
    const float *inputs;
    const float *write;
    const float *read;
    float *outputs;
} cpu_recurrence;

typedef struct cpu_isa {
    const char *name;
    int32_t max_chunk;
    const cpu_byte_kernels *bytes;
    const cpu_pair_kernels *pairs; /* these two may be NULL */
    const cpu_tile_kernels *tiles;
    void (*multiply)(const cpu_product *product);
    void (*score)(const cpu_scores *scores);
    void (*blend)(const cpu_blend *blend);
    void (*recur)(const cpu_recurrence *step);
    /* -INFINITY for no values, and NaN if any is NaN. */
    float (*maximum)(const float *values, size_t count);
    /* out[i] = exp(in[i] - top), for in[i] <= top. Returns their sum. out may be in. */
    float (*exponentiate)(float *out, const float *in, size_t count, float top);
    /* out[i] = in[i] * factor * gain[i], where gain may be NULL and out may be in. */
    void (*scale)(float *out, const float *in, size_t count, float factor, const float *gain);
    /* out[i] = in[i] + factor * terms[i], where out may be in. */
    void (*add)(float *out, const float *in, size_t count, float factor, const float *terms);
    /* frk_apply_unary on each value. out may be in. */
    void (*apply)(float *out, const float *in, size_t count, fr_unary_function function,
                  float parameter);
    /* Reads a multiple of 4096 bytes, and returns a number that depends on them all. */
    float (*stream)(const float *data, size_t bytes);
} cpu_isa;

extern const cpu_isa cpu_isa_portable;
extern const cpu_isa cpu_isa_avx2;
extern const cpu_isa cpu_isa_avx512;
extern const cpu_isa cpu_isa_avx512_vnni;
extern const cpu_isa cpu_isa_avx512_bf16;
extern const cpu_isa cpu_isa_amx;
extern const cpu_byte_kernels cpu_vnni_kernels;
extern const cpu_pair_kernels cpu_bf16_kernels;
extern const cpu_tile_kernels cpu_amx_kernels;

/* "auto" takes the fastest that this processor has. */
fr_status cpu_choose_isa(const char *name, fr_dtype compute, const cpu_isa **isa, fr_error *error);

static inline int32_t cpu_min(int32_t a, int32_t b) { return a < b ? a : b; }
static inline int32_t cpu_max(int32_t a, int32_t b) { return a > b ? a : b; }
static inline int32_t cpu_divide_up(int32_t a, int32_t b) { return a / b + (a % b != 0); }
/* The size of the fewest equal parts that are multiples of `multiple` and at most `limit`. */
static inline int32_t cpu_even_part(int32_t total, int32_t limit, int32_t multiple) {
    return cpu_divide_up(cpu_divide_up(total, cpu_divide_up(total, limit)), multiple) * multiple;
}
/* The chunk sets the order of summation, so it depends on the width alone. */
static inline int32_t cpu_chunk(const cpu_isa *isa, int32_t width) {
    return cpu_even_part(width, isa->max_chunk, CPU_LINE_FLOATS);
}
static inline size_t cpu_whole_lines(int32_t floats) {
    return frk_round_up((size_t)floats, CPU_LINE_FLOATS);
}
static inline float *cpu_row(cpu_rows rows, int32_t row) {
    return rows.data + (size_t)row * rows.stride;
}

#endif
