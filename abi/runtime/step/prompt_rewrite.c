/* fr_model_rewrite_prompt: checking the host's prompt, and serving the plugin that rewrites it. */
#include "step/prompt.h"
#include "support/boundary.h"
#include "text/plain.h"
#include "text/utf8.h"

#include <ferrule/host/prompt.h>
#include <math.h>
#include <stdlib.h>

/* Far beyond any memory, and small enough that no count of samples or bytes overflows. */
#define MAX_CLIP_SAMPLES (INT64_C(1) << 40)

typedef struct rewriting {
    fr_rewrite handle;
    fr_model *model;
    fr_prompt prompt;
    fr_clip *clips;
    const fr_clip **clip_pointers;
    fr_buffer text_ids;
    ARRAY(int32_t) result;
} rewriting;

static fr_status transcribe(fr_rewrite *handle, const fr_clip *speech, const char **text,
                            uint64_t *size, fr_error *error) {
    const fr_prompt *prompt = &((rewriting *)handle)->prompt;
    if (!prompt->recogniser) {
        return FR_FAIL(error, FR_INVALID_ARGUMENT, "the prompt has audio, but no recogniser");
    }
    fr_error cause = {0, "it gave no reason"};
    *text = NULL;
    *size = 0;
    fr_status status = prompt->recogniser(prompt->recogniser_data, speech, text, size, &cause);
    if (status != FR_OK) {
        return FR_FAIL(error, status, "the recogniser failed: %.2000s", cause.message);
    }
    if (!*text) {
        return FR_FAIL(error, FR_INVALID_ARGUMENT, "the recogniser returned without a transcript");
    }
    size_t valid = utf8_valid_size((span){*text, *size});
    if (valid < *size) {
        return FR_FAIL(error, FR_INVALID_ARGUMENT, "the transcript is not UTF-8 at byte %zu",
                       valid);
    }
    return FR_OK;
}

static fr_status encode(fr_rewrite *handle, const char *text, uint64_t size, const int32_t **ids,
                        int32_t *count, fr_error *error) {
    rewriting *job = (rewriting *)handle;
    const fr_tokenizer *tokenizer;
    FR_TRY(fr_model_tokenizer(job->model, &tokenizer, error));
    fr_buffer_free(&job->text_ids);
    FR_TRY(tokenizer_encode_plain(tokenizer, text, size, &job->text_ids, error));
    if (job->text_ids.size / sizeof **ids > INT32_MAX) {
        return FR_FAIL(error, FR_INVALID_ARGUMENT, "the transcript is too long");
    }
    *ids = job->text_ids.data;
    *count = (int32_t)(job->text_ids.size / sizeof **ids);
    return FR_OK;
}

static fr_status append(fr_rewrite *handle, const int32_t *ids, int32_t count, fr_error *error) {
    rewriting *job = (rewriting *)handle;
    if (count < 0 || (count && !ids) || job->result.count + (size_t)count > INT32_MAX) {
        return FR_FAIL(error, FR_PLUGIN_ERROR, "%d ids cannot be added to the prompt", count);
    }
    return ARRAY_APPEND(&job->result, ids, (size_t)count) ? FR_OK : FR_FAIL_MEMORY(error);
}

static fr_status check_counts(const model_rewriter *rewriter, const fr_prompt *prompt,
                              fr_error *error) {
    int32_t clips = prompt->clip_count;
    if (prompt->token_count < 0 || (prompt->token_count && !prompt->tokens) || clips < 0 ||
        (clips && !prompt->clips)) {
        return FR_FAIL(error, FR_INVALID_ARGUMENT,
                       "an fr_prompt has a negative count, or a count without its array");
    }
    if (!rewriter->plugin.rewrite) {
        const char *reason = rewriter->warning ? rewriter->warning : "this model takes no audio";
        return clips ? FR_FAIL(error, FR_UNSUPPORTED, "%s", reason) : FR_OK;
    }
    int32_t markers = 0;
    for (int32_t i = 0; i < prompt->token_count; i++) {
        markers += prompt->tokens[i] == rewriter->marker;
    }
    if (markers != clips) {
        return FR_FAIL(error, FR_INVALID_ARGUMENT,
                       "the prompt needs one %s for each audio clip, and has %d for %d",
                       rewriter->plugin.marker, markers, clips);
    }
    if (clips > rewriter->plugin.max_clips) {
        return FR_FAIL(error, FR_INVALID_ARGUMENT,
                       "the prompt has %d audio clips, and the model takes at most %d", clips,
                       rewriter->plugin.max_clips);
    }
    return FR_OK;
}

static fr_status check_clip(const fr_clip *clip, int32_t index, fr_error *error) {
    if (!clip->samples || clip->frames < 1 || clip->channels < 1) {
        return FR_FAIL(error, FR_INVALID_ARGUMENT, "audio clip %d has no samples", index);
    }
    if (clip->frames > MAX_CLIP_SAMPLES / clip->channels) {
        return FR_FAIL(error, FR_INVALID_ARGUMENT, "audio clip %d is too long", index);
    }
    if (clip->rate < FR_MIN_CLIP_RATE) {
        return FR_FAIL(error, FR_INVALID_ARGUMENT,
                       "audio clip %d has a rate of %d Hz, and needs at least %d", index,
                       clip->rate, FR_MIN_CLIP_RATE);
    }
    for (int64_t i = 0; i < clip->frames * clip->channels; i++) {
        if (!isfinite(clip->samples[i])) {
            return FR_FAIL(error, FR_INVALID_ARGUMENT,
                           "audio clip %d has a sample that is not finite, in frame %lld", index,
                           (long long)(i / clip->channels));
        }
    }
    return FR_OK;
}

static fr_status import_clips(rewriting *job, fr_error *error) {
    int32_t count = job->prompt.clip_count;
    job->clips = calloc((size_t)count, sizeof(fr_clip));
    job->clip_pointers = calloc((size_t)count, sizeof(fr_clip *));
    if (!job->clips || !job->clip_pointers) {
        return FR_FAIL_MEMORY(error);
    }
    for (int32_t i = 0; i < count; i++) {
        fr_clip *clip = &job->clips[i];
        FR_TRY(import_struct(clip, sizeof *clip, job->prompt.clips[i], "fr_clip", error));
        FR_TRY(check_clip(clip, i, error));
        job->clip_pointers[i] = clip;
    }
    return FR_OK;
}

static fr_status run_plugin(rewriting *job, fr_error *error) {
    const model_rewriter *rewriter = rewriter_of(job->model);
    job->handle = (fr_rewrite){FR_SIZED(fr_rewrite),
                               .marker = rewriter->marker,
                               .tokens = job->prompt.tokens,
                               .clips = job->clip_pointers,
                               .token_count = job->prompt.token_count,
                               .clip_count = job->prompt.clip_count,
                               .transcribe = transcribe,
                               .encode = encode,
                               .append = append};
    fr_error cause = {0, "the plugin could not rewrite the prompt"};
    fr_status status = rewriter->plugin.rewrite(rewriter->plugin.data, &job->handle, &cause);
    return status == FR_OK ? FR_OK : FR_FAIL(error, status, "%s", cause.message);
}

static fr_status rewrite(rewriting *job, fr_buffer *tokens, fr_error *error) {
    FR_TRY(check_counts(rewriter_of(job->model), &job->prompt, error));
    if (job->prompt.clip_count == 0) {
        FR_TRY(append(&job->handle, job->prompt.tokens, job->prompt.token_count, error));
    } else {
        FR_TRY(import_clips(job, error));
        FR_TRY(run_plugin(job, error));
    }
    return export_bytes(job->result.items, job->result.count * sizeof(int32_t), tokens, error);
}

fr_status fr_model_rewrite_prompt(fr_model *model, const fr_prompt *prompt, fr_buffer *tokens,
                                  fr_error *error) {
    REQUIRE_ARGUMENT(model, error);
    REQUIRE_ARGUMENT(tokens, error);
    rewriting job = {.model = model};
    FR_TRY(import_struct(&job.prompt, sizeof job.prompt, prompt, "fr_prompt", error));
    fr_status status = rewrite(&job, tokens, error);
    free(job.clips);
    free(job.clip_pointers);
    fr_buffer_free(&job.text_ids);
    free(job.result.items);
    return status;
}
