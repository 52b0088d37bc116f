/* The types of a stored tensor's elements. */
#ifndef FERRULE_CHECKPOINT_ELEMENT_TYPE_H
#define FERRULE_CHECKPOINT_ELEMENT_TYPE_H

#include "formats.h"

typedef struct element_type {
    const char *name; /* as safetensors spells it, or else GGUF */
    frk_format type;
    /* 0 for a packed type, and for an unknown one, which is a fault only if the model uses it. */
    uint16_t size;
    bool is_integer;
} element_type;

const element_type *element_type_named(const char *name);

#endif
