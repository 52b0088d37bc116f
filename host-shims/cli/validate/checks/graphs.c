/* The same steps from CUDA graphs and without. A graph has 1, 2, 4 or a multiple of 8 rows, so one
 * check takes only those sizes, and the other takes sizes that are padded. */
#include "validate/checks.h"
#include "validate/compare.h"

#include <string.h>

/* Steps in which each of the first sequences has the same number of new tokens and outputs. */
typedef struct step_shape {
    int32_t sequences; /* 0 ends a plan */
    int32_t tokens;
    int32_t outputs;
    int32_t repeats;
} step_shape;

typedef struct plan {
    const step_shape *shapes;
    const char *cause;
    fr_status without_graph; /* how the check ends if a step replays none */
} plan;

typedef struct run {
    sequence *sequences[RIG_SEQUENCES];
    const struct run *eager; /* NULL in the eager run itself */
    int32_t steps;
} run;

static int32_t prompt_length(int32_t s) { return RIG_EAGER_TOKENS + s % 7; }

static fr_status run_prompts(rig *self, run *current) {
    outcome_announce(self->out, "running the prompts");
    piece pieces[RIG_SEQUENCES];
    for (int32_t s = 0; s < RIG_SEQUENCES; s++) {
        current->sequences[s] = rig_sequence(self, (uint64_t)s, RIG_SHORT_LENGTH);
        pieces[s] = (piece){current->sequences[s], prompt_length(s), 0, 0};
        current->sequences[s]->keeps_state[prompt_length(s)] = true;
    }
    return rig_step(self, pieces, RIG_SEQUENCES);
}

static fr_status run_step(rig *self, const plan *followed, const step_shape *shape, run *current) {
    outcome *out = self->out;
    outcome_announce(out, "%s a %d-row step",
                     current->eager ? "comparing graph with eager in" : "running eagerly",
                     shape->sequences * shape->tokens);
    piece pieces[RIG_SEQUENCES];
    for (int32_t s = 0; s < shape->sequences; s++) {
        pieces[s] = (piece){current->sequences[s], shape->tokens, shape->outputs, 0};
    }
    int64_t before = 0;
    int64_t after = 0;
    FR_TRY(rig_statistic(self, "graph_steps", &before));
    FR_TRY(rig_step(self, pieces, shape->sequences));
    FR_TRY(rig_statistic(self, "graph_steps", &after));
    current->steps++;
    if (!current->eager) {
        return after == 0 ? FR_OK : outcome_fail(out, "", "a graph replayed with graphs off");
    }
    if (after == before) {
        outcome_fail(out,
                     "A layer allocates, waits for the device or uses another stream, which "
                     "breaks the capture. Mend that, or declare FR_CAPTURE_NEVER.",
                     "a %d-row step replayed no graph, though graph_capture is \"%s\"",
                     shape->sequences * shape->tokens, self->tested->found.graph_capture);
        return followed->without_graph;
    }
    for (int32_t s = 0; s < shape->sequences; s++) {
        FR_TRY(require_same_bits(self, current->eager->sequences[s], current->sequences[s],
                                 followed->cause));
    }
    return FR_OK;
}

/* The states after the prompts have lain idle, as in a prefix cache. No block can be read through
 * the API, so each sequence starts from its own once more. */
static fr_status resume_idle_states(rig *self, run *current) {
    outcome_announce(self->out, "resuming from states that were idle%s",
                     current->eager ? " while graphs ran" : "");
    piece pieces[RIG_SEQUENCES];
    for (int32_t s = 0; s < RIG_SEQUENCES; s++) {
        current->sequences[s]->computed = prompt_length(s);
        release_states(self, current->sequences[s]);
        pieces[s] = (piece){current->sequences[s], RIG_EAGER_TOKENS, RIG_EAGER_TOKENS - 1, 0};
    }
    FR_TRY(rig_step(self, pieces, RIG_SEQUENCES));
    for (int32_t s = 0; current->eager && s < RIG_SEQUENCES; s++) {
        FR_TRY(require_same_bits(self, current->eager->sequences[s], current->sequences[s],
                                 "A layer writes a state for a run that has no rows, or through a "
                                 "target of an earlier step."));
    }
    return FR_OK;
}

static fr_status run_plan(rig *self, const plan *followed, run *current) {
    bool only_decodes = strcmp(self->tested->found.graph_capture, "uniform_decode") == 0;
    tree_set_bool(self->opened.model_options, "graphs", current->eager != NULL);
    FR_TRY(rig_load(self));
    FR_TRY(run_prompts(self, current));
    for (const step_shape *shape = followed->shapes; shape->sequences; shape++) {
        for (int32_t i = 0; i < shape->repeats && (shape->tokens == 1 || !only_decodes); i++) {
            FR_TRY(run_step(self, followed, shape, current));
        }
    }
    if (self->state_groups) {
        FR_TRY(resume_idle_states(self, current));
    }
    return require_variety(self, current->sequences[0]);
}

static fr_status compare_with_eager(rig *self, const plan *followed, int32_t *steps) {
    run eager = {0};
    run replayed = {.eager = &eager};
    FR_TRY(run_plan(self, followed, &eager));
    FR_TRY(run_plan(self, followed, &replayed));
    *steps = replayed.steps;
    return FR_OK;
}

fr_status check_graphs(rig *self) {
    /* Two graphs of each size take turns, so four steps replay each with other tokens, positions
     * and blocks than it was captured with. */
    static const step_shape shapes[] = {{1, 1, 1, 4},  {2, 1, 1, 4}, {4, 1, 1, 4}, {8, 1, 1, 4},
                                        {16, 1, 1, 4}, {4, 2, 1, 4}, {0}};
    static const plan full = {shapes,
                              "A layer's CUDA function runs only at capture, but decides on the "
                              "host something that varies by step, or launches on another stream.",
                              CHECK_FAILED};
    int32_t steps = 0;
    FR_TRY(compare_with_eager(self, &full, &steps));
    return CHECK_PASSED(self, "the same bits in %d steps that replayed a graph as without", steps);
}

fr_status check_padding(rig *self) {
    /* The steps of 5 find real rows of the steps of 7 in their padding. The last step is full, and
     * shows any harm to the cache of the sequences that sat out. */
    static const step_shape shapes[] = {{3, 1, 1, 2}, {7, 1, 1, 2},  {5, 1, 1, 2},
                                        {9, 1, 1, 1}, {2, 3, 1, 1},  {3, 8, 1, 1},
                                        {5, 5, 5, 1}, {16, 1, 1, 1}, {0}};
    static const plan padded = {shapes,
                                "A layer takes a padding row, whose position is -1, for a real "
                                "one, or lets it affect the others. If `graphs` fails too, mend "
                                "that first.",
                                CHECK_SKIPPED};
    int32_t steps = 0;
    FR_TRY(compare_with_eager(self, &padded, &steps));
    return CHECK_PASSED(self, "the same bits in %d steps with padding rows as without%s", steps - 1,
                        self->state_groups ? ", and from idle states" : "");
}
