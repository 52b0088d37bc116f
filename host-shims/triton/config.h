/* A model's config.pbtxt. */
#ifndef FERRULE_TRITON_CONFIG_H
#define FERRULE_TRITON_CONFIG_H

#include "triton.h"

#include <ferrule/base.h>

/* Checks what it says and, if the server allows, fills in the tensors and the policy that it leaves
 * out. */
fr_status config_complete(triton_model *model, bool *decoupled, fr_error *error);

#endif
