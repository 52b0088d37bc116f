/* Bits that differ from call to call, for seeds and salts. */
#ifndef FERRULE_ENGINE_ENTROPY_H
#define FERRULE_ENGINE_ENTROPY_H

#include <stdint.h>
#include <sys/random.h>
#include <time.h>

static inline uint64_t entropy_bits(void) {
    uint64_t bits;
    if (getrandom(&bits, sizeof bits, GRND_NONBLOCK) == sizeof bits) {
        return bits;
    }
    /* A sandbox may forbid the call, and neither use is worth failing for. */
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    return (uint64_t)now.tv_sec << 32 ^ (uint64_t)now.tv_nsec;
}

#endif
