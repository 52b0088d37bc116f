// For tuning only.
#ifndef FERRULE_CUDA_KNOBS_CUH
#define FERRULE_CUDA_KNOBS_CUH

#include <cstdlib>

inline int knob(const char *name, int otherwise) {
    const char *text = getenv(name);
    return text ? atoi(text) : otherwise;
}

#endif
