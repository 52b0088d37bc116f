/* The types of a stored tensor's elements. */
#ifndef FERRULE_CHECKPOINT_ELEMENT_TYPE_H
#define FERRULE_CHECKPOINT_ELEMENT_TYPE_H

#include <ferrule/base.h>
#include <stdbool.h>

typedef struct element_type {
    const char *name; /* as safetensors spells it */
    fr_dtype type;
    uint16_t size; /* 0 for an unknown type, which is a fault only if the model uses the tensor */
    bool is_integer;
} element_type;

const element_type *element_type_named(const char *name);

#endif
