/* Drives one backend through frk_backend alone, so that the same tests serve every device.
 *
 * A test allocates buffers, fills their host copies, adds operations, prepares, and runs steps.
 * All memory that it does not fill holds NaN, guard regions included. */
#ifndef FERRULE_TESTS_KERNEL_RIG_H
#define FERRULE_TESTS_KERNEL_RIG_H

#include "backend.h"
#include "support/array.h"
#include "unit.h"

#include <ferrule/host/step.h>

enum { RIG_MAX_BUFFERS = 256, RIG_MAX_OPS = 64, RIG_MAX_GROUPS = 4, RIG_LAYERS = 2 };
enum { RIG_SPARE_STATES = 7 };

/* Tokens are below this. */
enum { RIG_VOCABULARY = 61 };

typedef struct rig_buffer {
    char *device;
    char *host; /* what the device holds before a step */
    size_t bytes;
    bool shared;
    /* Of a packed matrix: its values, and the device address of its first row. */
    float *decoded;
    const char *first_row;
} rig_buffer;

/* A sequence's part in a step. Its blocks and tokens depend on its id alone. */
typedef struct rig_chunk {
    int32_t id;
    int32_t start;
    int32_t count;
    int32_t outputs;
    const frk_delta *deltas;
    int32_t adapted_from; /* the first position that has them */
    bool shadowed;        /* they go to a shadow row for each output instead */
    /* After the first of these many tokens, the state is also kept in a spare block. After the last
     * it always goes to the sequence's own block. Rising, and then 0. */
    int32_t spare_snapshots[RIG_SPARE_STATES];
    bool
        replaces_early; /* the first snapshot takes the own block instead, and the last its spare */
} rig_chunk;

typedef struct rig_limits {
    int32_t rows;
    int32_t sequences;
    int32_t context;
} rig_limits;

typedef struct kernel_rig {
    const frk_backend *backend;
    frk_settings settings;
    frk_device *device;
    uint64_t random_state;
    bool misaligned;   /* what is allocated from now on is aligned only to its element */
    bool expects_nan;  /* where the reference gives it; otherwise NaN always fails */
    bool exact_inputs; /* a product's inputs fit both 8 bits and bfloat16 */
    bool replayed;     /* the latest step ran from a graph */
    char label[128];   /* for failure messages */
    rig_buffer buffers[RIG_MAX_BUFFERS];
    int32_t buffer_count;
    void *workspace;
    size_t workspace_bytes;
    frk_op ops[RIG_MAX_OPS];
    frk_cache_group groups[RIG_MAX_GROUPS];
    frk_program program;
    frk_step step; /* a test may set its slots and may_capture */
    int32_t *tokens;
    frk_row *rows[FRK_ROW_SET_COUNT];
    int32_t *table_starts;
    int32_t *blocks;
} kernel_rig;

/* Runs the tests for each instruction set or, if FERRULE_TEST_DEVICE is "cuda", for each of that
 * backend's modes. Returns the exit status. */
int rig_run_tests(const struct CMUnitTest *tests, size_t count);
/* The same, and on the CPU each instruction set computes in bfloat16 too. */
int rig_run_product_tests(const struct CMUnitTest *tests, size_t count);
int rig_set_up(void **state);
int rig_tear_down(void **state);
#define rig_test(test) cmocka_unit_test_setup_teardown(test, rig_set_up, rig_tear_down)

/* Drops every buffer and operation, and starts the random numbers again. */
kernel_rig *rig_start(void **state, rig_limits limits);
/* To be followed by rig_start. */
void rig_use_threads(void **state, int32_t threads);

void rig_label(kernel_rig *rig, const char *format, ...) __attribute__((format(printf, 2, 3)));

bool rig_promises_same_bits(const kernel_rig *rig);
/* For sizes that matter only to the GPU's own kernels for bfloat16, and are slow to check. */
static inline bool rig_has_newest_gpu_kernels(const kernel_rig *rig) {
    return !rig->backend->uses_host_memory && rig->settings.compute == FR_BFLOAT16 &&
           !rig->settings.portable_cuda;
}
/* bfloat16 if the backend takes such views where narrows_activations says, or else float32. */
fr_dtype rig_narrow_type(const kernel_rig *rig);

/* Uniform in [-1, 1). */
float rig_random(kernel_rig *rig);
void rig_fill(kernel_rig *rig, void *device, fr_dtype type, size_t count, float spread);
/* One head in the cache. Poison is NaN. */
void rig_fill_or_poison(kernel_rig *rig, void *entry, const frk_cache_group *group, bool poison);

void *rig_allocate(kernel_rig *rig, size_t bytes);
/* Zeroed, and not checked for stray writes. */
void *rig_allocate_shared(kernel_rig *rig, size_t bytes);
int32_t rig_buffer_index(const kernel_rig *rig, const void *device);
/* The host copy of a device address. */
void *rig_host(const kernel_rig *rig, const void *device);

/* Random, and scaled so that products stay near 1. A backend that converts plain matrices gets its
 * type. */
frk_matrix rig_matrix(kernel_rig *rig, int32_t rows, int32_t columns, frk_format type);
/* Rows of a packed format as they are stored, for rig_packed_matrix. */
uint8_t *rig_random_rows(kernel_rig *rig, int32_t rows, int32_t columns, frk_format format);
/* Puts the stored rows on the device in its layout, and frees them. */
frk_matrix rig_packed_matrix(kernel_rig *rig, uint8_t *stored, int32_t rows, int32_t columns,
                             frk_format format);
/* The host's copy of a row of a matrix, or of a run of its rows. A packed one comes as float32. */
const void *rig_plain_row(const kernel_rig *rig, const frk_matrix *matrix, int32_t row);
static inline fr_dtype rig_plain_type(frk_format format) {
    return frk_is_packed(format) ? FR_FLOAT32 : format;
}
/* Random within 0.5 of the centre. */
const float *rig_vector(kernel_rig *rig, int32_t count, float centre);
frk_norm rig_rms_norm(kernel_rig *rig, int32_t size);
frk_rope rig_rope(kernel_rig *rig, int32_t pairs, bool interleaved);
/* With gaps between the rows. */
frk_view rig_output(kernel_rig *rig, int32_t width, fr_dtype type);
/* Random in [-2, 2). */
frk_view rig_input(kernel_rig *rig, int32_t width, fr_dtype type);
/* The program's logits: dense, with rows for each slot. */
frk_view rig_logits(kernel_rig *rig, int32_t width);
/* The device address of a row of the latest step. */
char *rig_view_row(const kernel_rig *rig, const frk_view *view, frk_row_set set, int32_t row);

/* Adds a group of RIG_LAYERS layers, with scattered blocks for each sequence. Returns its index. */
int32_t rig_group(kernel_rig *rig, frk_cache_group geometry);
/* Adds a recurrent group, which must come before any other, and returns its one layer. */
frk_state_layer rig_state_layer(kernel_rig *rig, int32_t floats);
/* The device address of the layer's share of a sequence's source (0) or snapshot, in the latest
 * step. NULL for the source at position 0. */
float *rig_state(const kernel_rig *rig, frk_state_layer layer, int32_t sequence, int32_t snapshot);
/* The device address of a head, for a sequence of the latest step. */
char *rig_cache_entry(const kernel_rig *rig, frk_cache_layer cache, bool values, int32_t kv_head,
                      int32_t sequence, int32_t position);

void rig_add(kernel_rig *rig, frk_op op);
/* Prepares the program, and uploads. */
void rig_prepare(kernel_rig *rig);
/* Makes the device hold the host copies. */
void rig_upload(kernel_rig *rig);
void rig_plan_step(kernel_rig *rig, const rig_chunk *chunks, int32_t count);
/* Runs the planned step, and waits. */
void rig_forward(kernel_rig *rig);
/* Downloads the first rows of a dense float32 view. */
void rig_read(kernel_rig *rig, const frk_view *view, int32_t rows, float *values);

/* Never NULL. */
void *rig_zeroes(size_t count, size_t size) __attribute__((returns_nonnull));

#endif
