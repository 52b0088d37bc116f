/* Adapters. A checkpoint can have some built in, which control tokens switch on as they come.
 * Others are loaded from folders, onto any model, and a sequence names one. The description lists
 * both. */
#ifndef FERRULE_HOST_ADAPTER_H
#define FERRULE_HOST_ADAPTER_H

#include <ferrule/base.h>
#include <ferrule/host/model.h>

/* [owner] Loads a folder, such as one of PEFT's, in the place of any adapter that was loaded under
 * this name. Its files are not needed afterwards. On a model that is not loaded yet, it is checked
 * now and read by fr_model_load.
 * Errors: FR_NOT_FOUND, FR_BAD_FILE, FR_UNSUPPORTED (an option or tensor that cannot be honoured),
 * FR_INVALID_ARGUMENT for the name of a built-in adapter, FR_DEVICE_ERROR. */
FR_API fr_status fr_model_load_adapter(fr_model *model, const char *name, const char *folder,
                                       fr_error *error);

/* [owner] Waits for the device, and gives back the adapter's memory.
 * Errors: FR_NOT_FOUND; FR_INVALID_ARGUMENT for a built-in adapter. */
FR_API fr_status fr_model_unload_adapter(fr_model *model, const char *name, fr_error *error);

/* How one sequence uses an adapter. */
typedef struct fr_adapter_choice {
    uint32_t struct_size;
    int32_t adapter; /* an id that no other adapter of this model has had, or will have */
    int32_t start;   /* the first position that it applies to */
    int32_t reserved;
    /* Follows from the adapter's content, not its name. What is cached from `start` on can be
     * shared only where this and `start` agree. Both words are 0 if the adapter changes nothing
     * cached. */
    uint64_t cache_key[2];
} fr_adapter_choice;

#define FR_FIND_START (-1)

/* [any] Finds an adapter, and where it starts in this prompt. With FR_FIND_START that is its last
 * invocation, or 0 if it has none; a built-in adapter needs a position instead. The caller sets the
 * choice's struct_size.
 * Errors: FR_NOT_FOUND, listing the names; FR_INVALID_ARGUMENT for a prompt that lacks the
 * invocation, or that switches to an adapter by itself. */
FR_API fr_status fr_model_choose_adapter(fr_model *model, const char *name, const int32_t *prompt,
                                         int32_t count, int32_t start, fr_adapter_choice *choice,
                                         fr_error *error);

/* [any] For a model whose description says "routes". Moves a carry, which is 0 at the start of a
 * sequence, past these tokens: a pure function. keys may be NULL, or gets for each token the id
 * that stands for it in a prefix cache. For any other model the carry stays, and the keys are the
 * tokens. Errors: FR_INVALID_ARGUMENT for a token out of range; FR_PLUGIN_ERROR. */
FR_API fr_status fr_model_route_tokens(const fr_model *model, uint64_t *carry,
                                       const int32_t *tokens, int32_t count, int32_t *keys,
                                       fr_error *error);

#endif
