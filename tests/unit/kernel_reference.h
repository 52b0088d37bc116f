/* What ops.h defines, computed plainly in double precision. */
#ifndef FERRULE_TESTS_KERNEL_REFERENCE_H
#define FERRULE_TESTS_KERNEL_REFERENCE_H

#include "kernel_rig.h"

double reference_unary(fr_unary_function function, double x, double parameter);

/* Runs the planned step from the host copies. Checks each operation's output against its inputs as
 * the device left them, and that no other byte of any buffer changed. */
void check_planned_step(kernel_rig *rig);

/* The same for a step of one sequence, whose rows are all outputs. */
void check_rows(kernel_rig *rig, int32_t start, int32_t count);

#endif
