/* The options of fr_model_open. docs/options.md describes them. */
#include "step/model.h"
#include "support/options.h"

#include <ferrule/kit/error.h>
#include <stdlib.h>

enum { MAX_THREADS = 1024, MAX_STEP_ROWS = 1 << 17, MAX_ORDINAL = 1023 };

static void read_device(options_reader *reader, model_settings *settings) {
    const char *name = options_string(reader, "device", "auto");
    if (strcmp(name, "auto") == 0) {
        return;
    }
    settings->device = strcmp(name, "cpu") == 0 ? DEVICE_CPU : DEVICE_CUDA;
    if (settings->device == DEVICE_CPU || strcmp(name, "cuda") == 0) {
        return;
    }
    const char *number = strncmp(name, "cuda:", strlen("cuda:")) == 0 ? name + strlen("cuda:") : "";
    unsigned long ordinal = strtoul(number, NULL, 10);
    if (!*number || number[strspn(number, "0123456789")] || ordinal > MAX_ORDINAL) {
        options_reject(reader, "device", "auto, cpu, cuda or cuda:N");
    }
    settings->backend.ordinal = (int32_t)ordinal;
}

fr_status settings_read(const fr_buffer *options, model_settings *settings, fr_error *error) {
    static const char *const dtype_names[] = {"auto", "float32", "bfloat16", NULL};
    static const fr_dtype dtypes[] = {FR_DTYPE_DEFAULT, FR_FLOAT32, FR_BFLOAT16};
    static const char *const format_names[] = {"none", "fp8", "q8_0", "q4_0", NULL};
    static const frk_format formats[] = {0, FRK_FP8_ROW, FRK_Q8_0, FRK_Q4_0};
    static const char *const instruction_sets[] = {"auto",        "portable",    "avx2", "avx512",
                                                   "avx512_vnni", "avx512_bf16", "amx",  NULL};
    static const char *const cuda_sets[] = {"auto", "portable", NULL};
    static const char *const tasks[] = {"auto", "generate", "embed", NULL};
    options_reader r;
    options_start(&r, options, error);
    read_device(&r, settings);
    settings->task = (task_choice)options_choice(&r, "task", tasks);
    settings->named_dtype = dtypes[options_choice(&r, "dtype", dtype_names)];
    settings->quantize = formats[options_choice(&r, "quantize", format_names)];
    settings->backend.exact = options_bool(&r, "exact", false);
    settings->backend.threads = options_integer(&r, "threads", 1, MAX_THREADS, 0);
    settings->backend.cpu_isa = instruction_sets[options_choice(&r, "cpu_isa", instruction_sets)];
    settings->backend.portable_cuda = options_choice(&r, "cuda_isa", cuda_sets) == 1;
    settings->dummy_weights = options_bool(&r, "dummy_weights", false);
    settings->memory_fraction = options_fraction(&r, "memory_fraction", 0);
    settings->max_context = options_integer(&r, "max_context", 1, MAX_CONTEXT, 0);
    settings->max_batch_tokens = options_integer(&r, "max_batch_tokens", 1, MAX_STEP_ROWS, 0);
    settings->max_sequences = options_integer(&r, "max_sequences", 1, MAX_STEP_ROWS, 0);
    settings->max_outputs = options_integer(&r, "max_outputs", 1, MAX_STEP_ROWS, 0);
    settings->state_group_layers = options_integer(&r, "state_group_layers", 1, INT32_MAX, 0);
    settings->graphs = options_bool(&r, "graphs", true);
    settings->fuse = options_bool(&r, "fuse", true);
    settings->poison_cache = options_bool(&r, "poison_cache", false);
    settings->taps = json_object_get(options_list(&r, "taps"));
    settings->draft_tokens = options_integer(&r, "draft_tokens", 1, FR_MAX_DRAFTS, 0);
    settings->draft_adapts = options_bool(&r, "draft_adapts", !settings->draft_tokens);
    settings->draft_config = json_object_get(options_map(&r, "draft_config"));
    const char *draft = options_string(&r, "draft", NULL);
    settings->draft = draft ? strdup(draft) : NULL;
    bool lacks_memory = draft && !settings->draft;
    FR_TRY(options_finish(&r));
    return lacks_memory ? FR_FAIL_MEMORY(error) : FR_OK;
}

void settings_release(model_settings *settings) {
    json_object_put(settings->taps);
    json_object_put(settings->draft_config);
    free(settings->draft);
}
