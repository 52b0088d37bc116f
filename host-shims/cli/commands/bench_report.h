/* The figures of `ferrule bench`: a tree for --json, and its readable form. */
#ifndef FERRULE_CLI_BENCH_REPORT_H
#define FERRULE_CLI_BENCH_REPORT_H

#include "commands/bench_timing.h"
#include "tree.h"

json_object *bench_report_start(const char *name, const json_object *model, double bandwidth);

/* Adds a case, and returns it. */
json_object *bench_report_add(json_object *report, const workload *work, const timing *times);

/* peak_bytes is NAN if it could not be measured. */
void bench_report_finish(json_object *report, const json_object *model, double peak_bytes);

/* One for each of the three above, so that a long run shows its cases as they finish. */
void bench_print_start(const json_object *report);
void bench_print_case(const json_object *one);
void bench_print_finish(const json_object *report);

#endif
