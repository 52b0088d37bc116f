#include "session.h"
#include "terminal.h"

#include <ferrule/kit/error.h>
#include <stdlib.h>

static void print_architecture(const json_object *architecture) {
    json_object *list = tree_get(architecture, "capabilities");
    char *capabilities = tree_join(list);
    print_line("  architecture  %-14s %-28s %s", tree_text(architecture, "model_type"),
               tree_text(architecture, "class"), tree_length(list) ? capabilities : "");
    free(capabilities);
}

static void print_layer(const json_object *layer) {
    char *devices = tree_join(tree_get(layer, "devices"));
    print_line("  layer         %s (%s)", tree_text(layer, "name"), devices);
    free(devices);
}

static void print_each(const json_object *list, void (*print)(const json_object *)) {
    for (size_t i = 0; i < tree_length(list); i++) {
        print(json_object_array_get_idx(list, i));
    }
}

static void print_joined(const char *label, const json_object *list) {
    if (tree_length(list)) {
        char *names = tree_join(list);
        print_line("%s  %s", label, names);
        free(names);
    }
}

static void print_plugin(const json_object *plugin) {
    print_line("%s %s (ABI %s)  %s", tree_text(plugin, "name"), tree_text(plugin, "version"),
               tree_text(plugin, "abi"), tree_text(plugin, "path"));
    print_each(tree_get(plugin, "architectures"), print_architecture);
    print_each(tree_get(plugin, "layers"), print_layer);
    json_object *drafters = tree_get(plugin, "drafters");
    for (size_t i = 0; i < tree_length(drafters); i++) {
        print_line("  drafter       %s", tree_text_at(drafters, i));
    }
    json_object *transforms = tree_get(plugin, "transforms");
    for (size_t i = 0; i < tree_length(transforms); i++) {
        print_line("  transform     %s", tree_text_at(transforms, i));
    }
    json_object *poolers = tree_get(plugin, "poolers");
    for (size_t i = 0; i < tree_length(poolers); i++) {
        print_line("  pooler        %s", tree_text_at(poolers, i));
    }
    print_joined("  from GGUF   ", tree_get(plugin, "gguf_architectures"));
    print_joined("  tokenizers  ", tree_get(plugin, "gguf_tokenizers"));
}

static void print_skipped(const json_object *file) {
    print_notice("warning: skipped %s: %s", tree_text(file, "path"), tree_text(file, "reason"));
}

static fr_status list_plugins(const command_line *line, fr_error *error) {
    json_object *runtime = NULL;
    FR_TRY(describe_runtime(line, &runtime, error));
    if (tree_bool(line->flags, "json")) {
        tree_print(runtime);
    } else {
        print_each(tree_get(runtime, "plugins"), print_plugin);
        print_each(tree_get(runtime, "skipped"), print_skipped);
    }
    json_object_put(runtime);
    return FR_OK;
}

const command plugins_command = {
    .name = "plugins",
    .operands = "",
    .summary = "List the plugins, with what each of them registers",
    .run = list_plugins,
};
