/* Each row's low-rank delta. The reduction to its rank is a job of its own, before the product, and
 * the expansion adds to the product's sums. Adjacent rows of one adapter go together. */
#include "device.h"

static const frk_delta *delta_at(const frk_row *row, int32_t site) {
    return site && row->deltas && row->deltas[site].rank ? &row->deltas[site] : NULL;
}

static int32_t rows_alike(const frk_row *rows, int32_t most) {
    int32_t count = 1;
    while (count < most && rows[count].deltas == rows->deltas) {
        count++;
    }
    return count;
}

static float *reduced_row(const cpu_run *run, int32_t row, int32_t segment) {
    return run->device->reduced + (size_t)row * CPU_REDUCED_FLOATS + (size_t)segment * FRK_MAX_RANK;
}

static int32_t block_rows(const cpu_run *run, int32_t first) {
    return rows_alike(run->rows + first, cpu_min(run->row_count - first, CPU_BLOCK_ROWS));
}

/* row_list holds first_row * FRK_MAX_SEGMENTS + segment for each block. */
static cpu_block find_block(const void *context, size_t index) {
    const cpu_run *whole = context;
    const frk_linear *op = &whole->op->linear;
    int32_t first = whole->device->row_list[index] / FRK_MAX_SEGMENTS;
    int32_t segment = whole->device->row_list[index] % FRK_MAX_SEGMENTS;
    const frk_delta *delta = delta_at(&whole->rows[first], op->segments[segment].site);
    cpu_block block = {*whole, {op->in, op->norm, .activation = FR_IDENTITY, .segment_count = 1}};
    block.run.rows += first;
    block.run.row_count = block_rows(whole, first);
    block.linear.in.data += op->in.gathered ? 0 : (size_t)first * op->in.stride;
    block.linear.segments[0] = (frk_segment){
        {delta->down, delta->rank, op->in.width, delta->down_type},
        .out = {(char *)reduced_row(whole, first, segment), 0, CPU_REDUCED_FLOATS * sizeof(float),
                delta->rank, FR_FLOAT32},
    };
    return block;
}

/* Makes it an input of cpu_isa.multiply. */
static void scale_and_pad(const cpu_run *run, float *reduced, const frk_delta *delta) {
    cpu_scale(run, reduced, reduced, delta->rank, delta->scale, NULL);
    memset(reduced + delta->rank, 0,
           (cpu_whole_lines(delta->rank) - (size_t)delta->rank) * sizeof *reduced);
}

bool cpu_reduce_deltas(const cpu_run *run) {
    const frk_linear *op = &run->op->linear;
    size_t blocks = 0;
    int32_t widest = 0;
    for (int32_t row = 0; row < run->row_count; row += block_rows(run, row)) {
        for (int32_t s = 0; s < op->segment_count; s++) {
            const frk_delta *delta = delta_at(&run->rows[row], op->segments[s].site);
            if (delta) {
                run->device->row_list[blocks++] = row * FRK_MAX_SEGMENTS + s;
                widest = cpu_max(widest, delta->rank);
            }
        }
    }
    cpu_linear_batch(find_block, run, blocks, widest);
    for (int32_t row = 0; blocks > 0 && row < run->row_count; row++) {
        for (int32_t s = 0; s < op->segment_count; s++) {
            const frk_delta *delta = delta_at(&run->rows[row], op->segments[s].site);
            if (delta) {
                scale_and_pad(run, reduced_row(run, row, s), delta);
            }
        }
    }
    return blocks > 0;
}

static void expand(const cpu_isa *isa, const frk_delta *delta, int32_t first, int32_t outputs,
                   cpu_product product) {
    size_t stride = (size_t)delta->up_stride * frk_type_size(delta->up_type);
    product.weights = (cpu_stored){(const char *)delta->up + (size_t)first * stride, stride,
                                   outputs, delta->rank, delta->up_type};
    product.chunk = cpu_chunk(isa, delta->rank);
    product.accumulate = true;
    isa->multiply(&product);
}

void cpu_add_deltas(const cpu_run *run, int32_t segment, int32_t first_row, int32_t rows,
                    int32_t first, int32_t outputs, cpu_rows sums) {
    for (int32_t r = 0, count = 0; r < rows; r += count) {
        const frk_row *row = &run->rows[first_row + r];
        const frk_delta *delta = delta_at(row, run->op->linear.segments[segment].site);
        count = rows_alike(row, rows - r);
        if (delta) {
            cpu_rows reduced = {reduced_row(run, first_row + r, segment), CPU_REDUCED_FLOATS};
            expand(run->device->isa, delta, first, outputs,
                   (cpu_product){
                       .inputs = reduced, .sums = {cpu_row(sums, r), sums.stride}, .rows = count});
        }
    }
}

size_t cpu_cross_scratch(const frk_cross *cross) {
    return cpu_whole_lines(cross->value.width) + FRK_MAX_RANK + 2 * (size_t)CPU_LINE_FLOATS;
}

static void cross_row(const cpu_run *run, int32_t row, float *scratch) {
    const frk_cross *op = &run->op->cross;
    const cpu_isa *isa = run->device->isa;
    const frk_delta *delta = delta_at(&run->rows[row], op->site);
    const float *base = cpu_view_row(run, &op->value, run->rows[row].twin - 1);
    float *shadow = cpu_view_row(run, &op->value, row);
    int32_t width = op->value.width;
    size_t bytes = (size_t)width * sizeof(float);
    if (!op->site) {
        memcpy(shadow, base, bytes);
    }
    if (!delta) {
        return;
    }
    float *input = scratch + FRK_MAX_RANK + CPU_LINE_FLOATS;
    memset(input, 0, cpu_whole_lines(width) * sizeof(float));
    memcpy(input, base, bytes);
    cpu_rows reduced = {scratch};
    cpu_rows staged = {input};
    cpu_stored down = {delta->down, (size_t)width * frk_type_size(delta->down_type), delta->rank,
                       width, delta->down_type};
    isa->multiply(&(cpu_product){down, staged, reduced, 1, cpu_chunk(isa, width)});
    scale_and_pad(run, reduced.data, delta);
    memcpy(staged.data, shadow, bytes);
    expand(isa, delta, 0, width, (cpu_product){.inputs = reduced, .sums = staged, .rows = 1});
    memcpy(shadow, staged.data, bytes);
}

static void cross_rows(const void *context, cpu_share *share) {
    const cpu_run *run = context;
    do {
        for (size_t i = share->first; i < share->end; i++) {
            cross_row(run, run->device->row_list[i], cpu_scratch(run->device, share));
        }
    } while (cpu_share_next(share));
}

void cpu_cross(const cpu_run *run) {
    size_t shadows = 0;
    for (int32_t row = 0; row < run->row_count; row++) {
        if (run->rows[row].shadow) {
            run->device->row_list[shadows++] = row;
        }
    }
    if (shadows > 0) {
        size_t width = (size_t)run->op->cross.value.width;
        cpu_pool_run(run->device->pool, cross_rows, run, shadows,
                     run->op->cross.site ? 1 : cpu_grain(width));
    }
}
