/* The CPU device, and the operations that its forward pass is made of. */
#ifndef FERRULE_CPU_DEVICE_H
#define FERRULE_CPU_DEVICE_H

#include "isa.h"
#include "pool.h"

/* One more than an operation can use at once. */
#define CPU_ROPE_TABLES (FRK_MAX_SEGMENTS + 1)

/* For each row of a step, the cosines and then the sines. Layers that rotate alike share one. */
typedef struct cpu_rope_table {
    frk_rope rope;
    frk_row_set rows;
    uint64_t last_use; /* 0 if it holds nothing of this step */
    float *data;
} cpu_rope_table;

struct frk_device {
    const cpu_isa *isa;
    cpu_pool *pool;
    int32_t threads;
    bool rounds_inputs; /* of a linear, where that is faster */
    const frk_program *program;
    uint64_t rope_uses;

    /* These point into the workspace. */
    cpu_rope_table ropes[CPU_ROPE_TABLES];
    int32_t *sampled[FRK_ALL_SLOTS];
    int32_t *row_list; /* a number for each segment of each row, for the operation in progress */
    float *pieces;     /* attention's results before they are merged */
    float *reduced;    /* for each row and segment of a product, its delta's scale * down x */
    char *op_space;    /* for the operation in progress */
    fr_run *runs;      /* these two are for the layer with state in progress */
    float **targets;
    float *scratch; /* each worker's own, scratch_floats apart */
    size_t scratch_floats;
};

/* An operation on its rows of a step. */
typedef struct cpu_run {
    frk_device *device;
    const frk_step *step;
    const frk_op *op;
    const frk_row *rows;
    int32_t row_count;
} cpu_run;

static inline float *cpu_scratch(const frk_device *device, const cpu_share *share) {
    return device->scratch + (size_t)share->worker * device->scratch_floats;
}

static inline float *cpu_view_row(const cpu_run *run, const frk_view *view, int32_t row) {
    size_t index = (size_t)(view->gathered ? run->rows[row].source : row);
    return (float *)(frk_view_data(view, run->step->slot) + index * view->stride);
}

/* Where one head's keys or values are kept for a position of a sequence. */
static inline char *cpu_cache_entry(const cpu_run *run, frk_cache_layer cache, bool values,
                                    int32_t kv_head, int32_t sequence, int32_t position) {
    const frk_cache_group *group = &run->device->program->groups[cache.group];
    const frk_step *step = run->step;
    int32_t start = step->table_starts[cache.group * step->sequence_count + sequence];
    size_t block = (size_t)step->blocks[start + position / group->block_size];
    size_t token = (size_t)(position % group->block_size);
    return group->pages + block * group->page_bytes +
           frk_head_offset(group, cache.layer, values, kv_head) +
           token * (size_t)group->head_size * frk_type_size(group->type);
}

static inline void cpu_scale(const cpu_run *run, float *out, const float *in, int32_t count,
                             float factor, const float *gain) {
    run->device->isa->scale(out, in, (size_t)count, factor, gain);
}

/* How many items of this many elements are worth handing to another thread. */
static inline size_t cpu_grain(size_t elements) { return 16384 / (elements + 1) + 1; }

/* forward.c */
size_t cpu_workspace_bytes(frk_device *device, const frk_program *program);
fr_status cpu_prepare(frk_device *device, const frk_program *program, void *workspace,
                      fr_error *error);
fr_status cpu_reset_workspace(frk_device *device, fr_error *error);
fr_status cpu_warm_up(frk_device *device, bool may_capture, fr_error *error);
fr_status cpu_forward(frk_device *device, const frk_step *step, bool *replayed_graph,
                      fr_error *error);

/* linear.c */
size_t cpu_linear_scratch(const frk_linear *linear);
size_t cpu_linear_space_bytes(const frk_linear *linear, int32_t rows);
void cpu_linear(const cpu_run *run);
/* A linear, without FRK_HEADS, on 1 to CPU_BLOCK_ROWS rows. */
typedef struct cpu_block {
    cpu_run run;
    frk_linear linear;
} cpu_block;
typedef cpu_block cpu_block_finder(const void *context, size_t index);
/* Runs blocks of one input width, each with its own rows and weights, as one job. None has more
 * outputs than `widest`. */
void cpu_linear_batch(cpu_block_finder *find, const void *context, size_t blocks, int32_t widest);

/* deltas.c */
#define CPU_REDUCED_FLOATS ((size_t)FRK_MAX_SEGMENTS * FRK_MAX_RANK) /* of one row */
/* Fills device->reduced for a linear. False if none of its rows has a delta there. */
bool cpu_reduce_deltas(const cpu_run *run);
/* Adds a segment's deltas to the sums of some of its rows, which are for the outputs from `first`.
 */
void cpu_add_deltas(const cpu_run *run, int32_t segment, int32_t first_row, int32_t rows,
                    int32_t first, int32_t outputs, cpu_rows sums);
size_t cpu_cross_scratch(const frk_cross *cross);
void cpu_cross(const cpu_run *run);

/* experts.c */
size_t cpu_experts_scratch(const frk_experts *experts);
size_t cpu_expert_space_bytes(const frk_experts *experts, int32_t rows);
void cpu_experts(const cpu_run *run);

/* attention.c */
size_t cpu_attention_scratch(const frk_program *program, const frk_cache_group *group);
size_t cpu_attention_piece_floats(const frk_device *device);
void cpu_attention(const cpu_run *run);

/* bidirectional.c */
size_t cpu_bidirectional_scratch(const frk_program *program, const frk_bidirectional *op);
void cpu_bidirectional(const cpu_run *run);

/* latent.c */
size_t cpu_latent_scratch(const frk_program *program, const frk_op *op);
size_t cpu_latent_space_bytes(const frk_program *program, const frk_op *op);
/* Both the store and the attention. */
void cpu_latent(const cpu_run *run);

/* mamba2.c */
size_t cpu_mamba2_scratch(const frk_mamba2 *op);
size_t cpu_mamba2_space_bytes(const frk_mamba2 *op, int32_t rows);
void cpu_mamba2(const cpu_run *run);

/* call.c */
fr_status cpu_call(const cpu_run *run, fr_error *error);

/* heads.c. A table is valid for the rest of the operation, and is NULL if nothing rotates. */
const float *cpu_rope_table_for(const cpu_run *run, const frk_rope *rope);
/* Takes one head of a row through the steps. It is overwritten on the way. */
void cpu_finish_head(const cpu_run *run, const frk_head_steps *steps, const float *rope_table,
                     const frk_view *out, int32_t row, int32_t head, float *values);
void cpu_heads(const cpu_run *run);

/* rowwise.c */
float cpu_inverse_rms(const float *values, int32_t count, float mean, float epsilon);
/* Embedding, normalising, routing, pooling, and the elementwise and reducing operations. */
void cpu_rowwise(const cpu_run *run);

/* route.c */
void cpu_route_row(const cpu_run *run, int32_t row);

/* sample.c */
size_t cpu_sample_scratch(const frk_program *program);
fr_status cpu_sample(frk_device *device, const frk_sampling *sampling, fr_error *error);

/* memory.c */
fr_status cpu_allocate(frk_device *device, size_t bytes, void **address, fr_error *error);
void cpu_release(frk_device *device, void *address, size_t bytes);
void cpu_decommit(frk_device *device, void *address, size_t bytes);
fr_status cpu_commit(frk_device *device, void *address, size_t bytes, fr_error *error);
fr_status cpu_copy(frk_device *device, void *to, const void *from, size_t bytes, fr_error *error);
fr_status cpu_copy_plane(frk_device *device, const frk_plane *plane, fr_error *error);
fr_status cpu_convert(frk_device *device, const frk_conversion *conversion, fr_error *error);
fr_status cpu_fill_random(frk_device *device, void *to, fr_dtype type, size_t count, uint64_t seed,
                          float centre, float spread, fr_error *error);
fr_status cpu_measure_bandwidth(frk_device *device, double *bytes_per_second, fr_error *error);

#endif
