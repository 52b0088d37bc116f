/* cpu_isa.score. A head is too short to pay for summing across lanes, so the keys are turned on
 * their side and each lane takes one. A score is the sum over the even elements, in order, plus
 * that over the odd ones. */
#ifndef FERRULE_CPU_VECTOR_SCORE_H
#define FERRULE_CPU_VECTOR_SCORE_H

#include "units.h"

enum { SCORE_ROWS = REGISTERS * 3 / 8 };

INLINE void turn_keys(vec *turned, const char *first, const cpu_stored *keys, fr_dtype type) {
    lane_rows rows = rows_from(first, keys->stride);
    for (size_t done = 0; done < keys->stride; done += 4 * sizeof(float)) {
        vec_bits words[4];
        vec_transpose(&rows, 0, words);
        move_along(&rows, 4 * sizeof(float));
        UNROLL for (int w = 0; w < 4; w++) {
            if (type == FR_BFLOAT16) {
                *turned++ = (vec)(words[w] << 16);
                *turned++ = (vec)(words[w] & 0xFFFF0000U);
            } else if (type == FR_FLOAT16) {
                *turned++ = from_low_float16(words[w]);
                *turned++ = from_low_float16(words[w] >> 16);
            } else {
                *turned++ = (vec)words[w];
            }
        }
    }
}

/* Returns how many rows it took. */
INLINE int32_t score_tile(const cpu_scores *job, const vec *turned, int32_t first_key,
                          int32_t first_row, int rows) {
    vec sums[SCORE_ROWS][2];
    UNROLL_LANES for (int r = 0; r < rows; r++) { sums[r][0] = sums[r][1] = vec_splat(0.0F); }
    const float *queries = cpu_row(job->queries, first_row);
    for (int32_t i = 0; i < job->keys.width; i += 2, queries += 2) {
        UNROLL for (int odd = 0; odd < 2; odd++) {
            vec elements = vec_in_register(turned[i + odd]);
            UNROLL_LANES for (int r = 0; r < rows; r++) {
                vec query = vec_splat(queries[(size_t)r * job->queries.stride + (size_t)odd]);
                sums[r][odd] = vec_multiply_add(elements, query, sums[r][odd]);
            }
        }
    }
    UNROLL_LANES for (int r = 0; r < rows; r++) {
        vec_store(cpu_row(job->sums, first_row + r) + first_key, sums[r][0] + sums[r][1]);
    }
    return rows;
}

static void score(const cpu_scores *given) {
    const cpu_scores job = *given; /* which no store to the sums can alias */
    size_t group_bytes = LANES * job.keys.stride;
    vec turned[FRK_MAX_HEAD_SIZE];
    vec padded[FRK_MAX_HEAD_SIZE];
    for (int32_t key = 0; key < job.keys.count; key += LANES) {
        const char *first = job.keys.data + (size_t)key * job.keys.stride;
        size_t bytes = (size_t)cpu_min(LANES, job.keys.count - key) * job.keys.stride;
        for (size_t at = 0; at < bytes; at += LINE_BYTES) {
            prefetch(first + job.keys.ahead + at);
        }
        if (bytes < group_bytes) {
            memset((char *)padded + bytes, 0, group_bytes - bytes);
            first = memcpy(padded, first, bytes);
        }
        WITH_STORED_TYPE(job.keys.type, turn_keys, turned, first, &job.keys);
        for (int32_t row = 0; row < job.rows;) {
            int32_t left = job.rows - row;
            row += left >= SCORE_ROWS ? score_tile(&job, turned, key, row, SCORE_ROWS)
                   : left >= 4        ? score_tile(&job, turned, key, row, 4)
                   : left == 3        ? score_tile(&job, turned, key, row, 3)
                   : left == 2        ? score_tile(&job, turned, key, row, 2)
                                      : score_tile(&job, turned, key, row, 1);
        }
    }
}

#endif
