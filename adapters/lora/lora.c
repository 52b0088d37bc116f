/* LoRA and activated LoRA: low-rank updates to a model's linear layers, chosen row by row. */
#include "lora.h"

#include <ferrule/plugin.h>

static void register_all(fr_registry *registry) {
    static const fr_transform_hook hook = {FR_SIZED(fr_transform_hook),
                                           .name = "lora",
                                           .apply = attach_composed,
                                           .load = attach_peft,
                                           .config_file = "adapter_config.json",
                                           .weights_file = "adapter_model.safetensors"};
    fr_add_hook(registry, NULL, FR_TRANSFORM_HOOK, &hook, FR_REQUIRED);
}

FR_PLUGIN("lora", FERRULE_VERSION, register_all)
