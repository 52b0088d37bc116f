/* Giving a loaded model's memory back, taking it again, and changing its weights. No address on a
 * GPU changes, so captured graphs stay valid.
 *
 * A model runs only while all of it is awake and no weight is missing. Otherwise a step, an
 * embedder's run or a submission returns FR_WRONG_STATE, and says what it lacks. A host of the step
 * API forgets its cached prefixes after a sleep, a reload or an update. */
#ifndef FERRULE_HOST_LIFECYCLE_H
#define FERRULE_HOST_LIFECYCLE_H

#include <ferrule/base.h>
#include <ferrule/host/engine.h>
#include <ferrule/host/model.h>

/* [owner] Returns once the memory has gone back. Both levels discard the cache and the scratch.
 * Level 1 keeps the weights in host memory. Level 2 discards them, so that each is missing until it
 * is reloaded or updated; it keeps only constants and loaded adapters. The model may be asleep.
 * Errors: FR_WRONG_STATE before fr_model_load or while a step is held; FR_DEVICE_ERROR. */
FR_API fr_status fr_model_sleep(fr_model *model, int32_t level, fr_error *error);

enum {
    FR_WAKE_WEIGHTS = 1 << 0,
    FR_WAKE_CACHE = 1 << 1, /* and the scratch */
    FR_WAKE_ALL = FR_WAKE_WEIGHTS | FR_WAKE_CACHE,
};

/* [owner] Wakes those of the tags that are asleep. If it fails they all stay so, and it can be
 * called again. Errors: FR_WRONG_STATE before fr_model_load; FR_DEVICE_ERROR. */
FR_API fr_status fr_model_wake(fr_model *model, uint32_t tags, fr_error *error);

/* A weight, as a checkpoint or a live model has it. */
typedef struct fr_tensor {
    uint32_t struct_size;
    int32_t rank;
    const char *name;
    /* As safetensors spells it, such as "BF16", "F8_E4M3" or "I64". Or as GGUF does, such as
     * "Q4_K", for dense rows of its blocks; the shape still counts weights. */
    const char *type;
    const void *data;
    const int64_t *shape;
    /* In elements, and not negative; that of a dimension of size 1 is not read. NULL is row-major.
     */
    const int64_t *strides;
    int32_t on_device; /* data is in CUDA memory, which only a model on that GPU takes */
    int32_t reserved;  /* zero */
    void *stream;      /* then the one that writes it, which is awaited; NULL is CUDA's default */
} fr_tensor;

/* [owner] Replaces any of the weights, in any order, and rebuilds what is derived from them. Every
 * tensor is checked before the first is written, and none is read after the call. One that the
 * plugin ignores is passed over. If the device fails or memory runs out during the writing, what
 * was being written is missing.
 * Errors: FR_NOT_FOUND for an unknown name; FR_INVALID_ARGUMENT for a wrong shape or type;
 * FR_WRONG_STATE before fr_model_load, while the weights are asleep or while a step is held;
 * FR_DEVICE_ERROR. */
FR_API fr_status fr_model_update_weights(fr_model *model, const fr_tensor *const *tensors,
                                         int32_t count, fr_error *error);

/* [owner] Replaces every weight from a GGUF file or a folder that is laid out as the model's own,
 * or with NULL from the model's own. A drafter's come from its own folder again. No config is read,
 * and the files are not needed afterwards. Unused tensors become a warning in the description.
 * Errors: as fr_model_update_weights, but FR_BAD_FILE for a wrong or missing tensor, and
 * FR_NOT_FOUND for a folder without weights. */
FR_API fr_status fr_model_reload(fr_model *model, const char *path, fr_error *error);

/* What becomes of an engine's unfinished requests. */
enum {
    FR_WAIT_FOR_REQUESTS = 0,
    FR_ABORT_REQUESTS = 1, /* they end with FR_FINISH_CANCELLED, unless the call is refused */
};

/* [any] The same calls, for a model that has an engine. All but waking first bring the unfinished
 * requests to their end, and forget every cached prefix and state. Submissions wait meanwhile. */
FR_API fr_status fr_engine_sleep(fr_engine *engine, int32_t level, int32_t unfinished,
                                 fr_error *error);
FR_API fr_status fr_engine_wake(fr_engine *engine, uint32_t tags, fr_error *error);
FR_API fr_status fr_engine_update_weights(fr_engine *engine, const fr_tensor *const *tensors,
                                          int32_t count, int32_t unfinished, fr_error *error);
FR_API fr_status fr_engine_reload(fr_engine *engine, const char *path, int32_t unfinished,
                                  fr_error *error);

#endif
