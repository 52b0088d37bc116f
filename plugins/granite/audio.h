/* Granite Switch's audio: each clip is transcribed, and the decoder reads the transcript. */
#ifndef FERRULE_GRANITE_AUDIO_H
#define FERRULE_GRANITE_AUDIO_H

#include <ferrule/plugin/registration.h>

void audio_register(fr_registry *registry, const char *model_type);

#endif
