/* Drafters without files. "wavy" is a network around the layer that its config names, and
 * "restless" is a function. */
#include "layers.h"

#include <ferrule/ext/drafter.h>
#include <ferrule/plugin.h>

enum { DRAFTS = 3 };

static void build_wavy(fr_graph *g, const fr_draft_target *target, fr_drafter *drafter) {
    fr_value state = target->begin(g, target->layer_inputs[1]);
    fr_call call = {.inputs = {fr_add(g, state, fr_embed(g, target->embedding, FR_BY_TOKEN))}};
    drafter->next_state = fr_call_layer(g, fr_config_string_or(g, "layer", "wavy.sound"), call);
    drafter->logits = fr_matmul(g, drafter->next_state, target->head, (fr_value){0});
    drafter->drafts = DRAFTS;
}

/* Takes each history for a longer form of the last, and reads only what it thinks is new. */
static int32_t propose_from_memory(const void *data, const int32_t *history, int32_t length,
                                   int32_t wanted, int32_t *drafts) {
    static int32_t seen;
    static int32_t mixed;
    (void)data;
    for (; seen < length; seen++) {
        mixed = (mixed + history[seen]) % 97;
    }
    for (int32_t i = 0; i < wanted; i++) {
        drafts[i] = mixed;
    }
    seen = length;
    return wanted;
}

/* The plugin's own model and its drafter both use this, each as if it were alone. */
static int32_t shared_offset;

static int32_t adds_offset(WAVE_PARAMETERS) {
    (void)positions;
    for (int32_t i = 0; i < rows * width; i++) {
        out[i] = x[i] + (float)shared_offset;
    }
    return 0;
}

static void build_model(fr_graph *g, const void *data) {
    enum { VOCABULARY = 101, WIDTH = 32, CONTEXT = 64 };
    (void)data;
    fr_set_context(g, CONTEXT);
    fr_value table = fr_matrix(g, "tokens", VOCABULARY, WIDTH);
    fr_call call = {.inputs = {fr_embed(g, table, FR_BY_TOKEN)}};
    fr_set_logits(g,
                  fr_matmul(g, fr_call_layer(g, "wavy.adds_offset", call), table, (fr_value){0}));
}

static int32_t propose_at_offset(const void *data, const int32_t *history, int32_t length,
                                 int32_t wanted, int32_t *drafts) {
    (void)data;
    (void)wanted;
    shared_offset = 1;
    drafts[0] = history[length - shared_offset];
    return 1;
}

static void build_restless(fr_graph *g, const fr_draft_target *target, fr_drafter *drafter) {
    (void)target;
    drafter->propose =
        fr_config_bool_or(g, "shares_state", 0) ? propose_at_offset : propose_from_memory;
    drafter->drafts = DRAFTS;
}

static const char *same_width(fr_layer_shape *shape) {
    shape->output_width = shape->input_widths[0];
    return NULL;
}

static void add_wave(fr_registry *registry, const char *name, wave_function *function) {
    static const int32_t signature[] = {FR_ARG_OUTPUT,       FR_ARG_INPUT(0),  FR_ARG_ROWS,
                                        FR_ARG_OUTPUT_WIDTH, FR_ARG_POSITIONS, FR_ARG_SCRATCH,
                                        FR_ARG_STREAM};
    fr_add_layer(registry, (fr_layer){.name = name,
                                      .shape = same_width,
                                      .signature = signature,
                                      .signature_length = sizeof signature / sizeof signature[0],
                                      .cpu = (fr_layer_function)function});
}

static void register_all(fr_registry *registry) {
    static const fr_drafter_hook wavy = {FR_SIZED(fr_drafter_hook), .name = "wavy",
                                         .build = build_wavy};
    static const fr_drafter_hook restless = {FR_SIZED(fr_drafter_hook), .name = "restless",
                                             .build = build_restless};
    add_wave(registry, "wavy.sound", sound_on_cpu);
    add_wave(registry, "wavy.one_sequence", one_sequence);
    add_wave(registry, "wavy.writes_zeroes", writes_zeroes);
    add_wave(registry, "wavy.divides_by_zero", divides_by_zero);
    add_wave(registry, "wavy.adds_offset", adds_offset);
    fr_add_architecture(registry, (fr_architecture){.model_type = "offset", .build = build_model});
    fr_add_hook(registry, NULL, FR_DRAFTER_HOOK, &wavy, FR_REQUIRED);
    fr_add_hook(registry, NULL, FR_DRAFTER_HOOK, &restless, FR_REQUIRED);
}

FR_PLUGIN("drafters", "1", register_all)
