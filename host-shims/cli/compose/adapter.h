/* A PEFT folder, checked against the base. */
#ifndef FERRULE_CLI_COMPOSE_ADAPTER_H
#define FERRULE_CLI_COMPOSE_ADAPTER_H

#include "compose/base.h"

typedef enum adapter_kind { LORA, ACTIVATED, SHADOW } adapter_kind;

/* As the index and the template spell them. */
extern const char *const adapter_kind_names[SHADOW + 1];

/* Zeroes where the adapter leaves a site alone. */
typedef struct update {
    const stored *a;
    const stored *b;
    int32_t rank;
    float scale;
} update;

/* Starts from zeroes. */
typedef struct adapter {
    char *name;
    const char *folder;
    json_object *config;
    store weights;
    adapter_kind kind;
    update (*updates)[SITE_COUNT]; /* by layer */
    int32_t ranks[SITE_COUNT];     /* the highest in any layer */
    int32_t rank;                  /* the highest but for CROSS, and at least 1 */
} adapter;

/* The operand is DIR or NAME=DIR, and must outlive the adapter. */
fr_status adapter_open(adapter *self, const char *operand, const base_model *base, fr_error *error);
void adapter_close(adapter *self);

#endif
