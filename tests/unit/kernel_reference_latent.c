#include "kernel_checker.h"

void check_latent_store(checker *check, const frk_latent_store *op) {
    const frk_row *row = current_row(check);
    if (row->shadow) {
        return;
    }
    read_row(check, &op->in, check->in);
    normalise(check, &op->norm, check->in, op->norm.size);
    rotate(check, &op->rope, check->in + op->norm.size);
    expect(check, rig_cache_entry(check->rig, op->cache, false, 0, row->sequence, row->position),
           check->rig->groups[op->cache.group].type, check->in, op->in.width);
}

/* Scores here are far too small to overflow a double's exponential. */
static void blend_latents(const checker *check, const frk_latent_attention *op, const double *query,
                          double *blend) {
    const frk_cache_group *group = &check->rig->groups[op->cache.group];
    const frk_row *row = current_row(check);
    double total = 0;
    for (int32_t p = 0; p <= row->position; p++) {
        const void *entry =
            actual(check, rig_cache_entry(check->rig, op->cache, false, 0, row->sequence, p));
        double share = exp(op->scale * dot(query, entry, group->type, group->head_size));
        for (int32_t i = 0; i < group->latent_size; i++) {
            blend[i] += share * frk_load(entry, group->type, (size_t)i);
        }
        total += share;
    }
    for (int32_t i = 0; i < group->latent_size; i++) {
        blend[i] /= total;
    }
}

/* Expanding each token's keys and values would take too long; the parity tests' oracle does that.
 */
void check_latent_attention(checker *check, const frk_latent_attention *op) {
    const frk_matrix *expansion = &op->expansion;
    size_t row_bytes = (size_t)expansion->columns * frk_type_size(expansion->type);
    size_t rotary_size = 2 * (size_t)op->rope.pairs;
    const char *weights = actual(check, expansion->data);
    const double *query = check->in;
    double *out = check->out[0];
    read_row(check, &op->queries, check->in);
    for (int32_t head = 0; head < check->rig->groups[op->cache.group].heads; head++) {
        double absorbed[FRK_MAX_HEAD_SIZE + FRK_MAX_ROTARY_SIZE] = {0};
        double blend[FRK_MAX_HEAD_SIZE] = {0};
        for (int32_t k = 0; k < op->key_size; k++, query++, weights += row_bytes) {
            for (int32_t i = 0; i < expansion->columns; i++) {
                absorbed[i] += *query * frk_load(weights, expansion->type, (size_t)i);
            }
        }
        memcpy(absorbed + expansion->columns, query, rotary_size * sizeof *query);
        query += rotary_size;
        rotate(check, &op->rope, absorbed + expansion->columns);
        blend_latents(check, op, absorbed, blend);
        for (int32_t v = 0; v < op->value_size; v++, weights += row_bytes) {
            *out++ = dot(blend, weights, expansion->type, expansion->columns);
        }
    }
    expect_row(check, &op->out, check->out[0]);
}
