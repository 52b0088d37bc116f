/* A block of a linear's rows: normalised, and in the form that weights of one format are multiplied
 * by. */
#ifndef FERRULE_CPU_STAGING_H
#define FERRULE_CPU_STAGING_H

#include "device.h"

/* Different workers may stage different pieces of a block. */
#define CPU_PIECE_COLUMNS 512

typedef struct cpu_staged {
    const cpu_run *run;
    const frk_linear *linear;
    frk_format format;
    int32_t first_row;
    int32_t rows;
    float *data;
} cpu_staged;

/* Room for the rows in any form. */
static inline size_t cpu_staged_floats(int32_t rows, int32_t width) {
    return (size_t)rows * (cpu_whole_lines(width) + CPU_LINE_FLOATS);
}

int32_t cpu_most_staged_rows(const frk_device *device, const frk_matrix *weight);

/* What the linear's norm multiplies a row by. */
float cpu_norm_factor(const cpu_run *run, const frk_linear *linear, int32_t row);

/* There is a factor for each of the block's rows. */
void cpu_stage_piece(const cpu_staged *staged, const float *factors, int32_t piece);

/* The sums become the rows times the weights, for `outputs` outputs from `first`. */
void cpu_multiply_staged(const cpu_staged *staged, const frk_matrix *weight, int32_t first,
                         int32_t outputs, cpu_rows sums);

#endif
