/* A block of a linear's rows in a worker's scratch: normalised, and in the form that its weights
 * are multiplied by. */
#ifndef FERRULE_CPU_STAGING_H
#define FERRULE_CPU_STAGING_H

#include "device.h"

typedef struct cpu_staging {
    const cpu_run *run;
    const frk_linear *linear;
    float *scratch;
    int32_t first_row;
    int32_t rows;
    float factors[CPU_BLOCK_ROWS];
    frk_format format; /* of the weights that the scratch now serves */
    int32_t column;    /* where it starts, or -1 */
} cpu_staging;

size_t cpu_staging_floats(const cpu_isa *isa, int32_t width);

void cpu_stage_rows(cpu_staging *staged, int32_t first_row, int32_t rows);

/* sums[i] becomes the staged rows times segments[i], for `outputs` outputs from `first`. */
void cpu_multiply_staged(cpu_staging *staged, const frk_segment *segments, int32_t count,
                         int32_t first, int32_t outputs, const cpu_rows *sums);

#endif
