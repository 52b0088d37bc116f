/* Deltas that a composed checkpoint stacks, one for each of its adapters. [build]; faults stick to
 * the graph. */
#ifndef FERRULE_KIT_DELTAS_H
#define FERRULE_KIT_DELTAS_H

#include <ferrule/ext/transform.h>
#include <ferrule/plugin.h>

/* The tensors lora_A and lora_B of the current scope, with a suffix on each name. Ranks are padded
 * with zeroes, and lora_B includes the scale. */
typedef struct fr_kit_stacked_deltas {
    const char *suffix;
    int32_t padded_rank;
    const char *ranks_key; /* the config's list of each adapter's own rank; may be NULL */
} fr_kit_stacked_deltas;

/* A checkpoint that has the scope's base_layer.weight may leave the pair out, and it is then zero.
 */
static inline void fr_kit_attach_stacked(fr_graph *g, const fr_transform_target *target,
                                         fr_product site, fr_kit_stacked_deltas stored) {
    char down[FR_MAX_NAME];
    char up[FR_MAX_NAME];
    (void)snprintf(down, sizeof down, "lora_A%s", stored.suffix);
    (void)snprintf(up, sizeof up, "lora_B%s", stored.suffix);
    if (fr_has_weight(g, "base_layer.weight") && !fr_has_weight(g, down) && !fr_has_weight(g, up)) {
        return;
    }
    fr_delta delta = {sizeof delta, site.site, 0, {0}, {0}, stored.padded_rank, 1};
    delta.down = fr_stack(g, down, target->adapter_count, stored.padded_rank, site.inputs);
    delta.up = fr_stack(g, up, target->adapter_count, site.outputs, stored.padded_rank);
    for (delta.adapter = 1; delta.adapter <= target->adapter_count && fr_ok(g); delta.adapter++) {
        if (stored.ranks_key) {
            char key[FR_MAX_NAME];
            (void)snprintf(key, sizeof key, "%s.%d", stored.ranks_key, delta.adapter - 1);
            delta.rank = (int32_t)fr_config_integer(g, key, 1, stored.padded_rank);
        }
        target->attach(g, &delta);
    }
}

#endif
