/* Makes one of the process's requests to the system fail: the library's, a plugin's or libc's. */
#ifndef FERRULE_TESTS_FAULTS_H
#define FERRULE_TESTS_FAULTS_H

#include <stdbool.h>

typedef enum fault_kind {
    MEMORY_FAULT, /* from the heap or a mapping, or for a thread */
    READ_FAULT,   /* finding, opening or mapping a file */
} fault_kind;

/* The nth such request from now on fails. With 0, none does. */
void plant_fault(fault_kind kind, long nth);
bool fault_has_struck(void);

/* Whether requests count, on any thread. They do not at first. */
void expose_to_faults(bool exposed);

typedef struct holdings {
    long heap; /* in blocks, or under AddressSanitizer in bytes */
    long mapped_bytes;
    long descriptors;
} holdings;

holdings count_holdings(void);

#endif
