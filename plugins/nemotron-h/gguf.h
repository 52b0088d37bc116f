/* How GGUF spells these models. */
#ifndef FERRULE_NEMOTRON_H_GGUF_H
#define FERRULE_NEMOTRON_H_GGUF_H

#include <ferrule/plugin.h>

void gguf_register(fr_registry *registry);

#endif
