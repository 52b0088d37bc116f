/* The element types of the tensors that are read and written. */
#ifndef FERRULE_CLI_COMPOSE_ELEMENTS_H
#define FERRULE_CLI_COMPOSE_ELEMENTS_H

#include <stdbool.h>
#include <stddef.h>

typedef enum element { F32, F16, BF16, I64 } element;

typedef struct element_facts {
    const char *name; /* in safetensors */
    const char *config_name;
    size_t size;
} element_facts;

extern const element_facts elements[I64 + 1];

/* These two are for the floating types. */
float element_load(element type, const void *array, size_t index);

/* Rounds to the nearest, or to even. False if the result is not finite. */
bool element_store(element type, void *array, size_t index, float value);

#endif
