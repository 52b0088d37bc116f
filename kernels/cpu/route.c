/* Choosing one row's experts. */
#include "device.h"

/* The index of the highest rank. No rank is 0 until its expert is dropped or chosen. */
static int32_t best_of(const uint64_t *ranks, int32_t count) {
    int32_t best = 0;
    for (int32_t i = 1; i < count; i++) {
        best = ranks[i] > ranks[best] ? i : best;
    }
    return best;
}

static float two_best_merits(const float *merits, uint64_t *ranks, int32_t count) {
    int32_t first = best_of(ranks, count);
    uint64_t kept = ranks[first];
    ranks[first] = 0;
    int32_t second = best_of(ranks, count);
    ranks[first] = kept;
    return merits[first] + merits[second];
}

static void drop_groups(const frk_route *op, const float *merits, uint64_t *ranks) {
    int32_t size = op->scores.width / op->groups;
    uint64_t of_group[FRK_MAX_EXPERT_GROUPS];
    for (int32_t g = 0; g < op->groups; g++) {
        ptrdiff_t first = (ptrdiff_t)g * size;
        of_group[g] = frk_expert_rank(two_best_merits(merits + first, ranks + first, size), g);
    }
    for (int32_t g = 0; g < op->groups; g++) {
        int32_t better = 0;
        for (int32_t other = 0; other < op->groups; other++) {
            better += of_group[other] > of_group[g];
        }
        if (better >= op->kept_groups) {
            memset(ranks + (ptrdiff_t)g * size, 0, (size_t)size * sizeof *ranks);
        }
    }
}

void cpu_route_row(const cpu_run *run, int32_t row) {
    const frk_route *op = &run->op->route;
    const cpu_isa *isa = run->device->isa;
    const float *scores = cpu_view_row(run, &op->scores, row);
    int32_t count = op->scores.width;
    float shares[FRK_MAX_EXPERTS];
    float merits[FRK_MAX_EXPERTS] = {0};
    uint64_t ranks[FRK_MAX_EXPERTS] = {0};
    float top = isa->maximum(scores, (size_t)count);
    float total = 1.0F;
    if (op->sigmoid) {
        isa->apply(shares, scores, (size_t)count, FR_SIGMOID, 0);
    } else {
        total = isa->exponentiate(shares, scores, (size_t)count, top);
    }
    for (int32_t e = 0; e < count; e++) {
        merits[e] =
            op->sigmoid ? shares[e] + (op->choice_bias ? op->choice_bias[e] : 0) : scores[e];
        ranks[e] = frk_expert_rank(merits[e], e);
    }
    if (op->groups) {
        drop_groups(op, merits, ranks);
    }

    int32_t chosen = op->out.width / 2;
    float *ids = cpu_view_row(run, &op->out, row);
    float *weights = ids + chosen;
    bool is_number = op->sigmoid ? !isnan(top) : isfinite(top);
    float chosen_total = op->sigmoid ? FRK_LEAST_SIGMOID_TOTAL : 0.0F;
    for (int32_t i = 0; i < chosen; i++) {
        int32_t expert = best_of(ranks, count);
        ranks[expert] = 0;
        ids[i] = (float)expert;
        weights[i] = is_number ? shares[expert] : NAN;
        chosen_total += weights[i];
    }
    for (int32_t i = 0; i < chosen; i++) {
        weights[i] /= op->renormalise ? chosen_total : total;
        weights[i] *= op->expert_scales ? op->expert_scales[(size_t)ids[i]] : 1.0F;
        weights[i] *= op->factor != 0 ? op->factor : 1.0F;
    }
}
