/* How GGUF spells these models. */
#ifndef FERRULE_GEMMA_GGUF_H
#define FERRULE_GEMMA_GGUF_H

#include <ferrule/plugin.h>

void gguf_register(fr_registry *registry);

#endif
