/* How GGUF spells these models. */
#ifndef FERRULE_GRANITE_GGUF_H
#define FERRULE_GRANITE_GGUF_H

#include <ferrule/plugin.h>

void gguf_register(fr_registry *registry);

#endif
