/* The CPU against CUDA. docs/validate.md derives the bounds. */
#include "validate/checks.h"
#include "validate/compare.h"

#include <math.h>
#include <stdlib.h>

enum { SEQUENCES = 2, SHORT_LENGTH = 19, DECODES = 3 };

static const double float32_bound = 1e-4;
static const double narrow_bound = 6e-2;

static const char cause[] =
    "A layer's CPU and CUDA functions compute different things, or one uses fast or narrow "
    "arithmetic. A near-tie in a hard choice, such as a router's, can also do it.";

typedef struct row_error {
    double error;
    int32_t position;
    int32_t length; /* of its sequence */
} row_error;

static int by_error(const void *left, const void *right) {
    double a = ((const row_error *)left)->error;
    double b = ((const row_error *)right)->error;
    return (a > b) - (a < b);
}

static fr_status run_prompts_and_decodes(rig *self, sequence **sequences) {
    outcome_announce(self->out, "running on %s", tree_text(self->opened.model_options, "device"));
    sequences[0] = rig_sequence(self, 1, self->long_length);
    sequences[1] = rig_sequence(self, 2, SHORT_LENGTH);
    if (self->whole_sequences) {
        FR_TRY(rig_run_whole(self, sequences, SEQUENCES));
        return require_difference(self, sequences[0], sequences[1]);
    }
    for (int32_t step = 0; step <= DECODES; step++) {
        piece pieces[SEQUENCES];
        for (int32_t s = 0; s < SEQUENCES; s++) {
            pieces[s] = next_piece(sequences[s], step ? 1 : sequences[s]->length - DECODES);
        }
        FR_TRY(rig_step(self, pieces, SEQUENCES));
    }
    return require_variety(self, sequences[0]);
}

/* In float32, the worst row against the largest logit of all. Otherwise the median row, each
 * against its own largest. */
static row_error measure(const rig *self, sequence *const *on_cpu, sequence *const *on_cuda,
                         bool in_float32) {
    row_error rows[SEQUENCES * RIG_WATCHED];
    size_t count = 0;
    double scale = 0;
    for (int32_t s = 0; s < SEQUENCES; s++) {
        for (int32_t position = 0; position < on_cpu[s]->length; position++) {
            if (on_cpu[s]->logits[position]) {
                row_difference found = compare_row(self, on_cpu[s], on_cuda[s], position);
                double error =
                    in_float32 || found.largest == 0 ? found.largest : found.largest / found.scale;
                rows[count++] = (row_error){error, position, on_cpu[s]->length};
                scale = fmax(scale, found.scale);
            }
        }
    }
    qsort(rows, count, sizeof *rows, by_error);
    row_error chosen = rows[in_float32 ? count - 1 : count / 2];
    chosen.error /= in_float32 ? scale : 1;
    return chosen;
}

/* A plugin can refuse it outright, or by narrowing its cache. */
static fr_status prefer_float32(rig *self, bool *allowed) {
    tree_set_text(self->opened.model_options, "dtype", "float32");
    fr_status status = session_reopen(&self->opened, &self->out->result);
    *allowed = status == FR_OK;
    if (status != FR_UNSUPPORTED) {
        return status;
    }
    tree_set_text(self->opened.model_options, "dtype", "auto");
    return FR_OK;
}

fr_status check_devices(rig *self) {
    sequence *on_cuda[SEQUENCES];
    sequence *on_cpu[SEQUENCES];
    bool in_float32 = false;
    FR_TRY(prefer_float32(self, &in_float32));
    FR_TRY(rig_load(self));
    FR_TRY(run_prompts_and_decodes(self, on_cuda));
    tree_set_text(self->opened.model_options, "device", "cpu");
    fr_status status = rig_load(self);
    if (status != FR_OK) {
        /* The message names the layer that has no function for the CPU. */
        return status == FR_UNSUPPORTED ? CHECK_SKIPPED : status;
    }
    FR_TRY(run_prompts_and_decodes(self, on_cpu));

    row_error found = measure(self, on_cpu, on_cuda, in_float32);
    double bound = in_float32 ? float32_bound : narrow_bound;
    const char *how = in_float32 ? "in float32" : "in the median row, as float32 is refused";
    if (found.error <= bound) {
        return CHECK_PASSED(self, "CUDA is within %.2g of the CPU %s; the bound is %g", found.error,
                            how, bound);
    }
    return outcome_fail(self->out, cause,
                        "at position %d of %d, CUDA differs from the CPU by %.3g of the largest "
                        "logit %s; the bound is %g",
                        found.position, found.length, found.error, how, bound);
}
