/* Sound, as hosts and plugins pass it. */
#ifndef FERRULE_CLIP_H
#define FERRULE_CLIP_H

#include <ferrule/base.h>

#define FR_MIN_CLIP_RATE 1000

typedef struct fr_clip {
    uint32_t struct_size;
    int32_t rate;         /* frames in a second; at least FR_MIN_CLIP_RATE */
    const float *samples; /* frame after frame, each of `channels` finite values; 1 is full scale */
    int64_t frames;       /* at least 1 */
    int32_t channels;
    int32_t reserved; /* zero */
} fr_clip;

#endif
