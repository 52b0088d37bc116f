/* Attention over the paged cache. Each query's keys are cut at the multiples of split_tokens; a
 * piece gets a softmax of its own, and the pieces are merged in order. Whether one worker computes
 * all of a query's pieces or several workers do, the arithmetic is the same. */
#include "device.h"

enum {
    MAX_QUERIES = 48,       /* that share one pass over the keys */
    BUNDLES_PER_THREAD = 4, /* with fewer, the pieces are shared out too */
    PREFETCH_ELEMENTS = 2048,
};

/* The queries of some adjacent rows of a sequence, and of their twins if they have them, for
 * heads_per_task heads of one key head. Query q belongs to row first_row + q / row_queries. */
typedef struct bundle {
    int32_t first_row;
    int32_t rows;
    int32_t first_head;
    int32_t row_queries;
    int32_t queries;
    frk_row first;
    int32_t first_piece;
    int32_t piece_count;
} bundle;

/* A query's result over some keys: this in the first cache line, then the blend of the values. */
enum { TOP_SCORE, SHARE_TOTAL, BLEND = CPU_LINE_FLOATS };

typedef struct attention_job {
    const cpu_run *run;
    const frk_attention *op;
    const frk_cache_group *group;
    const int32_t *row_starts; /* of each run of rows that is bundled, and the end of the last */
    int32_t row_runs;
    size_t bundles;
    size_t result_stride;
    int32_t prefetch_tokens;
    /* When the pieces are shared out, they go through device->pieces in waves. There, each bundle
     * has results for the pieces merged so far, and then for each piece of the wave. */
    size_t bundle_floats;
    int32_t wave_start;
    int32_t wave_pieces;
} attention_job;

typedef struct work_area {
    cpu_rows queries;
    cpu_rows scores;
    float *piece;
    float *merged;
} work_area;

typedef struct span {
    int32_t first;
    int32_t end;
} span;

static size_t result_stride(const frk_cache_group *group) {
    return BLEND + cpu_whole_lines(group->head_size);
}

static size_t score_stride(const frk_program *program, const frk_cache_group *group) {
    return cpu_whole_lines(cpu_min(group->split_tokens, program->max_context)) + CPU_LINE_FLOATS;
}

size_t cpu_attention_scratch(const frk_program *program, const frk_cache_group *group) {
    return MAX_QUERIES * (3 * result_stride(group) + score_stride(program, group));
}

/* Room for a wave of one piece at the largest sizes, and of hundreds in a usual decode. */
size_t cpu_attention_piece_floats(const frk_device *device) {
    size_t bundles = BUNDLES_PER_THREAD * (size_t)device->threads;
    return bundles * 2 * MAX_QUERIES * (BLEND + FRK_MAX_HEAD_SIZE);
}

static work_area work_area_of(const attention_job *job, const cpu_share *share) {
    const frk_device *device = job->run->device;
    float *scratch = cpu_scratch(device, share);
    size_t results = MAX_QUERIES * job->result_stride;
    return (work_area){
        .queries = {scratch, cpu_whole_lines(job->group->head_size)},
        .piece = scratch + results,
        .merged = scratch + 2 * results,
        .scores = {scratch + 3 * results, score_stride(device->program, job->group)},
    };
}

/* Later rows see more keys, so they come first, and the job ends on short tasks. */
static bundle find_bundle(const attention_job *job, size_t index) {
    const frk_cache_group *group = job->group;
    int32_t row_run = job->row_runs - 1 - (int32_t)(index % (size_t)job->row_runs);
    bundle found = {
        .first_row = job->row_starts[row_run],
        .rows = job->row_starts[row_run + 1] - job->row_starts[row_run],
        .first_head = (int32_t)(index / (size_t)job->row_runs) * group->heads_per_task,
    };
    found.first = job->run->rows[found.first_row];
    found.row_queries = group->heads_per_task * (found.first.twin ? 2 : 1);
    found.queries = found.rows * found.row_queries;
    found.first_piece =
        frk_first_visible(group->window, found.first.position) / group->split_tokens;
    found.piece_count =
        (found.first.position + found.rows - 1) / group->split_tokens + 1 - found.first_piece;
    return found;
}

/* The positions of a piece that a row of the bundle sees. The end may be before the first. */
static span visible(const attention_job *job, const bundle *part, int32_t row, int32_t piece) {
    int32_t position = part->first.position + row;
    int32_t start = (part->first_piece + piece) * job->group->split_tokens;
    return (span){cpu_max(start, frk_first_visible(job->group->window, position)),
                  start + cpu_min(job->group->split_tokens, position + 1 - start)};
}

static float *head_of(const attention_job *job, const frk_view *view, const bundle *part,
                      int32_t query) {
    const frk_cache_group *group = job->group;
    int32_t index = part->first_row + query / part->row_queries;
    bool of_twin = query % part->row_queries >= group->heads_per_task;
    float *row = cpu_view_row(job->run, view, of_twin ? job->run->rows[index].twin - 1 : index);
    size_t head = (size_t)part->first_head + (size_t)(query % group->heads_per_task);
    return row + head * (size_t)group->head_size;
}

static void stage_queries(const attention_job *job, const bundle *part, cpu_rows queries) {
    int32_t size = job->group->head_size;
    for (int32_t q = 0; q < part->queries; q++) {
        cpu_scale(job->run, cpu_row(queries, q), head_of(job, &job->op->queries, part, q), size,
                  job->op->scale, NULL);
    }
}

static const char *entry_of(const attention_job *job, const bundle *part, bool values,
                            int32_t position) {
    int32_t kv_head = part->first_head / (job->group->heads / job->group->kv_heads);
    return cpu_cache_entry(job->run, job->op->cache, values, kv_head, part->first.sequence,
                           position);
}

/* The keys or values at the start of `at`, as far as they are in one block. Blocks are scattered,
 * so the processor has to be told what comes next: a piece's keys, its values, the next piece's
 * keys. */
static cpu_stored stored_run(const attention_job *job, const bundle *part, span piece, bool values,
                             span at) {
    const frk_cache_group *group = job->group;
    cpu_stored run = {
        .data = entry_of(job, part, values, at.first),
        .stride = (size_t)group->head_size * frk_type_size(group->type),
        .count = cpu_min(at.end - at.first, group->block_size - at.first % group->block_size),
        .width = group->head_size,
        .type = group->type,
    };
    int32_t later = at.first + job->prefetch_tokens;
    if (later >= piece.end) {
        later -= values ? 0 : piece.end - piece.first;
        values = !values;
    }
    if (later < part->first.position + part->rows) {
        run.ahead = entry_of(job, part, values, later) - run.data;
    }
    return run;
}

static void score_keys(const attention_job *job, const bundle *part, const work_area *work,
                       span keys) {
    cpu_scores scores = {.queries = work->queries, .sums = work->scores, .rows = part->queries};
    for (span left = keys; left.first < left.end; left.first += scores.keys.count) {
        scores.keys = stored_run(job, part, keys, false, left);
        job->run->device->isa->score(&scores);
        scores.sums.data += scores.keys.count;
    }
}

/* Turns scores into shares, and starts the query's result. */
static void soften(const attention_job *job, float *scores, int32_t count, float *result) {
    const cpu_isa *isa = job->run->device->isa;
    memset(result, 0, job->result_stride * sizeof *result);
    if (count <= 0) {
        return;
    }
    if (job->op->soft_cap != 0.0F) {
        isa->apply(scores, scores, (size_t)count, FR_SOFT_CAP, job->op->soft_cap);
    }
    result[TOP_SCORE] = isa->maximum(scores, (size_t)count);
    result[SHARE_TOTAL] = isa->exponentiate(scores, scores, (size_t)count, result[TOP_SCORE]);
}

/* A piece in progress. Each row of shares starts at the first of the keys. */
typedef struct piece_state {
    cpu_rows shares;
    cpu_rows results;
    span keys;
} piece_state;

static void blend_values(const attention_job *job, const bundle *part, const piece_state *piece,
                         span rows, span positions) {
    int32_t heads = part->row_queries;
    cpu_blend blend = {
        .shares.stride = piece->shares.stride,
        .sums = {cpu_row(piece->results, rows.first * heads) + BLEND, piece->results.stride},
        .rows = (rows.end - rows.first) * heads,
    };
    for (; positions.first < positions.end; positions.first += blend.values.count) {
        blend.values = stored_run(job, part, piece->keys, true, positions);
        blend.shares.data =
            cpu_row(piece->shares, rows.first * heads) + (positions.first - piece->keys.first);
        job->run->device->isa->blend(&blend);
    }
}

/* The rows take together the values that they all see, and one by one those before and after. A
 * share of zero would not do instead, since it does not cancel an infinite value. */
static void blend_piece(const attention_job *job, const bundle *part, const piece_state *state,
                        int32_t piece) {
    span common = {visible(job, part, part->rows - 1, piece).first,
                   visible(job, part, 0, piece).end};
    common.end = cpu_max(common.first, common.end);
    for (int32_t row = 0; row < part->rows; row++) {
        span own = visible(job, part, row, piece);
        blend_values(job, part, state, (span){row, row + 1},
                     (span){own.first, cpu_min(own.end, common.first)});
    }
    blend_values(job, part, state, (span){0, part->rows}, common);
    for (int32_t row = 0; row < part->rows; row++) {
        blend_values(job, part, state, (span){row, row + 1},
                     (span){common.end, visible(job, part, row, piece).end});
    }
}

static void compute_piece(const attention_job *job, const bundle *part, const work_area *work,
                          int32_t piece, cpu_rows results) {
    span keys = {visible(job, part, 0, piece).first, visible(job, part, part->rows - 1, piece).end};
    score_keys(job, part, work, keys);
    piece_state state = {work->scores, results, keys};
    for (int32_t q = 0; q < part->queries; q++) {
        span own = visible(job, part, q / part->row_queries, piece);
        soften(job, cpu_row(work->scores, q) + (own.first - keys.first), own.end - own.first,
               cpu_row(state.results, q));
    }
    blend_piece(job, part, &state, piece);
}

/* A total of zero marks a result over no keys. */
static void merge_result(float *restrict merged, const float *restrict next, size_t floats) {
    if (merged[SHARE_TOTAL] == 0.0F) {
        memcpy(merged, next, floats * sizeof *merged);
    } else if (next[SHARE_TOTAL] != 0.0F) {
        float top = fmaxf(merged[TOP_SCORE], next[TOP_SCORE]);
        float kept = expf(merged[TOP_SCORE] - top);
        float added = expf(next[TOP_SCORE] - top);
        merged[TOP_SCORE] = top;
        merged[SHARE_TOTAL] = merged[SHARE_TOTAL] * kept + next[SHARE_TOTAL] * added;
        for (size_t i = BLEND; i < floats; i++) {
            merged[i] = merged[i] * kept + next[i] * added;
        }
    }
}

/* After the last piece, it also writes the output. */
static void merge_piece(const attention_job *job, const bundle *part, int32_t piece,
                        const float *results, float *merged) {
    for (int32_t q = 0; q < part->queries; q++) {
        if (piece == 0) {
            merged[SHARE_TOTAL] = 0.0F;
        }
        merge_result(merged, results, job->result_stride);
        if (piece + 1 == part->piece_count) {
            cpu_scale(job->run, head_of(job, &job->op->out, part, q), merged + BLEND,
                      job->group->head_size, 1.0F / merged[SHARE_TOTAL], NULL);
        }
        results += job->result_stride;
        merged += job->result_stride;
    }
}

static void compute_bundles(const void *context, cpu_share *share) {
    const attention_job *job = context;
    work_area work = work_area_of(job, share);
    do {
        for (size_t index = share->first; index < share->end; index++) {
            bundle part = find_bundle(job, index);
            stage_queries(job, &part, work.queries);
            for (int32_t piece = 0; piece < part.piece_count; piece++) {
                compute_piece(job, &part, &work, piece, (cpu_rows){work.piece, job->result_stride});
                merge_piece(job, &part, piece, work.piece, work.merged);
            }
        }
    } while (cpu_share_next(share));
}

/* Place 0 holds the merged results, and place i + 1 piece i of the wave. */
static float *wave_results(const attention_job *job, size_t bundle_index, int32_t place) {
    return job->run->device->pieces +
           ((size_t)place * job->bundles + bundle_index) * job->bundle_floats;
}

static void compute_wave(const void *context, cpu_share *share) {
    const attention_job *job = context;
    work_area work = work_area_of(job, share);
    do {
        for (size_t item = share->first; item < share->end; item++) {
            size_t index = item % job->bundles;
            int32_t i = (int32_t)(item / job->bundles);
            bundle part = find_bundle(job, index);
            if (job->wave_start + i < part.piece_count) {
                stage_queries(job, &part, work.queries);
                compute_piece(job, &part, &work, job->wave_start + i,
                              (cpu_rows){wave_results(job, index, i + 1), job->result_stride});
            }
        }
    } while (cpu_share_next(share));
}

static void merge_wave(const void *context, cpu_share *share) {
    const attention_job *job = context;
    do {
        for (size_t index = share->first; index < share->end; index++) {
            bundle part = find_bundle(job, index);
            int32_t pieces = cpu_min(job->wave_pieces, part.piece_count - job->wave_start);
            for (int32_t i = 0; i < pieces; i++) {
                merge_piece(job, &part, job->wave_start + i, wave_results(job, index, i + 1),
                            wave_results(job, index, 0));
            }
        }
    } while (cpu_share_next(share));
}

/* False, with nothing done, if no bundle has more than one piece. */
static bool share_out_pieces(attention_job *job) {
    int32_t pieces = 0;
    int32_t queries = 1;
    for (int32_t i = 0; i < job->row_runs; i++) {
        bundle part = find_bundle(job, (size_t)i);
        pieces = cpu_max(pieces, part.piece_count);
        queries = cpu_max(queries, part.queries);
    }
    if (pieces <= 1) {
        return false;
    }
    const frk_device *device = job->run->device;
    job->bundle_floats = (size_t)queries * job->result_stride;
    size_t places = cpu_attention_piece_floats(device) / job->bundle_floats / job->bundles;
    for (; job->wave_start < pieces; job->wave_start += job->wave_pieces) {
        job->wave_pieces = cpu_min(pieces - job->wave_start, (int32_t)places - 1);
        cpu_pool_run_each(device->pool, compute_wave, job, job->bundles * (size_t)job->wave_pieces);
        cpu_pool_run(device->pool, merge_wave, job, job->bundles,
                     cpu_grain(job->bundle_floats * (size_t)job->wave_pieces));
    }
    return true;
}

/* Leaves out the later row of each pair of twins, which goes with the earlier. */
static int32_t list_row_runs(const cpu_run *run, int32_t max_rows, int32_t *starts) {
    const frk_row *rows = run->rows;
    int32_t count = 1;
    int32_t row = 1;
    starts[0] = 0;
    for (; row < run->row_count && (!rows[row].twin || rows[row].twin > row); row++) {
        if (row - starts[count - 1] == max_rows / (rows[row].twin ? 2 : 1) ||
            !frk_continues_run(rows, row) || !rows[row].twin != !rows[row - 1].twin) {
            starts[count++] = row;
        }
    }
    starts[count] = row;
    return count;
}

void cpu_attention(const cpu_run *run) {
    const frk_device *device = run->device;
    const frk_cache_group *group = &device->program->groups[run->op->attention.cache.group];
    attention_job job = {
        .run = run,
        .op = &run->op->attention,
        .group = group,
        .row_starts = device->row_list,
        .row_runs = list_row_runs(run, MAX_QUERIES / group->heads_per_task, device->row_list),
        .result_stride = result_stride(group),
        .prefetch_tokens = cpu_divide_up(PREFETCH_ELEMENTS, group->head_size * FRK_SPLIT_MULTIPLE) *
                           FRK_SPLIT_MULTIPLE,
    };
    job.bundles = (size_t)job.row_runs * (size_t)(group->heads / group->heads_per_task);
    bool few = device->threads > 1 && job.bundles <= BUNDLES_PER_THREAD * (size_t)device->threads;
    if (!few || !share_out_pieces(&job)) {
        cpu_pool_run_each(device->pool, compute_bundles, &job, job.bundles);
    }
}
