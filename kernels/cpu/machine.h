/* What Linux lets this process use. `root` goes before /proc and /sys, and is empty outside tests.
 */
#ifndef FERRULE_CPU_MACHINE_H
#define FERRULE_CPU_MACHINE_H

#include <stddef.h>
#include <stdint.h>

typedef struct cpu_memory {
    uint64_t total_bytes;
    uint64_t free_bytes; /* file pages that can be dropped count as free */
} cpu_memory;

/* The least that the affinity mask and the quota of every enclosing cgroup allow. */
int32_t cpu_usable_cores(const char *root);

/* The least that the machine and every enclosing cgroup have. */
cpu_memory cpu_usable_memory(const char *root);

void cpu_model_name(const char *root, char *name, size_t size);

#endif
