/* Device memory, which here is the host's. */
#include "device.h"
#include "machine.h"

#include <ferrule/kit/error.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

enum {
    BLOCK_BYTES = 1 << 18,
    MIN_STREAM_BYTES = 1 << 28,
    MAX_STREAM_BYTES = 1 << 30,
    STREAM_PASSES = 5,
};

static size_t mapped_bytes(size_t bytes) { return bytes > 0 ? bytes : 1; }

/* A page becomes resident only when it is first written. */
fr_status cpu_allocate(frk_device *device, size_t bytes, void **address, fr_error *error) {
    (void)device;
    void *mapped = mmap(NULL, mapped_bytes(bytes), PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (mapped == MAP_FAILED) {
        return FR_FAIL(error, FR_OUT_OF_MEMORY, "cannot reserve %zu bytes of host memory", bytes);
    }
    *address = mapped;
    return FR_OK;
}

void cpu_release(frk_device *device, void *address, size_t bytes) {
    (void)device;
    if (address) {
        munmap(address, mapped_bytes(bytes));
    }
}

void cpu_decommit(frk_device *device, void *address, size_t bytes) {
    (void)device;
    madvise(address, mapped_bytes(bytes), MADV_DONTNEED);
    mprotect(address, mapped_bytes(bytes), PROT_NONE);
}

fr_status cpu_commit(frk_device *device, void *address, size_t bytes, fr_error *error) {
    (void)device;
    if (mprotect(address, mapped_bytes(bytes), PROT_READ | PROT_WRITE) != 0) {
        return FR_FAIL(error, FR_OUT_OF_MEMORY, "cannot commit %zu bytes of host memory", bytes);
    }
    return FR_OK;
}

fr_status cpu_copy(frk_device *device, void *to, const void *from, size_t bytes, fr_error *error) {
    (void)device;
    (void)error;
    memmove(to, from, bytes);
    return FR_OK;
}

fr_status cpu_copy_plane(frk_device *device, const frk_plane *plane, fr_error *error) {
    (void)device;
    (void)error;
    for (size_t row = 0; row < plane->rows; row++) {
        char *to = plane->to + row * plane->to_stride;
        memcpy(to, (const char *)plane->from + row * plane->from_bytes, plane->from_bytes);
        memset(to + plane->from_bytes, 0, plane->to_bytes - plane->from_bytes);
    }
    return FR_OK;
}

typedef struct fill_job {
    void *to;
    fr_dtype type;
    uint64_t seed;
    float centre;
    float spread;
} fill_job;

static void fill_elements(const void *context, cpu_share *share) {
    const fill_job job = *(const fill_job *)context;
    do {
        for (size_t i = share->first; i < share->end; i++) {
            frk_store(job.to, job.type, i,
                      job.centre + job.spread * frk_random_weight(job.seed, i));
        }
    } while (cpu_share_next(share));
}

fr_status cpu_fill_random(frk_device *device, void *to, fr_dtype type, size_t count, uint64_t seed,
                          float centre, float spread, fr_error *error) {
    (void)error;
    fenv_t hosts = cpu_use_default_arithmetic();
    cpu_pool_run(device->pool, fill_elements, &(fill_job){to, type, seed, centre, spread}, count,
                 cpu_grain(1));
    fesetenv(&hosts);
    return FR_OK;
}

typedef struct stream_job {
    const cpu_isa *isa;
    char *buffer;
} stream_job;

/* Unwritten pages would all be the one page of zeroes. */
static void write_blocks(const void *context, cpu_share *share) {
    const stream_job *job = context;
    do {
        memset(job->buffer + share->first * BLOCK_BYTES, 0x3C,
               (share->end - share->first) * BLOCK_BYTES);
    } while (cpu_share_next(share));
}

static void read_blocks(const void *context, cpu_share *share) {
    const stream_job *job = context;
    do {
        const float *start = (const float *)(job->buffer + share->first * BLOCK_BYTES);
        volatile float used = job->isa->stream(start, (share->end - share->first) * BLOCK_BYTES);
        (void)used;
    } while (cpu_share_next(share));
}

/* Eight times the last-level cache, within limits, and at most half of the free memory. */
static size_t stream_blocks(void) {
    long cache = sysconf(_SC_LEVEL3_CACHE_SIZE);
    uint64_t bytes = cache > MIN_STREAM_BYTES / 8 ? (uint64_t)cache * 8 : MIN_STREAM_BYTES;
    bytes = bytes < MAX_STREAM_BYTES ? bytes : MAX_STREAM_BYTES;
    uint64_t spare = cpu_usable_memory("").free_bytes / 2;
    return (bytes < spare ? bytes : spare) / BLOCK_BYTES + 1;
}

static double seconds_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

fr_status cpu_measure_bandwidth(frk_device *device, double *bytes_per_second, fr_error *error) {
    size_t blocks = stream_blocks();
    size_t bytes = blocks * BLOCK_BYTES;
    void *buffer;
    FR_TRY(cpu_allocate(device, bytes, &buffer, error));
    madvise(buffer, bytes, MADV_HUGEPAGE);
    stream_job job = {device->isa, buffer};
    cpu_pool_run(device->pool, write_blocks, &job, blocks, 1);
    double fastest = INFINITY;
    for (int pass = 0; pass < STREAM_PASSES; pass++) {
        double start = seconds_now();
        cpu_pool_run(device->pool, read_blocks, &job, blocks, 1);
        fastest = fmin(fastest, seconds_now() - start);
    }
    cpu_release(device, buffer, bytes);
    *bytes_per_second = (double)bytes / fastest;
    return FR_OK;
}
