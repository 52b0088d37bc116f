/* A layer of the plugin's own, for what the built-in ones cannot express.
 *
 * Its function for each device is an ordinary host C function that returns int32_t, 0 for success,
 * and whose parameters the signature lists. Any other result fails the step with FR_PLUGIN_ERROR.
 * Values are dense float32 [rows, width] in the device's memory, and a weight is its float32
 * elements. The output overlaps no input. All pointers live for the work of that one call. A
 * padding row's inputs may hold anything, and its output is not used.
 *
 * A row's output must depend on that row alone: rows come from many sequences, and those that
 * nothing needs are left out. Only a layer with state, see fr_run, may look at earlier tokens.
 *
 * The CUDA function only enqueues on the stream. Under graphs it runs once, at capture, so anything
 * that varies by step must reach it through the device pointers. A kernel that starts early, by
 * programmatic dependent launch, may read the weights, positions, runs, targets and source states
 * before it waits, and nothing else; the last one must wait. */
#ifndef FERRULE_PLUGIN_LAYER_H
#define FERRULE_PLUGIN_LAYER_H

#include <ferrule/base.h>

#define FR_MAX_LAYER_INPUTS 8
#define FR_MAX_LAYER_SETTINGS 8
#define FR_MAX_LAYER_PARAMETERS 32

/* The parameters that a signature can list, each with its C type. */
#define FR_ARG_OUTPUT 0x001       /* float * */
#define FR_ARG_OUTPUT_WIDTH 0x002 /* int32_t */
#define FR_ARG_ROWS 0x003         /* int32_t, padding included */
#define FR_ARG_POSITIONS 0x004    /* const int32_t *, one for each row; -1 marks padding */
#define FR_ARG_SCRATCH 0x005      /* void *, of unknown content, aligned to 64 bytes */
#define FR_ARG_STREAM 0x006       /* void *: the cudaStream_t, or NULL on the CPU */
#define FR_ARG_TASK 0x007         /* int32_t, below fr_layer_shape.cpu_tasks; 0 on CUDA */
#define FR_ARG_RUNS 0x008         /* const fr_run * */
#define FR_ARG_RUN_COUNT 0x009    /* int32_t, padding included */
#define FR_ARG_TARGETS 0x00A      /* float *const *, one for each row */
#define FR_ARG_STATE_OFFSET 0x00B /* int32_t, in floats */
#define FR_ARG_INPUT(index) (0x100 + (index))       /* const float *, a vector for each row */
#define FR_ARG_WEIGHT(index) (0x500 + (index))      /* const float *, an input that is a weight */
#define FR_ARG_INPUT_WIDTH(index) (0x200 + (index)) /* int32_t */
#define FR_ARG_INTEGER(index) (0x300 + (index))     /* int32_t, from fr_call.integers */
#define FR_ARG_REAL(index) (0x400 + (index))        /* float, from fr_call.reals */

/* One sequence's rows in a step, at consecutive positions, for a layer with state. Never grows.
 *
 * Such a layer gets every row. Its state before the run is at source + offset, or is all zero if
 * the source is NULL. After each row whose target is not NULL, it writes its whole state as it then
 * stands to target + offset. It keeps nothing elsewhere; in return it gets chunked prefill, prefix
 * caching, preemption and rollback. One of a run's targets may be its own source, so read each
 * element before it is overwritten. No target is anything else's source or target.
 *
 * The runs are in the order of their rows, with any padding last. They and the targets are in the
 * device's memory, and a state is aligned to 64 bytes. Its layout is the layer's own affair. */
typedef struct fr_run {
    int32_t first_row;
    int32_t row_count; /* 0 for padding */
    const float *source;
} fr_run;

/* The batches that may replay a captured CUDA graph, from most to fewest. */
typedef int32_t fr_graph_capture;
enum {
    FR_CAPTURE_DEFAULT = 0,
    FR_CAPTURE_ALWAYS = 1,
    FR_CAPTURE_UNIFORM_DECODE = 2, /* only those in which each sequence has one new token */
    FR_CAPTURE_NEVER = 3,
};

/* The runtime fills the first part, and the shape rule the rest. Lives for the call. */
typedef struct fr_layer_shape {
    uint32_t struct_size;
    int32_t input_count;
    const int32_t *input_widths;
    const int32_t *input_rows; /* of a matrix; otherwise 0 */
    const int32_t *integers;   /* FR_MAX_LAYER_SETTINGS of each */
    const float *reals;
    int32_t output_width;
    int32_t scratch_bytes_per_row;
    int32_t state_floats; /* for each sequence */
    /* The CPU function is called this many times, each with its own FR_ARG_TASK, on any of the
     * model's threads and in any order. The calls share the scratch. 0 is 1. */
    int32_t cpu_tasks;
} fr_layer_shape;

typedef void (*fr_layer_function)(void);

typedef struct fr_layer {
    uint32_t struct_size;
    uint32_t reserved; /* zero */
    const char *name;  /* shared among all plugins, so give it a prefix: "acme.mixer" */
    /* [build] Returns NULL, or a static text that says why the layer cannot take these inputs. */
    const char *(*shape)(fr_layer_shape *shape);
    const int32_t *signature;
    int32_t signature_length;
    fr_graph_capture graph_capture; /* the default is never */
    /* [step] Either may be NULL; a model that uses the layer is then refused on that device. */
    fr_layer_function cpu;
    fr_layer_function cuda;
} fr_layer;

#endif
