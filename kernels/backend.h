/* The one interface between the runtime and a device. It is internal: the runtime loads only a
 * backend from its own build. The runtime has validated everything that it passes, and calls a
 * device from one thread at a time. */
#ifndef FERRULE_KERNELS_BACKEND_H
#define FERRULE_KERNELS_BACKEND_H

#include "ops.h"

#include <ferrule/host/step.h>

/* A step lives in one of this many slots, which own its logits and its sampling arrays. As many
 * again follow them for the drafter's steps, so a slot also says which pass runs. */
#define FRK_SLOTS 2
#define FRK_ALL_SLOTS (2 * FRK_SLOTS)

#define FRK_MAX_HEAD_SIZE 512
#define FRK_MAX_ROTARY_SIZE 64 /* by which a latent group's head may be larger */
#define FRK_MAX_EXPANDED_SIZE 256
#define FRK_MAX_HEADS_PER_TASK 8
#define FRK_MAX_LATENT_HEADS_PER_TASK 16
#define FRK_SPLIT_MULTIPLE 16

/* Attention layers of one geometry, or recurrent layers, which share block ids. */
typedef struct frk_cache_group {
    char *pages; /* block 0 */
    size_t page_bytes;
    int32_t block_size; /* any positive number */
    fr_dtype type;
    int32_t heads;
    int32_t kv_heads;
    int32_t head_size;
    int32_t window; /* a query sees this many positions, its own included; 0 is all */
    /* The schedule. Keys are cut at the multiples of split_tokens, a multiple of
     * FRK_SPLIT_MULTIPLE, and the pieces' results are merged in order. One task serves
     * heads_per_task query heads of one key head; it divides heads / kv_heads. */
    int32_t split_tokens;
    int32_t heads_per_task;
    bool split_is_fixed; /* otherwise a backend that promises no equal bits may cut less often */
    /* Not 0 in a latent group. That has one key head, and keeps no values: they are the first
     * latent_size elements of the keys. */
    int32_t latent_size;
    int32_t state_floats; /* not 0 in a recurrent group, which has only pages besides */
} frk_cache_group;

FRK_INLINE int32_t frk_vectors_per_head(const frk_cache_group *group) {
    return group->latent_size ? 1 : 2;
}

/* A page is [layer][keys, values][kv head][token in block][head_size]. Returns the offset in it,
 * in bytes, of one head's first token. */
FRK_INLINE size_t frk_head_offset(const frk_cache_group *group, int32_t layer, bool values,
                                  int32_t kv_head) {
    size_t head = ((size_t)layer * (size_t)frk_vectors_per_head(group) + (values ? 1 : 0)) *
                      (size_t)group->kv_heads +
                  (size_t)kv_head;
    return head * (size_t)group->block_size * (size_t)group->head_size * frk_type_size(group->type);
}

FRK_INLINE int32_t frk_first_visible(int32_t window, int32_t position) {
    return window > 0 && position >= window ? position - window + 1 : 0;
}

/* Where a view's data lies for the step in this slot. */
FRK_INLINE char *frk_view_data(const frk_view *view, int32_t slot) {
    return view->data + (size_t)(slot % FRK_SLOTS) * view->slot_stride;
}

/* The expert that an id in a routing names, or -1. */
FRK_INLINE int32_t frk_expert_named(float id, int32_t count) {
    return id >= 0.0F && id < (float)count && id == floorf(id) ? (int32_t)id : -1;
}

FRK_INLINE frk_matrix frk_expert_matrix(const frk_stack *stack, int32_t expert) {
    frk_matrix matrix = stack->first;
    matrix.data = (const char *)matrix.data + (size_t)expert * stack->stride;
    return matrix;
}

/* Orders experts for routing: higher is better, no two are equal, and none is 0. The id is the
 * complement of the low half. */
FRK_INLINE uint64_t frk_expert_rank(float score, int32_t expert) {
    uint32_t bits = score == 0.0F ? 0 : frk_float_bits(score);
    uint32_t ordered = bits >> 31 ? ~bits : bits | 0x80000000U;
    return (uint64_t)ordered << 32 | ~(uint32_t)expert;
}

/* The operations and groups at the end of a program that are a drafter's. All zero without one. */
typedef struct frk_drafter {
    int32_t op_count;
    int32_t group_count;
    frk_view logits; /* no wider than the model's */
    const float
        *token_offsets; /* may be NULL; sampling yields id + token_offsets[id], and no logprobs */
} frk_drafter;

/* Lives, with its arrays, until the device is closed or prepares another. */
typedef struct frk_program {
    const frk_op *ops;
    int32_t op_count;
    const frk_cache_group *groups;
    int32_t group_count;
    frk_view logits; /* on the output rows; dense */
    int32_t max_rows[FRK_ROW_SET_COUNT];
    int32_t max_sequences;
    int32_t max_context;
    size_t max_blocks; /* entries in frk_step.blocks */
    frk_drafter drafter;
    bool has_shadows;  /* steps may have shadow rows, which max_rows includes */
    bool has_adapters; /* so warm_up should expect deltas; any program may be given them */
    /* Every sequence starts at position 0, and its last row is its one output row. No step has
     * shadow rows or is captured. */
    bool whole_sequences;
} frk_program;

/* The part of a program that one step runs. */
typedef struct frk_pass {
    int32_t first_op, end_op;
    int32_t first_group, end_group;
    frk_view logits;
    const float *token_offsets;
} frk_pass;

FRK_INLINE frk_pass frk_pass_in(const frk_program *program, int32_t slot) {
    const frk_drafter *drafter = &program->drafter;
    int32_t ops = program->op_count - drafter->op_count;
    int32_t groups = program->group_count - drafter->group_count;
    frk_pass of_model = {0, ops, 0, groups, program->logits, NULL};
    frk_pass of_drafter = {ops,
                           program->op_count,
                           groups,
                           program->group_count,
                           drafter->logits,
                           drafter->token_offsets};
    return slot < FRK_SLOTS ? of_model : of_drafter;
}

/* A position can have two rows, which are twins: its base row, and a shadow row that reads the
 * cache as that does but never writes it. A set that has the shadow row has the base row too. */
typedef struct frk_row {
    int32_t sequence;
    int32_t position;
    int32_t source; /* its index among all rows */
    int32_t twin;   /* 1 + the twin's index in this set, or 0 */
    bool shadow;
    const frk_delta *deltas; /* on the device; NULL for a row without an adapter */
    int32_t snapshot; /* among all rows, from 1 in its sequence, if the state after it is kept */
} frk_row;

/* Whether row `next` goes on with the run of the row before it. */
FRK_INLINE bool frk_continues_run(const frk_row *rows, int32_t next) {
    return rows[next].sequence == rows[next - 1].sequence &&
           rows[next].position == rows[next - 1].position + 1;
}

/* In host memory, borrowed for the call. Each set begins with one run for each sequence. The other
 * row of each pair of twins comes after those, in the same order: among all rows that is the shadow
 * row, and among the output rows the base row, whose logits are not read. */
typedef struct frk_step {
    int32_t slot;
    int32_t previous_slot;
    /* For each of all rows: an id, or FR_PREVIOUS_TOKEN(r) for the token last sampled at output row
     * r in previous_slot, which may be this slot. If that is FR_NO_TOKEN, token 0 stands in. */
    const int32_t *tokens;
    const float *const *states; /* in a drafter's step, a device address for each of all rows */
    const frk_row *rows[FRK_ROW_SET_COUNT];
    int32_t row_counts[FRK_ROW_SET_COUNT];
    int32_t sequence_count;
    /* Position p of sequence s in group g is in block
     * blocks[table_starts[g * sequence_count + s] + p / block_size]. Only the blocks that the step
     * needs are listed, so a start can be negative. The other pass's groups have no entries. In
     * a recurrent group, a sequence has its source, or 0 for none, and then its snapshots. */
    const int32_t *table_starts;
    const int32_t *blocks;
    size_t block_count;
    bool may_capture;           /* every layer allows this batch to replay a captured graph */
    const int32_t *pool_starts; /* each sequence's first pooled position; NULL is 0 each */
    float *results; /* from allocate_shared, for a copy of the output rows' logits; may be NULL */
} frk_step;

/* In a program of whole sequences. */
FRK_INLINE int32_t frk_sequence_length(const frk_step *step, int32_t sequence) {
    return step->rows[FRK_OUTPUT_ROWS][sequence].position + 1;
}

/* The end of the keys that bidirectional attention sees. They begin at frk_first_visible. */
FRK_INLINE int32_t frk_end_of_visible(int32_t window, int32_t position, int32_t length) {
    return window > 0 && window < length - position ? position + window : length;
}

FRK_INLINE float frk_distance_bias(const frk_bidirectional *op, int32_t head, int32_t distance) {
    int32_t reach = op->bias_reach;
    int32_t near = distance < -reach ? -reach : distance > reach ? reach : distance;
    int32_t heads = op->queries.width / op->head_size;
    return op->bias[(int32_t)op->buckets[reach + near] * heads + head];
}

/* What a mean's sum over the positions from first to before end is divided by. */
FRK_INLINE float frk_pool_divisor(fr_pool_function function, int32_t first, int32_t end) {
    float count = end > first ? (float)(end - first) : 1.0F;
    if (function == FR_POOL_WEIGHTED_MEAN) {
        return count * 0.5F * ((float)first + (float)end + 1.0F);
    }
    return function == FR_POOL_ROOT_MEAN ? sqrtf(count) : count;
}

/* Writes a run for each sequence and a target for each of all rows, for a recurrent group. A
 * program with such a group has no shadow rows. */
FRK_INLINE void frk_list_runs(const frk_program *program, const frk_step *step, int32_t group,
                              fr_run *runs, float **targets) {
    const frk_cache_group *shape = &program->groups[group];
    const frk_row *rows = step->rows[FRK_ALL_ROWS];
    for (int32_t i = 0; i < step->row_counts[FRK_ALL_ROWS]; i++) {
        int32_t sequence = rows[i].sequence;
        const int32_t *blocks =
            step->blocks + step->table_starts[group * step->sequence_count + sequence];
        if (i == 0 || sequence != rows[i - 1].sequence) {
            const char *source = shape->pages + (size_t)blocks[0] * shape->page_bytes;
            fr_run started = {i, 0, blocks[0] ? (const float *)source : NULL};
            runs[sequence] = started;
        }
        runs[sequence].row_count++;
        char *target = shape->pages + (size_t)blocks[rows[i].snapshot] * shape->page_bytes;
        targets[i] = rows[i].snapshot ? (float *)target : NULL;
    }
}

FRK_INLINE int32_t frk_mamba2_width(const frk_mamba2 *op) { return op->heads * op->head_size; }

FRK_INLINE int32_t frk_mamba2_channels(const frk_mamba2 *op) {
    return frk_mamba2_width(op) + 2 * op->groups * op->state_size;
}

/* A NaN passes the limits. */
FRK_INLINE float frk_mamba2_step(const frk_mamba2 *op, float biased) {
    float step = frk_apply_unary(FR_SOFTPLUS, biased, 0);
    return step < op->least_step ? op->least_step : step > op->most_step ? op->most_step : step;
}

/* Changes one logit x: x += bias; x = x > 0 ? x / repetition : x * repetition; x -= penalty. */
typedef struct frk_adjustment {
    int32_t token; /* unique within a row */
    float bias;
    float repetition;
    float penalty;
} frk_adjustment;

/* fr_sampling defines the meaning, and sampling.h the noise. */
typedef struct frk_sample_row {
    uint64_t seed;
    int32_t position;
    int32_t given_token; /* FR_NO_TOKEN to choose one */
    float temperature;   /* 0 is greedy */
    int32_t top_k;       /* 0 keeps all; below the vocabulary */
    float top_p;         /* 1 keeps all */
    float min_p;
    int32_t first_adjustment;
    int32_t adjustment_count;
    int32_t top_logprobs; /* -1 reports no log-probability; may exceed the vocabulary */
    bool masked;
    bool min_p_first;
} frk_sample_row;

/* Every array comes from allocate_shared and, adjustments aside, is indexed by output row.
 * fr_step_result defines the results. Top entries past the vocabulary are FR_NO_TOKEN, -INFINITY.
 */
typedef struct frk_sampling {
    int32_t slot;
    int32_t first_row;
    int32_t row_count;
    const frk_sample_row *rows;
    const frk_adjustment *adjustments;
    const uint32_t *masks; /* (vocabulary + 31) / 32 words a row */
    int32_t *tokens;
    float *logprobs;
    int32_t *ranks;
    int32_t *top_tokens;
    float *top_logprobs;
} frk_sampling;

/* Dense rows in device memory, from one format to another. It is one of:
 *   - a format that is stored in blocks, as it is stored, to itself in the device's layout;
 *   - a plain type to FRK_Q8_0, FRK_Q4_0 or FRK_FP8_ROW, as quantise.h says;
 *   - a packed format in the device's layout to a plain type. */
typedef struct frk_conversion {
    void *to;
    frk_format to_type;
    const void *from;
    frk_format from_type;
    int32_t rows;
    int32_t columns;
} frk_conversion;

/* Dense rows, each for a stretch of a longer row. The rest of that stretch becomes zero. */
typedef struct frk_plane {
    char *to;
    size_t to_stride;
    size_t to_bytes;
    const void *from;
    size_t from_bytes;
    size_t rows;
} frk_plane;

typedef struct frk_settings {
    int32_t ordinal;
    int32_t threads;     /* 0 takes the cores that the process may use */
    const char *cpu_isa; /* "auto", or an instruction set's name */
    fr_dtype compute;    /* bfloat16 allows, but does not require, rounding a product's inputs */
    bool exact;         /* a row's bits must not depend on the rest of the step; always so on CPU */
    bool portable_cuda; /* use only what sm_80 has */
} frk_settings;

typedef struct frk_device_info {
    char name[128];
    char kernels[32]; /* the instruction set in use */
    int32_t threads;
    uint64_t total_bytes;
    uint64_t free_bytes;
} frk_device_info;

typedef struct frk_device frk_device;

typedef struct frk_backend {
    const char *name;
    const char *build; /* FERRULE_VERSION */
    /* Device memory is host memory, so mapped weights are used where they lie, in their stored
     * type. Otherwise, when computing in bfloat16, plain matrices are converted to it. */
    bool uses_host_memory;
    /* When computing in bfloat16, it takes bfloat16 views: as the output of a linear other than
     * FRK_RESIDUAL, as the input of a linear without a norm or of frk_add_norm, and as any input or
     * output of attention of any kind and of Mamba-2. */
    bool narrows_activations;

    /* Of a matrix on the device. A format that is stored in planes has them on every device. */
    size_t (*row_bytes)(frk_format format, int32_t columns);

    fr_status (*open)(const frk_settings *settings, frk_device **device, fr_error *error);
    void (*close)(frk_device *device);
    fr_status (*describe)(frk_device *device, frk_device_info *info, fr_error *error);
    fr_status (*measure_bandwidth)(frk_device *device, double *bytes_per_second, fr_error *error);

    /* Reserves addresses, aligned to 4096, and backs them with memory of unknown content. */
    fr_status (*allocate)(frk_device *device, size_t bytes, void **address, fr_error *error);
    /* Waits for the device first. */
    void (*release)(frk_device *device, void *address, size_t bytes);
    /* Waits for the device, and gives back an allocation's memory. Its addresses stay reserved
     * until it is released, and commit backs them again, with memory of unknown content. */
    void (*decommit)(frk_device *device, void *address, size_t bytes);
    fr_status (*commit)(frk_device *device, void *address, size_t bytes, fr_error *error);
    /* Host memory that the device can also read and write. */
    fr_status (*allocate_shared)(frk_device *device, size_t bytes, void **address, fr_error *error);
    void (*release_shared)(frk_device *device, void *address, size_t bytes);

    /* Waits for the host's stream that writes `data`, and refuses another device's memory. NULL in
     * a backend that uses host memory. */
    fr_status (*await_stream)(frk_device *device, void *stream, const void *data, fr_error *error);
    /* These three are finished with the host's memory, which may be on the device, on return. */
    fr_status (*upload)(frk_device *device, void *to, const void *from, size_t bytes,
                        fr_error *error);
    fr_status (*upload_plane)(frk_device *device, const frk_plane *plane, fr_error *error);
    fr_status (*download)(frk_device *device, void *to, const void *from, size_t bytes,
                          fr_error *error);
    /* Within the device. */
    fr_status (*copy)(frk_device *device, void *to, const void *from, size_t bytes,
                      fr_error *error);
    fr_status (*convert)(frk_device *device, const frk_conversion *conversion, fr_error *error);
    /* Element i becomes centre + spread * frk_random_weight(seed, i). */
    fr_status (*fill_random)(frk_device *device, void *to, fr_dtype type, size_t count,
                             uint64_t seed, float centre, float spread, fr_error *error);

    /* The device memory that prepare needs. The groups' pages need not be set yet. */
    size_t (*workspace_bytes)(frk_device *device, const frk_program *program);
    fr_status (*prepare)(frk_device *device, const frk_program *program, void *workspace,
                         fr_error *error);
    /* Sets the workspace up again, after its content was lost. Captured graphs stay. */
    fr_status (*reset_workspace)(frk_device *device, fr_error *error);
    /* Does what first steps would do on demand; captures graphs only if may_capture. */
    fr_status (*warm_up)(frk_device *device, bool may_capture, fr_error *error);

    /* These two may return before the work is done, and allocate nothing. */
    fr_status (*forward)(frk_device *device, const frk_step *step, bool *replayed_graph,
                         fr_error *error);
    fr_status (*sample)(frk_device *device, const frk_sampling *sampling, fr_error *error);
    /* Returns once all work submitted for the slot is done. */
    fr_status (*wait)(frk_device *device, int32_t slot, fr_error *error);
} frk_backend;

const frk_backend *frk_cpu_backend(void);

/* The cores that the process may use. */
int32_t frk_usable_cores(void);

/* The one export of libferrule-cuda.so. */
FR_API const frk_backend *frk_cuda_backend(void);

#endif
