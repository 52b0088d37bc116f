/* Shadow Residual: the adapters run on a second stream, which reads the base stream's cache and
 * follows its choice of experts. After each layer it gets a low-rank view of the base stream. */
#include <ferrule/kit/deltas.h>

static void apply(fr_graph *g, const fr_transform_target *target) {
    if (!target->layer_inputs) {
        fr_refuse(g, FR_UNSUPPORTED,
                  "Shadow Residual needs a model that offers its layers' inputs");
        return;
    }
    target->add_stream(g);
    for (const fr_value *routing = target->routings; routing->id; routing++) {
        target->share(g, *routing);
    }
    fr_kit_stacked_deltas stored = {"", fr_config_size(g, "cross_stream_rank")};
    for (int32_t i = 0; i < target->layer_count && fr_ok(g); i++) {
        fr_value output = target->layer_inputs[i + 1];
        int32_t width = fr_width(g, output);
        fr_enter(g, "model.layers.%d.cross_stream", i);
        fr_kit_attach_stacked(g, target, (fr_product){NULL, target->cross(g, output), width, width},
                              stored);
        fr_leave(g);
    }
    fr_ignore(g, "*.cross_stream.base_layer.weight"); /* all zeroes */
}

static void register_all(fr_registry *registry) {
    static const fr_transform_hook hook = {FR_SIZED(fr_transform_hook), .name = "shadow-residual",
                                           .apply = apply};
    fr_add_hook(registry, NULL, FR_TRANSFORM_HOOK, &hook, FR_REQUIRED);
}

FR_PLUGIN("shadow-residual", FERRULE_VERSION, register_all)
