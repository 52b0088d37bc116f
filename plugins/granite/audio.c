#include "audio.h"

#include "resample.h"
#include "transcript.h"

#include <ferrule/ext/prompt.h>
#include <ferrule/kit/error.h>
#include <ferrule/plugin.h>
#include <math.h>
#include <stdlib.h>

enum { SPEECH_RATE = 16000 };

typedef struct cascade {
    bool self_chunks;
    int64_t window; /* in frames, as is the step */
    int64_t step;
    int32_t control_count;
    int32_t controls[];
} cascade;

static fr_status transcribe(const cascade *self, fr_rewrite *job, fr_clip speech, transcript *text,
                            fr_error *error) {
    const char *heard;
    uint64_t size;
    if (self->self_chunks) {
        FR_TRY(job->transcribe(job, &speech, &heard, &size, error));
        return transcript_set_trimmed(text, heard, size, error);
    }
    for (int64_t left = speech.frames;; left -= self->step, speech.samples += self->step) {
        speech.frames = left < self->window ? left : self->window;
        FR_TRY(job->transcribe(job, &speech, &heard, &size, error));
        FR_TRY(transcript_merge(text, heard, size, error));
        if (left <= self->window) {
            return FR_OK;
        }
    }
}

/* Control tokens need not be special ones, which are all that the tokenizer keeps out. */
static fr_status check_controls(const cascade *self, const int32_t *ids, int32_t count,
                                fr_error *error) {
    for (int32_t i = 0; i < count; i++) {
        for (int32_t k = 0; k < self->control_count; k++) {
            if (ids[i] == self->controls[k]) {
                return FR_FAIL(error, FR_INVALID_ARGUMENT,
                               "the transcript cannot be written without the control token %d",
                               ids[i]);
            }
        }
    }
    return FR_OK;
}

/* Silence becomes one space. */
static fr_status append_text(const cascade *self, fr_rewrite *job, const transcript *text,
                             fr_error *error) {
    const int32_t *ids;
    int32_t count;
    FR_TRY(job->encode(job, text->size ? text->data : " ", text->size ? text->size : 1, &ids,
                       &count, error));
    FR_TRY(check_controls(self, ids, count, error));
    return job->append(job, ids, count, error);
}

static fr_status append_clip(const cascade *self, fr_rewrite *job, const fr_clip *clip,
                             fr_error *error) {
    fr_clip speech = {FR_SIZED(fr_clip), .rate = SPEECH_RATE, .channels = 1};
    float *samples = resample_to_mono(clip, SPEECH_RATE, &speech.frames);
    if (!samples) {
        return FR_FAIL_MEMORY(error);
    }
    speech.samples = samples;
    transcript text = {0};
    fr_status status = transcribe(self, job, speech, &text, error);
    if (status == FR_OK) {
        status = append_text(self, job, &text, error);
    }
    free(text.data);
    free(samples);
    return status;
}

static fr_status rewrite(const void *data, fr_rewrite *job, fr_error *error) {
    for (int32_t i = 0, clip = 0; i < job->token_count; i++) {
        FR_TRY(job->tokens[i] == job->marker ? append_clip(data, job, job->clips[clip++], error)
                                             : job->append(job, &job->tokens[i], 1, error));
    }
    return FR_OK;
}

static int64_t frames_in(double seconds) {
    return (int64_t)fmin(fmax(nearbyint(seconds * SPEECH_RATE), 1), 0x1p60);
}

static void read_windows(fr_graph *g, cascade *self) {
    double length = fr_config_real_or(g, "asr_chunk_length_s", 120);
    double overlap = fr_config_real_or(g, "asr_chunk_overlap_s", 5);
    if (!(overlap >= 0 && overlap < length)) {
        fr_refuse(g, FR_BAD_FILE,
                  "config.json: asr_chunk_overlap_s, %g, must be at least 0 and less than "
                  "asr_chunk_length_s, %g",
                  overlap, length);
    }
    self->self_chunks = fr_config_bool_or(g, "asr_self_chunks", false);
    self->window = frames_in(length);
    self->step = frames_in(length - overlap);
}

static void create(fr_graph *g, fr_prompt_rewriter *rewriter) {
    if (!fr_config_bool_or(g, "asr_enabled", false)) {
        return;
    }
    const char *list = "adapter_token_ids";
    int32_t controls = fr_config_has(g, list) ? fr_config_length(g, list) : 0;
    cascade *self = malloc(sizeof *self + (size_t)controls * sizeof(int32_t));
    if (!self) {
        fr_refuse(g, FR_OUT_OF_MEMORY, "out of host memory");
        return;
    }
    read_windows(g, self);
    self->control_count = controls;
    for (int32_t i = 0; i < controls; i++) {
        char key[32];
        (void)snprintf(key, sizeof key, "%s.%d", list, i);
        self->controls[i] = (int32_t)fr_config_integer(g, key, 0, INT32_MAX);
    }
    rewriter->max_clips = fr_config_size_or(g, "asr_max_audio_clips", 32);
    rewriter->marker = "<|audio|>";
    rewriter->settings_prefix = "asr_";
    rewriter->default_settings = "{\"asr_device\": \"cuda\", \"asr_model_id\": "
                                 "\"ibm-granite/granite-speech-5.0-470m-turboctc\"}";
    rewriter->rewrite = rewrite;
    rewriter->data = self;
    rewriter->release = free;
}

void audio_register(fr_registry *registry, const char *model_type) {
    static const fr_prompt_hook hook = {FR_SIZED(fr_prompt_hook), .create = create};
    fr_add_hook(registry, model_type, FR_PROMPT_HOOK, &hook, FR_REQUIRED);
}
