/* The two places that LoRA's matrices come from. */
#ifndef FERRULE_LORA_H
#define FERRULE_LORA_H

#include <ferrule/ext/transform.h>

/* A checkpoint in the layout that `ferrule compose` writes. */
void attach_composed(fr_graph *g, const fr_transform_target *target);

/* A folder that PEFT saved. */
void attach_peft(fr_graph *g, const fr_transform_target *target);

#endif
