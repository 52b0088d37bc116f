/* Finding plugins, and bringing a model up in stages:
 *
 *   fr_runtime_create -> fr_model_open -> fr_model_load -> fr_model_allocate_cache -> steps
 *
 * fr_engine_create performs the stages after fr_model_open for hosts without a scheduler.
 * docs/options.md lists the keys of every map. */
#ifndef FERRULE_HOST_MODEL_H
#define FERRULE_HOST_MODEL_H

#include <ferrule/base.h>
#include <ferrule/host/buffer.h>

typedef struct fr_runtime fr_runtime;
typedef struct fr_model fr_model;

/* [any] The library's FR_ABI_VERSION. Cannot fail. */
FR_API uint32_t fr_abi_version(void);

/* [any] Loads plugins: those in the "plugins" option, then FERRULE_PLUGIN_PATH, then those beside
 * the library. The first to register a name keeps it. Starts no thread and touches no device.
 * Pass FR_ABI_VERSION as abi_version; options may be NULL.
 * Errors: FR_UNSUPPORTED if the caller or a named plugin needs a newer ABI or an unknown required
 * capability; FR_NOT_FOUND or FR_PLUGIN_ERROR if a named file is missing or is no plugin. A bad
 * file that was only found in a folder is skipped and listed in the description. */
FR_API fr_status fr_runtime_create(uint32_t abi_version, const fr_buffer *options,
                                   fr_runtime **runtime, fr_error *error);

/* [any] The version, installed folders, plugins, layers and capabilities, as a map. */
FR_API fr_status fr_runtime_describe(const fr_runtime *runtime, fr_buffer *description,
                                     fr_error *error);

/* [owner] Gives up the caller's reference. Models that are still open keep their own. */
FR_API void fr_runtime_destroy(fr_runtime *runtime);

/* [any] The text of a file that a GGUF file stands for, for a host that reads such files itself:
 * "config.json", "generation_config.json", "tokenizer.json" or "tokenizer_config.json", which has
 * the chat template. Errors: as fr_model_open and fr_model_tokenizer; FR_INVALID_ARGUMENT for
 * another name. */
FR_API fr_status fr_runtime_read_gguf(const fr_runtime *runtime, const char *path, const char *name,
                                      fr_buffer *json, fr_error *error);

/* [any] The path is a folder, a GGUF file or the first of its parts. Reads the config, has the
 * plugin describe the model, and checks the names and shapes of the weights if there are any. Reads
 * no weight data, starts no thread and touches no device. options may be NULL. Errors:
 * FR_NOT_FOUND, FR_BAD_FILE, FR_UNSUPPORTED (an unknown architecture, or an option or override that
 * cannot be honoured), FR_PLUGIN_ERROR. */
FR_API fr_status fr_model_open(fr_runtime *runtime, const char *path, const fr_buffer *options,
                               fr_model **model, fr_error *error);

/* [any, but not while the model is loading, allocating its cache or changing its weights] What the
 * model is and needs, as a map: vocabulary, context, limits, cache groups, overrides, values,
 * warnings and, once loaded, its device. */
FR_API fr_status fr_model_describe(const fr_model *model, fr_buffer *description, fr_error *error);

/* [any] Checks a prompt's ids, so that a scheduler can refuse one request before it shares a step.
 * Errors: FR_INVALID_ARGUMENT for one out of range; FR_UNSUPPORTED for one of "refused_tokens". */
FR_API fr_status fr_model_check_prompt(const fr_model *model, const int32_t *tokens, int32_t count,
                                       fr_error *error);

/* [owner] Opens the device and loads the weights. Does nothing if the model is loaded. From here
 * on the model belongs to this process: in a forked child, calls that use the device return
 * FR_WRONG_STATE. The CPU reads the weights from their mapped files until they are reloaded
 * or the model closes, so replace such a file by renaming another over it, never by writing into
 * it. Errors: FR_NOT_FOUND (no weights), FR_DEVICE_ERROR, FR_UNSUPPORTED (a layer or shape that the
 * device cannot run). */
FR_API fr_status fr_model_load(fr_model *model, fr_error *error);

/* [owner] How many bytes of cache fit beside the weights and scratch, under "memory_fraction".
 * Errors: FR_WRONG_STATE before fr_model_load; FR_OUT_OF_MEMORY if the fraction is not free. */
FR_API fr_status fr_model_cache_budget(fr_model *model, uint64_t *bytes, fr_error *error);

/* Where the cache groups live. An arena is a run of equal pages, as large as the largest block of
 * any group in it; a block id is a page number. Block 0 of each arena is the null block, which is
 * never read or written. */
typedef struct fr_cache_layout {
    uint32_t struct_size;
    int32_t arena_count;
    const int32_t *block_counts; /* for each arena, the null block included */
    const int32_t *arenas;       /* for each group; NULL puts all in arena 0 */
    const int32_t *block_sizes;  /* for each group, in tokens, but a recurrent one's is unused; NULL
                                    takes the described ones */
} fr_cache_layout;

/* [owner] Allocates the cache, after which steps can run. A later call replaces the cache and
 * loses its content, also if it fails for lack of memory.
 * Errors: FR_WRONG_STATE before fr_model_load or while a step is held; FR_UNSUPPORTED for a block
 * size that contradicts the plugin's override; FR_DEVICE_ERROR. */
FR_API fr_status fr_model_allocate_cache(fr_model *model, const fr_cache_layout *layout,
                                         fr_error *error);

/* [owner] Does ahead of time what the first steps would otherwise do on demand, such as capturing
 * CUDA graphs. Optional; leaves the cache as it is.
 * Errors: FR_WRONG_STATE without a cache or while a step is held; FR_DEVICE_ERROR. */
FR_API fr_status fr_model_warm_up(fr_model *model, fr_error *error);

/* [owner] Measures how fast the model's device, with the model's threads, reads its memory. Takes
 * about a second and up to 1 GiB. Errors: FR_WRONG_STATE before fr_model_load; FR_DEVICE_ERROR. */
FR_API fr_status fr_model_measure_bandwidth(fr_model *model, double *bytes_per_second,
                                            fr_error *error);

/* [any] Counts of steps, rows and graph launches so far, as a map. */
FR_API fr_status fr_model_statistics(const fr_model *model, fr_buffer *statistics, fr_error *error);

/* [owner] Waits for the device, joins the model's threads and returns its memory. Its steps and
 * tokenizer go with it; destroy its engine or embedder first. */
FR_API void fr_model_close(fr_model *model);

#endif
