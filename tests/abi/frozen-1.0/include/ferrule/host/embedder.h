/* Text in, vectors out, for a model whose description has "embedding". It is a client of the step
 * API, and takes the engine's place: a model has one or the other. */
#ifndef FERRULE_HOST_EMBEDDER_H
#define FERRULE_HOST_EMBEDDER_H

#include <ferrule/base.h>
#include <ferrule/host/model.h>

typedef struct fr_embedder fr_embedder;

/* [owner of the model] Loads the model if need be, and gives it a cache if it needs one. Take no
 * steps on the model until the embedder is destroyed.
 * Errors: as fr_model_load and fr_model_allocate_cache; FR_UNSUPPORTED for a model that generates;
 * FR_WRONG_STATE if it has an embedder already. */
FR_API fr_status fr_embedder_create(fr_model *model, fr_embedder **embedder, fr_error *error);

typedef struct fr_embed_request {
    uint32_t struct_size;
    int32_t count;
    const char *texts;    /* end to end; they may hold NUL */
    const uint64_t *ends; /* for each, the offset of the byte after it */
    /* What goes before each text: this, or else the model's prompt of that name, or else its
     * default one, if it has any. */
    const char *prompt;
    const char *prompt_name;
    /* Keeps this many of the first elements, and makes them unit length again if the model
     * normalises. 0 keeps all. */
    int32_t dimensions;
    int32_t reserved; /* zero */

    /* The results, with an entry for each text. */
    float *vectors;        /* zeroes for a text that has no tokens at all */
    int32_t *token_counts; /* may be NULL */
    uint8_t *truncated;    /* may be NULL; 1 for a text that was cut to the model's context */
} fr_embed_request;

/* [owner] Returns when all are done. Up to "threads" threads tokenise the later texts while the
 * device runs the earlier ones. A failure leaves the results undefined.
 * Errors: as fr_model_tokenizer and fr_step_forward; FR_INVALID_ARGUMENT for a text that is not
 * UTF-8, an unknown prompt name or too many dimensions; FR_UNSUPPORTED for a refused token;
 * FR_NUMERIC_ERROR for a vector that holds a NaN. */
FR_API fr_status fr_embedder_run(fr_embedder *embedder, const fr_embed_request *request,
                                 fr_error *error);

/* [owner] Call it before closing the model. Cannot fail. */
FR_API void fr_embedder_destroy(fr_embedder *embedder);

#endif
