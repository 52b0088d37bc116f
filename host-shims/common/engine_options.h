/* For a host whose user gives the model's options and the engine's in one list. */
#ifndef FERRULE_COMMON_ENGINE_OPTIONS_H
#define FERRULE_COMMON_ENGINE_OPTIONS_H

#include <ferrule/base.h>
#include <stdbool.h>

bool is_engine_option(const char *key);

/* Completes the list in a model's refusal of an unknown option, which has only its own. */
void name_engine_options(fr_error *error);

#endif
