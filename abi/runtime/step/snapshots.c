/* Checking which recurrent states a batch reads and writes. Kernels take its sequences in any
 * order, so two that met in one block would give wrong numbers and no sign of it. */
#include "step/model.h"
#include "support/boundary.h"

static int32_t snapshots_of(const fr_batch *batch, int32_t s) {
    return batch->snapshot_counts ? batch->snapshot_counts[s] : 1;
}

fr_status snapshots_mark(frk_row *rows, const fr_batch *batch, fr_error *error) {
    const int32_t *given = batch->snapshot_ends;
    for (int32_t s = 0; s < batch->sequence_count; rows += batch->counts[s++]) {
        int32_t count = snapshots_of(batch, s);
        int32_t start = batch->starts[s];
        int32_t limit = start + batch->counts[s];
        if (count < 0 || count > batch->counts[s]) {
            return FR_FAIL(error, FR_INVALID_ARGUMENT, "sequence %d has %d tokens and %d snapshots",
                           s, batch->counts[s], count);
        }
        for (int32_t i = 1, previous = start; i <= count; i++) {
            int32_t end = given ? *given++ : limit - count + i;
            if (end <= previous || end > limit) {
                return FR_FAIL(error, FR_INVALID_ARGUMENT,
                               "sequence %d has a snapshot at length %d, which must be above %d "
                               "and at most %d",
                               s, end, previous, limit);
            }
            rows[end - 1 - start].snapshot = i;
            previous = end;
        }
    }
    return FR_OK;
}

static uint64_t *writer_of(const model_cache *cache, int32_t group, int32_t block) {
    return &cache->arenas[cache->group_arenas[group]].writers[block];
}

static fr_status refuse_shared(int32_t s, int32_t block, int32_t group, fr_error *error) {
    return FR_FAIL(error, FR_INVALID_ARGUMENT,
                   "sequence %d has block %d in the recurrent group %d, but the step writes "
                   "another state there",
                   s, block, group);
}

/* Counts from the batch's number, so that marks of earlier batches are all lower. */
static uint64_t mark_of(const model_cache *cache, const fr_batch *batch, int32_t g, int32_t s) {
    return cache->batch_number + (uint64_t)g * (uint64_t)batch->sequence_count + (uint64_t)s;
}

static fr_status list_sequence(fr_model *model, const fr_batch *batch, int32_t g, int32_t s,
                               frk_step *out, fr_error *error) {
    model_cache *cache = &model->cache;
    const int32_t *row;
    FR_TRY(batch_table_row(batch, g, s, 1 + snapshots_of(batch, s), &row, error));
    cache->table_starts[g * batch->sequence_count + s] = (int32_t)out->block_count;
    FR_TRY(batch->starts[s] == 0 ? batch_append_block(model, 0, out, error)
                                 : batch_add_block(model, g, s, row, 0, out, error));
    for (int32_t column = 1; column <= snapshots_of(batch, s); column++) {
        FR_TRY(batch_add_block(model, g, s, row, column, out, error));
        uint64_t *writer = writer_of(cache, g, row[column]);
        if (*writer >= cache->batch_number) {
            return refuse_shared(s, row[column], g, error);
        }
        *writer = mark_of(cache, batch, g, s);
    }
    return FR_OK;
}

fr_status snapshots_list(fr_model *model, const fr_batch *batch, frk_step *out, fr_error *error) {
    model_cache *cache = &model->cache;
    cache->batch_number += (uint64_t)cache->program.group_count * (uint64_t)model->max_sequences;
    /* The recurrent groups come first, and a zeroed one follows the last group. */
    for (int32_t g = 0; cache->groups[g].state_floats; g++) {
        for (int32_t s = 0; s < batch->sequence_count; s++) {
            FR_TRY(list_sequence(model, batch, g, s, out, error));
        }
    }
    for (int32_t g = 0; cache->groups[g].state_floats; g++) {
        for (int32_t s = 0; s < batch->sequence_count; s++) {
            int32_t source = cache->blocks[cache->table_starts[g * batch->sequence_count + s]];
            uint64_t writer = *writer_of(cache, g, source);
            if (writer >= cache->batch_number && writer != mark_of(cache, batch, g, s)) {
                return refuse_shared(s, source, g, error);
            }
        }
    }
    return FR_OK;
}

fr_status snapshots_check_apart(const model_cache *cache, int32_t group, int32_t sequence,
                                const int32_t *blocks, int32_t count, fr_error *error) {
    const uint64_t *writers = cache->arenas[cache->group_arenas[group]].writers;
    for (int32_t i = 0; writers && i < count; i++) {
        if (writers[blocks[i]] >= cache->batch_number) {
            return FR_FAIL(error, FR_INVALID_ARGUMENT,
                           "sequence %d has block %d in group %d, but the step writes a recurrent "
                           "state there",
                           sequence, blocks[i], group);
        }
    }
    return FR_OK;
}
