#include "step/draft_length.h"

#include <math.h>
#include <stdbool.h>

/* A position that is not drafted is not observed, so now and then one more is tried. */
enum { PROBE_INTERVAL = 16 };

static const double fading = 0.97;
static const double first_guess = 0.7;
static const double weight_of_guess = 2;
static const double hopeful_rate = 0.9;

void draft_length_note(draft_length *length, int32_t verified, int32_t accepted) {
    for (int32_t i = 0; i < verified && i <= accepted; i++) {
        length->reached[i] = length->reached[i] * fading + 1;
        length->accepted[i] = length->accepted[i] * fading + (i < accepted);
    }
}

static double step_cost(const draft_costs *costs, double rows) {
    double unread = costs->experts > 0 ? pow(1 - costs->experts_of_row / costs->experts, rows) : 1;
    double arithmetic = (costs->shared + costs->experts_of_row) * rows / costs->balanced_rows;
    return costs->shared + costs->experts * (1 - unread) + arithmetic;
}

static int32_t fastest_length(const draft_length *length, double sequences, int32_t most,
                              bool hopeful) {
    const draft_costs *costs = &length->costs;
    double draft_cost = costs->drafter * (1 + sequences / costs->balanced_rows);
    double best_speed = 1 / step_cost(costs, sequences);
    int32_t best = 0;
    double rate = first_guess; /* then each position's is the guess for the next */
    double reach = 1;
    double tokens = 1;
    for (int32_t k = 1; k <= most; k++) {
        rate = (length->accepted[k - 1] + weight_of_guess * rate) /
               (length->reached[k - 1] + weight_of_guess);
        reach *= hopeful ? hopeful_rate : rate;
        tokens += reach;
        double speed = tokens / (step_cost(costs, sequences * (k + 1)) + k * draft_cost);
        if (speed > best_speed) {
            best_speed = speed;
            best = k;
        }
    }
    return best;
}

int32_t draft_length_choose(draft_length *length, int32_t sequences, int32_t most) {
    int32_t best = fastest_length(length, sequences, most, false);
    bool probes = ++length->rounds % PROBE_INTERVAL == 0;
    return best + (probes && fastest_length(length, sequences, most, true) > best);
}
