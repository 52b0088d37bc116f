/* The heap's functions are replaced, which reaches every library. The linker wraps the others. */
#include "faults.h"

#include "../wrap.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>

/* The heap is used before a sanitizer has started. */
#define UNCHECKED __attribute__((no_sanitize("address", "undefined")))
#define EXPORTED UNCHECKED __attribute__((visibility("default")))

#ifndef __has_feature
#define __has_feature(name) 0 /* NOLINT(bugprone-reserved-identifier,cert-dcl*) */
#endif

#if defined __SANITIZE_ADDRESS__ || __has_feature(address_sanitizer)
#define UNDER_SANITIZER
#define NEXT(name) __asm__("__interceptor_" #name)
size_t sanitizer_heap_bytes(void) __asm__("__sanitizer_get_current_allocated_bytes");
#else
#define NEXT(name) __asm__("__libc_" #name)
#endif

void *next_malloc(size_t size) NEXT(malloc);
void *next_calloc(size_t count, size_t size) NEXT(calloc);
void *next_realloc(void *block, size_t size) NEXT(realloc);
void *next_memalign(size_t alignment, size_t size) NEXT(memalign);
void next_free(void *block) NEXT(free);

void *failing_malloc(size_t size) __asm__("malloc");
void *failing_calloc(size_t count, size_t size) __asm__("calloc");
void *failing_realloc(void *block, size_t size) __asm__("realloc");
int failing_memalign(void **block, size_t alignment, size_t size) __asm__("posix_memalign");
void counting_free(void *block) __asm__("free");

static fault_kind planted;
static atomic_long requests_left;
static atomic_bool is_exposed;
static _Thread_local bool is_running; /* a sanitizer cannot have its start of a thread fail */
static atomic_long blocks;
static atomic_long mapped_bytes;

void plant_fault(fault_kind kind, long nth) {
    planted = kind;
    requests_left = nth > 0 ? nth : -1;
}

bool fault_has_struck(void) { return requests_left == 0; }

void expose_to_faults(bool exposed) {
    is_exposed = exposed;
    is_running = true;
}

UNCHECKED static bool fails(fault_kind kind) {
    long left = is_exposed && is_running && kind == planted ? requests_left : 0;
    while (left > 0 && !atomic_compare_exchange_weak(&requests_left, &left, left - 1)) {
    }
    if (left == 1) {
        errno = kind == MEMORY_FAULT ? ENOMEM : EIO;
    }
    return left == 1;
}

UNCHECKED static void *counted(void *block) {
    blocks += block != NULL;
    return block;
}

EXPORTED void *failing_malloc(size_t size) {
    return fails(MEMORY_FAULT) ? NULL : counted(next_malloc(size));
}

EXPORTED void *failing_calloc(size_t count, size_t size) {
    return fails(MEMORY_FAULT) ? NULL : counted(next_calloc(count, size));
}

EXPORTED void *failing_realloc(void *block, size_t size) {
    if (!block) {
        return failing_malloc(size);
    }
    return fails(MEMORY_FAULT) ? NULL : next_realloc(block, size);
}

EXPORTED int failing_memalign(void **block, size_t alignment, size_t size) {
    *block = fails(MEMORY_FAULT) ? NULL : counted(next_memalign(alignment, size));
    return *block ? 0 : ENOMEM;
}

EXPORTED void counting_free(void *block) {
    blocks -= block != NULL;
    next_free(block);
}

WRAP(void *, mmap, void *at, size_t size, int protection, int flags, int file, off_t offset) {
    if (fails(MEMORY_FAULT) || (file >= 0 && fails(READ_FAULT))) {
        return MAP_FAILED;
    }
    void *mapped = real_mmap(at, size, protection, flags, file, offset);
    mapped_bytes += mapped == MAP_FAILED ? 0 : (long)size;
    return mapped;
}

WRAP(int, munmap, void *at, size_t size) {
    mapped_bytes -= (long)size;
    return real_munmap(at, size);
}

WRAP(int, mprotect, void *at, size_t size, int protection) {
    return protection & PROT_WRITE && fails(MEMORY_FAULT) ? -1
                                                          : real_mprotect(at, size, protection);
}

typedef struct thread_job {
    void *(*run)(void *);
    void *argument;
} thread_job;

static void *run_thread(void *job) {
    thread_job copy = *(thread_job *)job;
    next_free(job);
    is_running = true;
    return copy.run(copy.argument);
}

WRAP(int, pthread_create, pthread_t *thread, const pthread_attr_t *attributes, void *(*run)(void *),
     void *argument) {
    thread_job *job = fails(MEMORY_FAULT) ? NULL : next_malloc(sizeof *job);
    if (!job) {
        return EAGAIN;
    }
    *job = (thread_job){run, argument};
    int failure = real_pthread_create(thread, attributes, run_thread, job);
    if (failure) {
        next_free(job);
    }
    return failure;
}

WRAP(int, open, const char *path, int flags, mode_t mode) {
    return fails(READ_FAULT) ? -1 : real_open(path, flags, mode);
}

WRAP(int, stat, const char *path, struct stat *status) {
    return fails(READ_FAULT) ? -1 : real_stat(path, status);
}

WRAP(int, fstat, int file, struct stat *status) {
    return fails(READ_FAULT) ? -1 : real_fstat(file, status);
}

WRAP(char *, realpath, const char *path, char *resolved) {
    return fails(READ_FAULT) ? NULL : real_realpath(path, resolved);
}

WRAP(int, scandir, const char *folder, struct dirent ***entries,
     int (*keeps)(const struct dirent *),
     int (*compare)(const struct dirent **, const struct dirent **)) {
    return fails(READ_FAULT) ? -1 : real_scandir(folder, entries, keeps, compare);
}

holdings count_holdings(void) {
    enum { WATCHED_DESCRIPTORS = 64 };
    holdings held = {blocks, mapped_bytes};
#ifdef UNDER_SANITIZER
    held.heap = (long)sanitizer_heap_bytes();
#endif
    for (int descriptor = 0; descriptor < WATCHED_DESCRIPTORS; descriptor++) {
        held.descriptors += fcntl(descriptor, F_GETFD) >= 0;
    }
    return held;
}
