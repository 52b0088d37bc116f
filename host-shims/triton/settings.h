/* What a model's instances share: its model.json, with the plugins loaded and the folders found. */
#ifndef FERRULE_TRITON_SETTINGS_H
#define FERRULE_TRITON_SETTINGS_H

#include "triton.h"
#include "values.h"

#include <limits.h>

typedef struct settings {
    bool decoupled;
    fr_runtime *runtime;
    char folder[PATH_MAX];
    json_object *model_options;
    json_object *engine_options;
    json_object *adapters; /* folders by name, or NULL */
} settings;

/* Start from zeroes, and free them even if this fails. */
fr_status settings_read(settings *self, triton_model *model, fr_error *error);
void settings_free(settings *self);

#endif
