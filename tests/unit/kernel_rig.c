#include "kernel_rig.h"

#include <stdio.h>
#include <stdlib.h>

enum {
    GUARD_BYTES = 1024,
    ROW_GAP_BYTES = 64,
    POISON = 0xFF,        /* NaN in every type */
    BLOCK_SCATTER = 7919, /* a prime */
};

void *rig_zeroes(size_t count, size_t size) {
    void *memory = calloc(count + 1, size);
    if (!memory) {
        abort();
    }
    return memory;
}

static void release_all(kernel_rig *rig) {
    for (int32_t i = 0; i < rig->buffer_count; i++) {
        const rig_buffer *buffer = &rig->buffers[i];
        (buffer->shared ? rig->backend->release_shared
                        : rig->backend->release)(rig->device, buffer->device, buffer->bytes);
        free(buffer->host);
        free(buffer->decoded);
    }
    if (rig->workspace) {
        rig->backend->release(rig->device, rig->workspace, rig->workspace_bytes + GUARD_BYTES);
    }
    free(rig->tokens);
    free(rig->rows[FRK_ALL_ROWS]);
    free(rig->rows[FRK_OUTPUT_ROWS]);
    free(rig->table_starts);
    free(rig->blocks);
}

kernel_rig *rig_start(void **state, rig_limits limits) {
    kernel_rig *rig = *state;
    release_all(rig);
    *rig = (kernel_rig){rig->backend, rig->settings, rig->device};
    rig->program = (frk_program){
        .ops = rig->ops,
        .groups = rig->groups,
        .max_rows = {limits.rows, limits.rows},
        .max_sequences = limits.sequences,
        .max_context = limits.context,
    };
    return rig;
}

void rig_label(kernel_rig *rig, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(rig->label, sizeof rig->label, format, arguments);
    va_end(arguments);
}

float rig_random(kernel_rig *rig) { return frk_random_weight(0, rig->random_state++); }

void rig_fill(kernel_rig *rig, void *device, fr_dtype type, size_t count, float spread) {
    void *host = rig_host(rig, device);
    for (size_t i = 0; i < count; i++) {
        frk_store(host, type, i, spread * rig_random(rig));
    }
}

void rig_fill_or_poison(kernel_rig *rig, void *entry, const frk_cache_group *group, bool poison) {
    size_t size = (size_t)group->head_size;
    if (poison) {
        memset(rig_host(rig, entry), 0xFF, size * frk_type_size(group->type));
    } else {
        rig_fill(rig, entry, group->type, size, 2.0F);
    }
}

static rig_buffer *add_buffer(kernel_rig *rig, size_t bytes, bool shared) {
    assert_in_range(rig->buffer_count, 0, RIG_MAX_BUFFERS - 1);
    void *address = NULL;
    assert_ok((shared ? rig->backend->allocate_shared : rig->backend->allocate)(rig->device, bytes,
                                                                                &address, &error));
    rig->buffers[rig->buffer_count] = (rig_buffer){address, NULL, bytes, shared};
    return &rig->buffers[rig->buffer_count++];
}

static void *allocate_elements(kernel_rig *rig, size_t count, size_t size) {
    rig_buffer *buffer = add_buffer(rig, count * size + 2 * (size_t)GUARD_BYTES, false);
    buffer->host = memset(rig_zeroes(buffer->bytes, 1), POISON, buffer->bytes);
    return buffer->device + GUARD_BYTES + (rig->misaligned ? size : 0);
}

void *rig_allocate(kernel_rig *rig, size_t bytes) { return allocate_elements(rig, bytes, 1); }

void *rig_allocate_shared(kernel_rig *rig, size_t bytes) {
    return memset(add_buffer(rig, bytes, true)->device, 0, bytes);
}

int32_t rig_buffer_index(const kernel_rig *rig, const void *device) {
    for (int32_t i = 0; i < rig->buffer_count; i++) {
        if ((uintptr_t)device - (uintptr_t)rig->buffers[i].device < rig->buffers[i].bytes) {
            return i;
        }
    }
    abort();
}

void *rig_host(const kernel_rig *rig, const void *device) {
    const rig_buffer *buffer = &rig->buffers[rig_buffer_index(rig, device)];
    return buffer->host + ((const char *)device - buffer->device);
}

frk_matrix rig_matrix(kernel_rig *rig, int32_t rows, int32_t columns, frk_format type) {
    if (frk_is_packed(type)) {
        return rig_packed_matrix(rig, rig_random_rows(rig, rows, columns, type), rows, columns,
                                 type);
    }
    if (!rig->backend->uses_host_memory && rig->settings.compute == FR_BFLOAT16) {
        type = FR_BFLOAT16;
    }
    size_t count = (size_t)rows * (size_t)columns;
    void *data = allocate_elements(rig, count, frk_type_size(type));
    rig_fill(rig, data, type, count, sqrtf(3.0F / (float)columns));
    return (frk_matrix){data, rows, columns, type};
}

const float *rig_vector(kernel_rig *rig, int32_t count, float centre) {
    float *data = allocate_elements(rig, (size_t)count, sizeof *data);
    float *host = rig_host(rig, data);
    for (int32_t i = 0; i < count; i++) {
        host[i] = centre + 0.5F * rig_random(rig);
    }
    return data;
}

/* The epsilon is large enough to be missed. */
frk_norm rig_rms_norm(kernel_rig *rig, int32_t size) {
    return (frk_norm){
        .size = size, .epsilon = 0.05F, .period = size, .gain = rig_vector(rig, size, 1.0F)};
}

frk_rope rig_rope(kernel_rig *rig, int32_t pairs, bool interleaved) {
    const float *frequencies = rig_vector(rig, pairs, 0.5F);
    return (frk_rope){pairs, interleaved, 1.0F + 0.25F * rig_random(rig), frequencies};
}

frk_view rig_output(kernel_rig *rig, int32_t width, fr_dtype type) {
    size_t size = frk_type_size(type);
    size_t stride = (size_t)width * size + (rig->misaligned ? size : ROW_GAP_BYTES);
    size_t elements = (size_t)rig->program.max_rows[FRK_ALL_ROWS] * stride / size;
    return (frk_view){allocate_elements(rig, elements, size), 0, stride, width, type};
}

frk_view rig_input(kernel_rig *rig, int32_t width, fr_dtype type) {
    frk_view view = rig_output(rig, width, type);
    for (size_t row = 0; row < (size_t)rig->program.max_rows[FRK_ALL_ROWS]; row++) {
        rig_fill(rig, view.data + row * view.stride, type, (size_t)width, 2.0F);
    }
    return view;
}

frk_view rig_logits(kernel_rig *rig, int32_t width) {
    size_t stride = (size_t)width * sizeof(float);
    size_t slot = frk_round_up((size_t)rig->program.max_rows[FRK_OUTPUT_ROWS] * stride, 256);
    char *data = allocate_elements(rig, FRK_SLOTS * slot / sizeof(float), sizeof(float));
    rig->program.logits = (frk_view){data, slot, stride, width, FR_FLOAT32};
    return rig->program.logits;
}

char *rig_view_row(const kernel_rig *rig, const frk_view *view, frk_row_set set, int32_t row) {
    size_t index = (size_t)(view->gathered ? rig->rows[set][row].source : row);
    return view->data + (size_t)rig->step.slot * view->slot_stride + index * view->stride;
}

static size_t blocks_per_sequence(const kernel_rig *rig, const frk_cache_group *group) {
    return (size_t)(rig->program.max_context / group->block_size) + 1;
}

static size_t block_total(const kernel_rig *rig, const frk_cache_group *group) {
    return (size_t)rig->program.max_sequences * blocks_per_sequence(rig, group);
}

int32_t rig_group(kernel_rig *rig, frk_cache_group geometry) {
    size_t blocks = block_total(rig, &geometry);
    assert_int_not_equal(blocks % BLOCK_SCATTER, 0);
    assert_in_range(rig->program.group_count, 0, RIG_MAX_GROUPS - 1);
    geometry.page_bytes = frk_head_offset(&geometry, RIG_LAYERS, false, 0) + 256;
    geometry.pages = rig_allocate(rig, (blocks + 1) * geometry.page_bytes);
    rig->groups[rig->program.group_count] = geometry;
    rig->program.max_blocks += blocks;
    return rig->program.group_count++;
}

frk_state_layer rig_state_layer(kernel_rig *rig, int32_t floats) {
    frk_state_layer layer = {rig->program.group_count++, 64, floats};
    size_t blocks = (size_t)rig->program.max_sequences * (1 + RIG_SPARE_STATES);
    size_t page_bytes = frk_round_up((size_t)(2 * layer.offset + floats) * sizeof(float), 256);
    char *pages = rig_allocate(rig, (blocks + 1) * page_bytes + 256);
    rig->groups[layer.group] =
        (frk_cache_group){pages + -(uintptr_t)pages % 256, page_bytes, 1, FR_FLOAT32,
                          .state_floats = 2 * layer.offset + floats};
    rig->program.max_blocks += blocks + (size_t)rig->program.max_sequences;
    return layer;
}

float *rig_state(const kernel_rig *rig, frk_state_layer layer, int32_t sequence, int32_t snapshot) {
    const frk_cache_group *group = &rig->groups[layer.group];
    int32_t start = rig->table_starts[layer.group * rig->step.sequence_count + sequence];
    size_t block = (size_t)rig->blocks[start + snapshot];
    return block ? (float *)(group->pages + block * group->page_bytes) + layer.offset : NULL;
}

char *rig_cache_entry(const kernel_rig *rig, frk_cache_layer cache, bool values, int32_t kv_head,
                      int32_t sequence, int32_t position) {
    const frk_cache_group *group = &rig->groups[cache.group];
    int32_t start = rig->table_starts[cache.group * rig->step.sequence_count + sequence];
    char *page = group->pages +
                 (size_t)rig->blocks[start + position / group->block_size] * group->page_bytes;
    size_t element = (size_t)(position % group->block_size) * (size_t)group->head_size;
    return page + frk_head_offset(group, cache.layer, values, kv_head) +
           element * frk_type_size(group->type);
}

void rig_add(kernel_rig *rig, frk_op op) {
    assert_in_range(rig->program.op_count, 0, RIG_MAX_OPS - 1);
    rig->ops[rig->program.op_count++] = op;
}

void rig_upload(kernel_rig *rig) {
    for (int32_t i = 0; i < rig->buffer_count; i++) {
        const rig_buffer *buffer = &rig->buffers[i];
        if (!buffer->shared) {
            assert_ok(rig->backend->upload(rig->device, buffer->device, buffer->host, buffer->bytes,
                                           &error));
        }
    }
}

void rig_prepare(kernel_rig *rig) {
    const frk_program *program = &rig->program;
    if (!program->logits.data) {
        rig_logits(rig, RIG_VOCABULARY);
    }
    size_t rows = (size_t)program->max_rows[FRK_ALL_ROWS];
    rig->tokens = rig_zeroes(rows, sizeof *rig->tokens);
    rig->rows[FRK_ALL_ROWS] = rig_zeroes(rows, sizeof(frk_row));
    rig->rows[FRK_OUTPUT_ROWS] = rig_zeroes(rows, sizeof(frk_row));
    rig->table_starts =
        rig_zeroes(RIG_MAX_GROUPS * (size_t)program->max_sequences, sizeof(int32_t));
    rig->blocks = rig_zeroes(program->max_blocks, sizeof *rig->blocks);
    rig_upload(rig);

    rig->workspace_bytes = rig->backend->workspace_bytes(rig->device, program);
    size_t guarded = rig->workspace_bytes + GUARD_BYTES;
    assert_ok(rig->backend->allocate(rig->device, guarded, &rig->workspace, &error));
    void *poison = memset(rig_zeroes(guarded, 1), POISON, guarded);
    assert_ok(rig->backend->upload(rig->device, rig->workspace, poison, guarded, &error));
    free(poison);
    assert_ok(rig->backend->prepare(rig->device, program, rig->workspace, &error));
}

static void plan_rows(kernel_rig *rig, int32_t sequence, const rig_chunk *chunk) {
    int32_t *counts = rig->step.row_counts;
    assert_in_range(counts[FRK_ALL_ROWS] + chunk->count, 1, rig->program.max_rows[FRK_ALL_ROWS]);
    assert_in_range(chunk->start + chunk->count, 1, rig->program.max_context);
    assert_in_range(chunk->id, 0, rig->program.max_sequences - 1);
    for (int32_t i = 0, kept = 0; i < chunk->count; i++) {
        frk_row row = {sequence, chunk->start + i, counts[FRK_ALL_ROWS]++};
        bool is_spare = kept < RIG_SPARE_STATES && chunk->spare_snapshots[kept] == i + 1;
        row.snapshot = is_spare || i + 1 == chunk->count ? ++kept : 0;
        row.deltas = !chunk->shadowed && row.position >= chunk->adapted_from ? chunk->deltas : NULL;
        uint64_t hash = frk_mix((uint64_t)chunk->id << 32 | (uint64_t)row.position);
        rig->tokens[row.source] = (int32_t)(hash % RIG_VOCABULARY);
        rig->rows[FRK_ALL_ROWS][row.source] = row;
        if (i >= chunk->count - chunk->outputs) {
            rig->rows[FRK_OUTPUT_ROWS][counts[FRK_OUTPUT_ROWS]++] = row;
        }
    }
}

static void plan_shadows(kernel_rig *rig, const rig_chunk *chunks) {
    int32_t *counts = rig->step.row_counts;
    frk_row *all = rig->rows[FRK_ALL_ROWS];
    frk_row *outputs = rig->rows[FRK_OUTPUT_ROWS];
    for (int32_t i = 0, end = counts[FRK_OUTPUT_ROWS]; i < end; i++) {
        frk_row base = outputs[i];
        const rig_chunk *chunk = &chunks[base.sequence];
        if (!chunk->shadowed || base.position < chunk->adapted_from) {
            continue;
        }
        assert_in_range(counts[FRK_ALL_ROWS], 1, rig->program.max_rows[FRK_ALL_ROWS] - 1);
        int32_t source = counts[FRK_ALL_ROWS]++;
        rig->tokens[source] = rig->tokens[base.source];
        all[base.source].twin = source + 1;
        all[source] =
            (frk_row){base.sequence, base.position, source, base.source + 1, true, chunk->deltas};
        base.twin = i + 1;
        outputs[counts[FRK_OUTPUT_ROWS]++] = base;
        outputs[i] = all[source];
        outputs[i].twin = counts[FRK_OUTPUT_ROWS];
    }
}

static int32_t plan_states(kernel_rig *rig, const rig_chunk *chunk) {
    int32_t *row = rig->blocks + rig->step.block_count;
    int32_t own = 1 + chunk->id * (1 + RIG_SPARE_STATES);
    int32_t count = 1;
    row[0] = chunk->start ? own : 0;
    for (; count <= RIG_SPARE_STATES && chunk->spare_snapshots[count - 1]; count++) {
        row[count] = own + count;
    }
    row[count] = chunk->replaces_early ? row[1] : own;
    row[chunk->replaces_early ? 1 : count] = own;
    rig->step.block_count += (size_t)count + 1;
    return (int32_t)(row - rig->blocks);
}

/* Lists only the blocks that the chunk needs, and returns its table's start. */
static int32_t plan_blocks(kernel_rig *rig, const frk_cache_group *group, const rig_chunk *chunk) {
    int32_t first = frk_first_visible(group->window, chunk->start) / group->block_size;
    int32_t start = (int32_t)rig->step.block_count - first;
    for (int32_t i = first; i <= (chunk->start + chunk->count - 1) / group->block_size; i++) {
        size_t index = (size_t)chunk->id * blocks_per_sequence(rig, group) + (size_t)i;
        rig->blocks[rig->step.block_count++] =
            (int32_t)(1 + index * BLOCK_SCATTER % block_total(rig, group));
    }
    return start;
}

void rig_plan_step(kernel_rig *rig, const rig_chunk *chunks, int32_t count) {
    rig->step = (frk_step){
        .slot = rig->step.slot,
        .previous_slot = rig->step.previous_slot,
        .may_capture = rig->step.may_capture,
        .tokens = rig->tokens,
        .rows = {rig->rows[FRK_ALL_ROWS], rig->rows[FRK_OUTPUT_ROWS]},
        .sequence_count = count,
        .table_starts = rig->table_starts,
        .blocks = rig->blocks,
    };
    for (int32_t s = 0; s < count; s++) {
        plan_rows(rig, s, &chunks[s]);
        for (int32_t g = 0; g < rig->program.group_count; g++) {
            rig->table_starts[g * count + s] = rig->groups[g].state_floats
                                                   ? plan_states(rig, &chunks[s])
                                                   : plan_blocks(rig, &rig->groups[g], &chunks[s]);
        }
    }
    plan_shadows(rig, chunks);
}

void rig_forward(kernel_rig *rig) {
    rig->replayed = false;
    assert_ok(rig->backend->forward(rig->device, &rig->step, &rig->replayed, &error));
    assert_ok(rig->backend->wait(rig->device, rig->step.slot, &error));
    assert_true(rig->step.may_capture || !rig->replayed);

    char guard[GUARD_BYTES];
    char poison[GUARD_BYTES];
    const char *end = (const char *)rig->workspace + rig->workspace_bytes;
    assert_ok(rig->backend->download(rig->device, guard, end, sizeof guard, &error));
    assert_memory_equal(guard, memset(poison, POISON, sizeof poison), sizeof guard);
}

void rig_read(kernel_rig *rig, const frk_view *view, int32_t rows, float *values) {
    if (rows > 0) {
        assert_ok(rig->backend->download(rig->device, values,
                                         rig_view_row(rig, view, FRK_OUTPUT_ROWS, 0),
                                         (size_t)rows * view->stride, &error));
    }
}
