/* Bringing a clip to one channel and another rate. */
#ifndef FERRULE_GRANITE_RESAMPLE_H
#define FERRULE_GRANITE_RESAMPLE_H

#include <ferrule/clip.h>

/* The mean of the channels, without the frequencies that this rate cannot hold. From malloc; NULL
 * if memory ran out. */
float *resample_to_mono(const fr_clip *clip, int32_t rate, int64_t *frames);

#endif
